"""A GGUF file's tokenizer as the files from which transformers builds the same one."""

import base64
import json
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

import qtool.conversion.tokenizers.keys as names
from qtool.conversion.sampling import sampling_settings
from qtool.conversion.tokenizers.by_name import GEMMA4_PARSED, INFILL_NAMES
from qtool.conversion.tokenizers.description import (
    BYTE_LEVEL,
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
from qtool.conversion.tokenizers.from_keys import describe_keys, listed_tokens, usual_lstrip
from qtool.conversion.tokenizers.merging import merge_pairs
from qtool.conversion.tokenizers.pipeline import (
    BERT_SPLITTING,
    LOWERCASE,
    STRIP_ACCENTS,
    byte_level_step,
    metaspace_step,
    replace_step,
    sequence_step,
    split_step,
)
from qtool.conversion.tokenizers.splitting import BY_NAME, GPT2
from qtool.errors import Finding
from qtool.formats.gguf.values import Keys
from qtool.jsontext import Json


def tokenizer_files(keys: Keys) -> tuple[dict[str, bytes], Json, list[Finding]]:
    """The tokenizer's files by name, and its entries for `config.json`.

    What keeps transformers from giving llama.cpp's token ids is an error among the findings.
    """
    description = describe_keys(keys)
    if description is None:
        return {}, {}, [Finding("tokenizer", "warning", "the file has no tokenizer")]
    findings = list(description.faults)
    if description.kind not in (BYTE_LEVEL, SENTENCEPIECE, WORDPIECE, UNIGRAM):
        if description.kind != UNREADABLE:
            message = f"qtool cannot write a tokenizer of the kind {description.kind!r:.40}"
            findings.append(Finding("tokenizer", "error", message))
        return {}, {}, findings
    if description.rules.patterns is None:
        name = f"{description.pre_tokenizer!r:.60}"
        message = f"qtool does not know the rules of the pre-tokenizer {name} in {names.PRE}"
        findings.append(Finding("tokenizer", "error", message))
    writer = _FileWriter(description, keys)
    return writer.files(), writer.config_entries(), findings


class _FileWriter:
    def __init__(self, description: TokenizerDescription, keys: Keys) -> None:
        self._source, self._keys = description, keys
        self._tokens, types = list(description.tokens), description.types
        self._added = np.flatnonzero(description.is_added).tolist()
        # Added tokens get the numbers after the vocabulary in turn, so it must hold any gaps.
        used = int(np.flatnonzero(types != UNUSED).max(initial=0)) + 1
        self._count = int(np.flatnonzero(~description.is_added[:used]).max(initial=0)) + 1
        self._count = max(self._count, description.roles.get("unk", 0) + 1)
        #: Added tokens with spaces, such as Gemma's indents, are matched once those are marked.
        self._respelled: set[int] = set()
        if description.kind == SENTENCEPIECE and description.rules.space_prefix == "never":
            self._respelled = {n for n in self._added if " " in self._tokens[n] and n < self._count}
            self._respelled -= set(np.flatnonzero(types != USER_DEFINED).tolist())
            for number in self._respelled:
                self._tokens[number] = self._tokens[number].replace(" ", SPACE)
        #: A role that llama.cpp gives to an ordinary token would make that token a special one.
        self._roles = {r: n for r, n in description.roles.items() if description.is_added[n]}

    def _flag(self, key: str, default: Any = None) -> Any:
        return self._keys[key].plain if key in self._keys else default

    def files(self) -> dict[str, bytes]:
        source, settings = self._source, self._settings()
        files = {"tokenizer.json": self._tokenizer_json()}
        if list(source.templates) == ["default"]:
            files["chat_template.jinja"] = source.templates["default"].encode()
        elif source.templates:
            listed = source.templates.items()
            settings["chat_template"] = [{"name": name, "template": text} for name, text in listed]
        files["tokenizer_config.json"] = _document(settings)
        if source.generates:
            generation = self.config_entries() | sampling_settings(self._keys)
            files["generation_config.json"] = _document(generation)
        return files

    def config_entries(self) -> Json:
        source = self._source
        entries: Json = {
            f"{role}_token_id": self._roles.get(role) for role in ("bos", "eos", "pad")
        }
        if source.generates:
            stops = self._stops()
            entries["eos_token_id"] = stops if len(stops) > 1 else next(iter(stops), None)
        return entries

    def _stops(self) -> list[int]:
        """Those in the keys, and those known by name that the model may have been meant to use."""
        source = self._source
        template = source.templates.get("default", "")
        keys_are_full = len(source.stops) == len(names.STOP_KEYS)

        def is_meant(number: int) -> bool:
            text = source.tokens[number]
            is_end = source.is_added[number] and text not in INFILL_NAMES
            return is_end and (keys_are_full or text in template)

        return [n for n in source.effective_stops if n in source.stops or is_meant(n)]

    def _settings(self) -> Json:
        source = self._source
        settings: Json = {"tokenizer_class": "PreTrainedTokenizerFast"}
        roles = dict(self._roles)
        if source.before and source.after and not source.generates:
            roles["cls"] = source.before[0]
        if source.kind == WORDPIECE:
            settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
        # A null keeps a class that transformers insists on from adding a default of its own.
        settings |= dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token"))
        settings |= {f"{role}_token": self._tokens[number] for role, number in roles.items()}
        cleans = self._flag(names.CLEAN_SPACES, False) is True
        return settings | {"clean_up_tokenization_spaces": cleans}

    def _tokenizer_json(self) -> bytes:
        """The two long lists are written a batch at a time."""
        source = self._source
        builders = {
            BYTE_LEVEL: self._byte_level,
            SENTENCEPIECE: self._sentencepiece,
            WORDPIECE: self._wordpiece,
            UNIGRAM: self._unigram,
        }
        document: Json = {"version": "1.0", "truncation": None, "padding": None}
        document |= {"added_tokens": list(self._added_tokens()), **builders[source.kind]()}
        document["post_processor"] = self._post_processor()
        document["model"] = document.pop("model")
        parts = [json.dumps(document, ensure_ascii=False).removesuffix("}}").encode()]
        tokens = islice(self._tokens, self._count)
        if source.kind == UNIGRAM:
            assert source.scores is not None
            scored = zip(tokens, source.scores.tolist(), strict=False)
            parts += [b', "vocab": [', *_items(scored, list), b"]"]
        else:
            numbered = zip(tokens, range(self._count), strict=True)
            parts += [b', "vocab": {', *_items(numbered, dict), b"}"]
        if source.kind in (BYTE_LEVEL, SENTENCEPIECE):
            parts += [b', "merges": [', *_items(self._merges(), list), b"]"]
        return b"".join([*parts, b"}}\n"])

    def _added_tokens(self) -> Iterator[Json]:
        source = self._source
        is_listed = names.LSTRIP in self._keys
        lstrip = listed_tokens(self._keys, names.LSTRIP) if is_listed else usual_lstrip(source)
        rstrip = listed_tokens(self._keys, names.RSTRIP) or source.rstrip
        for number in self._added:
            text = self._tokens[number]
            yield {
                "id": number,
                "content": text,
                "single_word": False,
                "lstrip": number in lstrip,
                "rstrip": number in rstrip,
                "normalized": number in self._respelled,
                "special": bool(source.types[number] != USER_DEFINED) or text in GEMMA4_PARSED,
            }

    def _post_processor(self) -> Json:
        source, tokens = self._source, self._tokens
        between = source.after
        if self._flag(names.ADD_SEP) and source.kind != WORDPIECE and "sep" in source.roles:
            between += (source.roles["sep"],)
        second = int(source.kind == WORDPIECE)  # only BERT has a type for the second text

        def special(numbers: tuple[int, ...], type: int = 0) -> list[Json]:
            return [{"SpecialToken": {"id": tokens[n], "type_id": type}} for n in numbers]

        first = [*special(source.before), {"Sequence": {"id": "A", "type_id": 0}}]
        pair = [*first, *special(between or source.before)]
        pair += [{"Sequence": {"id": "B", "type_id": second}}, *special(source.after, second)]
        return {
            "type": "TemplateProcessing",
            "single": first + special(source.after),
            "pair": pair,
            "special_tokens": {
                tokens[number]: {"id": tokens[number], "ids": [number], "tokens": [tokens[number]]}
                for number in (*source.before, *between)
            },
        }

    def _nfc(self, is_usual: bool = False) -> list[Json]:
        return [{"type": "NFC"}] if self._flag(names.NFC_KEY, is_usual) else []

    def _byte_level(self) -> Json:
        source = self._source
        known, patterns = BY_NAME.get(source.pre_tokenizer or ""), source.rules.patterns or (GPT2,)
        ends_as_gpt2 = patterns[-1] == GPT2
        splits = map(split_step, patterns[:-1] if ends_as_gpt2 else patterns)
        return {
            "normalizer": next(iter(self._nfc(bool(known and known.has_nfc))), None),
            "pre_tokenizer": sequence_step("pretokenizers", *splits, byte_level_step(ends_as_gpt2)),
            "decoder": byte_level_step(use_regex=True),
            "model": {"type": "BPE", "ignore_merges": source.rules.ignores_merges},
        }

    def _sentencepiece(self) -> Json:
        normalizers, splitting = self._nfc(), None
        decoders: list[Json] = [
            replace_step(SPACE, " "),
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]
        has_prefix = self._source.rules.space_prefix != "never"
        if has_prefix:
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        if has_prefix and (scheme := self._flag(names.PREPEND_SCHEME)) in ("first", "always"):
            splitting = metaspace_step(scheme, split=False)
        else:
            normalizers += [{"type": "Prepend", "prepend": SPACE}] if has_prefix else []
            normalizers.append(replace_step(" ", SPACE))
        unknown = self._tokens[self._roles["unk"]] if "unk" in self._roles else None
        return {
            "normalizer": sequence_step("normalizers", *normalizers),
            "pre_tokenizer": splitting,
            "decoder": sequence_step("decoders", *decoders),
            "model": {"type": "BPE", "unk_token": unknown, "fuse_unk": True, "byte_fallback": True},
        }

    def _wordpiece(self) -> Json:
        source = self._source
        normalizer = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}
        normalizer["strip_accents"] = STRIP_ACCENTS in source.rules.normalizers
        normalizer["lowercase"] = LOWERCASE in source.rules.normalizers
        model = {"type": WORDPIECE, "unk_token": self._tokens[source.roles.get("unk", 0)]}
        return {
            "normalizer": normalizer,
            "pre_tokenizer": {"type": BERT_SPLITTING},
            "decoder": {"type": WORDPIECE, "prefix": "##", "cleanup": True},
            "model": model | {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
        }

    def _unigram(self) -> Json:
        source, rules = self._source, self._source.rules
        normalizers = self._nfc()
        if rules.charsmap:
            charsmap = base64.b64encode(rules.charsmap).decode()
            normalizers.append({"type": "Precompiled", "precompiled_charsmap": charsmap})
        marking = metaspace_step(rules.space_prefix, split=False)
        splitting = [marking]
        if rules.collapses_spaces and rules.charsmap and rules.space_prefix != "never":
            splitting.insert(0, {"type": "WhitespaceSplit"})
        elif rules.collapses_spaces:
            normalizers.append({"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "})
        return {
            "normalizer": sequence_step("normalizers", *normalizers),
            "pre_tokenizer": sequence_step("pretokenizers", *splitting),
            "decoder": marking,
            "model": {"type": UNIGRAM, "unk_id": source.roles.get("unk"), "byte_fallback": False},
        }

    def _merges(self) -> Iterator[tuple[str, str]]:
        """The file's merges, or for its scores every way of making each token, the best first."""
        source, present = self._source, set(islice(self._tokens, self._count))
        if source.merges is not None:
            # The tokenizers library refuses a merge of absent tokens, which llama.cpp passes over.
            for left, right in merge_pairs(source.merges):
                if left in present and right in present and left + right in present:
                    yield left, right
        elif source.scores is not None:
            # Of equal scores llama.cpp takes the leftmost pair, so a run of spaces grows long.
            spaces = [0 if text.strip(SPACE) else -len(text) for text in self._tokens]
            order = np.lexsort((np.array(spaces), -source.scores))
            for number in order[source.types[order] == NORMAL].tolist():
                text = self._tokens[number]
                for at in range(1, len(text)):
                    if text[:at] in present and text[at:] in present:
                        yield text[:at], text[at:]


def _items(items: Iterable[tuple[Any, Any]], container: type[Any]) -> Iterator[bytes]:
    """The JSON of a long list or dict, without its brackets."""
    remaining, separator = iter(items), b""
    while batch := container(islice(remaining, 16384)):
        yield separator + json.dumps(batch, ensure_ascii=False)[1:-1].encode()
        separator = b",\n"


def _document(content: Json) -> bytes:
    return json.dumps(content, ensure_ascii=False, indent=2).encode() + b"\n"
