"""The arithmetic of a merge, as lazy arrays of float32 values."""

import threading

import numpy as np

from qtool import kernels
from qtool.arrays import Array, Box, View, extent, pieces
from qtool.arrays.boxes import replace_axis
from qtool.kernels.operands import Binary, Data, Piece

#: The product is made in tiles of this many values, which stay in the cache.
_TILE_VALUES = 1 << 15
#: At most this many values of the right factor are held at once.
_FACTOR_VALUES = 1 << 17
_FLOAT64_BITS = 53


class LowRankUpdated(View):
    """`source + scale * left @ right`, for a matrix or for a stack of them.

    The shapes are `[..., rows, columns]`, `[..., rows, rank]` and `[..., rank, columns]`. The
    product is rounded to float32, and so is the sum.

    BLAS adds in an order that depends on the processor, its threads and the shape of a piece. To
    keep that out of the result, each row of `scale * left` and each column of `right` is first
    rounded to fixed point, so that float64 holds every partial sum exactly. That keeps 24 bits of
    the line's largest value up to rank 32, and one bit less for each fourfold rank above that.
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
        rank = self.left.shape[-1]
        bits = (_FLOAT64_BITS - (rank - 1).bit_length()) // 2
        out = np.empty(extent(box), np.float32)
        width = max(1, _FACTOR_VALUES // rank)
        with np.errstate(all="ignore"):  # NaN and infinity pass, to be reported with the tensor
            left = self.left.values((*stack, rows, slice(0, rank))).astype(np.float64)
            left = _in_fixed_point(left * self.scale, bits, axis=-1)
            for start in range(columns.start, columns.stop, width):
                part = slice(start, min(start + width, columns.stop))
                right = self.right.values((*stack, slice(0, rank), part)).astype(np.float64)
                place = out[..., start - columns.start : part.stop - columns.start]
                _multiply(left, _in_fixed_point(right, bits, axis=-2), place)
        return out


def _in_fixed_point(values: Data, bits: int, axis: int) -> Data:
    """Round in place: each line along `axis` becomes whole multiples of a step, up to 2^bits."""
    exponents = np.frexp(np.abs(values).max(axis, keepdims=True))[1]
    # Beside a number this large, float64 has no room for anything finer than the step.
    large = np.ldexp(1.5, exponents + (_FLOAT64_BITS - 1 - bits))
    values += large
    values -= large
    return values


def _multiply(left: Data, right: Data, out: Data) -> None:
    height = max(16, _TILE_VALUES // out.shape[-1])
    for start in range(0, out.shape[-2], height):
        rows = slice(start, start + height)
        out[..., rows, :] = left[..., rows, :] @ right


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
