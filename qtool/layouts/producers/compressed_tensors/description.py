"""The `quantization_config` of a compressed-tensors model.

A loader believes the config and not the tensors. A layer that it describes wrongly, or misses,
loads with no error and computes nonsense. So whatever cannot be described for certain is refused.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from qtool.errors import QtoolError, listing
from qtool.jsontext import Json
from qtool.kernels.operands import Shape
from qtool.models import model_types
from qtool.models.linear_layers import Layers, float_layers, name_patterns
from qtool.models.roles import is_expert
from qtool.schemes.tensor import Tensor

PACKED, UNPACKED = "pack-quantized", "int-quantized"
NVFP4 = "nvfp4-pack-quantized"
#: The first release that packs 3, 5, 6 and 7 bits as a plain bit stream.
_BIT_STREAM_VERSION = "0.18.0"


class WrittenScheme(NamedTuple):
    """How the weights of one config group are stored."""

    format: str
    type: str
    bits: int
    symmetric: bool
    strategy: str
    tile: Shape | None  # the blocks of the group and block strategies
    activations: bool = False  # whether a layer's input is quantized too, as its weight is

    @property
    def is_fp8(self) -> bool:
        return (self.type, self.bits) == ("float", 8)

    def group(self, targets: list[str]) -> Json:
        weights: Json = {
            "num_bits": self.bits,
            "type": self.type,
            "symmetric": self.symmetric,
            "strategy": self.strategy,
            "dynamic": False,
        }
        if self.tile and self.strategy == "block":
            weights["block_structure"] = list(self.tile)
        elif self.tile:
            weights["group_size"] = self.tile[1]
        if self.format.startswith("mx"):
            weights["scale_dtype"] = "torch.uint8"
        elif self.format == NVFP4:
            weights["scale_dtype"] = "torch.float8_e4m3fn"
        group = {"targets": targets, "format": self.format, "weights": weights}
        if self.activations and self.format == NVFP4:
            # Each group's scale is found as the model runs, under the stored global one.
            local = {"dynamic": "local", "observer": "static_minmax"}
            group["input_activations"] = weights | local
        elif self.activations:
            per_token = {"symmetric": True, "strategy": "token", "dynamic": True}
            group["input_activations"] = {"num_bits": 8, "type": self.type} | per_token
        return group


def describe(
    schemes: Mapping[str, WrittenScheme], tensors: list[Tensor], layers: Layers, config: Json
) -> Json:
    """The config of a model with these tensors, whose quantized layers have these schemes."""
    members: dict[WrittenScheme, list[str]] = defaultdict(list)
    for layer in sorted(schemes, key=is_expert, reverse=True):  # transformers looks first for them
        members[schemes[layer]].append(layer)
    floats, unseen = float_layers(tensors), layers.unseen(schemes)
    _require_loadable_experts(schemes, list(floats))
    is_uniform = len(members) == 1 and all(map(layers.why_float, floats.values()))
    model_types.require_describable(config, is_uniform)

    matrices = [layer for layer, tensor in floats.items() if len(tensor.shape) == 2]
    everything = [*schemes, *floats, *unseen]
    commonest = max(members, key=lambda scheme: len(members[scheme]))
    groups = []
    for scheme, names in members.items():
        others = [layer for layer in everything if schemes.get(layer) != scheme]
        targets = ["Linear"] if scheme == commonest else _targets(names, names, others)
        if len(members) > 1 and is_expert(names[0]):
            targets.append(r"re:.*\.experts\.\d+\.")
        groups.append(scheme.group(targets))
    formats = {scheme.format for scheme in members}
    description: Json = {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": _targets([*floats, *unseen], [*matrices, *unseen], list(schemes)),
    }
    if any(32 % scheme.bits for scheme in members):
        description["version"] = _BIT_STREAM_VERSION
    return description


def _targets(names: list[str], linear: list[str], others: list[str]) -> list[str]:
    """Layers by their names in the files, then patterns for those that a loader may rename."""
    patterns = name_patterns(linear, others)
    return [*dict.fromkeys(names), *(f"re:{pattern}" for pattern in patterns)]


def _require_loadable_experts(schemes: Mapping[str, WrittenScheme], floats: list[str]) -> None:
    """Transformers fuses a layer's experts, and decodes them all by one group's settings."""
    kinds = {scheme for layer, scheme in schemes.items() if is_expert(layer)}
    if left := list(filter(is_expert, floats)):
        if not kinds and all(scheme.is_fp8 for scheme in schemes.values()):
            return
        problem = f"every expert is quantized, which {listing(left)} is not"
    elif len(kinds) > 1:
        problem = "all experts have the same type and blocks"
    elif any(not s.symmetric or (s.is_fp8 and s.tile) for s in kinds):
        problem = "its experts are symmetric integers, or FP8 per tensor or channel"
    else:
        return
    raise QtoolError(
        "unsupported",
        f"transformers loads a mixture of experts from compressed-tensors only if {problem}; "
        "choose other settings, or another layout",
    )
