"""Listing layers by their numbers. Files often sort them as text, with layer 10 before layer 2."""

import re
from collections import defaultdict
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from qtool.results.records import Record

_INDEX = re.compile(r"(?<![^.])([0-9]{1,18})\.")
#: This bounds the recursion, whatever a file calls its tensors.
_LONGEST_STEM = 200


def sort_layers(tensors: list["Record"]) -> None:
    """Only the tensors of one stack change places, so the rest of the file's order stays."""
    _sort_stacks(tensors, list(range(len(tensors))), 0)


def _sort_stacks(tensors: list["Record"], positions: list[int], start: int) -> None:
    """The names at these positions are alike in their first `start` characters."""
    stacks: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
    for position in positions:
        name = tensors[position]["name"]
        if index := _INDEX.search(name, start):
            stacks[name[: index.start()]].append((int(index[1]), position, index.end()))
    for members in stacks.values():
        ordered = [(tensors[position], end) for _, position, end in sorted(members)]
        layers: dict[str, list[int]] = defaultdict(list)
        for (_, position, _), (tensor, end) in zip(members, ordered, strict=True):
            tensors[position] = tensor
            layers[tensor["name"][:end]].append(position)
        for stem, within in layers.items():  # a layer may have a stack of experts
            if len(within) > 1 and len(stem) < _LONGEST_STEM:
                _sort_stacks(tensors, within, len(stem))
