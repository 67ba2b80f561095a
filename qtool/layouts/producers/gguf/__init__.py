"""GGUF: a quantized tensor is one array of blocks, perhaps with a scale over all of it."""

from functools import partial
from math import prod

import numpy as np

from qtool.arrays import Array, Cast, Mapped, Unreadable, reshape
from qtool.arrays.boxes import checked_shape
from qtool.errors import QtoolError
from qtool.formats.base import Contents
from qtool.kernels.dtypes import FLOAT8, FLOATS
from qtool.kernels.operands import Shape
from qtool.layouts.inventory import Decoded, Inventory
from qtool.schemes.ggml import Blocks
from qtool.schemes.scaled import Scaled, one_block

#: ComfyUI-GGUF stores some tensors as rows of 256, with the true shape under this and their name.
TRUE_SHAPE = "comfy.gguf.orig_shape."


def claim(inventory: Inventory) -> None:
    for contents in inventory.files:
        if contents.container != "gguf":
            continue
        header = contents.facts
        for name, array in contents.arrays.items():
            scales = _outer_scales(contents, name)
            is_plain = name not in header.types and TRUE_SHAPE + name not in header.values
            if (
                name in inventory.arrays
                and (scales or not is_plain)
                and not isinstance(array, Unreadable)
            ):
                inventory.claim(
                    name, "gguf", [name, *scales], partial(_build, contents, name, scales)
                )


def _outer_scales(contents: Contents, name: str) -> list[str]:
    """The tensors by which llama.cpp multiplies the result of this weight's layer."""
    if not name.endswith(".weight"):
        return []
    weight, layer = contents.arrays[name], name.removesuffix(".weight")
    has_codes = name in contents.facts.types or weight.dtype in FLOAT8
    # In a mixture with norms around its experts, as Gemma 4's, their scales are parameters that
    # the original has too. Only for NVFP4 and FP8 does the converter merge the codes' scales in.
    block, types = layer.removesuffix(".ffn_down_exps"), contents.facts.types
    needs_scale = weight.dtype in FLOAT8 or (name in types and types[name].name == "NVFP4")
    if f"{block}.pre_ffw_norm_2.weight" in contents.arrays and not needs_scale:
        return []
    found = []
    for candidate in (f"{layer}.scale", f"{name}.scale"):
        if scale := contents.arrays.get(candidate):
            # A router's is a parameter that scales its input, and so may any float layer's be.
            is_router = layer.endswith("ffn_gate_inp") and scale.size > 1
            fits = weight.dtype in FLOATS and _is_outer(scale, weight.shape)
            found += [candidate] * (not is_router and (has_codes or fits))
    return found


def _is_outer(scale: Array, shape: Shape) -> bool:
    per_expert = len(shape) == 3 and scale.shape == shape[:1]
    return scale.dtype in FLOATS and (scale.size == 1 or per_expert)


def _build(contents: Contents, name: str, scales: list[str]) -> Decoded:
    data = contents.arrays[name]
    made = Decoded(data, data.dtype)
    if block := contents.facts.types.get(name):
        blocks = Blocks(data, block)
        made = Decoded(blocks, block.name, blocks.block_shape)
    if (shape := contents.facts.values.get(TRUE_SHAPE + name)) is not None:
        made = _reshaped(made, shape)
    if len(scales) > 1:
        raise QtoolError("ambiguous", f"both '{scales[0]}' and '{scales[1]}' would scale it")
    return _scaled(made, scales[0], contents.arrays[scales[0]]) if scales else made


def _reshaped(made: Decoded, shape: object) -> Decoded:
    lengths = shape if isinstance(shape, list) and all(type(n) is int for n in shape) else [-1]
    if min(lengths, default=0) < 0 or prod(lengths) != made.data.size:
        message = (
            f"it has {made.data.size:,} values, but its true shape is said to be {shape!r:.60}"
        )
        raise QtoolError("damaged", message)
    blocks = made.block_shape and (*[1] * (len(lengths) - 1), made.block_shape[-1])
    return made._replace(data=reshape(made.data, checked_shape(lengths)), block_shape=blocks)


def _scaled(made: Decoded, name: str, scale: Array) -> Decoded:
    data, rank = made.data, len(made.data.shape)
    if not _is_outer(scale, data.shape):
        raise QtoolError(
            "bad_scale",
            f"its scale '{name}' is {scale.dtype} of shape {list(scale.shape)}, but should be "
            "one float, or one for each stacked expert",
        )
    scale = reshape(scale, (scale.size, *[1] * rank)[:rank])
    blocks = one_block(data.shape) if scale.size == 1 else (1, *one_block(data.shape[1:]))
    if data.dtype in FLOAT8:
        return Decoded(Scaled(data, data.dtype, scale, blocks), made.type)
    values = Mapped(np.multiply, "float32", Cast(data, "float32"), Cast(scale, "float32"))
    return Decoded(values, made.type, made.block_shape or blocks)
