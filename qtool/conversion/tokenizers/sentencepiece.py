"""`tokenizer.model`: the few fields of `sentencepiece_model.proto` that llama.cpp needs."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_FIXED_SIZES = {1: 8, 5: 4}


class SentencePiece(NamedTuple):
    pieces: Iterator[tuple[str, float, int]]  # text, score and type, numbered as GGUF does
    is_bpe: bool
    space_prefix: bool
    normalizes: bool  # whether it replaces characters, as NFKC does


def parse(data: bytes) -> SentencePiece:
    parts = {number: value for number, value in _fields(data) if number != _PIECE}
    trainer, normalizer = (dict(_fields(parts.get(n, b""))) for n in (_TRAINER, _NORMALIZER))
    pieces = (dict(_fields(value)) for number, value in _fields(data) if number == _PIECE)
    return SentencePiece(
        ((p[1].decode(), struct.unpack("<f", p.get(2, bytes(4)))[0], p.get(3, 1)) for p in pieces),
        is_bpe=trainer.get(3) == 2,
        space_prefix=bool(normalizer.get(3, True)),
        normalizes=bool(normalizer.get(2)),
    )


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        value, at = (_FIXED_SIZES[tag & 7], at) if tag & 1 else _varint(data, at)
        if not tag & 7:
            yield tag >> 3, value
        elif (at := at + value) > len(data):
            raise ValueError("tokenizer.model ends in the middle of a field")
        else:
            yield tag >> 3, data[at - value : at]


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 127) << shift
        at += 1
        if data[at - 1] < 128:
            return value, at
    raise ValueError("a number in tokenizer.model does not end")
