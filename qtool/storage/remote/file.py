"""A `DataFile` behind a URL, with copies in scratch space of what is read more than once."""

import hashlib
import mmap
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from qtool.errors import QtoolError
from qtool.kernels.operands import Data
from qtool.storage.datafile import DataFile
from qtool.storage.location import RemoteStat, Url
from qtool.storage.remote import loop
from qtool.storage.remote.ranges import Extent, RangeReader, nearby_bytes, plan_reads
from qtool.storage.remote.store import Chunk, Store
from qtool.storage.spool import Spool


@dataclass(eq=False)
class _ScratchCopy:
    """Part of a file in scratch space, at its own offsets."""

    file: "RemoteFile"
    spool: Spool
    start: int
    stop: int


_copying = threading.Lock()
_matrix_copies: deque[_ScratchCopy] = deque(maxlen=3)  # the latest ones, of all files


class RemoteFile(DataFile):
    path: Url
    stat: RemoteStat

    def __init__(self, url: Url, seen: RemoteStat) -> None:
        super().__init__(str(url), seen)
        assert isinstance(url.store, Store)
        self.path = url
        self.reader = RangeReader(url.store, url.key, seen)
        self._kept: list[_ScratchCopy] = []  # until the file is closed
        self._digest: hashlib._Hash | None = None
        self._hashing = threading.Lock()
        #: How much of the file's start has gone into its digest.
        self.hashed_bytes = 0

    def __reduce__(self) -> tuple[object, ...]:
        return RemoteFile, (self.path, self.stat)

    @property
    def failure(self) -> QtoolError | None:
        return self.reader.failure

    def read_runs(self, offsets: Iterable[int], out: Data) -> None:
        starts = list(offsets)
        start, stop = min(starts, default=0), max(starts, default=0) + out.shape[1]
        spool = self.kept_copy(start, stop)
        if not spool and len(starts) > 1 and stop - start > nearby_bytes():
            # These are columns of a large matrix. Each such read would fetch all of it again.
            spool = self._matrix_copy(start, stop)
        if spool:
            spool.read_runs(starts, out)
            return
        chunks: list[Chunk] = []
        data_start, data = 0, np.empty(0, np.uint8)  # of the chunk that was read last
        for offset, row in zip(starts, out, strict=True):
            while row.size:
                if not data_start <= offset < data_start + data.size:
                    if not (chunks and chunks[0].start <= offset < chunks[-1].stop):
                        chunks = self._chunks_around(offset, stop)
                    chunk = _chunk_at(chunks, offset)
                    data_start, data = chunk.start, np.frombuffer(chunk.data, np.uint8)
                part = data[offset - data_start : offset - data_start + row.size]
                row[: part.size] = part
                offset, row = offset + part.size, row[part.size :]

    def borrow(self, start: int, count: int) -> Data | None:
        """These bytes where they were received, if that is in one piece. Do not keep them."""
        if self.kept_copy(start, start + count):
            return None
        chunk = _chunk_at(self._chunks_around(start, start + count), start)
        if start + count > chunk.stop:
            return None
        return np.frombuffer(chunk.data, np.uint8, count, start - chunk.start)

    def _chunks_around(self, offset: int, wanted_stop: int) -> list[Chunk]:
        # What lies a little before is a header, or is still held for another thread.
        if self._digest and 0 <= offset - self.hashed_bytes <= 2 * nearby_bytes():
            self.hash_up_to(offset + 1, wanted_stop)
        return self.reader.chunks_around(offset, wanted_stop)

    @contextmanager
    def mapped(self) -> Iterator[mmap.mmap]:
        """The file is first copied to scratch space."""
        plan_reads([[Extent(self.reader, 0, self.size)]])
        with mmap.mmap(self.keep(0, self.size).fileno(), 0, access=mmap.ACCESS_READ) as view:
            yield view

    def start_verifying(self) -> Callable[[], None]:
        if self.failure:
            raise self.failure
        return loop.start(self.reader.store.verify(self.path.key, self.stat)).result

    def close(self) -> None:
        self.reader.close()
        self._kept = []
        for copy in [copy for copy in list(_matrix_copies) if copy.file is self]:
            _matrix_copies.remove(copy)

    # Copies in scratch space

    def kept_copy(self, start: int, stop: int) -> Spool | None:
        covering = (copy for copy in self._kept if copy.start <= start and stop <= copy.stop)
        return next((copy.spool for copy in covering), None)

    def keep(self, start: int, stop: int) -> Spool:
        """Copy these bytes to scratch space now, and from then on read them from there."""
        if not (spool := self.kept_copy(start, stop)):
            spool = Spool(self.size, on_disk=True)
            self._kept.append(_ScratchCopy(self, spool, start, self._download(spool, start, stop)))
        return spool

    def _matrix_copy(self, start: int, stop: int) -> Spool:
        """A recent copy that overlaps these bytes, or a new one, grown to cover them."""
        with _copying:
            own = (copy for copy in list(_matrix_copies) if copy.file is self)
            copy = next((copy for copy in own if start < copy.stop and copy.start < stop), None)
            if not copy:
                copy = _ScratchCopy(self, Spool(self.size, on_disk=True), start, start)
                _matrix_copies.append(copy)
            self._download(copy.spool, start, copy.start)
            copy.start = min(start, copy.start)
            copy.stop = self._download(copy.spool, copy.stop, stop)
            return copy.spool

    def _download(self, spool: Spool, start: int, stop: int) -> int:
        """Copy up to `stop` and on to the end of the span that has it, and tell where that is."""
        while start < stop:
            chunks = self._chunks_around(start, stop)
            for chunk in chunks:
                spool.write(chunk.start, np.frombuffer(chunk.data, np.uint8))
            self.reader.release(start, stop)  # it would only push out what is still needed
            start = chunks[-1].stop
        return start

    # The file's digest

    def hash_while_reading(self) -> None:
        """Take the SHA-256 as the file is read, so that `sha256` need not fetch it all again."""
        self._digest = self._digest or hashlib.sha256()

    def hash_up_to(self, stop: int, wanted_stop: int = 0) -> None:
        """Extend the digest to `stop`, and on to the end of the span that has it."""
        assert self._digest
        with self._hashing:
            while self.hashed_bytes < stop:
                for chunk in self.reader.chunks_around(self.hashed_bytes, max(stop, wanted_stop)):
                    if chunk.stop > self.hashed_bytes:
                        new = memoryview(chunk.data)[self.hashed_bytes - chunk.start :]
                        self._digest.update(new)
                        self.hashed_bytes = chunk.stop

    def sha256(self) -> str:
        self.hash_while_reading()
        assert self._digest
        self.hash_up_to(self.size)
        return self._digest.hexdigest()


def _chunk_at(chunks: list[Chunk], offset: int) -> Chunk:
    return chunks[bisect_right(chunks, offset, key=attrgetter("start")) - 1]


class FileRange(NamedTuple):
    file: RemoteFile
    start: int
    stop: int


def prefetch_ranges(groups: Iterable[list[FileRange]], keep: bool = False) -> None:
    """Say what will be read, in order. The ranges of one group are read alongside each other.

    With `keep` they will be read more than once, so they are copied to scratch space now.
    """
    if not keep:
        plan_reads(map(_extents, groups))
        return
    ranges = [part for group in groups for part in group if part.start < part.stop]
    plan_reads(_extents([part]) for part in ranges)
    for file, start, stop in ranges:
        file.keep(start, stop)


def _extents(ranges: list[FileRange]) -> list[Extent]:
    return [
        Extent(file.reader, start, stop)
        for file, start, stop in ranges
        if not file.kept_copy(start, stop)
    ]
