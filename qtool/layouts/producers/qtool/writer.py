"""Writing qtool's own layout, as docs/format.md specifies it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from json.encoder import encode_basestring_ascii as quoted
from math import prod

from qtool.arrays import Mapped, Packed, grid_shape
from qtool.errors import QtoolError
from qtool.formats.base import Metadata
from qtool.kernels.dtypes import FLOAT4
from qtool.kernels.operands import Shape
from qtool.layouts.producers.handmade import owners_of
from qtool.layouts.producers.qtool import HEADER_KEY, VERSION
from qtool.layouts.writer import LayoutDescription, ShardContents, StoredTensor, Writer, WriteTarget
from qtool.models.config import STOP_FOR_TRANSFORMERS
from qtool.schemes.blocking import inferred_blocks
from qtool.schemes.parameters import affine, stored_scale, stored_zero_point
from qtool.schemes.settings import Settings
from qtool.schemes.tensor import Tensor
from qtool.schemes.types import TYPES


class QtoolWriter(Writer):
    """A tensor's form is its entry in the header, with gaps for its name and its arrays' names."""

    name = "qtool"

    def __init__(self, target: WriteTarget) -> None:
        super().__init__(target)
        #: The names that a reader of hand-made files would find a scale or zero point for.
        self._accompanied = {owner for name in target.tensors for owner in owners_of(name)}

    def choices(self) -> tuple[str, ...]:
        return tuple(f"int{bits}" for bits in range(2, 9))

    def with_defaults(self, given: Settings) -> Settings:
        if given.type and TYPES[given.type].block_type:
            message = f"{given.type} is a type of GGUF files alone; write a .gguf, or choose int4"
            raise QtoolError("usage", message)
        return given

    def adapted(self, tensor: Tensor) -> Tensor:
        if scaled := tensor.scaled:
            if tensor.type == "nvfp4" and isinstance(scaled.scale, Mapped):
                # Its scales are quotients, which only float32 holds.
                tensor = replace(tensor, type=FLOAT4)
            if prod(scaled.block_shape) > 1:
                # Blocks that run across the ends of rows are kept as the parts that do not.
                tensor = replace(tensor, block_shape=scaled.block_shape)
        return tensor

    def admits(self, tensor: Tensor) -> bool:
        return tensor.layout != self.name  # its own tensors need their entry in the new header

    def store(self, tensor: Tensor, settings: Settings | None) -> StoredTensor:
        scaled, qtype = affine(tensor, self.name), TYPES[tensor.type]
        parts = {"codes": Packed(scaled.codes, qtype.bits) if qtype.bits < 8 else scaled.codes}
        parts["scale"], tensor_scale = stored_scale(scaled, qtype)
        if zero_point := stored_zero_point(scaled):
            parts["zero_point"] = zero_point
        if tensor_scale:
            parts["tensor_scale"] = tensor_scale
        name, blocks = tensor.name, scaled.block_shape
        is_plain = not self._seems_accompanied(name) and _reads_plainly(
            qtype.name, scaled.shape, blocks, self.target.container
        )
        stored = {name if is_plain else self._name_for(name, "packed"): parts["codes"]}
        for role, array in parts.items():
            if role != "codes":
                stored[self._name_for(name, role)] = array
        return StoredTensor(stored, _form(qtype.name, scaled.shape, blocks, tensor.dtype, *parts))

    def _seems_accompanied(self, name: str) -> bool:
        """Whether a reader of hand-made files could take another tensor's array for its scale."""
        if name.endswith("_tensor") and name.removesuffix("_tensor") in self.target.tensors:
            return True
        return name in self._accompanied

    def _name_for(self, tensor: str, role: str) -> str:
        """A name for one of a tensor's arrays, which no other tensor has or can ask for."""
        wanted = f"{tensor}_{role}"
        if role == "tensor_scale" and f"{tensor}_tensor" in self.target.tensors:
            wanted += "_0"  # or it would be that other tensor's `scale`
        free, number = wanted, 0
        while free in self.target.tensors:
            number += 1
            free = f"{wanted}_{number}"
        return free

    def header_bytes(self, tensor: Tensor) -> int:
        return super().header_bytes(tensor) * (3 if tensor.layout == self.name else 1)

    def metadata(self, shard: ShardContents) -> Metadata:
        entries = super().metadata(shard)
        entries.pop(HEADER_KEY, None)
        if any(tensor.name in shard.forms for tensor in shard.tensors):
            entries[HEADER_KEY] = _header(shard.tensors, shard.forms)
        return dict(entries)

    def describe(self, tensors: list[Tensor], forms: Mapping[str, str]) -> LayoutDescription:
        """The config's entries serve only to stop a loader that does not know the layout."""
        if not (forms and self.target.has_config):
            return LayoutDescription()
        return LayoutDescription({"quant_method": self.name}, more_config=STOP_FOR_TRANSFORMERS)


def _header(tensors: list[Tensor], forms: Mapping[str, str]) -> Iterator[str]:
    """The JSON text in pieces, since it can be very long."""
    described = (
        form % (quoted(tensor.name), *map(quoted, tensor.stored))
        for tensor in tensors
        if (form := forms.get(tensor.name))
    )
    before = f'{{"version":{VERSION},"tensors":{{'
    while piece := ",".join(islice(described, 1000)):
        yield before + piece
        before = ","
    yield "}}"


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
