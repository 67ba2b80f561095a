"""safetensors: an 8-byte length, a JSON header, then each entry's bytes with no gaps.

The library validates what is read. qtool moves the data and writes the header itself, because the
library's NumPy binding cannot load FP8, cannot write in pieces, and orders metadata at random.
"""

import json
import sys
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

from qtool.arrays import Array, Stored, Unreadable
from qtool.arrays.boxes import checked_shape
from qtool.errors import QtoolError, blame, located, place_of
from qtool.formats.base import Contents, Sink, refuse_trailing, require_count, require_size
from qtool.jsontext import MAX_JSON_BYTES, Json, parse_object
from qtool.kernels.dtypes import CARRIERS, INTEGERS
from qtool.storage.datafile import DataFile

_DTYPES = {
    "BOOL": "bool",
    **{name[0].upper() + name.partition("int")[2]: name for name in INTEGERS},
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_SPELLINGS = {name: spelling for spelling, name in _DTYPES.items()}
_compact = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


class _Entry(NamedTuple):
    """A tensor in the header, in a third of the memory that its JSON object takes."""

    spelling: str
    shape: tuple[Any, ...]
    begin: int
    end: int


def read(file: DataFile) -> Contents:
    length = int.from_bytes(file.read(0, 8), "little")
    start = 8 + length
    if length > MAX_JSON_BYTES:
        raise QtoolError(
            "limit",
            f"the header claims {length:,} bytes, over the limit of {MAX_JSON_BYTES:,} "
            f"(the file has {file.size:,})",
        )
    require_size(file, start, "its header alone needs")
    header = _header(file.read(8, length))
    metadata = header.pop("__metadata__", None) or {}
    complaint = _library_complaint(file)
    if complaint is not None:
        _name_the_fault(file, start, header, metadata)
    if complaint:
        raise QtoolError("damaged", f"the safetensors header is not valid: {complaint:.300}")
    arrays = {}
    for name in list(header):
        try:
            arrays[name] = _array(file, start, header.pop(name))
        except QtoolError as error:
            raise located(error, place_of(file.label, name)) from None
    return Contents("safetensors", file, arrays, metadata)


def _header(text: bytes) -> dict[str, Any]:
    require_count(text.count(b'"data_offsets"'))  # before they take up memory
    return parse_object(text, "the header", condense=_as_entry)


def _as_entry(found: Json) -> Json | _Entry:
    match found.get("dtype"), found.get("shape"), found.get("data_offsets"):
        case str(spelling), list(shape), [int(begin), int(end)]:
            return _Entry(sys.intern(spelling), tuple(shape), begin, end)
    return found


def _library_complaint(file: DataFile) -> str | None:
    """None for a valid file; '' if the library cannot map it, as under `ulimit -v`."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file.path, framework="numpy"):
            return None
    except SafetensorError as error:
        return str(error).removeprefix("Error while deserializing header: ")
    except (OSError, MemoryError):
        return ""


def _name_the_fault(file: DataFile, start: int, header: dict[str, Any], metadata: Any) -> None:
    """Raise for a broken rule of the format, with the names and sizes that the library omits."""
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise QtoolError("damaged", "the header's `__metadata__` must map names to strings")
    spans = []
    for name, entry in header.items():
        with blame(place_of(file.label, name)):
            spans.append((*_span(entry), name))
    size = 0
    for begin, end, name in sorted(spans):
        if begin != size:
            fault = "overlaps the tensor before it" if begin < size else "leaves a gap"
            message = f"its data starts at offset {begin}, not {size}, so it {fault}"
            raise QtoolError("damaged", message, place_of(file.label, name))
        size = end
    require_size(file, start + size, "its header describes")
    refuse_trailing(file, start + size)


def _span(entry: Any) -> tuple[int, int]:
    if not isinstance(entry, _Entry):
        message = "its header entry needs a `dtype`, a `shape` and two `data_offsets`"
        raise QtoolError("damaged", f"{message}, not {entry!r:.100}")
    spelling, shape, begin, end = entry.spelling, list(entry.shape), entry.begin, entry.end
    count = prod(checked_shape(shape))
    needed = count * CARRIERS[_DTYPES[spelling]].itemsize if spelling in _DTYPES else None
    if not 0 <= begin <= end or needed not in (None, end - begin):
        size = "" if needed is None else f", which takes {needed} bytes"
        message = f"its data_offsets {[begin, end]} do not fit {spelling} of shape {shape}{size}"
        raise QtoolError("damaged", message)
    return begin, end


def _array(file: DataFile, start: int, entry: Any) -> Array:
    begin, end = _span(entry)
    shape, spelling = entry.shape, entry.spelling
    if spelling in _DTYPES:
        return Stored(file, start + begin, shape, _DTYPES[spelling])
    error = QtoolError("unsupported", f"safetensors' {spelling} dtype is not supported")
    return Unreadable(shape, spelling, error, Stored(file, start + begin, (end - begin,), "uint8"))


def sink(arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> Sink:
    """The header lists the arrays in the order given; their data may follow in another."""
    if "__metadata__" in arrays:
        raise QtoolError("unsupported", "no tensor in a safetensors file can be '__metadata__'")
    ordered, starts, end = _aligned(arrays), {}, 0
    for name, array in ordered.items():
        if array.dtype not in _SPELLINGS:
            raise QtoolError("unsupported", f"safetensors cannot hold '{name}', of {array.dtype}")
        starts[name], end = end, end + array.nbytes
    header = bytearray(8)
    try:
        header += _compact({"__metadata__": dict(metadata)})[:-1].encode()
        for name, array in arrays.items():
            header += _member(name, array, starts[name]).encode()
    except UnicodeEncodeError as error:
        found = error.object[max(0, error.start - 20) : error.end]
        raise QtoolError("unsupported", f"safetensors names must be Unicode: {found!a}") from None
    header += b"}" + b" " * (-(len(header) + 1) % 8)
    if (length := len(header) - 8) > MAX_JSON_BYTES:
        raise QtoolError(
            "limit",
            f"the header would take {length:,} bytes, more than safetensors allows; "
            "write a folder with --max-shard-size",
        )
    header[:8] = length.to_bytes(8, "little")
    return Sink(header, ordered)


def _member(name: str, array: Array, start: int) -> str:
    """Written one by one, since 100,000 of them as objects would take 50 MB."""
    shape, offsets = ",".join(map(str, array.shape)), f"{start},{start + array.nbytes}"
    entry = f'"dtype":"{_SPELLINGS[array.dtype]}","shape":[{shape}],"data_offsets":[{offsets}]'
    return f",{_compact(name)}:{{{entry}}}"


def _aligned(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """An order that starts each array at a multiple of its item size, as mapping readers need.

    The format allows no padding. So an array that would leave the next one misaligned waits for
    others that make up the difference, and they go together, widest first.
    """
    unit = max((array.itemsize for array in arrays.values()), default=1)
    order: list[str] = []
    waiting: list[str] = []
    end, aligned = 0, True
    for name, array in arrays.items():
        aligned = aligned and end % array.itemsize == 0
        end += array.nbytes
        (waiting if array.nbytes % unit else order).append(name)
        if end % unit == 0 and waiting:
            order += sorted(waiting, key=lambda held: -arrays[held].itemsize)
            waiting.clear()
    order += sorted(waiting, key=lambda held: -arrays[held].itemsize)
    return dict(arrays) if aligned else {name: arrays[name] for name in order}
