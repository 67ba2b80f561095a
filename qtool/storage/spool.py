"""Scratch space for data that is made before it is needed."""

import threading
from collections.abc import Iterable
from typing import IO

import numpy as np

from qtool.errors import from_os_error
from qtool.kernels.operands import Data

_IN_MEMORY = 8 << 20


class Spool:
    """`size` bytes, in memory if few and else in `TMPDIR`. It reads like a `DataFile`.

    Nothing is allocated until the first write, and everything is freed with the object.
    """

    __slots__ = ("_disk", "_lock", "_memory", "_on_disk", "size")

    def __init__(self, size: int, on_disk: bool = False) -> None:
        self.size = size
        self._on_disk = on_disk or size > _IN_MEMORY
        self._memory: Data | None = None
        self._disk: IO[bytes] | None = None
        self._lock = threading.Lock()

    def write(self, offset: int, data: Data) -> None:
        data = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        with self._lock:
            if self._on_disk:
                self._write_to_disk(offset, data.data)
                return
            if self._memory is None:
                self._memory = np.empty(self.size, np.uint8)
            self._memory[offset : offset + data.size] = data

    def _write_to_disk(self, offset: int, data: memoryview) -> None:
        import tempfile

        try:
            self._disk = self._disk or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            self._disk.seek(offset)
            while len(data):
                data = data[self._disk.write(data) :]
        except OSError as error:
            where = f"scratch space in {tempfile.gettempdir()} (set by TMPDIR)"
            raise from_os_error(error, where) from None

    def read_runs(self, offsets: Iterable[int], out: Data) -> None:
        with self._lock:
            for offset, row in zip(offsets, out, strict=True):
                if self._disk:
                    self._disk.seek(offset)
                    row[:] = np.frombuffer(self._disk.read(row.size), np.uint8)
                else:
                    assert self._memory is not None, "a spool is read only where it was written"
                    row[:] = self._memory[offset : offset + row.size]

    def fileno(self) -> int:
        assert self._disk, "only a spool that was written to disk has a file"
        return self._disk.fileno()

    def __del__(self) -> None:
        if self._disk:
            self._disk.close()
