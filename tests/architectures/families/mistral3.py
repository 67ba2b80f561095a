"""Ministral 3 with its vision tower, and the language models of the family's other releases."""

from dataclasses import replace

from tests.architectures.case import ABSENT, TINY, Case, Converter, Release, Token, Vision
from tests.architectures.settings import ACTIVATIONS, HEAD_SIZES, WINDOWS
from tests.support.model_folders import edit_tensors

YARN = {
    "rope_type": "yarn",
    "rope_theta": 2000.0,
    "factor": 16.0,
    "original_max_position_embeddings": 32,
    "beta_fast": 4.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
TEXT = TINY | {"model_type": "ministral3", "head_dim": 32, "rms_norm_eps": 1e-5}
PIXTRAL = {
    "model_type": "pixtral",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,  # with fewer, the converter does not know `linear_2`
    "num_attention_heads": 2,
    "image_size": 112,
    "patch_size": 7,
    "hidden_act": "silu",
}


def rope(**changes):
    return {"rope_parameters": {k: v for k, v in (YARN | changes).items() if v is not ABSENT}}


def embed(model, inputs):
    """llama.cpp puts the embedding of [IMG_BREAK] between the rows."""
    import torch

    features = model.get_image_features(inputs.pixel_values, inputs.image_sizes).pooler_output[0]
    rows = features.reshape(4, 6, -1)
    row_break = model.get_input_embeddings().weight[model.config.image_token_index + 1]
    return torch.cat([rows, row_break.expand(4, 1, -1)], dim=1).flatten(0, 1)[:-1]


def expose_embedding(folder):
    """Under its usual name the converter skips it, and then llama.cpp rejects the projector."""
    usual, seen = "language_model.model.embed_tokens.weight", "model.embed_tokens.weight"
    edit_tensors(folder, lambda tensors: {seen: tensors.pop(usual)} | tensors)


MINISTRAL3 = Case(
    name="ministral3",
    architecture="mistral3",
    model_class="Mistral3ForConditionalGeneration",
    config={
        "text_config": TEXT | rope(),
        "vision_config": PIXTRAL,
        "image_token_index": Token("[IMG]"),
        "multimodal_projector_bias": True,
    },
    tokenizer="tekken",
    special_tokens=("[IMG]", "[IMG_BREAK]", "[IMG_END]"),
    converter=Converter(prepare=expose_embedding),
    vision=Vision(
        preprocessor={
            "image_processor_type": "PixtralImageProcessor",
            "image_mean": [0.5, 0.4, 0.3],
            "image_std": [0.2, 0.3, 0.4],
            "patch_size": 7,
            "size": {"longest_edge": 112},
        },
        image=(56, 84),
        embed=embed,
    ),
    draws={
        "rope": [
            rope(mscale_all_dim=0.0, llama_4_scaling_beta=0.0),  # as in Devstral 2
            rope(mscale=0.7, mscale_all_dim=0.4),
            rope(attention_factor=1.3),
            rope(truncate=False),
            rope(rope_type="linear", factor=2.0),
            {"rope_parameters": ABSENT},
        ],
        "heads": HEAD_SIZES,
        "window": WINDOWS[:1],
        "activation": ACTIVATIONS[:1],
    },
)

CASES = [
    MINISTRAL3,
    replace(
        MINISTRAL3,
        name="mistral-small3",
        config=MINISTRAL3.config
        | {
            "text_config": TEXT | {"model_type": "mistral", "sliding_window": None},
            "vision_config": PIXTRAL | {"hidden_act": "gelu"},
            "multimodal_projector_bias": False,
            "tie_word_embeddings": False,
        },
        dtype="float16",
        draws={},
    ),
]

PUBLISHED_YARN = {"rope_theta": 1e6, "original_max_position_embeddings": 16384, "beta_fast": 32.0}
MINISTRAL_3B = {
    "model_type": "ministral3",
    "hidden_size": 3072,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "tie_word_embeddings": True,
    **rope(**PUBLISHED_YARN, llama_4_scaling_beta=0.1),
}
SMALL_3_1 = {
    "model_type": "mistral",
    "vocab_size": 131072,
    "hidden_size": 5120,
    "intermediate_size": 32768,
    "num_hidden_layers": 40,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e9,
    "sliding_window": None,
}
DEVSTRAL_123B = {
    "hidden_size": 12288,
    "intermediate_size": 28672,
    "num_hidden_layers": 88,
    "num_attention_heads": 96,
    **rope(
        rope_theta=1e6,
        factor=64.0,
        original_max_position_embeddings=4096,
        mscale_all_dim=0.0,
        llama_4_scaling_beta=0.0,
    ),
}
RELEASES = [
    Release("Ministral-3-3B", "mistral3", "mistral3", 3_429_006_336, {"text_config": MINISTRAL_3B}),
    Release(
        "Mistral-Small-3.1",
        "mistral3",
        "mistral3",
        23_572_403_200,
        {"text_config": SMALL_3_1, "tie_word_embeddings": False},
    ),
    Release("Devstral-2-123B", "mistral3", "ministral3", 125_025_988_608, DEVSTRAL_123B),
]
