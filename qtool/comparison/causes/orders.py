"""The wrong orders that values end up in, each as a view of B that would undo it."""

import json
import re
import shlex
from collections.abc import Iterator
from itertools import islice, permutations
from math import prod
from typing import NamedTuple

import numpy as np

from qtool.arrays import Array, Gathered, Generated, reshape, transpose
from qtool.kernels.operands import Data, Shape
from qtool.layouts.shared.packing import NIBBLE_ORDERS


class Order(NamedTuple):
    code: str
    view: Array  # B in A's order
    message: str


_IMAGE_ORDERS: dict[Shape, str] = {
    (0, 3, 1, 2): "NHWC where A is NCHW",
    (0, 2, 3, 1): "NCHW where A is NHWC",
}
_ROTARY = (
    "each head of {} rows is in the other rotary order: {} has interleaved pairs, "
    "and {} has two halves"
)
_QUERY_OR_KEY = re.compile(r"(?<![a-z])(w?[qk]|query|key)(?![a-z])")
_LARGEST_HEAD = 512
_MOST_PERMUTATIONS = 24
_MOST_AXES = 6


def orders(b: Array, shape: Shape, name: str) -> Iterator[Order]:
    """Views of `b`, the tensor `name`, that have A's `shape`."""
    if b.shape == shape:
        yield from _hidden_transpositions(b, name)
        yield from _rotary_orders(b, name)
        yield from _nibble_orders(b)
    elif b.size == prod(shape):
        yield from islice(_transpositions(b, shape, name), _MOST_PERMUTATIONS)
        yield Order("shape", reshape(b, shape), "B has A's values in A's order, in another shape")


def _transpositions(b: Array, shape: Shape, name: str) -> Iterator[Order]:
    if len(b.shape) == len(shape) <= _MOST_AXES:
        for axes in dict.fromkeys([*_usual_axes(len(shape)), *permutations(range(len(shape)))]):
            if tuple(b.shape[axis] for axis in axes) == shape:
                yield Order("transposed", transpose(b, axes), _advice(axes, name))


def _usual_axes(rank: int) -> list[Shape]:
    """Channels moved between first and last, with a batch axis or without, and swapped ends."""
    same = tuple(range(rank))
    usual = [
        (*same[:1], *same[-1:], *same[1:-1]),
        (*same[:1], *same[2:], *same[1:2]),
        (*same[:-2], *same[-2:][::-1]),
        (*same[:2][::-1], *same[2:]),
        (*same[-1:], *same[:-1]),
        (*same[1:], *same[:1]),
    ]
    return [axes for axes in dict.fromkeys(usual) if len(axes) == rank and axes != same]


def _hidden_transpositions(b: Array, name: str) -> Iterator[Order]:
    """The shapes agree because the axes are equally long, or because B was given A's shape."""
    for axes in _usual_axes(len(b.shape)):
        moving = [axis for axis in axes if b.shape[axis] > 1]
        if moving == sorted(moving):
            continue
        true_shape = tuple(b.shape[axes.index(axis)] for axis in range(len(axes)))
        view = transpose(reshape(b, true_shape), axes)
        if true_shape == b.shape:
            yield Order("transposed", view, _advice(axes, name))
            continue
        message = f"{_what(axes)}: its data is in the order of shape {list(true_shape)}"
        yield Order("transposed", view, f"{message}, and needs permute {list(axes)}")
        message = f"B is A's data read as shape {list(transpose(b, axes).shape)} and transposed"
        yield Order("transposed", reshape(transpose(b, axes), b.shape), message)


def _what(axes: Shape) -> str:
    return f"B is {_IMAGE_ORDERS.get(axes, 'A transposed')}"


def _advice(axes: Shape, name: str) -> str:
    params = json.dumps({name or "*": {"permute": axes}}, ensure_ascii=False)
    return f"{_what(axes)}; if that is meant, add --params-b {shlex.quote(params)}"


def _rotary_orders(b: Array, name: str) -> Iterator[Order]:
    """Rotary embeddings pair row `i` of a head with row `i + half`, or else with its neighbour."""
    smallest = 4 if _QUERY_OR_KEY.search(name) else 16  # a head of 8 is also a packing order
    for size in range(smallest, _LARGEST_HEAD + 1, 4) if 1 <= len(b.shape) <= 2 else ():
        if b.shape[0] % size == 0:
            pairs = np.arange(size).reshape(2, -1).T.ravel()
            for order, sides in ((pairs, "BA"), (np.argsort(pairs), "AB")):
                view = Gathered(b, 0, _undoing(tuple(order), b.shape[0]))
                yield Order("rotary_order", view, _ROTARY.format(size, *sides))


def _nibble_orders(b: Array) -> Iterator[Order]:
    rank = len(b.shape)
    for axis in dict.fromkeys([rank - 1, max(rank - 2, 0), 0]) if b.size >= 8 else ():
        for message, order in NIBBLE_ORDERS.items():
            if b.shape[axis] >= len(order):
                view = Gathered(b, axis, _undoing(order, b.shape[axis]))
                yield Order("nibble_order", view, message.format(axis))


def _undoing(order: Shape, length: int) -> Array:
    inverse, period = np.argsort(order), len(order)

    def source(index: Data) -> Data:
        within = index % period
        return np.where(index < length - length % period, index - within + inverse[within], index)

    return Generated((length,), "int64", source)
