"""PyTorch's own quantized tensors, `(q - zero_point) * scale`, whose pickle has the parameters."""

from functools import partial

from qtool.arrays import Array, Cast, Mapped
from qtool.errors import QtoolError, counted
from qtool.formats.pytorch import Facts
from qtool.formats.pytorch.tensors import Parameters
from qtool.kernels.dtypes import FLOATS, INTEGERS
from qtool.kernels.operands import Data
from qtool.layouts.inventory import Decoded, Inventory
from qtool.layouts.shared.graphs import scaled_along
from qtool.schemes.scaled import Scaled


def claim(inventory: Inventory) -> None:
    for contents in inventory.files:
        if contents.container == "pytorch":
            for name, (parameters, parts) in contents.facts.quantized.items():
                build = partial(_build, contents.arrays[name], parameters)
                inventory.claim(name, "pytorch", parts, build)
            _drop_output_scales(inventory, contents.facts)
            _report_unlisted(inventory, contents.file.label, contents.facts)


def _build(codes: Array, parameters: Parameters) -> Decoded:
    scale, zero_point, axis = parameters
    if codes.dtype not in INTEGERS or scale.dtype not in FLOATS or scale.shape != zero_point.shape:
        raise QtoolError("bad_scale", "its codes, scales and zero points do not go together")
    scale = Cast(scale, "float32", "inf")  # torch keeps float64, but computes with these
    if zero_point.dtype in INTEGERS:
        return Decoded(scaled_along(codes, codes.dtype, scale, zero_point, axis or 0), codes.dtype)
    blocks = scaled_along(codes, codes.dtype, scale, None, axis or 0).block_shape
    bias = Mapped(_offset, "float32", scale, Cast(zero_point, "float32", "inf"))
    return Decoded(Scaled(codes, codes.dtype, scale, blocks, bias=bias), codes.dtype)


def _offset(scale: Data, zero_point: Data) -> Data:
    """An embedding's zero points are not whole steps."""
    offset: Data = -zero_point * scale
    return offset


def _drop_output_scales(inventory: Inventory, facts: Facts) -> None:
    """A quantized layer's `scale` and `zero_point` describe its output, never its weight."""
    for name in facts.quantized:
        before, packed, _ = f".{name}".partition("._packed_params.")
        if packed or before.endswith(".weight"):
            layer = before if packed else before.removesuffix(".weight")
            pair = [f"{layer}.{part}"[1:] for part in ("scale", "zero_point")]
            if all(part in inventory.arrays and inventory.arrays[part].size == 1 for part in pair):
                inventory.drop(*pair)


def _report_unlisted(inventory: Inventory, label: str, facts: Facts) -> None:
    if facts.unlisted:
        inventory.report(
            "unlisted_tensors",
            "warning",
            f"{label}: left out: {counted(len(facts.unlisted), 'storage')} of "
            f"{sum(facts.unlisted):,} bytes, used only by attributes that state_dict() omits, or "
            "by objects that only their own code can rebuild",
        )
    if facts.constants:
        constants = counted(facts.constants, "constant")
        message = f"{label}: left out: {constants} of its TorchScript code, with no name"
        inventory.report("unlisted_tensors", "warning", message)
