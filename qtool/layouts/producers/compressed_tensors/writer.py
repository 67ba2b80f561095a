"""Writing compressed-tensors, which transformers and vLLM load."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from qtool.arrays import Array, InMemory, Mapped, Packed, broadcast, reinterpret, reshape, transpose
from qtool.errors import Finding, QtoolError, listing
from qtool.kernels.dtypes import E4M3, OUTPUT_FLOATS
from qtool.kernels.operands import Shape
from qtool.layouts.producers.compressed_tensors import nvfp4, vllm
from qtool.layouts.producers.compressed_tensors.description import (
    NVFP4,
    PACKED,
    UNPACKED,
    WrittenScheme,
    describe,
)
from qtool.layouts.producers.compressed_tensors.transformers import TransformersLoader
from qtool.layouts.shared.linear import ConfiguredWriter, StoredLayer, holds
from qtool.layouts.writer import LayoutDescription, WriteTarget
from qtool.models.roles import is_expert, module_of
from qtool.schemes.blocking import inferred_blocks
from qtool.schemes.parameters import stored_scale, stored_zero_point
from qtool.schemes.scaled import Scaled, clip_blocks, constant
from qtool.schemes.settings import Settings, choice
from qtool.schemes.tensor import Tensor
from qtool.schemes.types import TYPES, QType

_MICROSCALED = {"mxfp4": "mxfp4-pack-quantized", "mxfp8": "mxfp8-quantized", "nvfp4": NVFP4}
#: For each kind of activations, the type of the weights that go with it, and what else they need.
_ACTIVATIONS = {
    "fp8": (E4M3, "with a scale for a tensor, row or tile"),
    "int8": ("int8", "with a scale for a tensor or row, no zero point, and not in experts"),
    "nvfp4": ("nvfp4", "whose inputs `qtool calibrate` has measured"),
}


class CompressedTensorsWriter(ConfiguredWriter):
    """A tensor's form is its `WrittenScheme`."""

    name = "compressed-tensors"
    types = (*(t.name for t in TYPES.values() if t.is_integer and t.bits <= 8), E4M3, *_MICROSCALED)
    types_in_words = "integers of 2 to 8 bits, float8_e4m3fn, mxfp4, mxfp8 and nvfp4"
    takes = ("activations",)

    def __init__(self, target: WriteTarget) -> None:
        super().__init__(target)
        asked = target.activations
        self._activations = asked and choice("--activations", asked, _ACTIVATIONS)
        if self._activations and not target.is_folder:
            raise self.refusal("declares activations in config.json; end DST with / for a folder")
        self._usual_type = _ACTIVATIONS[self._activations or "int8"][0]
        self._loader = TransformersLoader(target)
        self._global_scales = nvfp4.GlobalScales(target)
        # Loaders cast the scales to the model's dtype, so the two are one.
        self.scale_dtype = self._lossless_dtype() if target.keeps_codes else target.dtype

    def _quantized_in_source(self) -> list[tuple[str, Scaled]]:
        """The type and the codes of each of the source's matrices that this layout could hold."""
        return [
            (tensor.type, tensor.scaled)
            for tensor in self.target.tensors.values()
            if tensor.scaled and tensor.type in self.types and len(tensor.shape) == 2
        ]

    def _lossless_dtype(self) -> str:
        """A dtype in which loading the model rounds neither its scales nor its floats."""
        scales = [each.scale for type, each in self._quantized_in_source() if type != "nvfp4"]
        floats = {t.type for t in self.target.tensors.values() if t.type in OUTPUT_FLOATS}
        narrow = [dtype for dtype in ("float16", "bfloat16") if floats <= {dtype}]
        choices = (self.target.dtype, *narrow, "float32")
        return next(dtype for dtype in choices if all(holds(dtype, scale) for scale in scales))

    @cached_property
    def _source_tiles(self) -> dict[str, list[Shape]]:
        """By type, the blocks of the source's tensors that have several in a row; largest first."""
        tiles: dict[str, set[Shape]] = defaultdict(set)
        for type, scaled in self._quantized_in_source():
            if scaled.scale.shape[1] > 1:
                tiles[type].add(scaled.block_shape)
        return {type: sorted(shapes, reverse=True) for type, shapes in tiles.items()}

    def choices(self) -> tuple[str, ...]:
        """vLLM has kernels for 4 and 8 bits on every GPU."""
        if self._activations:
            return (self._usual_type,)
        return ("int4", "int8")

    def fused(self, name: str) -> str:
        """Also what transformers can only decode alike: all experts, or a whole model."""
        if self._loader.needs_one_scheme:
            return name if self.why_float(self.target.tensors[name], "") else "*"
        return "*.experts.*" if is_expert(name) else super().fused(name)

    def with_defaults(self, given: Settings) -> Settings:
        given = super().with_defaults(replace(given, type=given.type or self._usual_type))
        if given.axis not in ((None, 1, -1) if given.group_size else (None, 0, -2)):
            raise self.refusal("has a scale for each row, or for groups along it; omit --axis")
        return given

    def tensor_scale(self, tensor: Tensor) -> Array:
        return self._global_scales.to_fit_with(tensor.name)

    def misfit(
        self, type: str, shape: Shape, blocks: Shape, settings: Settings | None
    ) -> str | None:
        size = TYPES[type].blocks if type in _MICROSCALED else blocks[1]
        if blocks[0] == 1 and isinstance(size, int) and shape[1] % size:
            return f"loaders need rows that divide into whole groups of {size}"
        return None

    def layer(self, tensor: Tensor, scaled: Scaled, settings: Settings | None) -> StoredLayer:
        if tensor.type == "nvfp4":
            return self._nvfp4_layer(tensor, scaled, is_kept=settings is None)
        qtype, zero_point = TYPES[tensor.type], stored_zero_point(scaled)
        unsigned = qtype.element.startswith("u")
        if zero_point is None and unsigned:
            zero_point = broadcast(constant(0, "uint8"), scaled.scale.shape)
        if zero_point and _is_all(zero_point, unsigned << (qtype.bits - 1)):
            zero_point = None
        tile = self._tile(qtype, scaled, settings)
        scheme = self._scheme(tensor.name, qtype, scaled, tile, symmetric=zero_point is None)
        self.require_config(_is_evident(scheme, scaled))
        if qtype.scale_format:
            codes = Packed(scaled.codes, 4) if qtype.bits == 4 else scaled.codes
            exponents = reinterpret(stored_scale(scaled, qtype)[0], "uint8")
            name = "weight_packed" if qtype.bits == 4 else "weight"
            return StoredLayer({name: codes, "weight_scale": exponents}, scheme)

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
        return StoredLayer(parts, scheme)

    def _nvfp4_layer(self, tensor: Tensor, scaled: Scaled, is_kept: bool) -> StoredLayer:
        parts: dict[str, Array] = {"weight_packed": Packed(scaled.codes, 4)}
        parts |= self._global_scales.kept(tensor) if is_kept else nvfp4.stored_scales(tensor)
        if self._activations == "nvfp4" and (scale := self._global_scales.of_inputs(tensor.name)):
            parts["input_global_scale"] = scale
        rounds_inputs = "input_global_scale" in parts
        scheme = WrittenScheme(NVFP4, "float", 4, True, "tensor_group", (1, 16), rounds_inputs)
        return StoredLayer(parts, scheme)

    def _tile(self, qtype: QType, scaled: Scaled, settings: Settings | None) -> Shape | None:
        """The group or tile that the config is to name; None for a scale per row or per tensor.

        A block shape is cut to its tensor's size, so a row of 128 in groups of 128 looks like a
        whole row. What was meant shows in the settings, or else in the source's other tensors.
        """
        shape, blocks = scaled.shape, scaled.block_shape
        if qtype.scale_format:
            return blocks
        meant = _asked_tiles(qtype, settings) if settings else self._source_tiles.get(qtype.name)
        for tile in meant or ():
            if tile[1] == blocks[1] and clip_blocks(tile, shape) == blocks:
                return tile
        return None if blocks in (shape, (1, shape[1])) else blocks

    def _scheme(
        self, name: str, qtype: QType, scaled: Scaled, tile: Shape | None, symmetric: bool
    ) -> WrittenScheme:
        if tile:
            strategy = "group" if tile[0] == 1 else "block"
        else:
            strategy = "channel" if scaled.block_shape[0] == 1 else "tensor"
        if not qtype.is_integer:
            format = _MICROSCALED.get(qtype.name, "float-quantized")
            activations = self._activations == "fp8" and strategy != "group"
            return WrittenScheme(
                format, "float", qtype.bits, symmetric, strategy, tile, activations
            )
        # Transformers takes experts only packed, and vLLM's 8-bit kernels only bytes.
        may_be_bytes = qtype.bits == 8 and strategy != "group" and not is_expert(name)
        activations = self._activations == "int8" and may_be_bytes and symmetric and not tile
        # Weight-only bytes are packed for vLLM's sake, where that lets it run them.
        for_vllm = self.target.is_folder and strategy == "channel"
        as_bytes = activations or (may_be_bytes and not for_vllm and not self.layers.has_experts)
        format = UNPACKED if as_bytes else PACKED
        return WrittenScheme(format, "int", qtype.bits, symmetric, strategy, tile, activations)

    def describe_folder(
        self, tensors: list[Tensor], forms: Mapping[str, WrittenScheme]
    ) -> LayoutDescription:
        schemes = {module_of(name): scheme for name, scheme in forms.items()}
        findings = self._activation_findings(schemes)
        if not schemes:
            return LayoutDescription()
        if self.scale_dtype != self.target.dtype:
            message = (
                f"loaders cast scales to the model's dtype, and {self.target.dtype} would round "
                f"these, so config.json now says {self.scale_dtype}"
            )
            findings.insert(0, Finding("dtype_changed", "warning", message))
        config = describe(schemes, tensors, self.layers, self.target.config)
        if trouble := self._loader.trouble(schemes):
            findings.append(self.fault("settings", trouble, tensors))
        if self._loader.decodes_at_once(schemes):
            config["dequantize"] = True  # other loaders pass over it
        shapes = {module_of(t.name): t.shape for t in tensors if t.name.endswith(".weight")}
        findings += self.vllm_warnings(list(vllm.objections(schemes, shapes)), schemes)
        return LayoutDescription(config, config_dtype=self.scale_dtype, findings=findings)

    def _activation_findings(self, schemes: Mapping[str, WrittenScheme]) -> list[Finding]:
        """Warn of the layers to which `--activations` does not apply. If it suits none, refuse."""
        without = [layer for layer, scheme in schemes.items() if not scheme.activations]
        if not self._activations or (schemes and not without):
            return []
        if self._activations == "nvfp4" and not self.target.input_peaks:
            raise QtoolError(
                "usage",
                "--activations nvfp4 needs the range of each layer's inputs; give `qtool quantize` "
                "--calibration with statistics that this release's `qtool calibrate` has made",
            )
        type, condition = _ACTIVATIONS[self._activations]
        rule = f"--activations {self._activations} goes with {type} weights {condition}"
        if len(without) == len(schemes):
            raise QtoolError("usage", f"{rule}; no layer here is so")
        message = f"{rule}, so only the weights of {listing(without)} are quantized"
        return [Finding("weight_only", "warning", message)]


def _asked_tiles(qtype: QType, settings: Settings) -> list[Shape]:
    """The group or tile that the settings or the type's default name, if any."""
    size = settings.group_size if settings.has_blocks else qtype.blocks
    tile = (1, size) if isinstance(size, int) else (1, 1, *(settings.block_shape or ()))[-2:]
    return [] if tile == (1, 1) else [tile]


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
