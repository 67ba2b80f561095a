"""Ways of putting codes and scales together that several published layouts share."""

from math import gcd, prod

import numpy as np

from qtool.arrays import (
    Array,
    Gathered,
    Generated,
    Mapped,
    as_bytes,
    grid_shape,
    reinterpret,
    reshape,
    transpose,
    unpack,
    unpack_along,
)
from qtool.errors import QtoolError
from qtool.kernels.dtypes import E4M3, E8M0, FLOATS
from qtool.kernels.operands import Shape
from qtool.layouts.inventory import Decoded
from qtool.layouts.shared.modules import Module
from qtool.schemes.blocking import in_groups, in_tiles, stated_blocks
from qtool.schemes.scaled import Scaled, constant, one_block
from qtool.schemes.types import TYPES

#: The dtypes in which powers of two are stored as their exponent.
EXPONENTS = ("uint8", E8M0)
SCALES = (*FLOATS, *EXPONENTS)
#: In AWQ's order, the nibble of a word that holds each of its eight outputs.
INTERLEAVED = (0, 4, 1, 5, 2, 6, 3, 7)


def real_scale(scale: Array) -> Array:
    return reinterpret(scale, E8M0) if scale.dtype == "uint8" else scale


def fp4_codes(packed: Array, high_first: bool = False) -> Array:
    """Two E2M1 codes from each byte."""
    if not packed.shape:
        raise QtoolError("undecodable", "its packed codes have no rows")
    return unpack(packed, 4, as_bytes(packed).shape[-1] * 2, high_first=high_first)


def packed_outputs(words: Array, order: Shape) -> Array:
    """Words `[n, O/8]` as 4-bit codes `[O, n]`, transposed while they are still packed."""
    return unpack_along(transpose(as_bytes(words)), 4, 0, order)


def fits_tiles(scale: Array | None) -> bool:
    """Whether these scales could as well be ComfyUI's, which are in tiles of 128 by 4."""
    rows, columns = scale.shape if scale and len(scale.shape) == 2 else (1, 1)
    return rows % 128 == columns % 4 == 0


def per_tensor_fp8(codes: Array, scale: Array) -> Decoded:
    return Decoded(Scaled(codes, codes.dtype, scale, one_block(codes.shape)), codes.dtype)


def microscaled(type: str, codes: Array, scale: Array) -> Decoded:
    """mxfp4, mxfp8 or nvfp4, whose blocks are fixed. A scale of bytes has the type's format."""
    qtype = TYPES[type]
    assert isinstance(qtype.blocks, int) and qtype.scale_format
    if scale.dtype == "uint8":
        scale = reinterpret(scale, qtype.scale_format)
    return Decoded(Scaled(codes, qtype.element, scale, in_groups(codes.shape, qtype.blocks)), type)


def nvidia_fp4(module: Module, codes: Array, scale: Array) -> Decoded:
    """nvfp4 whose E4M3 scales are first multiplied by `weight_scale_2`."""
    factor = module.need("weight_scale_2", FLOATS, ())
    return microscaled("nvfp4", codes, Scaled(scale, E4M3, factor, one_block(scale.shape)))


def evident_blocks(shape: Shape, scale: Array) -> Shape | None:
    """The blocks of a single scale, or of one for each row."""
    if scale.size == 1:
        return one_block(shape)
    if len(shape) > 1 and scale.shape in (shape[:-1], (*shape[:-1], 1)):
        return in_groups(shape, shape[-1])
    stack = shape[:-2]
    return in_tiles(shape, shape[-2:]) if scale.shape in (stack, (*stack, 1, 1)) else None


def fits(shape: Shape, blocks: Shape, scale: Array) -> bool:
    """Whether there is exactly one scale for each block. Last axes of 1 may be left out."""
    grid = grid_shape(shape, blocks)
    return scale.size == prod(grid) and (scale.size == 1 or scale.shape == grid[: len(scale.shape)])


def asked_blocks(module: Module, shape: Shape, scale: Array) -> Shape:
    """The blocks that `--params` gives, where neither the shapes nor a config do."""
    if (blocks := stated_blocks(shape, module.facts())) is not None:
        return blocks
    reason = f"no config says how scales of shape {list(scale.shape)} divide shape {list(shape)}"
    if len(scale.shape) != len(shape):
        raise QtoolError("bad_scale", reason)
    likely = [likely_block(n, count) for n, count in zip(shape, scale.shape, strict=True)]
    raise module.lacks(f"{reason}; find the block size and", block_shape=likely)


def likely_block(length: int, count: int) -> int:
    """A size of which `count` blocks cover `length`, preferring a power of two."""
    least = -(-length // count)
    power = 1 << (least - 1).bit_length()
    return power if -(-length // power) == count else least


def flat_blocks(parameter: Array, shape: Shape, size: int) -> tuple[Array, Shape]:
    """A parameter for every `size` values of the flattened tensor, and blocks to go with it.

    Blocks that run across the ends of rows are cut into parts that do not, and that share it.
    """
    part = gcd(shape[-1], size) if shape else 1
    blocks = in_groups(shape, part)
    parameter = reshape(parameter, (parameter.size,))
    if part != size:
        parts = Generated((prod(shape) // part,), "int64", np.asarray)
        index = Mapped(np.floor_divide, "int64", parts, constant(size // part, "int64"))
        parameter = Gathered(parameter, 0, index)
    return reshape(parameter, grid_shape(shape, blocks)), blocks
