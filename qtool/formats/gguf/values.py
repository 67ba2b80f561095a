"""The typed values of a GGUF header's keys."""

import struct
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from qtool.errors import QtoolError

#: In the order of their numbers.
KINDS = (
    *("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "bool"),
    *("string", "array", "uint64", "int64", "float64"),
)
STRING, ARRAY = KINDS.index("string"), KINDS.index("array")
NUMBERS = {
    kind: struct.Struct(f"<{code}") for kind, code in enumerate("BbHhIif?--Qqd") if code != "-"
}
#: Longer arrays are known only by their length.
LONGEST_ARRAY = 64

#: As JSON has it: a number (None if not finite), a boolean, text, a list, or `{"length": n}`.
Plain = Any


class Value(NamedTuple):
    data: bytes  # as in the file, from the number of its type on
    plain: Plain

    @property
    def type(self) -> str:
        """One of `KINDS`, or for an array that of its items and `[]`."""
        kind = KINDS[self.data[0]]
        return f"{KINDS[min(self.data[4], len(KINDS) - 1)]}[]" if kind == "array" else kind


Keys = dict[str, Value]


def value_of(plain: Plain, type: str | None = None) -> Value:
    """With no `type`, numbers have the types that llama.cpp mostly asks for."""
    usual = {bool: "bool", int: "uint32", float: "float32", str: "string"}
    type = type or usual[plain.__class__]
    if type.endswith("[]"):
        return array_of(plain, type.removesuffix("[]"))
    return Value(struct.pack("<I", KINDS.index(type)) + _encoded(plain, KINDS.index(type)), plain)


def array_of(items: Iterable[Plain], type: str) -> Value:
    """The items are encoded as they come, so a vocabulary need never be held as objects."""
    kind, data, count, first = KINDS.index(type), bytearray(16), 0, []
    for count, item in enumerate(items, 1):
        data += _encoded(item, kind)
        if count <= LONGEST_ARRAY:
            first.append(item)
    struct.pack_into("<IIQ", data, 0, ARRAY, kind, count)
    return Value(bytes(data), first if count <= LONGEST_ARRAY else {"length": count})


def _encoded(item: Plain, kind: int) -> bytes:
    try:
        return counted_text(item) if kind == STRING else NUMBERS[kind].pack(item)
    except (struct.error, OverflowError, AttributeError, UnicodeError):
        raise QtoolError("usage", f"{item!r:.60} cannot be stored as {KINDS[kind]}") from None


def counted_text(text: str) -> bytes:
    data = text.encode()
    return len(data).to_bytes(8, "little") + data


def plain_values(keys: Keys) -> dict[str, Plain]:
    return {key: value.plain for key, value in keys.items()}


def alignment_of(values: Mapping[str, Plain]) -> int:
    alignment = values.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        message = f"general.alignment is {alignment!r:.60}, not a power of two"
        raise QtoolError("damaged", message)
    return alignment


def padded(size: int, alignment: int) -> int:
    return size + -size % alignment
