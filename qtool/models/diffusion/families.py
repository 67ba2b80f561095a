"""The families of diffusion models that both ComfyUI-GGUF and diffusers load from GGUF.

Neither program reads a model's settings from the file. Both work them out from the names and
shapes that the tensors have in the family's single-file release, so those are kept.
"""

from dataclasses import dataclass

#: What comes before the diffusion model's names in a checkpoint that has other models too.
CHECKPOINT_PREFIX = "model.diffusion_model."


@dataclass(frozen=True, kw_only=True)
class DiffusionFamily:
    """`blocks`, `float32` and `unused` are regular expressions for the start of a tensor's name."""

    title: str
    #: `general.architecture`, which must be on ComfyUI-GGUF's list. Relatives share one.
    architecture: str
    #: Tensors by which it is known. A model has all of them.
    marks: tuple[str, ...]
    #: The repeated blocks, whose linear layers are quantized. The embedders and the final layer
    #: are outside them, and stay float, as they are small and every value passes through them.
    blocks: str
    #: Matrices named `weight` that must be F32: embeddings and others that are read directly and
    #: not through a linear layer, and those that diffusers computes with in float32.
    float32: str = ""
    #: What training leaves in a checkpoint.
    unused: str = ""
    #: What comes before each name in the GGUF file.
    prefix: str = ""
    #: Tensors by which it is known under diffusers' names, if ComfyUI cannot load those from GGUF.
    diffusers_marks: tuple[str, ...] = ()
    #: An example of a single-file release, to start from instead.
    release: str = ""
    #: Settings in a config, or tensors beside the model, that change what it computes and that
    #: ComfyUI cannot learn from a GGUF file.
    lost_settings: tuple[str, ...] = ()
    #: What to tell the user about the file.
    note: str = ""


_FLUX_BLOCKS = r"(double|single)_blocks\."
_FLUX_MARKS = ("double_blocks.0.img_attn.proj.weight", "img_in.weight")
_LTX_MARKS = ("patchify_proj.weight", "transformer_blocks.0.scale_shift_table")
_LUMINA_MARKS = ("cap_embedder.1.weight", "context_refiner.0.attention.qkv.weight")
_UNET_BLOCKS = r"input_blocks\.[1-9]|middle_block\.|output_blocks\."
_UNET_MARKS = ("out.2.weight", "middle_block.1.transformer_blocks.0.attn2.to_k.weight")
_DIFFUSERS_UNET_BLOCKS = r"(down|mid|up)_blocks?\."
_DIFFUSERS_UNET_MARKS = (
    "conv_out.weight",
    "mid_block.attentions.0.transformer_blocks.0.attn2.to_k.weight",
)
#: These say that a Stable Diffusion checkpoint predicts something other than the noise.
_PREDICTION_MARKERS = ("v_pred", "edm_mean", "edm_vpred.sigma_max")

#: The first that matches is taken, so a family comes before the one that it is derived from.
FAMILIES = (
    DiffusionFamily(
        title="FLUX.2",
        architecture="flux",
        marks=(*_FLUX_MARKS, "double_stream_modulation_img.lin.weight"),
        blocks=_FLUX_BLOCKS,
        diffusers_marks=("double_stream_modulation_img.linear.weight",),
        release="flux2-dev.safetensors",
    ),
    DiffusionFamily(
        title="Chroma",
        architecture="flux",
        marks=(*_FLUX_MARKS, "distilled_guidance_layer.in_proj.weight"),
        blocks=_FLUX_BLOCKS,
        diffusers_marks=("distilled_guidance_layer.in_proj.weight", "x_embedder.weight"),
        release="Chroma1-HD.safetensors",
    ),
    DiffusionFamily(
        title="FLUX.1",
        architecture="flux",
        marks=_FLUX_MARKS,
        blocks=_FLUX_BLOCKS,
        diffusers_marks=("transformer_blocks.0.attn.norm_added_k.weight", "x_embedder.weight"),
        release="flux1-dev.safetensors",
    ),
    DiffusionFamily(
        title="Stable Diffusion 3",
        architecture="sd3",
        marks=("joint_blocks.0.x_block.attn.qkv.weight",),
        blocks=r"joint_blocks\.",
        diffusers_marks=("transformer_blocks.0.attn.add_q_proj.weight", "pos_embed.proj.weight"),
        release="sd3.5_large.safetensors",
    ),
    DiffusionFamily(
        title="AuraFlow",
        architecture="aura",
        marks=("double_layers.0.attn.w1q.weight",),
        blocks=r"(double|single)_layers\.",
        diffusers_marks=("joint_transformer_blocks.0.attn.to_q.weight", "register_tokens"),
        release="aura_flow_0.3.safetensors",
    ),
    DiffusionFamily(
        title="HiDream",
        architecture="hidream",
        marks=("double_stream_blocks.0.block.ff_i.shared_experts.w3.weight",),
        blocks=r"(double|single)_stream_blocks\.",
        float32=r".*\.ff_i\.gate\.",
    ),
    DiffusionFamily(
        title="Qwen-Image",
        architecture="qwen_image",
        marks=("transformer_blocks.0.img_mod.1.weight", "txt_norm.weight"),
        blocks=r"transformer_blocks\.",
        float32=r"time_text_embed\.addition_t_embedding\.",
        release="qwen_image_edit_2511_bf16.safetensors",
        lost_settings=("zero_cond_t",),
    ),
    DiffusionFamily(
        title="Z-Image",
        architecture="lumina2",
        marks=(*_LUMINA_MARKS, "cap_pad_token"),
        blocks=r"layers\.",
        diffusers_marks=("all_x_embedder.2-1.weight", "cap_pad_token"),
        release="z_image_turbo_bf16.safetensors",
    ),
    DiffusionFamily(
        title="Lumina 2",
        architecture="lumina2",
        marks=_LUMINA_MARKS,
        blocks=r"layers\.",
        diffusers_marks=("time_caption_embed.caption_embedder.1.weight", "x_embedder.weight"),
        release="lumina_2_model_bf16.safetensors",
    ),
    DiffusionFamily(
        title="Wan",
        architecture="wan",
        marks=("blocks.0.self_attn.norm_q.weight", "head.modulation"),
        blocks=r"(vace_)?blocks\.",
        float32=r"time_embedding\.|motion_encoder\.|trainable_cond_mask\.",
        diffusers_marks=("blocks.0.scale_shift_table", "patch_embedding.weight"),
        release="wan2.1_t2v_14B_bf16.safetensors",
    ),
    DiffusionFamily(
        title="HunyuanVideo",
        architecture="hyvid",
        marks=("double_blocks.0.img_attn_qkv.weight", "img_in.proj.weight"),
        blocks=_FLUX_BLOCKS,
        float32=r"cond_type_embedding\.",
        diffusers_marks=("context_embedder.token_refiner.refiner_blocks.0.norm1.weight",),
        release="mp_rank_00_model_states.pt",
    ),
    DiffusionFamily(
        title="HunyuanVideo",
        architecture="hyvid",
        marks=("double_blocks.0.img_attn.qkv.weight", "img_in.proj.weight"),
        blocks=_FLUX_BLOCKS,
        float32=r"cond_type_embedding\.",
        note="the source has ComfyUI's own names, which diffusers does not know; for diffusers, "
        "start from Tencent's release",
    ),
    DiffusionFamily(
        title="LTX-2",
        architecture="ltxv",
        marks=(*_LTX_MARKS, "audio_patchify_proj.weight"),
        blocks=r"transformer_blocks\.|\w+_connector\.transformer_1d_blocks\.",
        diffusers_marks=("transformer_blocks.0.scale_shift_table", "audio_proj_in.weight"),
        release="ltx-2-19b-dev.safetensors",
    ),
    DiffusionFamily(
        title="LTX-Video",
        architecture="ltxv",
        marks=_LTX_MARKS,
        blocks=r"transformer_blocks\.",
        diffusers_marks=("transformer_blocks.0.scale_shift_table", "proj_in.weight"),
        release="ltxv-13b-0.9.8-dev.safetensors",
    ),
    DiffusionFamily(
        title="Cosmos Predict2",
        architecture="cosmos",
        marks=("blocks.0.mlp.layer1.weight", "blocks.0.adaln_modulation_cross_attn.1.weight"),
        blocks=r"blocks\.",
        float32=r"llm_adapter\.embed\.",
        unused=r"accum_|.*_extra_state$",
        diffusers_marks=("transformer_blocks.0.norm3.linear_1.weight", "patch_embed.proj.weight"),
        release="cosmos_predict2_2B_t2i.safetensors",
    ),
    # diffusers finds a UNet's original names only after the prefix, and ComfyUI-GGUF removes it.
    DiffusionFamily(
        title="SDXL",
        architecture="sdxl",
        marks=(*_UNET_MARKS, "label_emb.0.0.weight"),
        blocks=_UNET_BLOCKS,
        prefix=CHECKPOINT_PREFIX,
        lost_settings=_PREDICTION_MARKERS,
    ),
    DiffusionFamily(
        title="Stable Diffusion 1",
        architecture="sd1",
        marks=_UNET_MARKS,
        blocks=_UNET_BLOCKS,
        float32=r"label_emb\.weight",
        prefix=CHECKPOINT_PREFIX,
        lost_settings=_PREDICTION_MARKERS,
    ),
    # ComfyUI renames a UNet's tensors one for one, so it can take diffusers' names for these.
    DiffusionFamily(
        title="SDXL",
        architecture="sdxl",
        marks=(*_DIFFUSERS_UNET_MARKS, "add_embedding.linear_1.weight"),
        blocks=_DIFFUSERS_UNET_BLOCKS,
    ),
    DiffusionFamily(
        title="Stable Diffusion 1",
        architecture="sd1",
        marks=_DIFFUSERS_UNET_MARKS,
        blocks=_DIFFUSERS_UNET_BLOCKS,
        float32=r"class_embedding\.weight",
    ),
)

DIFFUSION_ARCHITECTURES = frozenset(family.architecture for family in FAMILIES)
FAMILY_TITLES = ", ".join(sorted({family.title for family in FAMILIES}))
