"""MiniMax-M2."""

from tests.architectures.case import ABSENT, TINY, Case, Release
from tests.architectures.settings import USUAL

CONFIG = TINY | {
    "head_dim": 32,
    "rotary_dim": 16,
    "rope_theta": 5e6,
    "num_local_experts": 4,
    "num_experts_per_tok": 3,
    "scoring_func": "sigmoid",
    "use_mtp": True,
    "num_mtp_modules": 3,
}

CASES = [
    Case(
        name="minimax-m2",
        architecture="minimax-m2",
        model_class="MiniMaxM2ForCausalLM",
        config=CONFIG,
        verbatim=True,
        tokenizer="minimax",
        draws={
            "rope": USUAL["rope"][1:4],
            "rotated": [{"rotary_dim": ABSENT}, {"partial_rotary_factor": 0.25}],
            "tying": USUAL["tying"],
        },
    ),
]

PUBLISHED = {"rotary_dim": 64, "rope_theta": 5000000, "sliding_window": None, "use_mtp": True}
RELEASES = [Release("MiniMax-M2", "minimax-m2", "minimax_m2", 228_689_764_864, PUBLISHED)]
