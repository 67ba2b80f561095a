"""A folder's tokenizer, described as transformers runs it."""

import base64
import re
from dataclasses import replace
from typing import Any

from qtool.conversion.tokenizers.added_tokens import AddedTokens
from qtool.conversion.tokenizers.classes import TokenizerClass, class_of, sets_digits_apart
from qtool.conversion.tokenizers.description import (
    BYTE_LEVEL,
    BYTE_OF,
    TEXT_BYTES,
    UNIGRAM,
    UNREADABLE,
    WORDPIECE,
    TokenizerDescription,
)
from qtool.conversion.tokenizers.files import (
    StoredVocabulary,
    read_tokenizer_json,
    read_vocab_json,
    read_vocab_txt,
)
from qtool.conversion.tokenizers.pipeline import (
    kind_of,
    metaspace_step,
    rules_of,
    sequence_step,
    tokens_around,
)
from qtool.conversion.tokenizers.sentencepiece import SentencePiece, read_tokenizer_model
from qtool.conversion.tokenizers.splitting import PreTokenizer, candidates
from qtool.conversion.tokenizers.tiktoken import read_tiktoken
from qtool.errors import Finding, QtoolError
from qtool.jsontext import Json
from qtool.models.side_files import SideFiles

ROLES = ("bos", "eos", "unk", "sep", "pad", "mask")
#: The codes of errors that are about the files' contents, and not about getting at them.
BAD_CONTENTS = ("damaged", "limit", "lfs_pointer", "web_page", "unknown_tokenizer")
#: A key that marks a document which was made up because the folder has no `tokenizer.json`.
_STAND_IN = "stand-in"
_EMBEDDER_FILES = ("modules.json", "1_Pooling/config.json")
_MORE_TEMPLATES = "additional_chat_templates"
_GENERATING = re.compile("CausalLM|LMHeadModel|ConditionalGeneration|ImageTextToText|MultimodalLM")


def describe_folder(files: SideFiles, config: Json) -> TokenizerDescription | None:
    """None if the folder has no tokenizer. Damage is not raised, but is among the `faults`."""
    try:
        found = read_folder(files, config)
    except QtoolError as error:
        if error.code not in BAD_CONTENTS:
            raise
        fault = Finding("damaged", "error", error.message)
        if error.code == "unknown_tokenizer":
            fault = Finding("tokenizer", "warning", error.message)
        return TokenizerDescription(UNREADABLE, is_gguf=False, faults=[fault])
    return found.description if found else None


def read_folder(files: SideFiles, config: Json) -> "FolderTokenizer | None":
    try:
        settings = files.json("tokenizer_config.json")
        rebuilder = class_of(config, settings)
        stored = read_tokenizer_json(files) or _older_files(files, settings, rebuilder)
        return FolderTokenizer(files, config, settings, rebuilder, *stored) if stored else None
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        message = f"the tokenizer's files are damaged or of an unknown kind ({error!r:.100})"
        raise QtoolError("damaged", message) from None


def _older_files(
    files: SideFiles, settings: Json, rebuilder: TokenizerClass | None
) -> tuple[Json, StoredVocabulary] | None:
    """What serves where there is no `tokenizer.json`, with a document that stands in for one."""
    if proto := read_tokenizer_model(files):
        return _document_for(proto, settings), proto.vocabulary
    if ranked := read_tiktoken(files):
        return ranked[0] | {_STAND_IN: True}, ranked[1]
    readers = {BYTE_LEVEL: read_vocab_json, WORDPIECE: read_vocab_txt}
    if rebuilder and rebuilder.kind in readers and (found := readers[rebuilder.kind](files)):
        return rebuilder.build(settings, {}) | {_STAND_IN: True}, found
    return None


def _document_for(proto: SentencePiece, settings: Json) -> Json:
    charsmap = base64.b64encode(proto.charsmap).decode()
    normalizers: list[Json] = [{"type": "Precompiled", "precompiled_charsmap": charsmap}]
    if proto.collapses_spaces:
        normalizers.append({"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "})
    has_prefix = proto.space_prefix and settings.get("add_prefix_space") is not False
    scheme = "always" if settings.get("legacy", True) else "first"
    return {
        "normalizer": sequence_step("normalizers", *normalizers),
        "pre_tokenizer": metaspace_step(scheme if has_prefix else "never", split=False),
        "model": {"type": "BPE", "byte_fallback": True} if proto.is_bpe else {"type": UNIGRAM},
        _STAND_IN: True,
    }


class FolderTokenizer:
    """Reads the description, and keeps what only the writing of GGUF's keys needs."""

    def __init__(
        self,
        files: SideFiles,
        config: Json,
        settings: Json,
        rebuilder: TokenizerClass | None,
        document: Json,
        vocabulary: StoredVocabulary,
    ) -> None:
        if "model" not in document:
            message = "tokenizer.json is not a file of the tokenizers library: it has no model"
            raise QtoolError("unknown_tokenizer", message)
        if not vocabulary.tokens:
            raise QtoolError("damaged", "the tokenizer's vocabulary has no tokens")
        self.files, self.config, self.settings = files, config, settings
        self.has_json = _STAND_IN not in document
        self.model_type = str(config.get("model_type"))
        kind = kind_of(document)
        # A class of another kind makes nonsense of the vocabulary, so it cannot be what was meant.
        self.has_unfit_class = bool(rebuilder and rebuilder.kind != kind)
        self._class = None if self.has_unfit_class else rebuilder
        #: `tokenizer.json` as it takes effect, without the vocabulary.
        self.document = document
        if self._class:
            emptied = {"normalizer": None, "pre_tokenizer": None}
            self.document = document | emptied | self._class.build(settings, document)
        self.description = TokenizerDescription(
            kind,
            is_gguf=False,
            tokens=vocabulary.tokens,
            scores=vocabulary.scores,
            merges=vocabulary.merges,
            rules=rules_of(self.document),
            keeps_digits=bool(self._class) and sets_digits_apart(self.document),
            generates=self._generates(kind),
            templates=self._templates(),
        )
        self.added = AddedTokens(
            self.description,
            vocabulary,
            files=files,
            settings=settings,
            document=self.document,
            has_json=self.has_json,
            rebuilder=self._class,
            rows=next(iter(self._stated_numbers("vocab_size")), 0),
        )
        self._set_roles()
        self._set_stops()
        self._check_bytes()
        #: llama.cpp's pre-tokenizers with the same patterns, the most usual first.
        self.pre_tokenizers = self._pre_tokenizers()
        if self.pre_tokenizers:
            self.description.pre_tokenizer = self.pre_tokenizers[0].name

    def _generates(self, kind: str) -> bool:
        if any(map(self.files.has, _EMBEDDER_FILES)):
            return False
        if classes := self.config.get("architectures"):
            return bool(_GENERATING.search(str(classes)))
        return kind not in (WORDPIECE, UNIGRAM) and "bert" not in self.model_type

    def _stated_numbers(self, key: str, *more: Json) -> list[int]:
        """What the config, its text model's config and `more` say, as one list."""
        parts = (self.config, self.config.get("text_config") or {}, *more)
        given = (part.get(key) for part in parts)
        listed = (value if isinstance(value, list) else [value] for value in given)
        return [n for numbers in listed for n in numbers if type(n) is int and n >= 0]

    def _set_roles(self) -> None:
        description, model = self.description, self.document["model"]
        texts = {role: token["content"] for role, token in self.added.named.items()}
        description.template_variables = {
            f"{role}_token": text for role, text in texts.items() if role.isidentifier()
        }
        named = {
            role: self.added.numbers[t] for role, t in texts.items() if t in self.added.numbers
        }
        around: list[list[Any]] = tokens_around(self.document)
        if self._class and self._class.around is not None:
            around = [[named[role]] for role in self._class.around if role in named] or [[], []]
        elif not self.has_json:
            around = [
                [named[role]] if self.settings.get(f"add_{role}_token") and role in named else []
                for role in ("bos", "eos")
            ]
        description.before, description.after = (
            tuple(item if type(item) is int else self.added.numbers[item] for item in side)
            for side in around
        )
        if description.kind == UNIGRAM and model.get("unk_id") is not None:
            named["unk"] = int(model["unk_id"])
        elif description.kind == WORDPIECE and "unk_token" in model:
            named["unk"] = description.tokens.index(model["unk_token"])
        self._named_eos = [named["eos"]] if "eos" in named else []
        if self.added.named.get("pad", {}).get("is_default"):
            named.pop("pad", None)  # it changes no text, and the converter writes none
        stand_ins = {"bos": named.get("cls"), "eos": named.get("sep")}
        for role in ROLES:
            found = (
                named.get(role),
                stand_ins.get(role),
                *self._stated_numbers(f"{role}_token_id"),
            )
            if (number := next((n for n in found if n is not None), None)) is not None:
                description.roles[role] = number

    def _set_stops(self) -> None:
        generation = self.files.json("generation_config.json")
        stops = self._named_eos + self._stated_numbers("eos_token_id", generation)
        self.description.stops = tuple(dict.fromkeys(stops))

    def _check_bytes(self) -> None:
        """A byte with no token is dropped by llama.cpp, and by transformers if it has no `unk`."""
        description = self.description
        if description.kind == BYTE_LEVEL and self.document["model"].get("unk_token"):
            needed = [text for text, byte in BYTE_OF.items() if byte in TEXT_BYTES]
            if len(description.numbers(needed)) < len(needed):
                options = (*description.rules.options, "an unk_token in place of some byte tokens")
                description.rules = replace(description.rules, options=options)

    def _pre_tokenizers(self) -> list[PreTokenizer]:
        description, rules = self.description, self.description.rules
        if description.kind != BYTE_LEVEL:
            return []
        nfc, patterns = "NFC" in rules.normalizers, rules.patterns or ()
        return candidates(patterns, description.tokens, self.model_type, rules.ignores_merges, nfc)

    def _templates(self) -> dict[str, str]:
        files = self.files
        given: Any = files.text("chat_template.jinja")
        given = given or files.json("chat_template.json").get("chat_template")
        given = given or self.settings.get("chat_template") or {}
        if isinstance(given, list):
            given = {template["name"]: template["template"] for template in given}
        templates = {"default": given} if isinstance(given, str) else dict(given)
        for name in files.names_in(_MORE_TEMPLATES):
            if name.endswith(".jinja"):
                templates[name.removesuffix(".jinja")] = files.text(f"{_MORE_TEMPLATES}/{name}")
        return {re.sub(r"[^A-Za-z0-9]", "_", name): "" + text for name, text in templates.items()}
