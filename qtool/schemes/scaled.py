"""Codes with parameters per block: the scheme behind every type but GGUF's."""

from collections.abc import Sequence
from functools import cache, lru_cache, partial

import numpy as np

from qtool import kernels
from qtool.arrays import (
    Array,
    Box,
    Cast,
    InMemory,
    Mapped,
    broadcast,
    grid_shape,
    reinterpret,
    reshape,
    transpose,
)
from qtool.arrays.boxes import PIECE, touched, whole
from qtool.errors import QtoolError
from qtool.kernels.dtypes import CARRIERS, E8M0, INTEGERS, integer_bits, integer_range, name_of
from qtool.kernels.operands import Data, Overflow, Piece, Scaling, Shape
from qtool.schemes.types import QType, element_bits


class Scaled(Array):
    """The real values `float32(code - zero_point) * scale + bias`, as a float32 array.

    `codes` has one code per element, and `element` names their format: an integer of any width,
    a small float or nf4. A `table` gives each code's value in place of the format's own.
    Each parameter has one entry per block, or a single one for all. Parameters are arrays of any
    numeric dtype, so a scale that is itself quantized is simply another `Scaled`.
    """

    __slots__ = ("bias", "block_shape", "codes", "element", "scale", "table", "zero_point")

    def __init__(
        self,
        codes: Array,
        element: str,
        scale: Array,
        block_shape: Shape,
        zero_point: Array | None = None,
        bias: Array | None = None,
        table: Data | None = None,
    ) -> None:
        super().__init__(codes.shape, "float32")
        if len(block_shape) != len(codes.shape) or min(block_shape, default=1) < 1:
            raise QtoolError(
                "bad_scale", f"blocks of {list(block_shape)} do not fit shape {list(codes.shape)}"
            )
        if codes.dtype not in CARRIERS or codes.itemsize != CARRIERS[element].itemsize:
            raise QtoolError("undecodable", f"{codes.dtype} data cannot hold {element} codes")
        self.codes = reinterpret(codes, code_dtype(element))
        self.element = element
        self.block_shape = clip_blocks(block_shape, codes.shape)
        self.scale = self._per_block(scale, "scale")
        self.zero_point = zero_point and self._per_block(zero_point, "zero point")
        self.bias = bias and self._per_block(bias, "bias")
        self.table = table

    def _per_block(self, parameter: Array, role: str) -> Array:
        grid = grid_shape(self.shape, self.block_shape)
        if parameter.shape == grid:
            return parameter
        if parameter.size == 1:
            return broadcast(reshape(parameter, (1,) * len(grid)), grid)
        # One of full rank says which axes it runs along: a column of scales is never a row.
        lengths, wanted = ([n for n in shape if n != 1] for shape in (parameter.shape, grid))
        if len(parameter.shape) != len(grid) and lengths == wanted:
            return reshape(parameter, grid)
        raise QtoolError(
            "bad_scale",
            f"its {role} has shape {list(parameter.shape)}, but shape {list(self.shape)} "
            f"in blocks of {list(self.block_shape)} needs {list(grid)}",
        )

    @property
    def has_own_table(self) -> bool:
        """Whether the codes mean what their format says, with no other table laid over them."""
        if self.table is None:
            return True
        return not integer_bits(self.element) and np.array_equal(
            self.table, kernels.code_values(self.element)
        )

    def scaling(self, box: Box) -> Scaling:
        """The parameters of the blocks that a box touches."""
        blocks, blocking = touched(box, self.block_shape)
        scale = self.scale.values(blocks)
        if self.element == "int32" and self.scale.size == 1 and not scale.any():
            scale = np.ones_like(scale)  # Arm NN's way of saying "plain integers"
        zero_point = None
        if self.zero_point:
            stored = _zero_point_values(self.zero_point, blocks)
            zero_point = checked_zero_point(stored, self.element)
        return Scaling(blocking, scale, zero_point, self.bias.values(blocks) if self.bias else None)

    def operand(self, box: Box) -> Piece:
        return Piece(self.codes.read(box), self.codes.dtype, self.scaling(box), self.table)

    def read(self, box: Box) -> Data:
        return kernels.decode(self.operand(box))[0]

    @property
    def is_direct(self) -> bool:
        return self.codes.is_direct and self.scale.size <= PIECE

    def decode(
        self, box: Box, dtype: str, overflow: Overflow, out: Data | None = None
    ) -> tuple[Data, int]:
        """With `overflow="error"`, no finite code comes out as NaN or infinity unremarked."""
        piece = self.operand(box)
        data, overflowed = kernels.decode(piece, dtype, overflow, out)
        assert piece.scaling
        scale = piece.scaling.scale
        if overflow == "error" and not is_harmless(scale):
            if self.scale.dtype != E8M0 and not np.isfinite(scale).all():  # E8M0 defines its NaN
                found = scale[~np.isfinite(scale)].flat[0]
                message = f"a scale is {found}; to decode it all the same, use --overflow inf"
                raise QtoolError("bad_scale", message)
            unscaled = kernels.decode(piece._replace(scaling=None))[0]
            overflowed += int((np.isinf(kernels.decode(piece)[0]) & np.isfinite(unscaled)).sum())
        return data, overflowed

    def with_parts(self, codes: Array, scale: Array, zero_point: Array | None) -> "Scaled":
        """Other codes and parameters of the same shapes and dtypes, which need no checks."""
        other = Scaled.__new__(Scaled)
        other.shape, other.dtype, other.element = self.shape, self.dtype, self.element
        other.block_shape, other.bias, other.table = self.block_shape, self.bias, self.table
        other.codes, other.scale, other.zero_point = codes, scale, zero_point
        return other

    def transposed(self, axes: Sequence[int]) -> "Scaled":
        """Axes in another order; the codes and the parameters move together."""
        return Scaled(
            transpose(self.codes, axes),
            self.element,
            transpose(self.scale, axes),
            tuple(self.block_shape[axis] for axis in axes),
            self.zero_point and transpose(self.zero_point, axes),
            self.bias and transpose(self.bias, axes),
            self.table,
        )


def codes_of(array: Array) -> Scaled | None:
    """The codes and parameters behind some values, even where a layout applies a last factor."""
    if isinstance(array, Mapped) and isinstance(inner := array.source, Scaled):
        scale = Mapped(array.function, "float32", Cast(inner.scale, overflow="inf"))
        return Scaled(inner.codes, inner.element, scale, inner.block_shape, inner.zero_point)
    return array if isinstance(array, Scaled) else None


def is_harmless(scale: Data) -> bool:
    """Whether no code is large enough to overflow float32 when multiplied by these scales."""
    return bool(scale.max() < 1e19 and scale.min() > -1e19)


@cache
def code_dtype(element: str) -> str:
    """The dtype of an array of such codes: int4 codes, for one, are held as int8."""
    return CARRIERS[element].name if integer_bits(element) else element


@lru_cache(256)
def clip_blocks(block_shape: Shape, shape: Shape) -> Shape:
    """Blocks no larger than the tensor, so that equal groupings have equal block shapes."""
    return tuple([max(1, min(b, n)) for b, n in zip(block_shape, shape, strict=True)])


def one_block(shape: Shape) -> Shape:
    """The block shape of a single scale for the whole tensor."""
    return tuple([n or 1 for n in shape])


def constant(value: float, dtype: str = "float32") -> Array:
    """One number, as a parameter."""
    return InMemory(np.array(value, dtype))


def checked_zero_point(zero_point: Data, element: str) -> Data | None:
    """Zero points as int32, refused unless they are codes of the type. Small floats have none."""
    if not integer_bits(element):
        if zero_point.any():
            raise QtoolError("bad_zero_point", f"{element} has no zero point other than 0")
        return None
    lowest, highest = integer_range(element)
    if zero_point.size == 1 and (one := zero_point.item()) % 1 == 0 and lowest <= one <= highest:
        return zero_point.astype(np.int32)
    if zero_point.size and name_of(zero_point.dtype) != element:
        if zero_point.dtype.kind == "f" and (fractions := zero_point != np.rint(zero_point)).any():
            found = zero_point[fractions].flat[0]
            raise QtoolError("bad_zero_point", f"zero point {found:g} is not a whole number")
        low, high = zero_point.min().item(), zero_point.max().item()
        if low < lowest or high > highest:
            found = low if low < lowest else high
            message = f"zero point {found:g} is outside {element}'s range, {lowest} to {highest}"
            if lowest <= -high and -low <= highest:
                message += f"; some tools log it with the opposite sign: try {-found:g}"
            raise QtoolError("bad_zero_point", message)
    return zero_point.astype(np.int32)


def checked_codes(codes: Array, element: str) -> Array:
    """Narrow codes that arrive one per byte, refused on reading if the type has no such code."""
    if element_bits(element) >= 8:
        return codes
    return Mapped(partial(_checked_codes, element), codes.dtype, codes)


def _checked_codes(element: str, data: Data) -> Data:
    lowest, highest = integer_range(element) if integer_bits(element) else (0, 15)
    if data.min() < lowest or data.max() > highest:
        found = data.min() if data.min() < lowest else data.max()
        raise QtoolError(
            "undecodable",
            f"code {found} is outside {element}'s range, {lowest} to {highest}; "
            "if the codes are packed, give the true `shape` in --params",
        )
    return data


def given_zero_point(zero_point: Array | None, qtype: QType) -> Array | None:
    """A zero point from a user, checked now if it is small, and dropped if it is 0."""
    if zero_point is None or zero_point.size > PIECE:
        return zero_point
    values = _zero_point_values(zero_point, whole(zero_point.shape)) if zero_point.size else None
    if values is None or not values.any():
        return None
    checked_zero_point(values, qtype.element)
    if not qtype.has_zero_point:
        raise QtoolError(
            "bad_zero_point",
            f"{qtype.name} is symmetric, so its zero point is 0; for another, use {qtype.element}",
        )
    return zero_point


def _zero_point_values(zero_point: Array, blocks: Box) -> Data:
    exact = zero_point.dtype in INTEGERS or zero_point.dtype == "float64"
    return zero_point.read(blocks) if exact else zero_point.values(blocks)
