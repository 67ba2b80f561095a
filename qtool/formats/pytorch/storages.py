"""Where the bytes of tensors lie: in members of a zip, or after the pickles of the old format."""

import zipfile
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from qtool.arrays.stored import Bytes
from qtool.errors import QtoolError
from qtool.formats import zips
from qtool.formats.base import refuse_trailing, require_size
from qtool.formats.pytorch import pickles
from qtool.formats.pytorch.pickles import Global, Object, Persistent, Pickles
from qtool.kernels.dtypes import CARRIERS
from qtool.kernels.operands import Data
from qtool.storage.datafile import DataFile

_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
    **dict.fromkeys(("Untyped", "_Untyped", "QUInt4x2", "QUInt2x4"), "uint8"),
}
_OLD_VERSION = 1001
_FIRST_WINDOW = 1 << 18


class Storage(NamedTuple):
    """What a pickle says of a storage."""

    key: str
    kind: str  # `Float`, for torch.FloatStorage
    length: int  # in elements
    start: int = 0  # the old format has views of storages

    @property
    def dtype(self) -> str:
        return _DTYPES[self.kind]

    @property
    def itemsize(self) -> int:
        return CARRIERS[self.dtype].itemsize


class Saved(NamedTuple):
    """What `torch.save` was given, and the bytes of its storages by their keys."""

    root: Any
    data: dict[str, Bytes]
    is_big_endian: bool = False
    #: How many tensors TorchScript's code has as constants, with no names.
    constants: int = 0
    members: Sequence[zips.Member] = ()  # those of `data` that lie in a zip


def storage_of(value: Any) -> Storage | None:
    match value.id if isinstance(value, Persistent) else None:
        case ("storage", Global(name=name), str(key), _, int(length), *view) if length >= 0:
            kind = name.rpartition(".")[2].removesuffix("Storage")
            if kind not in _DTYPES:
                raise QtoolError("unsupported", f"it has a storage of the unknown type {name!r}")
            match view:
                case [] | [None]:
                    return Storage(key, kind, length)
                case [(_, int(start), int())] if start >= 0:
                    return Storage(key, kind, length, start)
    return None


def read_archive(archive: zips.Archive) -> Saved:
    members = {info.filename: info for info in archive.members}
    found = [name for name in members if zips.is_torch_pickle(name)]
    if len(found) != 1 or len(members) < len(archive.members):
        raise QtoolError(
            "unsupported",
            "this zip archive does not have one FOLDER/data.pkl, as what torch.save and "
            "torch.jit.save write does; save the model's state_dict() with torch.save",
        )
    top = found[0].removesuffix("data.pkl")
    try:
        root = Pickles(_content(archive, members[found[0]])).next()
    except EOFError:
        raise QtoolError("damaged", "its pickle is damaged: it ends too soon") from None
    order = _content(archive, members[f"{top}byteorder"]) if f"{top}byteorder" in members else None
    if order not in (None, b"little", b"big"):
        raise QtoolError("damaged", f"its byte order is {order!r:.20}")
    # torch.serialization.set_crc32_options(False) leaves the checksums 0.
    stored = {
        name.removeprefix(f"{top}data/"): archive.bytes_of(
            info, "in passing" if info.CRC else "never"
        )
        for name, info in members.items()
        if name.startswith(f"{top}data/")
    }
    constants = sum(name.startswith(f"{top}constants/") for name in members)
    return Saved(root, dict(stored), order == b"big", constants, list(stored.values()))


def _content(archive: zips.Archive, info: zipfile.ZipInfo) -> bytes:
    if info.file_size > pickles.MAX_BYTES:
        raise pickles.over_limit(f"{pickles.MAX_BYTES:,} bytes")
    return zips.whole(archive.bytes_of(info, "in passing" if info.CRC else "never"))


def read_old(file: DataFile) -> Saved:
    """The format before torch 1.6: five pickles, then each storage behind its length."""
    reader, (_, version, _, root, keys) = _five_pickles(file.read, file.size)
    if version != _OLD_VERSION:
        raise QtoolError("unsupported", f"its pickle's version is not {_OLD_VERSION}")
    storages = {s.key: s for s in map(storage_of, reversed(reader.persistent)) if s}
    if not isinstance(keys, list) or not all(type(k) is str and k in storages for k in keys):
        raise QtoolError("damaged", "its list of storages does not agree with its pickle")
    position = reader.position
    data: dict[str, Bytes] = {}
    for key in keys:
        data[key] = _Counted(file, position, storages[key])
        position += 8 + data[key].size
    require_size(file, position, "its storages need")
    refuse_trailing(file, position)
    return Saved(root, data)


def _five_pickles(read: Callable[[int, int], bytes], size: int) -> tuple[Pickles, list[Any]]:
    """Nothing says how long they are, so ever more of the file is tried."""
    window = _FIRST_WINDOW
    while True:
        reader = Pickles(read(0, window))
        try:
            return reader, [reader.next() for _ in range(5)]
        except EOFError:
            if window >= size:
                message = f"the file is truncated: its {size} bytes end within a pickle"
                raise QtoolError("truncated", f"{message}; download it again") from None
            if window >= pickles.MAX_BYTES:
                raise pickles.over_limit(f"{pickles.MAX_BYTES:,} bytes") from None
            window = min(window * 16, pickles.MAX_BYTES)


class _Counted:
    """A storage of the old format. The first read checks the length that stands before it."""

    def __init__(self, file: DataFile, position: int, storage: Storage) -> None:
        self.size = storage.length * storage.itemsize
        self._file, self._position, self._length = file, position, storage.length
        self._checked = False

    def extent(self) -> tuple[DataFile, int, int]:
        return self._file, self._position, 8 + self.size

    def read_runs(self, offsets: Iterable[int], out: Data) -> None:
        if not self._checked:
            length = int.from_bytes(self._file.read(self._position, 8), "little")
            if length != self._length:
                message = f"its storage has {length:,} elements, but should have {self._length:,}"
                raise QtoolError("damaged", message)
            self._checked = True
        self._file.read_runs([self._position + 8 + offset for offset in offsets], out)


def is_frozen(saved: Saved) -> bool:
    """Freezing a TorchScript module turns its attributes, `training` too, into constants."""
    state = saved.root.state if isinstance(saved.root, Object) else None
    keys = (state.items or [])[::2] if isinstance(state, Object) else []
    return bool(saved.constants) and "training" not in keys
