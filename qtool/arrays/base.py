"""The lazy array that every layer speaks in."""

from collections.abc import Iterator
from math import prod

import numpy as np

from qtool import kernels
from qtool.arrays.boxes import Box, pieces, whole
from qtool.arrays.pipeline import Task
from qtool.errors import QtoolError
from qtool.kernels.dtypes import CARRIERS, name_of
from qtool.kernels.operands import Data, Operand, Overflow, Piece, Shape


class Array:
    """A shape, an element format, and a way to read any box, from any thread.

    A subclass must define `read`. The other methods are there to be overridden by arrays that can
    do the same with less work.
    """

    __slots__ = ("dtype", "shape")

    def __init__(self, shape: Shape, dtype: str) -> None:
        self.shape = shape
        self.dtype = dtype

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def itemsize(self) -> int:
        return CARRIERS[self.dtype].itemsize

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * CARRIERS[self.dtype].itemsize

    def read(self, box: Box) -> Data:
        """The elements of a non-empty box, in the carrier dtype. Do not change them."""
        raise TypeError(f"{type(self).__name__} does not define read()")

    def load(self) -> Data:
        """All the elements at once: for arrays known to be small."""
        if not self.size:
            return np.empty(self.shape, CARRIERS[self.dtype])
        return self.read(whole(self.shape))

    def fill(self, box: Box, out: Data) -> None:
        """`read`, into memory that the caller provides."""
        out[...] = self.read(box)

    def operand(self, box: Box) -> Operand:
        """The box as kernels take it: still encoded, so that they decode it in the cache."""
        return Piece(self.read(box), self.dtype)

    def decode(
        self, box: Box, dtype: str, overflow: Overflow, out: Data | None = None
    ) -> tuple[Data, int]:
        """The real values as `dtype`, and how many of them it cannot hold."""
        return kernels.decode(self.operand(box), dtype, overflow, out)

    def values(self, box: Box) -> Data:
        """The real values as float32."""
        if self.dtype == "float32":
            return self.read(box)
        return self.decode(box, "float32", "inf")[0]

    def pieces(self) -> Iterator[Box]:
        """The contiguous boxes, in order, in which the whole array is best read."""
        return pieces(self.shape)

    def prepare(self) -> Iterator[Task]:
        """Work that must be queued before the array's `pieces` are."""
        return iter(())

    @property
    def late(self) -> bool:
        """Whether reading must wait until all the tasks queued before it are done."""
        return False

    @property
    def values_per_element(self) -> int:
        """How many values are in memory, in the making, for each element that is read."""
        return 1

    @property
    def is_direct(self) -> bool:
        """Whether C takes its values where they lie in memory, so that no box is too large."""
        return False


class View(Array):
    """An array computed from another."""

    __slots__ = ("source",)

    def __init__(self, source: Array, shape: Shape, dtype: str) -> None:
        self.source = source
        self.shape = shape
        self.dtype = dtype

    def prepare(self) -> Iterator[Task]:
        return self.source.prepare()

    @property
    def late(self) -> bool:
        return self.source.late

    @property
    def values_per_element(self) -> int:
        return self.source.values_per_element


class InMemory(Array):
    """A NumPy array. Give `dtype` where the array is only the carrier."""

    __slots__ = ("data",)

    def __init__(self, data: Data, dtype: str | None = None) -> None:
        super().__init__(data.shape, dtype or name_of(data.dtype))
        self.data = data

    def read(self, box: Box) -> Data:
        return self.data[box] if box else self.data

    @property
    def is_direct(self) -> bool:
        return (self.itemsize <= 2 or self.dtype == "float32") and self.data.flags.c_contiguous


class Unreadable(Array):
    """An array that can be listed but not read. `raw` has its bytes, if only a type is lacking."""

    __slots__ = ("error", "raw")

    def __init__(
        self, shape: Shape, dtype: str, error: QtoolError, raw: Array | None = None
    ) -> None:
        super().__init__(shape, dtype)
        self.error = error
        self.raw = raw

    @property
    def itemsize(self) -> int:
        return 1

    @property
    def nbytes(self) -> int:
        return self.raw.nbytes if self.raw else 0

    def read(self, box: Box) -> Data:
        raise self.error
