"""GGUF's long arrays, packed and unpacked in bulk: a vocabulary can have 500,000 merges."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qtool.formats.gguf.values import ARRAY, KINDS, LONGEST_ARRAY, STRING, Value

#: The type of the value, the type of its items, and their number.
_HEAD = struct.Struct("<IIQ")
_LENGTH = struct.Struct("<Q")
_BATCH = 16384


def in_batches(texts: Iterable[str]) -> Iterator[list[str]]:
    remaining = iter(texts)
    while batch := list(islice(remaining, _BATCH)):
        yield batch


def pack_texts(batches: Iterable[Sequence[str]]) -> Value:
    parts, count = [], 0
    first: list[str] = []
    for batch in batches:
        encoded = list(map(str.encode, batch))
        lengths = map(_LENGTH.pack, map(len, encoded))
        parts.append(b"".join(chain.from_iterable(zip(lengths, encoded, strict=True))))
        first += batch[: LONGEST_ARRAY - len(first)]
        count += len(batch)
    data = b"".join([_HEAD.pack(ARRAY, STRING, count), *parts])
    return Value(data, first if count <= LONGEST_ARRAY else {"length": count})


def unpack_texts(value: Value) -> Iterator[str]:
    """Bytes that are not UTF-8 become U+FFFD."""
    data, start, read_length = value.data, _HEAD.size, _LENGTH.unpack_from
    for _ in range(length_of(value)):
        end = start + 8 + read_length(data, start)[0]
        yield data[start + 8 : end].decode("utf-8", "replace")
        start = end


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
