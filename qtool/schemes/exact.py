"""Codes and scales as GGML's blocks, where those hold the same values."""

import numpy as np

from qtool.arrays import Array, Box, extent
from qtool.arrays.boxes import relative, replace_axis
from qtool.errors import QtoolError
from qtool.kernels.block_structs import BLOCK_STRUCTS, IQ4_VALUES, BlockPart, join_blocks
from qtool.kernels.dtypes import E8M0, FLOAT4, integer_bits, integer_range
from qtool.kernels.ggml import BLOCKS
from qtool.kernels.grid import spread
from qtool.kernels.operands import Blocking, Data
from qtool.schemes.ggml import Blocks
from qtool.schemes.parameters import narrowed, widened
from qtool.schemes.scaled import Scaled

_LENGTH = 32
_CENTRED, _OFFSET = ("Q4_0", "Q5_0", "Q8_0"), ("Q4_1", "Q5_1")


def exact_type(scaled: Scaled) -> str | None:
    """The smallest GGML type that has room for these codes. Their scales may yet prove too fine."""
    shape, element, bits = scaled.shape, scaled.element, integer_bits(scaled.element)
    if not shape or shape[-1] % _LENGTH or scaled.block_shape[-1] % _LENGTH:
        return None
    if element == FLOAT4 and scaled.has_own_table and not scaled.bias:
        return "MXFP4"
    if scaled.table is not None:
        is_iq4 = np.array_equal(scaled.table, IQ4_VALUES) and not scaled.bias
        return "IQ4_NL" if is_iq4 else None
    if not 0 < bits <= 8:
        return None
    if scaled.bias is None and _is_centred(scaled):
        return next(name for name in _CENTRED if _bits(name) >= bits)
    return next((name for name in _OFFSET if _bits(name) >= bits), None)


def exact_blocks(scaled: Scaled, type: str) -> Blocks:
    """The same values as blocks of a type. Reading fails at a scale that they cannot hold."""
    least = exact_type(scaled)
    wider = (*_CENTRED, *_OFFSET) if least in _CENTRED else _OFFSET if least in _OFFSET else ()
    if type != least and not (least and type in wider and _bits(type) >= _bits(least)):
        message = f"{type} cannot hold {scaled.element} in blocks of {list(scaled.block_shape)}"
        raise QtoolError("inexact", f"{message} exactly; dequantize it, or quantize it anew")
    return Blocks(_Repacked(scaled, type), type)


def _bits(type: str) -> int:
    return integer_bits(BLOCK_STRUCTS[type].element)


def _is_centred(scaled: Scaled) -> bool:
    """Whether every zero point is the middle code."""
    middle, zero_point = sum(integer_range(scaled.element), 1) // 2, scaled.zero_point
    if zero_point is None:
        return middle == 0
    return all((zero_point.values(box) == middle).all() for box in zero_point.pieces())


class _Repacked(Array):
    __slots__ = ("scaled", "type")

    def __init__(self, scaled: Scaled, type: str) -> None:
        *rows, length = scaled.shape
        super().__init__((*rows, length // _LENGTH * BLOCKS[type].nbytes), "uint8")
        self.scaled, self.type = scaled, type

    @property
    def values_per_element(self) -> int:
        return 2

    def read(self, box: Box) -> Data:
        size, struct = BLOCKS[self.type].nbytes, BLOCK_STRUCTS[self.type]
        first, last = box[-1].start // size, -(-box[-1].stop // size)
        piece = self.scaled.operand(replace_axis(box, -1, first * _LENGTH, last * _LENGTH))
        assert piece.scaling
        (sizes, offsets), *parameters = piece.scaling
        blocking = Blocking(
            (*sizes[:-1], sizes[-1] // _LENGTH), (*offsets[:-1], offsets[-1] // _LENGTH)
        )
        grid = (*extent(box)[:-1], last - first)
        scale, zero_point, bias = (
            np.broadcast_to(0 if each is None else spread(each, grid, blocking), grid).reshape(
                -1, 1
            )
            for each in parameters
        )
        codes = piece.data.reshape(-1, _LENGTH).view(np.uint8)
        parts: dict[BlockPart, Data] = {
            "unit": self._stored(scale, E8M0 if struct.element == FLOAT4 else "float16")
        }
        if struct.has_offset:
            lowest = integer_range(self.scaled.element)[0]
            codes = codes + np.uint8(-lowest)
            steps = (lowest - zero_point).astype(np.float64)
            if self.scaled.bias and steps.any():
                raise QtoolError("inexact", f"{self.type} cannot hold a zero point and a bias")
            with np.errstate(all="ignore"):
                parts["offset_unit"] = self._stored(steps * scale + bias, "float16", "offset")
        elif self.type in _CENTRED:
            codes = codes + (struct.code_bias - zero_point).astype(np.uint8)
        parts["codes"] = codes
        blocks = join_blocks(struct, parts).reshape(*grid[:-1], -1)
        return blocks[relative(box, replace_axis(box, -1, first * size, last * size))]

    def _stored(self, values: Data, dtype: str, what: str = "scale") -> Data:
        with np.errstate(all="ignore"):
            stored = narrowed(np.array(values, np.float32), dtype)
        if (inexact := (widened(stored, dtype) != values) | np.isinf(values)).any():
            kind = "a power of two" if dtype == E8M0 else "a float16 value"
            raise QtoolError(
                "inexact",
                f"{what} {values[inexact][0]:.9g} is not {kind}, as {self.type} needs; "
                "dequantize it, or quantize it anew",
            )
        return stored.view(np.uint8)
