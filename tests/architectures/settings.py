"""Changes to a config that apply to many families, for the `draws` of their cases.

A change that transformers cannot run is passed over, and one that it ignores must be ignored.
"""

from tests.architectures.case import ABSENT

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}


def rope(**parameters):
    """A rope as transformers 5 spells it."""
    spelt = {"rope_theta": 2000.0} | parameters
    return {"rope_parameters": spelt, "rope_scaling": ABSENT, "rope_theta": ABSENT}


def old_rope(scaling, theta=2000.0):
    """A rope as earlier versions spell it."""
    return {"rope_parameters": ABSENT, "rope_scaling": scaling, "rope_theta": theta}


def long_rope(pairs):
    """Phi's kind of scaling, for heads with so many pairs of rotated values."""
    factors = {"long_factor": [1.5 + n for n in range(pairs)], "short_factor": [1.1] * pairs}
    return {"type": "longrope", **factors}


ROPES = [
    old_rope(ABSENT, theta=ABSENT),
    old_rope({"type": "linear", "factor": 3.0}),
    old_rope({"type": "yarn", "factor": 4.0}),
    rope(rope_type="default", partial_rotary_factor=0.5),
    rope(rope_type="dynamic", factor=2.0),
    rope(**_YARN, attention_factor=1.4),
    rope(**_YARN, mscale=1.0, mscale_all_dim=0.5),
    rope(**_YARN, beta_fast=4.0, beta_slow=2.0, truncate=False),
    rope(**_LLAMA3, low_freq_factor=1.0, high_freq_factor=4.0),
]
WINDOWS = [
    {"sliding_window": 24, "use_sliding_window": True, "max_window_layers": 1},
    {"sliding_window": None},
    {"sliding_window": ABSENT},
]
HEAD_SIZES = [
    {"head_dim": 32},
    {"head_dim": ABSENT},
    {"num_key_value_heads": 1},
    {"num_key_value_heads": 4},
]
BIASES = [{"attention_bias": True}, {"attention_bias": False}, {"mlp_bias": True}]
TYING = [{"tie_word_embeddings": value} for value in (True, False, ABSENT)]
ACTIVATIONS = [{"hidden_act": name} for name in ("gelu_pytorch_tanh", "relu")]
EPSILONS = [{"rms_norm_eps": 0.02}, {"rms_norm_eps": ABSENT}]


def layer_types(layers):
    """Sliding layers in two orders, for a model with so many layers."""
    kinds = ["full_attention", "sliding_attention"] * layers
    window = {"sliding_window": 24, "use_sliding_window": True}
    return [window | {"layer_types": kinds[start : start + layers]} for start in (0, 1)]


#: For any model with Llama's names for its settings.
USUAL = {
    "rope": ROPES,
    "heads": HEAD_SIZES,
    "biases": BIASES,
    "tying": TYING,
    "activation": ACTIVATIONS,
    "epsilon": EPSILONS,
}
