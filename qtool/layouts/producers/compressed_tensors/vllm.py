"""The compressed-tensors settings that transformers loads, but vLLM 0.35 does not run."""

from collections.abc import Iterator, Mapping

from qtool.errors import listing
from qtool.kernels.operands import Shape
from qtool.layouts.producers.compressed_tensors.description import WrittenScheme
from qtool.models.linear_layers import fused_with
from qtool.models.roles import is_expert

_TILE = (128, 128)


def objections(schemes: Mapping[str, WrittenScheme], shapes: Mapping[str, Shape]) -> Iterator[str]:
    """What vLLM rejects among these quantized layers. Each message says what would work."""
    found: dict[str, list[str]] = {}
    for layer, scheme in schemes.items():
        is_followed = any(other in shapes for other in _fused_after(layer))
        if reason := _objection(scheme, is_expert(layer), shapes[layer] if is_followed else None):
            found.setdefault(reason, []).append(layer)
    for reason, layers in found.items():
        yield f"{listing(layers, 1)}: {reason}"


def _fused_after(layer: str) -> list[str]:
    layers = fused_with(layer)
    return layers[layers.index(layer) + 1 :]


def _objection(scheme: WrittenScheme, of_expert: bool, inner_shape: Shape | None) -> str | None:
    """`inner_shape` is the layer's shape, if vLLM fuses it with one that comes after it."""
    is_weight_only_integer = scheme.type == "int" and not scheme.activations
    if is_weight_only_integer and scheme.strategy not in ("channel", "group"):
        return "it needs integers to have a scale for each row or group"
    if scheme.format != "float-quantized":
        return None
    if scheme.strategy == "group":
        return "it takes no FP8 in groups; leave out --group-size, or use --type mxfp8"
    if of_expert and not (scheme.activations and scheme.strategy == "channel"):
        return "it takes experts in FP8 only with a scale for each row, and --activations fp8"
    if scheme.tile and scheme.tile != _TILE:
        return "its kernels for FP8 in tiles are made for --block-shape 128,128"
    if scheme.tile and inner_shape and inner_shape[0] % _TILE[0]:
        return "it cannot fuse a layer that ends in a partial tile; leave out --block-shape"
    return None
