"""OLMo 2 and Olmo 3."""

from tests.architectures.case import ABSENT, TINY, Case, Release
from tests.architectures.settings import BIASES, HEAD_SIZES, ROPES, TYING, layer_types

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
PLAIN = {"rope_type": "default", "rope_theta": 2000.0}

CASES = [
    Case(
        name="olmo2",
        architecture="olmo2",
        model_class="Olmo2ForCausalLM",
        config=TINY | {"rope_theta": 5e5},
        tokenizer="olmo2",
        draws={
            "rope": ROPES[:2],
            "heads": HEAD_SIZES[:1],
            "biases": BIASES[:1],
            "tying": TYING[:1],
        },
    ),
    Case(
        name="olmo3",
        architecture="olmo2",
        model_class="Olmo3ForCausalLM",
        config=TINY
        | {"num_hidden_layers": 4, "sliding_window": 24, "rope_theta": 5e5, "rope_scaling": YARN},
        tokenizer="olmo2",
        draws={
            "layers": layer_types(4),
            "rope": [
                {"rope_theta": 2000.0},
                {"rope_scaling": YARN | {"attention_factor": 1.4}},
                {
                    "rope_parameters": {"full_attention": PLAIN, "sliding_attention": PLAIN},
                    "rope_scaling": ABSENT,
                },
                {"rope_parameters": YARN | {"rope_theta": 5e5}, "rope_scaling": ABSENT},
            ],
        },
    ),
]

RELEASES = [
    Release(
        "OLMo-2-1124-7B",
        "olmo2",
        "olmo2",
        7_298_617_344,
        {"vocab_size": 100352, "max_position_embeddings": 4096, "rope_theta": 500000},
    ),
    Release(
        "Olmo-3-7B",
        "olmo2",
        "olmo3",
        7_298_011_136,
        {
            "vocab_size": 100278,
            "max_position_embeddings": 65536,
            "rope_theta": 500000,
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 8.0,
                "original_max_position_embeddings": 8192,
                "attention_factor": 1.2079441541679836,
                "beta_fast": 32,
                "beta_slow": 1,
            },
        },
    ),
]
