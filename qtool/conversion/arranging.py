"""A Hugging Face model's tensors as a GGUF file has them: renamed, reordered and stacked."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from qtool.arrays import Array, Cast, Gathered, InMemory, Stacked
from qtool.conversion.pairing import shifted
from qtool.errors import Finding, QtoolError, blame, listing
from qtool.kernels.ggml import BLOCKS
from qtool.kernels.operands import Data
from qtool.models.gguf_names import DERIVED, HEAD, VISION, Naming, Origin
from qtool.schemes.exact import exact_blocks, exact_type
from qtool.schemes.ggml import Blocks
from qtool.schemes.tensor import Tensor

TWO_STEPS = (
    "make a float GGUF file with llama.cpp's convert_hf_to_gguf.py, which qtool can then quantize"
)


class Arranged(NamedTuple):
    """How one tensor of the file is made."""

    parts: list[Tensor]  # already `[outputs, inputs]`
    origin: Origin

    def rows(self, arrays: list[Array]) -> Array:
        """The parts' values, or their rows of blocks, in llama.cpp's order."""
        if self.origin.stacked:
            return Stacked(arrays)
        return Gathered(arrays[0], 0, self.origin.rows) if self.origin.rows else arrays[0]

    def source_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(re.sub(r"\[\d+\]$", "", part.name) for part in self.parts))

    def blocks(self) -> Blocks:
        """The parts' own codes, in the smallest of GGML's types that holds them all."""
        codes = [part.scaled for part in self.parts if part.scaled and len(part.shape) == 2]
        types = {exact_type(each) for each in codes}
        if len(codes) < len(self.parts) or None in types:
            first = self.parts[0]
            raise QtoolError(
                "inexact",
                f"no GGML type holds {first.type} in blocks of {list(first.block_shape or ())} "
                "exactly; use `qtool dequantize`, or `qtool quantize` for new codes",
            )
        type = max(map(str, types), key=lambda name: BLOCKS[name].nbytes)
        return Blocks(self.rows([exact_blocks(each, type).data for each in codes]), type)

    def tensor(self, name: str) -> Tensor:
        first, stacked = self.parts[0], self.origin.stacked
        arrays = [part.data for part in self.parts]
        if len({array.dtype for array in arrays}) > 1:
            arrays = [Cast(array, "float32") for array in arrays]
        data = self.rows(arrays)
        stored = {key: array for part in self.parts for key, array in part.stored.items()}
        if self.origin.offset:
            first = replace(first, block_shape=None)
            data = shifted(data, self.origin.offset)
        elif stacked:
            first = next((part for part in self.parts if part.quantized), first)
        type = first.type if first.quantized else data.dtype
        blocks = first.block_shape and (1,) * stacked + first.block_shape
        return replace(first, name=name, data=data, type=type, block_shape=blocks, stored=stored)


def arrange(
    naming: Naming, tensors: Mapping[str, Tensor], is_tied: bool, findings: list[Finding]
) -> dict[str, Arranged]:
    """Every tensor of the file. One that is missing, or that is left over, is an error."""
    model = naming.architecture
    pool: dict[str, Tensor] = {}
    for name, tensor in naming.one_by_one(tensors).items():
        if DERIVED.fullmatch(name) or VISION.fullmatch(name):
            continue
        if (first := pool.setdefault(model.standard_name(name), tensor)) is not tensor:
            raise QtoolError("ambiguous", f"'{first.name}' and '{name}' are the same weight")
    if vision := [name for name in tensors if VISION.fullmatch(name)]:
        message = f"only the text model is written, without {listing(vision)}"
        findings.append(Finding("dropped", "warning", message))
    if model.always_tied and not is_tied:
        message = f"this model has its own output head, which llama.cpp's {model.name} cannot have"
        raise QtoolError("unsupported", message)
    if model.always_tied:
        pool.pop(f"{model.head}.weight", None)
    arranged, missing = {}, []
    for module in naming.modules():
        is_biased = re.fullmatch(model.biased, module.rpartition(".")[2])
        for name in (f"{module}.weight", *[f"{module}.bias"] * bool(is_biased)):
            pattern = naming.original(name)
            if pattern is None:
                continue
            count = naming.count("expert_count") if "{}" in pattern else 1
            names = [pattern.format(number) for number in range(min(count, len(pool) + 1))]
            parts = [pool.pop(original) for original in names if original in pool]
            if len(parts) == count:
                arranged[name] = _arranged(naming, name, parts, "{}" in pattern)
            elif parts or (name.endswith(".weight") and not (name == HEAD and is_tied)):
                found = {model.standard_name(part.name) for part in parts}
                missing += [original for original in names if original not in found]
    if pool:
        raise QtoolError(
            "unknown_tensor",
            f"{listing(tensor.name for tensor in pool.values())} has no place in the architecture "
            f"'{model.name}' as config.json describes it, and the model would be wrong without "
            f"it; if llama.cpp knows this model, {TWO_STEPS}",
        )
    if missing:
        message = f"the model that config.json describes needs {listing(missing)}, which is absent"
        raise QtoolError("missing_tensor", message)
    return arranged


def _arranged(naming: Naming, name: str, parts: list[Tensor], stacked: bool) -> Arranged:
    for part in parts:
        with blame(part.place):
            if part.problem:
                raise part.problem
            if not part.real:
                message = f"it is {part.type} with no scale, so not a weight that llama.cpp can use"
                raise QtoolError("missing_scale", message)
            rank = 1 if name.endswith(("_norm.weight", ".bias")) else 2
            if part.shape != parts[0].shape or len(part.shape) != rank or not part.size:
                raise QtoolError("shape", f"its shape {list(part.shape)} does not fit its layer")
    with blame(parts[0].place):
        origin = naming.origin(name, (len(parts),) * stacked + parts[0].shape)
    assert origin
    return Arranged([p.permuted((1, 0)) if origin.transposed else p for p in parts], origin)


def table(name: str, values: Data) -> Tensor:
    """A tensor that follows from the config."""
    return replace(Tensor.plain(name, InMemory(values)), stored={})
