"""What the report ranks tensors by: SQNR, or the predicted KL where there is one."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from qtool.results.records import SQNR_LIMIT, Record


class Ranking(NamedTuple):
    key: str
    title: str
    pooling: str  # what `pool` is called
    pool: Callable[[list[float]], float]
    harm: Callable[[float], float]  # in decibels, the worse the higher
    #: The colours span at least this much, so that equally good tensors look alike.
    slightly_worse: Callable[[float], float]
    text: Callable[[float], str]

    def value(self, entry: Record) -> float | None:
        """None if the tensor has no error, or none that this could measure."""
        is_lossy = entry.sqnr_db not in (None, SQNR_LIMIT)
        return entry[self.key] if is_lossy and entry[self.key] is not None else None

    def pooled(self, entries: Iterable[Record]) -> float | None:
        values = [value for value in map(self.value, entries) if value is not None]
        return self.pool(values) if values else None

    def severity(self, entry: Record) -> tuple[bool, float]:
        """Sorts the worst first: failures, and among those the ones that could not be measured."""
        value = self.value(entry)
        if value is None or is_nonfinite(entry):
            return entry.ok, math.inf if entry.ok else -math.inf
        return entry.ok, -self.harm(value)


BY_SQNR = Ranking(
    key="sqnr_db",
    title="SQNR",
    pooling="lowest",
    pool=min,
    harm=lambda db: -db,
    slightly_worse=lambda db: db - 1.5,
    text="{:.1f} dB".format,
)
BY_KL = Ranking(
    key="predicted_kl",
    title="Predicted KL",
    pooling="total",
    pool=math.fsum,
    harm=lambda kl: 10 * math.log10(max(kl, 1e-30)),
    slightly_worse=lambda kl: 2 * kl,
    text="{:.2g}".format,
)


def is_nonfinite(entry: Record) -> bool:
    return any(finding.code == "nonfinite" for finding in entry.findings)


def state(entry: Record) -> str:
    """How the grid paints a tensor."""
    if not entry.ok:
        return "bad"
    return {None: "skipped", SQNR_LIMIT: "exact"}.get(entry.sqnr_db, "lossy")


def headline(entry: Record) -> str:
    """The SQNR, unless that would mislead."""
    if entry.sqnr_db is None:
        return "skipped" if entry.ok else "not compared"
    return "not finite" if is_nonfinite(entry) else decibels(entry.sqnr_db)


def decibels(sqnr_db: float) -> str:
    return "exact" if sqnr_db == SQNR_LIMIT else BY_SQNR.text(sqnr_db)
