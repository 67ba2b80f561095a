"""Reading a file at any offset, from any thread, with a bounded number of files open."""

import io
import mmap
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from qtool.errors import QtoolError, from_os_error
from qtool.kernels.operands import Data
from qtool.storage.location import Entry, Location, Url

if TYPE_CHECKING:
    from qtool.storage.remote.ranges import Ranges

_MAX_OPEN = 12
_lock = threading.RLock()
_open: "weakref.WeakKeyDictionary[DataFile, None]" = weakref.WeakKeyDictionary()  # oldest first


class DataFile:
    """A source file. It is opened on demand, and closed again when others need its place.

    `label` is what messages call it, which for a spooled pipe is not its path.
    """

    any_remote = False  # whether this process has opened a URL

    def __init__(
        self, path: Location, label: str = "", spool: IO[bytes] | None = None, seen: Any = None
    ) -> None:
        self._handle: io.FileIO | None = None
        self._spool = spool
        self._readers = 0
        self._seeking = threading.Lock()
        self.path = path
        self.label = label or str(path)
        try:
            self.stat: os.stat_result | Entry = seen or path.stat()
        except OSError as error:
            raise from_os_error(error, self.label) from None
        self.size = self.stat.st_size
        self.origin = self.stat  # of what the user named, which a spool is only a copy of
        #: Whether a header may promise more than there is; `size` then grows to what it promises.
        self.may_lack_data = False
        self.remote: Ranges | None = None
        if isinstance(path, Url):
            from qtool.storage.remote import ranges

            assert isinstance(self.stat, Entry)
            self.remote, DataFile.any_remote = ranges.Ranges(path, self.stat), True

    def __reduce__(self) -> tuple[object, ...]:
        """Another process opens the file anew, and holds it to the state that this one saw."""
        return DataFile, (self.path.absolute(), self.label, self._spool, self.stat)

    def read(self, offset: int, count: int) -> bytes:
        """Up to `count` bytes: fewer only if the file ends first."""
        count = max(0, min(count, self.size - offset))
        if count and offset + count > self.stat.st_size:
            raise self._ended(self.stat.st_size)
        out = np.empty((1, count), np.uint8)
        self.read_runs([offset], out)
        return out.tobytes()

    def read_runs(self, offsets: Iterable[int], out: Data) -> None:
        """Fill each row of the 2-D byte array `out` from the offset given for it."""
        if self.remote:
            self.remote.read_runs(offsets, out)
            return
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

    def stream(self) -> io.RawIOBase:
        """The file for a library that reads and seeks."""
        return _Stream(self)

    @contextmanager
    def mapped(self) -> Iterator[mmap.mmap]:
        """A file that is not empty, as one buffer. A remote one is first copied to TMPDIR."""
        descriptor = self.remote.copy().fileno() if self.remote else self._acquire().fileno()
        try:
            with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as view:
                yield view
        finally:
            with _lock:
                self._readers -= not self.remote

    def _fill(self, handle: io.FileIO, offset: int, buffer: memoryview) -> None:
        while len(buffer):
            if hasattr(os, "preadv"):
                count = os.preadv(handle.fileno(), [buffer], offset)
            else:
                with self._seeking:
                    handle.seek(offset)
                    count = handle.readinto(buffer) or 0
            if not count:
                raise self._ended(os.fstat(handle.fileno()).st_size)
            offset += count
            buffer = buffer[count:]

    def _ended(self, size: int) -> QtoolError:
        if self.may_lack_data:
            return QtoolError("truncated", "the stream ended before this data", self.label)
        return changed(self.label, self.size, size)

    def _acquire(self) -> io.FileIO:
        with _lock:
            if self._handle is None:
                self.verify()
                idle = [file for file in _open if not file._readers]
                for file in idle[: max(0, len(_open) + 1 - _MAX_OPEN)]:
                    file._release()
                assert isinstance(self.path, Path)
                self._handle = io.FileIO(os.dup(self._spool.fileno()) if self._spool else self.path)
                _open[self] = None
            self._readers += 1
            return self._handle

    def verify(self) -> None:
        """Refuse to go on if the file is not the one whose header was read."""
        if self.remote:
            self.remote.verify().result()
        if self.remote or self._spool:
            return
        try:
            now = self.path.stat()
        except OSError as error:
            raise from_os_error(error, self.label) from None
        if _version(now) != _version(self.stat):
            raise changed(self.label, self.stat.st_size, now.st_size)

    def _release(self) -> None:
        with _lock:
            if self._handle:
                self._handle.close()
                self._handle = None
            _open.pop(self, None)

    def close(self) -> None:
        self._release()
        if self.remote:
            self.remote.close()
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

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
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


def verify_all(files: list[DataFile]) -> None:
    """`verify` each file, asking about the remote ones side by side."""
    answers = [file.remote.verify() for file in files if file.remote]
    for file in files:
        if not file.remote:
            file.verify()
    for answer in answers:
        answer.result()


def identity(path: Location, seen: os.stat_result | Entry | None = None) -> list[object]:
    """What two runs must both see to take a file for the same. A URL with no ETag never is."""
    seen = seen or path.stat()
    if isinstance(seen, Entry):
        return [str(path), seen.st_size, seen.version or os.urandom(16).hex()]
    return [str(path.resolve()), seen.st_ino, *_version(seen)]


def _version(seen: os.stat_result | Entry) -> tuple[object, ...]:
    """A copy can be given any modification time, but nothing sets the time of a status change.

    On Windows `st_ctime` is the time of creation, which tells nothing of a file rewritten in place.
    """
    return seen if isinstance(seen, Entry) else (seen.st_size, seen.st_mtime_ns, seen.st_ctime_ns)


def changed(label: str, before: int, now: int) -> QtoolError:
    how = f" (it had {before:,} bytes and has {now:,})" if now != before else ""
    message = f"the file changed while it was being read{how}; run again once it is complete"
    return QtoolError("changed", message, label)
