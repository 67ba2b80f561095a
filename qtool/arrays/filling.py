"""Reading a whole array into memory, on the threads."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from math import prod

import numpy as np

from qtool.arrays import Array, Box, InMemory, boxes, extent
from qtool.arrays.pipeline import Task, backend, run_tasks, thread_count
from qtool.arrays.prefetch import prefetch
from qtool.kernels.dtypes import CARRIERS
from qtool.kernels.operands import Data


def materialize(array: Array, threads: int | None = None, out: Data | None = None) -> Data:
    """The whole array, in new memory or a contiguous `out`, by the tasks that would write it."""
    data = np.empty(array.shape, CARRIERS[array.dtype]) if out is None else out
    if isinstance(array, InMemory) and array.size <= boxes.PIECE:
        data[...] = array.data
        return data
    # Threads that fault in the same huge page each clear one, so each takes a longer stretch.
    together = min(4, 1 + array.size // (8 * boxes.PIECE))

    def fill(run: list[Box]) -> None:
        for box in run:
            array.fill(box, data[box] if box else data)

    def tasks() -> Iterator[Task]:
        prefetch([array])
        yield from array.prepare()
        if array.is_direct and backend() == "native":
            # Nothing is held meanwhile, and Python's part of each call would rival the kernel's.
            size = min(max(array.size // thread_count(threads), boxes.PIECE), 16 * boxes.PIECE)
            for box in boxes.pieces(array.shape, size=size):
                yield Task(partial(fill, [box]), size=min(prod(extent(box)), boxes.PIECE))
            return
        pieces = array.pieces()
        while run := list(islice(pieces, together)):
            size = prod(extent(run[0])) * array.values_per_element
            yield Task(partial(fill, run), size=size, late=array.late)

    run_tasks(tasks(), threads)
    return data
