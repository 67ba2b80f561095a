"""The rounding of activations that a checkpoint's config declares, for each quantized weight."""

import json
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from qtool.arrays import Array, whole
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.errors import Finding, QtoolError, blame
from qtool.layouts.shared.declared import Declared, Patterns
from qtool.models.config import quantization_of
from qtool.schemes.tensor import Tensor

_NVFP4_GROUP, _MX_GROUP = 16, 32


class InputRounding(NamedTuple):
    """How a matrix's input is quantized. By default each token has a scale, found as it runs."""

    bits: int = 8
    is_float: bool = False
    is_symmetric: bool = True
    per_tensor: bool = False
    group_size: int = 0  # features that share a scale; 0 for all of a token's
    scale_format: Literal["float", "float8", "power_of_two", "mx"] = "float"
    #: One for the tensor, or for each expert. With groups, it multiplies each group's own scale.
    stored_scales: tuple[float, ...] = ()
    stored_zero_point: float = 0
    upper_bound: float = math.inf  # on the magnitude from which a scale is found
    outlier_threshold: float = 0  # features in which any value exceeds it are left float

    def of_expert(self, expert: int) -> "InputRounding":
        if len(self.stored_scales) <= max(1, expert):
            return self
        return self._replace(stored_scales=(self.stored_scales[expert],))


class DeclaredActivations(NamedTuple):
    roundings: dict[str, InputRounding]  # by the name of the weight
    findings: list[Finding]  # about what is declared too, and is not applied


_FLOAT8 = InputRounding(is_float=True)
_NVFP4 = InputRounding(bits=4, is_float=True, group_size=_NVFP4_GROUP, scale_format="float8")
#: From a quantized weight to the rounding of its input, less any stored scale.
_Rule = Callable[[Tensor], InputRounding | None]


def declared_activations(checkpoint: Checkpoint) -> DeclaredActivations:
    with blame(checkpoint.label):
        config = Declared(quantization_of(checkpoint.config), "config.json")
        rule, left_out = _rule(config, checkpoint), _not_applied(config)
        roundings = {
            tensor.name: _with_stored_scale(rounding, tensor, checkpoint)
            for tensor in checkpoint.tensors.values()
            if tensor.quantized and (rounding := rule(tensor))
        }
    findings = []
    if left_out:
        message = f"{checkpoint.label}: its config also rounds {' and '.join(left_out)}"
        message += ", which is not simulated, so its runtime will lose more than is shown"
        findings.append(Finding("activations", "warning", message))
    return DeclaredActivations(roundings, findings)


def _rule(config: Declared, checkpoint: Checkpoint) -> _Rule:
    method = config.word("quant_method")
    if config.values.get("config_groups"):
        return _rule_of_groups(config)
    if method == "fp8" and config.word("activation_scheme") != "static":
        tile = config.counts("weight_block_size", 2)
        rounding = _FLOAT8._replace(group_size=tile[1] if tile else 0)
        if config.word("scale_fmt") == "ue8m0":
            rounding = rounding._replace(scale_format="power_of_two")
        return lambda tensor: rounding
    if method == "fbgemm_fp8":
        bound = _number(config, "activation_scale_ub", default=1200)
        return lambda tensor: _FLOAT8._replace(upper_bound=bound)
    if config.word("quant_algo") == "fp8_per_channel_per_token":
        return lambda tensor: _FLOAT8
    if config.values.get("load_in_8bit"):
        threshold = _number(config, "llm_int8_threshold", default=6)
        return lambda tensor: InputRounding(outlier_threshold=threshold)

    def by_stored_scale(tensor: Tensor) -> InputRounding | None:
        if tensor.name not in checkpoint.input_scales or method == "quark":
            return None
        return _NVFP4 if tensor.type == "nvfp4" else _FLOAT8._replace(per_tensor=True)

    return by_stored_scale


def _groups(config: Declared) -> list[Declared]:
    """A group that is only a preset's name with a list of targets is left out."""
    groups = config.section("config_groups")
    return [groups.section(key) for key, value in groups.values.items() if isinstance(value, dict)]


def _rule_of_groups(config: Declared) -> _Rule:
    """A layer's group is the one that names it, else one whose pattern or class fits."""
    named: dict[str, InputRounding | None] = {}
    patterned = []
    for group in _groups(config):
        rounding, targets = _group_rounding(group), group.texts("targets")
        named |= dict.fromkeys(targets, rounding)
        patterns = [target.removeprefix("re:") for target in targets if target.startswith("re:")]
        patterned.append((Patterns(patterns, config.source), rounding))

    def rule(tensor: Tensor) -> InputRounding | None:
        layer = tensor.name.removesuffix(".weight")
        if layer in named:
            return named[layer]
        fitting = (rounding for patterns, rounding in patterned if patterns.match(layer))
        return next(fitting, named.get("Linear"))

    return rule


def _group_rounding(group: Declared) -> InputRounding | None:
    inputs = group.section("input_activations")
    bits, is_float = inputs.count("num_bits") or 8, inputs.word("type") == "float"
    if not inputs.values or bits >= 16:
        return None
    if is_float and bits not in (4, 8):
        raise inputs.unsupported("num_bits", "activations in floats of 4 or 8 bits")
    is_grouped = inputs.values.get("group_size") not in (None, -1)
    group_size = (inputs.count("group_size") or 0) if is_grouped else 0
    if (is_float, bits, group_size) == (True, 4, _NVFP4_GROUP):
        return _NVFP4
    is_microscaled = is_float and group_size == _MX_GROUP
    return InputRounding(
        bits=bits,
        is_float=is_float,
        is_symmetric=inputs.get("symmetric", bool) is not False,
        per_tensor=not group_size and inputs.word("strategy") != "token",
        group_size=group_size,
        scale_format="mx" if is_microscaled else "float",
    )


def _with_stored_scale(rounding: InputRounding, weight: Tensor, model: Checkpoint) -> InputRounding:
    if weight.name not in model.input_scales:
        return rounding
    name, stored = model.input_scales[weight.name]
    scales = _values(stored) if stored else ()
    if not scales or not all(0 < scale < math.inf for scale in scales):
        message = f"its config needs '{name}' to round activations, which is absent or not positive"
        raise QtoolError("damaged", f"{message}; try `qtool check`")
    if name.endswith("global_scale"):  # which compressed-tensors stores as a reciprocal
        scales = tuple(1 / scale for scale in scales)
    zero_point = model.dropped.get(f"{name.rpartition('.')[0]}.input_zero_point")
    return rounding._replace(
        stored_scales=scales, stored_zero_point=_values(zero_point.data)[0] if zero_point else 0
    )


def _values(array: Array) -> tuple[float, ...]:
    return tuple(array.values(whole(array.shape)).ravel().tolist())


def _number(config: Declared, key: str, default: float) -> float:
    value = config.values.get(key, default)
    if not isinstance(value, int | float):
        raise config.wrong(key, "a number")
    return value


def _not_applied(config: Declared) -> list[str]:
    """What the config rounds besides, in words."""
    values, groups = config.values, _groups(config)
    presets = config.section("config_groups").values.items()
    declares_inputs = (
        config.section("global_quant_config").values.get("input_tensors")  # Quark
        or values.get("activations")  # Quanto
        or "Activation" in json.dumps(values.get("quant_type"))  # torchao
        or any(g.values.get("input_activations") and not g.values.get("weights") for g in groups)
        or any(isinstance(targets, list) and "A16" not in name for name, targets in presets)
    )
    declared = {
        "inputs in a way of its own": declares_inputs,
        "the outputs of layers": any(group.values.get("output_activations") for group in groups),
        "the KV cache": values.get("kv_cache_scheme") or values.get("kv_cache_quant_algo"),
    }
    return [words for words, applies in declared.items() if applies]
