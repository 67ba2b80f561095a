"""Gemma 4 in its three kinds: E2B and E4B, the mixture, and the "unified" model."""

from tests.architectures.case import ABSENT, TINY, Case, Converter, Release, Token, Vision
from tests.architectures.settings import TYING
from tests.support.llama_cpp import NEWER
from tests.support.model_folders import edit_tensors

FULL, SLIDING = "full_attention", "sliding_attention"
PLAIN = {"rope_type": "default", "rope_theta": 300.0}
PROPORTIONAL = {"rope_type": "proportional", "rope_theta": 5e3, "partial_rotary_factor": 0.25}


def ropes(full=PROPORTIONAL, sliding=PLAIN):
    return {"rope_parameters": {FULL: full, SLIDING: sliding}}


#: The converter cannot take an embedding with rows to spare, and no release has one.
DENSE = TINY | ropes() | {"vocab_size": 512}
DENSE |= {"head_dim": 16, "global_head_dim": 32, "sliding_window": 24}
DENSE |= {"layer_types": [SLIDING, FULL], "final_logit_softcapping": 4.0}
#: The larger models use their keys as values in the layers with full attention.
LARGE = DENSE | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
SMALL = DENSE | {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 512,
}
MIXTURE = LARGE | {
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "patch_size": 4,
    "position_embedding_size": 256,
    "use_clipped_linears": True,
    "standardize": True,
}
TOKENS = {
    "boi_token_id": Token("<|image>"),
    "eoi_token_id": Token("<image|>"),
    "image_token_id": Token("<|image|>"),
    "video_token_id": Token("<|video|>"),
    "boa_token_id": Token("<|audio>"),
    "eoa_token_index": Token("<audio|>"),
    "audio_token_id": Token("<|audio|>"),
}
PIXELS = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3, "do_normalize": False, "patch_size": 4}
#: 80 tokens of 12 by 12 pixels.
IMAGE = (96, 120)
ADDED_TOKENS = {"tokenizer.ggml.token_type": "it takes added tokens that are not special for words"}


def temper(model):
    """Attention is not scaled down, so its norms must be. The clamps must bite, but not always."""
    for name, tensor in model.state_dict().items():
        if name.endswith("q_norm.weight"):
            tensor *= 0.3
        elif name.endswith(("put_min", "put_max")):
            tensor.fill_(-2.5 if name.endswith("min") else 2.0)


def keep_unused_projections(folder):
    """As Google's releases do, in the layers that share keys and values."""
    unused = (".0.self_attn.k_", ".0.self_attn.v_")
    edit_tensors(
        folder,
        lambda tensors: (
            tensors
            | {
                name.replace(".0.", ".2."): tensor
                for name, tensor in tensors.items()
                if "language_model" in name and any(part in name for part in unused)
            }
        ),
    )


def embed(model, inputs):
    features = model.get_image_features(inputs.pixel_values, inputs.image_position_ids)
    return features.pooler_output[0]


def embed_patches(model, pixels):
    import torch

    rows, columns = (length // 12 for length in IMAGE)
    patches = pixels.reshape(rows, 12, columns, 12, 3).transpose(1, 2).reshape(1, -1, 12 * 12 * 3)
    places = torch.tensor([[(x, y) for y in range(rows) for x in range(columns)]])
    return model.get_image_features(patches, places).pooler_output[0]


CASES = [
    Case(
        name="gemma4-small",
        architecture="gemma4",
        model_class="Gemma4ForConditionalGeneration",
        config={"text_config": SMALL, "vision_config": ENCODER, **TOKENS},
        verbatim=True,
        tokenizer="gemma4",
        special_tokens=tuple(TOKENS.values()),
        adjust=temper,
        publish=keep_unused_projections,
        converter=Converter(
            differs=ADDED_TOKENS | {"blk.2.attn_[kv]*": "the model never uses them"}
        ),
        vision=Vision(
            preprocessor=PIXELS | {"image_processor_type": "Gemma4ImageProcessor"},
            image=IMAGE,
            embed=embed,
        ),
    ),
    Case(
        name="gemma4-mixture",
        architecture="gemma4",
        model_class="Gemma4ForCausalLM",
        config=MIXTURE,
        tokenizer="gemma4",
        adjust=temper,
        converter=Converter(differs=ADDED_TOKENS),
        draws={
            "rope": [
                ropes(PLAIN),
                ropes(PROPORTIONAL | {"factor": 2.0, "partial_rotary_factor": 0.5}),
                ropes({"rope_type": "linear", "rope_theta": 5e3, "factor": 4.0}),
                ropes({"rope_type": "yarn", "rope_theta": 5e3, "factor": 4.0}),
                ropes(sliding=PROPORTIONAL),
                {"rope_parameters": ABSENT},
            ],
            "layers": [
                {"layer_types": [SLIDING, SLIDING]},
                {"layer_types": ABSENT},
                {
                    "num_hidden_layers": 5,
                    "layer_types": [FULL, SLIDING, SLIDING, SLIDING, FULL],
                    "num_kv_shared_layers": 2,
                },
                SMALL,
            ],
            "heads": [
                {"attention_k_eq_v": False},
                {"per_layer_config": {"1": {"head_dim": 64, "num_key_value_heads": 4}}},
                {"per_layer_config": {"0": {"head_dim": 64}}},
            ],
            "others": [
                {"final_logit_softcapping": None},
                {"enable_moe_block": False},
                {"attention_bias": True},
                {"hidden_activation": "silu"},
                {"use_bidirectional_attention": "all"},
                {"use_bidirectional_attention": "vision"},
            ],
            "tying": TYING,
        },
    ),
    Case(
        name="gemma4-unified",
        architecture="gemma4",
        model_class="Gemma4UnifiedForConditionalGeneration",
        config={
            "text_config": LARGE,
            "vision_config": {
                "patch_size": 4,
                "mm_embed_dim": 32,
                "output_proj_dims": 32,
                "mm_posemb_size": 64,
            },
            "audio_config": {"audio_embed_dim": 32},
            **TOKENS,
        },
        tokenizer="gemma4",
        special_tokens=tuple(TOKENS.values()),
        adjust=temper,
        builds=(NEWER,),
        warnings={"embed_audio|audio tower": "qtool converts only the vision tower"},
        converter=Converter(
            differs=ADDED_TOKENS | {"*audio*": "it is left out", "mm.a.*": "it is left out"}
        ),
        vision=Vision(
            preprocessor=PIXELS | {"image_processor_type": "Gemma4UnifiedImageProcessor"},
            left_out="embed_audio",
            image=IMAGE,
            embed=embed_patches,
            needs_torchvision=True,
        ),
    ),
]


def release(name, values, *, period, **text):
    layers = text["num_hidden_layers"]
    text["layer_types"] = [SLIDING if (n + 1) % period else FULL for n in range(layers)]
    config = {"text_config": text | {"final_logit_softcapping": 30.0}}
    return Release(name, "gemma4", "gemma4", values, config)


PUBLISHED_LARGE = {
    "period": 6,
    "sliding_window": 1024,
    "max_position_embeddings": 262144,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "use_bidirectional_attention": "vision",
}
RELEASES = [
    release(
        "gemma-4-E2B",
        4_628_569_379,
        period=5,
        hidden_size=1536,
        intermediate_size=6144,
        num_hidden_layers=35,
        num_key_value_heads=1,
        num_kv_shared_layers=20,
        use_double_wide_mlp=True,
    ),
    release(
        "gemma-4-E4B",
        7_463_013_418,
        period=6,
        hidden_size=2560,
        intermediate_size=10240,
        num_hidden_layers=42,
        num_key_value_heads=2,
        num_kv_shared_layers=18,
    ),
    release(
        "gemma-4-26B-A4B",
        25_233_141_790,
        **PUBLISHED_LARGE,
        hidden_size=2816,
        intermediate_size=2112,
        num_hidden_layers=30,
        num_attention_heads=16,
        num_key_value_heads=8,
        num_global_key_value_heads=2,
        enable_moe_block=True,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
    ),
    release(
        "gemma-4-31B",
        30_697_345_340,
        **PUBLISHED_LARGE,
        hidden_size=5376,
        intermediate_size=21504,
        num_hidden_layers=60,
        num_attention_heads=32,
        num_key_value_heads=16,
        num_global_key_value_heads=4,
    ),
]
