"""Errors counted in B's own codes."""

from functools import cache

import numpy as np

from qtool import kernels
from qtool.arrays import Box
from qtool.kernels.dtypes import FLOAT8, integer_bits
from qtool.kernels.floats import TABULATED
from qtool.kernels.grid import spread
from qtool.kernels.operands import Data, Operand, Piece, Rounding, Shape
from qtool.schemes.scaled import Scaled, constant, one_block
from qtool.schemes.tensor import Tensor
from qtool.schemes.types import TYPES


def counted_codes(tensor: Tensor) -> Scaled | None:
    """The tensor as codes and scales, if it has them. FP8 with no scale has a scale of 1."""
    if tensor.data.dtype in FLOAT8:
        return Scaled(tensor.data, tensor.data.dtype, constant(1), one_block(tensor.shape))
    return tensor.codes


def has_even_steps(codes: Scaled | None) -> bool:
    """Whether the scale is also the distance between any two neighbouring codes."""
    return codes is not None and integer_bits(codes.element) > 0 and codes.table is None


def rounding_of(tensor: Tensor) -> Rounding:
    return tensor.rounding or (TYPES[tensor.type].rounding if tensor.type in TYPES else "half_even")


def step_at(piece: Operand, index: Shape) -> float | None:
    """The distance between codes at one element. Where they are uneven, it is the wider gap."""
    if not isinstance(piece, Piece) or piece.scaling is None:
        return None
    blocking, scale = piece.scaling[:2]
    block = [(i + at) // size for i, size, at in zip(index, *blocking, strict=True)]
    step: float = abs(scale.item(*block))
    if piece.table is not None:
        step *= _gaps(piece.table).item(piece.data.item(*index))
    elif piece.dtype in TABULATED:
        step *= _gaps_of(piece.dtype).item(piece.data.item(*index))
    return step if 0 < step < np.inf else None


def _levels(table: Data) -> tuple[Data, Data]:
    """A table's distinct finite values in order, and the place of each byte among them."""
    levels = np.unique(table[np.isfinite(table)]).astype(np.float64)
    return levels, np.searchsorted(levels, np.resize(table, 256)).clip(max=levels.size - 1)


def _gaps(table: Data) -> Data:
    levels, ranks = _levels(table)
    gaps = np.pad(np.diff(levels), 1)
    wider: Data = np.maximum(gaps[:-1], gaps[1:])[ranks]
    return wider


@cache
def _gaps_of(element: str) -> Data:
    return _gaps(kernels.code_values(element))


@np.errstate(all="ignore")
def distances(values: Data, b: Scaled, box: Box, rounding: Rounding) -> Data:
    """How many codes lie between B's and the one that each of `values` would be given."""
    piece, scaling = b.operand(box), b.scaling(box)
    decoded = kernels.decode(piece)[0]
    comparable = np.isfinite(values) & np.isfinite(decoded) & (values != decoded)

    def each(parameter: Data) -> Data:
        return spread(parameter, values.shape, scaling.blocking)

    if scaling.bias is not None:
        values, scaling = np.asarray(values - each(scaling.bias)), scaling._replace(bias=None)
    source, bits = Piece(values, "float32"), integer_bits(b.element)
    if b.table is not None:
        levels, ranks = _levels(b.table)
        wanted = np.searchsorted((levels[:-1] + levels[1:]) / 2, values / each(scaling.scale))
        held = ranks[piece.data.view(np.uint8)]
    elif not bits:
        ranks = _levels(kernels.code_values(b.element))[1]
        wanted, held = ranks[kernels.encode(source, b.element, scaling).data], ranks[piece.data]
    elif bits <= 16:
        wanted, held = kernels.encode(source, b.element, scaling, rounding).data, piece.data
    else:  # biases, whose codes float32 cannot tell apart, so their values are counted instead
        scale = each(scaling.scale)
        wanted, held = np.rint(values / scale), np.rint(decoded / scale)
    apart = np.abs(np.subtract(wanted, held, dtype=np.float32 if bits <= 16 else np.float64))
    return np.where(comparable, np.nan_to_num(apart), 0)
