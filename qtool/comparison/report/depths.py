"""How deep in a model each tensor lies: in which stack of layers, and in which layer of it."""

from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from qtool.models.kinds import layer_of, stack_of

#: With more, the numbers in the names are those of a graph's nodes, and count as one stack.
_MOST_STACKS = 8


class Depth(NamedTuple):
    stack: str  # such as `encoder`; empty in a model that has only one
    layer: int

    def __str__(self) -> str:
        return f"{self.stack} layer {self.layer}".lstrip()


def depths_of(names: Iterable[str]) -> dict[str, Depth]:
    """The depth of each name that is in a layer."""
    layers = {name: layer for name in names if (layer := layer_of(name)) is not None}
    labels = _labels(list(dict.fromkeys(map(stack_of, layers))))
    return {name: Depth(labels[stack_of(name)], layer) for name, layer in layers.items()}


def _labels(stacks: list[str]) -> dict[str, str]:
    """What tells each stack from the others: `encoder` for `model.encoder.layers`."""
    if not 1 < len(stacks) <= _MOST_STACKS:
        return dict.fromkeys(stacks, "")
    paths = [stack.split(".") for stack in stacks]
    shared_start = _shared_length(paths)
    shared_end = _shared_length([path[::-1] for path in paths])
    return {
        stack: ".".join(path[shared_start : len(path) - shared_end]) or stack
        for stack, path in zip(stacks, paths, strict=True)
    }


def _shared_length(paths: list[list[str]]) -> int:
    """How many parts all have in common at the start."""
    return len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))))
