"""An array that lies in a file in C order."""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from math import prod
from typing import Protocol

import numpy as np

from qtool.arrays.base import Array
from qtool.arrays.boxes import Box, extent, flat_start, pieces_within, relative, replace_axis, whole
from qtool.arrays.boxes import strides as element_strides
from qtool.errors import QtoolError
from qtool.kernels.dtypes import CARRIERS
from qtool.kernels.operands import Data, Operand, Piece, Shape

#: Reads shorter than this cost more in system calls than in copying.
_SHORT_RUN = 8 << 10

# A transposed view asks for a few columns of every row, then for the next few. Such boxes are cut
# from wider panels, which are kept for the pieces that follow.
_PANEL_BYTES = 12 << 20
_CACHE_BYTES = 40 << 20
_panels: OrderedDict[tuple[object, ...], Data] = OrderedDict()
_panel_lock = threading.Lock()


def forget_panels() -> None:
    """Give back the memory of the panel cache."""
    with _panel_lock:
        _panels.clear()


class Bytes(Protocol):
    """A file, or something that reads like one."""

    size: int

    def read_runs(self, offsets: Iterable[int], out: Data) -> None:
        """Fill each row of the 2-D byte array `out` from the offset given for it."""


class Stored(Array):
    """Little-endian elements from `offset` on. The file must be long enough to hold them."""

    __slots__ = ("file", "offset")

    def __init__(self, file: Bytes, offset: int, shape: Shape, dtype: str) -> None:
        self.file, self.offset, self.shape, self.dtype = file, offset, shape, dtype
        if offset < 0 or offset + self.nbytes > file.size:
            raise QtoolError(
                "truncated",
                f"the file is cut short: data is expected up to byte {offset + self.nbytes:,}, "
                f"but it has {file.size:,} bytes; download it again",
            )

    def read(self, box: Box) -> Data:
        sizes = extent(box)
        axis = self._last_cut(sizes)
        runs = prod(sizes[:axis])
        if runs == 1 or prod(sizes[axis:]) * self.itemsize >= _SHORT_RUN:
            return self._read_runs(box)
        width = max(sizes[axis], _PANEL_BYTES // (runs * prod(sizes[axis + 1 :]) * self.itemsize))
        wanted, parts = box[axis], []
        for start in range(wanted.start - wanted.start % width, wanted.stop, width):
            panel = replace_axis(box, axis, start, min(start + width, self.shape[axis]))
            part = replace_axis(
                box, axis, max(start, wanted.start), min(start + width, wanted.stop)
            )
            parts.append(self._panel(panel)[relative(part, panel)])
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)

    def operand(self, box: Box) -> Operand:
        """Kernels keep no operand, so it can stay in a buffer that the file has already."""
        data = self._borrowed(box)
        return Piece(self.read(box) if data is None else data, self.dtype)

    def _borrowed(self, box: Box) -> Data | None:
        if not hasattr(self.file, "borrow"):  # only a remote file has buffers
            return None
        sizes = extent(box)
        if not prod(sizes) or prod(sizes[: self._last_cut(sizes)]) != 1:
            return None
        start = self.offset + flat_start(box, self.shape) * self.itemsize
        lent = self.file.borrow(start, prod(sizes) * self.itemsize)
        data = None if lent is None else lent.view(CARRIERS[self.dtype]).reshape(sizes)
        return data if data is not None and data.flags.aligned else None

    def _last_cut(self, sizes: Shape) -> int:
        """The last axis that a box does not span; from there on, its data is one run."""
        if sizes == self.shape:
            return 0
        return max(axis for axis, n in enumerate(sizes) if n != self.shape[axis])

    def _panel(self, box: Box) -> Data:
        key = (self.file, self.offset, self.shape, self.dtype, *[(s.start, s.stop) for s in box])
        with _panel_lock:
            if key not in _panels:
                needed = prod(extent(box)) * self.itemsize
                while _panels and needed + sum(p.nbytes for p in _panels.values()) > _CACHE_BYTES:
                    _panels.popitem(last=False)
                _panels[key] = self._read_sparse(box)
            _panels.move_to_end(key)
            return _panels[key]

    def _read_sparse(self, box: Box) -> Data:
        """Where rows are short, reading past the gaps is cheaper than a read per row."""
        sizes = extent(box)
        axis = self._last_cut(sizes)
        row = prod(self.shape[axis:])
        if axis == 0 or row * self.itemsize >= _SHORT_RUN:
            return self._read_runs(box)
        out = np.empty(sizes, CARRIERS[self.dtype])
        for rows in pieces_within(box[:axis], max(1, (1 << 20) // row)):
            wide = replace_axis((*rows, *box[axis:]), axis, 0, self.shape[axis])
            out[relative(rows, box[:axis])] = self._read_sparse(wide)[
                whole(extent(rows)) + box[axis:]
            ]
        return out

    def _read_runs(self, box: Box) -> Data:
        out = np.empty(extent(box), CARRIERS[self.dtype])
        axis = self._last_cut(out.shape)
        offsets = [self.offset + flat_start(box, self.shape) * out.itemsize]
        if axis:
            for n, stride in zip(out.shape[:axis], element_strides(self.shape), strict=False):
                offsets = [at + i * stride * out.itemsize for at in offsets for i in range(n)]
        self.file.read_runs(offsets, out.reshape(len(offsets), -1).view(np.uint8))
        return out
