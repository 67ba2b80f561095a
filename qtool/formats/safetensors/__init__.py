"""safetensors: an 8-byte length, a JSON header, then each entry's bytes with no gaps.

The safetensors library is not used: it needs a local file that it can map, its NumPy binding cannot
load FP8 or write in pieces, and it orders metadata at random.
"""

from functools import lru_cache
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

from qtool.arrays import Array, Stored, Unreadable
from qtool.arrays.boxes import checked_shape
from qtool.errors import Finding, QtoolError, located, place_of
from qtool.formats.base import (
    Contents,
    require_count,
    require_size,
)
from qtool.formats.safetensors.types import BITS, DTYPES, Float4
from qtool.formats.safetensors.writing import SafetensorsSink
from qtool.jsontext import MAX_JSON_BYTES, Json, parse_object
from qtool.kernels.operands import Shape
from qtool.storage.datafile import DataFile

sink = SafetensorsSink


class _Entry(NamedTuple):
    """A tensor in the header, in a third of the memory that its JSON object takes."""

    spelling: str
    shape: tuple[Any, ...]
    bits: int  # -1 if those two are not valid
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
    header = parse_object(_counted(file.read(8, length)), "the header", condense=_as_entry)
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise QtoolError("damaged", "the header's `__metadata__` must map names to strings")
    size = _data_size(file, header)
    require_size(file, start + size, "its header describes")
    arrays = {name: _array(file, start, header.pop(name)) for name in list(header)}
    findings = []
    if extra := file.size - start - size:
        message = (
            f"{file.label}: {extra:,} trailing bytes follow the {start + size:,} that its header "
            "describes; its tensors are whole, but the safetensors library rejects it: "
            "`qtool convert` writes it without them"
        )
        findings.append(Finding("damaged", "error", message))
    return Contents("safetensors", file, arrays, metadata, findings=findings)


def _counted(text: bytes) -> bytes:
    require_count(text.count(b'"data_offsets"'))  # before they take up memory
    return text


def _as_entry(found: Json) -> Json | _Entry:
    """This runs for every tensor, so it spares itself a `match` and `_Entry`'s constructor."""
    spelling, shape, offsets = found.get("dtype"), found.get("shape"), found.get("data_offsets")
    if not (type(spelling) is str and type(shape) is type(offsets) is list and len(offsets) == 2):
        return found
    begin, end = offsets
    if not (isinstance(begin, int) and isinstance(end, int)):
        return found
    try:
        return tuple.__new__(_Entry, (*_kind(spelling, *shape), begin, end))
    except (TypeError, KeyError, QtoolError):  # to be explained once its name is known
        return _Entry(spelling, tuple(shape), -1, begin, end)


@lru_cache(1024, typed=True)
def _kind(spelling: str, *shape: Any) -> tuple[str, Shape, int]:
    """Tensors of one kind share these objects."""
    return spelling, shape, prod(checked_shape(shape)) * BITS[spelling]


def _data_size(file: DataFile, header: dict[str, Any]) -> int:
    """The entries must each fit their type and shape, and together leave no gap."""
    for name, entry in header.items():
        try:
            _check(entry)
        except QtoolError as error:
            raise located(error, place_of(file.label, name)) from None
    size = 0
    for entry in sorted(header.values(), key=itemgetter(3, 4)):
        if entry.begin != size:
            name = next(name for name in header if header[name] is entry)
            fault = "overlaps the tensor before it" if entry.begin < size else "leaves a gap"
            message = f"its data starts at offset {entry.begin}, not {size}, so it {fault}"
            raise QtoolError("damaged", message, place_of(file.label, name))
        size = entry.end
    return size


def _check(entry: Any) -> None:
    if not isinstance(entry, _Entry):
        message = "its header entry needs a `dtype`, a `shape` and two `data_offsets`"
        raise QtoolError("damaged", f"{message}, not {entry!r:.100}")
    spelling, shape, bits, begin, end = entry
    if spelling not in BITS:
        raise QtoolError("damaged", f"its dtype {spelling!r:.40} is not valid in safetensors")
    if bits < 0:
        checked_shape(shape)
    if begin < 0 or bits != 8 * (end - begin) or bool in (type(begin), type(end)):
        fit = f"{spelling} of shape {list(shape)}, which takes {bits / 8:.16g} bytes"
        raise QtoolError("damaged", f"its data_offsets {[begin, end]} do not fit {fit}")


def _array(file: DataFile, start: int, entry: _Entry) -> Array:
    spelling, shape, _, begin, end = entry
    if spelling in DTYPES:
        return Stored(file, start + begin, shape, DTYPES[spelling])
    if spelling == "F4":
        return Float4(Stored(file, start + begin, (end - begin,), "uint8"), shape)
    error = QtoolError("unsupported", f"safetensors' {spelling} dtype is not supported")
    return Unreadable(shape, spelling, error, Stored(file, start + begin, (end - begin,), "uint8"))
