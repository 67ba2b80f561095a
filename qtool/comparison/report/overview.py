"""The report's grid of tensors by kind and by layer, of bounded size for any model."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from qtool.comparison.entries import is_paired, worst_first
from qtool.comparison.report.depths import Depth
from qtool.comparison.report.ranking import Ranking
from qtool.models.kinds import kind_of
from qtool.results.records import Record

_MOST_KINDS = 24
_MOST_COLUMNS = 96
SHADES = 6

#: The colours leave out this share of cells at each end, so that no outlier flattens the rest.
_TAIL = 0.04


class GridRow(NamedTuple):
    """One kind of layer."""

    name: str
    tensors: int
    pooled: float | None
    cells: list[Record | None]  # the worst tensor of each column


class GridColumn(NamedTuple):
    """One layer, or a few neighbours in one stack if there are too many."""

    stack: str
    layers: range | None  # None is for tensors outside any layer
    pooled: float | None


class WorstGroup(NamedTuple):
    """The kind of layer, or the depth, that does worst."""

    name: str | Depth
    failed: int
    pooled: float | None


class Overview(NamedTuple):
    ranking: Ranking
    columns: list[GridColumn]
    rows: list[GridRow]
    hidden_kinds: int
    ends: tuple[float, float] | None  # the values of the palest colour and the strongest
    worst_kind: WorstGroup | None
    worst_depth: WorstGroup | None

    @property
    def stacks(self) -> list[tuple[str, int]]:
        """The label and the number of columns of each stack of layers."""
        runs = groupby(column.stack for column in self.columns)
        return [(stack, len(list(columns))) for stack, columns in runs]

    def shade(self, value: float) -> int:
        best, worst = map(self.ranking.harm, self.ends or (value, value))
        span = worst - best or 1.0
        return min(SHADES - 1, max(0, int((self.ranking.harm(value) - best) / span * SHADES)))


def overview(entries: Sequence[Record], depths: Mapping[str, Depth], ranking: Ranking) -> Overview:
    by_kind: dict[str, list[Record]] = defaultdict(list)
    by_depth: dict[Depth | None, list[Record]] = defaultdict(list)
    for entry in entries:
        by_kind[kind_of(entry.name)].append(entry)
        by_depth[depths.get(entry.name)].append(entry)

    groups = _column_groups(list(by_depth))
    column_of = {depth: at for at, group in enumerate(groups) for depth in group}
    columns = [
        _column(group, ranking.pooled(entry for depth in group for entry in by_depth[depth]))
        for group in groups
    ]

    shown = sorted(by_kind, key=lambda kind: min(map(ranking.severity, by_kind[kind])))
    shown = shown[:_MOST_KINDS]
    rows = []
    for kind in sorted(shown, key=lambda kind: (by_kind[kind][0].name not in depths, kind)):
        cells: list[Record | None] = [None] * len(groups)
        for entry in sorted(by_kind[kind], key=ranking.severity, reverse=True):
            cells[column_of[depths.get(entry.name)]] = entry
        rows.append(GridRow(kind, len(by_kind[kind]), ranking.pooled(by_kind[kind]), cells))

    passed = (ranking.value(cell) for row in rows for cell in row.cells if cell and cell.ok)
    return Overview(
        ranking=ranking,
        columns=columns,
        rows=rows,
        hidden_kinds=len(by_kind) - len(rows),
        ends=_ends([value for value in passed if value is not None], ranking),
        worst_kind=_worst(by_kind.items(), ranking),
        worst_depth=_worst(((depth, group) for depth, group in by_depth.items() if depth), ranking),
    )


def _ends(values: list[float], ranking: Ranking) -> tuple[float, float] | None:
    if not values:
        return None
    values, tail = sorted(values, key=ranking.harm), round(_TAIL * len(values))
    best, worst = values[tail], values[-1 - tail]
    return best, max(worst, ranking.slightly_worse(best), key=ranking.harm)


def _column_groups(depths: list[Depth | None]) -> list[Sequence[Depth | None]]:
    """The depths of each column: stack after stack, and last what is outside any layer."""
    by_stack: dict[str, list[Depth]] = defaultdict(list)
    for depth in filter(None, depths):
        by_stack[depth.stack].append(depth)
    per_column = -(-sum(map(len, by_stack.values())) // _MOST_COLUMNS)
    groups: list[Sequence[Depth | None]] = []
    for stack in map(sorted, by_stack.values()):
        groups += [stack[at : at + per_column] for at in range(0, len(stack), per_column)]
    return [*groups, [None]] if None in depths else groups


def _column(depths: Sequence[Depth | None], pooled: float | None) -> GridColumn:
    first, last = depths[0], depths[-1]
    if first is None or last is None:
        return GridColumn("", None, pooled)
    return GridColumn(first.stack, range(first.layer, last.layer + 1), pooled)


def _worst(
    groups: Iterable[tuple[str | Depth, list[Record]]], ranking: Ranking
) -> WorstGroup | None:
    """The group that the terminal would list first, if there are several and one has an error."""
    totals = [
        Record(
            name=name,
            failed=sum(not entry.ok for entry in paired),
            min_sqnr_db=min((e.sqnr_db for e in paired if e.sqnr_db is not None), default=None),
            predicted_kl=sum(entry.get("predicted_kl") or 0 for entry in paired),
            pooled=ranking.pooled(paired),
        )
        for name, entries in groups
        if (paired := list(filter(is_paired, entries)))
    ]
    if len(totals) < 2:
        return None
    worst = worst_first(totals)[0]
    is_faultless = not worst.failed and worst.pooled is None
    return None if is_faultless else WorstGroup(worst.name, worst.failed, worst.pooled)
