"""Where in a tensor its error lies, and how the error is distributed."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qtool.arrays import Array, Box, extent, pieces
from qtool.arrays.boxes import flat_start
from qtool.arrays.pipeline import Task
from qtool.kernels.operands import Data
from qtool.ops.scan import numbers, real_array
from qtool.ops.statistics import bin_counts

_CELLS = (64, 128)
_BINS = 61  # odd, so that an error of 0 has the middle bin


class _Part(NamedTuple):
    cells: tuple[Data, ...]  # an index of the cells that a piece touches
    squares: Data
    counts: Data


class ErrorMap:
    """Streams `b - a` into a histogram and into a coarse grid of rows and columns.

    Columns are the last axis, and rows are all the others together.
    """

    def __init__(self, a: Array, b: Array, largest: float) -> None:
        self.a, self.b = real_array(a), real_array(b)
        self.shape = a.shape
        self.largest = largest
        self.nbytes = a.nbytes + b.nbytes
        shape = self.a.shape or (1,)
        self.matrix = (math.prod(shape[:-1]), shape[-1])
        self.cell = [-(-n // most) for n, most in zip(self.matrix, _CELLS, strict=True)]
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

    def bars(self) -> list[tuple[int, float]]:
        """Each bin's count, and its height from 0 to 1 on a logarithmic scale."""
        top = math.log1p(self._counts.max()) or 1.0
        return [(count, math.log1p(count) / top) for count in self._counts.tolist()]

    @property
    def has_mismatches(self) -> bool:
        return bool(np.isinf(self._squares).any())

    @property
    def peak(self) -> float:
        """The highest root mean square error of a cell."""
        errors = self._errors()
        return float(errors[np.isfinite(errors)].max(initial=0))

    def heat(self) -> dict[str, Any]:
        """For the script: each cell's error in hundredths of the peak; -1 marks a mismatch."""
        errors = self._errors()
        levels = np.where(np.isfinite(errors), np.rint(errors / (self.peak or 1.0) * 100), -1)
        return {
            "matrix": self.matrix,
            "cell": self.cell,
            "peak": self.peak,
            "levels": levels.astype(int).tolist(),
        }

    def _errors(self) -> Data:
        """Cells at the edges may hold fewer values."""
        heights, widths = (
            np.diff(np.arange(0, n, cell), append=n)
            for n, cell in zip(self.matrix, self.cell, strict=True)
        )
        errors: Data = np.sqrt(self._squares / np.outer(heights, widths)) * (self.largest or 1.0)
        return errors
