"""Gemma 2, and Gemma 3 with and without its vision tower."""

from tests.architectures.case import ABSENT, TINY, Case, Token, Vision
from tests.architectures.settings import USUAL, layer_types, old_rope
from tests.support.model_folders import edit_tensors

GEMMA = TINY | {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 24}
#: Every sixth layer has full attention.
GEMMA3 = GEMMA | {"num_hidden_layers": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
SIGLIP = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 112,
    "patch_size": 14,
    "vision_use_head": False,
}
IMAGE_TOKENS = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
DRAWS = USUAL | {
    "activation": [{"hidden_activation": name} for name in ("silu", "relu", ABSENT)],
    "scalar": [{"query_pre_attn_scalar": value} for value in (12, ABSENT)],
    "caps": [
        {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
        {"attn_logit_softcapping": None, "final_logit_softcapping": None},
        {"attn_logit_softcapping": ABSENT, "final_logit_softcapping": ABSENT},
    ],
    "direction": [{"use_bidirectional_attention": True}],
}


def ropes(full, sliding):
    parameters = {"full_attention": full, "sliding_attention": sliding}
    return {"rope_parameters": parameters, "rope_theta": ABSENT, "rope_local_base_freq": ABSENT}


def name_tower_as_published(folder):
    """Today's transformers leaves a level out of the names that Google's releases have."""
    edit_tensors(
        folder,
        lambda tensors: {
            name.replace("vision_tower.", "vision_tower.vision_model."): tensor
            for name, tensor in tensors.items()
        },
    )


PLAIN = {"rope_type": "default", "rope_theta": 300.0}
LINEAR = {"rope_type": "linear", "rope_theta": 5e4, "factor": 4.0}

CASES = [
    Case(
        name="gemma2",
        architecture="gemma2",
        model_class="Gemma2ForCausalLM",
        config=GEMMA | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 4.0},
        tokenizer="gemma",
        draws=DRAWS | {"window": [*layer_types(2), {"sliding_window": ABSENT}]},
    ),
    Case(
        name="gemma3-text",
        architecture="gemma3",
        model_class="Gemma3ForCausalLM",
        config=GEMMA3,
        tokenizer="gemma",
        draws=DRAWS
        | {
            "rope": [
                ropes(LINEAR, PLAIN),
                ropes(PLAIN, LINEAR),
                old_rope({"rope_type": "yarn", "factor": 4.0}) | {"rope_local_base_freq": 300.0},
                old_rope(ABSENT, theta=ABSENT) | {"rope_local_base_freq": ABSENT},
            ],
            "window": [*layer_types(6), {"sliding_window_pattern": 3}, {"sliding_window": ABSENT}],
        },
    ),
    Case(
        name="gemma3-vision",
        architecture="gemma3",
        model_class="Gemma3ForConditionalGeneration",
        config={
            "text_config": GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
            "vision_config": SIGLIP,
            "mm_tokens_per_image": 4,
            **{f"{name}_token_index": Token(text) for name, text in IMAGE_TOKENS.items()},
        },
        tokenizer="gemma",
        special_tokens=tuple(IMAGE_TOKENS.values()),
        publish=name_tower_as_published,
        vision=Vision(
            preprocessor={
                "image_processor_type": "Gemma3ImageProcessor",
                "image_mean": [0.5, 0.4, 0.3],
                "image_std": [0.2, 0.3, 0.4],
                "image_seq_length": 4,
                "size": {"height": 112, "width": 112},
            },
            image=(112, 112),
            embed=lambda model, inputs: model.get_image_features(inputs.pixel_values).pooler_output,
        ),
    ),
]
