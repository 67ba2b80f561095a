"""The sum of squares of each column of a matrix: a fingerprint that no order of rows changes."""

from collections.abc import Iterator
from functools import partial
from math import prod

import numpy as np

from qtool.arrays import Array, Box, extent
from qtool.arrays.pipeline import Task, run_tasks
from qtool.arrays.prefetch import prefetch
from qtool.kernels.operands import Data


def column_squares(matrices: Array, transposed: bool = False, threads: int | None = None) -> Data:
    """From `[..., outputs, inputs]`, or the transpose of that, to float32 `[..., inputs]`."""
    *stack, rows, columns = matrices.shape
    totals = np.zeros((*stack, rows if transposed else columns))

    def squares_of(box: Box) -> Data:
        with np.errstate(all="ignore"):
            sums: Data = np.square(matrices.values(box)).sum(-1 if transposed else -2, np.float64)
        return sums

    def add(box: Box, squares: Data) -> None:
        totals[(*box[:-2], box[-2 if transposed else -1])] += squares

    def tasks() -> Iterator[Task]:
        prefetch([matrices])
        for box in matrices.pieces():
            yield Task(partial(squares_of, box), partial(add, box), size=prod(extent(box)))

    run_tasks(tasks(), threads)
    with np.errstate(over="ignore"):
        return totals.astype(np.float32)
