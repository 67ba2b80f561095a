"""The second step: writing one file of tensors, which depends on no other."""

from collections.abc import Iterator
from functools import partial
from math import prod
from pathlib import Path
from typing import IO, NamedTuple

from qtool.arrays import extent
from qtool.arrays.pipeline import BARRIER, Execute, Task, run_tasks
from qtool.formats.base import Sink
from qtool.jsontext import Json
from qtool.schemes.fitting.encoding import Tally
from qtool.storage.atomic import creating
from qtool.storage.checksum import Checksum


class Shard(NamedTuple):
    """A file's header and lazy arrays. It pickles small, for any process that sees the sources."""

    label: str
    sink: Sink
    places: dict[str, str]  # for each stored array, the source tensor to blame for an error
    tallies: dict[str, Tally]

    def write(self, stream: IO[bytes], execute: Execute) -> None:
        """This uses the shard up, so that each array's scratch space is freed."""
        self.sink.open(stream)
        try:
            execute(self._tasks())
            self.sink.finish()
        finally:
            self.sink.close()

    def save(self, path: Path, execute: Execute = run_tasks) -> Json:
        """Write the file whole or not at all, and give the receipt for it."""
        checksum = Checksum()
        with creating(path, self.label, self.sink.size, checksum) as stream:
            self.write(stream, execute)
        losses = {name: tally.totals() for name, tally in self.tallies.items()}
        return {"checksum": [checksum.size, checksum.total], "losses": losses}

    def accept(self, receipt: Json) -> None:
        """Learn what was lost, from whichever run or process saved it."""
        for name, totals in receipt["losses"].items():
            self.tallies[name].parts[:] = [totals]

    def _tasks(self) -> Iterator[Task]:
        sink = self.sink
        for name in list(sink.arrays):
            array, place = sink.arrays.pop(name), self.places.pop(name, "")
            yield from (t if t is BARRIER else t._replace(place=place) for t in array.prepare())
            if sink.has_members:
                yield Task(partial(sink.begin, name, array), place=place, late=True)
            for box in array.pieces():
                count = prod(extent(box))
                work, size = partial(array.read, box), count * array.values_per_element
                yield Task(work, sink.write, size, place, count * array.itemsize, array.late)
