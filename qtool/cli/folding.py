"""Fitting a model on a screen: tensors whose names differ only in numbers share a row."""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from qtool.cli.words import label, shape
from qtool.errors import natural_key

if TYPE_CHECKING:
    from qtool.results.records import Record

#: Rows that still count as one screen.
_SCREEN = 40
_FEW = 20  # tensors that read better listed than folded

_INDEX = re.compile(r"(?<![^./_])([0-9]{1,18})(?![^./_])")  # `layers.7.`, but not `fc1`
_NUMBER = re.compile(r"([0-9]{1,18})")


class Row(NamedTuple):
    label: str
    tensors: Sequence["Record"] = ()  # none in a heading

    def shared_shape(self, key: str) -> str:
        """The `shape` or `block_shape` that all its tensors have."""
        first = self.tensors[0][key]
        return shape(first) if all(tensor[key] == first for tensor in self.tensors) else "vary"


class _Family(NamedTuple):
    """Like tensors. Their names are `stem`, a number that varies, and `rest`."""

    stem: str | None  # None for a tensor on its own, whose name is `rest`
    numbers: frozenset[int]
    rest: str
    tensors: list["Record"]


def fold(tensors: Sequence["Record"]) -> list[Row]:
    """At most a screenful of rows. If even folded they are too many, the largest stay."""
    if len(tensors) <= _FEW:
        return [Row(label(tensor), [tensor]) for tensor in tensors]
    families = _families(tensors, _INDEX, ("type", "layout", "shape", "block_shape"))
    if len(families) > _SCREEN:
        families = _families(tensors, _NUMBER, ("type", "layout"))
    sizes = [sum(tensor.bytes for tensor in family.tensors) for family in families]
    largest = sorted(range(len(families)), key=lambda at: -sizes[at])[:_SCREEN]
    return list(_rows([families[at] for at in sorted(largest)]))


def _telling(tensor: "Record") -> str:
    """A made-up name says nothing of a tensor's layer, but its node's does."""
    return str(tensor.get("node") or tensor.name)


def _families(
    tensors: Sequence["Record"], number: re.Pattern[str], alike_in: tuple[str, ...]
) -> list[_Family]:
    groups: dict[tuple[object, ...], list[Record]] = {}
    for tensor in tensors:
        words = number.split(_telling(tensor))[::2]
        key = (*words, bool(tensor.get("findings")), *(str(tensor[fact]) for fact in alike_in))
        groups.setdefault(key, []).append(tensor)
    return [_family(group, number) for group in groups.values()]


def _family(tensors: list["Record"], number: re.Pattern[str]) -> _Family:
    parts = [
        set(texts) for texts in zip(*(number.split(_telling(t)) for t in tensors), strict=True)
    ]
    shown = [min(texts) if len(texts) == 1 else "*" for texts in parts]
    at = next((at for at, texts in enumerate(parts) if len(texts) > 1), None)
    if at is None:
        return _Family(None, frozenset(), label(tensors[0]), tensors)
    numbers = frozenset(map(int, parts[at]))
    return _Family("".join(shown[:at]), numbers, "".join(shown[at + 1 :]), tensors)


def _rows(families: list[_Family]) -> Iterator[Row]:
    """Families with one stem go under a heading. A count marks those not once in each layer."""
    sections: dict[str | int, list[_Family]] = {}
    for at, family in enumerate(families):
        sections.setdefault(at if family.stem is None else family.stem, []).append(family)
    for stem, members in sections.items():
        if isinstance(stem, int):
            yield Row(members[0].rest, members[0].tensors)
            continue
        numbers = frozenset[int]().union(*(family.numbers for family in members))
        span = range(min(numbers), max(numbers) + 1)
        heading = f"{stem}{{{span[0]}..{span[-1]}}}"
        if len(members) > 1:
            yield Row(heading)
        for _, _, rest, tensors in sorted(members, key=lambda family: natural_key(family.rest)):
            text = f"  {rest}" if len(members) > 1 else heading + rest
            yield Row(text if len(tensors) == len(span) else f"{text} ({len(tensors):,})", tensors)
