"""SmolLM3."""

from tests.architectures.case import TINY, Case, Release
from tests.architectures.settings import BIASES, HEAD_SIZES, ROPES, TYING

CASES = [
    Case(
        name="smollm3",
        architecture="smollm3",
        model_class="SmolLM3ForCausalLM",
        config=TINY | {"num_hidden_layers": 4, "rope_theta": 5e6},
        tokenizer="olmo2",
        draws={
            "rope": ROPES[:3],
            "heads": HEAD_SIZES[:1],
            "biases": BIASES[::2],
            "tying": TYING[1:2],
            "layers": [
                {"no_rope_layer_interval": 2},
                {"no_rope_layers": [1, 1, 1, 0, 0], "no_rope_layer_interval": 2},
                {"sliding_window": 24, "use_sliding_window": True},
            ],
        },
    ),
]

RELEASES = [
    Release(
        "SmolLM3-3B",
        "smollm3",
        "smollm3",
        3_075_098_624,
        {"max_position_embeddings": 65536, "no_rope_layers": [1, 1, 1, 0] * 9, "rope_theta": 5e6},
    ),
]
