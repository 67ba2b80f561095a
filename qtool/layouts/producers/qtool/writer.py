"""Writing qtool's own layout, as docs/format.md specifies it."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from json.encoder import encode_basestring_ascii as quoted
from math import prod

from qtool.arrays import Array, Mapped, Packed, grid_shape
from qtool.errors import QtoolError
from qtool.formats.base import Metadata
from qtool.jsontext import Json
from qtool.kernels.dtypes import FLOAT4
from qtool.kernels.operands import Shape
from qtool.layouts.producers.handmade import owners_of
from qtool.layouts.producers.qtool import HEADER_KEY, VERSION
from qtool.layouts.writer import Model, Part, Writer
from qtool.schemes.blocking import inferred_blocks
from qtool.schemes.parameters import affine, stored_scale, stored_zero_point
from qtool.schemes.settings import Settings
from qtool.schemes.tensor import Tensor
from qtool.schemes.types import TYPES


class QtoolWriter(Writer):
    name = "qtool"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._added: set[str] = set()
        #: The names that a reader of hand-made files would find a scale or zero point for.
        self._accompanied = {owner for name in model.tensors for owner in owners_of(name)}
        #: For each tensor, its description with gaps for its name and those of its arrays.
        self._descriptions: dict[str, str] = {}

    def choices(self) -> tuple[str, ...]:
        return tuple(f"int{bits}" for bits in range(2, 9))

    def settings(self, given: Settings) -> Settings:
        if given.type and TYPES[given.type].block_type:
            message = f"{given.type} is a type of GGUF files alone; write a .gguf, or choose int4"
            raise QtoolError("usage", message)
        return given

    def adapted(self, tensor: Tensor) -> Tensor:
        if scaled := tensor.scaled:
            if tensor.type == "nvfp4" and isinstance(scaled.scale, Mapped):
                tensor = replace(
                    tensor, type=FLOAT4
                )  # its scales are quotients, which float32 holds
            if prod(scaled.block_shape) > 1:
                # Blocks that run across the ends of rows are kept as the parts that do not.
                tensor = replace(tensor, block_shape=scaled.block_shape)
        return tensor

    def admits(self, tensor: Tensor) -> bool:
        return tensor.layout != self.name  # its own tensors need their entry in the new header

    def store(self, tensor: Tensor) -> dict[str, Array]:
        scaled, qtype = affine(tensor, self.name), TYPES[tensor.type]
        parts = {"codes": Packed(scaled.codes, qtype.bits) if qtype.bits < 8 else scaled.codes}
        parts["scale"], tensor_scale = stored_scale(scaled, qtype)
        if zero_point := stored_zero_point(scaled):
            parts["zero_point"] = zero_point
        if tensor_scale:
            parts["tensor_scale"] = tensor_scale
        name, blocks = tensor.name, scaled.block_shape
        is_plain = name not in self._accompanied and _reads_plainly(
            qtype.name, scaled.shape, blocks, self.model.container
        )
        stored = {name if is_plain else self._free(f"{name}_packed"): parts["codes"]}
        for role, array in parts.items():
            if role != "codes":
                stored[self._free(f"{name}_{role}")] = array
        if tensor_scale:
            self._accompanied.add(f"{name}_tensor")
        self._descriptions[name] = _form(qtype.name, scaled.shape, blocks, tensor.dtype, *parts)
        return stored

    def _free(self, name: str) -> str:
        free, number = name, 0
        while free in self._added or free in self.model.tensors:
            free = f"{name}_{(number := number + 1)}"
        if name.endswith("_tensor_scale"):  # the one name that two tensors can both ask for
            self._added.add(free)
        return free

    def header_bytes(self, tensor: Tensor) -> int:
        return super().header_bytes(tensor) * (3 if tensor.layout == self.name else 1)

    def metadata(self, part: Part) -> Metadata:
        entries = {key: value for key, value in super().metadata(part).items() if key != HEADER_KEY}
        if any(tensor.name in self._descriptions for tensor in part.tensors):
            entries[HEADER_KEY] = self._header(part.tensors)
        return entries

    def _header(self, tensors: list[Tensor]) -> Iterator[str]:
        described = (
            form % (quoted(tensor.name), *map(quoted, tensor.stored))
            for tensor in tensors
            if (form := self._descriptions.get(tensor.name))
        )
        before = f'{{"version":{VERSION},"tensors":{{'
        while run := ",".join(islice(described, 1000)):
            yield before + run
            before = ","
        yield "}}"

    def quantization_config(self, tensors: list[Tensor]) -> Json | None:
        """Only to keep a loader that finds a config from taking codes for weights."""
        return {"quant_method": self.name} if self._descriptions and self.model.has_config else None


@lru_cache(256)
def _reads_plainly(type: str, shape: Shape, blocks: Shape, container: str) -> bool:
    """Whether, with the header gone, the rules for hand-made files read it right or refuse."""
    if TYPES[type].bits < 8 or (container == "npz" and not TYPES[type].is_integer):
        return False
    try:
        return inferred_blocks(shape, grid_shape(shape, blocks)) == blocks
    except QtoolError:
        return True


@lru_cache(256)
def _form(type: str, shape: Shape, blocks: Shape, dtype: str | None, *roles: str) -> str:
    facts = {"type": type, "shape": shape, "block_shape": blocks, "dtype": dtype}
    gaps = "".join(f',"{role}":%s' for role in roles)
    return f"%s:{json.dumps(facts, separators=(',', ':'))[:-1]}{gaps}}}"


WRITER = QtoolWriter
