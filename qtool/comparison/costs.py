"""`--calibration`: what each tensor's error is predicted to cost at the model's output."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from qtool.arrays import Array, boxes
from qtool.arrays.pipeline import Execute, Task
from qtool.calibration.loading import Calibration
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading.source import PathName
from qtool.checkpoints.sources import Sources
from qtool.comparison.outcome import Method, Outcome
from qtool.comparison.pairing import Pair
from qtool.comparison.renaming import undo_renaming
from qtool.errors import counted, listing
from qtool.notes import Notes
from qtool.results.records import finite
from qtool.scheduler import Scheduler
from qtool.schemes.fitting.cost import predicted_kl
from qtool.schemes.moments import Moments


class _Item(NamedTuple):
    a: Array
    b: Array
    moments: Moments
    place: str


class Costs:
    """Statistics that fit A, in the form in which its tensors were paired."""

    def __init__(
        self,
        scheduler: Scheduler,
        sources: Sources,
        notes: Notes,
        path: PathName,
        a: Checkpoint,
        b: Checkpoint,
    ) -> None:
        tensors = undo_renaming(a, b).a
        self._names = {tensor.name: name for name, tensor in reversed(tensors.items())}
        named = {name: replace(tensors[name], name=name) for name in self._names.values()}
        calibration = Calibration(sources, notes, path, a, named)
        self._scheduler, self._notes, self._label = scheduler, notes, calibration.label
        self._moments = calibration.moments
        if not calibration.predicts_kl:
            self._moments = {}
            message = f"{self._label} does not say how much each output matters, so it predicts "
            notes.add(
                "no_statistics", "warning", message + "no KL; make a file with qtool calibrate"
            )

    def predict(self, examined: Sequence[tuple[Pair, Outcome]], method: Method) -> dict[str, float]:
        """By the name of each pair that has statistics."""
        # A tied embedding pairs twice. Most of its cost is as the head, which comes last.
        last = {a.name: name for (name, a, _), outcome in examined if a and outcome.measured}
        kls, items, unknown = {}, {}, []
        for (name, a, b), outcome in examined:
            if not (a and b and last.get(a.name) == name):
                continue
            if (moments := self._moments.get(self._names.get(a.name, name))) and outcome.sums.max_d:
                items[name] = _Item(method.values(a), method.values(b), moments, b.place)
            elif moments and not outcome.sums.mismatched:
                kls[name] = 0.0
            elif outcome.sums.max_d:
                unknown.append(name)
        if unknown and self._moments:
            message = f"{self._label} has no statistics for {counted(len(unknown), 'tensor')}"
            self._notes.add("no_statistics", "note", f"{message} with errors: {listing(unknown)}")
        found = self._scheduler.spread(_predicted, list(items.values()), lambda item: item.a.nbytes)
        pairs = zip(items, found, strict=True)
        return kls | {name: kl for name, kl in pairs if finite(kl) is not None}


def _predicted(items: Sequence[_Item], execute: Execute) -> list[float]:
    kls: list[float] = []
    execute(
        Task(
            partial(predicted_kl, a, b, moments),
            kls.append,
            2 * min(a.size, boxes.PIECE),
            place,
            a.nbytes,
        )
        for a, b, moments, place in items
    )
    return kls
