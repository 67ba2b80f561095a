"""The second step: writing one file of tensors, which depends on no other."""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import IO, NamedTuple

import numpy as np

from qtool.arrays import Array, boxes, extent
from qtool.arrays.pipeline import BARRIER, Execute, Task, run_tasks
from qtool.arrays.prefetch import prefetch
from qtool.errors import QtoolError, located, place_of
from qtool.formats.base import Sink
from qtool.jsontext import Json
from qtool.schemes.fitting.tally import Loss, Tally
from qtool.storage.atomic import Slot, creating
from qtool.storage.checksum import Checksum
from qtool.storage.location import Location


class Shard(NamedTuple):
    """A file's header and lazy arrays. It pickles small, for any process that sees the sources."""

    label: str
    sink: Sink
    owners: dict[str, tuple[str, str]]  # for each array, the file and tensor to blame for an error
    tallies: dict[str, Tally]

    def write(self, stream: IO[bytes], execute: Execute) -> None:
        """This uses the shard up, so that each array's scratch space is freed."""
        self.sink.open(stream)
        try:
            execute(self._tasks())
            self.sink.finish()
        finally:
            self.sink.close()

    def save(self, path: Location | Slot, execute: Execute = run_tasks) -> Json:
        """Write the file whole or not at all, and give the receipt for it."""
        checksum = Checksum()
        with creating(path, self.label, self.sink.size, checksum) as stream:
            self.write(stream, execute)
        losses = {name: tally.totals() for name, tally in self.tallies.items()}
        return {"checksum": [checksum.size, checksum.total], "losses": losses}

    def accept(self, receipt: Json) -> None:
        """Learn what was lost, from whichever run or process saved it."""
        for name, totals in receipt["losses"].items():
            self.tallies[name].parts[:] = [Loss(*totals)]

    def _tasks(self) -> Iterator[Task]:
        sink, most = self.sink, boxes.PIECE // 64
        small: list[tuple[str, Array]] = []  # they share a task, which costs more than any of them
        prefetch(sink.arrays.values())
        for name in list(sink.arrays):
            array = sink.arrays.pop(name)
            is_small = prod(array.shape) * array.values_per_element <= most
            for task in array.prepare():
                yield from self._together(small)
                yield task if task is BARRIER else task._replace(place=self._place(name))
            if is_small:
                small.append((name, array))
            if not is_small or len(small) == 256:
                yield from self._together(small)
            if not is_small:
                yield from self._pieces(name, array)
        yield from self._together(small)

    def _pieces(self, name: str, array: Array) -> Iterator[Task]:
        sink, place = self.sink, self._place(name)
        if sink.has_members:
            yield Task(partial(sink.begin, name, array), place=place, late=True)
        for box in array.pieces():
            count = prod(extent(box))
            work, size = partial(array.read, box), count * array.values_per_element
            yield Task(work, sink.write, size, place, count * array.itemsize, array.late)

    def _together(self, small: list[tuple[str, Array]]) -> Iterator[Task]:
        if small:
            nbytes = sum([array.nbytes for _, array in small])
            yield Task(partial(self._write_all, small[:]), nbytes=nbytes, late=True)
            small.clear()

    def _write_all(self, arrays: list[tuple[str, Array]]) -> None:
        sink, joined = self.sink, []
        for name, array in arrays:
            try:
                if sink.has_members:
                    sink.begin(name, array)
                    if array.size:
                        sink.write(array.load())
                else:
                    joined.append(array.load().tobytes())
            except QtoolError as error:
                raise located(error, self._place(name)) from None
        if joined:
            sink.write(np.frombuffer(b"".join(joined), np.uint8))

    def _place(self, name: str) -> str:
        return place_of(*self.owners[name]) if name in self.owners else ""
