"""A model's tokenizer files. Parsed whole, a large `tokenizer.json` would take some 300 MB."""

import json
import re
from collections.abc import Iterator
from typing import Any

from qtool.errors import QtoolError
from qtool.jsontext import Json, parse_object
from qtool.models.side_files import SideFiles

_TEXT = rb'"(?:[^"\\]++|\\.)*+"'
_ENTRY = _TEXT + rb"\s*+:\s*+\d++"
_MERGE = rb"(?:%s|\[\s*+%s\s*+,\s*+%s\s*+\])" % (_TEXT, _TEXT, _TEXT)


class TokenizerFiles:
    def __init__(self, folder: SideFiles) -> None:
        self.folder = folder
        self.config = folder.json("tokenizer_config.json")
        self._text = text = folder.data("tokenizer.json") or b""
        self._vocabulary = _batches(text, rb'"vocab"\s*:\s*\{', _ENTRY)
        self._merges = _batches(text, rb'"merges"\s*:\s*\[', _MERGE)
        cuts = sorted((b[0].start, b[-1].stop) for b in (self._vocabulary, self._merges) if b)
        edges = [0, *(edge for cut in cuts for edge in cut), len(text)]
        rest = b"".join(
            text[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True)
        )
        #: `tokenizer.json`, with its vocabulary and merges emptied.
        self.document: Json = parse_object(rest, "tokenizer.json") if text else {}

    def vocabulary(self) -> Iterator[tuple[str, int]]:
        if unread := self.document["model"].get("vocab") or self.document["model"].get("merges"):
            raise QtoolError("damaged", f"tokenizer.json has a malformed entry: {unread!r:.60}")
        for batch in self._vocabulary:
            yield from self._parsed(b"{%s}", batch).items()

    def merges(self) -> Iterator[list[str]]:
        for batch in self._merges:
            for merge in self._parsed(b"[%s]", batch):
                yield merge.split(" ") if isinstance(merge, str) else merge

    def _parsed(self, brackets: bytes, batch: slice) -> Any:
        try:
            return json.loads(brackets % self._text[batch].rstrip().removesuffix(b","))
        except ValueError as error:
            raise QtoolError("damaged", f"tokenizer.json is not valid JSON: {error}") from None

    def steps(self, stage: str) -> list[Json]:
        """The normalizers, pre-tokenizers or post-processors, however they are nested."""
        return list(_flattened(self.document.get(stage)))

    def added(self) -> dict[int, Json]:
        """The tokens that `tokenizer.json` matches before it splits the text."""
        return {int(token["id"]): token for token in self.document.get("added_tokens") or ()}

    def added_by_config(self) -> dict[int, Json]:
        older = self.folder.json("added_tokens.json")
        found = {int(number): {"content": text} for text, number in older.items()}
        listed = self.config.get("added_tokens_decoder") or {}
        return found | {int(number): token for number, token in listed.items()}


def _batches(text: bytes, opening: bytes, item: bytes) -> list[slice]:
    """Where the items of one long list or object are, a few thousand at a time."""
    found, batches = re.search(opening, text), []
    batch = re.compile(rb"(?:\s*+%s\s*+,?){1,8192}+" % item)
    while found and (found := batch.match(text, found.end())):
        batches.append(slice(*found.span()))
    return batches


def _flattened(step: Json | None) -> Iterator[Json]:
    if step and step["type"] == "Sequence":
        (listed,) = (value for value in step.values() if isinstance(value, list))
        for inner in listed:
            yield from _flattened(inner)
    elif step:
        yield step
