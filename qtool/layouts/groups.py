"""Groups of columns that share a scale, side by side or scattered by a `g_idx` (act-order)."""

import numpy as np

from qtool import kernels
from qtool.arrays import Array, Box, Cast, Gathered
from qtool.arrays.boxes import extent, replace_axis
from qtool.errors import QtoolError
from qtool.kernels.operands import Data, Overflow, Piece, Scaling
from qtool.layouts.pool import Decoded
from qtool.schemes.scaled import Scaled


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
    """As a `Scaled` it has parameters for each value. Whole rows are decoded without those."""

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
        """Sort the columns into plain groups, decode, and put them back.

        This is done on the transpose, where moving a column is one copy and not one per value.
        """
        columns, size = self.shape[1], self.plain.block_shape[1]
        if extent(box)[1] < columns or columns > 1 << 16:
            return super().decode(box, dtype, overflow, out)
        index = self.index.load().astype(np.uint16)
        order = np.argsort(index, kind="stable")
        if not np.array_equal(index[order], np.arange(columns) // size):
            return super().decode(box, dtype, overflow, out)
        blocking, scale, zero_point, _ = self.plain.scaling(replace_axis(box, 1, 0, columns))
        scaling = Scaling(
            blocking._replace(block_shape=(size, 1)),
            scale.T,
            None if zero_point is None else zero_point.T,
        )
        codes = kernels.transpose(self.codes.read(box))[order]
        values, overflows = kernels.decode(Piece(codes, self.codes.dtype, scaling), dtype, overflow)
        home = np.empty_like(order)
        home[order] = np.arange(columns)
        values = kernels.transpose(values[home])
        if out is None:
            return values, overflows
        out[...] = values
        return out, overflows
