"""Writing qtool's own layout, as docs/format.md specifies it."""

import json
from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from math import prod

from qtool.arrays import Array, Mapped, Packed
from qtool.errors import QtoolError
from qtool.jsontext import Json
from qtool.kernels.dtypes import FLOAT4
from qtool.layouts.producers.handmade import companions
from qtool.layouts.producers.qtool import HEADER_KEY, VERSION
from qtool.layouts.writer import Model, Part, Writer
from qtool.schemes.blocking import inferred_blocks
from qtool.schemes.parameters import affine, stored_scale, stored_zero_point
from qtool.schemes.scaled import Scaled
from qtool.schemes.settings import Settings
from qtool.schemes.tensor import Tensor
from qtool.schemes.types import TYPES, QType


class QtoolWriter(Writer):
    name = "qtool"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._taken = set(model.tensors)
        self._descriptions: dict[str, str] = {}  # as JSON text, which takes least memory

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
        plainly = self._reads_plainly(tensor.name, scaled, qtype)
        names = {"codes": tensor.name if plainly else self._free(f"{tensor.name}_packed")}
        names |= {role: self._free(f"{tensor.name}_{role}") for role in parts if role != "codes"}
        description = {
            "type": qtype.name,
            "shape": scaled.shape,
            "block_shape": scaled.block_shape,
            "dtype": tensor.dtype,
        }
        self._descriptions[tensor.name] = _compact(description | names)
        return {names[role]: array for role, array in parts.items()}

    def _reads_plainly(self, name: str, scaled: Scaled, qtype: QType) -> bool:
        """Whether, with the header gone, the rules for hand-made files read it right or refuse."""
        if qtype.bits < 8 or (self.model.container == "npz" and not qtype.is_integer):
            return False
        if any(companions(name, self._taken).values()):
            return False
        try:
            return inferred_blocks(scaled.shape, scaled.scale.shape) == scaled.block_shape
        except QtoolError:
            return True

    def _free(self, name: str) -> str:
        numbered = (f"{name}_{n}" if n else name for n in count())
        free = next(candidate for candidate in numbered if candidate not in self._taken)
        self._taken.add(free)
        return free

    def header_bytes(self, tensor: Tensor) -> int:
        return super().header_bytes(tensor) * (3 if tensor.layout == self.name else 1)

    def metadata(self, part: Part) -> Mapping[str, str]:
        entries = {key: value for key, value in super().metadata(part).items() if key != HEADER_KEY}
        names = (tensor.name for tensor in part.tensors if tensor.name in self._descriptions)
        if described := ",".join(f"{_compact(n)}:{self._descriptions[n]}" for n in names):
            entries[HEADER_KEY] = f'{{"version":{VERSION},"tensors":{{{described}}}}}'
        return entries

    def quantization_config(self, tensors: list[Tensor]) -> Json | None:
        """Only to keep a loader that finds a config from taking codes for weights."""
        return {"quant_method": self.name} if self._descriptions and self.model.has_config else None


_compact = json.JSONEncoder(separators=(",", ":")).encode


WRITER = QtoolWriter
