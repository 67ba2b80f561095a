"""Storing a model's tensors in GGUF, once they have GGUF's names."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from qtool.errors import Finding, QtoolError, listing
from qtool.formats.base import TUNED_ENTRY
from qtool.formats.gguf.values import Keys, alignment_of, plain_values, value_of
from qtool.formats.gguf.writing import GGML_MAX_RANK, Description
from qtool.kernels.dtypes import FLOAT8
from qtool.kernels.ggml import BlockType
from qtool.layouts.producers.gguf import mixes
from qtool.layouts.writer import LayoutDescription, ShardContents, StoredTensor, Writer, WriteTarget
from qtool.models.identify import ARCHITECTURE_KEY, quantizer_rules_of
from qtool.models.roles import is_expert
from qtool.schemes.ggml import Blocks
from qtool.schemes.recipe import Recipe
from qtool.schemes.settings import Settings
from qtool.schemes.tensor import Tensor
from qtool.schemes.types import TYPES

WRITTEN_TYPES = tuple(name for name, qtype in TYPES.items() if qtype.block_type)
#: The form of a stored tensor is the type of its blocks, or None if it is not in blocks.
Forms = Mapping[str, BlockType | None]

#: llama.cpp adds these, or multiplies by them value by value, and has no kernels for other types.
_ONLY_F32 = re.compile(r"^token_types\.|^blk\..*(conv|_norm|ssm_[ad]$|\.bias$)")


class GgufHeader(NamedTuple):
    """The keys of a file, before its tensors have types."""

    keys: Keys
    #: The keys that the user has set or removed, which the writer leaves alone.
    edited: Collection[str] = ()
    #: The mix that `--type` named. Without one, the file's commonest type names it.
    mix: mixes.Mix | None = None


class GgufWriter(Writer):
    """What is common to a model converted from a folder and to one that is GGUF already."""

    name = "gguf"
    takes = ("pure", "set", "unset", "no_vision")
    max_rank = GGML_MAX_RANK

    def __init__(self, target: WriteTarget, header: GgufHeader) -> None:
        super().__init__(target)
        self.header = header
        values = plain_values(header.keys)
        self._alignment = alignment_of(values)
        self._rules = quantizer_rules_of(str(values.get(ARCHITECTURE_KEY)))

    def choices(self) -> tuple[str, ...]:
        return WRITTEN_TYPES

    def with_defaults(self, given: Settings) -> Settings:
        type = "MXFP4" if given.type == "mxfp4" else given.type or "Q8_0"
        if type not in WRITTEN_TYPES:
            choices = ", ".join((*WRITTEN_TYPES, "F16", "BF16", "F32"))
            raise QtoolError("usage", f"GGUF has no type {type}; choose from {choices}")
        return replace(given, type=type)

    def declines(self, tensor: Tensor, settings: Settings, recipe: Recipe) -> str | None:
        return "llama.cpp takes vectors only as F32" if len(tensor.shape) < 2 else None

    def float_dtype(self, tensor: Tensor, wanted: str, is_chosen: bool = False) -> str:
        if wanted == "float64":
            advice = "narrow it first: qtool dequantize SRC DST --cast floats --dtype float32"
            raise QtoolError("inexact", f"llama.cpp does not run float64; {advice}")
        is_insisted = is_chosen and wanted != tensor.type and len(tensor.shape) > 1
        is_needed = mixes.needs_float32(tensor.name, tensor.shape)
        if not is_insisted and (is_needed or self._rules.keeps_float32(tensor.name)):
            return "float32"
        return "bfloat16" if wanted in FLOAT8 else wanted

    def _new_blocks(self, tensor: Tensor) -> StoredTensor | None:
        """The tensor as stored, if its blocks were made for this file."""
        data = tensor.data
        if isinstance(data, Blocks) and data is not self.target.tensors[tensor.name].data:
            return StoredTensor({tensor.name: data.data}, data.block)
        return None

    def header_overhead(self) -> int:
        sizes = (8 + len(key.encode()) + len(value.data) for key, value in self.header.keys.items())
        return 256 + sum(sizes)

    def header_bytes(self, tensor: Tensor) -> int:
        return sum(256 + 2 * self._alignment + len(name.encode()) for name in tensor.stored)

    def metadata(self, shard: ShardContents) -> Description:
        is_first = shard.number == 0
        keys = self._keys_for(shard.all_tensors, shard.forms) if is_first else self.header.keys
        if TUNED_ENTRY in shard.inherited and TUNED_ENTRY not in self.header.edited:
            keys = {**keys, TUNED_ENTRY: value_of(shard.inherited[TUNED_ENTRY])}
        blocks = {t.name: block for t in shard.tensors if (block := shard.forms.get(t.name))}
        description = Description(keys, blocks, self.max_rank)
        if shard.shard_count == 1:
            return description
        arrays = sum(len(tensor.stored) for tensor in shard.all_tensors)
        return description.part(shard.number, shard.shard_count, arrays)

    def _keys_for(self, tensors: list[Tensor], forms: Forms) -> Keys:
        """The header's keys, with those that say how the file is quantized written anew."""
        given, edited, mix = self.header
        keys = {k: v for k, v in given.items() if k in edited or not k.startswith("quantize.")}
        mix = mix or _commonest_type(tensors, forms)
        written = {"general.file_type": mix.number, "general.quantization_version": 2}
        return keys | {key: value_of(value) for key, value in written.items() if key not in edited}

    def describe(self, tensors: list[Tensor], forms: Forms) -> LayoutDescription:
        sources = self.target.tensors
        spared = [t for t in tensors if not mixes.is_quantized_by_llama(t.name, t.shape)]
        narrowed = [t for t in spared if t.type not in ("float32", sources[t.name].type)]
        findings = []
        if broken := [tensor.name for tensor in narrowed if _ONLY_F32.search(tensor.name)]:
            message = f"llama.cpp computes with {listing(broken)} only as F32, and would abort"
            findings.append(Finding("tensors", "error", message))
        if delicate := [t.name for t in narrowed if t.quantized and t.name not in broken]:
            message = f"{listing(delicate)} is quantized, which llama-quantize never does; the "
            findings.append(Finding("delicate", "warning", f"{message}model may suffer"))
        return LayoutDescription(findings=findings)


class ConvertedWriter(GgufWriter):
    """A model from a folder. `exact_blocks` gives a quantized tensor's own codes, by its name."""

    is_for_another_runtime = True

    def __init__(
        self, target: WriteTarget, header: GgufHeader, exact_blocks: Callable[[str], Blocks]
    ) -> None:
        super().__init__(target, header)
        self._exact_blocks = exact_blocks

    def adapted(self, tensor: Tensor) -> Tensor:
        blocks = self._exact_blocks(tensor.name)
        return replace(tensor, data=blocks, type=blocks.type, block_shape=blocks.block_shape)

    def store(self, tensor: Tensor, settings: Settings | None) -> StoredTensor:
        if stored := self._new_blocks(tensor):
            return stored
        blocks = self._exact_blocks(tensor.name)
        return StoredTensor({tensor.name: blocks.data}, blocks.block)


class ProjectorWriter(ConvertedWriter):
    """A vision tower, whose tensors conversion has given the dtypes that llama.cpp needs."""

    def float_dtype(self, tensor: Tensor, wanted: str, is_chosen: bool = False) -> str:
        return wanted


def _commonest_type(tensors: list[Tensor], forms: Forms) -> mixes.Mix:
    """The mix named after the type that holds most values, among those that have a mix.

    llama.cpp calls a file of type MXFP4 "MXFP4 MoE", so a dense model gets that name only if
    it has no other blocks.
    """
    sizes = Counter[str]()
    for tensor in tensors:
        if mixes.is_quantized_by_llama(tensor.name, tensor.shape):
            block = forms.get(tensor.name)
            sizes[block.name if block else tensor.type] += tensor.size
    has_experts = any(is_expert(tensor.name) for tensor in tensors)
    if not has_experts and sizes.keys() & set(WRITTEN_TYPES) - {"MXFP4"}:
        del sizes["MXFP4"]
    named = (mixes.MIXES[type] for type, _ in sizes.most_common() if type in mixes.BY_TYPE)
    return next(named, mixes.MIXES["float32"])
