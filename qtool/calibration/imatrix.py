"""llama.cpp's importance matrices: the mean square of each input, under GGUF's names."""

import numpy as np

from qtool.arrays import Array, Box, Stored, View, reshape
from qtool.errors import QtoolError
from qtool.formats.base import MAX_TENSORS, Contents, as_text
from qtool.formats.cursor import Cursor
from qtool.kernels.operands import Data
from qtool.storage.datafile import DataFile

_SUMS = ".in_sum2"
_LONGEST_NAME = 256


class _Means(View):
    """Sums `[matrices, inputs]` over their counts. A matrix that saw nothing has zeros."""

    __slots__ = ("counts",)

    def __init__(self, sums: Array, counts: Data) -> None:
        super().__init__(sums, sums.shape, "float32")
        self.counts = counts

    def read(self, box: Box) -> Data:
        sums, counts = self.source.values(box), self.counts[box[0], None]
        with np.errstate(all="ignore"):
            return np.where(counts == 0, 0, sums / counts).astype(np.float32)


def read_gguf(contents: Contents) -> dict[str, Array]:
    """Each tensor's means, flat: a stack's experts follow one another."""
    found = {}
    for key, sums in contents.arrays.items():
        if (name := key.removesuffix(_SUMS)) == key:
            continue
        counts = contents.arrays.get(f"{name}.counts")
        if not counts or not counts.size or sums.size % counts.size or not sums.size:
            raise QtoolError("damaged", f"'{key}' has no counts that fit it")
        if sums.dtype != "float32" or counts.dtype != "float32":
            raise QtoolError("damaged", f"the sums and counts of '{name}' must be float32")
        rows = reshape(sums, (counts.size, sums.size // counts.size))
        found[name] = reshape(_Means(rows, counts.load().ravel()), (sums.size,))
    return found


def is_legacy(head: bytes) -> bool:
    """The older file has no signature. It starts with a count, and a tensor's name."""
    entries, length = (int.from_bytes(head[at : at + 4], "little") for at in (0, 4))
    name = head[8 : 8 + length]
    plausible = 0 < entries <= MAX_TENSORS and 0 < length <= _LONGEST_NAME
    return plausible and name.isascii() and name.decode().isprintable() and b"." in name


def read_legacy(file: DataFile) -> dict[str, Array]:
    """Entries of a name, a number of calls, and the means times that number; all 32-bit."""
    cursor, found = Cursor(file, 4096), {}
    for _ in range(cursor.unsigned(4)):
        if not 0 < (length := cursor.unsigned(4)) <= _LONGEST_NAME:
            raise QtoolError("damaged", f"an entry of the imatrix has a name of {length:,} bytes")
        name, calls, count = as_text(cursor.take(length)), cursor.unsigned(4), cursor.unsigned(4)
        sums = Stored(file, cursor.position, (1, count), "float32")
        cursor.skip(4 * count)
        found[name] = reshape(_Means(sums, np.array([max(1, calls)], np.float32)), (count,))
    return found
