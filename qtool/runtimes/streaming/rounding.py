"""Rounding the inputs of a network's matrices, as a runtime that quantizes activations does."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from qtool.runtimes.activations import InputRounding
from qtool.runtimes.streaming.network import StreamedNetwork
from qtool.runtimes.streaming.products import weight_product

_LARGEST_FLOAT = {4: 6.0, 8: 448.0}
#: The exponent of that largest value.
_TOP_EXPONENT = {4: 2, 8: 8}


def round_inputs(streamed: StreamedNetwork, declared: Mapping[str, InputRounding]) -> None:
    """Have the network round the inputs of the stored tensors that are `declared`, by name."""
    weights, roundings = streamed.weights, {}
    for parameter, shape in streamed.shapes.items():
        if len(shape) not in (2, 3) or weights.is_tied(parameter):
            continue
        names = weights.stored_names(parameter)
        if not any(weights.tensors[name].name in declared for name in names):
            continue
        by_expert = dict.fromkeys(range(shape[:-2].numel()), names[0])
        if not weights.stored_whole(parameter):
            by_expert |= {part.expert: part.name for part in weights.parts(parameter)}
        for expert, name in by_expert.items():
            if rounding := declared.get(weights.tensors[name].name):
                roundings[parameter, expert] = rounding.of_expert(expert)
    if roundings:
        streamed.mode = _RoundingMode(streamed, roundings)


class _RoundingMode(TorchFunctionMode):  # type: ignore[misc]
    def __init__(
        self, streamed: StreamedNetwork, roundings: dict[tuple[str, int], InputRounding]
    ) -> None:
        super().__init__()
        self._loaded, self._roundings = streamed.loaded, roundings

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        product = weight_product(func, args, self._loaded)
        if product and (rounding := self._roundings.get((product.parameter, product.expert))):
            args = list(args)
            inputs = product.features_last(args[product.inputs_at])
            args[product.inputs_at] = product.features_last(rounded(inputs, rounding))
        return func(*args, **(kwargs or {}))


def rounded(inputs: torch.Tensor, rounding: InputRounding) -> torch.Tensor:
    """Activations `[..., features]` after quantizing and decoding. Ties go to the even code."""
    if not inputs.numel():
        return inputs
    if rounding.outlier_threshold:
        outliers = (inputs.abs() > rounding.outlier_threshold).reshape(-1, inputs.shape[-1]).any(0)
        others = rounded(inputs.masked_fill(outliers, 0), rounding._replace(outlier_threshold=0))
        return torch.where(outliers, inputs, others)
    width = inputs.shape[-1]
    group = rounding.group_size or width
    padded = functional.pad(inputs, (0, -width % group))
    groups = padded.reshape(1, -1) if rounding.per_tensor else padded.reshape(-1, group)
    scale, zero_point = _scale_and_zero_point(groups, rounding)
    codes = _nearest_codes(groups / scale + zero_point, rounding)
    return ((codes - zero_point) * scale).reshape(padded.shape)[..., :width]


def _scale_and_zero_point(groups: torch.Tensor, rounding: InputRounding) -> tuple[Any, Any]:
    if rounding.stored_scales and not rounding.group_size:
        return rounding.stored_scales[0], rounding.stored_zero_point
    low, high = groups.amin(1, keepdim=True).clamp(max=0), groups.amax(1, keepdim=True).clamp(min=0)
    largest = torch.maximum(-low, high).clamp(max=rounding.upper_bound)
    zero_point = 0
    if not rounding.is_float:
        steps = 2**rounding.bits - 1
        scale = (2 * largest if rounding.is_symmetric else high - low) / steps
        if not rounding.is_symmetric:
            zero_point = (-(steps + 1) / 2 - low / scale).nan_to_num().round()
    elif rounding.scale_format == "mx":
        # A largest value that would round up to the next power of two counts as that power.
        scale = ((largest * 8 / 7).log2().floor() - _TOP_EXPONENT[rounding.bits]).exp2()
    else:
        scale = largest / _LARGEST_FLOAT[rounding.bits]
    if rounding.scale_format == "power_of_two":
        scale = scale.log2().ceil().exp2()
    elif rounding.scale_format == "float8":
        outer = rounding.stored_scales[0] if rounding.stored_scales else scale.max() / 448
        scale = _nearest_float8(scale / outer) * outer
    return torch.where(scale > 0, scale, torch.finfo(scale.dtype).eps), zero_point


def _nearest_codes(values: torch.Tensor, rounding: InputRounding) -> torch.Tensor:
    if not rounding.is_float:
        half = 2 ** (rounding.bits - 1)
        return values.clamp(-half, half - 1).round()
    if rounding.bits == 8:
        return _nearest_float8(values)
    # FP4 has steps of 1/2 up to 2, of 1 up to 4, and then one of 2.
    step = (values.abs().clamp(1, 6).log2().floor() - 1).exp2()
    return (values.clamp(-6, 6) / step).round() * step


def _nearest_float8(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).to(values.dtype)
