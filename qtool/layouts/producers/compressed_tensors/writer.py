"""Writing compressed-tensors, which transformers and vLLM load."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np

from qtool.arrays import Array, InMemory, Mapped, Packed, broadcast, reinterpret, reshape, transpose
from qtool.errors import QtoolError, listing
from qtool.jsontext import Json
from qtool.kernels.dtypes import E4M3, OUTPUT_FLOATS
from qtool.kernels.operands import Shape
from qtool.layouts.producers.compressed_tensors import vllm
from qtool.layouts.producers.compressed_tensors.description import (
    PACKED,
    UNPACKED,
    WrittenScheme,
    describe,
)
from qtool.layouts.producers.compressed_tensors.transformers import TransformersLoader
from qtool.layouts.shared.linear import ConfiguredWriter, holds
from qtool.layouts.writer import Model
from qtool.models.roles import is_expert, module_of
from qtool.schemes.blocking import inferred_blocks
from qtool.schemes.parameters import stored_scale, stored_zero_point
from qtool.schemes.scaled import Scaled, clip_blocks, constant
from qtool.schemes.settings import Settings, choice
from qtool.schemes.tensor import Tensor
from qtool.schemes.types import TYPES, QType

_MX_FORMATS = {"mxfp4": "mxfp4-pack-quantized", "mxfp8": "mxfp8-quantized"}
#: For each kind of activations, the type of the weights that go with it, and their blocks in words.
_ACTIVATIONS = {"fp8": (E4M3, "a tensor, row or tile"), "int8": ("int8", "a tensor or row")}


class CompressedTensorsWriter(ConfiguredWriter):
    name = "compressed-tensors"
    types = (*(t.name for t in TYPES.values() if t.is_integer and t.bits <= 8), E4M3, *_MX_FORMATS)
    types_in_words = "integers of 2 to 8 bits, float8_e4m3fn, mxfp4 and mxfp8"
    takes = ("activations",)

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.scale_dtype = self.config_dtype = model.dtype  # loaders cast the scales to it
        self._schemes: dict[str, WrittenScheme] = {}
        # A block shape is cut to its tensor's size, so a row of 128 in groups of 128 looks like a
        # channel. These are the blocks as they were meant, by type.
        self._tiles: dict[str, set[Shape]] = defaultdict(set)
        asked = model.options.activations
        self._activations = asked and choice("--activations", asked, _ACTIVATIONS)
        if self._activations and not model.is_folder:
            raise self.refusal("declares activations in config.json; end DST with / for a folder")
        self._usual_type = _ACTIVATIONS[self._activations or "int8"][0]
        self._loading = TransformersLoader(model)

    def choices(self) -> tuple[str, ...]:
        """vLLM has kernels for 4 and 8 bits on every GPU."""
        if self._activations:
            return (self._usual_type,)
        return ("int4", "int8")

    def fused(self, name: str) -> str:
        """Also what transformers can only decode alike: all experts, or a whole model."""
        if self._loading.needs_one_scheme:
            return name if self.why_float(self.model.tensors[name], "") else "*"
        return "*.experts.*" if is_expert(name) else super().fused(name)

    def settings(self, given: Settings) -> Settings:
        given = super().settings(replace(given, type=given.type or self._usual_type))
        qtype = TYPES[str(given.type)]
        size = given.group_size if given.has_blocks else qtype.blocks
        tile = (1, size) if isinstance(size, int) else (1, 1, *(given.block_shape or ()))[-2:]
        if given.axis not in ((None, 1, -1) if given.group_size else (None, 0, -2)):
            raise self.refusal("has a scale for each row, or for groups along it; omit --axis")
        if tile != (1, 1):
            self._tiles[qtype.name].add(tile)
        return given

    def adopt(self, tensors: list[Tensor]) -> None:
        """Choose a dtype in which loading the model rounds neither its scales nor its floats."""
        scales = []
        for tensor in tensors:
            if (scaled := tensor.scaled) and tensor.type in self.types and len(scaled.shape) == 2:
                scales.append(scaled.scale)
                if scaled.scale.shape[1] > 1:
                    self._tiles[tensor.type].add(scaled.block_shape)
        floats = {t.type for t in self.model.tensors.values() if t.type in OUTPUT_FLOATS}
        narrow = [dtype for dtype in ("float16", "bfloat16") if floats <= {dtype}]
        choices = (self.model.dtype, *narrow, "float32")
        dtype = next(d for d in choices if all(holds(d, scale) for scale in scales))
        self.scale_dtype = self.config_dtype = dtype
        if dtype != self.model.dtype and self.model.is_folder:
            self.warn(
                "dtype_changed",
                f"loaders cast scales to the model's dtype, and {self.model.dtype} would round "
                f"these, so config.json now says {dtype}",
            )

    def misfit(self, type: str, shape: Shape, blocks: Shape) -> str | None:
        size = 32 if type in _MX_FORMATS else blocks[1]
        if blocks[0] == 1 and shape[1] % size:
            return f"loaders need rows that divide into whole groups of {size}"
        return None

    def parts(self, tensor: Tensor, scaled: Scaled) -> dict[str, Array]:
        qtype, zero_point = TYPES[tensor.type], stored_zero_point(scaled)
        unsigned = qtype.element.startswith("u")
        if zero_point is None and unsigned:
            zero_point = broadcast(constant(0, "uint8"), scaled.scale.shape)
        if zero_point and _is_all(zero_point, unsigned << (qtype.bits - 1)):
            zero_point = None
        scheme = self._scheme(tensor.name, qtype, scaled, symmetric=zero_point is None)
        self._schemes[module_of(tensor.name)] = scheme
        self.require_config(_is_evident(scheme, scaled))
        if qtype.scale_format:
            codes = Packed(scaled.codes, 4) if qtype.bits == 4 else scaled.codes
            exponents = reinterpret(stored_scale(scaled, qtype)[0], "uint8")
            name = "weight_packed" if qtype.bits == 4 else "weight"
            return {name: codes, "weight_scale": exponents}

        if scheme.format == PACKED:
            parts = {"weight_packed": _packed(scaled.codes, qtype.bits)}
            parts["weight_shape"] = InMemory(np.array(scaled.shape, np.int64))
        else:
            parts = {"weight": _signed(scaled.codes, qtype.bits)}
        grid = (1,) if scheme.strategy == "tensor" else scaled.scale.shape
        parts["weight_scale"] = reshape(self.stored_scale(scaled.scale), grid)
        if zero_point and scheme.format == PACKED and scheme.strategy in ("channel", "group"):
            parts["weight_zero_point"] = transpose(_packed(transpose(zero_point), qtype.bits))
        elif zero_point:
            parts["weight_zero_point"] = reshape(_signed(zero_point, qtype.bits), grid)
        return parts

    def _scheme(self, name: str, qtype: QType, scaled: Scaled, symmetric: bool) -> WrittenScheme:
        shape, blocks = scaled.shape, scaled.block_shape
        meant = (t for t in sorted(self._tiles[qtype.name], reverse=True) if t[1] == blocks[1])
        tile = next((t for t in meant if clip_blocks(t, shape) == blocks), None)
        if qtype.scale_format or (tile is None and blocks not in (shape, (1, shape[1]))):
            tile = blocks
        if tile:
            strategy = "group" if tile[0] == 1 else "block"
        else:
            strategy = "channel" if blocks[0] == 1 else "tensor"
        if not qtype.is_integer:
            format = _MX_FORMATS.get(qtype.name, "float-quantized")
            activations = self._activations == "fp8" and strategy != "group"
            return WrittenScheme(
                format, "float", qtype.bits, symmetric, strategy, tile, activations
            )
        # Transformers takes experts only packed, and vLLM's 8-bit kernels only bytes.
        may_be_bytes = qtype.bits == 8 and strategy != "group" and not is_expert(name)
        activations = self._activations == "int8" and may_be_bytes and symmetric and not tile
        # Weight-only bytes are packed for vLLM's sake, where that lets it run them.
        for_vllm = self.model.is_folder and strategy == "channel"
        as_bytes = activations or (may_be_bytes and not for_vllm and not self.layers.has_experts)
        format = UNPACKED if as_bytes else PACKED
        return WrittenScheme(format, "int", qtype.bits, symmetric, strategy, tile, activations)

    def quantization_config(self, tensors: list[Tensor]) -> Json | None:
        self._require_activations()
        if not self._schemes:
            return None
        description = describe(self._schemes, tensors, self.layers, self.model.config)
        if self.model.is_folder:
            if trouble := self._loading.trouble(self._schemes):
                self.report_fault("settings", trouble, tensors)
            if self._loading.decodes_at_once(self._schemes):
                description["dequantize"] = True  # other loaders pass over it
            shapes = {module_of(t.name): t.shape for t in tensors if t.name.endswith(".weight")}
            objections = list(vllm.objections(self._schemes, shapes))
            self.require_vllm_runs(tensors, objections, self._schemes)
        return description

    def _require_activations(self) -> None:
        without = [layer for layer, scheme in self._schemes.items() if not scheme.activations]
        if not self._activations or (self._schemes and not without):
            return
        type, blocks = _ACTIVATIONS[self._activations]
        rule = (
            f"--activations {self._activations} goes with {type} weights with a scale for {blocks}"
        )
        rule += ", no zero point, and not in experts" * (type == "int8")
        if len(without) == len(self._schemes):
            raise QtoolError("usage", f"{rule}; no layer here is so")
        self.warn("weight_only", f"{rule}, so only the weights of {listing(without)} are quantized")


def _is_all(zero_point: Array, value: int) -> bool:
    """False for zero points that are yet to be fitted."""
    parts = (zero_point.read(box) for box in zero_point.pieces())
    return not zero_point.late and all((part == value).all() for part in parts)


def _signed(codes: Array, bits: int) -> Array:
    """Unsigned codes and their zero points move down together, which changes no value."""
    if codes.dtype != "uint8":
        return codes
    return Mapped(partial(np.add, np.int8(-1 << (bits - 1))), "int8", reinterpret(codes, "int8"))


def _packed(codes: Array, bits: int) -> Array:
    """Words hold each signed code plus half the range: just what an unsigned code is."""
    if codes.dtype == "int8":
        half = np.uint8(1 << (bits - 1))
        codes = Mapped(partial(np.add, half), "uint8", reinterpret(codes, "uint8"))
    return Packed(codes, bits, "int32")


def _is_evident(scheme: WrittenScheme, scaled: Scaled) -> bool:
    """Whether the shapes of the stored arrays give away the width and the blocks."""
    if scheme.format == PACKED:
        return scheme.strategy != "block" and scaled.shape[1] % 32 == 0
    try:
        return inferred_blocks(scaled.shape, scaled.scale.shape) == scaled.block_shape
    except QtoolError:
        return False


WRITER = CompressedTensorsWriter
