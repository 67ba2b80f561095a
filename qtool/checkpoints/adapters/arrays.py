"""The arithmetic of a merge, as lazy arrays of float32 values."""

import threading
from math import prod

import numpy as np

from qtool import kernels
from qtool.arrays import Array, Box, View, extent, pieces
from qtool.arrays.boxes import replace_axis
from qtool.kernels.operands import Binary, Data, Piece

#: Norms are taken of this many values at a time, which stay in the cache.
_TILE_VALUES = 1 << 15
#: At most this many values of each factor are held at once.
_FACTOR_VALUES = 1 << 18


class LowRankUpdated(View):
    """`source + scale * left @ right`, for a matrix or for a stack of them.

    The shapes are `[..., rows, columns]`, `[..., rows, rank]` and `[..., rank, columns]`. The
    product is summed in float32, in an order that no processor or size of piece changes.
    """

    __slots__ = ("left", "right", "scale")

    def __init__(self, source: Array, left: Array, right: Array, scale: float) -> None:
        super().__init__(source, source.shape, "float32")
        self.left, self.right, self.scale = left, right, scale

    def operand(self, box: Box) -> Binary:
        base = self.source.operand(box)
        if not isinstance(base, Piece):
            base = Piece(self.source.values(box), "float32")
        return Binary("add", base, Piece(self._update(box), "float32"))

    def read(self, box: Box) -> Data:
        return kernels.decode(self.operand(box))[0]

    def _update(self, box: Box) -> Data:
        *stack, rows, columns = box
        rank, out = self.left.shape[-1], np.zeros(extent(box), np.float32)
        step = max(1, _FACTOR_VALUES // (prod(out.shape[:-2]) * max(out.shape[-2:])))
        for start in range(0, rank, step):
            terms = slice(start, min(start + step, rank))
            with np.errstate(all="ignore"):  # NaN and infinity pass, to be reported with the tensor
                left = self.left.values((*stack, rows, terms)) * np.float32(self.scale)
            right = self.right.values((*stack, terms, columns))
            for index in np.ndindex(out.shape[:-2]):
                kernels.add_product(left[index], right[index], out[index])
        return out


class Renormalized(View):
    """DoRA: a matrix whose rows (`axis` 0) or columns (`axis` 1) have the norms `magnitudes`."""

    __slots__ = ("_all_squares", "_lock", "axis", "magnitudes")

    def __init__(self, source: Array, magnitudes: Array, axis: int) -> None:
        super().__init__(source, source.shape, "float32")
        self.magnitudes, self.axis = magnitudes, axis
        self._all_squares: Data | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return Renormalized, (self.source, self.magnitudes, self.axis)

    def read(self, box: Box) -> Data:
        values, lines = self.source.values(box), box[self.axis]
        if self.axis == 0 and values.shape[1] == self.shape[1]:
            squares = _row_squares(values)
        else:
            squares = self._squares_of_all_lines()[lines]
        with np.errstate(all="ignore"):
            factors = (self.magnitudes.values((lines,)) / np.sqrt(squares)).astype(np.float32)
            scaled: Data = values * np.expand_dims(factors, 1 - self.axis)
        return scaled

    def _squares_of_all_lines(self) -> Data:
        """A first pass over the matrix, in bands of a fixed height, so that sums do not vary."""
        with self._lock:
            if self._all_squares is None:
                squares = np.zeros(self.shape[self.axis])
                for band in pieces(self.shape, unit=(1, self.shape[1]), size=1 << 18):
                    values = self.source.values(band)
                    if self.axis == 0:
                        squares[band[0]] = _row_squares(values)
                    else:
                        squares += np.square(values, dtype=np.float64).sum(0)
                self._all_squares = squares
            return self._all_squares


def _row_squares(values: Data) -> Data:
    """Each row's sum of squares, in float64, taken a few rows at a time to spare memory."""
    height = max(1, _TILE_VALUES // values.shape[1])
    bands = (values[start : start + height] for start in range(0, len(values), height))
    return np.concatenate([np.square(band, dtype=np.float64, order="C").sum(1) for band in bands])


class RowsReplaced(View):
    """A matrix whose row `indices[i]` is `rows[i]`."""

    __slots__ = ("indices", "rows")

    def __init__(self, source: Array, indices: Data, rows: Array) -> None:
        super().__init__(source, source.shape, "float32")
        self.indices, self.rows = indices, rows

    def read(self, box: Box) -> Data:
        values, wanted = self.source.values(box), box[0]
        inside = np.flatnonzero((wanted.start <= self.indices) & (self.indices < wanted.stop))
        if inside.size:
            values = values.copy()
        for position in inside.tolist():
            row = self.rows.values(replace_axis(box, 0, position, position + 1))
            values[self.indices[position] - wanted.start] = row[0]
        return values
