"""The ways in which two tokenizers give other token ids, stop elsewhere or lay out a chat."""

from collections.abc import Iterator

from qtool.conversion.tokenizers.checking import check_bytes
from qtool.conversion.tokenizers.comparing import chat, merges, text, vocabulary
from qtool.conversion.tokenizers.comparing.sides import Sides, TokenizerDifference
from qtool.conversion.tokenizers.description import UNREADABLE, TokenizerDescription
from qtool.errors import Finding


def compare(a: TokenizerDescription, b: TokenizerDescription) -> list[Finding]:
    """A difference that changes the output is an error. A habit of llama.cpp is a warning."""
    findings = [
        Finding(found.code, "warning" if found.is_mild else "error", found.message)
        for found in differences(Sides(a, b))
    ]
    if all(found.severity != "error" for found in findings) and not _stopping_faults(a):
        findings += [f._replace(message=f"in B, {f.message}") for f in _stopping_faults(b)]
    return findings


def _stopping_faults(side: TokenizerDescription) -> list[Finding]:
    """What keeps its runtime from using it at all, however alike the two are otherwise."""
    return [found for found in (*side.faults, *check_bytes(side)) if found.severity == "error"]


def differences(sides: Sides, *, with_splitting: bool = True) -> Iterator[TokenizerDifference]:
    a, b = sides.a, sides.b
    if UNREADABLE in (a.kind, b.kind):
        broken = a if a.kind == UNREADABLE else b
        message = f"the tokenizer of {sides.name(broken)} is unreadable: {broken.faults[0].message}"
        yield TokenizerDifference("tokenizer", message, is_mild=broken is a)
        return
    if a.kind != b.kind:
        yield sides.differs("the tokenizer", a.kind, b.kind)
    else:
        of_tokens = list(vocabulary.token_differences(sides))
        yield from of_tokens
        if all(found.is_mild for found in of_tokens):
            yield from vocabulary.added_token_differences(sides)
            yield from merges.merge_differences(sides)
        if with_splitting:
            yield from text.splitting_differences(sides)
        yield from text.normalizer_differences(sides)
        yield from text.space_differences(sides)
        yield from text.stripping_differences(sides)
    yield from text.bos_and_eos_differences(sides)
    yield from chat.stop_differences(sides)
    yield from chat.template_differences(sides)
