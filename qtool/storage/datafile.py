"""Reading a file at any offset, from any thread, with a bounded number of files open."""

import io
import os
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np

from qtool.errors import QtoolError, from_os_error
from qtool.kernels.operands import Data

_MAX_OPEN = 12
_lock = threading.RLock()
_open: "weakref.WeakKeyDictionary[DataFile, None]" = weakref.WeakKeyDictionary()  # oldest first


class DataFile:
    """A source file. It is opened on demand, and closed again when others need its place.

    `label` is what messages call it, which for a spooled pipe is not its path.
    """

    def __init__(
        self, path: Path, label: str = "", spool: IO[bytes] | None = None, seen: Any = None
    ) -> None:
        self._handle: io.FileIO | None = None
        self._spool = spool
        self._readers = 0
        self._seeking = threading.Lock()
        self.path = path
        self.label = label or str(path)
        try:
            self.stat: os.stat_result = seen or path.stat()
        except OSError as error:
            raise from_os_error(error, self.label) from None
        self.size = self.stat.st_size
        self.origin = self.stat  # of what the user named, which a spool is only a copy of

    def __reduce__(self) -> tuple[object, ...]:
        """Another process opens the file anew, and holds it to the state that this one saw."""
        return DataFile, (self.path.absolute(), self.label, self._spool, self.stat)

    def read(self, offset: int, count: int) -> bytes:
        """Up to `count` bytes: fewer only if the file ends first."""
        out = np.empty((1, max(0, min(count, self.size - offset))), np.uint8)
        self.read_runs([offset], out)
        return out.tobytes()

    def read_runs(self, offsets: Iterable[int], out: Data) -> None:
        """Fill each row of the 2-D byte array `out` from the offset given for it."""
        try:
            handle = self._acquire()
            try:
                for offset, row in zip(offsets, out, strict=True):
                    self._fill(handle, offset, row.data)
            finally:
                with _lock:
                    self._readers -= 1
        except OSError as error:
            raise from_os_error(error, self.label) from None

    def _fill(self, handle: io.FileIO, offset: int, buffer: memoryview) -> None:
        while len(buffer):
            if hasattr(os, "preadv"):
                count = os.preadv(handle.fileno(), [buffer], offset)
            else:
                with self._seeking:
                    handle.seek(offset)
                    count = handle.readinto(buffer) or 0
            if not count:
                now = os.fstat(handle.fileno()).st_size
                raise self._changed(f"it shrank from {self.size:,} to {now:,} bytes")
            offset += count
            buffer = buffer[count:]

    def _acquire(self) -> io.FileIO:
        with _lock:
            if self._handle is None:
                self.verify()
                idle = [file for file in _open if not file._readers]
                for file in idle[: max(0, len(_open) + 1 - _MAX_OPEN)]:
                    file._release()
                self._handle = io.FileIO(self.path)
                _open[self] = None
            self._readers += 1
            return self._handle

    def verify(self) -> None:
        """Refuse to go on if the file is not the one whose header was read."""
        try:
            now = self.path.stat()
        except OSError as error:
            raise from_os_error(error, self.label) from None
        if (now.st_size, now.st_mtime_ns) != (self.size, self.stat.st_mtime_ns):
            raise self._changed(f"it had {self.size:,} bytes and has {now.st_size:,}")

    def _changed(self, how: str) -> QtoolError:
        message = f"the file changed while it was being read ({how}); run again once it is complete"
        return QtoolError("changed", message, self.label)

    def _release(self) -> None:
        with _lock:
            if self._handle:
                self._handle.close()
                self._handle = None
            _open.pop(self, None)

    def close(self) -> None:
        self._release()
        if self._spool:
            self._spool.close()

    def __del__(self) -> None:
        for handle in (self._handle, self._spool):
            if handle:
                handle.close()
