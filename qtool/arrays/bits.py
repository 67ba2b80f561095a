"""Lazy views that read the same bytes another way: as another dtype, or as narrow fields."""

from collections.abc import Iterator
from math import prod

import numpy as np

from qtool import kernels
from qtool.arrays.base import Array, View
from qtool.arrays.boxes import Box, replace_axis, shared
from qtool.arrays.stored import Stored
from qtool.arrays.views import reshape
from qtool.errors import QtoolError
from qtool.kernels.dtypes import CARRIERS
from qtool.kernels.operands import Data, Shape


def reinterpret(array: Array, dtype: str) -> Array:
    """The same little-endian bytes as `dtype`; the last axis grows or shrinks to fit."""
    if dtype == array.dtype:
        return array
    itemsize, shape = CARRIERS[dtype].itemsize, array.shape
    if itemsize != array.itemsize:
        array = reshape(array, shape or (1,))
        count, spare = divmod(array.shape[-1] * array.itemsize, itemsize)
        if spare:
            raise QtoolError("shape", f"{array.dtype} {list(shape)} cannot be read as {dtype}")
        shape = shared((*shape[:-1], count))
    if type(array) is Stored:
        return Stored(array.file, array.offset, shape, dtype)
    return _Reinterpreted(array, shape, dtype)


def as_bytes(array: Array) -> Array:
    return reinterpret(array, "uint8")


def unpack(
    array: Array, bits: int, count: int, *, signed: bool = False, high_first: bool = False
) -> Array:
    """The first `count` fields of each row, read as a little-endian bit stream of any word size.

    The result is uint8, or int8 for two's complement. `high_first` swaps the nibbles of 4 bits.
    """
    data = as_bytes(array)
    if not data.shape or data.shape[-1] * 8 < count * bits:
        raise QtoolError(
            "shape", f"{array.dtype} {list(array.shape)} has no room for {count} {bits}-bit codes"
        )
    if bits == 8 and count == data.shape[-1]:
        return reinterpret(data, "int8" if signed else "uint8")
    return _Unpacked(data, bits, count, signed, high_first)


def unpack_along(data: Array, bits: int, axis: int, order: Shape = ()) -> Array:
    """Bytes as fields of 2 or 4 bits, lowest first, laid out along an axis other than the last.

    With an `order`, each run of that many fields is rearranged: its code `j` is field `order[j]`.
    This lets a transposed layout move bytes, which are fewer than its codes.
    """
    return _UnpackedAlong(data, bits, axis, order or tuple(range(8 // bits)))


class _Reinterpreted(View):
    __slots__ = ()

    def read(self, box: Box) -> Data:
        ours, theirs, carrier = self.itemsize, self.source.itemsize, CARRIERS[self.dtype]
        if ours == theirs:
            return self.source.read(box).view(carrier)
        start, stop = box[-1].start * ours, box[-1].stop * ours
        data = self.source.read(replace_axis(box, -1, start // theirs, -(-stop // theirs)))
        skip = start % theirs // ours
        return np.ascontiguousarray(data).view(carrier)[..., skip : skip + (stop - start) // ours]

    def pieces(self) -> Iterator[Box]:
        same_elements = self.shape == self.source.shape
        return self.source.pieces() if same_elements else super().pieces()


class _Unpacked(View):
    __slots__ = ("bits", "high_first")

    def __init__(self, data: Array, bits: int, count: int, signed: bool, high_first: bool) -> None:
        super().__init__(data, shared((*data.shape[:-1], count)), "int8" if signed else "uint8")
        self.bits = bits
        self.high_first = high_first

    def read(self, box: Box) -> Data:
        skip = box[-1].start % 8  # eight fields always end on a byte
        start, stop = box[-1].start - skip, box[-1].stop
        span = replace_axis(box, -1, start * self.bits // 8, -(-stop * self.bits // 8))
        codes = kernels.unpack(
            self.source.read(span),
            self.bits,
            stop - start,
            signed=self.dtype == "int8",
            high_first=self.high_first,
        )
        return codes[..., skip:]


class _UnpackedAlong(View):
    __slots__ = ("axis", "bits", "order")

    def __init__(self, data: Array, bits: int, axis: int, order: Shape) -> None:
        shape = (*data.shape[:axis], data.shape[axis] * 8 // bits, *data.shape[axis + 1 :])
        super().__init__(data, shape, "uint8")
        self.bits = bits
        self.axis = axis
        self.order = order

    def read(self, box: Box) -> Data:
        axis, run, wanted = self.axis, len(self.order), box[self.axis]
        first, last, run_bytes = wanted.start // run, -(-wanted.stop // run), run * self.bits // 8
        data = self.source.read(replace_axis(box, axis, first * run_bytes, last * run_bytes))
        outer, inner = data.shape[:axis], data.shape[axis + 1 :]
        runs = data.reshape(-1, run_bytes, prod(inner))
        codes = kernels.unpack_rows(runs, self.bits, self.order).reshape(*outer, -1, *inner)
        skip = first * run
        return codes[(slice(None),) * axis + (slice(wanted.start - skip, wanted.stop - skip),)]


class Packed(View):
    """The low `bits` of each one-byte code as a bit stream per row, padded to whole words."""

    __slots__ = ("bits",)

    def __init__(self, codes: Array, bits: int, word: str = "uint8") -> None:
        count = codes.shape[-1] if codes.shape else 1
        words = -(-count * bits // (8 * CARRIERS[word].itemsize))
        super().__init__(codes, shared((*codes.shape[:-1], words)), word)
        self.bits = bits

    def read(self, box: Box) -> Data:
        word_bits = 8 * self.itemsize
        skip = box[-1].start % self.bits  # `bits` words always end on a code
        start, stop = box[-1].start - skip, box[-1].stop
        if self.source.shape:
            last = min(-(-stop * word_bits // self.bits), self.source.shape[-1])
            codes = self.source.read(replace_axis(box, -1, start * word_bits // self.bits, last))
        else:
            codes = self.source.read(()).reshape(1)
        words = -(-codes.shape[-1] * self.bits // word_bits)
        data = kernels.pack(codes, self.bits, words * self.itemsize)
        return data.view(CARRIERS[self.dtype])[..., skip : stop - start]

    @property
    def values_per_element(self) -> int:
        return -(-8 * self.itemsize // self.bits) * self.source.values_per_element

    def pieces(self) -> Iterator[Box]:
        """The source's own pieces, so that codes made on demand are made once."""
        word_bits = 8 * self.itemsize
        for box in self.source.pieces():
            row = box[-1] if box else slice(0, 1)
            words = slice(row.start * self.bits // word_bits, -(-row.stop * self.bits // word_bits))
            yield (*box[:-1], words)
