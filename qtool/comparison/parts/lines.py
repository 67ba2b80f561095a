"""The error of each row and column, against what the rest of the tensor explains."""

from math import prod
from typing import NamedTuple

import numpy as np

from qtool.arrays import Array, Box, extent, reshape, transpose
from qtool.arrays.boxes import flat_start
from qtool.comparison.sums import quantile
from qtool.kernels.operands import Data, LineSums, Shape

#: A shorter row says little by itself, so it takes in the axis before it, if there is one to spare.
_SHORTEST_ROW = 16
#: These bound the memory. More rows are judged in sections, and more columns not at all.
_SECTION = 1 << 18
_MOST_COLUMNS = 1 << 20
#: How many values of a line are looked at, where not all of them are.
WINDOW = 256

#: An error with less than this share of its line's energy is of no consequence.
_SLIGHT = 0.004
#: A line with less than this share of the usual energy is of none either.
_NEGLIGIBLE = 1e-5
#: Rounding and training keep nearly all of A in B. Zeros and foreign values keep none.
KEPT = 0.6
#: The share of lines that must be sound for the others to be judged by them.
_QUORUM = 0.25
_MOST_DOUBTFUL = 64

#: The rows of the sums that the kernel gives for each line: of `a * a`, `b * b` and `(b - a) ** 2`.
_AA, _BB, _DD = range(3)


def matrix_shape(shape: Shape) -> tuple[int, int]:
    """A tensor of any rank as rows and columns. A vector is one row."""
    axis = len(shape) - 1
    while axis > 1 and prod(shape[axis:]) < _SHORTEST_ROW:
        axis -= 1
    return prod(shape[:axis]), prod(shape[axis:])


def as_lines(array: Array, axis: int) -> Array:
    """A matrix whose rows are the tensor's rows (axis 0) or its columns (axis 1)."""
    matrix = reshape(array, matrix_shape(array.shape))
    return transpose(matrix) if axis else matrix


def runs_of(indices: Data) -> list[range]:
    """Ascending indices as runs of neighbours."""
    parts = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return [range(part[0], part[-1] + 1) for part in parts if part.size]


class Outliers(NamedTuple):
    """The lines along one axis whose error stands out. Indices ascend."""

    axis: int
    lines: Data
    sums: Data  # `aa`, `bb` and `dd` of each
    is_wrong: Data  # of each; the others are only doubtful, and count if they prove to have moved
    window: slice  # where along the lines the error is densest

    @property
    def errors(self) -> Data:
        """The squared error of each line."""
        errors: Data = self.sums[_DD]
        return errors

    @property
    def is_zero_in_b(self) -> Data:
        is_zero: Data = self.sums[_BB] == 0
        return is_zero


class Lines:
    """Collects the sums of a tensor's pieces, in order, and keeps only what stands out."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._height, self._width = matrix_shape(shape)
        self._first = 0  # the row at which the section starts
        self._rows: list[Data] = []
        self._columns: Data | None = None
        self.outliers: list[Outliers] = []

    def blank(self, box: Box) -> LineSums:
        """For the kernel to fill. A piece is whole rows, or a part of one."""
        size = prod(extent(box))
        width = min(size, self._width)
        return LineSums(np.zeros((3, size // width), "f4"), np.zeros((3, width), "f4"))

    @np.errstate(all="ignore")
    def add(self, box: Box, sums: LineSums, step: float | None) -> None:
        """`step` is B's at the largest error so far, if B has steps."""
        row, column = divmod(flat_start(box, self._shape), self._width)
        height, width = sums.rows.shape[1], sums.columns.shape[1]
        if column:
            self._rows[-1] += sums.rows
        else:
            self._rows.append(sums.rows)
        if self._columns is None:
            self._columns = np.zeros((3, self._width * (self._width <= _MOST_COLUMNS)), "f4")
        if self._columns.size:
            self._columns[:, column : column + width] += sums.columns
        end = row + height
        if column + width == self._width and end >= min(self._height, self._first + _SECTION):
            found = _judged(
                np.concatenate(self._rows, 1), self._columns, self._first, self._width, step
            )
            self.outliers = max(self.outliers, found, key=_wrong_error) or found
            self._first, self._rows, self._columns = end, [], None


def _wrong_error(found: list[Outliers]) -> float:
    return sum(float(each.errors[each.is_wrong].sum()) for each in found)


def _judged(
    rows: Data, columns: Data, first: int, width: int, step: float | None
) -> list[Outliers]:
    found = []
    for axis, (sums, across) in enumerate(((rows, columns), (columns, rows))):
        if sums.shape[1] < 2 or (sums[_DD] <= _SLIGHT * sums[_AA]).all():
            continue
        sums = np.minimum(sums, np.finfo(np.float32).max).astype(np.float64)
        length = rows.shape[1] if axis else width
        is_wrong, is_doubtful = _standing_out(sums, length, step, are_rows=not axis)
        if (lines := np.flatnonzero(is_wrong | is_doubtful)).size:
            # The section starts at row `first`, which moves a row's number and a column's window.
            line_offset, window_offset = (0, first) if axis else (first, 0)
            start = _densest(across[_DD])
            window = slice(window_offset + start, window_offset + min(start + WINDOW, length))
            found.append(
                Outliers(axis, lines + line_offset, sums[:, lines], is_wrong[lines], window)
            )
    return found


def _densest(errors: Data) -> int:
    if errors.size < 2 * WINDOW:
        return 0
    whole = errors[: errors.size // WINDOW * WINDOW].reshape(-1, WINDOW)
    return int(whole.sum(1).argmax()) * WINDOW


def _standing_out(sums: Data, length: int, step: float | None, are_rows: bool) -> tuple[Data, Data]:
    """Which lines of `length` values are wrong, and which are doubtful."""
    aa, bb, dd = sums
    ab = (aa + bb - dd) / 2
    is_live = aa > _NEGLIGIBLE * quantile(aa[aa > 0], 0.5)
    is_faded = ab < KEPT * aa
    is_sound = is_live & ~is_faded
    is_long = length >= _SHORTEST_ROW
    if is_sound.sum() < max(1, _QUORUM * is_live.sum()):
        return np.zeros_like(is_live), is_live & is_faded & (bb > 0) & is_long

    # With a scale of its own a line errs in proportion to its size, and with a shared one alike.
    errors = dd[is_sound]
    in_proportion = aa * quantile(errors / aa[is_sound], 0.5)
    least, usual = (np.maximum(in_proportion, quantile(errors, q)) for q in (0.02, 0.45))
    scatter = min(quantile(errors / np.maximum(least[is_sound], 1e-300), 0.98), 10)
    # Noise alone moves `ab` by about this root, which in a short or faint line can be all of it.
    has_lost = is_live & (aa - ab > 3.9 * np.sqrt(aa * dd / length))

    # A is gone, and not merely drowned in noise that was then cut off at B's limits.
    is_gone = has_lost & (ab + 0.15 * bb < KEPT * aa)
    # Rows mostly have scales of their own, and then even the faintest does not round to zero.
    is_emptied = are_rows & (bb == 0) & (in_proportion < aa / 20)
    is_gone &= is_emptied | (dd > max(3.0, 1.5 * scatter**2) * least)

    # Or the error is gross. Feedback and training add much to a few lines, above all to columns,
    # so the more of A that a line still holds, the further it must stand out.
    size = np.maximum(aa, quantile(aa[is_live], 0.5))
    is_absent = is_long & (ab < 3 * np.sqrt(aa * bb / length)) & (dd > size / 4)
    is_replaced = are_rows & has_lost & (dd > 2 * np.abs(aa - bb)) & (dd > size / 50)
    is_far = (dd > 8 * size) | ((dd > length * (32 * (step or np.inf)) ** 2) & (dd > _SLIGHT * aa))
    factor = np.select(
        [is_replaced | (is_absent & are_rows), is_absent | is_far, dd > size / 4],
        [30, 100, 1000],
        np.inf,
    )
    is_gross = (factor < np.inf) & (dd > (factor + 2000 / length) * usual)

    is_odd = (dd > 6 * usual) & (dd > _SLIGHT * aa)
    is_wrong = _grown(is_gone | is_gross, is_odd | is_faded)
    is_doubtful = is_odd & ~is_wrong & is_long
    if not is_wrong.any() and (not are_rows or is_doubtful.sum() < 2):
        is_doubtful[:] = False
    is_doubtful[np.flatnonzero(is_doubtful)[np.argsort(-dd[is_doubtful])[_MOST_DOUBTFUL:]]] = False
    return is_wrong, is_doubtful


def _grown(is_wrong: Data, is_odd: Data) -> Data:
    """A band takes in its odd neighbours, such as lines too faint to prove anything themselves."""
    if not is_wrong.any():
        return is_wrong
    is_odd = is_odd | is_wrong
    run = np.cumsum(~is_odd)
    grown: Data = is_odd & np.isin(run, run[is_wrong])
    return grown
