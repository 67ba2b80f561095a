"""Zip archives, which npz and PyTorch files are: their members as bytes that read like a file."""

import io
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Literal

import numpy as np

from qtool.arrays.stored import Bytes
from qtool.errors import QtoolError
from qtool.formats.base import require_count
from qtool.formats.crc import RunningCrc
from qtool.kernels.operands import Data
from qtool.storage.datafile import DataFile
from qtool.storage.spool import Spool

_MAX_DEFLATION = 1040  # deflate cannot shrink data by more
_LOCAL_HEADER = struct.Struct("<4s22xHH")
#: What zipfile raises for bad bytes. Faults of the disk reach it as QtoolError, and pass through.
_ZIP_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, struct.error),
    *(EOFError, OSError, OverflowError, RuntimeError, ValueError),
)
#: When a member's CRC is checked: in a pass of its own before the "first" read, or "in passing"
#: by the read that brings its last unseen bytes. One that is deflated is always checked first.
Checking = Literal["first", "in passing", "never"]


class Archive:
    """`kind` is what messages call it. It is pickled without its list of members."""

    def __init__(self, file: DataFile, kind: str) -> None:
        self.file, self.kind = file, kind
        self._spooled = 0

    def __reduce__(self) -> tuple[object, ...]:
        return Archive, (self.file, self.kind)

    @cached_property
    def zip(self) -> zipfile.ZipFile:
        with self.errors():
            if not zipfile.is_zipfile(_Reader(self.file)):
                raise QtoolError(
                    "truncated",
                    f"the {self.kind} archive is truncated: its {self.file.size} bytes do not end "
                    "with the list of its members; download it again",
                )
            return zipfile.ZipFile(_Reader(self.file))

    @cached_property
    def members(self) -> list[zipfile.ZipInfo]:
        members = [info for info in self.zip.infolist() if not _is_litter(info.filename)]
        require_count(len(members))
        return members

    @cached_property
    def _spool(self) -> Spool:
        return Spool(sum(info.file_size for info in self.members if info.compress_type))

    def bytes_of(self, info: zipfile.ZipInfo, checking: Checking = "first") -> "Member":
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise QtoolError("unsupported", f"it is compressed in a way that {self.kind} never is")
        if info.file_size > info.compress_size * (_MAX_DEFLATION if info.compress_type else 1):
            message = (
                f"it claims {info.file_size:,} bytes, which {info.compress_size:,} cannot hold"
            )
            raise QtoolError("damaged", message)
        if not 0 <= info.header_offset <= self.file.size - info.compress_size:
            message = f"it claims {info.compress_size:,} bytes past the file's end"
            raise QtoolError("truncated", message)
        member = Member(self, info, checking, (self._spool, self._spooled))
        self._spooled += info.file_size if info.compress_type else 0
        return member

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except _ZIP_ERRORS as error:
            reason = str(error) or "its data ends early"
            message = f"the {self.kind} archive is damaged or truncated: {reason}"
            raise QtoolError("damaged", message) from None


def _is_litter(name: str) -> bool:
    return name.endswith("/") or name.startswith("__MACOSX/")


def is_torch_pickle(name: str) -> bool:
    return name.endswith("/data.pkl") and name.count("/") == 1


def whole(member: Bytes) -> bytes:
    out = np.empty((1, member.size), np.uint8)
    if member.size:
        member.read_runs([0], out)
    return out.tobytes()


class _Reader(io.RawIOBase):
    """A DataFile as zipfile wants it, so that an archive keeps no file open."""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("an offset lies before the start of the file")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(self._position, size if size >= 0 else self._file.size)
        self._position += len(data)
        return data


class Member:
    """A member's bytes. They are found, checked and inflated only once they are read."""

    def __init__(
        self,
        archive: Archive,
        info: zipfile.ZipInfo,
        checking: Checking,
        room: tuple[Spool, int] | None = None,
    ) -> None:
        self.size = info.file_size
        self._room = room or (Spool(self.size), 0)  # where it is inflated to
        self._archive, self._info, self._checking = archive, info, checking
        self._lock = threading.Lock()
        self._place: tuple[Bytes, int] | None = None
        self._running: RunningCrc | None = None
        #: Whether its CRC has been compared, with either result, or is not to be.
        self._is_checked = checking == "never"

    def __reduce__(self) -> tuple[object, ...]:
        return Member, (self._archive, self._info, self._checking)

    def read_runs(self, offsets: Iterable[int], out: Data) -> None:
        with self._lock:
            home, start = self._place = self._place or self._prepare()
        offsets = list(offsets)
        home.read_runs([start + offset for offset in offsets], out)
        if self._running and len(offsets) == 1:
            self._count(self._running, offsets[0], out[0])

    def _count(self, running: RunningCrc, offset: int, run: Data) -> None:
        if run.size == self.size:
            crc: int | None = zlib.crc32(run.data)
        else:
            running.add(offset, run)
            crc = running.value
        if crc is not None:
            self._is_checked = True
            if crc != self._info.CRC:
                with self._archive.errors():
                    raise zipfile.BadZipFile(f"Bad CRC-32 for file {self._info.filename!r}")
            self._running = None

    def verify(self) -> None:
        """Go through it for its CRC, unless that has been checked in reading it."""
        if not self._is_checked:
            self._go_through()

    def extent(self) -> tuple[DataFile, int, int]:
        """About where it lies in the file, with its own header, whose length is not known yet."""
        info = self._info
        return self._archive.file, info.header_offset, info.compress_size + len(info.filename) + 256

    def _prepare(self) -> tuple[Bytes, int]:
        """What its bytes can be read from, and where in that they start."""
        file, info = self._archive.file, self._info
        if info.compress_type:
            self._go_through(*self._room)
            return self._room
        with self._archive.errors():
            magic, *lengths = _LOCAL_HEADER.unpack(
                file.read(info.header_offset, _LOCAL_HEADER.size)
            )
            start = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
            if magic != b"PK\x03\x04" or start + self.size > file.size:
                raise zipfile.BadZipFile("a member is not where the list of them says")
        if self._checking == "first":
            self._go_through()
        elif not self._is_checked:
            self._running = RunningCrc(self.size)
        return file, start

    def _go_through(self, spool: Spool | None = None, start: int = 0) -> None:
        done, self._is_checked = 0, True
        with self._archive.errors(), self._archive.zip.open(self._info) as member:
            while chunk := member.read(1 << 20):
                if spool:
                    spool.write(start + done, np.frombuffer(chunk, np.uint8))
                done += len(chunk)
        if done != self.size:
            raise QtoolError("truncated", f"it claims {self.size:,} bytes but holds {done:,}")
