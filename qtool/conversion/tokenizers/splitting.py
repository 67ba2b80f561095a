"""Which of llama.cpp's ways of splitting text is the one that a `tokenizer.json` describes."""

from typing import NamedTuple

from qtool.conversion.tokenizers.files import TokenizerFiles
from qtool.errors import QtoolError
from qtool.jsontext import Json

SPACE = "▁"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _by_letters(digits: str, letters: str = r"\p{L}", marks: str = "") -> str:
    return rf"{_SUFFIX}|{_LEAD}{letters}+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class PreTokenizer(NamedTuple):
    name: str  # for `tokenizer.ggml.pre`
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    #: Whether a piece that is in the vocabulary is taken whole. None: it makes no difference.
    whole_words: bool | None = False
    #: Tells apart names that llama.cpp treats alike, so that the usual one is written.
    only_with_nfc: bool = False


PRE_TOKENIZERS = (
    PreTokenizer("olmo", (_GPT2,), only_with_nfc=True),
    PreTokenizer("gpt-2", (_GPT2,)),
    PreTokenizer("smollm", (_DIGIT, _GPT2)),
    PreTokenizer("llama-bpe", (_by_letters(r"\p{N}{1,3}"),), whole_words=True),
    PreTokenizer("dbrx", (_by_letters(r"\p{N}{1,3}"),)),
    PreTokenizer("qwen2", (_by_letters(_DIGIT),)),
    PreTokenizer("qwen35", (_by_letters(_DIGIT, r"[\p{L}\p{M}]", r"\p{M}"),)),
    PreTokenizer("tekken", (_by_case(_DIGIT),), whole_words=True),
    PreTokenizer("gpt-4o", (_by_case(r"\p{N}{1,3}", f"{_SUFFIX}?"),), whole_words=None),
    PreTokenizer(
        "deepseek-coder",
        (
            r"[\r\n]",
            r"\s?\p{L}+",
            r"\s?\p{P}+",
            "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
            _DIGIT,
        ),
    ),
)


def byte_level_name(files: TokenizerFiles) -> str:
    """`tokenizer.ggml.pre` for a byte-level BPE."""
    normalizers = {step["type"] for step in files.steps("normalizer")}
    patterns = tuple(p for step in files.steps("pre_tokenizer") for p in _patterns(step))
    whole_words = bool(files.document["model"].get("ignore_merges"))
    for known in PRE_TOKENIZERS:
        fits = known.patterns == patterns and known.whole_words in (None, whole_words)
        if fits and (normalizers == {"NFC"} or not (normalizers or known.only_with_nfc)):
            return known.name
    raise unknown(files)


def _patterns(step: Json) -> list[str | None]:
    """What a step cuts by; None if llama.cpp has nothing like it."""
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return [_GPT2] if step.get("use_regex", True) else []
    if step["type"] == "Digits" and step.get("individual_digits"):
        return [_DIGIT]
    # Keeping the matches alone is the same as isolating them, if they cover all text.
    how = step.get("behavior"), bool(step.get("invert"))
    pattern = step.get("pattern", {}).get("Regex", "").replace("\r", r"\r").replace("\n", r"\n")
    if how[0] == "Isolated" or (how == ("Removed", True) and pattern.endswith(r"|\s+")):
        return [pattern]
    return [None]


def has_space_prefix(files: TokenizerFiles, trusted: bool) -> bool:
    """Whether a BPE in SentencePiece's manner puts a space before the text."""
    prefix = replaces = False
    for step in files.steps("normalizer") + files.steps("pre_tokenizer"):
        kind, on_spaces = step["type"], step.get("pattern") == {"String": " "}
        if kind == "Prepend" and step.get("prepend") == SPACE:
            prefix = True
        elif kind == "Replace" and on_spaces and step.get("content") == SPACE:
            replaces = True
        elif kind == "Metaspace" and step.get("replacement") == SPACE and not step.get("split"):
            replaces = True
            prefix |= step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True)
        elif not (trusted or (kind == "Split" and on_spaces and replaces)):  # none are left by then
            raise unknown(files)
    if not replaces and not trusted:
        raise unknown(files)
    return prefix


def unknown(files: TokenizerFiles) -> QtoolError:
    steps = [
        step["type"] for stage in ("normalizer", "pre_tokenizer") for step in files.steps(stage)
    ]
    return QtoolError(
        "unknown_tokenizer",
        f"the pre-tokenizer in tokenizer.json ({', '.join(steps) or 'none'}) is not one that qtool "
        "knows, and under a wrong name llama.cpp would tokenize wrongly; if you know its name "
        "there, add --set tokenizer.ggml.pre=NAME",
    )
