"""Llama, and Mistral and Mixtral, which llama.cpp runs as Llama."""

from tests.architectures.case import ABSENT, SENTENCEPIECE_HABIT, TINY, Case
from tests.architectures.settings import ROPES, USUAL, WINDOWS, layer_types, long_rope, old_rope

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "original_max_position_embeddings": 64,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}

CASES = [
    Case(
        name="llama3",
        architecture="llama",
        model_class="LlamaForCausalLM",
        config=TINY | {"rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE},
        tokenizer="llama3",
        draws=USUAL | {"rope": [*ROPES, old_rope(long_rope(8))]},
    ),
    Case(
        name="mistral",
        architecture="llama",
        model_class="MistralForCausalLM",
        config=TINY | {"rope_theta": 1e6, "head_dim": 32, "sliding_window": None},
        tokenizer="llama2",
        warnings=SENTENCEPIECE_HABIT,
        draws={"window": WINDOWS + layer_types(2)},
    ),
    Case(
        name="mixtral",
        architecture="llama",
        model_class="MixtralForCausalLM",
        config=TINY | {"num_local_experts": 8, "num_experts_per_tok": 2},
        tokenizer="llama2",
        warnings=SENTENCEPIECE_HABIT,
        draws={
            "experts": [
                {"num_local_experts": 3, "num_experts_per_tok": 1},
                {"num_local_experts": ABSENT, "num_experts_per_tok": ABSENT},
            ],
            "window": WINDOWS[:1],
        },
    ),
]
