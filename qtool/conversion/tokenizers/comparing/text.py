"""Differences in what is done to a text before its pieces are looked up, and after."""

from collections.abc import Iterator

from qtool.conversion.tokenizers.comparing.merges import unreached_words
from qtool.conversion.tokenizers.comparing.sides import Sides, TokenizerDifference, habit, listed
from qtool.conversion.tokenizers.description import (
    NORMAL,
    SENTENCEPIECE,
    SPACE,
    WORDPIECE,
    TokenizerDescription,
)
from qtool.conversion.tokenizers.from_keys import needs_phi3_name
from qtool.conversion.tokenizers.splitting import BY_NAME, cut_alike
from qtool.errors import listing

_PREFIXES = {
    "never": "nowhere",
    "first": "before the text",
    "always": "before the text and after added tokens",
    "unconditional": "before the text and after added tokens, even beside another",
}


def splitting_differences(sides: Sides) -> Iterator[TokenizerDifference]:
    a, b = sides.a, sides.b
    in_a, in_b = a.rules.patterns, b.rules.patterns
    if in_a is None or in_b is None:
        known = [side for side in (a, b) if side.is_gguf or side.pre_tokenizer]
        if len(known) == 2 and a.pre_tokenizer != b.pre_tokenizer:
            yield sides.differs("the pre-tokenizer", _splitter(a), _splitter(b))
    elif not cut_alike(in_a, in_b, a.tokens):
        # Saving SmolLM's tokenizer again loses a step that transformers leaves out anyway.
        is_saved_again = in_a[a.keeps_digits :] == in_b[b.keeps_digits :]
        is_mild = is_saved_again and not sides.across
        yield sides.differs("the pre-tokenizer", _splitter(a), _splitter(b), is_mild=is_mild)
    elif a.rules.ignores_merges != b.rules.ignores_merges and (words := unreached_words(a)):
        what = f"no merge reaches the token {a.named(words[0])}, and ignore_merges"
        yield sides.differs(what, *("on" if s.rules.ignores_merges else "off" for s in (a, b)))


def normalizer_differences(sides: Sides) -> Iterator[TokenizerDifference]:
    a, b = sides.a, sides.b
    in_a, in_b = _normalizers(a), _normalizers(b)
    if sides.across and "NFC" in in_a + in_b:
        yield habit("llama.cpp skips the normalizer NFC, so give it text in that form")
        in_a, in_b = ([name for name in names if name != "NFC"] for names in (in_a, in_b))
    if in_a != in_b:
        shown = (f"{', '.join(names):.200}" or "none" for names in (in_a, in_b))
        yield sides.differs("the normalizer", *shown)
    elif a.rules.charsmap != b.rules.charsmap:
        yield sides.differs("the normalizer's precompiled_charsmap", "one table", "another")
    for side, other in ((a, b), (b, a)):
        for option in side.rules.options:
            if option not in other.rules.options:
                message = f"the tokenizer has {option} in {sides.name(side)}"
                yield TokenizerDifference("tokenizer", f"{message}, unlike {sides.name(other)}")


def space_differences(sides: Sides) -> Iterator[TokenizerDifference]:
    a, b = sides.a, sides.b
    if a.rules.patterns is None or b.rules.patterns is None:
        return
    prefixes = a.rules.space_prefix, b.rules.space_prefix
    if prefixes[0] != prefixes[1] and sides.across and "never" not in prefixes:
        yield habit(
            "llama.cpp adds a space after each special token, and before a text that starts "
            "with one already"
        )
    elif prefixes[0] != prefixes[1]:
        yield sides.differs("a space prefix", *(f"put {_PREFIXES[p]}" for p in prefixes))
    if a.rules.collapses_spaces != b.rules.collapses_spaces:
        ways = ("made one" if side.rules.collapses_spaces else "kept" for side in (a, b))
        yield sides.differs("a run of spaces", *ways)
    elif a.rules.splits_at_spaces != b.rules.splits_at_spaces:
        marked = (n for n, text in enumerate(a.tokens) if text.rfind(SPACE) > 0)
        if spanning := [number for number in marked if a.types[number] == NORMAL]:
            ways = ("cut at its spaces" if s.rules.splits_at_spaces else "kept" for s in (a, b))
            yield sides.differs(f"the token {a.named(spanning[0])}", *ways)


def stripping_differences(sides: Sides) -> Iterator[TokenizerDifference]:
    a, b = sides.a, sides.b
    differing = {n for n in (a.lstrip ^ b.lstrip) | (a.rstrip ^ b.rstrip) if n < sides.shared}
    if a.rules.collapses_spaces or a.kind == WORDPIECE:
        return  # the spaces are dropped anyway
    if sides.across:
        folder, file = sides.across
        serious = file.rstrip
        if needs_phi3_name(folder, folder.rstrip):  # which also strips after </s>
            serious = file.rstrip - {folder.known_names["</s>"]} or folder.rstrip
        if differing and not differing & serious:
            texts = listing(folder.tokens[number] for number in sorted(differing))
            yield habit(f"llama.cpp treats white space beside {texts} differently")
        differing &= serious
    for number in sorted(differing)[:1]:
        ways = (_swallowed(side, number) for side in (a, b))
        found = sides.differs(f"white space beside the token {a.named(number)}", *ways)
        if a.is_gguf or b.is_gguf:
            reason = "llama.cpp drops it after added tokens if general.name has 'phi-3' in it"
            found = found._replace(message=f"{found.message}; {reason}")
        yield found


def bos_and_eos_differences(sides: Sides) -> Iterator[TokenizerDifference]:
    a, b = sides.a, sides.b
    folder, file = sides.across or (None, None)
    if a.before != b.before:
        is_gemma4 = file and file.kind == SENTENCEPIECE and file.merges is not None
        if folder and is_gemma4 and not folder.before:
            yield habit("llama.cpp puts BOS before every text for Gemma 4")
        else:
            what = "what is put before a text (BOS)"
            yield sides.differs(what, listed(a, a.before), listed(b, b.before))
    if a.after != b.after:
        if folder and file and folder.generates and not file.after:
            yield habit(
                f"the GGUF file does not end every text with {listed(folder, folder.after)}, "
                "as the folder's tokenizer does: llama.cpp cannot generate after an EOS"
            )
        else:
            what = "what is put after a text (EOS)"
            yield sides.differs(what, listed(a, a.after), listed(b, b.after))


def _splitter(side: TokenizerDescription) -> str:
    if side.pre_tokenizer in BY_NAME or side.rules.patterns is None:
        return f"{side.pre_tokenizer!r:.60}"
    return f"{' then '.join(side.rules.patterns):.300}" or "none"


def _normalizers(side: TokenizerDescription) -> list[str]:
    return [*side.rules.normalizers, *(["Precompiled"] if side.rules.charsmap else [])]


def _swallowed(side: TokenizerDescription, number: int) -> str:
    sides = ["before it"] * (number in side.lstrip) + ["after it"] * (number in side.rstrip)
    return f"dropped {' and '.join(sides)}" if sides else "kept"
