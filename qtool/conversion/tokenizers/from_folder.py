"""A folder's tokenizer, described as transformers runs it."""

import base64
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from qtool.conversion.tokenizers.classes import TokenizerClass, class_of, sets_digits_apart
from qtool.conversion.tokenizers.description import (
    BYTE,
    BYTE_LEVEL,
    BYTE_OF,
    CONTROL,
    NORMAL,
    SENTENCEPIECE,
    SPACE,
    TEXT_BYTES,
    UNIGRAM,
    UNKNOWN,
    UNREADABLE,
    UNUSED,
    USER_DEFINED,
    WORDPIECE,
    TokenizerDescription,
    numbers_in,
    placeholder,
)
from qtool.conversion.tokenizers.files import (
    MAX_TOKENS,
    StoredVocabulary,
    read_tokenizer_json,
    read_vocab_json,
    read_vocab_txt,
)
from qtool.conversion.tokenizers.pipeline import (
    LOWERCASE,
    kind_of,
    metaspace_step,
    rules_of,
    sequence_step,
    steps,
    tokens_around,
)
from qtool.conversion.tokenizers.sentencepiece import SentencePiece, read_tokenizer_model
from qtool.conversion.tokenizers.splitting import PreTokenizer, candidates
from qtool.errors import Finding, QtoolError, listing
from qtool.jsontext import Json
from qtool.models.side_files import SideFiles

ROLES = ("bos", "eos", "unk", "sep", "pad", "mask")
#: The codes of errors that are about the files' contents, and not about getting at them.
BAD_CONTENTS = ("damaged", "limit", "lfs_pointer", "web_page", "unknown_tokenizer")
#: The order in which transformers adds the special tokens that are not listed as added.
_ORDER = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
#: A key that marks a document which was made up because the folder has no `tokenizer.json`.
_STAND_IN = "stand-in"
_ADDED_TYPES = (UNKNOWN, CONTROL, USER_DEFINED)
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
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
        #: Whether a step is kept that transformers' class leaves out.
        self.keeps_digits = bool(self._class) and sets_digits_apart(self.document)
        self._vocabulary, self._stored_count = vocabulary, len(vocabulary.tokens)
        self.description = TokenizerDescription(
            kind,
            is_gguf=False,
            tokens=vocabulary.tokens,
            scores=vocabulary.scores,
            merges=vocabulary.merges,
            rules=rules_of(self.document),
            generates=self._generates(kind),
            templates=self._templates(),
        )
        self._named = self._named_tokens()
        self._set_types(self._add_tokens())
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

    def _named_tokens(self) -> dict[str, Json]:
        """The special tokens by role, such as `eos` or `image`; the rest get numbers for roles."""
        given = dict(self.settings)
        if "added_tokens_decoder" not in given:
            given |= self.files.json("special_tokens_map.json")
        defaults = self._class.defaults if self._class else {}
        named: dict[str, Any] = {
            role: {"content": text, "is_default": True} for role, text in defaults.items()
        }
        for key, value in given.items():
            if key.endswith("_token") and isinstance(value, str | dict | None):
                named[key.removesuffix("_token")] = value
        more = given.get("extra_special_tokens") or given.get("additional_special_tokens") or {}
        for role, value in more.items() if isinstance(more, dict) else enumerate(more):
            named[str(role).removesuffix("_token")] = value
        in_order = sorted(named, key=lambda role: _ORDER.index(role) if role in _ORDER else 99)
        return {
            role: {"content": token} if isinstance(token, str) else token
            for role in in_order
            if (token := named[role])
        }

    def listed_by_config(self) -> dict[int, Json]:
        """The added tokens that the files other than `tokenizer.json` list."""
        if (listed := self.settings.get("added_tokens_decoder")) is not None:
            return {int(number): token for number, token in listed.items()}
        older = self.files.json("added_tokens.json")
        return {int(number): {"content": text} for text, number in older.items()}

    def _listed_tokens(self) -> Iterator[tuple[int | None, Json]]:
        """The added tokens with their stated numbers, in the order in which they are added."""
        in_json = {token["id"]: token for token in self.document.get("added_tokens") or ()}
        by_config = self.listed_by_config()
        if not self._class:
            yield from in_json.items()
        if "added_tokens_decoder" not in self.settings:
            by_config |= in_json
        yield from sorted(by_config.items())
        if self._vocabulary.types is not None:
            for number in np.flatnonzero(np.isin(self._vocabulary.types, _ADDED_TYPES)).tolist():
                if number not in by_config:
                    is_special = self._vocabulary.types[number] != USER_DEFINED
                    text = self._vocabulary.tokens[number]
                    yield number, {"content": text, "special": is_special, "normalized": False}

    def _add_tokens(self) -> dict[int, Json]:
        """Put the added tokens into the vocabulary, and give them by number.

        The tokenizers library disregards the stated numbers. A token keeps the number that its
        text has in the vocabulary, or else gets the next one.
        """
        tokens, gaps = self.description.tokens, self._vocabulary.gaps
        listed = [(number, token) for number, token in self._listed_tokens() if token["content"]]
        texts = {token["content"] for _, token in listed}
        in_roles = {t["content"] for role, t in self._named.items() if not role.isdigit()}
        for token in self._named.values():
            if token["content"] not in texts:
                listed.append((None, {"normalized": False} | token | {"special": True}))
                texts.add(token["content"])
        numbers, added = numbers_in(tokens, texts), {}
        next_number = len(tokens) - len(gaps)
        for stated, token in listed:
            text = token["content"]
            if text not in numbers:
                number = next_number if self.has_json or stated is None else stated
                if not 0 <= number < MAX_TOKENS:
                    raise QtoolError("limit", f"a token's number is not below {MAX_TOKENS:,}")
                if token.get("is_default") and number >= self._stated_rows():
                    continue
                gaps.update(range(len(tokens), number))
                tokens += map(placeholder, range(len(tokens), number + 1))
                gaps.discard(number)
                tokens[number], numbers[text] = text, number
            next_number = max(next_number, numbers[text] + 1)
            is_special = bool(token.get("special")) or text in in_roles
            added[numbers[text]] = {"normalized": not is_special} | token | {"special": is_special}
        self._numbers = numbers
        return added

    def _stated_rows(self) -> int:
        return next(iter(self._stated_numbers("vocab_size")), 0)

    def _set_types(self, added: dict[int, Json]) -> None:
        description = self.description
        description.types = types = np.full(len(description.tokens), NORMAL, np.int32)
        types[list(self._vocabulary.gaps)] = UNUSED
        if description.kind == SENTENCEPIECE:
            types[list(description.numbers(_BYTE_TOKENS).values())] = BYTE
        for number, token in added.items():
            types[number] = CONTROL if token["special"] else self._type_of_added(number, token)
        if description.scores is not None:
            description.scores = np.pad(description.scores, (0, len(types) - self._stored_count))
        description.lstrip = frozenset(n for n, token in added.items() if token.get("lstrip"))
        description.rstrip = frozenset(n for n, token in added.items() if token.get("rstrip"))
        self._add_option("single_word on", [t for t in added.values() if t.get("single_word")])
        normalized = [token for token in added.values() if token["normalized"]]
        if description.rules.space_prefix == "unconditional":
            self._add_option("a space required before", normalized)
        if LOWERCASE in description.rules.normalizers:
            cased = (t for t in normalized if t["content"].lower() != t["content"].upper())
            self._add_option("either letter case for", [t for t in cased if not t["special"]])

    def _type_of_added(self, number: int, token: Json) -> int:
        """The type of an added token that is not special, which llama.cpp prints as it is."""
        kind, text = self.description.kind, token["content"]
        is_stored = number < self._stored_count
        if kind == BYTE_LEVEL and is_stored and not text.isascii() and set(text) <= BYTE_OF.keys():
            self._add_option("two meanings, as text and as bytes, for", [token])
        if kind not in (SENTENCEPIECE, UNIGRAM) or SPACE not in text:
            return USER_DEFINED
        normalizers = steps(self.document, "normalizer")
        if token["normalized"] and any(step.get("content") == SPACE for step in normalizers):
            self.description.tokens[number] = text.replace(SPACE, " ")
            return USER_DEFINED
        if not is_stored and self.description.merges is None:
            self._add_option(f"{SPACE} in", [token])
        # Spaces in a text do not match it, so only the merges make it, as with Gemma's indents.
        return NORMAL

    def _add_option(self, words: str, tokens: list[Json]) -> None:
        if tokens:
            option = f"{words} the added token {listing(token['content'] for token in tokens)}"
            rules = self.description.rules
            self.description.rules = replace(rules, options=(*rules.options, option))

    def _stated_numbers(self, key: str, *more: Json) -> list[int]:
        """What the config, its text model's config and `more` say, as one list."""
        parts = (self.config, self.config.get("text_config") or {}, *more)
        given = (part.get(key) for part in parts)
        listed = (value if isinstance(value, list) else [value] for value in given)
        return [n for numbers in listed for n in numbers if type(n) is int and n >= 0]

    def _set_roles(self) -> None:
        description, model = self.description, self.document["model"]
        texts = {role: token["content"] for role, token in self._named.items()}
        description.template_variables = {
            f"{role}_token": text for role, text in texts.items() if role.isidentifier()
        }
        named = {role: self._numbers[t] for role, t in texts.items() if t in self._numbers}
        around: list[list[Any]] = tokens_around(self.document)
        if self._class and self._class.around is not None:
            around = [[named[role]] for role in self._class.around if role in named] or [[], []]
        elif not self.has_json:
            around = [
                [named[role]] if self.settings.get(f"add_{role}_token") and role in named else []
                for role in ("bos", "eos")
            ]
        description.before, description.after = (
            tuple(item if type(item) is int else self._numbers[item] for item in side)
            for side in around
        )
        if description.kind == UNIGRAM and model.get("unk_id") is not None:
            named["unk"] = int(model["unk_id"])
        elif description.kind == WORDPIECE and "unk_token" in model:
            named["unk"] = description.tokens.index(model["unk_token"])
        self._named_eos = [named["eos"]] if "eos" in named else []
        if self._named.get("pad", {}).get("is_default"):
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
