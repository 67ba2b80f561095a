"""The normalizers, pre-tokenizers and post-processors of a `tokenizer.json`, by what they do."""

import base64
import json
from collections.abc import Iterator
from dataclasses import replace

from qtool.conversion.tokenizers.description import (
    BYTE_LEVEL,
    SENTENCEPIECE,
    SPACE,
    UNIGRAM,
    WORDPIECE,
    TextRules,
)
from qtool.conversion.tokenizers.splitting import DIGIT, DIGITS, GPT2, usual_spelling
from qtool.jsontext import Json

BERT_SPLITTING = "BertPreTokenizer"
LOWERCASE, STRIP_ACCENTS = "Lowercase", "StripAccents"


def steps(document: Json, stage: str) -> list[Json]:
    """The steps of one stage, however they are nested."""
    return list(_flattened(document.get(stage)))


def _flattened(step: Json | None) -> Iterator[Json]:
    if step and step["type"] == "Sequence":
        (listed,) = (value for value in step.values() if isinstance(value, list))
        for inner in listed:
            yield from _flattened(inner)
    elif step:
        yield step


def kind_of(document: Json) -> str:
    model = document["model"]
    # Old files do not state the type.
    guessed = "BPE" if "merges" in model else UNIGRAM if "unk_id" in model else WORDPIECE
    if (kind := str(model.get("type", guessed))) != "BPE":
        return kind
    found = steps(document, "normalizer") + steps(document, "pre_tokenizer")
    if any(step["type"] == "ByteLevel" for step in found):
        return BYTE_LEVEL
    return SENTENCEPIECE if any(map(_marks_spaces, found)) else kind


def _marks_spaces(step: Json) -> bool:
    if step["type"] == "Replace":
        return bool(step["pattern"] == {"String": " "} and step["content"] == SPACE)
    return bool(step["type"] == "Metaspace" and step["replacement"] == SPACE)


def rules_of(document: Json) -> TextRules:
    kind, model = kind_of(document), document["model"]
    rules = TextRules(
        ignores_merges=bool(model.get("ignore_merges")), options=tuple(_options(document, kind))
    )
    has_spaces = True
    for step in steps(document, "normalizer"):
        rules = _with_normalizer(rules, step, kind)
        has_spaces &= not _marks_spaces(step)
    for step in steps(document, "pre_tokenizer"):
        if has_spaces or step.get("pattern") != {"String": " "} or step.get("invert"):
            rules = _with_pre_tokenizer(rules, step, kind)
        has_spaces &= not _marks_spaces(step)
    if kind == UNIGRAM and has_spaces:
        rules = _with_option(rules, f"spaces that are not spelled {SPACE}")
    return rules


def _options(document: Json, kind: str) -> Iterator[str]:
    model = document["model"]
    usual = {"continuing_subword_prefix": "##"} if kind == WORDPIECE else {}
    for name in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if (model.get(name, usual.get(name)) or None) != usual.get(name):
            yield f"{name} {model[name]!r:.40}"
    if kind == SENTENCEPIECE and not model.get("byte_fallback"):
        yield "no byte_fallback to byte tokens"
    if kind == UNIGRAM and model.get("byte_fallback"):
        yield "byte_fallback"
    if kind == WORDPIECE and not any(
        step["type"] == "BertNormalizer"
        and step.get("clean_text", True)
        and step.get("handle_chinese_chars", True)
        for step in steps(document, "normalizer")
    ):
        yield "no normalizer that drops control characters and sets Chinese characters apart"


def _with_option(rules: TextRules, option: str) -> TextRules:
    return replace(rules, options=(*rules.options, option))


def _with_normalizer(rules: TextRules, step: Json, kind: str) -> TextRules:
    type, has_marks = step["type"], kind in (SENTENCEPIECE, UNIGRAM)
    if has_marks and _marks_spaces(step):
        return rules
    if has_marks and type == "Prepend" and step["prepend"] == SPACE:
        return replace(rules, space_prefix="unconditional")
    if type == "Precompiled":
        return replace(rules, charsmap=base64.b64decode(step["precompiled_charsmap"] or ""))
    if kind == UNIGRAM and step.get("pattern") == {"Regex": " {2,}"}:
        if step["content"] in (" ", SPACE):
            return replace(rules, collapses_spaces=True)
    elif kind == UNIGRAM and type == "Strip":
        return rules  # llama.cpp's habit is to strip both ends if it collapses spaces
    names = [_in_words(step)]
    if type == "BertNormalizer":
        lowercase, strips = step.get("lowercase", True), step.get("strip_accents")
        names = [LOWERCASE] if lowercase else []
        names += [STRIP_ACCENTS] if (lowercase if strips is None else strips) else []
    return replace(rules, normalizers=(*rules.normalizers, *names))


def _with_pre_tokenizer(rules: TextRules, step: Json, kind: str) -> TextRules:
    type = step["type"]
    if kind in (SENTENCEPIECE, UNIGRAM) and _marks_spaces(step):
        rules = replace(rules, splits_at_spaces=bool(step.get("split", True)))
        scheme = step.get("prepend_scheme", "always")
        if step.get("add_prefix_space", True) and rules.space_prefix == "never":
            rules = replace(rules, space_prefix=scheme)
        return rules
    if kind == UNIGRAM and type == "WhitespaceSplit":
        # The usual charsmap has turned all other white space into spaces by then.
        rules = rules if rules.charsmap else _with_option(rules, "cuts at tabs and line ends")
        return replace(rules, collapses_spaces=True)
    if type == "ByteLevel":
        rules = replace(rules, space_prefix="always") if step.get("add_prefix_space") else rules
        if not step.get("use_regex", True):
            return rules
    return replace(rules, patterns=(*(rules.patterns or ()), _pattern(step)))


def _pattern(step: Json) -> str:
    """The regular expression whose matches a step sets apart, or else the step in words."""
    if step["type"] == "ByteLevel":
        return GPT2
    if step["type"] == "Digits":
        return DIGIT if step.get("individual_digits") else DIGITS
    if step["type"] == "Split" and "Regex" in step["pattern"]:
        pattern, behavior = usual_spelling(step["pattern"]["Regex"]), step["behavior"]
        # To keep only the matches is to set them apart, if they cover all text.
        keeps_all = behavior == "Removed" and step.get("invert") and pattern.endswith(r"|\s+")
        if behavior == "Isolated" or keeps_all:
            return pattern
    return _in_words(step)


def _in_words(step: Json) -> str:
    settings = {key: value for key, value in step.items() if key != "type"}
    return f"{step['type']}{json.dumps(settings, sort_keys=True) if settings else ''}"


def tokens_around(document: Json, pair: bool = False) -> list[list[int | str]]:
    """The tokens before and after a text, or before, between and after a pair of texts.

    Each is a number where the post-processor gives one, and else a text.
    """
    found: list[list[int | str]] = [[] for _ in range(3 if pair else 2)]
    for step in steps(document, "post_processor"):
        more: list[list[int | str]] = [[]]
        if step["type"] in ("RobertaProcessing", "BertProcessing"):
            first, last = step["cls"][1], step["sep"][1]
            between = [last, last] if step["type"] == "RobertaProcessing" else [last]
            more = [[first], between, [last]] if pair else [[first], [last]]
        elif step["type"] == "TemplateProcessing":
            for item in step.get("pair" if pair else "single") or ():
                if "SpecialToken" in item:
                    text = item["SpecialToken"]["id"]
                    more[-1] += step.get("special_tokens", {}).get(text, {}).get("ids", [text])
                else:
                    more.append([])
        if len(more) == len(found):
            found[0][:0] = more[0]
            for listed, added in zip(found[1:], more[1:], strict=True):
                listed += added
    return found


def split_step(pattern: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def byte_level_step(use_regex: bool, add_prefix_space: bool = False) -> Json:
    flags = {"add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": use_regex}
    return {"type": "ByteLevel", **flags}


def metaspace_step(scheme: str, split: bool) -> Json:
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": split}


def replace_step(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def sequence_step(key: str, *listed: Json) -> Json:
    """`key` is `normalizers`, `pretokenizers` or `decoders`."""
    return {"type": "Sequence", key: list(listed)}
