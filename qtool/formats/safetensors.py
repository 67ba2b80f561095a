"""safetensors: an 8-byte length, a JSON header, then each entry's bytes with no gaps.

The safetensors library is not used: it needs a local file that it can map, its NumPy binding cannot
load FP8 or write in pieces, and it orders metadata at random.
"""

import json
import sys
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

from qtool.arrays import Array, Box, Stored, Unreadable, View, reshape, unpack
from qtool.arrays.boxes import checked_shape
from qtool.errors import Finding, QtoolError, located, place_of
from qtool.formats.base import (
    Contents,
    Sink,
    require_count,
    require_size,
    stored_arrays,
)
from qtool.jsontext import MAX_JSON_BYTES, Json, parse_object
from qtool.kernels.dtypes import CARRIERS, FLOAT4, INTEGERS
from qtool.kernels.operands import Data, Shape
from qtool.schemes.tensor import Tensor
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
_BITS = {spelling: 8 * CARRIERS[name].itemsize for spelling, name in _DTYPES.items()}
_BITS |= {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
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


def _header(text: bytes) -> dict[str, Any]:
    require_count(text.count(b'"data_offsets"'))  # before they take up memory
    return parse_object(text, "the header", condense=_as_entry)


def _as_entry(found: Json) -> Json | _Entry:
    match found.get("dtype"), found.get("shape"), found.get("data_offsets"):
        case str(spelling), list(shape), [int(begin), int(end)]:
            return _Entry(sys.intern(spelling), tuple(shape), begin, end)
    return found


def _data_size(file: DataFile, header: dict[str, Any]) -> int:
    """The entries must each fit their type and shape, and together leave no gap."""
    for name, entry in header.items():
        try:
            _check(entry)
        except QtoolError as error:
            raise located(error, place_of(file.label, name)) from None
    size = 0
    for name in sorted(header, key=lambda name: header[name][2:]):
        if (begin := header[name].begin) != size:
            fault = "overlaps the tensor before it" if begin < size else "leaves a gap"
            message = f"its data starts at offset {begin}, not {size}, so it {fault}"
            raise QtoolError("damaged", message, place_of(file.label, name))
        size = header[name].end
    return size


def _check(entry: Any) -> None:
    if not isinstance(entry, _Entry):
        message = "its header entry needs a `dtype`, a `shape` and two `data_offsets`"
        raise QtoolError("damaged", f"{message}, not {entry!r:.100}")
    spelling, shape, begin, end = entry
    if spelling not in _BITS:
        raise QtoolError("damaged", f"its dtype {spelling!r:.40} is not valid in safetensors")
    bits = prod(checked_shape(shape)) * _BITS[spelling]
    if begin < 0 or bits != 8 * (end - begin) or bool in (type(begin), type(end)):
        fit = f"{spelling} of shape {list(shape)}, which takes {bits / 8:.16g} bytes"
        raise QtoolError("damaged", f"its data_offsets {[begin, end]} do not fit {fit}")


def _array(file: DataFile, start: int, entry: _Entry) -> Array:
    spelling, shape, begin, end = entry
    if spelling in _DTYPES:
        return Stored(file, start + begin, shape, _DTYPES[spelling])
    if spelling == "F4":
        return _Float4(Stored(file, start + begin, (end - begin,), "uint8"), shape)
    error = QtoolError("unsupported", f"safetensors' {spelling} dtype is not supported")
    return Unreadable(shape, spelling, error, Stored(file, start + begin, (end - begin,), "uint8"))


class _Float4(View):
    """E2M1 codes, of which the file holds two in each of its bytes, `packed`."""

    __slots__ = ("packed",)

    def __init__(self, packed: Array, shape: Shape) -> None:
        # Rows of whole bytes can be read apart, which is quicker.
        rows = shape if shape[-1] % 2 == 0 else (prod(shape),)
        codes = unpack(reshape(packed, (*rows[:-1], rows[-1] // 2)), 4, rows[-1])
        super().__init__(reshape(codes, shape), shape, FLOAT4)
        self.packed = packed

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes

    def read(self, box: Box) -> Data:
        return self.source.read(box)


def sink(tensors: list[Tensor], metadata: Mapping[str, str]) -> Sink:
    """The header lists the arrays in the order given; their data may follow in another."""
    if "__metadata__" in (arrays := stored_arrays(tensors)):
        raise QtoolError("unsupported", "no tensor in a safetensors file can be '__metadata__'")
    ordered, starts, end = _aligned(arrays), {}, 0
    for name, array in ordered.items():
        if isinstance(array, _Float4):
            ordered[name] = array.packed
        elif array.dtype not in _SPELLINGS:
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
    spelling = _SPELLINGS.get(array.dtype, "F4")
    entry = f'"dtype":"{spelling}","shape":[{shape}],"data_offsets":[{offsets}]'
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
