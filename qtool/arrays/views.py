"""Lazy views that rearrange or convert the elements of another array."""

from collections.abc import Callable, Iterator, Sequence
from math import prod

import numpy as np

from qtool import kernels
from qtool.arrays import boxes
from qtool.arrays.base import Array, InMemory, View
from qtool.arrays.boxes import Box, extent, flat_run, flat_start, replace_axis
from qtool.arrays.stored import Stored
from qtool.errors import QtoolError
from qtool.kernels.dtypes import CARRIERS
from qtool.kernels.operands import Data, Overflow, Shape


def transpose(array: Array, axes: Sequence[int] | None = None) -> Array:
    """Axes in the order given, as `numpy.transpose` does; by default reversed."""
    identity = tuple(range(len(array.shape)))
    order = identity[::-1] if axes is None else tuple(axes)
    if isinstance(array, _Transposed):
        order = tuple([array.axes[axis] for axis in order])
        array = array.source
    return array if order == identity else _Transposed(array, order)


def reshape(array: Array, shape: Shape) -> Array:
    """The same elements in C order under another shape."""
    if prod(shape) != array.size:
        raise QtoolError("shape", f"shape {list(array.shape)} cannot be read as {list(shape)}")
    if shape == array.shape:
        return array
    if type(array) is Stored:
        return Stored(array.file, array.offset, shape, array.dtype)
    if isinstance(array, InMemory) and array.data.flags.c_contiguous:
        return InMemory(array.data.reshape(shape), array.dtype)
    return _Reshaped(array, shape, array.dtype)


def broadcast(array: Array, shape: Shape) -> Array:
    """Repeated to fill `shape`, by NumPy's rules."""
    return array if shape == array.shape else _Broadcast(array, shape, array.dtype)


def crop(array: Array, box: Box) -> Array:
    """One box of an array."""
    return array if extent(box) == array.shape else _Cropped(array, box)


class _Transposed(View):
    __slots__ = ("axes",)

    def __init__(self, source: Array, axes: Shape) -> None:
        super().__init__(source, tuple(source.shape[axis] for axis in axes), source.dtype)
        self.axes = axes

    def read(self, box: Box) -> Data:
        rank = len(box)
        data = self.source.read(tuple([box[self.axes.index(axis)] for axis in range(rank)]))
        if self.axes == (*range(rank - 2), rank - 1, rank - 2) and data.itemsize <= 8:
            return kernels.transpose(data)
        return data.transpose(self.axes)


class _Reshaped(View):
    __slots__ = ()

    def read(self, box: Box) -> Data:
        sizes, strides = extent(box), boxes.strides(self.shape)
        span = 1 + sum((n - 1) * stride for n, stride in zip(sizes, strides, strict=True))
        if span > max(prod(sizes), boxes.PIECE):
            return _in_halves(self, box, next(axis for axis, n in enumerate(sizes) if n > 1))
        start = flat_start(box, self.shape)
        run = flat_run(self.source.shape, start, start + span)
        parts = [self.source.read(part).ravel() for part in run]
        flat = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if span == prod(sizes):
            return flat.reshape(sizes)
        byte_strides = [stride * flat.itemsize for stride in strides]
        return np.lib.stride_tricks.as_strided(flat, sizes, byte_strides).copy()


def _in_halves(array: Array, box: Box, axis: int) -> Data:
    """Read a box whose elements lie too far apart in the source to be fetched at once."""
    start, stop = box[axis].start, box[axis].stop
    middle = (start + stop) // 2
    halves = (replace_axis(box, axis, start, middle), replace_axis(box, axis, middle, stop))
    return np.concatenate([array.read(half) for half in halves], axis)


class _Broadcast(View):
    __slots__ = ()

    def read(self, box: Box) -> Data:
        own = zip(box[len(box) - len(self.source.shape) :], self.source.shape, strict=True)
        data = self.source.read(tuple([slice(0, 1) if n == 1 else part for part, n in own]))
        return np.broadcast_to(data, extent(box))


class _Cropped(View):
    __slots__ = ("origin",)

    def __init__(self, source: Array, box: Box) -> None:
        super().__init__(source, extent(box), source.dtype)
        self.origin = tuple(part.start for part in box)

    def read(self, box: Box) -> Data:
        pairs = zip(box, self.origin, strict=True)
        return self.source.read(tuple([slice(p.start + at, p.stop + at) for p, at in pairs]))


class Gathered(View):
    """Position `i` along `axis` is position `index[i]` of the source; `index` is 1-D."""

    __slots__ = ("axis", "index")

    def __init__(self, source: Array, axis: int, index: Array) -> None:
        self.axis = axis % len(source.shape)
        self.index = index
        shape = (*source.shape[: self.axis], index.size, *source.shape[self.axis + 1 :])
        super().__init__(source, shape, source.dtype)

    def read(self, box: Box) -> Data:
        index = self.index.read((box[self.axis],))
        low, high, count = int(index.min()), int(index.max()), self.source.shape[self.axis]
        if low < 0 or high >= count:
            found = low if low < 0 else high
            raise QtoolError("undecodable", f"an index is {found}, outside 0 to {count - 1}")
        span = replace_axis(box, self.axis, low, high + 1)
        if prod(extent(span)) > 2 * max(prod(extent(box)), boxes.PIECE):
            return _in_halves(self, box, self.axis)
        return np.take(self.source.read(span), index - low, self.axis, mode="clip")


class Stacked(Array):
    """Arrays of one shape and dtype, along a new first axis."""

    __slots__ = ("parts",)

    def __init__(self, parts: list[Array]) -> None:
        super().__init__((len(parts), *parts[0].shape), parts[0].dtype)
        self.parts = parts

    def read(self, box: Box) -> Data:
        parts, sizes = self.parts[box[0]], extent(box)
        if sizes[1:] == self.shape[1:] and isinstance(first := parts[0], Stored):
            offsets = [
                part.offset for part in parts if type(part) is Stored and part.file is first.file
            ]
            if len(offsets) == len(parts):
                out = np.empty(sizes, CARRIERS[self.dtype])
                is_run = offsets == list(
                    range(first.offset, first.offset + out.nbytes, first.nbytes)
                )
                offsets = offsets[:1] if is_run else offsets
                first.file.read_runs(offsets, out.reshape(len(offsets), -1).view(np.uint8))
                return out
        read = [part.read(box[1:]) for part in parts]
        return read[0][np.newaxis] if len(read) == 1 else np.stack(read)


class Generated(Array):
    """`function(*indices)`, given one int64 index array per axis, shaped to broadcast together."""

    __slots__ = ("function",)

    def __init__(self, shape: Shape, dtype: str, function: Callable[..., Data]) -> None:
        super().__init__(shape, dtype)
        self.function = function

    def read(self, box: Box) -> Data:
        indices = np.ix_(*[np.arange(part.start, part.stop, dtype=np.int64) for part in box])
        data = np.asarray(self.function(*indices), CARRIERS[self.dtype])
        return np.broadcast_to(data, extent(box))


class Mapped(View):
    """`function(data, *other_data)`, element by element. The others broadcast to the source."""

    __slots__ = ("function", "others")

    def __init__(
        self, function: Callable[..., Data], dtype: str, source: Array, *others: Array
    ) -> None:
        super().__init__(source, source.shape, dtype)
        self.function = function
        self.others = tuple(broadcast(other, source.shape) for other in others)

    def read(self, box: Box) -> Data:
        operands = [array.read(box) for array in (self.source, *self.others)]
        with np.errstate(all="ignore"):
            return np.asarray(self.function(*operands), CARRIERS[self.dtype])

    def pieces(self) -> Iterator[Box]:
        return self.source.pieces()


class Cast(View):
    """The source's real values, rounded once to a float dtype, or as booleans."""

    __slots__ = ("advice", "overflow")

    def __init__(
        self, source: Array, dtype: str = "float32", overflow: Overflow = "error", advice: str = ""
    ) -> None:
        super().__init__(source, source.shape, dtype)
        self.advice = advice
        self.overflow = overflow

    def read(self, box: Box, out: Data | None = None) -> Data:
        data, overflowed = self.source.decode(box, self.dtype, self.overflow, out)
        if overflowed and self.overflow == "error":
            limit = f"values overflow {self.dtype}, which ends at {kernels.largest(self.dtype):.6g}"
            raise QtoolError("overflow", f"{limit}; {self.advice}" if self.advice else limit)
        return data

    def fill(self, box: Box, out: Data) -> None:
        self.read(box, out)

    @property
    def is_direct(self) -> bool:
        return self.source.is_direct
