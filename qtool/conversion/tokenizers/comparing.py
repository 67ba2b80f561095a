"""The ways in which two tokenizers give other token ids, stop elsewhere or lay out a chat."""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qtool.conversion.tokenizers.description import (
    BYTE_LEVEL,
    BYTE_OF,
    NORMAL,
    SENTENCEPIECE,
    SPACE,
    UNIGRAM,
    UNREADABLE,
    UNUSED,
    USER_DEFINED,
    WORDPIECE,
    TokenizerDescription,
)
from qtool.conversion.tokenizers.from_keys import needs_phi3_name
from qtool.conversion.tokenizers.splitting import BY_NAME, cut_alike
from qtool.conversion.tokenizers.templates import render, variables_used
from qtool.errors import Finding, counted, listing

_PLACEHOLDER = re.compile(r"\[PAD\d+\]|<dummy\d+>")
_PREFIXES = {
    "never": "nowhere",
    "first": "before the text",
    "always": "before the text and after added tokens",
    "unconditional": "before the text and after added tokens, even beside another",
}


class TokenizerDifference(NamedTuple):
    code: str
    message: str
    #: A habit of llama.cpp that published models meet too, or a difference that is not certain.
    is_mild: bool = False


def compare(a: TokenizerDescription, b: TokenizerDescription) -> list[Finding]:
    """A difference that changes the output is an error. A habit of llama.cpp is a warning."""
    return [
        Finding(found.code, "warning" if found.is_mild else "error", found.message)
        for found in TokenizerComparison(a, b, "A", "B").differences()
    ]


def unreached_words(description: TokenizerDescription) -> list[int]:
    """The tokens that a text gets only under `ignore_merges`."""
    if description.merges is None:
        return []
    unreached = (description.merge_outcome.pieces > 1) & (description.types == NORMAL)
    return [n for n in np.flatnonzero(unreached).tolist() if _is_word(description, n)]


def _is_word(description: TokenizerDescription, number: int) -> bool:
    """Whether a pre-tokenizer could cut out this token's text, which must be whole characters."""
    text = description.tokens[number]
    if description.kind != BYTE_LEVEL:
        return True
    try:
        word = bytes(map(BYTE_OF.__getitem__, text)).decode()
    except (KeyError, UnicodeDecodeError):
        return False
    return not re.search(r"[A-Za-z0-9][\]>|]", word)  # as in reserved tokens, which are cut there


def misordered(ranks: NDArray[Any], scores: NDArray[Any], among: NDArray[np.bool_]) -> list[int]:
    """The tokens whose score is not below that of the token which the merges make before them."""
    numbers = np.flatnonzero(among)
    numbers = numbers[np.argsort(ranks[numbers], kind="stable")]
    later, earlier = numbers[1:], numbers[:-1]
    is_tied = ranks[later] == ranks[earlier]
    is_right = np.where(is_tied, scores[later] == scores[earlier], scores[later] < scores[earlier])
    return [int(number) for number in later[~is_right]]


class TokenizerComparison:
    """`a_name` and `b_name` are what the messages call the two."""

    def __init__(
        self, a: TokenizerDescription, b: TokenizerDescription, a_name: str, b_name: str
    ) -> None:
        self.a, self.b, self._names = a, b, (a_name, b_name)
        self._shared = min(len(a.tokens), len(b.tokens))
        #: Where a folder is held against a GGUF file, the folder's tokenizer and the file's.
        self._across = None if a.is_gguf == b.is_gguf else (b, a) if a.is_gguf else (a, b)

    def differences(self, splitting: bool = True) -> Iterator[TokenizerDifference]:
        a, b = self.a, self.b
        if UNREADABLE in (a.kind, b.kind):
            broken = a if a.kind == UNREADABLE else b
            message = f"the tokenizer of {self._name(broken)} is unreadable"
            reason = broken.faults[0].message
            yield TokenizerDifference("tokenizer", f"{message}: {reason}", is_mild=broken is a)
            return
        if a.kind != b.kind:
            yield self._differs("the tokenizer", a.kind, b.kind)
        else:
            vocabulary = list(self._vocabulary())
            yield from vocabulary
            if all(found.is_mild for found in vocabulary):
                yield from self._added_tokens()
                yield from self._merges()
            yield from self._splitting() if splitting else ()
            yield from self._normalizing()
            yield from self._spaces()
            yield from self._stripping()
        yield from self._tokens_around()
        yield from self._stops()
        yield from self.templates()

    def _name(self, side: TokenizerDescription) -> str:
        return self._names[side is not self.a]

    def _differs(
        self, what: str, *values: str, code: str = "tokenizer", is_mild: bool = False
    ) -> TokenizerDifference:
        in_a, in_b = values
        message = f"{what} is {in_a} in {self._names[0]}, but {in_b} in {self._names[1]}"
        return TokenizerDifference(code, message, is_mild)

    def _habit(self, message: str) -> TokenizerDifference:
        return TokenizerDifference("tokenizer", message, is_mild=True)

    def _vocabulary(self) -> Iterator[TokenizerDifference]:
        a, b, shared = self.a, self.b, self._shared
        differing = list(range(shared, max(len(a.tokens), len(b.tokens))))
        if self._across:  # a GGUF file leaves out an added token for which there is no row
            folder = self._across[0]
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
            yield self._differs(what, in_a, in_b, is_mild=is_mild)

    def _added_tokens(self) -> Iterator[TokenizerDifference]:
        a, b, shared = self.a, self.b, self._shared
        by_name = a.stops_by_name() if a.is_gguf or b.is_gguf else set()
        for number in np.flatnonzero(a.is_added[:shared] != b.is_added[:shared]).tolist():
            added = a if a.is_added[number] else b
            text = added.tokens[number]
            if added.is_gguf and added.kind == SENTENCEPIECE and SPACE in text:
                message = (
                    f"llama.cpp prints the token {added.named(number)} with {SPACE} for spaces"
                )
                yield TokenizerDifference("tokenizer", f"{message} in {self._name(added)}")
                return
            # Runs of white space come out alike, whether they are matched whole or merged.
            is_harmless = number in by_name or not text.strip() or len(text) == 1
            if not is_harmless and _text(a, number) and _text(b, number):
                ways = ("matched whole" if side is added else "an ordinary one" for side in (a, b))
                yield self._differs(f"the token {added.named(number)}", *ways)
                return
        if a.kind in (UNIGRAM, WORDPIECE) and a.roles.get("unk") != b.roles.get("unk"):
            unknown = (s.named(s.roles["unk"]) if "unk" in s.roles else "absent" for s in (a, b))
            yield self._differs("the token for unknown text", *unknown)

    def _merges(self) -> Iterator[TokenizerDifference]:
        a, b, shared = self.a, self.b, self._shared
        ordinary = (a.types[:shared] == NORMAL) & (b.types[:shared] == NORMAL)
        if a.kind == UNIGRAM and a.scores is not None and b.scores is not None:
            is_close = np.isclose(a.scores[:shared], b.scores[:shared], rtol=1e-6, equal_nan=True)
            for number in np.flatnonzero(ordinary & ~is_close)[:1]:
                what = f"the score of the token {a.named(number)}"
                yield self._differs(what, f"{a.scores[number]:g}", f"{b.scores[number]:g}")
        elif a.merges is not None and b.merges is not None and a.merges.data == b.merges.data:
            return
        elif all(side.merges is not None or side.scores is not None for side in (a, b)):
            yield from self._order_of_merging(ordinary)
        elif (a.merges is None) != (b.merges is None):
            found = ("absent" if side.merges is None else "present" for side in (a, b))
            yield self._differs("the list of merges", *found, is_mild=a.pre_tokenizer == "kimi-k2")

    def _order_of_merging(self, ordinary: NDArray[np.bool_]) -> Iterator[TokenizerDifference]:
        a, b, shared = self.a, self.b, self._shared
        among = ordinary & (np.fromiter(map(len, a.tokens), np.int32, shared) > 1)
        # Under scores any two pieces that make a token are joined, so none is left at two.
        pieces = [s.merge_outcome.pieces[:shared] for s in (a, b) if s.merges is not None]
        if pieces:
            is_lost = pieces[0] == 2 if len(pieces) == 1 else (pieces[0] == 1) != (pieces[1] == 1)
            if len(lost := np.flatnonzero(among & is_lost)):
                is_in_a = a.merges is None or a.merge_outcome.pieces[lost[0]] == 1
                ways = ["made from two others", "out of the merges' reach"]
                what = f"the merges differ for {counted(len(lost), 'token')}: {a.named(lost[0])}"
                yield self._differs(what, *(ways if is_in_a else reversed(ways)))
                return
            among &= pieces[0] == 1
        ranks, scores = -_scores(a)[:shared], _scores(b)[:shared]
        if not (wrong := misordered(ranks, scores, among)):
            return
        # Published models rank runs of spaces differently in their two tokenizer files, and give
        # a few tokens equal scores, which no list of merges can express.
        among[[n for n, text in enumerate(a.tokens[:shared]) if not text.strip(SPACE)]] = False
        for values in (ranks, scores):
            _, group, sizes = np.unique(values[among], return_inverse=True, return_counts=True)
            if 2 * len(sizes) > len(group):
                among[among] = sizes[group] == 1
        serious = misordered(ranks, scores, among)
        message = f"the merges come in another order in {self._names[1]} than in {self._names[0]}"
        message += f", starting with the one that makes {a.named((serious or wrong)[0])}"
        yield TokenizerDifference("tokenizer", message, is_mild=not serious)

    def _splitting(self) -> Iterator[TokenizerDifference]:
        a, b = self.a, self.b
        in_a, in_b = a.rules.patterns, b.rules.patterns
        if in_a is None or in_b is None:
            known = [side for side in (a, b) if side.is_gguf or side.pre_tokenizer]
            if len(known) == 2 and a.pre_tokenizer != b.pre_tokenizer:
                yield self._differs("the pre-tokenizer", _splitter(a), _splitter(b))
        elif not cut_alike(in_a, in_b, a.tokens):
            yield self._differs("the pre-tokenizer", _splitter(a), _splitter(b))
        elif a.rules.ignores_merges != b.rules.ignores_merges and (words := unreached_words(a)):
            what = f"no merge reaches the token {a.named(words[0])}, and ignore_merges"
            yield self._differs(what, *("on" if s.rules.ignores_merges else "off" for s in (a, b)))

    def _normalizing(self) -> Iterator[TokenizerDifference]:
        a, b = self.a, self.b
        in_a, in_b = _normalizers(a), _normalizers(b)
        if self._across and "NFC" in in_a + in_b:
            yield self._habit("llama.cpp skips the normalizer NFC, so give it text in that form")
            in_a, in_b = ([name for name in names if name != "NFC"] for names in (in_a, in_b))
        if in_a != in_b:
            shown = (f"{', '.join(names):.200}" or "none" for names in (in_a, in_b))
            yield self._differs("the normalizer", *shown)
        elif a.rules.charsmap != b.rules.charsmap:
            yield self._differs("the normalizer's precompiled_charsmap", "one table", "another")
        for side, other in ((a, b), (b, a)):
            for option in side.rules.options:
                if option not in other.rules.options:
                    message = f"the tokenizer has {option} in {self._name(side)}"
                    yield TokenizerDifference("tokenizer", f"{message}, unlike {self._name(other)}")

    def _spaces(self) -> Iterator[TokenizerDifference]:
        a, b = self.a, self.b
        if a.rules.patterns is None or b.rules.patterns is None:
            return
        prefixes = a.rules.space_prefix, b.rules.space_prefix
        if prefixes[0] != prefixes[1] and self._across and "never" not in prefixes:
            yield self._habit(
                "llama.cpp adds a space after each special token, and before a text that starts "
                "with one already"
            )
        elif prefixes[0] != prefixes[1]:
            yield self._differs("a space prefix", *(f"put {_PREFIXES[p]}" for p in prefixes))
        if a.rules.collapses_spaces != b.rules.collapses_spaces:
            ways = ("made one" if side.rules.collapses_spaces else "kept" for side in (a, b))
            yield self._differs("a run of spaces", *ways)
        elif a.rules.splits_at_spaces != b.rules.splits_at_spaces:
            marked = (n for n, text in enumerate(a.tokens) if text.rfind(SPACE) > 0)
            if spanning := [number for number in marked if a.types[number] == NORMAL]:
                ways = ("cut at its spaces" if s.rules.splits_at_spaces else "kept" for s in (a, b))
                yield self._differs(f"the token {a.named(spanning[0])}", *ways)

    def _stripping(self) -> Iterator[TokenizerDifference]:
        a, b = self.a, self.b
        differing = {n for n in (a.lstrip ^ b.lstrip) | (a.rstrip ^ b.rstrip) if n < self._shared}
        if a.rules.collapses_spaces or a.kind == WORDPIECE:
            return  # the spaces are dropped anyway
        if self._across:
            folder, file = self._across
            serious = file.rstrip
            if needs_phi3_name(folder, folder.rstrip):  # which also strips after </s>
                serious = file.rstrip - {folder.known_names["</s>"]} or folder.rstrip
            if differing and not differing & serious:
                texts = listing(folder.tokens[number] for number in sorted(differing))
                yield self._habit(f"llama.cpp treats white space beside {texts} differently")
            differing &= serious
        for number in sorted(differing)[:1]:
            ways = (_swallowed(side, number) for side in (a, b))
            found = self._differs(f"white space beside the token {a.named(number)}", *ways)
            if a.is_gguf or b.is_gguf:
                reason = "llama.cpp drops it after added tokens if general.name has 'phi-3' in it"
                found = found._replace(message=f"{found.message}; {reason}")
            yield found

    def _tokens_around(self) -> Iterator[TokenizerDifference]:
        a, b = self.a, self.b
        folder, file = self._across or (None, None)
        if a.before != b.before:
            is_gemma4 = file and file.kind == SENTENCEPIECE and file.merges is not None
            if folder and is_gemma4 and not folder.before:
                yield self._habit("llama.cpp puts BOS before every text for Gemma 4")
            else:
                what = "what is put before a text (BOS)"
                yield self._differs(what, _tokens(a, a.before), _tokens(b, b.before))
        if a.after != b.after:
            if folder and file and folder.generates and not file.after:
                yield self._habit(
                    f"the GGUF file does not end every text with {_tokens(folder, folder.after)}, "
                    "as the folder's tokenizer does: llama.cpp cannot generate after an EOS"
                )
            else:
                what = "what is put after a text (EOS)"
                yield self._differs(what, _tokens(a, a.after), _tokens(b, b.after))

    def _stops(self) -> Iterator[TokenizerDifference]:
        a, b = self.a, self.b
        if not (a.generates and b.generates):
            return
        stops = []
        for side in (a, b):
            found = set(side.effective_stops)
            if a.is_gguf or b.is_gguf:  # the names that only some builds know do not count
                found = found.intersection(side.stops) | side.stops_by_name(surely=True)
            rows = len(self._across[1].tokens) if self._across else len(side.tokens)
            stops.append({n for n in found if n < rows and side.types[n] != UNUSED})
        if differing := stops[0] ^ stops[1]:
            number = min(differing)
            stopping, other = (a, b) if number in stops[0] else (b, a)
            shown = _tokens(a, a.effective_stops), _tokens(b, b.effective_stops)
            message = (
                f"the stop token {stopping.named(number)} of {self._name(stopping)} does not "
                f"stop {self._name(other)}; {self._names[0]} stops at {shown[0]}, "
                f"and {self._names[1]} at {shown[1]}"
            )
            # A folder made from a GGUF file stops where the file did, so at known names too.
            is_mild = differing <= stops[1] & b.stops_by_name()
            yield TokenizerDifference("stop_tokens", message, is_mild)

    def templates(self) -> Iterator[TokenizerDifference]:
        a, b, code = self.a, self.b, "chat_template"
        in_a, in_b = a.templates.get("default"), b.templates.get("default")
        if in_a is None or in_b is None:
            if in_a != in_b:
                found = ("absent", "present") if in_a is None else ("present", "absent")
                is_mild = in_a is None or not a.generates
                yield self._differs("the chat template", *found, code=code, is_mild=is_mild)
            return
        if in_a == in_b and variables_used(a) == variables_used(b):
            return
        renderings = render(a), render(b)
        if not any(renderings[0].texts):
            message = f"the chat templates differ, and that of {self._names[0]} cannot be rendered"
            yield TokenizerDifference(code, message, is_mild=True)
            return
        for one, other in zip(renderings[0].texts, renderings[1].texts or [None], strict=False):
            if one is not None and one != other:
                agreeing = takewhile(bool, map(str.__eq__, one, other or ""))
                start = max(sum(agreeing) - 20, 0)
                shown = repr(one[start : start + 70]), repr((other or "")[start : start + 70])
                what = "the chat template's text for a plain conversation"
                in_b = "not to be had" if other is None else shown[1]
                yield self._differs(what, shown[0], in_b, code=code)
                return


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


def _scores(side: TokenizerDescription) -> NDArray[np.float64]:
    """Of two pairs, the one whose token has the higher score is joined first."""
    if side.merges is not None:
        return -side.merge_outcome.ranks.astype(np.float64)
    assert side.scores is not None
    return side.scores.astype(np.float64)


def _splitter(side: TokenizerDescription) -> str:
    if side.pre_tokenizer in BY_NAME or side.rules.patterns is None:
        return f"{side.pre_tokenizer!r:.60}"
    return f"{' then '.join(side.rules.patterns):.300}" or "none"


def _normalizers(side: TokenizerDescription) -> list[str]:
    return [*side.rules.normalizers, *(["Precompiled"] if side.rules.charsmap else [])]


def _swallowed(side: TokenizerDescription, number: int) -> str:
    sides = ["before it"] * (number in side.lstrip) + ["after it"] * (number in side.rstrip)
    return f"dropped {' and '.join(sides)}" if sides else "kept"


def _tokens(side: TokenizerDescription, numbers: tuple[int, ...] | list[int]) -> str:
    more = ", and more" if len(numbers) > 8 else ""
    return ", ".join(map(side.named, numbers[:8])) + more or "nothing"
