"""The report's grid of tensors by kind and by layer, of bounded size for any model."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeVar

from qtool.compare.report.ranking import Ranking
from qtool.models.kinds import kind_of, layer_of
from qtool.results.records import Record

Key = TypeVar("Key")

_MOST_KINDS = 24
_MOST_COLUMNS = 96
SHADES = 6

#: The colours leave out this share of cells at each end, so that no outlier flattens the rest.
_TAIL = 0.04


class Kind(NamedTuple):
    name: str
    tensors: int
    pooled: float | None
    cells: list[Record | None]  # the worst tensor of each column


class Column(NamedTuple):
    layers: range | None  # None is for tensors outside any layer
    pooled: float | None


class Overview(NamedTuple):
    ranking: Ranking
    columns: list[Column]
    kinds: list[Kind]
    hidden_kinds: int
    ends: tuple[float, float] | None  # the values of the palest colour and the strongest
    worst_kind: tuple[str, float] | None
    worst_layer: tuple[int, float] | None

    def shade(self, value: float) -> int:
        best, worst = map(self.ranking.harm, self.ends or (value, value))
        span = worst - best or 1.0
        return min(SHADES - 1, max(0, int((self.ranking.harm(value) - best) / span * SHADES)))


def overview(ranked: Sequence[Record], ranking: Ranking) -> Overview:
    """`ranked` has the worst tensors first."""
    by_kind: dict[str, list[Record]] = defaultdict(list)
    by_layer: dict[int | None, list[Record]] = defaultdict(list)
    for entry in ranked:
        by_kind[kind_of(entry.name)].append(entry)
        by_layer[layer_of(entry.name)].append(entry)
    groups = _columns(by_layer)
    column_of = {layer: at for at, group in enumerate(groups) for layer in group}
    kinds = []
    for name in sorted(list(by_kind)[:_MOST_KINDS], key=lambda n: (_is_outside(by_kind[n]), n)):
        cells: list[Record | None] = [None] * len(groups)
        for entry in reversed(by_kind[name]):
            cells[column_of[layer_of(entry.name)]] = entry
        kinds.append(Kind(name, len(by_kind[name]), ranking.pooled(by_kind[name]), cells))
    columns = [
        Column(_span(group), ranking.pooled(e for layer in group for e in by_layer[layer]))
        for group in groups
    ]
    passed = (ranking.value(cell) for kind in kinds for cell in kind.cells if cell and cell.ok)
    return Overview(
        ranking,
        columns,
        kinds,
        len(by_kind) - len(kinds),
        _ends([value for value in passed if value is not None], ranking),
        _worst(by_kind, ranking),
        _worst({layer: group for layer, group in by_layer.items() if layer is not None}, ranking),
    )


def _ends(values: list[float], ranking: Ranking) -> tuple[float, float] | None:
    if not values:
        return None
    values, tail = sorted(values, key=ranking.harm), round(_TAIL * len(values))
    best, worst = values[tail], values[-1 - tail]
    return best, max(worst, ranking.slightly_worse(best), key=ranking.harm)


def _is_outside(entries: list[Record]) -> bool:
    return layer_of(entries[0].name) is None


def _columns(layers: Collection[int | None]) -> list[Sequence[int | None]]:
    """The layers of each column. Neighbours share one if there are too many."""
    numbers = sorted(layer for layer in layers if layer is not None)
    step = -(-len(numbers) // _MOST_COLUMNS) or 1
    runs = [numbers[start : start + step] for start in range(0, len(numbers), step)]
    return [*runs, *[[None]] * (None in layers)]


def _span(layers: Sequence[int | None]) -> range | None:
    first, last = layers[0], layers[-1]
    return None if first is None or last is None else range(first, last + 1)


def _worst(groups: Mapping[Key, list[Record]], ranking: Ranking) -> tuple[Key, float] | None:
    """The group with the worst pooled value, if there are several to choose from."""
    pooled = ((key, ranking.pooled(group)) for key, group in groups.items())
    lossy = [(key, value) for key, value in pooled if value is not None]
    return max(lossy, key=lambda item: ranking.harm(item[1])) if len(lossy) > 1 else None
