"""Differences in the tokens themselves, and in which of them are matched whole."""

import re
from collections.abc import Iterator

import numpy as np

from qtool.conversion.tokenizers.comparing.sides import Sides, TokenizerDifference
from qtool.conversion.tokenizers.description import (
    SENTENCEPIECE,
    SPACE,
    UNIGRAM,
    USER_DEFINED,
    WORDPIECE,
    TokenizerDescription,
)
from qtool.errors import counted

_PLACEHOLDER = re.compile(r"▁?\[PAD\d+\]|<dummy\d+>")


def token_differences(sides: Sides) -> Iterator[TokenizerDifference]:
    a, b, shared = sides.a, sides.b, sides.shared
    differing = list(range(shared, max(len(a.tokens), len(b.tokens))))
    if sides.across:  # a GGUF file leaves out an added token for which there is no row
        folder = sides.across.folder
        differing = [n for n in differing if not (folder.has(n) and folder.is_added[n])]
    pairs = enumerate(zip(a.tokens, b.tokens, strict=False))
    differing[:0] = [number for number, (one, other) in pairs if one != other]
    differing = [n for n in differing if _meaning(a, n) != _meaning(b, n)]
    if differing:
        first, count = differing[0], counted(len(differing), "token")
        in_a, in_b = (f"{t!r:.60}" if (t := _text(s, first)) else "absent" for s in (a, b))
        # llama.cpp's converter loses XLM-RoBERTa's <mask>, which no embedded text has.
        is_mild = not a.generates and differing == [a.roles.get("mask")]
        what = f"the vocabulary differs in {count}: token {first}"
        yield sides.differs(what, in_a, in_b, is_mild=is_mild)


def added_token_differences(sides: Sides) -> Iterator[TokenizerDifference]:
    a, b, shared = sides.a, sides.b, sides.shared
    by_name = a.stops_by_name() if a.is_gguf or b.is_gguf else set()
    for number in np.flatnonzero(a.is_added[:shared] != b.is_added[:shared]).tolist():
        added = a if a.is_added[number] else b
        text = added.tokens[number]
        if added.is_gguf and added.kind == SENTENCEPIECE and SPACE in text:
            message = f"llama.cpp prints the token {added.named(number)} with {SPACE} for spaces"
            yield TokenizerDifference("tokenizer", f"{message} in {sides.name(added)}")
            return
        # Runs of white space come out alike, whether they are matched whole or merged.
        is_harmless = number in by_name or not text.strip() or len(text) == 1
        if not is_harmless and _text(a, number) and _text(b, number):
            ways = ("matched whole" if side is added else "an ordinary one" for side in (a, b))
            yield sides.differs(f"the token {added.named(number)}", *ways)
            return
    if a.kind in (UNIGRAM, WORDPIECE) and a.roles.get("unk") != b.roles.get("unk"):
        unknown = (s.named(s.roles["unk"]) if "unk" in s.roles else "absent" for s in (a, b))
        yield sides.differs("the token for unknown text", *unknown)


def _text(side: TokenizerDescription, number: int) -> str | None:
    """A token's text; None for a row that no token uses."""
    if not side.has(number) or _PLACEHOLDER.fullmatch(side.tokens[number]):
        return None
    return side.tokens[number]


def _meaning(side: TokenizerDescription, number: int) -> str | None:
    """The same for all spellings of a token. An added one may have spaces for SentencePiece's."""
    text = _text(side, number)
    if text and (side.kind in (SENTENCEPIECE, UNIGRAM) or side.types[number] == USER_DEFINED):
        return text.replace(SPACE, " ")
    return text
