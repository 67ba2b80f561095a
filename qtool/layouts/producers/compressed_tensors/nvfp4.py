"""NVFP4's global scales, of weights and of inputs. This layout stores their reciprocals."""

from functools import cached_property

import numpy as np

from qtool.arrays import Array, Cast, InMemory, Mapped, reshape
from qtool.errors import QtoolError
from qtool.layouts.writer import WriteTarget
from qtool.models.linear_layers import fused_with
from qtool.models.roles import is_expert, module_of, without_expert
from qtool.schemes.fitting.minmax import nvfp4_tensor_scale
from qtool.schemes.fitting.tensor_scale import SharedTensorScale
from qtool.schemes.parameters import stored_scale
from qtool.schemes.scaled import Scaled, constant
from qtool.schemes.tensor import Tensor
from qtool.schemes.types import TYPES


class GlobalScales:
    """vLLM has one global scale for all the layers that it fuses, so those get the same."""

    def __init__(self, target: WriteTarget) -> None:
        self._target = target
        self._shared: dict[str, Array] = {}

    def _fused(self, name: str) -> list[Tensor]:
        names = (f"{layer}.weight" for layer in fused_with(module_of(name)))
        return [self._target.tensors[each] for each in names if each in self._target.tensors]

    def to_fit_with(self, name: str) -> Array:
        """transformers decodes an expert without its global scale, so that must be 1."""
        if is_expert(name):
            return constant(1)
        fused = self._fused(name) or [self._target.tensors[name]]
        return self._shared.setdefault(fused[0].name, SharedTensorScale([t.data for t in fused]))

    def kept(self, tensor: Tensor) -> dict[str, Array]:
        """The scales of a tensor whose codes are kept, if loaders would decode it exactly."""
        parts = stored_scales(tensor)
        fused = [other for other in self._fused(tensor.name) if other.type == "nvfp4"]
        divisors = {_divisor(each) for each in (tensor, *fused)}
        if _is_own(tensor):
            return parts
        if len(divisors) > 1:
            why = "vLLM needs one global scale for the layers that it fuses"
        elif np.frexp(divisor := divisors.pop())[0] != 0.5:
            why = "it divides by a global scale where this multiplies"
        elif is_expert(tensor.name) and divisor != 1:
            why = "transformers decodes experts without their global scales"
        else:
            return parts
        message = f"layout compressed-tensors cannot hold it exactly: {why}; quantize it anew"
        raise QtoolError("inexact", message)

    def of_inputs(self, name: str) -> Array | None:
        """None if the layer's inputs were not measured. A layer's experts all get one scale."""
        if not (peak := max(self._peaks.get(without_expert(t.name), 0) for t in self._fused(name))):
            return None
        return InMemory(np.array([1 / nvfp4_tensor_scale(peak)], np.float32))

    @cached_property
    def _peaks(self) -> dict[str, float]:
        peaks: dict[str, float] = {}
        for name, peak in self._target.input_peaks.items():
            peaks[without_expert(name)] = max(peak, peaks.get(without_expert(name), 0))
        return peaks


def stored_scales(tensor: Tensor) -> dict[str, Array]:
    """The block scales and the global scale, by the last part of their names."""
    if _is_own(tensor):
        names = ("weight_scale", "weight_global_scale")
        return {part: tensor.stored[f"{module_of(tensor.name)}.{part}"] for part in names}
    assert isinstance(tensor.data, Scaled)
    blocks, factor = stored_scale(tensor.data, TYPES["nvfp4"])
    assert factor
    divisor = Mapped(np.reciprocal, "float32", Cast(reshape(factor, (1,))))
    return {"weight_scale": blocks, "weight_global_scale": divisor}


def _is_own(tensor: Tensor) -> bool:
    return f"{module_of(tensor.name)}.weight_global_scale" in tensor.stored


def _divisor(tensor: Tensor) -> float:
    return float(Cast(stored_scales(tensor)["weight_global_scale"]).load().item())
