"""One output file: plain data, independent of any other, and the tasks that write it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from math import prod
from typing import IO

import numpy as np

from qtool.arrays import Array, Box, Unreadable, boxes, extent
from qtool.arrays.pipeline import BARRIER, Task
from qtool.errors import QtoolError, located
from qtool.formats import safetensors
from qtool.formats.base import Sink
from qtool.kernels.dtypes import CARRIERS
from qtool.kernels.operands import Data
from qtool.schemes.tensor import Tensor
from qtool.storage.atomic import expect

Execute = Callable[[Iterable[Task]], None]


@dataclass
class Job:
    sink: Sink
    places: dict[str, str]  # for each stored array, the source tensor to blame for an error
    tensors: list[str]

    @classmethod
    def of(cls, tensors: list[Tensor], metadata: Mapping[str, str], container: str) -> "Job":
        """The file that holds these tensors' `stored` arrays."""
        arrays: dict[str, Array] = {}
        places: dict[str, str] = {}
        for tensor in tensors:
            for name, array in tensor.stored.items():
                if isinstance(array, Unreadable):
                    raise located(array.error, tensor.place)
                if arrays.setdefault(name, array) is not array:
                    message = f"two tensors would both be stored as '{name}'"
                    raise QtoolError("ambiguous", message, tensor.place)
            places |= dict.fromkeys(tensor.stored, tensor.place)
        return cls(_sink(arrays, metadata, container), places, [t.name for t in tensors])

    def write(self, stream: IO[bytes], execute: Execute) -> None:
        """Write the file. This uses the job up, so that each array's scratch space is freed."""
        expect(stream, self.sink.size)
        self.sink.open(stream)
        try:
            execute(self._tasks())
            self.sink.finish()
        finally:
            self.sink.close()

    def _tasks(self) -> Iterator[Task]:
        sink = self.sink
        for name in list(sink.arrays):
            array, place = sink.arrays.pop(name), self.places.pop(name)
            yield from _placed(array.prepare(), place)
            if sink.has_members:
                yield Task(partial(sink.begin, name, array), place=place, late=True)
            for box in array.pieces():
                count = prod(extent(box))
                work, size = partial(array.read, box), count * array.values_per_element
                yield Task(work, sink.write, size, place, count * array.itemsize, array.late)


def _placed(tasks: Iterable[Task], place: str) -> Iterator[Task]:
    return (task if task is BARRIER else task._replace(place=place) for task in tasks)


def _sink(arrays: dict[str, Array], metadata: Mapping[str, str], container: str) -> Sink:
    if container == "safetensors":
        return safetensors.sink(arrays, metadata)
    if container == "npz":
        from qtool.formats.npz import NpzSink

        return NpzSink(arrays, metadata)
    if container == "npy":
        from qtool.formats import npy

        return npy.sink(*next(iter(arrays.items())))
    return Sink(b"", arrays)


def materialize(array: Array, execute: Execute) -> Data:
    """The whole array in new memory, filled in place by the same tasks that would write it."""
    out = np.empty(array.shape, CARRIERS[array.dtype])
    # Threads that fault in the same huge page each clear one, so each takes a longer stretch.
    together = min(4, 1 + array.size // (8 * boxes.PIECE))

    def fill(run: list[Box]) -> None:
        for box in run:
            array.fill(box, out[box] if box else out)

    def tasks() -> Iterator[Task]:
        yield from array.prepare()
        pieces = array.pieces()
        while run := list(islice(pieces, together)):
            size = prod(extent(run[0])) * array.values_per_element
            yield Task(partial(fill, run), size=size, late=array.late)

    execute(tasks())
    return out
