"""A tiny model of each diffusion family in diffusers: its settings, inputs and original names.

`renames` lead from diffusers' names to those of the single-file release, and are applied in order.
Tensors that get one name are fused. diffusers' own loader shows that the result is right.
"""

from typing import NamedTuple


class Case(NamedTuple):
    architecture: str
    model_class: str
    config: dict
    #: The arguments of `forward`. A tuple is the shape of a random tensor, and a list of one tuple
    #: is a list of such a tensor. Other lists become tensors, and `Given` values stay as they are.
    inputs: dict
    renames: dict = {}  # noqa: RUF012
    prefix: str = ""
    #: diffusers cuts one fused matrix at the real model's sizes. These are the tiny model's.
    split: tuple = ()


class Given(NamedTuple):
    value: object


_HEADS = {"num_attention_heads": 2, "attention_head_dim": 128}
_TOKENS = {"hidden_states": (1, 4, 16), "encoder_hidden_states": (1, 4, 32), "timestep": [0.5]}
_IMAGE = _TOKENS | {"hidden_states": (1, 4, 4, 4)}
_VIDEO = _TOKENS | {"hidden_states": (1, 4, 1, 4, 4)}
_MASK = {"encoder_attention_mask": [[1, 1, 1, 1]]}
_GUIDANCE = {"guidance": [2.0]}  # which is exact in bfloat16, even times 1,000
_POOLED = {"pooled_projections": (1, 32)}

_FLUX = _HEADS | {"in_channels": 16, "num_layers": 1, "num_single_layers": 1}
_FLUX |= {"joint_attention_dim": 32}
_FLUX_INPUTS = _TOKENS | {"img_ids": (4, 3), "txt_ids": (4, 3)}
_FINAL_LAYER = {
    r"^proj_out": "final_layer.linear",
    r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
}
_FLUX_NAMES = _FINAL_LAYER | {
    r"^time_\w+\.timestep_embedder": "time_in",
    r"^time_\w+\.guidance_embedder": "guidance_in",
    r"^time_\w+\.text_embedder": "vector_in",
    r"^(\w+_in|distilled.*)\.linear_1": r"\1.in_layer",
    r"^(\w+_in|distilled.*)\.linear_2": r"\1.out_layer",
    r"^(distilled.*norms\.\d)\.weight": r"\1.scale",
    r"^(\w+_modulation\w*)\.linear": r"\1.lin",
    r"^context_embedder": "txt_in",
    r"^x_embedder": "img_in",
    r"^single_transformer_blocks": "single_blocks",
    r"^transformer_blocks": "double_blocks",
    r"^(single\S+)\.(attn\.to_[qkv]|attn\.to_qkv_mlp_proj|proj_mlp)\.": r"\1.linear1.",
    r"^(single\S+)\.(proj_out|attn\.to_out)": r"\1.linear2",
    r"^(single\S+)\.norm\.linear": r"\1.modulation.lin",
    r"^(single\S+)\.attn\.norm_": r"\1.norm.norm_",
    r"\.norm1\.linear": ".img_mod.lin",
    r"\.norm1_context\.linear": ".txt_mod.lin",
    r"\.attn\.to_[qkv]\.": ".img_attn.qkv.",
    r"\.attn\.add_[qkv]_proj": ".txt_attn.qkv",
    r"\.attn\.to_out\.0": ".img_attn.proj",
    r"\.attn\.to_add_out": ".txt_attn.proj",
    r"\.attn\.norm_added_": ".txt_attn.norm.norm_",
    r"\.attn\.norm_": ".img_attn.norm.norm_",
    r"\.norm_q\.weight": ".query_norm.scale",
    r"\.norm_k\.weight": ".key_norm.scale",
    r"\.ff\.": ".img_mlp.",
    r"\.ff_context\.": ".txt_mlp.",
    r"\.(net\.0\.proj|linear_in)\.": ".0.",
    r"\.(net\.2|linear_out)\.": ".2.",
}
_HUNYUAN_NAMES = (
    {
        r"\.token_refiner\.refiner_blocks": ".individual_token_refiner.blocks",
        r"^(context.*)\.attn\.to_[qkv]\.": r"\1.self_attn_qkv.",
        r"^(context.*)\.attn\.to_out\.0": r"\1.self_attn_proj",
        r"^(context.*)\.norm_out\.linear": r"\1.adaLN_modulation.1",
        r"^(context.*)\.ff\.": r"\1.mlp.",
        r"\.time_text_embed\.timestep_embedder\.linear_1": ".t_embedder.mlp.0",
        r"\.time_text_embed\.timestep_embedder\.linear_2": ".t_embedder.mlp.2",
        r"\.time_text_embed\.text_embedder": ".c_embedder",
        r"\.proj_in": ".input_embedder",
    }
    | _FLUX_NAMES
    | {
        r"^(time_in|guidance_in)\.in_layer": r"\1.mlp.0",
        r"^(time_in|guidance_in)\.out_layer": r"\1.mlp.2",
        r"\.norm\.(q|k)\w+_norm\.scale": r".\1_norm.weight",
        r"_attn\.": "_attn_",
        r"\.lin\.": ".linear.",
        r"(_mlp|\d\.mlp)\.0": r"\1.fc1",
        r"(_mlp|\d\.mlp)\.2": r"\1.fc2",
    }
)
_SD3_NAMES = _FINAL_LAYER | {
    r"^pos_embed\.pos_embed": "pos_embed",
    r"^pos_embed\.proj": "x_embedder.proj",
    r"^time_text_embed\.timestep_embedder": "t_embedder",
    r"^time_text_embed\.text_embedder": "y_embedder",
    r"\.linear_1": ".mlp.0",
    r"\.linear_2": ".mlp.2",
    r"^transformer_blocks": "joint_blocks",
    r"\.attn\.add_[qkv]_proj": ".context_block.attn.qkv",
    r"\.attn\.to_add_out": ".context_block.attn.proj",
    r"\.attn\.norm_added_": ".context_block.attn.ln_",
    r"\.(norm1|ff)_context": r".context_block.\1",
    r"^(joint_blocks\.\d)\.(?!context)": r"\1.x_block.",
    r"\.to_[qkv]\.": ".qkv.",
    r"\.to_out\.0": ".proj",
    r"\.norm_([qk])": r".ln_\1",
    r"\.norm1\.linear": ".adaLN_modulation.1",
    r"\.ff\.net\.0\.proj": ".mlp.fc1",
    r"\.ff\.net\.2": ".mlp.fc2",
}
_AURA_NAMES = {
    r"^time_step_proj\.linear_1": "t_embedder.mlp.0",
    r"^time_step_proj\.linear_2": "t_embedder.mlp.2",
    r"^context_embedder": "cond_seq_linear",
    r"^proj_out": "final_linear",
    r"^norm_out\.linear": "modF.1",
    r"^pos_embed\.pos_embed": "positional_encoding",
    r"^pos_embed\.proj": "init_x_linear",
    r"\.to_out\.0": ".to_o",
    r"^single_transformer_blocks\.0\.ff": "single_layers.0.mlp",
    r"^single_transformer_blocks\.0\.norm1\.linear": "single_layers.0.modCX.1",
    r"^single_transformer_blocks\.0\.attn\.to_": "single_layers.0.attn.w1",
    r"^joint_transformer_blocks": "double_layers",
    r"\.ff\.": ".mlpX.",
    r"\.ff_context": ".mlpC",
    r"\.linear_": ".c_fc",
    r"\.out_projection": ".c_proj",
    r"\.norm1\.linear": ".modX.1",
    r"\.norm1_context\.linear": ".modC.1",
    r"\.(add_|to_add_)([qkvo])(_proj|ut)": r".w1\2",
    r"\.to_": ".w2",
}
_COSMOS_NAMES = {
    r"^time_embed\.t_embedder": "t_embedder.1",
    r"^time_embed\.norm": "t_embedding_norm",
    r"^patch_embed\.proj": "x_embedder.proj.1",
    r"^norm_out\.linear_": "final_layer.adaln_modulation.",
    r"^proj_out": "final_layer.linear",
    r"^transformer_": "",
    r"\.norm1\.linear_": ".adaln_modulation_self_attn.",
    r"\.norm2\.linear_": ".adaln_modulation_cross_attn.",
    r"\.norm3\.linear_": ".adaln_modulation_mlp.",
    r"\.attn1": ".self_attn",
    r"\.attn2": ".cross_attn",
    r"\.to_out\.0": ".output_proj",
    r"\.to_([qkv])": r".\1_proj",
    r"\.norm_([qk])": r".\1_norm",
    r"\.ff\.net\.0\.proj": ".mlp.layer1",
    r"\.ff\.net\.2": ".mlp.layer2",
}
_LTX_NAMES = {
    r"proj_in": "patchify_proj",
    r"time_embed\.": "adaln_single.",
    r"\.norm_([qk])": r".\1_norm",
    r"^av_cross_attn_(\w+_scale_shift|\w+_(\w2\w_gate))": lambda found: (
        f"av_ca_{found[2] or found[1]}_adaln_single"
    ),
    r"(video|audio)_a2v_cross_attn_scale_shift_table": r"scale_shift_table_a2v_ca_\1",
}
_WAN_NAMES = {
    r"^condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"^condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"^condition_embedder\.time_proj": "time_projection.1",
    r"^scale_shift_table": "head.modulation",
    r"^proj_out": "head.head",
    r"scale_shift_table": "modulation",
    r"\.attn1": ".self_attn",
    r"\.attn2": ".cross_attn",
    r"\.to_([qkvo])(ut\.0)?": r".\1",
    r"\.net\.(\d)(\.proj)?": r".\1",
    r"\.norm2": ".norm3",
}
_Z_IMAGE_NAMES = {
    r"^all_(\w+)\.2-1": r"\1",
    r"\.to_[qkv]\.": ".qkv.",
    r"\.to_out\.0": ".out",
    r"\.norm_([qk])": r".\1_norm",
}
_LUMINA_NAMES = _Z_IMAGE_NAMES | {
    r"^time_caption_embed\.caption_embedder": "cap_embedder",
    r"^time_caption_embed\.timestep_embedder\.linear_1": "t_embedder.mlp.0",
    r"^time_caption_embed\.timestep_embedder\.linear_2": "t_embedder.mlp.2",
    r"^norm_out\.linear_1": "final_layer.adaLN_modulation.1",
    r"^norm_out\.linear_2": "final_layer.linear",
    r"\.norm1\.linear": ".adaLN_modulation.1",
    r"\.norm(\d)(\.norm)?": r".attention_norm\1",
    r"\.attn\.": ".attention.",
    r"\.linear_": ".w",
}
#: For two levels, of one layer each.
_UNET_NAMES = {
    r"^(time|add)_embedding\.linear_1": r"\1_embedding.0",
    r"^(time|add)_embedding\.linear_2": r"\1_embedding.2",
    r"^time_embedding": "time_embed",
    r"^add_embedding": "label_emb.0",
    r"^conv_in": "input_blocks.0.0",
    r"^conv_norm_out": "out.0",
    r"^conv_out": "out.2",
    r"(resnets\.\d)\.norm1": r"\1.in_layers.0",
    r"(resnets\.\d)\.norm2": r"\1.out_layers.0",
    r"\.conv1": ".in_layers.2",
    r"\.conv2": ".out_layers.3",
    r"\.time_emb_proj": ".emb_layers.1",
    r"\.conv_shortcut": ".skip_connection",
    r"^down_blocks\.0\.resnets\.0": "input_blocks.1.0",
    r"^down_blocks\.0\.downsamplers\.0\.conv": "input_blocks.2.0.op",
    r"^down_blocks\.1\.resnets\.0": "input_blocks.3.0",
    r"^mid_block\.resnets\.0": "middle_block.0",
    r"^mid_block\.attentions\.0": "middle_block.1",
    r"^mid_block\.resnets\.1": "middle_block.2",
    r"^up_blocks\.0\.upsamplers\.0": "output_blocks.1.1",
    r"^up_blocks\.(\d)\.resnets\.(\d)": lambda found: (
        f"output_blocks.{2 * int(found[1]) + int(found[2])}.0"
    ),
}
_SD1 = {"block_out_channels": (64, 64), "layers_per_block": 1, "cross_attention_dim": 32}
_SD1 |= {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
_SDXL = _SD1 | {"addition_embed_type": "text_time", "use_linear_projection": True}
_SDXL |= {"addition_time_embed_dim": 8, "projection_class_embeddings_input_dim": 80}
_SD1_INPUTS = {"sample": (1, 4, 8, 8), "timestep": [5], "encoder_hidden_states": (1, 4, 32)}
_SDXL_INPUTS = _SD1_INPUTS | {"added_cond_kwargs": {"text_embeds": (1, 32), "time_ids": (1, 6)}}
_UNET, _PREFIX = "UNet2DConditionModel", "model.diffusion_model."

_LTX = _HEADS | {"in_channels": 16, "out_channels": 16, "num_layers": 1}
_LTX |= {"cross_attention_dim": 256, "caption_channels": 32}
_LTX_INPUTS = _TOKENS | _MASK | {"num_frames": 1, "height": 2, "width": 2}

CASES = {
    "flux1": Case(
        "flux",
        "FluxTransformer2DModel",
        _FLUX | {"pooled_projection_dim": 32, "guidance_embeds": True},
        _FLUX_INPUTS | _POOLED | _GUIDANCE,
        _FLUX_NAMES,
        split=(256, 256, 256, 1024),
    ),
    "flux2": Case(
        "flux",
        "Flux2Transformer2DModel",
        _FLUX,
        _TOKENS | {"img_ids": (4, 4), "txt_ids": (4, 4)} | _GUIDANCE,
        _FLUX_NAMES,
    ),
    "chroma": Case(
        "flux",
        "ChromaTransformer2DModel",
        _FLUX | {"approximator_hidden_dim": 64, "approximator_layers": 1},
        _FLUX_INPUTS,
        _FLUX_NAMES,
        split=(256, 256, 256, 1024),
    ),
    "sd3": Case(
        "sd3",
        "SD3Transformer2DModel",
        _HEADS
        | {"in_channels": 4, "num_layers": 2, "joint_attention_dim": 32, "qk_norm": "rms_norm"}
        | {"caption_projection_dim": 256, "pooled_projection_dim": 32, "pos_embed_max_size": 4},
        _IMAGE | _POOLED,
        _SD3_NAMES,
        _PREFIX,
    ),
    "aura": Case(
        "aura",
        "AuraFlowTransformer2DModel",
        _HEADS
        | {"num_mmdit_layers": 1, "num_single_dit_layers": 1, "joint_attention_dim": 32}
        | {"caption_projection_dim": 256, "pos_embed_max_size": 16},
        _IMAGE,
        _AURA_NAMES,
    ),
    "hidream": Case(
        "hidream",
        "HiDreamImageTransformer2DModel",
        _HEADS
        | {"patch_size": 2, "in_channels": 4, "num_layers": 1, "num_single_layers": 1}
        | {"caption_channels": [32, 32], "text_emb_dim": 32, "llama_layers": [0, 1]}
        | {"axes_dims_rope": (64, 32, 32), "max_resolution": (4, 4)}
        # The router is too large to count as small, and no near tie can change its choice.
        | {"num_routed_experts": 5, "num_activated_experts": 5},
        {"hidden_states": (1, 4, 4, 4), "timesteps": [5.0], "pooled_embeds": (1, 32)}
        | {"encoder_hidden_states_t5": (1, 4, 32), "encoder_hidden_states_llama3": (2, 1, 4, 32)},
    ),
    "qwen_image": Case(
        "qwen_image",
        "QwenImageTransformer2DModel",
        _HEADS | {"in_channels": 16, "num_layers": 1, "joint_attention_dim": 32},
        _TOKENS | {"img_shapes": Given([(1, 2, 2)])},
    ),
    "z_image": Case(
        "lumina2",
        "ZImageTransformer2DModel",
        {"in_channels": 4, "dim": 256, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2}
        | {"n_kv_heads": 2, "cap_feat_dim": 32},
        {"x": [(4, 1, 4, 4)], "t": [0.5], "cap_feats": [(4, 32)]},
        _Z_IMAGE_NAMES,
    ),
    "lumina2": Case(
        "lumina2",
        "Lumina2Transformer2DModel",
        {"in_channels": 4, "hidden_size": 256, "num_layers": 1, "num_refiner_layers": 1}
        | {"num_attention_heads": 2, "num_kv_heads": 1, "axes_dim_rope": (64, 32, 32)}
        | {"cap_feat_dim": 32},
        _IMAGE | _MASK,
        _LUMINA_NAMES,
        split=(256, 128, 128),
    ),
    "wan": Case(
        "wan",
        "WanTransformer3DModel",
        _HEADS | {"in_channels": 4, "text_dim": 32, "ffn_dim": 512, "num_layers": 1},
        _VIDEO,
        _WAN_NAMES,
    ),
    "hunyuan_video": Case(
        "hyvid",
        "HunyuanVideoTransformer3DModel",
        _HEADS
        | {"in_channels": 4, "num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1}
        | {"text_embed_dim": 32, "pooled_projection_dim": 32},
        _VIDEO | _MASK | _POOLED | _GUIDANCE,
        _HUNYUAN_NAMES,
        split=(256, 256, 256, 1024),
    ),
    "ltx": Case("ltxv", "LTXVideoTransformer3DModel", _LTX, _LTX_INPUTS, _LTX_NAMES, _PREFIX),
    "ltx2": Case(
        "ltxv",
        "LTX2VideoTransformer3DModel",
        _LTX
        | {"audio_in_channels": 16, "audio_out_channels": 16, "audio_num_attention_heads": 2}
        | {"audio_cross_attention_dim": 128},
        _LTX_INPUTS
        | {"audio_hidden_states": (1, 4, 16), "audio_encoder_hidden_states": (1, 4, 32)}
        | {"audio_num_frames": 4},
        _LTX_NAMES,
        _PREFIX,
    ),
    "cosmos": Case(
        "cosmos",
        "CosmosTransformer3DModel",
        _HEADS
        | {"in_channels": 4, "num_layers": 1, "text_embed_dim": 32, "max_size": (4, 8, 8)}
        | {"extra_pos_embed_type": None, "concat_padding_mask": False},
        _VIDEO,
        _COSMOS_NAMES,
        "net.",
    ),
    "sd1": Case("sd1", _UNET, _SD1, _SD1_INPUTS, _UNET_NAMES, _PREFIX),
    "sdxl": Case("sdxl", _UNET, _SDXL, _SDXL_INPUTS, _UNET_NAMES, _PREFIX),
    "sd1_diffusers": Case("sd1", _UNET, _SD1, _SD1_INPUTS),
    "sdxl_diffusers": Case("sdxl", _UNET, _SDXL, _SDXL_INPUTS),
}
