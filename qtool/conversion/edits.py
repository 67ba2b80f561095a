"""`--set` and `--unset`: editing a GGUF file's keys, in the types that llama.cpp expects."""

import inspect
import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from qtool.errors import QtoolError, blame, from_os_error, suggest
from qtool.extras import optional_package
from qtool.formats.gguf.values import KINDS, Keys, Plain, Value, value_of
from qtool.formats.gguf.writing import SPLIT_KEYS
from qtool.models.side_files import decoded_text

#: The words for types: GGUF's own, short forms such as `u32`, and each with `[]` for an array.
_TYPES = {kind: kind for kind in KINDS if kind != "array"}
_TYPES |= {re.sub(r"(?<=.)\D+", "", kind): kind for kind in KINDS if kind[-1].isdigit()}
_TYPES |= {"str": "string", "int": "int32", "uint": "uint32", "float": "float32"}
_TYPES |= {f"{word}[]": f"{kind}[]" for word, kind in _TYPES.items()}
#: Keys that the writer adds, so that they can be removed though conversion does not give them.
_WRITTEN_LATER = ("general.file_type", "general.quantization_version")
#: llama.cpp aborts on tensors that are less aligned than this. Beyond the most, files only swell.
_LEAST_ALIGNMENT, _MOST_ALIGNMENT = 32, 1 << 21
_OWN_KEY = "qtool writes this key itself; see --max-shard-size"
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}
#: Standard keys for which the `gguf` package, or an older release of it, has no plain method.
_STANDARD = {
    r"tokenizer\.(chat_template(\.\w+)?|huggingface\.json)": "string",
    r"tokenizer\.ggml\.metaspace\.prepend_scheme": "string",
    r"tokenizer\.chat_templates": "string[]",
    r"tokenizer\.ggml\.(clean_spaces|normalizer\.nfc)": "bool",
    r"tokenizer\.ggml\.(bos|eos|eot|eom|fim_\w{3}|prefix|middle|suffix)_token_id": "uint32",
    r"general\.(base_model|dataset)\.\d+\.\w+|quantize\.imatrix\.(file|dataset)": "string",
}


@dataclass(frozen=True)
class KeyEdits:
    #: The text given for each key of `--set`.
    assigned: Mapping[str, str] = field(default_factory=dict)
    removed: tuple[str, ...] = ()

    @classmethod
    def parse(cls, assignments: Iterable[str], removals: Iterable[str]) -> "KeyEdits":
        assigned = {}
        for assignment in assignments:
            key, sign, text = _in_utf8(assignment, "--set").partition("=")
            if not key.strip() or not sign:
                example = "such as general.name=Tiny"
                raise QtoolError("usage", f"--set takes KEY=VALUE, {example}, not '{assignment}'")
            assigned[key.strip()] = text
        removed = tuple(_in_utf8(key, "--unset").strip() for key in removals)
        for key in removed:
            if key in assigned:
                raise QtoolError("usage", f"{key} is given to both --set and --unset")
        return cls(assigned, removed)

    @property
    def edited(self) -> set[str]:
        return {*self.assigned, *self.removed}

    def applied(self, keys: Keys) -> Keys:
        keys = dict(keys)
        for key, given in self.assigned.items():
            with blame(f"--set {key}"):
                keys[key] = _value(key, given, keys)
        for key in self.removed:
            if key in SPLIT_KEYS:
                raise QtoolError("usage", _OWN_KEY, f"--unset {key}")
            if key not in keys and key not in _WRITTEN_LATER:
                message = f"the file has no such key{suggest(key, keys)}"
                raise QtoolError("usage", message, f"--unset {key}")
        return {key: value for key, value in keys.items() if key not in self.removed}


def _in_utf8(text: str, option: str) -> str:
    """Python keeps the bytes of an argument that are not UTF-8 as lone surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise QtoolError("usage", f"{option} takes text in UTF-8, not {text!a:.60}") from None
    return text


def _value(key: str, given: str, keys: Keys) -> Value:
    if key in SPLIT_KEYS:
        raise QtoolError("usage", _OWN_KEY)
    stated, text = split_type(given)
    name = keys["general.architecture"].plain if "general.architecture" in keys else ""
    known = keys[key].type if key in keys else _standard_type(key, str(name))
    if known == "string" and stated != known:
        stated, text = None, given  # text may well begin as a type does
    if known and stated and stated != known:
        raise QtoolError("usage", f"this key is {known}, and llama.cpp would reject {stated}")
    if not (type := known or stated):
        raise QtoolError(
            "usage",
            f"this key is neither in the file nor standard{suggest(key, keys)}, so give its type, "
            f"as in {key}=string:VALUE; others include bool, uint32, float32 and string[]",
        )
    value = _parsed(_read(text[1:]) if text.startswith("@") else text, type)
    if key == "general.alignment":
        _require_alignment(value)
    return value_of(_checked(value, type), type)


def _require_alignment(value: Plain) -> None:
    number = value if isinstance(value, int) else 0
    if not _LEAST_ALIGNMENT <= number <= _MOST_ALIGNMENT or number.bit_count() != 1:
        wanted = f"a power of two from {_LEAST_ALIGNMENT}, which llama.cpp needs"
        raise QtoolError("usage", f"it must be {wanted}, to {_MOST_ALIGNMENT}; not {value!r:.60}")


def split_type(given: str) -> tuple[str | None, str]:
    """`TYPE:VALUE` as its parts. Text that starts with no type, such as a URL, is all value."""
    word, colon, rest = given.partition(":")
    return (_TYPES[word.lower()], rest) if colon and word.lower() in _TYPES else (None, given)


def _read(name: str) -> str:
    try:
        return decoded_text(Path(os.path.expanduser(name)).read_bytes(), name)
    except OSError as error:
        raise from_os_error(error, name) from None


def _parsed(text: str, type: str) -> Plain:
    try:
        if type.endswith("[]"):
            if text.lstrip().startswith("["):
                return json.loads(text)
            return [_parsed(item.strip(), type[:-2]) for item in text.split(",") if text]
        if type == "bool":
            return _TRUTHS[text.strip().lower()]
        return text if type == "string" else float(text) if "float" in type else int(text)
    except (ValueError, KeyError, RecursionError):
        raise QtoolError("usage", f"{text!r:.60} cannot be stored as {type}") from None


def _checked(value: Plain, type: str) -> Plain:
    """`struct` would take anything for a boolean, and text for a list of its characters."""
    if type.endswith("[]") and isinstance(value, list) and type in _TYPES:
        return [_checked(item, type[:-2]) for item in value]
    if type.endswith("[]") or isinstance(value, bool) != (type == "bool"):
        raise QtoolError("usage", f"{value!r:.60} cannot be stored as {type}")
    return value


def _standard_type(key: str, architecture: str) -> str | None:
    listed = (type for pattern, type in _STANDARD.items() if re.fullmatch(pattern, key))
    return next(listed, None) or _standard_types(architecture).get(key)


@cache
def _standard_types(architecture: str) -> dict[str, str]:
    """The `gguf` package records a key's type only in the method that writes it, so call those."""
    gguf = optional_package("gguf", purpose="finding the type of a standard key")
    found: dict[str, str] = {}
    for name, method in inspect.getmembers(gguf.GGUFWriter, inspect.isfunction):
        hints = [str(p.annotation) for p in inspect.signature(method).parameters.values()][1:]
        if not name.startswith("add_") or len(hints) != 1:
            continue
        writer, hint = gguf.GGUFWriter(None, architecture), hints[0]
        samples = {"str": "?", "float": 1.0, "bool": True}
        sample = next((sample for word, sample in samples.items() if word in hint), 1)
        is_list = hint.startswith(("Sequence", "list", "Iterable"))
        with suppress(AttributeError, TypeError, ValueError):
            enumeration = getattr(gguf, hint, None)
            method(
                writer, next(iter(enumeration)) if enumeration else [sample] if is_list else sample
            )
        found |= {key: from_package(value).type for key, value in writer.kv_data[0].items()}
    return found


def from_package(given: Any) -> Value:
    """The `gguf` package's `GGUFValue`."""
    if KINDS[given.type] != "array":
        return value_of(given.value, KINDS[given.type])
    return value_of(given.value, f"{KINDS[given.type.get_type(given.value[0])]}[]")
