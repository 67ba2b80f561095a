"""An architecture's own keys in a GGUF header, as key rules write and read them.

Keys go by their names after the architecture's: `block_count` stands for `llama.block_count`.
"""

import re
import struct
from collections.abc import Mapping
from typing import Any

from qtool.arrays import whole
from qtool.errors import Finding, QtoolError, listing
from qtool.formats.gguf.values import KINDS, NUMBERS, Keys, Value, value_of
from qtool.jsontext import Json
from qtool.kernels.operands import Data
from qtool.schemes.tensor import Tensor

_LONGEST_TABLE = 1 << 16
_ARRAY_HEADER_BYTES = 16  # the types of the value and of its items, and their number
#: Keys outside an architecture's own that are known not to change what its layers compute.
_NOT_COMPUTATION = re.compile(r"(general|tokenizer|quantize|split|training|imatrix|mradermacher)\.")


class HeaderWriter:
    def __init__(self, architecture: str) -> None:
        self.architecture = architecture
        self.keys: Keys = {}
        #: Small tensors that follow from the config, such as `rope_freqs.weight`.
        self.tables: dict[str, Data] = {}
        self.findings: list[Finding] = []

    def put(self, key: str, value: Any, type: str | None = None) -> None:
        """By default an int is stored as uint32, ints in a list as int32, a float as float32."""
        if isinstance(value, list) and type is None:
            type = {bool: "bool[]", int: "int32[]", float: "float32[]"}[value[0].__class__]
        self.keys[f"{self.architecture}.{key}"] = value_of(value, type)

    def refuse(self, reason: str) -> None:
        """The file would compute something else. Only `--allow settings` lets it be written."""
        self.findings.append(Finding("settings", "error", reason))

    def note_habit(self, message: str) -> None:
        """llama.cpp differs from transformers even for the family's published models."""
        self.findings.append(Finding("llama_cpp_habit", "note", message))

    def limit_context(self, tokens: int, reason: str) -> None:
        """The file is exact only for so many tokens, so it claims no more."""
        if tokens < self.keys[f"{self.architecture}.context_length"].plain:
            self.put("context_length", tokens)
            message = f"the file's context is {tokens:,} tokens, as {reason}"
            self.findings.append(Finding("context", "note", message))


class HeaderReader:
    """It remembers what has been asked for, so that the rest can be reported as unknown."""

    def __init__(
        self, architecture: str, keys: Keys, tensors: Mapping[str, Tensor], fallbacks: Json
    ) -> None:
        self.architecture = architecture
        self.keys = keys
        self.tensors = tensors
        #: Settings that stand in for missing keys, so that the rest can still be read.
        self.fallbacks = fallbacks
        self.findings: list[Finding] = []
        #: Those of the findings for which llama.cpp does not load the file.
        self.load_errors: list[Finding] = []
        #: The full names of the keys that have been asked for, and the names of the tables.
        self.known: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        name = self.full_name(key)
        self.known.add(name)
        return in_full(self.keys[name]) if name in self.keys else default

    def __contains__(self, key: str) -> bool:
        return self.full_name(key) in self.keys

    @property
    def has_refused(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)

    def full_name(self, key: str) -> str:
        return f"{self.architecture}.{key}"

    def ignore(self, *keys: str) -> None:
        """These keys are known, and make no difference to what llama.cpp computes."""
        self.known.update(map(self.full_name, keys))

    def unknown_keys(self) -> list[str]:
        """The keys that no rule has read, and that are not known to be about something else."""
        return [k for k in self.keys if k not in self.known and not _NOT_COMPUTATION.match(k)]

    def unknown_key_faults(self) -> list[Finding]:
        if not (unknown := self.unknown_keys()):
            return []
        message = f"the key {listing(unknown)} is not known, and may change what the model computes"
        return [Finding("settings", "error", message)]

    def table(self, name: str, length: int) -> Data | None:
        """The values of a small tensor that stands for settings."""
        if (tensor := self.tensors.get(name)) is None:
            return None
        self.known.add(name)
        if tensor.shape != (length,) or not 0 < length <= _LONGEST_TABLE or not tensor.real:
            message = f"it has shape {list(tensor.shape)}, but should be {length} numbers"
            raise QtoolError("damaged", message, tensor.place)
        return tensor.data.values(whole(tensor.shape))

    def refuse(self, reason: str) -> None:
        """No config of transformers computes what llama.cpp does with these keys."""
        self.findings.append(Finding("settings", "error", reason))

    def reject(self, reason: str) -> None:
        """llama.cpp does not load a file with these keys."""
        self.refuse(reason)
        self.load_errors.append(self.findings[-1])

    def note_habit(self, message: str) -> None:
        """llama.cpp does not do what the keys, and so the config that is made of them, say."""
        self.findings.append(Finding("llama_cpp_habit", "note", message))


def in_full(value: Value) -> Any:
    """`Value.plain` gives only the length of a long array, such as one with an item a layer."""
    item_type = value.type.removesuffix("[]")
    if isinstance(value.plain, dict) and (item := NUMBERS.get(KINDS.index(item_type))):
        numbers = struct.iter_unpack(item.format, value.data[_ARRAY_HEADER_BYTES:])
        return [number for (number,) in numbers]
    return value.plain
