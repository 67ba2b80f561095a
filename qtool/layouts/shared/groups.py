"""Groups of columns that share a scale, side by side or scattered by a `g_idx` (act-order)."""

from functools import lru_cache

import numpy as np

from qtool import kernels
from qtool.arrays import Array, Box, Cast, Gathered, boxes
from qtool.arrays.boxes import extent, whole
from qtool.errors import QtoolError
from qtool.kernels.dtypes import OUTPUT_FLOATS, integer_range
from qtool.kernels.operands import Blocking, Data, Overflow, Piece, Scaling
from qtool.layouts.inventory import Decoded
from qtool.schemes.scaled import Scaled, is_harmless


def grouped(
    codes: Array, type: str, scale: Array, zero_point: Array | None, size: int, index: Array | None
) -> Decoded:
    """Integer codes `[O, I]` in groups of `size`; column `i` is in group `index[i]`."""
    plain = Scaled(codes, type, scale, (1, size), zero_point)
    if index is None or _is_plain(index, size, plain.scale.shape[1]):
        return Decoded(plain, type)
    return Decoded(_Scattered(plain, index), type, plain.block_shape)


def first_group_size(index: Array) -> int:
    """How many columns are in group 0, which is never the short one."""
    return sum(int((index.read(box) == 0).sum()) for box in index.pieces())


def _is_plain(index: Array, size: int, groups: int) -> bool:
    """Whether every column is in group `i // size`, which -1 throughout also means."""
    in_order = unset = in_range = True
    for box in index.pieces():
        found = index.read(box)
        low, high = found.min(), found.max()
        expected = np.arange(box[0].start, box[0].stop) // size
        in_order = in_order and bool((found == expected).all())
        unset = unset and low == high == -1
        in_range = in_range and low >= 0 and high < groups
    if not (unset or in_range):
        raise QtoolError("undecodable", f"its g_idx names groups outside 0 to {groups - 1}")
    return in_order or unset


class _Scattered(Scaled):
    """As a `Scaled` it has parameters for each value. Narrow codes are decoded without those."""

    __slots__ = ("index", "plain")

    def __init__(self, plain: Scaled, index: Array) -> None:
        scale = Gathered(Cast(plain.scale, overflow="inf"), 1, index)
        zero_point = plain.zero_point and Gathered(plain.zero_point, 1, index)
        super().__init__(plain.codes, plain.element, scale, (1, 1), zero_point)
        self.plain = plain
        self.index = index

    def decode(
        self, box: Box, dtype: str, overflow: Overflow, out: Data | None = None
    ) -> tuple[Data, int]:
        """Decode every possible code of each group, and then pick the ones that are there."""
        rows, groups = extent(box)[0], self.plain.scale.shape[1]
        lowest, highest = integer_range(self.element)
        count = highest - lowest + 1
        if groups * count <= extent(box)[1] and out is None and dtype in OUTPUT_FLOATS:
            scale, zero_point = self._parameters(box[0])
            every = np.arange(lowest, highest + 1, dtype=self.codes.dtype)
            scaling = Scaling(Blocking((1, count), (0, 0)), scale, zero_point)
            codes = np.broadcast_to(np.tile(every, groups), (rows, groups * count))
            tables, overflows = kernels.decode(
                Piece(codes, self.codes.dtype, scaling), dtype, overflow
            )
            if not overflows and is_harmless(scale):
                starts = self.index.read(box[1:]).astype(np.uint32) * np.uint32(count)
                found = self.codes.read(box).view(np.uint8)
                return kernels.pick(
                    tables, starts, found + np.uint8(-lowest) if lowest else found
                ), 0
        return super().decode(box, dtype, overflow, out)

    def _parameters(self, rows: slice) -> tuple[Data, Data | None]:
        """They are stored transposed, so one piece's take nearly as long to read as all."""
        if self.plain.scale.size > boxes.PIECE:
            return self.plain.scaling((rows, slice(0, self.shape[1])))[1:3]
        _, scale, zero_point, _ = _whole_scaling(self.plain)
        return scale[rows], None if zero_point is None else zero_point[rows]


@lru_cache(2)
def _whole_scaling(plain: Scaled) -> Scaling:
    return plain.scaling(whole(plain.shape))
