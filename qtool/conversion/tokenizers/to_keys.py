"""A folder's tokenizer as the keys from which llama.cpp builds the same one.

The keys are the nearest that GGUF has. They are then described in their turn, and compared with the
folder: whatever differs is either a habit of llama.cpp, or a fault.
"""

import json
import re
from collections.abc import Iterator

import numpy as np

import qtool.conversion.tokenizers.keys as names
from qtool.conversion.tokenizers.by_name import GEMMA4_PARSED
from qtool.conversion.tokenizers.checking import check_bytes, check_merges, check_rows
from qtool.conversion.tokenizers.comparing import differences
from qtool.conversion.tokenizers.comparing.chat import template_differences
from qtool.conversion.tokenizers.comparing.merges import unreached_words
from qtool.conversion.tokenizers.comparing.sides import Sides
from qtool.conversion.tokenizers.description import (
    BYTE_LEVEL,
    NORMAL,
    SENTENCEPIECE,
    SPACE,
    UNIGRAM,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    WORDPIECE,
    TokenizerDescription,
    placeholder,
)
from qtool.conversion.tokenizers.from_folder import FolderTokenizer, read_folder
from qtool.conversion.tokenizers.from_keys import describe_keys, needs_phi3_name, usual_lstrip
from qtool.conversion.tokenizers.habits import habits
from qtool.conversion.tokenizers.packing import in_batches, pack_numbers, pack_texts
from qtool.conversion.tokenizers.pipeline import LOWERCASE, STRIP_ACCENTS, steps, tokens_around
from qtool.conversion.tokenizers.scores import ADDED_SCORE, PADDING_SCORE, sentencepiece_scores
from qtool.conversion.tokenizers.splitting import BY_NAME
from qtool.conversion.tokenizers.stops import stop_keys
from qtool.conversion.tokenizers.templates import variables_used
from qtool.errors import Finding, QtoolError, Severity
from qtool.formats.gguf.values import Keys, array_of, value_of
from qtool.jsontext import Json
from qtool.models.side_files import SideFiles

#: For these the converter writes two keys even where they repeat llama.cpp's defaults.
_STATING_DEFAULTS, _STARCODER_SIZE = ("llama", "mistral", "mixtral"), 49152
_WITH_TOKEN_TYPES = ("bert", "roberta", "xlm-roberta")
_NEWLINE_BESIDE_TEXT = re.compile(r"\n[^\n]|[^\n]\n")


def tokenizer_keys(
    files: SideFiles, config: Json, rows: int, pre: str | None
) -> tuple[Keys, list[Finding]]:
    """The `tokenizer.*` keys for a model whose embedding has `rows` rows.

    `pre` is the user's name for the pre-tokenizer, which is then taken on trust. A way in which
    llama.cpp would differ from transformers is an error among the findings, or a note for a habit.
    """
    folder = read_folder(files, config)
    if folder is None:
        raise QtoolError(
            "missing_tokenizer",
            "there is no tokenizer.json or tokenizer.model beside the weights, and llama.cpp "
            "needs the tokenizer inside the file; download them into the folder",
        )
    kind = folder.description.kind
    if kind not in (BYTE_LEVEL, SENTENCEPIECE, WORDPIECE, UNIGRAM, "BPE"):
        message = f"the tokenizer is a {kind:.40} model, but llama.cpp has only"
        raise QtoolError("unknown_tokenizer", f"{message} BPE, WordPiece and Unigram")
    findings = list(check_rows(folder.description, rows))
    if findings and findings[0].severity == "error":
        raise QtoolError("mismatch", findings[0].message)
    writer = _KeyWriter(folder, rows, pre)
    findings += [found for found in check_merges(folder.description) if found.severity == "error"]
    return writer.keys, findings + writer.findings


class _KeyWriter:
    def __init__(self, folder: FolderTokenizer, rows: int, pre: str | None) -> None:
        self.keys: Keys = {}
        self.findings: list[Finding] = []
        self._folder, self._source, self._rows = folder, folder.description, rows
        self._count = min(rows, len(self._source.tokens))
        self._types = np.full(rows, UNUSED, np.int32)
        self._types[: self._count] = self._source.types[:rows]
        self._is_splitting_settled = bool(pre)
        if self._source.kind == SENTENCEPIECE:
            self._write_sentencepiece(pre)
        elif self._source.kind == UNIGRAM:
            self._write_unigram(pre)
        elif self._source.kind == WORDPIECE:
            self._write_wordpiece(pre)
        else:
            self._write_byte_level(pre)
        self.keys[names.TOKENS] = pack_texts(in_batches(self._spelled_tokens()))
        self.keys[names.TYPES] = pack_numbers(self._types, "int32")
        self._write_adding()
        self._write_roles()
        self._write_templates()
        self._write_options()
        self._verify()

    def _set(self, key: str, plain: str | bool | int) -> None:
        self.keys[key] = value_of(plain)

    def _report(self, code: str, severity: Severity, message: str) -> None:
        self.findings.append(Finding(code, severity, message))

    def _spelled_tokens(self) -> Iterator[str]:
        is_wordpiece = self._source.kind == WORDPIECE
        for text, type in zip(self._source.tokens, self._types.tolist(), strict=False):
            if is_wordpiece and type == NORMAL:
                yield text[2:] if text.startswith("##") and text != "##" else SPACE + text
            else:
                yield text
        yield from map(placeholder, range(self._count, self._rows))

    def _write_byte_level(self, pre: str | None) -> None:
        self._set(names.MODEL, "gpt2")
        self._set(names.PRE, pre or self._pre_tokenizer())
        self.keys[names.MERGES] = self._source.merges or pack_texts([])

    def _pre_tokenizer(self) -> str:
        """The most usual of the names under which every build of llama.cpp is exact."""
        source, rows = self._source, self._folder.pre_tokenizers
        if not rows:
            self._is_splitting_settled = True
            patterns = " then ".join(source.rules.patterns or ()) or "none"
            self._report(
                "tokenizer",
                "error",
                f"the pre-tokenizer in tokenizer.json ({patterns:.300}) is not one that qtool "
                "knows, and under a wrong name llama.cpp would tokenize wrongly; if you know its "
                f"name there, add --set {names.PRE}=NAME",
            )
            return "default"
        wanted = source.rules.ignores_merges
        alike = [row for row in rows if row.ignores_merges == wanted and row.suits_every_build]
        # Where the merges reach every token, it makes no difference whether they are ignored.
        if alike and alike[0] is not rows[0] and unreached_words(source):
            return alike[0].name
        return rows[0].name

    def _write_sentencepiece(self, pre: str | None) -> None:
        source = self._source
        if self._suits_gemma4():
            self._set(names.MODEL, "gemma4")
            assert source.merges is not None
            self.keys[names.MERGES] = source.merges
            parsed = [n for n in source.numbers(GEMMA4_PARSED).values() if n < self._rows]
            self._types[parsed] = USER_DEFINED
            scores = np.full(self._rows, ADDED_SCORE, np.float32)
        else:
            self._set(names.MODEL, "llama")
            self._set(names.PRE, pre or "default")
            scores = sentencepiece_scores(self._folder, self._types)
        self.keys[names.SCORES] = pack_numbers(scores, "float32")
        if source.rules.space_prefix == "never":
            self._set(names.SPACE_PREFIX, False)

    def _suits_gemma4(self) -> bool:
        """Whether it is Gemma 4's, for which llama.cpp has merges, but cuts at line ends."""
        source = self._source
        if not self._folder.model_type.startswith("gemma4") or source.merges is None:
            return False
        lines = (n for n, text in enumerate(source.tokens) if "\n" in text)
        return source.rules.space_prefix == "never" and not any(
            source.types[n] == NORMAL and _NEWLINE_BESIDE_TEXT.search(source.tokens[n])
            for n in lines
        )

    def _write_unigram(self, pre: str | None) -> None:
        source, rules = self._source, self._source.rules
        assert source.scores is not None
        scores = np.full(self._rows, PADDING_SCORE, np.float32)
        scores[: self._count] = source.scores[: self._rows]
        if source.roles.get("unk", self._rows) < self._count:
            self._types[source.roles["unk"]] = UNKNOWN
        self._set(names.MODEL, "t5")
        self._set(names.PRE, pre or "default")
        self.keys[names.SCORES] = pack_numbers(scores, "float32")
        self._set(names.SPACE_PREFIX, rules.space_prefix != "never")
        self._set(names.COLLAPSE_SPACES, rules.collapses_spaces)
        if rules.charsmap:
            self.keys[names.CHARSMAP] = pack_numbers(np.frombuffer(rules.charsmap, "u1"), "uint8")

    def _write_wordpiece(self, pre: str | None) -> None:
        normalizers = self._source.rules.normalizers
        self._set(names.MODEL, "bert")
        self._set(names.PRE, pre or "jina-v2-en")  # the converter's name, which llama.cpp ignores
        self._set(names.LOWERCASE_KEY, LOWERCASE in normalizers)
        if (STRIP_ACCENTS in normalizers) != (LOWERCASE in normalizers):
            self._set(names.STRIP_ACCENTS_KEY, STRIP_ACCENTS in normalizers)

    @property
    def _appended(self) -> tuple[int, ...]:
        """llama.cpp cannot generate after a prompt that it has ended with EOS."""
        return () if self._source.generates else self._source.after

    def _write_adding(self) -> None:
        """A flag is written where it is not llama.cpp's default, or where the files state it."""
        source, folder, model = self._source, self._folder, self.keys[names.MODEL].plain
        known = BY_NAME.get(self.keys[names.PRE].plain) if model == "gpt2" else None
        processors = [step["type"] for step in steps(folder.document, "post_processor")]
        is_stated = {
            role: "ByteLevel" in processors or f"add_{role}_token" in folder.settings
            for role in ("bos", "eos")
        }
        is_stated["bos"] |= not known or known.adds_bos
        is_stated["bos"] |= folder.model_type in _STATING_DEFAULTS and self._rows == _STARCODER_SIZE
        if source.before or is_stated["bos"]:
            self._set(names.ADD_BOS, bool(source.before) or model == "gemma4")
        if source.after or is_stated["eos"] or model == "t5":
            self._set(names.ADD_EOS, bool(self._appended))
        # Between two texts llama.cpp puts EOS, if it is added at all, and then the separator.
        if between := tokens_around(folder.document, pair=True)[1]:
            separators = (source.roles.get("sep"), source.roles.get("eos"))
            has_more = len(between) > len(self._appended)
            self._set(names.ADD_SEP, has_more and between[-1] in separators)

    def _write_roles(self) -> None:
        source = self._source
        roles = {role: number for role, number in source.roles.items() if number < self._rows}
        if source.before:
            roles["bos"] = source.before[0]
        if self._appended:
            roles["eos"] = self._appended[-1]
            if source.kind == WORDPIECE:
                roles["sep"] = self._appended[-1]
        if names.ADD_SEP in self.keys and self.keys[names.ADD_SEP].plain and "eos" in roles:
            roles.setdefault("sep", roles["eos"])
        for role, number in roles.items():
            self._set(names.ROLE_KEYS[role], number)
        if source.generates:
            stops, findings = stop_keys(source, self._types, eos=roles.get("eos"))
            self.keys |= {key: value_of(number) for key, number in stops.items()}
            self.findings += findings

    def _write_templates(self) -> None:
        templates = dict(self._source.templates)
        if "default" in templates:
            self._set(names.TEMPLATE, templates.pop("default"))
        for name, text in templates.items():
            self._set(f"{names.TEMPLATE}.{name}", text)
        if templates:
            self.keys[names.TEMPLATE_NAMES] = array_of(templates, "string")

    def _write_options(self) -> None:
        source, folder, rules = self._source, self._folder, self._source.rules
        if isinstance(cleans := folder.settings.get("clean_up_tokenization_spaces"), bool):
            self._set(names.CLEAN_SPACES, cleans)
        states_prefix = isinstance(folder.settings.get("add_prefix_space"), bool)
        if states_prefix and folder.model_type in _STATING_DEFAULTS:
            has_prefix = rules.space_prefix != "never" and source.kind in (SENTENCEPIECE, UNIGRAM)
            self._set(names.SPACE_PREFIX, has_prefix)
        known = BY_NAME.get(self.keys[names.PRE].plain) if names.PRE in self.keys else None
        if "NFC" in rules.normalizers or (known and known.has_nfc):
            self._set(names.NFC_KEY, "NFC" in rules.normalizers)
        has_metaspace = any(
            s["type"] == "Metaspace" for s in steps(folder.document, "pre_tokenizer")
        )
        if has_metaspace and rules.space_prefix != "unconditional":
            self._set(names.PREPEND_SCHEME, rules.space_prefix)
        if folder.model_type in _WITH_TOKEN_TYPES:
            self._set(names.TOKEN_TYPE_COUNT, folder.config.get("type_vocab_size", 2))
        if source.lstrip != usual_lstrip(source):
            self.keys[names.LSTRIP] = array_of(sorted(source.lstrip), "int32")
        if source.rstrip:
            self.keys[names.RSTRIP] = array_of(sorted(source.rstrip), "int32")

    def _verify(self) -> None:
        source = self._source
        name = "phi-3" if needs_phi3_name(source, source.rstrip) else "model"
        written = describe_keys(self.keys | {"general.name": value_of(name)})
        assert written is not None
        written.generates = source.generates
        sides = Sides(source, written, a_name="the folder", b_name="llama.cpp")
        if any(template_differences(sides)):
            self._define_variables(written)
        faults = [*written.faults, *check_bytes(written)]
        reported = {found.code for found in self.findings if found.severity == "error"}
        for found in differences(sides, with_splitting=not self._is_splitting_settled):
            if found.code != "stop_tokens" or found.code not in reported:
                faults.append(
                    Finding(found.code, "note" if found.is_mild else "error", found.message)
                )
        self.findings += [*faults, *habits(source, written)]
        if self._folder.description.keeps_digits:
            message = "the file sets digits apart as tokenizer.json does, though transformers 5"
            self._report("tokenizer", "note", f"{message} omits that step")
        if self._folder.has_unfit_class:
            message = "transformers would load this tokenizer with a class of another kind"
            self._report("tokenizer", "note", f"{message}; the file follows the tokenizer's own")

    def _define_variables(self, written: TokenizerDescription) -> None:
        """llama.cpp gives a template only BOS and EOS, from the keys. Have it set its own."""
        wanted, given = variables_used(self._source), variables_used(written)
        lines = [
            f"{{% set {name} = {json.dumps(wanted.get(name, ''), ensure_ascii=False)} %}}\n"
            for name in sorted(wanted | given)
            if wanted.get(name) != given.get(name)
        ]
        written.templates["default"] = "".join(lines) + written.templates["default"]
        self._set(names.TEMPLATE, written.templates["default"])
