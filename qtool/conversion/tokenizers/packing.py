"""GGUF's long arrays, packed and unpacked in bulk: a vocabulary can have 500,000 merges."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qtool.formats.gguf.values import ARRAY, KINDS, LONGEST_ARRAY, STRING, Value

#: The type of the value, the type of its items, and their number.
_HEAD = struct.Struct("<IIQ")
_LENGTH = struct.Struct("<Q")
LENGTH_BYTES = _LENGTH.size
_BATCH = 8192


def in_batches(texts: Iterable[str]) -> Iterator[list[str]]:
    remaining = iter(texts)
    while batch := list(islice(remaining, _BATCH)):
        yield batch


def pack_texts(batches: Iterable[Sequence[str]]) -> Value:
    parts, count = [], 0
    first: list[str] = []
    for batch in batches:
        parts.append(_counted(batch))
        first += batch[: LONGEST_ARRAY - len(first)]
        count += len(batch)
    data = b"".join([_HEAD.pack(ARRAY, STRING, count), *parts])
    return Value(data, first if count <= LONGEST_ARRAY else {"length": count})


def _counted(texts: Sequence[str]) -> bytes:
    """Each text after its length. The texts are encoded together, with room for the lengths."""
    room = "\0" * LENGTH_BYTES
    data = np.frombuffer(bytearray(room.join(["", *texts]), "utf-8"), np.uint8)
    zeros = np.flatnonzero(data == 0)
    if len(zeros) != len(room) * len(texts):  # a text has a zero byte of its own
        return b"".join(_LENGTH.pack(len(text)) + text for text in map(str.encode, texts))
    lengths = np.diff(zeros[:: len(room)], append=len(data)) - len(room)
    data[zeros] = lengths.astype("<u8").view(np.uint8)
    return data.tobytes()


def text_ends(value: Value) -> Iterator[list[int]]:
    """Where the texts end in `value.data`, in batches that start with the end of the one before.

    Each text starts `LENGTH_BYTES` after the end before it.
    """
    data, end, read_length = value.data, _HEAD.size, _LENGTH.unpack_from
    for left in range(length_of(value), 0, -_BATCH):
        steps = range(min(left, _BATCH))
        yield [end] + [end := end + LENGTH_BYTES + read_length(data, end)[0] for _ in steps]


def unpack_texts(value: Value) -> Iterator[str]:
    """Bytes that are not UTF-8 become U+FFFD."""
    data = value.data
    for ends in text_ends(value):
        yield from [data[a + LENGTH_BYTES : b].decode(errors="replace") for a, b in pairwise(ends)]


def last_text(value: Value) -> str:
    """The last item, found from the end: it starts where the length before it fits."""
    data = value.data
    starts = range(len(data), _HEAD.size + 7, -1)
    start = next(at for at in starts if _LENGTH.unpack_from(data, at - 8)[0] == len(data) - at)
    return data[start:].decode("utf-8", "replace")


def pack_numbers(numbers: NDArray[Any], type: str) -> Value:
    stored = numbers.astype(np.dtype(type).newbyteorder("<"))
    data = _HEAD.pack(ARRAY, KINDS.index(type), len(stored)) + stored.tobytes()
    return Value(data, stored.tolist() if len(stored) <= LONGEST_ARRAY else {"length": len(stored)})


def unpack_numbers(value: Value) -> NDArray[Any]:
    dtype = np.dtype(value.type.removesuffix("[]")).newbyteorder("<")
    return np.frombuffer(value.data, dtype, offset=_HEAD.size)


def length_of(value: Value) -> int:
    return int(_HEAD.unpack_from(value.data)[2])
