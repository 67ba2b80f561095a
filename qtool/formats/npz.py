"""NumPy's npz: a zip of npy members.

Header entries are JSON in the 0-d string member `__metadata__`. One of them, `qtool.dtypes`, is
this module's own: it lists the members whose dtype NumPy lacks, so that reading restores it.
"""

import json
import zipfile
from functools import partial
from typing import IO, Any

import numpy as np

from qtool.arrays import Array, Mapped, Stored, reinterpret
from qtool.errors import QtoolError, blame, place_of
from qtool.formats import FORMATS, npy, zips
from qtool.formats.base import Contents, Metadata, Sink, stored_arrays
from qtool.jsontext import MAX_JSON_BYTES, parse_object
from qtool.kernels.dtypes import CARRIERS, E8M0, FLOAT4, FLOAT8
from qtool.kernels.operands import Data
from qtool.schemes.tensor import Tensor
from qtool.storage.datafile import DataFile

_METADATA = "__metadata__"
_DTYPES = "qtool.dtypes"
#: What zip adds for each member, besides its name, and at the end; past 2 GiB, a little more.
_ENTRY_BYTES, _END_BYTES = 76, 22


def read(file: DataFile) -> Contents:
    archive = zips.Archive(file, "npz")
    if any(info.filename.endswith(".pkl") for info in archive.members):
        from qtool.formats import pytorch

        return pytorch.read(file)  # zipped anew, so that its first member did not give it away
    arrays: dict[str, Array] = {}
    metadata: dict[str, str] = {}
    for info in archive.members:
        name = info.filename.removesuffix(".npy")
        with blame(place_of(file.label, name)), archive.errors():
            if name in arrays:
                raise QtoolError("ambiguous", "the archive holds it twice")
            member = archive.bytes_of(info)
            header = _header(archive.zip, info)
            if name == _METADATA and header.dtype.kind in "US" and header.shape == ():
                metadata = _metadata(archive.zip, info)
            else:
                arrays[name] = npy.typed(header, partial(Stored, member, header.length))
    for name, dtype in parse_object(metadata.pop(_DTYPES, "{}"), _DTYPES).items():
        if name in arrays:
            with blame(place_of(file.label, name)):
                arrays[name] = _restored(arrays[name], dtype)
    return Contents("npz", file, arrays, metadata)


def _header(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> npy.NpyHeader:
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


class _NpzSink(Sink):
    """Writes members uncompressed and with a fixed date, so that the bytes depend on the data."""

    has_members = True

    def __init__(self, tensors: list[Tensor], metadata: Metadata) -> None:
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
        entries = {key: "".join(value) for key, value in metadata.items()}
        entries |= {_DTYPES: json.dumps(lost)} if lost else {}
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
