"""Qwen3-VL, with and without experts, and the vision tower that later Qwen models share."""

from tests.architectures.case import TINY, Case, Release, Token, Vision
from tests.architectures.settings import WINDOWS, old_rope, rope
from tests.support.model_folders import edit_tensors

IMAGE_TOKENS = {
    "vision_start_token_id": Token("<|vision_start|>"),
    "vision_end_token_id": Token("<|vision_end|>"),
    "image_token_id": Token("<|image_pad|>"),
    "video_token_id": Token("<|video_pad|>"),
}
TOWER = {
    "depth": 3,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "patch_size": 16,
    "num_position_embeddings": 16,
    "out_hidden_size": TINY["hidden_size"],
}
VISION = Vision(
    preprocessor={
        "image_processor_type": "Qwen2VLImageProcessor",
        "image_mean": [0.5, 0.4, 0.6],
        "image_std": [0.5, 0.3, 0.4],
        "patch_size": 16,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "size": {"shortest_edge": 4096, "longest_edge": 65536},
    }
)
SECTIONS = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 5, 5]}
TEXT = TINY | {"rms_norm_eps": 1e-6, "head_dim": 32, "rope_theta": 5e4, "rope_scaling": SECTIONS}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def with_tower(text, **tower):
    return {"text_config": text, "vision_config": TOWER | tower, **IMAGE_TOKENS}


def transpose_experts_as_published(folder):
    def transposed(tensors):
        stacks = {name: tensor for name, tensor in tensors.items() if ".experts." in name}
        return tensors | {name: stack.swapaxes(1, 2).copy() for name, stack in stacks.items()}

    edit_tensors(folder, transposed)


CASES = [
    Case(
        name="qwen3vl",
        architecture="qwen3vl",
        model_class="Qwen3VLForConditionalGeneration",
        config=with_tower(TEXT | {"num_hidden_layers": 3}, deepstack_visual_indexes=[0, 2])
        | {"tie_word_embeddings": True},
        special_tokens=tuple(IMAGE_TOKENS.values()),
        vision=VISION,
        draws={
            # The first has the published proportions, which llama.cpp cannot take as they are.
            "rope": [rope(mrope_section=[8, 4, 4], rope_theta=1e4), old_rope(YARN)],
            "window": WINDOWS[:1],
        },
    ),
    Case(
        name="qwen3vlmoe",
        architecture="qwen3vlmoe",
        model_class="Qwen3VLMoeForConditionalGeneration",
        config=with_tower(TEXT | EXPERTS, deepstack_visual_indexes=[1]),
        special_tokens=tuple(IMAGE_TOKENS.values()),
        publish=transpose_experts_as_published,
        vision=VISION,
        draws={"experts": [{"norm_topk_prob": False, "moe_intermediate_size": 32}]},
    ),
]

_PUBLISHED = {
    "max_position_embeddings": 262144,
    "head_dim": 128,
    "rope_theta": 5e6,
    "rope_scaling": SECTIONS | {"mrope_section": [24, 20, 20]},
}
_DENSE = {"intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
_MIXTURE = {
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}

RELEASES = [
    Release(
        "Qwen3-VL-8B", "qwen3vl", "qwen3_vl", 8_190_735_360, {"text_config": _PUBLISHED | _DENSE}
    ),
    Release(
        "Qwen3-VL-30B-A3B",
        "qwen3vlmoe",
        "qwen3_vl_moe",
        30_532_122_624,
        {"text_config": _PUBLISHED | _MIXTURE},
    ),
]
