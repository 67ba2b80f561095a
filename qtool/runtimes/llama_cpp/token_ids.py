"""Whether llama.cpp gives a GGUF file the token ids that transformers gives the reference."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any

from qtool.errors import Finding, Severity
from qtool.runtimes.llama_cpp.programs import LlamaCppModel
from qtool.runtimes.tasks.base import ModelSetup

PROGRAM = "llama-tokenize"

#: Pre-tokenizers differ on digits, contractions, runs of spaces, line ends and changes of case.
_AWKWARD_TEXT = (
    "It's 1234567.89, and THEY'LL pay $3,000 (or 42%) by 2031-07-04!?\n\n"
    "def parseHTTPRequest(x_1):\n    if x_1 >= 100:\n\t\treturn {'a': [1, 22, 333]}  # why   not\n"
    "path/to/file.txt \n \n https://example.org/a?b=c\r\n"
    "Caf\u00e9 na\u00efve Stra\u00dfe \u00bd \ufb01n \u041f\u0440\u0438\u0432\u0435\u0442 "
    "\u4f60\u597d\uff0c\u4e16\u754c \u3053\u3093\u306b\u3061\u306f \U0001f642 end."
)
_CONVERSATION = [
    {"role": "user", "content": "What is 17 + 25?"},
    {"role": "assistant", "content": "It is 42."},
    {"role": "user", "content": "Thanks! And in words?"},
]
_TOKENS_SHOWN = 4


def token_ids(model: LlamaCppModel, text: str, *, bare: bool = False) -> list[int]:
    """Special tokens in the text are parsed. If `bare`, none is added before or after it."""
    options = ["--ids", "--no-escape", *(["--no-bos"] if bare else [])]
    output = model.run(PROGRAM, "-f", model.text_file(text), *options)
    if not (listed := re.search(rb"^\[(\d+(, \d+)*)?\]", output, re.MULTILINE)):
        raise model.failure(PROGRAM, "gave no token ids")
    ids: list[int] = json.loads(listed[0])
    return ids


def adds_bos(model: LlamaCppModel) -> bool:
    return token_ids(model, "a")[:1] != token_ids(model, "a", bare=True)[:1]


def tokenizer_findings(model: LlamaCppModel, setup: ModelSetup, text: str) -> list[Finding]:
    """Differences on the text, on awkward text, and on a conversation.

    No file can stop llama.cpp from treating the spaces beside special tokens in its own way, or
    from skipping Unicode normalization. What only those habits explain is a warning.
    """
    return [
        Finding("tokenizer", severity, f"llama.cpp tokenizes {what} differently: {difference}")
        for severity, what, difference in _differences(model, setup, text)
    ]


def _differences(
    model: LlamaCppModel, setup: ModelSetup, text: str
) -> Iterator[tuple[Severity, str, str]]:
    tokenizer, by_file = setup.tokenizer, _encoder_of_file(setup)

    def difference_on(sample: str) -> str:
        theirs, ours = token_ids(model, sample), tokenizer.encode(sample)
        if theirs == by_file(sample):
            return ""
        if _only_appends(tokenizer) and ours[-1:] == [tokenizer.eos_token_id] != theirs[-1:]:
            ours.pop()  # llama-tokenize appends EOS only where it also prepends BOS
        return _first_difference(theirs, ours, tokenizer)

    added = {number: str(token) for number, token in tokenizer.added_tokens_decoder.items()}
    special = {number: token for number, token in added.items() if token.strip()}
    plain = unicodedata.normalize("NFC", text)
    for token in special.values():
        plain = plain.replace(token, "")
    if found := difference_on(plain.strip()):
        yield "error", "the text", found
    elif plain.strip() != text.strip() and (found := difference_on(text.strip())):
        yield "warning", "the text's special tokens or combining marks", found
    elif found := difference_on(_AWKWARD_TEXT):
        yield "error", "awkward text", found
    if conversation := _rendered_conversation(tokenizer):
        theirs = token_ids(model, conversation, bare=True)
        ours = tokenizer.encode(conversation, add_special_tokens=False)
        if found := _first_difference(theirs, ours, tokenizer):
            is_habit = [*filter(special.get, theirs)] == [*filter(special.get, ours)]
            yield "warning" if is_habit else "error", "a conversation", found


def _encoder_of_file(setup: ModelSetup) -> Callable[[str], list[int] | None]:
    """Encodes by `tokenizer.json` as it is, with the tokens that transformers puts around a text.

    transformers rebuilds some tokenizers by their class, and so drops steps that the model was
    trained with, such as SmolLM2's splitting of digits. A file that keeps them is right too.
    """
    import tokenizers

    try:
        stored = tokenizers.Tokenizer.from_str(setup.tokenizer_json or "")
    except Exception:  # there is none, or transformers has taken another file in its place
        return lambda text: None
    stored.no_truncation()
    stored.no_padding()
    framed, bare = (setup.tokenizer.encode("a", add_special_tokens=add) for add in (True, False))
    start = framed.index(bare[0]) if bare and bare[0] in framed else 0
    before, after = framed[:start], framed[start + len(bare) :]
    return lambda text: [*before, *stored.encode(text, add_special_tokens=False).ids, *after]


def _only_appends(tokenizer: Any) -> bool:
    """Whether the tokenizer adds one token after a text, and none before it."""
    return bool(tokenizer.encode("a")[:-1] == tokenizer.encode("a", add_special_tokens=False))


def _rendered_conversation(tokenizer: Any) -> str:
    """By the reference's template, which transformers renders in Jinja's sandbox."""
    try:
        return str(
            tokenizer.apply_chat_template(_CONVERSATION, tokenize=False, add_generation_prompt=True)
        )
    except Exception:  # there is no template, or it refuses this conversation in its own way
        return ""


def _first_difference(theirs: list[int], ours: list[int], tokenizer: Any) -> str:
    """In words; empty if the ids are equal."""
    if theirs == ours:
        return ""
    pairs = enumerate(zip(theirs, ours, strict=False))
    at = next((n for n, (a, b) in pairs if a != b), min(len(theirs), len(ours)))

    def shown(ids: list[int]) -> str:
        known = [min(number, len(tokenizer) - 1) for number in ids[at : at + _TOKENS_SHOWN]]
        return f"{ids[at : at + _TOKENS_SHOWN]} ({tokenizer.decode(known)!r})"

    return f"from token {at:,} on it gives {shown(theirs)}, and the reference {shown(ours)}"
