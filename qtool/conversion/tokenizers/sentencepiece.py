"""`tokenizer.model`: the few fields of `sentencepiece_model.proto` that llama.cpp needs."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from qtool.conversion.tokenizers.files import StoredVocabulary
from qtool.errors import QtoolError
from qtool.models.side_files import SideFiles

#: The numbers of the fields: in the model, in a piece, in the trainer and in the normalizer.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_MODEL_TYPE = 3
_CHARSMAP, _ADD_DUMMY_PREFIX, _REMOVE_EXTRA_WHITESPACES = 2, 3, 4
_BPE = 2
#: By protobuf's wire type.
_FIXED_SIZES = {1: 8, 5: 4}


class SentencePiece(NamedTuple):
    vocabulary: StoredVocabulary
    is_bpe: bool
    space_prefix: bool
    collapses_spaces: bool
    charsmap: bytes


def read_tokenizer_model(folder: SideFiles) -> SentencePiece | None:
    """None if there is no such file, or if it is another library's, as Llama 3's is."""
    data = folder.data("tokenizer.model")
    if data is None or not data.startswith(b"\n"):
        return None
    try:
        return _parse(data)
    except (LookupError, TypeError, AttributeError, ValueError, struct.error):
        raise QtoolError("damaged", "tokenizer.model is cut off or damaged") from None


def _parse(data: bytes) -> SentencePiece:
    vocabulary, scores, types, parts = StoredVocabulary(), bytearray(), [], {}
    for number, value in _fields(data):
        if number == _PIECE:
            piece = dict(_fields(value))
            vocabulary.tokens.append(piece[_TEXT].decode())
            scores += piece.get(_SCORE, bytes(4))
            types.append(piece.get(_TYPE, 1))
        else:
            parts[number] = value
    vocabulary.scores = np.frombuffer(scores, "<f4", len(types))
    vocabulary.types = np.array(bytearray(types), np.int32)
    # These follow the pieces, so a file without them is cut off.
    trainer, normalizer = dict(_fields(parts[_TRAINER])), dict(_fields(parts[_NORMALIZER]))
    return SentencePiece(
        vocabulary,
        is_bpe=trainer.get(_MODEL_TYPE) == _BPE,
        space_prefix=bool(normalizer.get(_ADD_DUMMY_PREFIX, True)),
        collapses_spaces=bool(normalizer.get(_REMOVE_EXTRA_WHITESPACES, True)),
        charsmap=normalizer.get(_CHARSMAP, b""),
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
