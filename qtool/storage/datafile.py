"""Reading a file at any offset, from any thread. `opening.open_data_file` opens a path or a URL."""

import io
import mmap
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from qtool.errors import QtoolError, from_os_error
from qtool.kernels.operands import Data
from qtool.storage.location import Location, RemoteStat

FileStat = os.stat_result | RemoteStat

_MAX_OPEN = 12
_lock = threading.RLock()
_open: "weakref.WeakKeyDictionary[LocalFile, None]" = weakref.WeakKeyDictionary()  # oldest first


class DataFile(ABC):
    """One version of a source file: a `LocalFile`, or a `remote.file.RemoteFile`.

    It pickles, so that another process can open the file anew and hold it to the same version.
    """

    path: Location

    def __init__(self, label: str, stat: FileStat) -> None:
        #: What messages call it, which for a spooled pipe is not its path.
        self.label = label
        self.stat = stat
        self.size = stat.st_size
        #: The state of what the user named, which a spool is only a copy of.
        self.origin = stat
        #: Whether a header may promise more than there is; `size` then grows to what it promises.
        self.may_lack_data = False

    @abstractmethod
    def read_runs(self, offsets: Iterable[int], out: Data) -> None:
        """Fill each row of the 2-D byte array `out` from the offset given for it."""

    @abstractmethod
    def mapped(self) -> AbstractContextManager[mmap.mmap]:
        """A file that is not empty, as one buffer."""

    @abstractmethod
    def start_verifying(self) -> Callable[[], None]:
        """Begin `verify`, and return the function that finishes it."""

    @abstractmethod
    def close(self) -> None: ...

    @property
    def failure(self) -> QtoolError | None:
        """A fault of the storage that has ended all reading of this file."""
        return None

    def verify(self) -> None:
        """Refuse to go on if the file is not the one whose header was read."""
        self.start_verifying()()

    def read(self, offset: int, count: int) -> bytes:
        """Up to `count` bytes: fewer only if the file ends first."""
        count = max(0, min(count, self.size - offset))
        if count and offset + count > self.stat.st_size:
            raise self._ended_at(self.stat.st_size)
        out = np.empty((1, count), np.uint8)
        self.read_runs([offset], out)
        return out.tobytes()

    def stream(self) -> io.RawIOBase:
        """The file for a library that reads and seeks."""
        return _Stream(self)

    def _ended_at(self, size: int) -> QtoolError:
        if self.may_lack_data:
            return QtoolError("truncated", "the stream ended before this data", self.label)
        return changed(self.label, self.size, size)


class LocalFile(DataFile):
    """A file on disk. It is opened on demand, and closed again when too many others are open.

    `spool` is an open temporary file to read in place of `path`, and `seen` an earlier state that
    the file must still be in.
    """

    path: Path

    def __init__(
        self,
        path: Path,
        label: str = "",
        spool: IO[bytes] | None = None,
        seen: FileStat | None = None,
    ) -> None:
        self._handle: io.FileIO | None = None
        self._spool = spool
        self._readers = 0
        self._seeking = threading.Lock()
        self.path = path
        label = label or str(path)
        try:
            super().__init__(label, seen or path.stat())
        except OSError as error:
            raise from_os_error(error, label) from None

    def __reduce__(self) -> tuple[object, ...]:
        return LocalFile, (self.path.absolute(), self.label, self._spool, self.stat)

    def read_runs(self, offsets: Iterable[int], out: Data) -> None:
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

    @contextmanager
    def mapped(self) -> Iterator[mmap.mmap]:
        descriptor = self._acquire().fileno()
        try:
            with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as view:
                yield view
        finally:
            with _lock:
                self._readers -= 1

    def _fill(self, handle: io.FileIO, offset: int, buffer: memoryview) -> None:
        while len(buffer):
            if hasattr(os, "preadv"):
                count = os.preadv(handle.fileno(), [buffer], offset)
            else:
                with self._seeking:
                    handle.seek(offset)
                    count = handle.readinto(buffer) or 0
            if not count:
                raise self._ended_at(os.fstat(handle.fileno()).st_size)
            offset += count
            buffer = buffer[count:]

    def _acquire(self) -> io.FileIO:
        """The open file, which stays open until the caller takes itself off `_readers`."""
        with _lock:
            if self._handle is None:
                self._require_unchanged()
                idle = [file for file in _open if not file._readers]
                for file in idle[: max(0, len(_open) + 1 - _MAX_OPEN)]:
                    file._close_handle()
                self._handle = io.FileIO(os.dup(self._spool.fileno()) if self._spool else self.path)
                _open[self] = None
            self._readers += 1
            return self._handle

    def start_verifying(self) -> Callable[[], None]:
        return self._require_unchanged

    def _require_unchanged(self) -> None:
        if self._spool:
            return
        try:
            now = self.path.stat()
        except OSError as error:
            raise from_os_error(error, self.label) from None
        if _version(now) != _version(self.stat):
            raise changed(self.label, self.stat.st_size, now.st_size)

    def _close_handle(self) -> None:
        with _lock:
            if self._handle:
                self._handle.close()
                self._handle = None
            _open.pop(self, None)

    def close(self) -> None:
        self._close_handle()
        if self._spool:
            self._spool.close()

    def __del__(self) -> None:
        for handle in (self._handle, self._spool):
            if handle:
                handle.close()


class _Stream(io.RawIOBase):
    def __init__(self, file: DataFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        out = np.frombuffer(buffer, np.uint8)[: max(0, self._file.size - self._position)]
        self._file.read_runs([self._position], out[None])
        self._position += out.size
        return out.size

    def readall(self) -> bytes:
        data = self._file.read(self._position, self._file.size)
        self._position += len(data)
        return data


def verify_all(files: Iterable[DataFile]) -> None:
    """`verify` each file, asking about the remote ones side by side."""
    for finish in [file.start_verifying() for file in files]:
        finish()


def identity(path: Location, seen: FileStat | None = None) -> list[object]:
    """What two runs must both see to take a file for the same. A URL with no ETag never is."""
    seen = seen or path.stat()
    if isinstance(seen, RemoteStat):
        return [str(path), seen.st_size, seen.version or os.urandom(16).hex()]
    return [str(path.resolve()), seen.st_ino, *_version(seen)]


def _version(seen: FileStat) -> tuple[object, ...]:
    """A copy can be given any modification time, but nothing sets the time of a status change.

    On Windows `st_ctime` is the time of creation, which tells nothing of a file rewritten in place.
    """
    if isinstance(seen, RemoteStat):
        return seen
    return seen.st_size, seen.st_mtime_ns, seen.st_ctime_ns


def changed(label: str, size_before: int = 0, size_now: int = 0) -> QtoolError:
    how = f" (it had {size_before:,} bytes and has {size_now:,})" if size_now != size_before else ""
    message = f"the file changed while it was being read{how}; run again once it is complete"
    return QtoolError("changed", message, label)
