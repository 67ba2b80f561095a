"""A folder's added tokens, which up to four files list, numbered as transformers numbers them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from qtool.conversion.tokenizers.classes import TokenizerClass
from qtool.conversion.tokenizers.description import (
    BYTE,
    BYTE_LEVEL,
    BYTE_OF,
    CONTROL,
    NORMAL,
    SENTENCEPIECE,
    SPACE,
    UNIGRAM,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    TokenizerDescription,
    numbers_in,
    placeholder,
)
from qtool.conversion.tokenizers.files import (
    MAX_TOKENS,
    StoredVocabulary,
)
from qtool.conversion.tokenizers.pipeline import (
    LOWERCASE,
    steps,
)
from qtool.errors import QtoolError, listing
from qtool.jsontext import Json
from qtool.models.side_files import SideFiles

#: The order in which transformers adds the special tokens that are not listed as added.
_ORDER = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_ADDED_TYPES = (UNKNOWN, CONTROL, USER_DEFINED)
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


class AddedTokens:
    """Puts the added tokens into a description's vocabulary, and sets the type of every token.

    `settings` is `tokenizer_config.json`, and `document` is `tokenizer.json` as it takes effect,
    or a stand-in unless the folder `has_json`. `rows` is the config's size of the vocabulary.
    """

    def __init__(
        self,
        description: TokenizerDescription,
        vocabulary: StoredVocabulary,
        *,
        files: SideFiles,
        settings: Json,
        document: Json,
        has_json: bool,
        rebuilder: TokenizerClass | None,
        rows: int,
    ) -> None:
        self._description, self._vocabulary = description, vocabulary
        self._files, self._settings, self._document = files, settings, document
        self._has_json, self._has_class, self._rows = has_json, bool(rebuilder), rows
        self._stored_count = len(vocabulary.tokens)
        #: The special tokens by role.
        self.named = self._named_tokens(rebuilder)
        #: The number of each added token, by its text.
        self.numbers: dict[str, int] = {}
        self._set_types(self._add_tokens())

    def _named_tokens(self, rebuilder: TokenizerClass | None) -> dict[str, Json]:
        """The special tokens by role, such as `eos` or `image`; the rest get numbers for roles."""
        given = dict(self._settings)
        if "added_tokens_decoder" not in given:
            given |= self._files.json("special_tokens_map.json")
        defaults = rebuilder.defaults if rebuilder else {}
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
        if (listed := self._settings.get("added_tokens_decoder")) is not None:
            return {int(number): token for number, token in listed.items()}
        older = self._files.json("added_tokens.json")
        return {int(number): {"content": text} for text, number in older.items()}

    def _listed_tokens(self) -> Iterator[tuple[int | None, Json]]:
        """The added tokens with their stated numbers, in the order in which they are added."""
        in_json = {token["id"]: token for token in self._document.get("added_tokens") or ()}
        by_config = self.listed_by_config()
        if not self._has_class:
            yield from in_json.items()
        if "added_tokens_decoder" not in self._settings:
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
        tokens, gaps = self._description.tokens, self._vocabulary.gaps
        listed = [(number, token) for number, token in self._listed_tokens() if token["content"]]
        texts = {token["content"] for _, token in listed}
        in_roles = {t["content"] for role, t in self.named.items() if not role.isdigit()}
        for token in self.named.values():
            if token["content"] not in texts:
                listed.append((None, {"normalized": False} | token | {"special": True}))
                texts.add(token["content"])
        numbers, added = numbers_in(tokens, texts), {}
        next_number = len(tokens) - len(gaps)
        for stated, token in listed:
            text = token["content"]
            if text not in numbers:
                number = next_number if self._has_json or stated is None else stated
                if not 0 <= number < MAX_TOKENS:
                    raise QtoolError("limit", f"a token's number is not below {MAX_TOKENS:,}")
                if token.get("is_default") and number >= self._rows:
                    continue
                gaps.update(range(len(tokens), number))
                tokens += map(placeholder, range(len(tokens), number + 1))
                gaps.discard(number)
                tokens[number], numbers[text] = text, number
            next_number = max(next_number, numbers[text] + 1)
            is_special = bool(token.get("special")) or text in in_roles
            added[numbers[text]] = {"normalized": not is_special} | token | {"special": is_special}
        self.numbers = numbers
        return added

    def _set_types(self, added: dict[int, Json]) -> None:
        description = self._description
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
        kind, text = self._description.kind, token["content"]
        is_stored = number < self._stored_count
        if kind == BYTE_LEVEL and is_stored and not text.isascii() and set(text) <= BYTE_OF.keys():
            self._add_option("two meanings, as text and as bytes, for", [token])
        if kind not in (SENTENCEPIECE, UNIGRAM) or SPACE not in text:
            return USER_DEFINED
        normalizers = steps(self._document, "normalizer")
        if token["normalized"] and any(step.get("content") == SPACE for step in normalizers):
            self._description.tokens[number] = text.replace(SPACE, " ")
            return USER_DEFINED
        if not is_stored and self._description.merges is None:
            self._add_option(f"{SPACE} in", [token])
        # Spaces in a text do not match it, so only the merges make it, as with Gemma's indents.
        return NORMAL

    def _add_option(self, words: str, tokens: list[Json]) -> None:
        if tokens:
            option = f"{words} the added token {listing(token['content'] for token in tokens)}"
            rules = self._description.rules
            self._description.rules = replace(rules, options=(*rules.options, option))
