"""What a tokenizer does: a folder's as transformers runs it, or a GGUF file's as llama.cpp does."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from qtool.conversion.tokenizers.by_name import (
    PHI3_NEEDED,
    STOP_NAMES,
    never_stopping,
    stops_by_name,
)
from qtool.conversion.tokenizers.merging import MergeOutcome, run_merges
from qtool.errors import Finding
from qtool.formats.gguf.values import Value

#: The kinds that qtool converts. A description can be of any other kind too.
BYTE_LEVEL, SENTENCEPIECE = "byte-level BPE", "SentencePiece BPE"
WORDPIECE, UNIGRAM = "WordPiece", "Unigram"
UNREADABLE = "unreadable"

#: GGUF's types of token. Control tokens are transformers' special ones; user-defined tokens are
#: its other added ones.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
#: How SentencePiece spells a space.
SPACE = "▁"

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
#: The characters that a byte-level vocabulary spells bytes with.
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
BYTE_OF |= {chr(256 + n): byte for n, byte in enumerate(_UNPRINTABLE)}
#: The bytes that can occur in UTF-8, but for the one that ends a text in C.
TEXT_BYTES = (*range(1, 0xC0), *range(0xC2, 0xF5))

#: Where a space is put. `first`: before the text, unless it starts with one. `always`: so also
#: after each added token. `unconditional`: in all those places, even if there is a space already.
SpacePrefix = Literal["never", "first", "always", "unconditional"]


@dataclass(frozen=True)
class TextRules:
    """What is done to a text before it is looked up in the vocabulary."""

    normalizers: tuple[str, ...] = ()
    #: SentencePiece's compiled normalizer.
    charsmap: bytes = b""
    #: Each cuts the pieces that the one before it left. None if qtool does not know them.
    patterns: tuple[str, ...] | None = ()
    space_prefix: SpacePrefix = "never"
    splits_at_spaces: bool = False
    collapses_spaces: bool = False
    #: Whether a piece that is in the vocabulary is taken whole, without merges.
    ignores_merges: bool = False
    #: Whatever else changes the token ids, in words. GGUF can express none of it.
    options: tuple[str, ...] = ()


@dataclass(frozen=True)
class TokenizerSummary:
    kind: str
    tokens: int
    pre_tokenizer: str | None
    adds_bos: bool
    adds_eos: bool
    stop_tokens: list[str]
    chat_template: bool


@dataclass(eq=False)
class TokenizerDescription:
    kind: str
    is_gguf: bool
    #: By number, spelled as in `tokenizer.json`. A number that is not used has a placeholder.
    tokens: list[str] = field(default_factory=list, repr=False)
    types: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    scores: NDArray[np.float32] | None = None
    #: Packed as GGUF stores them, which takes a sixth of the memory of a list.
    merges: Value | None = field(default=None, repr=False)
    rules: TextRules = field(default_factory=TextRules)
    #: llama.cpp's name for the patterns, if it has one.
    pre_tokenizer: str | None = None
    #: Whether the first of the patterns is one that transformers' class leaves out, as for SmolLM.
    keeps_digits: bool = False
    #: The numbers of the tokens in the roles `bos`, `eos`, `unk`, `sep`, `pad` and `mask`.
    roles: dict[str, int] = field(default_factory=dict)
    #: The tokens that are put before a text, and after it.
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    #: The tokens that swallow the white space on their left, and on their right.
    lstrip: frozenset[int] = frozenset()
    rstrip: frozenset[int] = frozenset()
    #: False for an embedder or a classifier, to which stop tokens mean nothing.
    generates: bool = True
    #: The stop tokens that the files state. llama.cpp adds those that it knows by name.
    stops: tuple[int, ...] = ()
    #: By name; the usual one is `default`.
    templates: dict[str, str] = field(default_factory=dict)
    #: The values of `bos_token` and the like in a template.
    template_variables: dict[str, str] = field(default_factory=dict)
    #: What was found to be wrong in reading it.
    faults: list[Finding] = field(default_factory=list)

    @property
    def summary(self) -> TokenizerSummary:
        stops = self.effective_stops if self.generates else []
        return TokenizerSummary(
            kind=self.kind,
            tokens=int(np.count_nonzero(self.types != UNUSED)),
            pre_tokenizer=self.pre_tokenizer,
            adds_bos=bool(self.before),
            adds_eos=bool(self.after),
            stop_tokens=[self.tokens[number] for number in stops],
            chat_template="default" in self.templates,
        )

    def numbers(self, texts: Iterable[str]) -> dict[str, int]:
        """The numbers of those texts that are tokens."""
        return numbers_in(self.tokens, texts)

    def named(self, number: int) -> str:
        """A token as messages show it."""
        return f"{self.tokens[number]!r:.60} ({number})" if self.has(number) else str(number)

    def has(self, number: int) -> bool:
        return 0 <= number < len(self.tokens)

    @cached_property
    def is_added(self) -> NDArray[np.bool_]:
        """For each token, whether it is matched whole before the text is split."""
        return np.isin(self.types, (UNKNOWN, CONTROL, USER_DEFINED))

    @cached_property
    def known_names(self) -> dict[str, int]:
        """The numbers of the tokens whose names mean something to llama.cpp."""
        return self.numbers(STOP_NAMES | PHI3_NEEDED)

    def stops_by_name(self, surely: bool = False) -> set[int]:
        return {self.known_names[name] for name in stops_by_name(self.known_names, surely)}

    @cached_property
    def effective_stops(self) -> list[int]:
        """The tokens at which the runtime stops."""
        stops = [number for number in self.stops if self.has(number)]
        if self.is_gguf:
            never = never_stopping(self.known_names)
            stops = [number for number in stops if self.tokens[number] not in never]
            stops += sorted(self.stops_by_name())
        return list(dict.fromkeys(stops))

    @cached_property
    def merge_outcome(self) -> MergeOutcome:
        assert self.merges is not None
        return run_merges(self.tokens, self.merges)


def numbers_in(tokens: list[str], texts: Iterable[str]) -> dict[str, int]:
    wanted = frozenset(texts)
    return {text: number for number, text in enumerate(tokens) if text in wanted}


def placeholder(number: int) -> str:
    """The text for a row of the embedding that no token uses, as llama.cpp's converter has it."""
    return f"[PAD{number}]"
