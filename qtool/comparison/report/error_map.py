"""Where in a tensor its error lies, and how the error is distributed."""

import base64
import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from qtool.arrays import Array, Box, extent, pieces
from qtool.arrays.boxes import flat_start
from qtool.arrays.pipeline import Execute, Task
from qtool.inspection.distribution import bin_counts
from qtool.inspection.scan import numbers, real_array
from qtool.kernels.operands import Data, Shape

#: The most cells, in rows and columns, of a map that is looked at first and of any other.
FINE, COARSE = (64, 128), (32, 48)
_LEVELS = 254
_MISMATCH = 255
_BINS = 61  # odd, so that an error of 0 has the middle bin


Plot = dict[str, Any]


class Subject(NamedTuple):
    a: Array
    b: Array
    largest: float  # of the errors
    cells: Shape


def plotted(subjects: Sequence[Subject], execute: Execute) -> list[Plot]:
    """The plot of each. A map is held only while its tensor is read."""
    plots: list[Plot] = []

    def keep(error_map: ErrorMap, _: None) -> None:
        plots.append(error_map.plot())

    def tasks() -> Iterator[Task]:
        for error_map in starmap(ErrorMap, subjects):
            yield from error_map.tasks()
            yield Task(lambda: None, partial(keep, error_map))

    execute(tasks())
    return plots


class _Part(NamedTuple):
    cells: tuple[Data, ...]  # an index of the cells that a piece touches
    squares: Data
    counts: Data


class ErrorMap:
    """Streams `b - a` into a histogram and into a coarse grid of rows and columns.

    Columns are the last axis, and rows are all the others together.
    """

    def __init__(self, a: Array, b: Array, largest: float, cells: Shape = FINE) -> None:
        self.a, self.b = real_array(a), real_array(b)
        self.largest = largest
        self.nbytes = a.nbytes + b.nbytes
        shape = self.a.shape or (1,)
        self.matrix = (math.prod(shape[:-1]), shape[-1])
        self.cell = [-(-n // most) for n, most in zip(self.matrix, cells, strict=True)]
        #: In units of `largest`, so that none overflows; infinite where NaN or infinity differs.
        self._squares = np.zeros([-(-n // c) for n, c in zip(self.matrix, self.cell, strict=True)])
        self._counts = np.zeros(_BINS, np.int64)

    def tasks(self) -> Iterator[Task]:
        for box in pieces(self.a.shape):
            size = math.prod(extent(box))
            nbytes = self.nbytes * size // self.a.size
            yield Task(partial(self._measure, box), self._absorb, 2 * size, nbytes=nbytes)

    @np.errstate(all="ignore")
    def _measure(self, box: Box) -> _Part:
        a, b = np.atleast_1d(numbers(self.a, box), numbers(self.b, box))
        error = np.subtract(b, a, dtype=np.float64)
        error /= self.largest or 1.0
        counts = bin_counts(error, -1.0, 1.0, _BINS)
        if (odd := ~np.isfinite(error)).any():
            error[odd] = np.inf
            error[(a == b) | ((a != a) & (b != b))] = 0
        squares = np.square(error, out=error).reshape(-1, error.shape[-1])
        origin = divmod(flat_start(box, self.a.shape), self.matrix[1])
        cells: list[Data] = []
        for axis in (1, 0):
            start, cell = origin[axis], self.cell[axis]
            edges = np.arange(start - start % cell, start + squares.shape[axis], cell)
            squares = np.add.reduceat(squares, np.maximum(edges - start, 0), axis)
            cells.insert(0, edges // cell)
        return _Part(np.ix_(*cells), squares, counts)

    def _absorb(self, part: _Part) -> None:
        self._squares[part.cells] += part.squares
        self._counts += part.counts

    def plot(self) -> Plot:
        """For the script. Each cell is a byte: its share of the peak, or the mark of a mismatch."""
        errors = self._errors()
        is_finite = np.isfinite(errors)
        peak = float(errors[is_finite].max(initial=0))
        levels = np.where(is_finite, np.rint(errors / (peak or 1.0) * _LEVELS), _MISMATCH)
        return {
            "largest": self.largest,
            "counts": self._counts.tolist(),
            "matrix": self.matrix,
            "cell": self.cell,
            "peak": peak,
            "levels": base64.b64encode(levels.astype(np.uint8).tobytes()).decode(),
        }

    def _errors(self) -> Data:
        """Cells at the edges may hold fewer values."""
        heights, widths = (
            np.diff(np.arange(0, n, cell), append=n)
            for n, cell in zip(self.matrix, self.cell, strict=True)
        )
        errors: Data = np.sqrt(self._squares / np.outer(heights, widths)) * (self.largest or 1.0)
        return errors
