"""Notes on the habits of llama.cpp that a written file will meet, and that no key can change.

The habits that show as a difference between two descriptions are in `comparing.py`.
"""

from collections.abc import Iterator

from qtool.conversion.tokenizers.description import WORDPIECE, TokenizerDescription
from qtool.conversion.tokenizers.pipeline import LOWERCASE, STRIP_ACCENTS
from qtool.conversion.tokenizers.splitting import GPT4O, KIMI, TEKKEN
from qtool.conversion.tokenizers.templates import render
from qtool.errors import Finding, listing


def habits(source: TokenizerDescription, written: TokenizerDescription) -> Iterator[Finding]:
    more = sorted(written.stops_by_name() - set(source.stops))
    if more and source.generates:
        texts = listing(written.tokens[number] for number in more)
        yield Finding("stop_tokens", "note", f"llama.cpp also stops at {texts}, known by name")
    if source.generates and written.before and "default" in written.templates:
        prompt = next(filter(None, render(written).texts), None)
        if prompt and not prompt.startswith(written.tokens[written.before[0]]):
            message = "llama.cpp puts BOS before a chat, though the chat template does not"
            yield Finding("chat_template", "note", message)
    if written.rules.patterns in ((TEKKEN,), (GPT4O,)):
        message = "llama.cpp tells capitals from small letters only in ASCII when it splits words"
        yield Finding("tokenizer", "note", message)
    if written.rules.patterns == (KIMI,):
        message = "llama.cpp does not end a word at a capital, and ends one at a combining mark"
        yield Finding("tokenizer", "note", f"{message}, unlike this model's own tokenizer")
    if written.kind == WORDPIECE and written.rules.normalizers != (LOWERCASE, STRIP_ACCENTS):
        message = "the tokenizer keeps capitals or accents, which needs a llama.cpp after b9222"
        yield Finding("tokenizer", "note", f"{message}: older ones drop both")
    elif written.kind == WORDPIECE:
        message = "llama.cpp splits Korean, and words of over 100 letters, unlike transformers"
        yield Finding("tokenizer", "note", message)
