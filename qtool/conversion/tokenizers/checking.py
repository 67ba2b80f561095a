"""The faults that one tokenizer has by itself, or beside its model's embedding."""

from collections.abc import Iterator

import numpy as np

from qtool.conversion.tokenizers.description import (
    BYTE_LEVEL,
    NORMAL,
    SENTENCEPIECE,
    SPACE,
    TEXT_BYTES,
    UNREADABLE,
    TokenizerDescription,
)
from qtool.conversion.tokenizers.keys import ADD_EOS, PRE, ROLE_KEYS
from qtool.conversion.tokenizers.packing import last_text, length_of
from qtool.conversion.tokenizers.templates import render
from qtool.errors import Finding, Severity, counted, listing


def check(description: TokenizerDescription, rows: int | None) -> list[Finding]:
    """`rows` are those of the embedding, or None where there is no model, but only a vocabulary."""
    findings = list(description.faults)
    if description.kind == UNREADABLE:
        return findings
    findings += check_merges(description)
    findings += _check_stops(description, rows)
    if rows is not None:
        findings += check_rows(description, rows)
        findings += check_bytes(description)
        findings += _check_use(description)
        findings += _check_template(description)
    return findings


def check_rows(description: TokenizerDescription, rows: int) -> Iterator[Finding]:
    count = len(description.tokens)
    if description.is_gguf and count != rows:
        how = "is cut off: it has" if count < rows else "has"
        message = f"the tokenizer {how} {count:,} tokens for the embedding's {rows:,} rows"
        yield Finding("tokenizer", "error", f"{message}, so llama.cpp cannot load this file")
    elif NORMAL in description.types[rows:]:
        message = f"the tokenizer has more tokens than the embedding's {rows:,} rows"
        yield Finding("tokenizer", "error", f"{message}, so it is not this model's")
    elif len(beyond := np.flatnonzero(description.is_added[rows:])):
        texts = listing(description.tokens[rows + number] for number in beyond)
        message = f"the embedding has no row for the token {texts}, so the model cannot use it"
        yield Finding("tokenizer", "note", message)


def check_bytes(description: TokenizerDescription) -> Iterator[Finding]:
    if not description.is_gguf or description.kind != SENTENCEPIECE:
        return
    # An ASCII character needs no byte token if it is a token itself, and a space is never one.
    spellings = [{f"<0x{byte:02X}>", chr(min(byte, 128))} - {"\x80"} for byte in TEXT_BYTES]
    present = description.numbers(set().union(*spellings)).keys() | {" "}
    if absent := sum(spelling.isdisjoint(present) for spelling in spellings):
        message = f"the tokenizer lacks {counted(absent, 'byte token')} such as <0xE2>"
        yield Finding("tokenizer", "error", f"{message}, so llama.cpp fails on a rare character")


def check_merges(description: TokenizerDescription) -> Iterator[Finding]:
    if description.kind not in (BYTE_LEVEL, SENTENCEPIECE):
        return
    if description.merges is None:
        if description.scores is None and not description.is_gguf:
            message = "the tokenizer has no merges, so transformers cannot load it"
            yield Finding("tokenizer", "error", message)
        return
    tokens, count = description.tokens, length_of(description.merges)
    lengths = np.fromiter(map(len, tokens), np.int32, len(tokens))
    needing = int(np.count_nonzero((lengths > 1) & (description.types == NORMAL)))
    if count < needing // 2 or (needing and not count):
        message = (
            f"the tokenizer has {counted(count, 'merge')} for {needing:,} tokens that need one"
        )
        severity: Severity = "warning" if count else "error"
        yield Finding("tokenizer", severity, f"{message}, so it splits text into small pieces")
    elif not description.is_gguf and count:
        # The last merge makes one of the last tokens, which a cut takes first.
        made = last_text(description.merges).replace(" ", "", 1)
        if not description.numbers([made, made.replace(SPACE, " "), made.replace("Ġ", " ")]):
            message = f"the vocabulary is cut off: it lacks {made!r:.60}, which the merges make"
            yield Finding("tokenizer", "error", f"{message}, so transformers cannot load it")


def _check_stops(description: TokenizerDescription, rows: int | None) -> Iterator[Finding]:
    if not description.generates:
        return
    size = len(description.tokens) if rows is None or description.is_gguf else rows
    for number in description.stops:
        if number >= size:
            message = f"the stop token {description.named(number)} is beyond the vocabulary"
            yield Finding(
                "stop_tokens", "error", f"{message} of {size:,}, so it never stops a text"
            )


def _check_use(description: TokenizerDescription) -> Iterator[Finding]:
    """What llama.cpp loads, but then runs badly."""
    if not description.is_gguf:
        return
    if description.pre_tokenizer == "default":
        message = f"{PRE} names no pre-tokenizer, so llama.cpp may split text in the wrong places"
        yield Finding("tokenizer", "warning", message)
    if not description.generates:
        return
    eos = description.roles.get("eos")
    if description.kind == BYTE_LEVEL and eos == 11 and description.types[eos] == NORMAL:
        message = f"llama.cpp stops at the ordinary token {description.named(eos)}"
        yield Finding(
            "stop_tokens", "warning", f"{message}, unless {ROLE_KEYS['eos']} names another"
        )
    if description.after and description.templates:
        message = f"{ADD_EOS} ends every prompt with EOS, on which llama-completion aborts"
        yield Finding("tokenizer", "warning", message)


def _check_template(description: TokenizerDescription) -> Iterator[Finding]:
    if "default" not in description.templates or not description.generates:
        return
    rendering = render(description)
    if rendering.syntax_error:
        message = f"the chat template is not valid Jinja ({rendering.syntax_error})"
        yield Finding("chat_template", "error", message)
    elif rendering.is_over_limits:
        message = "the chat template takes too much time or memory to render a short conversation"
        yield Finding("chat_template", "warning", message)
    endings, tokens = rendering.turn_endings(), description.tokens
    if not endings or any(
        tokens[n] in text for n in description.effective_stops for text in endings
    ):
        return
    added = (n for n in np.flatnonzero(description.is_added).tolist() if tokens[n].strip())
    if places := [(endings[0].find(tokens[n]), n) for n in added if tokens[n] in endings[0]]:
        message = f"the chat template ends a turn with {description.named(min(places)[1])}"
        yield Finding("stop_tokens", "warning", f"{message}, which is not a stop token")
