"""Keeping NaN and infinity out of a GGUF file, where llama.cpp would compute nonsense from them.

Only exponents are looked at: those of floats, and those of the scales in blocks.
"""

from collections.abc import Iterator

import numpy as np

from qtool.arrays import Array, Box, View
from qtool.arrays.boxes import relative, replace_axis
from qtool.errors import QtoolError
from qtool.kernels.ggml import BlockType
from qtool.kernels.operands import Data

#: The bits of positive infinity. Those of every NaN, less its sign, are a larger number.
_INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F80 << 16, "float64": 0x7FF << 52}

#: A scale's exponent, as a mask for each byte of the block that holds some of it.
Exponent = dict[int, int]


def _float16_at(*offsets: int) -> list[Exponent]:
    return [{offset + 1: 0x7C} for offset in offsets]


#: The exponents of each type whose blocks do not just begin with one float16 scale.
_EXPONENTS = {
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), _float16_at(0, 2)),
    "Q2_K": _float16_at(80, 82),
    "Q3_K": _float16_at(108),
    "Q6_K": _float16_at(208),
    "TQ1_0": _float16_at(52),
    "TQ2_0": _float16_at(64),
    "IQ1_M": [{53: 0xC0, 55: 0x70}],  # its float16 is spread over the top bits of four words
    "MXFP4": [{0: 0xFF}],
    "NVFP4": [],  # ggml reads every code of its scales as a number
}


def finite_only(array: Array, block: BlockType | None) -> Array:
    """The array, but reading refuses what is not finite. `block` is the type of its rows."""
    if block:
        return _FiniteBlocks(array, block)
    return _FiniteFloats(array) if array.dtype in _INFINITY else array


def _refusal() -> QtoolError:
    message = "it holds NaN or infinity, which no model can compute with; mend the source"
    return QtoolError("nonfinite", message)


class _FiniteFloats(View):
    __slots__ = ()

    def __init__(self, source: Array) -> None:
        super().__init__(source, source.shape, source.dtype)

    def pieces(self) -> Iterator[Box]:
        return self.source.pieces()

    def read(self, box: Box) -> Data:
        data = self.source.read(box)
        size, infinity = self.itemsize, _INFINITY[self.dtype]
        # As signed integers the positive values come last, and as unsigned the negative ones do.
        positive, negative = (int(data.view(f"{kind}{size}").max()) for kind in "iu")
        if positive >= infinity or negative >= infinity + (1 << 8 * size - 1):
            raise _refusal()
        return data


class _FiniteBlocks(View):
    __slots__ = ("block",)

    def __init__(self, source: Array, block: BlockType) -> None:
        super().__init__(source, source.shape, source.dtype)
        self.block = block

    def pieces(self) -> Iterator[Box]:
        return self.source.pieces()

    def read(self, box: Box) -> Data:
        size, row = self.block.nbytes, box[-1]
        covering = replace_axis(box, -1, row.start // size * size, -(-row.stop // size) * size)
        data = self.source.read(covering)
        blocks = data.reshape(-1, size)
        for exponent in _EXPONENTS.get(self.block.name, _float16_at(0)):
            are_ones = [blocks[:, offset] & mask == mask for offset, mask in exponent.items()]
            if np.logical_and.reduce(are_ones).any():
                raise _refusal()
        return data[relative(box, covering)]
