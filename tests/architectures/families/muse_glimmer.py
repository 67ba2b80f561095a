"""Muse Glimmer."""

from tests.architectures.case import ABSENT, TINY, Case, Release, Token, Vision
from tests.architectures.settings import HEAD_SIZES, ROPES, layer_types
from tests.support.llama_cpp import NEWER

TEXT = TINY | {
    "head_dim": 32,
    "sliding_window": 24,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "qk_scale_factor": 1.7,
    "output_multiplier": 0.8,
    "final_logit_softcapping": 5.0,
}
ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
    "pos_emb_height": 4,
    "pos_emb_width": 4,
}
ROWS, COLUMNS = 6, 10


def clear_border(model):
    """Beyond the table of positions, transformers assumes zeros and llama.cpp repeats the edge."""
    table = model.model.vision_tower.patch_embedder.position_embedding_table.weight.view(4, 4, -1)
    table[[0, -1]] = table[:, [0, -1]] = 0


def embed(model, pixels):
    """llama.cpp's projector leaves the last norm to the language model."""
    import torch

    patches = pixels.reshape(ROWS, 4, COLUMNS, 4, 3).permute(0, 2, 4, 1, 3).flatten(2).flatten(0, 1)
    parts = model.model
    encoded = parts.vision_tower(patches.repeat(1, 2), torch.tensor([[1, ROWS, COLUMNS]]))
    return parts.vision_projection(parts.vision_adapter(encoded.last_hidden_state))


CASES = [
    Case(
        name="muse-glimmer",
        architecture="muse-glimmer",
        model_class="MuseGlimmerForConditionalGeneration",
        config={
            "text_config": TEXT,
            "vision_config": ENCODER,
            "out_hidden_size": 128,
            "projector_hidden_size": 96,
            "image_token_id": Token("<|patch|>"),
            "video_token_id": Token("<|video|>"),
        },
        tokenizer="llama3",
        special_tokens=("<|patch|>", "<|video|>", "<|image_start|>", "<|image_end|>"),
        adjust=clear_border,
        builds=(NEWER,),
        vision=Vision(
            preprocessor={
                "image_processor_type": "MuseGlimmerImageProcessor",
                "image_mean": [0.5, 0.4, 0.3],
                "image_std": [0.2, 0.3, 0.4],
            },
            left_out="patch_embedding",  # its two frames come back as their mean
            image=(4 * ROWS, 4 * COLUMNS),
            embed=embed,
            needs_torchvision=True,
        ),
        draws={
            "rope": ROPES[:2],
            "heads": HEAD_SIZES[2:],
            "layers": [
                layer_types(2)[0],
                layer_types(2)[0] | {"layer_rope_theta": [0, 7.0]},
                {"sliding_window": ABSENT},
            ],
            "others": [
                {"post_norm_eps": 0.1},
                {"attention_bias": True},
                {"qk_scale_factor": ABSENT},
            ],
        },
    ),
]

PUBLISHED = {"text_config": {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}}
RELEASES = [Release("Muse-Glimmer-30B", "muse-glimmer", "muse_glimmer", 27_854_780_928, PUBLISHED)]
