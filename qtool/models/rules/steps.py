"""The steps that lead from a checkpoint's tensors to a GGUF file's, each with its inverse.

A step turns a list of lazy arrays into another. Most treat each array alike; `Stack`, `Split` and
`Join` change their number. Nothing is read. Steps that move whole rows work on GGML's blocks as
they are, so quantized tensors keep their codes and are not decoded just to be rearranged.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate
from math import gcd

import numpy as np

from qtool.arrays import (
    Array,
    Cast,
    Gathered,
    Generated,
    Mapped,
    Stacked,
    broadcast,
    crop,
    reshape,
    transpose,
    whole,
)
from qtool.arrays.boxes import replace_axis
from qtool.arrays.concatenated import Concatenated
from qtool.errors import QtoolError, counted
from qtool.formats.base import require_count
from qtool.kernels.operands import Data, Shape
from qtool.schemes.ggml import Blocks
from qtool.schemes.scaled import Scaled, constant

Arrays = list[Array]


class Step(ABC):
    @abstractmethod
    def forward(self, arrays: Arrays) -> Arrays:
        """Towards GGUF."""

    @abstractmethod
    def backward(self, arrays: Arrays) -> Arrays:
        """Towards the checkpoint."""

    def rearrange(self, arrays: Arrays, backward: bool = False) -> Arrays:
        """Move the elements as the step does, but leave their values alone."""
        return self.backward(arrays) if backward else self.forward(arrays)

    @property
    def changes_values(self) -> bool:
        return False


def run_forward(steps: Sequence[Step], arrays: Arrays) -> Arrays:
    for step in steps:
        arrays = step.forward(arrays)
    return arrays


def run_backward(steps: Sequence[Step], arrays: Arrays) -> Arrays:
    for step in reversed(steps):
        arrays = step.backward(arrays)
    return arrays


def run_rearranging(steps: Sequence[Step], arrays: Arrays, backward: bool = False) -> Arrays:
    for step in reversed(steps) if backward else steps:
        arrays = step.rearrange(arrays, backward)
    return arrays


class _EachArray(Step):
    """A step that treats each array alike."""

    @abstractmethod
    def apply(self, array: Array, inverse: bool) -> Array: ...

    def forward(self, arrays: Arrays) -> Arrays:
        return [self.apply(array, inverse=False) for array in arrays]

    def backward(self, arrays: Arrays) -> Arrays:
        return [self.apply(array, inverse=True) for array in arrays]


@dataclass(frozen=True)
class Transpose(_EachArray):
    """Swap the last two axes."""

    def apply(self, array: Array, inverse: bool) -> Array:
        rank = len(array.shape)
        if rank < 2:
            raise _misfit(array, "be transposed")
        axes = (*range(rank - 2), rank - 1, rank - 2)
        return array.transposed(axes) if isinstance(array, Scaled) else transpose(array, axes)


@dataclass(frozen=True)
class Reshape(_EachArray):
    before: Shape
    after: Shape

    def apply(self, array: Array, inverse: bool) -> Array:
        shape = self.before if inverse else self.after
        if isinstance(array, Blocks) and shape[-1:] == array.shape[-1:]:
            return Blocks(reshape(array.data, (*shape[:-1], array.data.shape[-1])), array.block)
        return reshape(array, shape)


@dataclass(frozen=True)
class Permute(_EachArray):
    """Bring like parts together: `q0 k0 v0 q1 k1 v1` becomes `q0 q1 k0 k1 v0 v1`.

    Along `axis`, from `start` on, there are `groups` groups, each made of parts with the lengths
    in `parts`. If the axis goes on after those, the pattern repeats.
    """

    groups: int
    parts: tuple[int, ...]
    axis: int = 0
    start: int = 0

    def apply(self, array: Array, inverse: bool) -> Array:
        length = array.shape[self.axis] if array.shape else 0
        period = self.groups * sum(self.parts)
        if not period or length <= self.start or (length - self.start) % period:
            raise _misfit(array, f"be reordered in runs of {period:,}")
        if not isinstance(array, Blocks):
            return self._gathered(array, inverse)
        if self.axis % len(array.shape) < len(array.shape) - 1:
            return Blocks(self._gathered(array.data, inverse), array.block)
        values, nbytes = array.block.values, array.block.nbytes
        if gcd(self.start, *self.parts) % values:
            return self._gathered(array, inverse)
        parts = tuple(part // values * nbytes for part in self.parts)
        in_bytes = Permute(self.groups, parts, self.axis, self.start // values * nbytes)
        return Blocks(in_bytes._gathered(array.data, inverse), array.block)

    def _gathered(self, array: Array, inverse: bool) -> Array:
        index = Generated((array.shape[self.axis],), "int64", partial(self._origins, inverse))
        return Gathered(array, self.axis, index)

    def _origins(self, inverse: bool, positions: Data) -> Data:
        order = _order_within_period(self.groups, self.parts, inverse)
        within = (positions - self.start) % len(order)
        return np.where(positions < self.start, positions, positions - within + order[within])


@lru_cache(32)
def _order_within_period(groups: int, parts: tuple[int, ...], inverse: bool) -> Data:
    part_of_each = np.tile(np.repeat(np.arange(len(parts)), parts), groups)
    order = np.argsort(part_of_each, kind="stable")
    return np.argsort(order) if inverse else order


@dataclass(frozen=True)
class InterleaveHalves(_EachArray):
    """Pair row `i` of each head with row `i` of its second half.

    The rope of transformers rotates those two together. For many architectures, that of llama.cpp
    rotates neighbours.
    """

    heads: int

    def apply(self, array: Array, inverse: bool) -> Array:
        rows = array.shape[0] if array.shape else 0
        if not rows or rows % (2 * self.heads):
            claim = f"the model claims {counted(self.heads, 'head')} for the {rows} rows"
            raise QtoolError("shape", f"{claim}, so llama.cpp's order of those is not known")
        return Permute(groups=2, parts=(1,) * (rows // self.heads // 2)).apply(array, inverse)


@dataclass(frozen=True)
class Stack(Step):
    """Put arrays of one shape, such as a layer's experts, along a new first axis."""

    def forward(self, arrays: Arrays) -> Arrays:
        if any(array.shape != arrays[0].shape for array in arrays):
            raise QtoolError("shape", "its experts differ in shape")
        return [_combined(Stacked, arrays)]

    def backward(self, arrays: Arrays) -> Arrays:
        (stack,) = arrays
        if len(stack.shape) < 2:
            raise _misfit(stack, "be a stack")
        require_count(stack.shape[0])
        unstack = Reshape((1, *stack.shape[1:]), stack.shape[1:])
        return unstack.forward([_slice(stack, 0, n, n + 1) for n in range(stack.shape[0])])


@dataclass(frozen=True)
class Split(Step):
    """Cut one array into parts of the given lengths."""

    lengths: tuple[int, ...]
    axis: int = 0

    def forward(self, arrays: Arrays) -> Arrays:
        (array,) = arrays
        if not self._has_axis(array) or array.shape[self.axis] != sum(self.lengths):
            raise _misfit(array, f"be cut into parts of {list(self.lengths)}")
        axis, stops = self.axis % len(array.shape), accumulate(self.lengths)
        return [
            _slice(array, axis, stop - length, stop)
            for length, stop in zip(self.lengths, stops, strict=True)
        ]

    def backward(self, arrays: Arrays) -> Arrays:
        first = arrays[0]
        if not self._has_axis(first):
            raise _misfit(first, "be joined with others")
        axis = self.axis % len(first.shape)
        for array, length in zip(arrays, self.lengths, strict=True):
            if array.shape != (*first.shape[:axis], length, *first.shape[axis + 1 :]):
                raise _misfit(array, f"be one of the parts of {list(self.lengths)}")
        return [_combined(partial(Concatenated, axis=axis), arrays)]

    def _has_axis(self, array: Array) -> bool:
        return -len(array.shape) <= self.axis < len(array.shape)


@dataclass(frozen=True)
class Join(Step):
    """The opposite of `Split`."""

    lengths: tuple[int, ...]
    axis: int = 0

    def forward(self, arrays: Arrays) -> Arrays:
        return Split(self.lengths, self.axis).backward(arrays)

    def backward(self, arrays: Arrays) -> Arrays:
        return Split(self.lengths, self.axis).forward(arrays)


@dataclass(frozen=True)
class DropRows(_EachArray):
    """Leave out the first rows, which the model never reads. They come back as zeros."""

    count: int

    def apply(self, array: Array, inverse: bool) -> Array:
        if not array.shape:
            raise _misfit(array, "lose rows")
        if not inverse:
            return _slice(array, 0, min(self.count, array.shape[0]), array.shape[0])
        zeros = broadcast(constant(0), (self.count, *array.shape[1:]))
        return _combined(partial(Concatenated, axis=0), [zeros, array])

    @property
    def changes_values(self) -> bool:
        return True


class PerPart(Step):
    """Give each array steps of its own."""

    def __init__(self, *steps_of_each: Sequence[Step]) -> None:
        self.steps_of_each = steps_of_each

    def forward(self, arrays: Arrays) -> Arrays:
        return self._run(run_forward, arrays)

    def backward(self, arrays: Arrays) -> Arrays:
        return self._run(run_backward, arrays)

    def rearrange(self, arrays: Arrays, backward: bool = False) -> Arrays:
        return self._run(partial(run_rearranging, backward=backward), arrays)

    @property
    def changes_values(self) -> bool:
        return any(step.changes_values for steps in self.steps_of_each for step in steps)

    def _run(self, run: Callable[[Sequence[Step], Arrays], Arrays], arrays: Arrays) -> Arrays:
        pairs = zip(self.steps_of_each, arrays, strict=True)
        return [result for steps, array in pairs for result in run(steps, [array])]


class Arithmetic(_EachArray):
    """A function of each value, computed in float32."""

    @abstractmethod
    def compute(self, values: Data, inverse: bool) -> Data: ...

    def apply(self, array: Array, inverse: bool) -> Array:
        return Mapped(partial(self.compute, inverse=inverse), "float32", Cast(array, "float32"))

    def rearrange(self, arrays: Arrays, backward: bool = False) -> Arrays:
        return arrays

    @property
    def changes_values(self) -> bool:
        return True


@dataclass(frozen=True)
class Add(Arithmetic):
    amount: float

    def compute(self, values: Data, inverse: bool) -> Data:
        return values + np.float32(-self.amount if inverse else self.amount)


@dataclass(frozen=True)
class Multiply(Arithmetic):
    factor: float

    def compute(self, values: Data, inverse: bool) -> Data:
        return values / np.float32(self.factor) if inverse else values * np.float32(self.factor)


@dataclass(frozen=True)
class Negate(Arithmetic):
    def compute(self, values: Data, inverse: bool) -> Data:
        return -values


@dataclass(frozen=True)
class Exp(Arithmetic):
    def compute(self, values: Data, inverse: bool) -> Data:
        # NumPy's float32 functions differ between processors in the last bit.
        result: Data = (np.log if inverse else np.exp)(values.astype(np.float64))
        return result


@dataclass(frozen=True)
class Sum(Step):
    """Add up arrays of one shape. On the way back, each gets an equal share."""

    count: int

    def forward(self, arrays: Arrays) -> Arrays:
        total: Array = Cast(arrays[0], "float32")
        for array in arrays[1:]:
            total = Mapped(np.add, "float32", total, Cast(array, "float32"))
        return [total]

    def backward(self, arrays: Arrays) -> Arrays:
        return Multiply(self.count).backward(arrays) * self.count

    def rearrange(self, arrays: Arrays, backward: bool = False) -> Arrays:
        return arrays * self.count if backward else arrays[:1]

    @property
    def changes_values(self) -> bool:
        return True


@dataclass(frozen=True)
class Indices(_EachArray):
    """Whole numbers below `limit`, which llama.cpp takes as int32 and transformers as int64."""

    limit: int

    def apply(self, array: Array, inverse: bool) -> Array:
        return Mapped(self._checked, "int64" if inverse else "int32", array)

    def rearrange(self, arrays: Arrays, backward: bool = False) -> Arrays:
        return arrays

    def _checked(self, indices: Data) -> Data:
        if (wrong := indices[(indices < 0) | (indices >= self.limit)]).size:
            message = f"it holds the index {wrong[0]}, but each must be from 0 to {self.limit - 1}"
            raise QtoolError("damaged", message)
        return indices


def folded(factor: float) -> tuple[Step, ...]:
    """The steps that fold a factor into a tensor. A factor of 1 leaves its dtype and codes."""
    return () if np.float32(factor) == 1 else (Multiply(factor),)


def _slice(array: Array, axis: int, start: int, stop: int) -> Array:
    if isinstance(array, Blocks) and axis < len(array.shape) - 1:
        return Blocks(_slice(array.data, axis, start, stop), array.block)
    return crop(array, replace_axis(whole(array.shape), axis, start, stop))


def _combined(combine: Callable[[Arrays], Array], arrays: Arrays) -> Array:
    """One array of several: still blocks if they all are, and float32 if their dtypes differ."""
    blocks = [array for array in arrays if isinstance(array, Blocks)]
    if len(blocks) == len(arrays) and len({each.block for each in blocks}) == 1:
        return Blocks(combine([each.data for each in blocks]), blocks[0].block)
    if len({array.dtype for array in arrays}) > 1:
        arrays = [Cast(array, "float32") for array in arrays]
    return combine(arrays)


def _misfit(array: Array, purpose: str) -> QtoolError:
    return QtoolError("shape", f"its shape {list(array.shape)} cannot {purpose}")
