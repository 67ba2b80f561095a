"""transformers' tokenizer classes, which rebuild the pipeline whatever `tokenizer.json` says.

They keep its vocabulary, merges and, mostly, its post-processor. This follows transformers 5.27.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from qtool.conversion.tokenizers.description import (
    BYTE_LEVEL,
    SENTENCEPIECE,
    SPACE,
    UNIGRAM,
    WORDPIECE,
)
from qtool.conversion.tokenizers.pipeline import (
    BERT_SPLITTING,
    byte_level_step,
    metaspace_step,
    replace_step,
    sequence_step,
    split_step,
    steps,
)
from qtool.conversion.tokenizers.splitting import QWEN2, QWEN35
from qtool.jsontext import Json

_NFC, _DIGITS = {"type": "NFC"}, {"type": "Digits", "individual_digits": True}
_BPE, _BPE_WITH_BYTES = {"type": "BPE"}, {"type": "BPE", "byte_fallback": True}


def _llama(settings: Json, document: Json) -> Json:
    scheme = "always" if settings.get("legacy") else "first"
    scheme = "never" if settings.get("add_prefix_space") is False else scheme
    return {"pre_tokenizer": metaspace_step(scheme, split=False), "model": _BPE_WITH_BYTES}


def _gemma(settings: Json, document: Json) -> Json:
    return {"normalizer": replace_step(" ", SPACE), "model": _BPE_WITH_BYTES}


def _byte_level(settings: Json, document: Json) -> Json:
    step = byte_level_step(True, bool(settings.get("add_prefix_space")))
    return {"pre_tokenizer": step, "model": _BPE}


def _gpt2(settings: Json, document: Json) -> Json:
    """SmolLM and StarCoder name this class, which drops the step that sets their digits apart.

    They were trained with that step, so here alone qtool follows the file and not transformers.
    """
    built = _byte_level(settings, document)
    if sets_digits_apart(document):
        built["pre_tokenizer"] = sequence_step("pretokenizers", _DIGITS, built["pre_tokenizer"])
    return built


def sets_digits_apart(document: Json) -> bool:
    found = steps(document, "pre_tokenizer")
    return len(found) == 2 and found[0] == _DIGITS and found[1]["type"] == "ByteLevel"


def _neox(settings: Json, document: Json) -> Json:
    return _byte_level(settings, document) | {"normalizer": _NFC}


def _qwen(pattern: str, settings: Json, document: Json) -> Json:
    last = byte_level_step(False, bool(settings.get("add_prefix_space")))
    splitting = sequence_step("pretokenizers", split_step(pattern), last)
    return {"normalizer": _NFC, "pre_tokenizer": splitting, "model": _BPE}


def _bert(settings: Json, document: Json) -> Json:
    normalizer = {
        "type": "BertNormalizer",
        "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
        "strip_accents": settings.get("strip_accents"),
        "lowercase": settings.get("do_lower_case", True),
    }
    model = {"type": WORDPIECE}
    return {"normalizer": normalizer, "pre_tokenizer": {"type": BERT_SPLITTING}, "model": model}


def _xlm_roberta(settings: Json, document: Json) -> Json:
    kept = [step for step in steps(document, "normalizer") if step["type"] == "Precompiled"]
    marking = metaspace_step("always" if settings.get("add_prefix_space", True) else "never", True)
    return {
        "normalizer": kept[0] if kept else None,
        "pre_tokenizer": sequence_step("pretokenizers", {"type": "WhitespaceSplit"}, marking),
        "model": {"type": UNIGRAM, "unk_id": 3},
    }


class TokenizerClass(NamedTuple):
    kind: str
    #: From `tokenizer_config.json` and `tokenizer.json` to the normalizer, pre-tokenizer and model.
    build: Callable[[Json, Json], Json]
    #: The special tokens that it has unless `tokenizer_config.json` names others.
    defaults: dict[str, str]
    #: The `model_type`s that get it if no class is named.
    model_types: tuple[str, ...] = ()
    #: The roles of the tokens that it puts before and after a text. None: as the files say.
    around: tuple[str, ...] | None = None


_END = "<|endoftext|>"
_QWEN_TOKENS = {"unk": _END, "eos": _END, "pad": _END}
_GPT2_TOKENS = {"bos": _END, "eos": _END, "unk": _END}
_ROBERTA_TOKENS = {"bos": "<s>", "eos": "</s>", "unk": "<unk>", "sep": "</s>", "pad": "<pad>"}
_ROBERTA_TOKENS |= {"cls": "<s>", "mask": "<mask>"}
_BERT = TokenizerClass(
    WORDPIECE,
    _bert,
    {role: f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")},
    ("bert", "distilbert", "electra", "nomic_bert"),
    around=("cls", "sep"),
)
_CLASSES = {
    "LlamaTokenizer": TokenizerClass(
        SENTENCEPIECE, _llama, {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
    ),
    "GemmaTokenizer": TokenizerClass(
        SENTENCEPIECE,
        _gemma,
        {role: f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
        ("gemma", "gemma2", "gemma3", "gemma3_text", "gemma3n", "gemma3n_text"),
    ),
    "Qwen2Tokenizer": TokenizerClass(
        BYTE_LEVEL,
        partial(_qwen, QWEN2),
        _QWEN_TOKENS,
        (
            *("qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl"),
            *("qwen3", "qwen3_moe", "qwen3_next", "qwen3_vl", "qwen3_vl_moe"),
        ),
    ),
    "Qwen3_5Tokenizer": TokenizerClass(
        BYTE_LEVEL,
        partial(_qwen, QWEN35),
        _QWEN_TOKENS,
        ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp"),
    ),
    "GPT2Tokenizer": TokenizerClass(
        BYTE_LEVEL, _gpt2, _GPT2_TOKENS, ("gpt2", "gpt_neo", "gptj", "opt", "phi", "starcoder2")
    ),
    "GPTNeoXTokenizer": TokenizerClass(
        BYTE_LEVEL,
        _neox,
        _GPT2_TOKENS | {"pad": "<|padding|>"},
        ("gpt_neox", "olmo", "olmoe", "mamba", "mamba2", "mpt"),
        around=(),
    ),
    "RobertaTokenizer": TokenizerClass(
        BYTE_LEVEL, _byte_level, _ROBERTA_TOKENS, ("roberta", "bart"), around=("cls", "sep")
    ),
    "BertTokenizer": _BERT,
    "DistilBertTokenizer": _BERT,
    "XLMRobertaTokenizer": TokenizerClass(
        UNIGRAM, _xlm_roberta, _ROBERTA_TOKENS, ("xlm-roberta",), around=("bos", "eos")
    ),
}
#: These get their own class, whichever the folder names.
_OVERRULING = ("qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp")
#: These get `tokenizer.json` as it is, whichever class the folder names.
_WITHOUT_CLASS = (
    *("mistral", "mistral3", "mixtral", "ministral", "ministral3", "pixtral"),
    *("glm", "glm4", "glm4_moe", "glm4_moe_lite", "glm4v", "glm4v_moe"),
    *("granite", "granitemoe", "granitemoehybrid", "granitemoeshared", "gpt_bigcode"),
    *("olmo2", "olmo3", "olmo_hybrid", "flex_olmo", "stablelm", "xlm-roberta-xl"),
    *("phi3", "phimoe", "minimax_m2", "modernbert", "nemotron", "jamba", "smolvlm"),
    *("ernie4_5", "ernie4_5_moe", "llava", "llava_next"),
)


def class_of(config: Json, settings: Json) -> TokenizerClass | None:
    """The class that `AutoTokenizer` picks; None if it takes `tokenizer.json` as it is."""
    model_type = config.get("model_type")
    named = settings.get("tokenizer_class") or config.get("tokenizer_class")
    # A folder that brings code of its own is not overruled.
    is_overruled = not settings.get("auto_map")
    if is_overruled and model_type in _WITHOUT_CLASS:
        return None
    if named and not (is_overruled and model_type in _OVERRULING):
        return _CLASSES.get(named.removesuffix("Fast"))
    return next((found for found in _CLASSES.values() if model_type in found.model_types), None)
