"""A GGUF file's tokenizer, described as llama.cpp runs it (see `llama-vocab.cpp`)."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

import qtool.conversion.tokenizers.keys as names
from qtool.conversion.tokenizers.by_name import PHI3_KEEPING_SPACES, PHI3_NAME, PHI3_NEEDED
from qtool.conversion.tokenizers.description import (
    BYTE_LEVEL,
    NORMAL,
    SENTENCEPIECE,
    SPACE,
    UNIGRAM,
    UNREADABLE,
    USER_DEFINED,
    WORDPIECE,
    SpacePrefix,
    TextRules,
    TokenizerDescription,
)
from qtool.conversion.tokenizers.packing import length_of, unpack_numbers, unpack_texts
from qtool.conversion.tokenizers.pipeline import BERT_SPLITTING, LOWERCASE, STRIP_ACCENTS
from qtool.conversion.tokenizers.splitting import BY_NAME, OTHER_NAMES, WITH_SPACE_MARKS
from qtool.errors import Finding, listing
from qtool.formats.gguf.values import Keys, Value

#: By `tokenizer.ggml.model`.
KINDS = {"gpt2": BYTE_LEVEL, "llama": SENTENCEPIECE, "bert": WORDPIECE, "t5": UNIGRAM}
KINDS |= {"gemma4": SENTENCEPIECE}
_OTHER_MODELS = ("rwkv", "plamo2", "plamo3", "hybriddna", "whitespace", "test")
#: The tokens that llama.cpp assumes where no key names them.
_DEFAULT_ROLES = {
    "gpt2": {"bos": 11, "eos": 11},
    "llama": {"bos": 1, "eos": 2, "unk": 0},
    "bert": {"bos": 101, "unk": 100, "sep": 102, "pad": 0, "mask": 103},
    "t5": {"eos": 1, "unk": 2, "pad": 0},
}
_BRACKETED = re.compile(r"\[.+\]")


def describe_keys(keys: Keys) -> TokenizerDescription | None:
    """None if the file has no tokenizer. Damage is not raised, but is among the `faults`."""
    model = keys.get(names.MODEL)
    if model.plain in ("none", "no_vocab") if model else names.TOKENS not in keys:
        return None
    return _KeyReader(keys).description


def needs_phi3_name(description: TokenizerDescription, rstrip: Iterable[int]) -> bool:
    """Whether the tokens in `rstrip` swallow white space as llama.cpp imitates for Phi-3."""
    texts = {description.tokens[number] for number in rstrip if description.has(number)}
    if description.kind != SENTENCEPIECE or not texts - PHI3_NEEDED:
        return False
    return description.known_names.keys() >= PHI3_NEEDED


def fitting_name(name: str, tokenizer: Keys) -> str:
    """`general.name`, changed if need be so that llama.cpp applies Phi-3's rule only to Phi-3."""
    rstrip = listed_tokens(tokenizer, names.RSTRIP)
    description = describe_keys(tokenizer) if rstrip else None
    if not description or not needs_phi3_name(description, rstrip):
        return PHI3_NAME.sub(lambda found: f"{found[0][:3]} 3", name)
    name = re.sub("(phi) (3)", r"\1-\2", name, flags=re.IGNORECASE)
    return name if PHI3_NAME.search(name) else f"{name} (Phi-3)"


def usual_lstrip(description: TokenizerDescription) -> set[int]:
    """The tokens that swallow the space before them where no key lists any: RoBERTa's mask."""
    has_mask = "mask" in description.roles and not description.generates
    is_roberta_like = has_mask and description.kind in (BYTE_LEVEL, UNIGRAM)
    return {description.roles["mask"]} if is_roberta_like else set()


def listed_tokens(keys: Keys, key: str) -> set[int]:
    value = keys.get(key)
    return set(unpack_numbers(value).tolist()) if value and value.type == "int32[]" else set()


class _KeyReader:
    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self.description = description = TokenizerDescription(UNREADABLE, is_gguf=True)
        self._model, self._pre = self._get(names.MODEL, "string"), self._get(names.PRE, "string")
        tokens = self._value(names.TOKENS, "string[]")
        if self._model is None or tokens is None or not length_of(tokens):
            absent = names.MODEL if self._model is None else names.TOKENS
            if not description.faults:
                self._fault(f"{absent} is absent or empty")
            return
        description.kind = KINDS.get(self._model, self._model)
        if self._model not in (*KINDS, *_OTHER_MODELS):
            self._fault(f"{names.MODEL} is {self._model!r:.60}, which llama.cpp does not know")
        if self._model == "gpt2" and self._pre in WITH_SPACE_MARKS:
            description.kind = SENTENCEPIECE
        self._read_vocabulary(tokens)
        description.rules = self._rules()
        self._read_roles()
        self._read_stripping()
        self._read_templates()
        description.generates = self._generates()

    def _fault(self, message: str, code: str = "tokenizer") -> None:
        message = f"{message}, so llama.cpp cannot use this file"
        self.description.faults.append(Finding(code, "error", message))

    def _value(self, key: str, *types: str) -> Value | None:
        """A key's value, if it is there and has one of the types that llama.cpp insists on."""
        value = self._keys.get(key)
        if value is not None and value.type not in types:
            self._fault(f"{key} has the type {value.type} and not {types[0]}")
            return None
        return value

    def _get(self, key: str, type: str, default: Any = None) -> Any:
        if (value := self._value(key, type)) is None:
            return default
        # The plain value of a long text is abridged. Its bytes follow its type and its length.
        return value.data[12:].decode(errors="replace") if type == "string" else value.plain

    def _per_token(self, key: str, *types: str) -> Any:
        value, count = self._value(key, *types), len(self.description.tokens)
        if value is not None and length_of(value) < count:
            self._fault(f"{key} is cut off, with {length_of(value):,} items for {count:,} tokens")
            return None
        return None if value is None else unpack_numbers(value)[:count]

    def _read_vocabulary(self, tokens: Value) -> None:
        description = self.description
        description.tokens = list(unpack_texts(tokens))
        self._require_distinct(description.tokens)
        types = self._per_token(names.TYPES, "int32[]")
        description.types = np.full(length_of(tokens), NORMAL, np.int32) if types is None else types
        scores = self._per_token(names.SCORES, "float32[]", "int32[]")
        if self._model in ("llama", "t5"):
            scores = np.zeros(length_of(tokens)) if scores is None else scores
            description.scores = scores.astype(np.float32)
        elif self._model in ("gpt2", "gemma4"):
            description.merges = self._value(names.MERGES, "string[]")
            if names.MERGES not in self._keys and self._pre != "kimi-k2":
                self._fault(f"the tokenizer has no merges ({names.MERGES})")
        elif self._model == "bert":
            listed = zip(description.tokens, description.types.tolist(), strict=True)
            description.tokens = [_as_wordpiece(text, type) for text, type in listed]

    def _require_distinct(self, tokens: list[str]) -> None:
        if len(set(tokens)) == len(tokens):
            return
        seen: set[str] = set()
        for text in tokens:
            # llama.cpp numbers the empty ones; and those that were not UTF-8 may differ.
            if text in seen and text and "\ufffd" not in text:
                self._fault(f"the vocabulary has the token {text!r:.60} twice")
                return
            seen.add(text)

    def _rules(self) -> TextRules:
        has_prefix = self._get(names.SPACE_PREFIX, "bool", self._model == "llama")
        collapses = self._get(names.COLLAPSE_SPACES, "bool", False)
        prefix: SpacePrefix = "never"
        if self._model == "llama":
            return TextRules(space_prefix="unconditional" if has_prefix else prefix)
        if self._model == "t5":
            charsmap = self._value(names.CHARSMAP, "uint8[]", "int8[]")
            return TextRules(
                charsmap=self._checked(unpack_numbers(charsmap).tobytes()) if charsmap else b"",
                space_prefix="always" if has_prefix else prefix,
                collapses_spaces=collapses,
            )
        if self._model == "bert":
            lowercase = self._get(names.LOWERCASE_KEY, "bool", True)
            strips = self._get(names.STRIP_ACCENTS_KEY, "bool", lowercase)
            normalizers = (LOWERCASE,) * lowercase + (STRIP_ACCENTS,) * strips
            return TextRules(normalizers, patterns=(BERT_SPLITTING,))
        if self._model == "gemma4" or self._pre == "gemma4":
            return TextRules()
        if self._model != "gpt2":
            return TextRules(patterns=None)
        self.description.pre_tokenizer = name = self._pre or "default"
        if known := BY_NAME.get(name):
            return TextRules(patterns=known.patterns, ignores_merges=known.ignores_merges)
        if name not in OTHER_NAMES | WITH_SPACE_MARKS:
            self._fault(f"the pre-tokenizer {name!r:.60} in {names.PRE} is not a known one")
        return TextRules(patterns=None)

    def _checked(self, charsmap: bytes) -> bytes:
        """It starts with the size of a trie, after which come the replacements."""
        if int.from_bytes(charsmap[:4], "little") + 4 >= len(charsmap):
            self._fault(f"{names.CHARSMAP} is cut off")
        return charsmap

    def _read_roles(self) -> None:
        description, model = self.description, self._model
        stated = {role: self._get(key, "uint32") for role, key in names.ROLE_KEYS.items()}
        defaults = _DEFAULT_ROLES.get(model, {})
        if self._pre in ("glm4", "glm5", "chatglm-bpe", "inkling2"):
            defaults = {"eos": 11}
        roles = {role: number for role, number in defaults.items() if description.has(number)}
        roles |= {role: n for role, n in stated.items() if n is not None and description.has(n)}
        description.roles = roles
        if stated["bos"] is not None and not description.has(stated["bos"]):
            message = f"{names.ROLE_KEYS['bos']} is {stated['bos']}, beyond the vocabulary, so "
            message += "llama.cpp takes another token for BOS"
            description.faults.append(Finding("tokenizer", "warning", message))
        more = (self._get(key, "uint32") for key in names.STOP_KEYS[1:])
        stops = (stated["eos"], roles.get("eos"), *more)
        description.stops = tuple(dict.fromkeys(n for n in stops if n is not None))
        known = BY_NAME.get(self._pre) if model == "gpt2" else None
        adds_bos = model == "llama" or bool(known and known.adds_bos)
        adds_bos = self._get(names.ADD_BOS, "bool", adds_bos)
        adds_eos = self._get(names.ADD_EOS, "bool", model == "t5")
        self._get(names.ADD_SEP, "bool")
        if adds_bos or model in ("bert", "gemma4") or self._pre == "gemma4":
            description.before = self._added("bos")
        if adds_eos or model == "bert":
            description.after = self._added("sep" if model == "bert" else "eos")

    def _added(self, role: str) -> tuple[int, ...]:
        if role not in self.description.roles:
            self._fault(f"every text is to get the token in {names.ROLE_KEYS[role]}: there is none")
            return ()
        return (self.description.roles[role],)

    def _read_stripping(self) -> None:
        description, name = self.description, self._get("general.name", "string", "")
        if not PHI3_NAME.search(name):
            if needs_phi3_name(description, listed_tokens(self._keys, names.RSTRIP)):
                message = "the chat tokens swallow the white space after them, which llama.cpp"
                message += " imitates only if general.name has 'phi-3' in it"
                description.faults.append(Finding("tokenizer", "error", message))
            return
        if absent := sorted(PHI3_NEEDED - description.known_names.keys()):
            self._fault(f"general.name, {name!r:.60}, calls for Phi-3's token {listing(absent)}")
            return
        keeping = {description.known_names[text] for text in PHI3_KEEPING_SPACES}
        description.rstrip = frozenset(np.flatnonzero(description.is_added).tolist()) - keeping

    def _read_templates(self) -> None:
        description = self.description
        for key in self._keys:
            if key == names.TEMPLATE or key.startswith(f"{names.TEMPLATE}."):
                name = key.removeprefix(names.TEMPLATE).removeprefix(".") or "default"
                if text := self._get(key, "string"):
                    description.templates[name] = text
        for role in ("bos", "eos"):
            number = description.roles.get(role)
            text = "" if number is None else description.tokens[number]
            description.template_variables[f"{role}_token"] = text

    def _generates(self) -> bool:
        architecture = self._get("general.architecture", "string", "")
        pooling = self._keys.get(f"{architecture}.pooling_type")
        causal = self._keys.get(f"{architecture}.attention.causal")
        if (pooling and pooling.plain) or (causal and causal.plain is False):
            return False
        return self._model != "bert" and not re.search("bert|embed|encoder", architecture)


def _as_wordpiece(text: str, type: int) -> str:
    """GGUF marks the start of a word, as SentencePiece does; WordPiece marks what continues one."""
    if type not in (NORMAL, USER_DEFINED) or _BRACKETED.fullmatch(text):
        return text
    if text.startswith(SPACE) and text != SPACE:
        return text[1:]
    return f"##{text}" if type == NORMAL else text
