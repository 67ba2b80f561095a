"""Qwen3-Next and Qwen3.5, with and without experts, a draft layer and a vision tower."""

import numpy as np

from tests.architectures.case import ABSENT, TINY, Case, Converter, Release, changed
from tests.architectures.families.qwen3vl import IMAGE_TOKENS, VISION, with_tower
from tests.architectures.settings import ACTIVATIONS, TYING, old_rope, rope
from tests.support.model_folders import edit_tensors

LINEAR, FULL = "linear_attention", "full_attention"
#: Three value heads to each key head, so that their order in GGUF is not its own inverse.
HYBRID = TINY | {
    "num_hidden_layers": 3,
    "full_attention_interval": 3,
    "head_dim": 32,
    "rms_norm_eps": 1e-6,
    "linear_conv_kernel_dim": 3,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
ROPE = {"rope_type": "default", "rope_theta": 3000.0, "partial_rotary_factor": 0.5}
QWEN35 = HYBRID | {"rope_parameters": ROPE | {"mrope_section": [3, 3, 2]}}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 96,
}
WITH_DRAFT = {"mtp_num_hidden_layers": 1}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LAYER_TYPES = [
    {"layer_types": [LINEAR, FULL, LINEAR]},
    {"full_attention_interval": ABSENT},
    {"full_attention_interval": 1},
]

INTERVAL = {
    "*.full_attention_interval": "transformers saves only layer_types, and the converter assumes 4"
}
UNKNOWN_TOKEN = {"*.unknown_token_id": "only the tokenizer's class in transformers names it"}
FUSED = dict.fromkeys(
    ("*.attn_qkv*", "*.attn_gate.*", "*.ssm_beta*", "*.ssm_alpha.*"),
    "the converter fuses them, which b9222 cannot load",
)


def add_draft_layer(folder):
    """transformers has no class for the draft layer, so it is made from the last ordinary one."""

    def with_draft(tensors):
        random = np.random.default_rng(0)
        layer = {
            f"mtp.layers.0.{name.partition('.layers.2.')[2]}": random.permuted(tensor)
            for name, tensor in tensors.items()
            if ".layers.2." in name
        }
        norm = layer["mtp.layers.0.input_layernorm.weight"]
        norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        layer |= {f"mtp.{name}.weight": random.permuted(norm) for name in norms}
        joining = random.standard_normal((norm.size, 2 * norm.size), np.float32) / 8
        return tensors | layer | {"mtp.fc.weight": joining.astype(norm.dtype)}

    edit_tensors(folder, with_draft)


CASES = [
    Case(
        name="qwen35",
        architecture="qwen35",
        model_class="Qwen3_5ForCausalLM",
        config=QWEN35 | WITH_DRAFT | {"tie_word_embeddings": True},
        tokenizer="qwen35",
        publish=add_draft_layer,
        converter=Converter(differs=INTERVAL | FUSED),
        draws={
            "rope": [
                old_rope(ABSENT, theta=ABSENT),
                rope(**YARN, mrope_section=[2, 1, 1]),
                rope(partial_rotary_factor=1.0, mrope_section=[8, 4, 4], rope_theta=1e5),
                rope(partial_rotary_factor=1.0, mrope_section=[8, 6, 2]),
            ],
            "layers": LAYER_TYPES,
            "heads": [
                {"linear_num_value_heads": 2},
                {"linear_value_head_dim": 32},
                {"attention_bias": True},
            ],
            "others": [*TYING[1:], ACTIVATIONS[0], {"rms_norm_eps": 1e-5}],
        },
    ),
    Case(
        name="qwen35moe",
        architecture="qwen35moe",
        model_class="Qwen3_5MoeForConditionalGeneration",
        config=with_tower(changed(QWEN35 | EXPERTS | WITH_DRAFT, {"intermediate_size": ABSENT})),
        tokenizer="qwen35",
        special_tokens=tuple(IMAGE_TOKENS.values()),
        vision=VISION,
        saving={"save_original_format": False},
        publish=add_draft_layer,
        converter=Converter(differs=INTERVAL | UNKNOWN_TOKEN),
        draws={"experts": [{"norm_topk_prob": False, "mlp_only_layers": [0]}]},
    ),
    Case(
        name="qwen3next",
        architecture="qwen3next",
        model_class="Qwen3NextForCausalLM",
        config=HYBRID | EXPERTS | {"rope_theta": 3000.0, "partial_rotary_factor": 0.5},
        publish=add_draft_layer,
        converter=Converter(options=["--no-mtp"], differs=INTERVAL),
        draws={
            "rope": [old_rope(YARN)],
            "experts": [{"norm_topk_prob": False}, {"mlp_only_layers": [0]}],
        },
    ),
]

PUBLISHED = {
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]},
}
_SMALLEST = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
}
_LARGEST_DENSE = {
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
}

RELEASES = [
    Release(
        "Qwen3.5-0.8B",
        "qwen35",
        "qwen3_5",
        752_393_024,
        {"text_config": PUBLISHED | _SMALLEST, "tie_word_embeddings": True},
    ),
    Release(
        "Qwen3.5-27B",
        "qwen35",
        "qwen3_5",
        26_895_998_464,
        {"text_config": PUBLISHED | _LARGEST_DENSE},
    ),
    Release(
        "Qwen3.5-35B-A3B", "qwen35moe", "qwen3_5_moe", 34_660_610_688, {"text_config": PUBLISHED}
    ),
    Release(
        "Qwen3-Next-80B-A3B",
        "qwen3next",
        "qwen3_next",
        79_674_391_296,
        {"max_position_embeddings": 262144, "rope_theta": 1e7, "intermediate_size": 5120},
    ),
]
