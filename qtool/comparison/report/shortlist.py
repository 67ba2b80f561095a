"""The tensors that get plots: the worst of those that differ."""

from qtool.arrays import Array
from qtool.comparison.report.error_map import COARSE, FINE, Plot, Subject, plotted
from qtool.comparison.report.ranking import BY_KL, BY_SQNR, is_nonfinite
from qtool.results.records import Record
from qtool.scheduler import Scheduler

#: These keep the plots within about 4 MB.
_MOST_PLOTS = 1500
_FINE_PLOTS = 32


class Shortlist:
    """Is offered each pair, and holds on to the arrays of a bounded number."""

    def __init__(self, by_kl: bool) -> None:
        self.ranking = BY_KL if by_kl else BY_SQNR
        self.differing = 0
        self._kept: list[tuple[Record, Array, Array]] = []

    def offer(self, entry: Record, a: Array, b: Array) -> None:
        if entry["max_abs_error"] or is_nonfinite(entry):
            self.differing += 1
            self._kept.append((entry, a, b))
            if len(self._kept) == 2 * _MOST_PLOTS:
                self._trim()

    def _trim(self) -> None:
        self._kept.sort(key=lambda kept: self.ranking.severity(kept[0]))
        del self._kept[_MOST_PLOTS:]

    def plots(self, scheduler: Scheduler) -> dict[str, Plot]:
        """By the tensor's name."""
        self._trim()
        subjects = [
            Subject(a, b, entry.max_abs_error or 0.0, FINE if at < _FINE_PLOTS else COARSE)
            for at, (entry, a, b) in enumerate(self._kept)
        ]
        plots = scheduler.spread(
            plotted, subjects, lambda subject: subject.a.nbytes + subject.b.nbytes
        )
        return {entry.name: plot for (entry, *_), plot in zip(self._kept, plots, strict=True)}
