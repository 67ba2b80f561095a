"""A Hugging Face tokenizer as the keys from which llama.cpp builds the same one."""

import struct
from typing import NamedTuple

import qtool.conversion.tokenizers.sentencepiece as sentencepiece
import qtool.conversion.tokenizers.splitting as splitting
from qtool.conversion.tokenizers.files import TokenizerFiles
from qtool.conversion.tokenizers.special import special_keys, template_keys
from qtool.conversion.tokenizers.vocabulary import BYTE, NORMAL, Vocabulary
from qtool.errors import Finding, QtoolError, Severity, listing
from qtool.formats.gguf.values import Keys, array_of, value_of
from qtool.jsontext import Json
from qtool.models.side_files import SideFiles

PRE = "tokenizer.ggml.pre"
_PREFIX, _EOS = "tokenizer.ggml.add_space_prefix", "tokenizer.ggml.eos_token_id"
#: The values of `PRE` under which llama.cpp adds BOS unless a key says otherwise.
_ADDING_BOS = ("default", "llama-bpe", "tekken")
#: The vocabulary of StarCoder, Granite and SmolLM, for which the converter says so all the same.
_STARCODER_SIZE = 49152


def tokenizer_keys(
    files: SideFiles, config: Json, rows: int, pre: str | None
) -> tuple[Keys, list[Finding]]:
    """The `tokenizer.*` keys for a model whose embedding has `rows` rows."""
    tokenizer = _Tokenizer(files, config, rows, pre)
    return tokenizer.keys, tokenizer.findings


def tokenizer_files(keys: Keys) -> tuple[dict[str, bytes], Json, list[Finding]]:
    """The tokenizer's files by name, and its entries for `config.json`."""
    return {}, {}, [Finding("tokenizer", "error", "qtool cannot yet write a tokenizer's files")]


class _Habits(NamedTuple):
    tokens_as_marked: bool
    states_defaults: bool


class _Tokenizer:
    """`pre` is the user's word for the pre-tokenizer, which is then not examined."""

    def __init__(self, folder: SideFiles, config: Json, size: int, pre: str | None) -> None:
        kind = str(config.get("model_type"))
        model = _Habits(kind.startswith("phi3"), kind in ("llama", "mistral", "mixtral"))
        self.keys: Keys = {}
        self.findings: list[Finding] = []
        try:
            self._read(TokenizerFiles(folder), config, model, Vocabulary(size), pre)
        except (LookupError, TypeError, AttributeError, ValueError, struct.error) as error:
            message = f"the tokenizer's files are damaged or of an unknown kind ({error!r:.100})"
            raise QtoolError("damaged", message) from None

    def _read(
        self,
        files: TokenizerFiles,
        config: Json,
        model: _Habits,
        vocabulary: Vocabulary,
        pre: str | None,
    ) -> None:
        is_byte_level = any(step["type"] == "ByteLevel" for step in files.steps("pre_tokenizer"))
        if not is_byte_level and (proto := files.folder.data("tokenizer.model")):
            self._from_sentencepiece(files, sentencepiece.parse(proto), vocabulary, model, pre)
        elif not files.document:
            raise QtoolError(
                "missing_tokenizer",
                "there is no tokenizer.json or tokenizer.model beside the weights, and llama.cpp "
                "needs the tokenizer inside the file; download them into the folder",
            )
        elif (kind := files.document["model"].get("type", "BPE")) != "BPE":
            message = f"tokenizer.json is a {kind} model, but qtool writes only BPE tokenizers"
            raise QtoolError("unknown_tokenizer", message)
        elif not is_byte_level and files.document["model"].get("byte_fallback"):
            prefix = splitting.has_space_prefix(files, trusted=bool(pre))
            vocabulary.put_ranked(files.vocabulary(), files.merges())
            vocabulary.add(files.added_by_config() | files.added())
            self._add_scored(vocabulary, prefix, pre)
        else:
            self._from_byte_level(files, vocabulary, pre, is_byte_level)
        if NORMAL not in vocabulary.types:
            raise QtoolError("damaged", "the tokenizer's vocabulary has no tokens")
        self.keys["tokenizer.ggml.tokens"] = array_of(vocabulary.texts(), "string")
        self.keys["tokenizer.ggml.token_type"] = array_of(vocabulary.types, "int32")
        size = len(vocabulary.tokens)
        states_bos = self.keys[PRE].plain in _ADDING_BOS
        states_bos |= model.states_defaults and size == _STARCODER_SIZE
        self.keys |= special_keys(files, config, size, states_bos)
        if "tokenizer.ggml.merges" in self.keys and _EOS not in self.keys:
            message = "no token is named to end a text, so llama.cpp would stop at token 11"
            self._report("warning", f"{message}; add --set {_EOS}=NUMBER")
        self.keys |= template_keys(files)
        self._add_options(files, model)
        if vocabulary.beyond:
            names = listing(dict.fromkeys(vocabulary.beyond))
            self._report("note", f"the embedding has no row for the token {names}; it is left out")

    def _from_byte_level(
        self, files: TokenizerFiles, vocabulary: Vocabulary, pre: str | None, is_byte_level: bool
    ) -> None:
        if not pre and not is_byte_level:
            raise splitting.unknown(files)
        pre = pre or splitting.byte_level_name(files)
        for text, number in files.vocabulary():
            vocabulary.put(number, text)
        vocabulary.add(files.added_by_config() | files.added())
        merges = (" ".join([part.replace(" ", "Ġ") for part in pair]) for pair in files.merges())
        self.keys |= {"tokenizer.ggml.model": value_of("gpt2"), PRE: value_of(pre)}
        self.keys["tokenizer.ggml.merges"] = array_of(merges, "string")

    def _from_sentencepiece(
        self,
        files: TokenizerFiles,
        proto: sentencepiece.SentencePiece,
        vocabulary: Vocabulary,
        model: _Habits,
        pre: str | None,
    ) -> None:
        if not proto.is_bpe and not pre:
            raise QtoolError(
                "unknown_tokenizer",
                "tokenizer.model is not a BPE model, so llama.cpp would split text in other "
                f"places; to accept that, add --set {PRE}=default",
            )
        if proto.normalizes and not files.document:
            self._report("warning", "tokenizer.model normalizes characters, but llama.cpp does not")
        for number, (text, score, type) in enumerate(proto.pieces):
            vocabulary.put(number, text, type, score)
        vocabulary.add(files.added_by_config(), model.tokens_as_marked)
        added = files.added()
        if not model.tokens_as_marked:
            added = {n: token for n, token in added.items() if vocabulary.lacks(n, token)}
        vocabulary.add(added, model.tokens_as_marked)
        prefix = files.config.get("add_prefix_space")
        if not isinstance(prefix, bool):
            prefix = proto.space_prefix
            prefix = splitting.has_space_prefix(files, trusted=True) if files.document else prefix
        self._add_scored(vocabulary, prefix, pre)

    def _add_scored(self, vocabulary: Vocabulary, prefix: bool, pre: str | None) -> None:
        self.keys |= {"tokenizer.ggml.model": value_of("llama"), PRE: value_of(pre or "default")}
        self.keys["tokenizer.ggml.scores"] = array_of(vocabulary.scores, "float32")
        if not prefix:
            self.keys[_PREFIX] = value_of(False)
        if BYTE not in vocabulary.types:
            message = (
                "the tokenizer has no tokens for bytes, so llama.cpp fails on a rare character"
            )
            self._report("warning", message)

    def _add_options(self, files: TokenizerFiles, model: _Habits) -> None:
        options = {"clean_spaces": files.config.get("clean_up_tokenization_spaces")}
        if model.states_defaults and _PREFIX not in self.keys:
            options["add_space_prefix"] = files.config.get("add_prefix_space")
        for step in files.steps("normalizer") + files.steps("pre_tokenizer"):
            if step["type"] == "NFC":
                options["normalizer.nfc"] = True
            elif step["type"] == "Metaspace":
                options["metaspace.prepend_scheme"] = step.get("prepend_scheme")
        for key, value in options.items():
            if isinstance(value, str if key.startswith("metaspace") else bool):
                self.keys[f"tokenizer.ggml.{key}"] = value_of(value)
        stripping = [n for n, token in files.added().items() if token.get("rstrip")]
        if stripping:
            self.keys["tokenizer.ggml.rstrip_token_ids"] = array_of(stripping, "int32")

    def _report(self, severity: Severity, message: str) -> None:
        self.findings.append(Finding("tokenizer", severity, message))
