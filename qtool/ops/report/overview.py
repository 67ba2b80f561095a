"""The report's grid of SQNR by kind of tensor and by layer, of bounded size for any model."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from qtool.models.kinds import kind_of, layer_of
from qtool.ops.result import SQNR_LIMIT, Record

_MOST_KINDS = 24
_MOST_COLUMNS = 96
_LEAST_SPAN = 12.0  # dB across the colours, so that equally good tensors look alike


class Kind(NamedTuple):
    name: str
    tensors: int
    median: float | None
    cells: list[Record | None]  # the worst tensor of each column


class Overview(NamedTuple):
    columns: list[range | None]  # of layers; None is for tensors outside any layer
    kinds: list[Kind]
    hidden_kinds: int
    low: float  # the SQNR of the darkest colour
    high: float

    def darkness(self, sqnr_db: float) -> float:
        return round(min(1.0, max(0.0, (self.high - sqnr_db) / (self.high - self.low))), 2)


def severity(entry: Record) -> tuple[bool, float]:
    """Sorts the worst first: failures, and among those the ones that could not be measured."""
    if entry.sqnr_db is None:
        return entry.ok, math.inf if entry.ok else -math.inf
    return entry.ok, entry.sqnr_db


def overview(entries: Sequence[Record]) -> Overview:
    by_kind: dict[str, list[Record]] = {}
    for entry in sorted(entries, key=severity):
        by_kind.setdefault(kind_of(entry.name), []).append(entry)
    shown = dict(list(by_kind.items())[:_MOST_KINDS])
    columns, column_of = _columns({layer_of(e.name) for group in shown.values() for e in group})
    kinds = []
    for name in sorted(shown, key=lambda name: (layer_of(shown[name][0].name) is None, name)):
        group = shown[name]
        cells: list[Record | None] = [None] * len(columns)
        for entry in reversed(group):
            cells[column_of[layer_of(entry.name)]] = entry
        measured = [entry.sqnr_db for entry in group if entry.sqnr_db is not None]
        median = statistics.median_low(measured) if measured else None
        kinds.append(Kind(name, len(group), median, cells))
    passed = [cell.sqnr_db for kind in kinds for cell in kind.cells if cell and cell.ok]
    lossy = [sqnr_db for sqnr_db in passed if sqnr_db not in (None, SQNR_LIMIT)] or [0.0]
    margin = max(0.0, _LEAST_SPAN - (max(lossy) - min(lossy))) / 2
    return Overview(
        columns, kinds, len(by_kind) - len(shown), min(lossy) - margin, max(lossy) + margin
    )


def _columns(layers: set[int | None]) -> tuple[list[range | None], dict[int | None, int]]:
    """Neighbouring layers share a column if there are too many."""
    numbers = sorted(layer for layer in layers if layer is not None)
    step = -(-len(numbers) // _MOST_COLUMNS) or 1
    runs = [numbers[start : start + step] for start in range(0, len(numbers), step)]
    columns: list[range | None] = [range(run[0], run[-1] + 1) for run in runs]
    column_of: dict[int | None, int] = {layer: at // step for at, layer in enumerate(numbers)}
    if None in layers:
        column_of[None] = len(columns)
        columns.append(None)
    return columns, column_of
