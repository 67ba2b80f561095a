"""llama.cpp's pre-tokenizers for byte-level BPE, each with the patterns that it stands for."""

import re
import unicodedata
from typing import NamedTuple

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT, DIGITS, _THREE_DIGITS = r"\p{N}", r"\p{N}+", r"\p{N}{1,3}"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _by_letters(digits: str, letters: str = r"\p{L}", marks: str = "") -> str:
    return rf"{_SUFFIX}|{_LEAD}{letters}+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


QWEN2, QWEN35 = _by_letters(DIGIT), _by_letters(DIGIT, r"[\p{L}\p{M}]", r"\p{M}")
_LLAMA3 = _by_letters(_THREE_DIGITS)
TEKKEN, GPT4O = _by_case(DIGIT), _by_case(_THREE_DIGITS, f"{_SUFFIX}?")
_UPPER_BUT_HAN, _LOWER_BUT_HAN = (rf"{each[:-1]}&&[^\p{{Han}}]]" for each in (_UPPER, _LOWER))
KIMI_ALTERNATIVES = (
    r"[\p{Han}]+",
    f"{_LEAD}{_UPPER_BUT_HAN}*{_LOWER_BUT_HAN}+{_SUFFIX}?",
    f"{_LEAD}{_UPPER_BUT_HAN}+{_LOWER_BUT_HAN}*{_SUFFIX}?",
    _THREE_DIGITS,
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    *_SPACES.split("|"),
)
KIMI = "|".join(KIMI_ALTERNATIVES)
_YOUTU = (
    "[\uac00-\ud7a3\u3131-\u318e]+"
    "|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+"
    "|[\u3105-\u312f]+|[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    _by_case(DIGIT, f"{_SUFFIX}?"),
)
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, DIGIT)
_CASED_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134"
    "\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee"
    "\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf"
    "\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f"
    "\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK2 = (
    r"[\r\n]",
    rf"\s?[{_CASED_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _CJK,
    DIGITS,
)
_DEEPSEEK3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)
#: Other ways in which published patterns say the same thing.
_SPELLINGS = {
    "\r": r"\r",
    "\n": r"\n",
    "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": _SUFFIX,
    "'(?i:[sdmt]|ll|ve|re)": _SUFFIX,
    rf"{_LEAD}+\p{{L}}": rf"{_LEAD}\p{{L}}",
    r"\p{N}]++[": r"\p{N}]+[",
    r"\p{N}{1}": DIGIT,
    r"|\s*[\r\n]|": r"|\s*[\r\n]+|",
}


class PreTokenizer(NamedTuple):
    #: The values of `tokenizer.ggml.pre` for it. qtool writes the first.
    names: str
    patterns: tuple[str, ...]
    #: Whether a piece that is in the vocabulary is taken whole.
    ignores_merges: bool = False
    #: Whether BOS is added unless a key says otherwise.
    adds_bos: bool = False
    #: Whether the family's tokenizers normalize to NFC.
    has_nfc: bool = False
    #: The start of the `model_type` for which this name is the usual one among its equals.
    family: str = ""
    #: False if b9222 has no such name or gives it another meaning.
    suits_every_build: bool = True

    @property
    def name(self) -> str:
        return self.names.split()[0]


PRE_TOKENIZERS = (
    PreTokenizer(
        "gpt-2 phi-2 jina-es jina-de gigachat jina-v2-es jina-v2-de a.x-4.0 mellum jina-v1-en "
        "jina-v2-code jais trillion granite-docling exaone4",
        (GPT2,),
    ),
    PreTokenizer("olmo mpt", (GPT2,), has_nfc=True),
    PreTokenizer("modern-bert", (GPT2,), has_nfc=True, family="modernbert"),
    PreTokenizer("roberta-bpe", (GPT2,), family="roberta"),
    PreTokenizer(
        "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2", (DIGIT, GPT2)
    ),
    PreTokenizer(
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano",
        (_LLAMA3,),
        ignores_merges=True,
        adds_bos=True,
    ),
    PreTokenizer("dbrx smaug-bpe chatglm-bpe", (_LLAMA3,)),
    PreTokenizer("lfm2", (_LLAMA3,), ignores_merges=True, adds_bos=True, family="lfm"),
    PreTokenizer(
        "glm4 glm5", (_LLAMA3,), ignores_merges=True, family="glm", suits_every_build=False
    ),
    PreTokenizer("qwen2 deepseek-r1-qwen", (QWEN2,), has_nfc=True),
    PreTokenizer(
        "stablelm2 kormo f2llmv2 domyn-edge megrez hunyuan grok-2 bailingmoe bailingmoe2 llada-moe",
        (QWEN2,),
        family="stablelm",
    ),
    PreTokenizer("solar-open", (QWEN2,), family="solar_open"),
    PreTokenizer("qwen35", (QWEN35,), has_nfc=True),
    PreTokenizer(
        "tekken pixtral nemotron-3.5-embed", (TEKKEN,), ignores_merges=True, adds_bos=True
    ),
    PreTokenizer("gpt-4o llama4 kanana2 talkie", (GPT4O,)),
    PreTokenizer("minimax-m2", (GPT4O,), has_nfc=True, family="minimax"),
    PreTokenizer("kimi-k2", (KIMI,)),
    PreTokenizer("youtu", _YOUTU, ignores_merges=True),
    PreTokenizer("deepseek-coder", _DEEPSEEK_CODER),
    PreTokenizer("deepseek-llm", _DEEPSEEK2),
    PreTokenizer("deepseek-v3 hunyuan-dense joyai-llm hy_v4", _DEEPSEEK3),
)
BY_NAME = {name: row for row in PRE_TOKENIZERS for name in row.names.split()}
#: llama.cpp's names for vocabularies that are spelled as SentencePiece's, but have merges.
WITH_SPACE_MARKS = frozenset(
    ("gemma4", "granite-embed-multi-311m", "mmbert", "sarvam-moe", "domyn-small")
)
#: The rest of llama.cpp's names, whose rules qtool does not know.
OTHER_NAMES = frozenset(
    (
        *("default", "afmoe", "bloom", "chameleon", "cohere2moe", "exaone-moe", "falcon", "flint"),
        *("gpt3-finnish", "granite-embed-multi-97m", "inkling2", "jais-2", "k2-horizon"),
        *("laguna", "minicpm5", "poro-chat", "seed-coder", "soprano", "spark2_5", "superbpe"),
        *("tekken-num3", "tiny_aya", "ufakzeka", "viking", "whitespace", "zonos3"),
    )
)
_NUMBER = re.compile("[0-9]{2}")


def usual_spelling(pattern: str) -> str:
    for other, usual in _SPELLINGS.items():
        pattern = pattern.replace(other, usual)
    return pattern


def cut_alike(a: tuple[str, ...], b: tuple[str, ...], tokens: list[str]) -> bool:
    """Whether two lists of patterns give the same token ids with this vocabulary."""
    if {a[-1:], b[-1:]} == {(DIGIT,), (DIGITS,)} and not any(map(_NUMBER.search, tokens)):
        a, b = a[:-1], b[:-1]  # digits stay apart anyway, since no token has two
    # Editors normalize the letters in DeepSeek's patterns, so both forms are published.
    return [unicodedata.normalize("NFC", p) for p in a] == [
        unicodedata.normalize("NFC", p) for p in b
    ]


def candidates(
    patterns: tuple[str, ...], tokens: list[str], model_type: str, ignores_merges: bool, nfc: bool
) -> list[PreTokenizer]:
    """The pre-tokenizers with these patterns, the most usual first."""
    found = [
        row
        for row in PRE_TOKENIZERS
        if model_type.startswith(row.family) and cut_alike(row.patterns, patterns, tokens)
    ]
    return sorted(
        found,
        key=lambda row: (not row.family, row.ignores_merges != ignores_merges, row.has_nfc != nfc),
    )
