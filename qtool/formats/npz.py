"""NumPy's npz: a zip of npy members.

Header entries are JSON in the 0-d string member `__metadata__`. One of them, `qtool.dtypes`, is
this module's own: it lists the members whose dtype NumPy lacks, so that reading restores it.
"""

import io
import json
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import IO, Any

import numpy as np

from qtool.arrays import Array, Mapped, Stored, reinterpret
from qtool.errors import QtoolError, blame, place_of
from qtool.formats import FORMATS, accidents, npy
from qtool.formats.base import Contents, Sink, require_count, stored_arrays
from qtool.jsontext import MAX_JSON_BYTES, parse_object
from qtool.kernels.dtypes import CARRIERS, E8M0, FLOAT4, FLOAT8
from qtool.kernels.operands import Data
from qtool.schemes.tensor import Tensor
from qtool.storage.datafile import DataFile
from qtool.storage.spool import Spool

_METADATA = "__metadata__"
_DTYPES = "qtool.dtypes"
_MAX_DEFLATION = 1040  # deflate cannot shrink data by more
#: What zip adds for each member, besides its name, and at the end; past 2 GiB, a little more.
_ENTRY_BYTES, _END_BYTES = 76, 22
#: What zipfile raises for bad bytes. Faults of the disk reach it as QtoolError, and pass through.
_ZIP_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, struct.error),
    *(EOFError, OSError, OverflowError, RuntimeError, ValueError),
)


def read(file: DataFile) -> Contents:
    with _zip_errors():
        if not zipfile.is_zipfile(_Reader(file)):
            raise QtoolError(
                "truncated",
                f"the npz archive is truncated: its {file.size} bytes do not end with the list of "
                "its members; download it again",
            )
        archive = zipfile.ZipFile(_Reader(file))
    members = [info for info in archive.infolist() if not _is_litter(info)]
    if any(info.filename.endswith(".pkl") for info in members):
        raise accidents.pickle_error()
    require_count(len(members))
    inflated = Spool(sum(info.file_size for info in members if info.compress_type))
    arrays: dict[str, Array] = {}
    metadata: dict[str, str] = {}
    spooled = 0
    for info in members:
        name = info.filename.removesuffix(".npy")
        with blame(place_of(file.label, name)), _zip_errors():
            if name in arrays:
                raise QtoolError("ambiguous", "the archive holds it twice")
            header = _header(archive, info)
            member = _Member(file, archive, info, inflated, spooled)
            spooled += info.file_size if info.compress_type else 0
            if name == _METADATA and header.dtype.kind in "US" and header.shape == ():
                metadata = _metadata(archive, info)
            else:
                arrays[name] = npy.typed(header, partial(Stored, member, header.length))
    for name, dtype in parse_object(metadata.pop(_DTYPES, "{}"), _DTYPES).items():
        if name in arrays:
            with blame(place_of(file.label, name)):
                arrays[name] = _restored(arrays[name], dtype)
    return Contents("npz", file, arrays, metadata)


def _is_litter(info: zipfile.ZipInfo) -> bool:
    return info.filename.endswith("/") or info.filename.startswith("__MACOSX/")


def _header(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> npy.Header:
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise QtoolError("unsupported", "it is compressed in a way that NumPy never uses")
    if info.file_size > info.compress_size * (_MAX_DEFLATION if info.compress_type else 1):
        raise QtoolError(
            "damaged",
            f"it claims {info.file_size:,} bytes, which {info.compress_size:,} cannot hold",
        )
    with archive.open(info) as member:
        head = member.read(npy.HEAD_BYTES)
    if not FORMATS["npy"].recognise(head):
        raise QtoolError("unsupported", "it is no npy array, so this zip archive is no npz file")
    return npy.parse_header(head, info.file_size)


def _metadata(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> dict[str, str]:
    if info.file_size > 4 * MAX_JSON_BYTES:
        raise QtoolError("limit", f"it is over the limit of {MAX_JSON_BYTES:,} characters")
    with archive.open(info) as member:
        text = np.lib.format.read_array(member)
    # NumPy would turn any 32 bits into a character, and Python write that out as invalid UTF-8.
    encoding = {"<": "utf-32-le", ">": "utf-32-be", "|": "utf-8"}[text.dtype.str[0]]
    entries = parse_object(text.tobytes().decode(encoding).rstrip("\0"), "it")
    return {key: v if isinstance(v, str) else json.dumps(v) for key, v in entries.items()}


def _restored(array: Array, dtype: Any) -> Array:
    if dtype == "bfloat16" and array.dtype == "float32":
        return Mapped(_top_halves, dtype, array)
    if dtype in (*FLOAT8, FLOAT4, E8M0) and array.dtype == "uint8":
        return reinterpret(array, dtype)
    raise QtoolError("damaged", f"the metadata calls it {dtype!s:.40}, but it is {array.dtype}")


def _top_halves(widened: Data) -> Data:
    bits = widened.view(np.uint32)
    if bits.astype(np.uint16).any():
        raise QtoolError("damaged", "the metadata calls it bfloat16, but its values are finer")
    return bits >> 16


@contextmanager
def _zip_errors() -> Iterator[None]:
    try:
        yield
    except _ZIP_ERRORS as error:
        message = f"the npz archive is damaged or truncated: {str(error) or 'its data ends early'}"
        raise QtoolError("damaged", message) from None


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


class _Member:
    """A member's bytes. The first read checks its CRC, and inflates it to the spool if need be."""

    def __init__(
        self, file: DataFile, archive: zipfile.ZipFile, info: zipfile.ZipInfo, spool: Spool, at: int
    ) -> None:
        self.size = info.file_size
        self._file, self._archive, self._info = file, archive, info
        self._lock = threading.Lock()
        self._checked = False
        self._home: DataFile | Spool = spool if info.compress_type else file
        lengths = struct.unpack("<HH", file.read(info.header_offset + 26, 4))
        self._start = at if info.compress_type else info.header_offset + 30 + sum(lengths)
        if info.header_offset + info.compress_size > file.size:
            raise QtoolError(
                "truncated", f"it claims {info.compress_size:,} bytes past the file's end"
            )

    def __reduce__(self) -> tuple[object, ...]:
        return _reopened, (self._file, self._info)

    def read_runs(self, offsets: Iterable[int], out: Data) -> None:
        with self._lock:
            if not self._checked:
                self._check()
                self._checked = True
        self._home.read_runs([self._start + offset for offset in offsets], out)

    def _check(self) -> None:
        done = 0
        with _zip_errors(), self._archive.open(self._info) as member:
            while chunk := member.read(1 << 20):
                if isinstance(self._home, Spool):
                    self._home.write(self._start + done, np.frombuffer(chunk, np.uint8))
                done += len(chunk)
        if done != self.size:
            raise QtoolError("truncated", f"it claims {self.size:,} bytes but holds {done:,}")


def _reopened(file: DataFile, info: zipfile.ZipInfo) -> _Member:
    return _Member(file, _last_archive(file), info, Spool(info.file_size), 0)


_last_archive = lru_cache(1)(lambda file: zipfile.ZipFile(_Reader(file)))


class _NpzSink(Sink):
    """Writes members uncompressed and with a fixed date, so that the bytes depend on the data."""

    has_members = True

    def __init__(self, tensors: list[Tensor], metadata: Mapping[str, str]) -> None:
        arrays = stored_arrays(tensors)
        for name in arrays:
            if (
                name == _METADATA
                or zipfile.ZipInfo(name).filename != name
                or not name.isprintable()
            ):
                raise QtoolError("unsupported", f"no member of an npz file can be named {name!r}")
        super().__init__(b"", {name: npy.portable(array) for name, array in arrays.items()})
        lost = {n: a.dtype for n, a in arrays.items() if a.dtype != self.arrays[n].dtype}
        entries = dict(metadata) | ({_DTYPES: json.dumps(lost)} if lost else {})
        self._metadata = np.array(json.dumps(entries))
        text = self._metadata
        headers = [npy.header_for(a.shape, CARRIERS[a.dtype]) for a in self.arrays.values()]
        self.size += sum(map(len, headers)) + len(npy.header_for((), text.dtype)) + text.nbytes
        listed = sum(
            _ENTRY_BYTES + 2 * len(f"{name}.npy".encode()) for name in (*arrays, _METADATA)
        )
        self.size += listed + _END_BYTES
        self._member: IO[bytes] | None = None

    def open(self, stream: IO[bytes]) -> None:
        self._archive = zipfile.ZipFile(stream, "w")

    def begin(self, name: str, array: Array) -> None:
        self._start(name, npy.header_for(array.shape, CARRIERS[array.dtype]), array.nbytes)

    def _start(self, name: str, header: bytes, nbytes: int) -> None:
        if self._member:
            self._member.close()
        info = zipfile.ZipInfo(f"{name}.npy")
        info.create_system, info.file_size = 3, len(header) + nbytes
        self._stream = self._member = self._archive.open(info, "w")
        self._stream.write(header)

    def finish(self) -> None:
        text = self._metadata
        self._start(_METADATA, npy.header_for((), text.dtype), text.nbytes)
        self.write(text)
        self.close()

    def close(self) -> None:
        try:
            if self._member:
                self._member.close()
        finally:
            self._archive.close()


sink = _NpzSink
