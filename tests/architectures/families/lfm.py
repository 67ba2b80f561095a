"""LFM2, its mixture of experts, and LFM3."""

from tests.architectures.case import ABSENT, TINY, Case, Release, changed
from tests.architectures.settings import HEAD_SIZES, ROPES, TYING
from tests.support.llama_cpp import NEWER

LFM = changed(TINY, {"rms_norm_eps": ABSENT, "norm_eps": 1e-3, "conv_L_cache": 4})
LAYERS = {"layer_types": ["conv", "full_attention"], "rope_theta": 1e5}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def ropes(**full):
    sliding = {"rope_type": "default", "rope_theta": 500.0}
    full = {"rope_theta": 2000.0} | full
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


CASES = [
    Case(
        name="lfm2",
        architecture="lfm2",
        model_class="Lfm2ForCausalLM",
        config=LFM | LAYERS | {"intermediate_size": 120, "block_multiple_of": 32},
        tokenizer="lfm2",
        draws={
            "rope": ROPES[:3],
            "heads": HEAD_SIZES[:1],
            "layers": [{"layer_types": ABSENT, "full_attn_idxs": [0]}, {"layer_types": ABSENT}],
            "width": [
                {"block_ff_dim": 192, "block_ffn_dim_multiplier": 1.3},
                {"block_auto_adjust_ff_dim": False},
            ],
            "convolution": [{"conv_bias": True}, {"conv_L_cache": 1}],
            "tying": [{"tie_embedding": False}],
        },
    ),
    Case(
        name="lfm2moe",
        architecture="lfm2moe",
        model_class="Lfm2MoeForCausalLM",
        config=LFM
        | LAYERS
        | {"num_dense_layers": 1, "num_experts": 4, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 32},
        tokenizer="lfm2",
        draws={
            "bias": [{"use_expert_bias": False}],
            "weights": [{"routed_scaling_factor": 2.5}, {"norm_topk_prob": False}],
            "layers": [{"num_dense_layers": 0}],
        },
    ),
    Case(
        name="lfm3",
        architecture="lfm3",
        model_class="Lfm3ForCausalLM",
        config=LFM
        | ropes(rope_type="proportional", partial_rotary_factor=0.25)
        | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "sliding_attention"]}
        | {"head_dim": 32, "sliding_window": 24},
        tokenizer="lfm2",
        builds=[NEWER],
        draws={
            "rope": [
                {"rope_parameters": ABSENT},
                ropes(rope_type="default", partial_rotary_factor=0.5),
                ropes(**YARN),
            ],
            "layers": [
                {"layer_types": ABSENT, "num_hidden_layers": 5},
                {"layer_types": ["conv", "sliding_attention", "conv"]},
                {"layer_types": ["conv", "full_attention", "conv"]},
            ],
            "parts": [{"use_sandwich_norm": False}, {"use_attention_gate": False}],
            "epsilon": [{"rms_norm_eps": 0.02}],
            "tying": TYING[1:2],
        },
    ),
]

#: As it was first published, with code of its own and a rope that is proportional in all but name.
FIRST_LFM3 = {"auto_map": {"AutoConfig": "configuration_lfm3.Lfm3Config"}} | ropes(
    rope_type="default", rope_theta=1e6, partial_rotary_factor=0.5
)

RELEASES = [
    Release(
        "LFM2-1.2B",
        "lfm2",
        "lfm2",
        1_170_340_608,
        {
            "hidden_size": 2048,
            "block_ff_dim": 12288,
            "num_hidden_layers": 16,
            "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        },
    ),
    Release(
        "LFM2-8B-A1B",
        "lfm2moe",
        "lfm2_moe",
        8_339_930_560,
        {
            "num_hidden_layers": 24,
            "layer_types": [
                "full_attention" if number in (2, 6, 10, 14, 18, 21) else "conv"
                for number in range(24)
            ],
        },
    ),
    Release(
        "LFM3-1.7B", "lfm3", "lfm3", 1_728_801_536, FIRST_LFM3 | {"max_position_embeddings": 262144}
    ),
]
