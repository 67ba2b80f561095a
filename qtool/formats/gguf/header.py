"""Walking through a GGUF header: its keys, then its list of tensors."""

import struct
from dataclasses import dataclass, field
from math import isfinite
from typing import NamedTuple

from qtool.arrays.boxes import MAX_RANK, checked_shape
from qtool.errors import QtoolError
from qtool.formats.base import as_text, require_count
from qtool.formats.cursor import Cursor
from qtool.formats.gguf.values import ARRAY, LONGEST_ARRAY, NUMBERS, STRING, Keys, Plain, Value
from qtool.kernels.ggml import BlockType
from qtool.kernels.operands import Shape
from qtool.storage.datafile import DataFile

MAX_HEADER_BYTES = 256 << 20
MAX_VALUES = 500_000  # keys and arrays; the elements of an array do not count
MAX_STRINGS = 10_000_000
MAX_NAME_BYTES = 65_535
MAX_NESTING = 8

#: How much of the values is kept in memory: of one text, and of all.
_LONGEST_TEXT, _KEPT_BYTES = 1 << 20, 8 << 20


@dataclass
class Header:
    """A file's `Contents.facts`."""

    #: Each key's value, with `{"length": n}` in place of one that is long.
    values: dict[str, Plain] = field(default_factory=dict)
    #: The file, offset and size of each key's type and value.
    places: dict[str, tuple[DataFile, int, int]] = field(default_factory=dict)
    #: The type of each quantized tensor, whose array is rows of bytes.
    types: dict[str, BlockType] = field(default_factory=dict)

    def count(self, key: str, default: int = 0) -> int:
        value = self.values.get(key, default)
        if not isinstance(value, int) or value < 0:
            raise QtoolError("damaged", f"{key} is {value!r:.60}, which is not a count")
        return value

    def keys(self) -> Keys:
        """Every key with its bytes, to be written again."""
        return {
            key: Value(file.read(offset, size), self.values[key])
            for key, (file, offset, size) in self.places.items()
        }


class TensorInfo(NamedTuple):
    offset: int
    name: str
    shape: Shape
    type: int


class Walker(Cursor):
    def __init__(self, file: DataFile) -> None:
        super().__init__(file, 1 << 18)
        self.values = 0
        self.strings = 0
        self.room = _KEPT_BYTES

    def walk(self) -> tuple[Header, list[TensorInfo]]:
        self.skip(4)
        _check_version(self.unsigned(4))
        tensors, keys = self.unsigned(8), self.unsigned(8)
        require_count(tensors)
        header = Header()
        for _ in range(keys):
            key, start = self.name(), self.position
            header.values[key] = self.value(self.unsigned(4))
            header.places[key] = self.file, start, self.position - start
        return header, [self.entry() for _ in range(tensors)]

    def name(self) -> str:
        length = self.unsigned(8)
        if length > MAX_NAME_BYTES:
            raise QtoolError("damaged", f"a name in the GGUF header claims {length:,} bytes")
        _within(self.position, MAX_HEADER_BYTES, "bytes")
        return as_text(self.take(length))

    def entry(self) -> TensorInfo:
        name, rank = self.name(), self.unsigned(4)
        if rank > MAX_RANK:
            raise QtoolError("damaged", f"the tensor '{name}' claims {rank:,} dimensions")
        *lengths, type, offset = struct.unpack(f"<{rank}QIQ", self.take(8 * rank + 12))
        return TensorInfo(offset, name, checked_shape(lengths[::-1]), type)

    def value(self, kind: int, depth: int = 0) -> Plain:
        self.values += 1
        _within(self.values, MAX_VALUES, "values")
        if kind == ARRAY:
            _within(depth, MAX_NESTING, "nested arrays")
            kind, count = self.unsigned(4), self.unsigned(8)
            if count > LONGEST_ARRAY or not self.has_room(64 * count):
                self.skip_array(kind, count, depth + 1)
                return {"length": count}
            if kind == ARRAY:
                return [self.value(kind, depth + 1) for _ in range(count)]
            return [self.scalar(kind) for _ in range(count)]
        return self.scalar(kind)

    def scalar(self, kind: int) -> Plain:
        if kind in NUMBERS:
            (number,) = NUMBERS[kind].unpack(self.take(NUMBERS[kind].size))
            return number if isfinite(number) else None
        if kind != STRING:
            raise QtoolError("damaged", f"the GGUF header has a value of unknown type {kind}")
        if (length := self.unsigned(8)) <= _LONGEST_TEXT and self.has_room(length):
            return as_text(self.take(length))
        self.skip(length)
        return {"length": length}

    def has_room(self, size: int) -> bool:
        fits = size <= self.room
        self.room -= size * fits
        return fits

    def skip_array(self, kind: int, count: int, depth: int) -> None:
        if kind in NUMBERS:
            self.skip(count * NUMBERS[kind].size)
        elif kind == STRING:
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
