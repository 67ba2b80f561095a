"""Lazy arrays for the calls that would rebuild tensors."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from qtool.arrays import (
    Array,
    Box,
    InMemory,
    Mapped,
    Stored,
    Unreadable,
    View,
    boxes,
    broadcast,
    extent,
    reshape,
    transpose,
)
from qtool.errors import QtoolError
from qtool.formats.pytorch.pickles import Global, Object
from qtool.formats.pytorch.storages import Saved, Storage, storage_of
from qtool.kernels.dtypes import CARRIERS, E8M0, FLOAT8, FLOATS, INTEGERS
from qtool.kernels.operands import Data, Shape

_DTYPES = (*FLOATS, *FLOAT8, E8M0, *INTEGERS, "bool", "complex64", "complex128")
_PLAIN = ("tensor", "tensor_v2", "tensor_v3")
_DENSE = "save it as an ordinary dense tensor"
#: Tensors that are listed but not read: where the call has the shape, and what they are.
_OTHERS = {
    "meta_tensor_no_storage": (1, "it was saved from the meta device, so has no values"),
    "sparse_tensor": (None, f"it is a sparse tensor; {_DENSE}"),
    "nested_tensor": (None, f"it is a nested tensor; {_DENSE}"),
    "wrapper_subclass": (2, f"its values are computed by the code of its class; {_DENSE}"),
}


class Parameters(NamedTuple):
    """Those of a quantized tensor: one of each, or one for each index of `axis`."""

    scale: Array
    zero_point: Array
    axis: int | None = None


class Builder:
    """Makes the arrays of one file, and remembers which of its storages they use."""

    def __init__(self, saved: Saved) -> None:
        self._saved = saved
        self.used: set[str] = set()

    def build(self, call: Object) -> tuple[Array, Parameters | None]:
        kind = call.maker.removeprefix("torch._utils._rebuild_")
        if kind not in (*_PLAIN, "qtensor"):
            at, reason = _OTHERS.get(kind, (None, f"it is made by {call.maker!r}; {_DENSE}"))
            shape = _shape(call.arguments[at]) if at and at < len(call.arguments) else ()
            return _unreadable(shape, reason), None
        if len(call.arguments) < 4 or not (storage := storage_of(call.arguments[0])):
            raise QtoolError("damaged", "its pickle does not say where its data is")
        _, offset, shape, strides, *rest = call.arguments
        self.used.add(storage.key)
        dtype = storage.dtype
        if kind == "tensor_v3":
            named = rest.pop(2) if len(rest) > 2 else None
            dtype = named.name.removeprefix("torch.") if isinstance(named, Global) else ""
        if dtype not in _DTYPES or storage.kind in ("QUInt4x2", "QUInt2x4"):
            which = storage.kind.lower() if dtype in _DTYPES else dtype
            return _unreadable(_shape(shape), f"qtool does not read the dtype {which!r}"), None
        array = self._view(storage, dtype, offset, _shape(shape), strides)
        if kind == "qtensor":
            return array, self._parameters(rest[0] if rest else None)
        return _with_flags(array, rest[2] if len(rest) > 2 else None), None

    def _view(self, storage: Storage, dtype: str, offset: Any, shape: Shape, strides: Any) -> Array:
        if not (data := self._saved.data.get(storage.key)):
            raise QtoolError("damaged", f"its storage {storage.key!r:.40} is missing from the file")
        fits = isinstance(strides, tuple | list) and len(strides) == len(shape)
        if not fits or not all(type(n) is int and 0 <= n < 1 << 63 for n in (offset, *strides)):
            raise QtoolError("damaged", f"its offset or strides do not go with shape {list(shape)}")
        if storage.length * storage.itemsize != data.size:
            message = f"its storage has {data.size:,} bytes, not the number that its pickle gives"
            raise QtoolError("damaged", message)
        if not prod(shape):
            return Stored(data, 0, shape, dtype)
        itemsize = CARRIERS[dtype].itemsize
        start, span = (storage.start + offset) * itemsize, _span(shape, strides)
        if start + span * itemsize > data.size:
            raise QtoolError("damaged", f"it reaches past the {data.size:,} bytes of its storage")
        array = strided(Stored(data, start, (span,), dtype), shape, tuple(strides))
        return Mapped(np.ndarray.byteswap, dtype, array) if self._saved.is_big_endian else array

    def _parameters(self, given: Any) -> Parameters:
        match given:
            case (Global(name="torch.per_tensor_affine"), float(scale), int(zero_point)):
                if abs(zero_point) < 1 << 63:
                    return Parameters(InMemory(np.array(scale)), InMemory(np.array(zero_point)))
            case (Global(name=scheme), scale, zero_point, int(axis)) if abs(axis) < 1 << 31:
                if scheme.startswith("torch.per_channel_affine"):
                    return Parameters(self._vector(scale), self._vector(zero_point), axis)
        raise QtoolError("damaged", "its scales and zero points are in no form that torch saves")

    def _vector(self, value: Any) -> Array:
        """A tensor, or the list that torch wrote before 1.7."""
        if isinstance(value, list) and all(
            type(n) in (int, float) and abs(n) < 1e18 for n in value
        ):
            return InMemory(np.array(value))
        if isinstance(value, Object) and value.maker.endswith(tuple(f"d_{k}" for k in _PLAIN)):
            return self.build(value)[0]
        raise QtoolError("damaged", "its scales or zero points are no tensor")


def _shape(value: Any) -> Shape:
    if isinstance(value, Object) and value.maker == "torch.Size" and value.arguments:
        value = value.arguments[0]
    is_small = isinstance(value, tuple | list) and all(
        type(n) is int and n.bit_length() < 64 for n in value[: boxes.MAX_RANK + 1]
    )
    if not is_small:  # and so is not to be printed
        raise QtoolError("damaged", "its shape is no list of lengths")
    return boxes.checked_shape(value[: boxes.MAX_RANK + 1])


def _unreadable(shape: Shape, reason: str) -> Array:
    message = f"{reason}. The others can be taken one at a time, with SRC::NAME"
    return Unreadable(shape, "unknown", QtoolError("unsupported", message))


def _with_flags(array: Array, metadata: Any) -> Array:
    """Torch negates and conjugates lazily, and saves the flags that say so."""
    items = (metadata.items or [])[:16] if isinstance(metadata, Object) else []
    for flag, is_set in zip(items[::2], items[1::2], strict=True):
        if is_set is False:
            continue
        if flag == "conj" and array.dtype.startswith("complex"):
            array = Mapped(np.conjugate, array.dtype, array)
        elif flag == "neg" and array.dtype == "bfloat16":
            array = Mapped(np.bitwise_xor, "bfloat16", array, InMemory(np.array(0x8000, "uint16")))
        elif flag == "neg" and array.dtype not in (*FLOAT8, E8M0, "bool"):
            array = Mapped(np.negative, array.dtype, array)
        else:
            return _unreadable(array.shape, "its metadata has a flag that qtool cannot apply")
    return array


def _span(shape: Shape, strides: Shape) -> int:
    return 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


def strided(run: Array, shape: Shape, strides: Shape) -> Array:
    """Element `i` is `run[sum(i * strides)]`. Most are a stored array with its axes reordered."""
    moving = [axis for axis, n in enumerate(shape) if n > 1 and strides[axis]]
    order = sorted(moving, key=lambda axis: -strides[axis])
    lengths, steps = (tuple(values[axis] for axis in order) for values in (shape, strides))
    is_dense = steps == boxes.strides(lengths)
    array = reshape(run, lengths) if is_dense else _Strided(run, lengths, steps)
    still = [axis for axis in range(len(shape)) if axis not in moving]
    if order == moving:
        array = reshape(array, tuple(n if axis in moving else 1 for axis, n in enumerate(shape)))
    else:
        array = reshape(array, (1,) * len(still) + lengths)
        array = transpose(array, [[*still, *order].index(axis) for axis in range(len(shape))])
    return broadcast(array, shape)


class _Strided(View):
    """Elements with gaps between them, or that overlap. The strides descend."""

    __slots__ = ("strides",)

    def __init__(self, run: Array, shape: Shape, strides: Shape) -> None:
        super().__init__(run, shape, run.dtype)
        self.strides = strides

    def read(self, box: Box) -> Data:
        sizes = extent(box)
        span = _span(sizes, self.strides)
        if span > max(2 * prod(sizes), boxes.PIECE):
            axis = max(range(len(box)), key=lambda a: (sizes[a] - 1) * self.strides[a])
            ends = (box[axis].start, box[axis].start + sizes[axis] // 2, box[axis].stop)
            halves = (boxes.replace_axis(box, axis, *ends[n : n + 2]) for n in (0, 1))
            return np.concatenate([self.read(half) for half in halves], axis)
        start = sum(part.start * stride for part, stride in zip(box, self.strides, strict=True))
        flat = self.source.read((slice(start, start + span),))
        byte_strides = [stride * flat.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(flat, sizes, byte_strides).copy()
