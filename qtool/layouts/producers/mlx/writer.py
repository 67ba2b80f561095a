"""Writing MLX's layout, which mlx-lm loads."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from qtool.arrays import Array, Cast, Mapped, Packed, reinterpret
from qtool.errors import QtoolError
from qtool.kernels.operands import Data, Shape
from qtool.layouts.producers.mlx import FLOAT_MODES, WIDTHS
from qtool.layouts.shared.linear import holds
from qtool.layouts.writer import LayoutDescription, ShardContents, StoredTensor, Writer, WriteTarget
from qtool.models.roles import Role, module_of, role_of
from qtool.schemes.blocking import in_groups
from qtool.schemes.parameters import affine, exactly, narrowed
from qtool.schemes.recipe import THROUGH_EXTREME, Recipe
from qtool.schemes.scaled import Scaled, constant
from qtool.schemes.settings import Settings
from qtool.schemes.tensor import Tensor
from qtool.schemes.types import TYPES, QType

_UNSIGNED = tuple(f"uint{bits}" for bits in WIDTHS)
#: A signed code is stored as an unsigned one, with its offset moved by half the range.
_TYPES = (*_UNSIGNED, *(name.removeprefix("u") for name in _UNSIGNED), *FLOAT_MODES)
_GROUP_SIZES = (32, 64, 128)


class Formula(NamedTuple):
    """What the config says of a quantized module."""

    group_size: int
    bits: int
    mode: str


class MlxWriter(Writer):
    """A tensor's form is its `Formula`. Scales and offsets have the model's dtype."""

    name = "mlx"
    is_for_another_runtime = True

    def __init__(self, target: WriteTarget) -> None:
        super().__init__(target)
        if not target.is_folder:
            raise _refusal("needs a config.json to describe it; end DST with / for a folder")

    def choices(self) -> tuple[str, ...]:
        return _UNSIGNED

    def with_defaults(self, given: Settings) -> Settings:
        type, dtype = given.type or "uint4", self.target.dtype
        _require_type(type, "choose one of those")
        if type in FLOAT_MODES:
            return replace(given, type=type)
        if given.has_blocks and (
            given.group_size not in _GROUP_SIZES or given.axis not in (None, -1)
        ):
            raise _refusal("has groups along each row; give only --group-size 32, 64 or 128")
        if given.scale_dtype not in (None, dtype):
            raise _refusal(f"stores scales in the model's dtype, {dtype}; omit --scale-dtype")
        if type == "uint8" and dtype == "bfloat16" and given.symmetric is None:
            # Rounding any other offset to bfloat16 would cost as much as it gains.
            given = replace(given, symmetric=True)
        return replace(given, type=type, scale_dtype=dtype)

    def usual_blocks(self, shape: Shape) -> Shape | None:
        return in_groups(shape, 32 if shape[-1] % 64 else 64) if shape else None

    def usual_method(self, qtype: QType) -> str | None:
        """From 4 bits up, a search takes twice the time and gains only half a decibel."""
        return THROUGH_EXTREME if qtype.element.startswith("u") and qtype.bits >= 4 else None

    def tensor_scale(self, tensor: Tensor) -> Array:
        return constant(1)  # MLX's nvfp4 has only the scales of its groups

    def declines(self, tensor: Tensor, settings: Settings, recipe: Recipe) -> str | None:
        if role_of(tensor.name) is Role.ROUTER:
            return "routers are kept precise"
        size = settings.group_size or (recipe.block_shape or (1,))[-1]
        return _misfit(tensor, recipe.qtype.name, size)

    def store(self, tensor: Tensor, settings: Settings | None) -> StoredTensor:
        advice = "dequantize it, or quantize it anew"
        _require_type(tensor.type, advice)
        scaled = tensor.scaled if tensor.layout == self.name else None
        scaled = scaled or affine(tensor, self.name)
        size, qtype = (scaled.block_shape or (1,))[-1], TYPES[tensor.type]
        reason = _misfit(tensor, tensor.type, size)
        if scaled.block_shape != in_groups(scaled.shape, size):
            reason = "each of its groups lies in one row"
        elif role_of(tensor.name) is Role.ROUTER and tensor.layout != self.name:
            reason = "not every model of mlx-lm takes codes for a router"
        if reason:
            raise _refusal(f"cannot hold it, as {reason}; {advice}")

        if qtype.scale_format:
            scales = reinterpret(self._exactly(scaled.scale, qtype.scale_format, settings), "uint8")
            parts = {"weight": reinterpret(scaled.codes, "uint8"), "scales": scales}
        else:
            parts = self._affine_parts(scaled, qtype.bits, settings)
        parts["weight"] = Packed(parts["weight"], qtype.bits, "uint32")
        mode = tensor.type if qtype.scale_format else "affine"
        arrays = {f"{module_of(tensor.name)}.{part}": array for part, array in parts.items()}
        return StoredTensor(arrays, Formula(size, qtype.bits, mode))

    def _affine_parts(
        self, scaled: Scaled, bits: int, settings: Settings | None
    ) -> dict[str, Array]:
        """MLX computes `code * scale + bias`, so a zero point becomes an offset."""
        codes, dtype = reinterpret(scaled.codes, "uint8"), self.target.dtype
        half = 0 if scaled.element.startswith("u") else 1 << (bits - 1)
        if half:
            codes = Mapped(partial(np.add, np.uint8(half)), "uint8", codes)
        scale, zero_point = Cast(scaled.scale), scaled.zero_point or constant(0)
        if scaled.bias:
            bias = self._exactly(scaled.bias, dtype, settings)
        elif settings:  # new codes, whose offsets may be rounded
            bias = Mapped(partial(_offsets, half, dtype), dtype, scale, zero_point)
        else:
            exact = Mapped(partial(_offsets, half, "float32"), "float32", scale, zero_point)
            bias = self._exactly(exact, dtype, settings)
        scales = self._exactly(scaled.scale, dtype, settings)
        return {"weight": codes, "scales": scales, "biases": bias}

    def _exactly(self, parameter: Array, dtype: str, settings: Settings | None) -> Array:
        """New codes have parameters that fit. Those of kept codes are checked now."""
        if (settings is None or settings.scale) and not holds(dtype, parameter):
            message = f"layout mlx would round its scales or offsets to {dtype}; quantize it anew"
            raise QtoolError("inexact", message)
        return exactly(parameter, dtype)

    def metadata(self, shard: ShardContents) -> dict[str, str]:
        return shard.inherited | {"format": "mlx"}

    def describe(self, tensors: list[Tensor], forms: Mapping[str, Formula]) -> LayoutDescription:
        """With no `quant_method` in it, the description also makes transformers stop."""
        config = self.target.config
        if not forms:
            return LayoutDescription(base_config=config)
        [(usual, _)] = Counter(forms.values()).most_common(1)
        others = {module_of(name): form._asdict() for name, form in forms.items() if form != usual}
        quantization = usual._asdict() | others
        more = {"quantization": quantization}
        return LayoutDescription(quantization, more_config=more, base_config=config)


def _offsets(half: int, dtype: str, scale: Data, zero_point: Data) -> Data:
    return narrowed(-(zero_point.astype(np.float32) + half) * scale, dtype)


def _misfit(tensor: Tensor, type: str, group_size: int) -> str | None:
    shape = tensor.shape
    if len(shape) not in (2, 3) or not tensor.size or not tensor.name.endswith(".weight"):
        return "MLX takes codes only for a matrix named *.weight, or a stack of them"
    if len(shape) == 3 and "conv" in tensor.name:
        return "MLX takes no codes for a convolution"
    if shape[-1] % 32 or shape[-1] % group_size:
        return f"MLX needs rows of a multiple of {max(group_size, 32)} values"
    if type not in FLOAT_MODES and group_size not in _GROUP_SIZES:
        return "MLX has groups of 32, 64 or 128"
    return None


def _require_type(type: str, advice: str) -> None:
    if type not in _TYPES:
        held = "integers of 2 to 6 bits and of 8, such as uint4, and mxfp4, mxfp8 and nvfp4"
        raise _refusal(f"holds {held}, not {type}; {advice}")


def _refusal(predicate: str) -> QtoolError:
    return QtoolError("unsupported", f"layout mlx {predicate}")


WRITER = MlxWriter
