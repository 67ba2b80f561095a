"""Granite 3 and 4: dense, dense in the hybrid's class, and with Mamba-2 layers and experts."""

from tests.architectures.case import ABSENT, TINY, Case, Converter, Release
from tests.architectures.settings import BIASES, HEAD_SIZES, ROPES, TYING

GRANITE = TINY | {
    "attention_multiplier": 0.125,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
    "rope_theta": 1e5,
}
HYBRID = GRANITE | {
    "layer_types": ["mamba", "attention"],
    "position_embedding_type": "nope",
    "intermediate_size": 32,
    "shared_intermediate_size": 96,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_n_groups": 2,
    "mamba_d_state": 16,
    "mamba_d_conv": 3,
    "mamba_expand": 2,
    "mamba_chunk_size": 32,
}
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
ONLY_ATTENTION = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}

CASES = [
    Case(
        name="granite3",
        architecture="granite",
        model_class="GraniteForCausalLM",
        config=GRANITE,
        tokenizer="smollm",
        draws={
            "rope": ROPES[2::6],
            "heads": HEAD_SIZES[:1],
            "biases": BIASES[::2],
            "tying": TYING[1:2],
            "multipliers": [{"attention_multiplier": ABSENT, "logits_scaling": ABSENT}],
        },
    ),
    Case(
        name="granite4-micro",
        architecture="granite",
        model_class="GraniteMoeHybridForCausalLM",
        config=HYBRID | NO_EXPERTS | ONLY_ATTENTION | {"intermediate_size": 96},
        verbatim=True,
        tokenizer="granite",
        converter=Converter(differs={"*.ssm.*": "no layer has a use for it"}),
    ),
    Case(
        name="granite4-hybrid",
        architecture="granitehybrid",
        model_class="GraniteMoeHybridForCausalLM",
        config=HYBRID,
        verbatim=True,
        tokenizer="granite",
        draws={
            "layers": [
                {"layer_types": ["full_attention", "linear_attention"]},
                {"layer_types": ["attention"] * 2},
                {"layer_types": ABSENT},
            ],
            "experts": [NO_EXPERTS],
            "rope": [{"position_embedding_type": "rope"}, {"position_embedding_type": ABSENT}],
            "biases": [BIASES[0], {"mamba_conv_bias": False}, {"mamba_proj_bias": True}],
            "mamba": [
                {"mamba_d_head": "auto", "mamba_n_groups": 1},
                {"mamba_expand": 3, "mamba_d_head": 24},
                {"time_step_limit": [0.0, 0.5]},
            ],
        },
    ),
]

FORTY_LAYERS = {
    "num_hidden_layers": 40,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "attention_multiplier": 0.015625,
    "embedding_multiplier": 12,
    "residual_multiplier": 0.22,
    "tie_word_embeddings": True,
}
GRANITE4 = FORTY_LAYERS | {"vocab_size": 100352, "mamba_d_state": 128}

RELEASES = [
    Release(
        "granite-3.3-2b",
        "granite",
        "granite",
        2_533_539_840,
        FORTY_LAYERS
        | {
            "vocab_size": 49159,
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "logits_scaling": 8.0,
        },
    ),
    Release(
        "granite-4.0-micro",
        "granite",
        "granitemoehybrid",
        3_402_836_480,
        GRANITE4
        | NO_EXPERTS
        | {
            "hidden_size": 2560,
            "shared_intermediate_size": 8192,
            "num_attention_heads": 40,
            "layer_types": ["attention"] * 40,
            "position_embedding_type": "rope",
        },
    ),
    Release(
        "granite-4.0-h-tiny",
        "granitehybrid",
        "granitemoehybrid",
        6_939_037_248,
        GRANITE4
        | {
            "hidden_size": 1536,
            "intermediate_size": 512,
            "num_attention_heads": 12,
            "num_key_value_heads": 4,
            "num_local_experts": 64,
            "num_experts_per_tok": 6,
            "mamba_n_heads": 48,
            "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4,
            "position_embedding_type": "nope",
        },
    ),
]
