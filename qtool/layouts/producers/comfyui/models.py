"""Where ComfyUI takes a file's codes for weights, or its packed shapes for the model's sizes."""

import re
from collections.abc import Mapping

from qtool.schemes.tensor import Tensor

#: Parts that it builds from plain layers, whatever markers they have.
_UNSCALED = {
    "CLIP": r"(.*\.)?((text|vision)_model\.encoder\.layers|transformer\.resblocks)\..*"
    r"|(.*\.)?(clip_[lgh]|conditioner\.embedders)\..*|(text|visual)_projection",
    "a VAE": r"(first_stage_model|vae)\..*|(en|de)coder\.mid_block\..*",
}
#: Of the T5 encoders it looks for markers only in XXL. These are base, ByT5 and Pile-T5-XL.
_UNSCALED_T5_WIDTHS = (768, 1472, 2048)
_T5_NORM = "encoder.final_layer_norm.weight"

_PREFIX = re.compile(r"^(model\.diffusion_model|model\.model|model|net)\.")
#: Names that it maps to its own, one by one, with no entry for a scale.
_DIFFUSERS = re.compile(
    r"down_blocks\.\d+\.(attentions|resnets)\.|(joint|single)_transformer_blocks\."
    r"|noise_refiner\.0\.attention\.norm_k\.|pos_embed\.proj\.bias"
)
#: Models that have `transformer_blocks` under ComfyUI's own names too: Qwen-Image, LTX, ACE-Step.
_NATIVE = ("img_in.", "txt_norm.", "patchify_proj.", "genre_embedder.")

#: It works out a model's sizes from the columns of these, and of others outside the blocks.
_MEASURED = re.compile(
    r"(.*\.)?(?!proj_in)\w+_in(\..*)?|(.*\.)?transformer_blocks\.0\.attn2\.to_k"
    r"|(.*\.)?(blocks\.0\.norm1\.linear|transformer\.layers\.0\.self_attn\.to_qkv)"
    r"|.*\.to_local_embed\.0|.*down_blocks\.1\.0\.channelwise\.0"
)
_IN_BLOCK = re.compile(r"(blocks?|layers?|refiner)\.\d+\.|_blocks\.")
_SIZES = "ComfyUI reads the model's sizes from such layers, and nvfp4 halves their rows' length"


class ComfyLoader:
    """How ComfyUI will treat one file."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        names = [_PREFIX.sub("", name) for name in tensors]
        has_blocks = any(name.startswith("transformer_blocks.") for name in names)
        self._is_renamed = any(map(_DIFFUSERS.match, names)) or (
            has_blocks and not any(name.startswith(_NATIVE) for name in names)
        )
        self._small_t5s = tuple(
            name.removesuffix(_T5_NORM) + "encoder."
            for name, tensor in tensors.items()
            if name.endswith(_T5_NORM) and tensor.size in _UNSCALED_T5_WIDTHS
        )
        self._has_blocks = any(map(_IN_BLOCK.search, names))

    def why_unscaled(self, layer: str) -> str | None:
        if self._is_renamed:
            return (
                "ComfyUI drops the scales of a model with diffusers' names as it renames it "
                "(start from the model's single-file release)"
            )
        if layer.startswith(self._small_t5s):
            return "ComfyUI ignores the scales of a T5 smaller than XXL"
        part = next((part for part, names in _UNSCALED.items() if re.fullmatch(names, layer)), None)
        return part and f"ComfyUI ignores the scales of {part}"

    def why_unpacked(self, layer: str) -> str | None:
        return _SIZES if _MEASURED.fullmatch(layer) else None

    def why_best_unpacked(self, layer: str) -> str | None:
        """Each new model is measured by other layers, nearly always at its ends."""
        return _SIZES if self._has_blocks and not _IN_BLOCK.search(layer) else None
