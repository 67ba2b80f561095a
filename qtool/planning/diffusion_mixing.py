"""The types that a mix gives to the tensors of a diffusion model.

A mix means what it means to ComfyUI-GGUF's patched llama-quantize, so that a file has about the
size of the published ones with its name.
"""

import re
from typing import NamedTuple

from qtool.errors import Finding, counted, natural_key
from qtool.kernels.dtypes import FLOAT8, OUTPUT_FLOATS
from qtool.layouts.producers.gguf import mixes
from qtool.layouts.producers.gguf.diffusion import DiffusionWriter, require_decoded

_VALUE = re.compile(r"\.(to_v|v|v_proj|w[12]v)\.weight$")
_FUSED_QKV = re.compile(r"(attn[._]|attention\.)qkv\.weight$")
_DOWN = re.compile(r"\.(w2|ffn\.2|ff\.net\.2|mlp\.layer2|adaln_modulation_mlp\.2)\.weight$")
_TYPE_OF_FIRST_VALUES = "Q5_K"


class _WiderTypes(NamedTuple):
    """The types of the projections to which a mix gives more bits."""

    value: str | None = None
    fused_qkv: str | None = None
    down: str | None = None
    #: How many value projections, from the first, get `_TYPE_OF_FIRST_VALUES`.
    first_values: int = 0


_WIDER = {
    "Q2_K": _WiderTypes(value="Q3_K"),
    "Q3_K_M": _WiderTypes(value="Q4_K", fused_qkv="Q4_K", down="Q4_K", first_values=2),
    "Q3_K_L": _WiderTypes(value="Q5_K", fused_qkv="Q4_K", down="Q5_K"),
    "Q4_K_S": _WiderTypes(down="Q5_K", first_values=4),
    "Q4_K_M": _WiderTypes(value="Q6_K", fused_qkv="Q5_K", down="Q6_K"),
    "Q5_K_M": _WiderTypes(value="Q6_K", fused_qkv="Q6_K", down="Q6_K"),
    "Q4_0": _WiderTypes(down="Q4_1"),
    "Q5_0": _WiderTypes(down="Q5_1"),
}


def diffusion_types(
    writer: DiffusionWriter, name: str | None, *, pure: bool
) -> tuple[dict[str, str], list[Finding]]:
    """As `mixed_types` is for a language model."""
    mix, model, tensors = mixes.mix_named(name or "Q8_0"), writer.model, writer.target.tensors
    weights = [t for t in tensors.values() if t.real and model.is_layer_weight(t.name, t.shape)]
    # No GGML type holds the codes of a source in scaled FP8, so what stays float is decoded.
    types = {t.name: "float16" for t in tensors.values() if t.quantized and t.layout != "gguf"}
    findings = []
    if mix.type in OUTPUT_FLOATS:
        types |= {tensor.name: mix.type for tensor in weights}
    else:
        require_decoded(mix.type)
        in_blocks = [tensor for tensor in weights if model.is_in_block(tensor.name)]
        matrices = [tensor for tensor in in_blocks if len(tensor.shape) == 2]
        wanted = _mixed([tensor.name for tensor in matrices], mix, pure)
        fitted = {t.name: mixes.fitted(wanted[t.name], t.shape) for t in matrices}
        types |= {tensor.name: "float16" for tensor in in_blocks} | fitted  # a UNet's convolutions
        if any(tensor.quantized or tensor.type in FLOAT8 for tensor in matrices):
            message = "the source is already quantized, so its errors and the new ones add up; "
            message += "start from the 16-bit model if you have it"
            findings.append(Finding("requantized", "warning", message))
        if others := [type for tensor, type in fitted.items() if type != wanted[tensor]]:
            message = f"the rows of {counted(len(others), 'tensor')} do not fill the blocks; used "
            findings.append(Finding("fallback", "note", message + ", ".join(sorted(set(others)))))
    if name:  # encoding blocks again as the same type could only lose
        types = {tensor: type for tensor, type in types.items() if type != tensors[tensor].type}
    return types, findings


def _mixed(names: list[str], mix: mixes.Mix, pure: bool) -> dict[str, str]:
    types = dict.fromkeys(names, mix.type)
    if pure or not (wider := _WIDER.get(mix.name)):
        return types
    for pattern, type in (
        (_VALUE, wider.value),
        (_FUSED_QKV, wider.fused_qkv),
        (_DOWN, wider.down),
    ):
        types |= dict.fromkeys(filter(pattern.search, names), type or mix.type)
    values = sorted(filter(_VALUE.search, names), key=natural_key)
    return types | dict.fromkeys(values[: wider.first_values], _TYPE_OF_FIRST_VALUES)
