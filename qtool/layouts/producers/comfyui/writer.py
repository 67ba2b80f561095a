"""Writing ComfyUI's single files, with a `comfy_quant` marker beside each quantized weight."""

import json
from dataclasses import replace

import numpy as np

from qtool.arrays import (
    Array,
    Box,
    InMemory,
    Mapped,
    Packed,
    View,
    extent,
    reshape,
    transpose,
    whole,
)
from qtool.kernels.dtypes import CARRIERS, E4M3
from qtool.kernels.operands import Data, Shape
from qtool.layouts.producers.comfyui.models import ComfyLoader
from qtool.layouts.shared.linear import LinearWriter, StoredLayer, holds
from qtool.layouts.writer import WriteTarget
from qtool.models.roles import module_of
from qtool.schemes.parameters import stored_scale
from qtool.schemes.recipe import Recipe
from qtool.schemes.scaled import Scaled, one_block
from qtool.schemes.settings import Settings
from qtool.schemes.tensor import Tensor
from qtool.schemes.types import TYPES


class ComfyWriter(LinearWriter):
    name = "comfyui"
    types = (E4M3, "float8_e5m2", "nvfp4")
    types_in_words = "float8_e4m3fn, float8_e5m2 and nvfp4"

    def __init__(self, target: WriteTarget) -> None:
        super().__init__(target)
        self._loader = ComfyLoader(target.tensors)
        if target.is_folder and target.config:
            raise self.refusal(
                "is a single file: a loader that went by this folder's config.json would take "
                "the codes for weights; end DST with .safetensors"
            )

    def choices(self) -> tuple[str, ...]:
        return ("nvfp4", E4M3)

    def why_float(self, tensor: Tensor, type: str) -> str | None:
        layer = module_of(tensor.name)
        packing = self._loader.why_unpacked(layer) if type == "nvfp4" else None
        return self._loader.why_unscaled(layer) or super().why_float(tensor, type) or packing

    def declines(self, tensor: Tensor, settings: Settings, recipe: Recipe) -> str | None:
        reason = super().declines(tensor, settings, recipe)
        if reason or recipe.qtype.name != "nvfp4":
            return reason
        return self._loader.why_best_unpacked(module_of(tensor.name))

    def with_defaults(self, given: Settings) -> Settings:
        given = super().with_defaults(replace(given, type=given.type or E4M3))
        if given.type == "nvfp4":
            return given
        if given.has_blocks and not given.per_tensor:
            raise self.refusal("has one scale for each FP8 tensor; leave out the block options")
        return replace(given, per_tensor=True)

    def misfit(
        self, type: str, shape: Shape, blocks: Shape, settings: Settings | None
    ) -> str | None:
        if type == "nvfp4":
            return "ComfyUI's nvfp4 is in multiples of 16" if any(n % 16 for n in shape) else None
        return None if blocks == one_block(shape) else "ComfyUI has one scale for an FP8 tensor"

    def layer(self, tensor: Tensor, scaled: Scaled, settings: Settings | None) -> StoredLayer:
        marker = np.frombuffer(json.dumps({"format": tensor.type}).encode(), np.uint8)
        if tensor.type == "nvfp4":
            if not isinstance(scaled.scale, Scaled) and not holds(E4M3, scaled.scale):
                raise self.refusal("multiplies by a factor where this divides; quantize it anew")
            parts = _nvfp4(scaled)
        else:
            scale = reshape(self.stored_scale(scaled.scale), ())
            parts = {"weight": scaled.codes, "weight_scale": scale}
        return StoredLayer(parts | {"comfy_quant": InMemory(marker)})


def _nvfp4(scaled: Scaled) -> dict[str, Array]:
    """High nibble first, and block scales in tiles of 128 rows by 4, as cuBLAS reads them."""
    scale, factor = stored_scale(scaled, TYPES["nvfp4"])
    assert factor
    down, across = -(-scale.shape[0] // 128), -(-scale.shape[1] // 4)
    padded = _Padded(scale, (down * 128, across * 4), scale.dtype)
    tiled = transpose(reshape(padded, (down, 4, 32, across, 4)), (0, 3, 2, 1, 4))
    return {
        "weight": Mapped(_swapped, "uint8", Packed(scaled.codes, 4)),
        "weight_scale": reshape(tiled, padded.shape),
        "weight_scale_2": reshape(factor, ()),
    }


def _swapped(pairs: Data) -> Data:
    return pairs << 4 | pairs >> 4


class _Padded(View):
    """The source, with zeros after it along each axis."""

    __slots__ = ()

    def read(self, box: Box) -> Data:
        data = np.zeros(extent(box), CARRIERS[self.dtype])
        ends = zip(box, self.source.shape, strict=True)
        inside = tuple(slice(part.start, min(part.stop, length)) for part, length in ends)
        if all(part.start < part.stop for part in inside):
            data[whole(extent(inside))] = self.source.read(inside)
        return data


WRITER = ComfyWriter
