"""GGUF: keys and values, a list of tensors, then their blocks; in one file or several.

qtool walks the header itself, because the `gguf` package builds an array for every word of the
vocabulary. The specification is docs/gguf.md in the ggml repository.
"""

import re
import struct
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from qtool.arrays import Array, Stored, Unreadable
from qtool.arrays.boxes import MAX_RANK, checked_shape
from qtool.errors import QtoolError, blame
from qtool.formats.base import Contents, as_text, refuse_trailing, require_count, require_size
from qtool.formats.cursor import Cursor
from qtool.kernels.dtypes import CARRIERS
from qtool.kernels.ggml import BLOCK_TYPES, BlockType
from qtool.kernels.operands import Shape
from qtool.storage.datafile import DataFile

MAX_HEADER_BYTES = 256 << 20
MAX_VALUES = 500_000  # keys and arrays; the elements of an array do not count
MAX_STRINGS = 10_000_000
MAX_NAME_BYTES = 65_535
MAX_NESTING = 8


PLAIN_TYPES = {
    0: "float32",
    1: "float16",
    24: "int8",
    25: "int16",
    26: "int32",
    27: "int64",
    28: "float64",
    30: "bfloat16",
}
#: Types that llama.cpp has withdrawn, or uses only while it computes.
_UNREAD_TYPES = {4: "Q4_2", 5: "Q4_3", 9: "Q8_1", 15: "Q8_K"}
_UNREAD_TYPES |= {31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"}

_STRING, _ARRAY = 8, 9
_NUMBERS = {
    kind: struct.Struct(f"<{code}") for kind, code in enumerate("BbHhIif?--Qqd") if code != "-"
}
_KEPT_TEXT_BYTES = 256
_PART = re.compile(r"(.*-)(\d{5})(-of-\d{5}\.gguf)", re.IGNORECASE)


@dataclass
class Header:
    """A file's `Contents.facts`."""

    #: The numbers and short strings. Arrays and long text are skipped.
    values: dict[str, float | str] = field(default_factory=dict)
    #: The type of each quantized tensor, whose array is rows of bytes.
    types: dict[str, BlockType] = field(default_factory=dict)

    def count(self, key: str, default: int = 0) -> int:
        value = self.values.get(key, default)
        if not isinstance(value, int) or value < 0:
            raise QtoolError("damaged", f"{key} is {value!r}, which is not a count")
        return value


class _Entry(NamedTuple):
    offset: int
    name: str
    shape: Shape
    type: int


def read(file: DataFile) -> Contents:
    contents = _read_part(file)
    return _joined(contents) if contents.facts.count("split.count") > 1 else contents


def _read_part(file: DataFile) -> Contents:
    walker = _Walker(file)
    header, entries = walker.walk()
    alignment = header.count("general.alignment", 32)
    if alignment.bit_count() != 1:
        raise QtoolError("damaged", f"general.alignment is {alignment}, not a power of two")
    start = _padded(walker.position, alignment)
    _check_extents(file, entries, start, alignment)
    arrays: dict[str, Array] = {}
    for entry in entries:
        if entry.name in arrays:
            raise QtoolError("damaged", f"the tensor '{entry.name}' is listed twice")
        arrays[entry.name] = _array(file, start, entry)
        if entry.type in BLOCK_TYPES:
            header.types[entry.name] = BLOCK_TYPES[entry.type]
    return Contents("gguf", file, arrays, facts=header)


class _Walker(Cursor):
    def __init__(self, file: DataFile) -> None:
        super().__init__(file, 1 << 18)
        self.values = 0
        self.strings = 0

    def walk(self) -> tuple[Header, list[_Entry]]:
        self.skip(4)
        _check_version(self.unsigned(4))
        tensors, keys = self.unsigned(8), self.unsigned(8)
        require_count(tensors)
        header = Header()
        for _ in range(keys):
            key = self.name()
            if (value := self.value(self.unsigned(4))) is not None:
                header.values[key] = value
        return header, [self.entry() for _ in range(tensors)]

    def name(self) -> str:
        length = self.unsigned(8)
        if length > MAX_NAME_BYTES:
            raise QtoolError("damaged", f"a name in the GGUF header claims {length:,} bytes")
        _within(self.position, MAX_HEADER_BYTES, "bytes")
        return as_text(self.take(length))

    def entry(self) -> _Entry:
        name, rank = self.name(), self.unsigned(4)
        if rank > MAX_RANK:
            raise QtoolError("damaged", f"the tensor '{name}' claims {rank:,} dimensions")
        *lengths, type, offset = struct.unpack(f"<{rank}QIQ", self.take(8 * rank + 12))
        return _Entry(offset, name, checked_shape(lengths[::-1]), type)

    def value(self, kind: int, depth: int = 0) -> float | str | None:
        self.values += 1
        _within(self.values, MAX_VALUES, "values")
        if kind in _NUMBERS:
            number: float = _NUMBERS[kind].unpack(self.take(_NUMBERS[kind].size))[0]
            return number
        if kind == _STRING:
            if (length := self.unsigned(8)) <= _KEPT_TEXT_BYTES:
                return as_text(self.take(length))
            self.skip(length)
        elif kind == _ARRAY:
            _within(depth, MAX_NESTING, "nested arrays")
            self.skip_array(self.unsigned(4), self.unsigned(8), depth + 1)
        else:
            raise QtoolError("damaged", f"the GGUF header has a value of unknown type {kind}")
        return None

    def skip_array(self, kind: int, count: int, depth: int) -> None:
        if kind in _NUMBERS:
            self.skip(count * _NUMBERS[kind].size)
        elif kind == _STRING:
            self.strings += count
            _within(self.strings, MAX_STRINGS, "strings")
            self.skip_strings(count)
        else:
            for _ in range(count):
                self.value(kind, depth)

    def skip_strings(self, count: int) -> None:
        """The vocabulary: nearly all of the time goes here, so the inner loop calls no method."""
        length_at = struct.Struct("<Q").unpack_from
        while count:
            window, first = self.peek(8)
            at, last = first, len(window) - 8
            while count and at <= last:
                at += 8 + length_at(window, at)[0]
                count -= 1
            self.skip(at - first)


def _check_version(version: int) -> None:
    if version and not version & 0xFFFF:
        raise QtoolError(
            "unsupported",
            "this GGUF file is big-endian; convert it with the gguf package's "
            "`gguf-convert-endian FILE little`",
        )
    if version not in (2, 3):
        raise QtoolError("unsupported", f"this is GGUF version {version}; qtool reads 2 and 3")


def _within(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise QtoolError("limit", f"the GGUF header is over the limit of {limit:,} {what}")


def _padded(size: int, alignment: int) -> int:
    return size + -size % alignment


def _stored_as(entry: _Entry) -> tuple[Shape, str] | None:
    """The shape and dtype of a tensor's data, if its type is known."""
    if entry.type in PLAIN_TYPES:
        return entry.shape, PLAIN_TYPES[entry.type]
    if entry.type not in BLOCK_TYPES:
        return None
    block = BLOCK_TYPES[entry.type]
    if not entry.shape or entry.shape[-1] % block.values:
        raise QtoolError(
            "damaged",
            f"the rows of '{entry.name}', of shape {list(entry.shape)}, are not whole "
            f"{block.name} blocks of {block.values} values",
        )
    return (*entry.shape[:-1], entry.shape[-1] // block.values * block.nbytes), "uint8"


def _check_extents(file: DataFile, entries: list[_Entry], start: int, alignment: int) -> None:
    """The tensors must fill the file, as ggml demands: a wrong type or shape shows up here."""
    end, exact = 0, True
    for entry in sorted(entries, key=lambda entry: (entry.offset, prod(entry.shape))):
        expected = _padded(end, alignment)
        if entry.offset < expected or (exact and entry.offset > expected):
            raise QtoolError(
                "damaged",
                f"the data of '{entry.name}' is said to start at offset {entry.offset:,}, but "
                f"the types and shapes of the tensors before it put it at {expected:,}",
            )
        stored = _stored_as(entry)
        end = entry.offset + (prod(stored[0]) * CARRIERS[stored[1]].itemsize if stored else 0)
        exact = stored is not None
    if entries:
        require_size(file, start + end, "its header describes")
    if exact:
        refuse_trailing(file, start + _padded(end, alignment))


def _array(file: DataFile, start: int, entry: _Entry) -> Array:
    if stored := _stored_as(entry):
        return Stored(file, start + entry.offset, *stored)
    name = _UNREAD_TYPES.get(entry.type, f"type {entry.type}")
    error = QtoolError("unsupported", f"GGML's {name} is not supported")
    return Unreadable(entry.shape, name, error)


def _joined(given: Contents) -> Contents:
    """All the parts of a split file, from any one of them."""
    file, count = given.file, given.facts.count("split.count")
    own = given.facts.count("split.no")
    match = _PART.fullmatch(file.path.name)
    if not match or int(match[2]) != own + 1 or own >= count:
        raise QtoolError(
            "missing_shard",
            f"this is part {own + 1} of {count} of a split GGUF file, and the others are found "
            f"by name; keep the parts together, named as in model-{own + 1:05}-of-{count:05}.gguf",
        )
    whole = Contents("gguf", file, {}, facts=Header())
    for number in range(count):
        path = file.path.with_name(f"{match[1]}{number + 1:05}{match[3]}")
        with blame(str(path)):
            if not path.is_file():
                message = f"part {number + 1} of {count} is missing; download it"
                raise QtoolError("missing_shard", message)
            if number != own:
                whole.others.append(DataFile(path))
            _add_part(whole, given if number == own else _read_part(whole.others[-1]), number)
    expected = whole.facts.count("split.tensors.count", len(whole.arrays))
    if expected != len(whole.arrays):
        message = f"its parts should hold {expected:,} tensors, but hold {len(whole.arrays):,}"
        raise QtoolError("damaged", message)
    return whole


def _add_part(whole: Contents, part: Contents, number: int) -> None:
    if not number:
        whole.facts.values = part.facts.values
    if (
        part.facts.count("split.no") != number
        or part.facts.count("split.count") != whole.facts.count("split.count")
        or not whole.arrays.keys().isdisjoint(part.arrays)
    ):
        raise QtoolError("damaged", f"this is not part {number + 1} of the same split file")
    whole.arrays |= part.arrays
    whole.facts.types |= part.facts.types
    require_count(len(whole.arrays))
