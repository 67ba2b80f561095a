"""Reading a whole array into memory, on the threads."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from math import prod

import numpy as np

from qtool.arrays import Array, Box, boxes, extent
from qtool.arrays.foresight import foresee
from qtool.arrays.pipeline import Task, run_tasks
from qtool.kernels.dtypes import CARRIERS
from qtool.kernels.operands import Data


def materialize(array: Array, threads: int | None = None, out: Data | None = None) -> Data:
    """The whole array, in new memory or a contiguous `out`, by the tasks that would write it."""
    data = np.empty(array.shape, CARRIERS[array.dtype]) if out is None else out
    # Threads that fault in the same huge page each clear one, so each takes a longer stretch.
    together = min(4, 1 + array.size // (8 * boxes.PIECE))

    def fill(run: list[Box]) -> None:
        for box in run:
            array.fill(box, data[box] if box else data)

    def tasks() -> Iterator[Task]:
        foresee([array])
        yield from array.prepare()
        pieces = array.pieces()
        while run := list(islice(pieces, together)):
            size = prod(extent(run[0])) * array.values_per_element
            yield Task(partial(fill, run), size=size, late=array.late)

    run_tasks(tasks(), threads)
    return data
