"""A folder's tokenizer files. Parsed whole, a large `tokenizer.json` would take some 300 MB."""

import codecs
import json
import re
from array import array
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qtool.conversion.tokenizers.description import placeholder
from qtool.conversion.tokenizers.packing import in_batches, pack_texts
from qtool.errors import QtoolError
from qtool.formats.gguf.values import Value
from qtool.jsontext import Json, parse_object
from qtool.models.side_files import SideFiles

#: Ten times the largest published vocabulary.
MAX_TOKENS = 4_000_000
#: Small enough that most of what is parsed is freed before the garbage collector visits it.
_WINDOW = 1 << 15
_LONGEST_ITEM = 1 << 19
_LONG_LIST = re.compile(rb'"(vocab|merges)"\s*:\s*([\[{])\s*(.)', re.DOTALL)
#: By the first character of a list's items, everything up to the last comma between two of them.
_WHOLE_ENTRIES = re.compile(rb"(.*\d)\s*,", re.DOTALL)
_WHOLE_ITEMS = {
    b"[": re.compile(rb"(.*\])\s*,", re.DOTALL),
    b'"': re.compile(rb'(.*")\s*,', re.DOTALL),
}


class StoredVocabulary:
    """The tokens by number, with their scores or merges, and without the added ones."""

    def __init__(self) -> None:
        self.tokens: list[str] = []
        #: The numbers that no token has. They hold placeholders.
        self.gaps: set[int] = set()
        self.scores: NDArray[np.float32] | None = None
        self.merges: Value | None = None
        #: The types of the tokens, which only `tokenizer.model` states.
        self.types: NDArray[np.int32] | None = None

    def set_numbered(self, batches: Iterable[dict[str, int]]) -> None:
        texts: list[str] = []
        listed = array("q")
        for batch in batches:
            texts += batch
            listed.extend(batch.values())
        numbers = np.array(listed, np.int64)
        if np.array_equal(numbers, np.arange(len(texts))):
            self.tokens = texts
            return
        if not 0 <= numbers.min() <= numbers.max() < MAX_TOKENS:
            raise QtoolError("limit", f"a token's number is not between 0 and {MAX_TOKENS:,}")
        places = np.full(numbers.max() + 1, -1)
        places[numbers] = np.arange(len(texts))
        if np.count_nonzero(places >= 0) < len(texts):
            raise QtoolError("damaged", "the vocabulary gives one number to several tokens")
        self.gaps = set(np.flatnonzero(places < 0).tolist())
        self.tokens = [
            texts[place] if place >= 0 else placeholder(number)
            for number, place in enumerate(places.tolist())
        ]

    def set_scored(self, batches: Iterable[list[list[Any]]]) -> None:
        scores = array("f")
        for text, score in chain.from_iterable(batches):
            self.tokens.append(text)
            scores.append(score)
        self.scores = np.array(scores, np.float32)

    def set_merges(self, batches: Iterable[list[Any]]) -> None:
        """Each merge is a pair, or two texts with a space between them."""
        self.merges = pack_texts(map(_spelled, batches))


def _spelled(merges: list[Any]) -> list[str]:
    if not merges or isinstance(merges[0], str):
        return merges
    spelled = list(map(" ".join, merges))
    if "".join(spelled).count(" ") != len(spelled):
        # No text has such a space by the time it is merged. It is stored as a byte-level one.
        return [f"{left.replace(' ', 'Ġ')} {right.replace(' ', 'Ġ')}" for left, right in merges]
    return spelled


def read_tokenizer_json(folder: SideFiles) -> tuple[Json, StoredVocabulary] | None:
    """The document, with its two long lists emptied, and what was in those."""
    data = folder.data("tokenizer.json")
    if data is None:
        return None
    windows = (data[start : start + _WINDOW] for start in range(0, len(data), _WINDOW))
    vocabulary, rest, start = StoredVocabulary(), b"", 0
    try:
        if (encoding := json.detect_encoding(data)) != "utf-8":
            data = b"".join(map(str.encode, codecs.iterdecode(windows, encoding)))
        while found := _LONG_LIST.search(data, start):
            items = _LongList(data, found)
            if found[1] == b"merges":
                vocabulary.set_merges(items)
            elif found[2] == b"{":
                vocabulary.set_numbered(items)
            else:
                vocabulary.set_scored(items)
            rest, start = rest + data[start : found.start(2)] + b"null", items.end
    except (UnicodeError, json.JSONDecodeError, RecursionError) as error:
        reason = error.msg if isinstance(error, json.JSONDecodeError) else str(error)
        message = f"tokenizer.json is cut off, or is not valid JSON: {reason:.100}"
        raise QtoolError("damaged", message.removesuffix(" at")) from None
    except (TypeError, ValueError, OverflowError) as error:
        raise QtoolError("damaged", f"tokenizer.json has a malformed entry: {error}") from None
    return parse_object(rest + data[start:], "tokenizer.json"), vocabulary


class _LongList:
    """The items of a JSON list or object, parsed some thousands at a time."""

    def __init__(self, data: bytes, found: re.Match[bytes]) -> None:
        self._data, self._opening = data, found[2].decode()
        self._whole = _WHOLE_ENTRIES if found[2] == b"{" else _WHOLE_ITEMS.get(found[3])
        #: Where reading has got to: in the end, just past the closing bracket.
        self.end = found.end(2)

    def __iter__(self) -> Iterator[Any]:
        closing, limit = "}" if self._opening == "{" else "]", self.end + _WINDOW
        while True:
            cut = self._whole and self._whole.match(self._data, self.end, limit)
            # With no comma in sight, this is the list's last item.
            window = self._data[self.end : cut.end(1) if cut else self.end + _LONGEST_ITEM]
            text = self._opening + codecs.getincrementaldecoder("utf-8")().decode(window)
            try:
                items, length = json.JSONDecoder().raw_decode(text + closing if cut else text)
            except json.JSONDecodeError as error:
                if not cut or not error.msg.startswith("Unterminated string"):
                    raise
                limit = self.end + len(text[1 : error.pos].encode())  # the comma was in a token
                continue
            yield items
            if not cut or length <= len(text):
                self.end += len(text[1:length].encode())
                return
            self.end, limit = cut.end(), cut.end() + _WINDOW


def read_vocab_json(folder: SideFiles) -> StoredVocabulary | None:
    """A BPE as older releases store it, in `vocab.json` and `merges.txt`."""
    numbers, merges = folder.json("vocab.json"), folder.text("merges.txt")
    if not numbers:
        return None
    vocabulary = StoredVocabulary()
    vocabulary.set_numbered([numbers])
    if merges is not None:
        lines = merges.split("\n")
        listed = islice(lines, lines[0].startswith("#version"), None)
        vocabulary.set_merges(in_batches(filter(None, listed)))
    return vocabulary


def read_vocab_txt(folder: SideFiles) -> StoredVocabulary | None:
    """A WordPiece vocabulary as older releases store it, with a token on each line."""
    text = folder.text("vocab.txt")
    if text is None:
        return None
    vocabulary, lines = StoredVocabulary(), text.removesuffix("\n").split("\n")
    vocabulary.set_numbered([{line.rstrip(): number for number, line in enumerate(lines)}])
    return vocabulary
