"""OLMo 2 and Olmo 3."""

from tests.architectures.case import ABSENT, TINY, Case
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
