"""AWQ's GEMM packing: 4-bit codes, interleaved along the output axis."""

import numpy as np

from qtool.arrays import Array, Box, Cast, View, transpose
from qtool.errors import QtoolError
from qtool.kernels.dtypes import FLOATS
from qtool.kernels.operands import Data
from qtool.layouts.inventory import Decoded, Inventory
from qtool.layouts.shared import assembly, qweight
from qtool.layouts.shared.declared import Declared
from qtool.layouts.shared.modules import Module, modules_with
from qtool.schemes.scaled import Scaled

_PARTS = ("qweight", "qzeros", "scales")
#: The activations that AutoAWQ makes divide by a vector, and the linear layers that follow them.
_FOLLOWERS = {
    "act.scales": ("dense_4h_to_h", "fc_out", "c_proj", "down_proj"),
    "gelu_impl.scales": ("dense_4h_to_h",),
}


def claim(inventory: Inventory) -> None:
    declared = qweight.declared_family(inventory) == "awq"
    config = Declared(inventory.quantization if declared else {}, inventory.declarer)
    for key in ("version", "format", "checkpoint_format"):
        if config.word(key) not in ("", "gemm"):
            raise config.unsupported(key, "AWQ's GEMM packing")
    if config.word("backend") == "llm-awq":
        raise config.unsupported("backend", "AWQ's GEMM packing")
    if config.get("zero_point", bool) is False:
        raise config.unsupported("zero_point", "AWQ with zero points")
    settings, modules = qweight.Widths(inventory, config), qweight.modules_of(inventory, "awq")
    divisors = _divisors(inventory) if modules or declared else {}
    for module in modules:
        stored = [module.prefix + part for part in _PARTS if module.has(part)]
        _claim(module, stored, divisors.pop(module.prefix, ""), settings)
    for prefix, divisor in divisors.items():
        if Module(inventory, prefix).dtype("weight") in FLOATS:  # a layer that was not converted
            _claim(Module(inventory, prefix), [f"{prefix}weight"], divisor, None)
    for module in modules_with(inventory, "scales") if modules else ():
        name, is_alone = f"{module.prefix}scales", not module.has("weight", *_PARTS[:2])
        if is_alone and len(inventory.stored(name).shape) == 1 and not inventory.facts(name).type:
            reason = (
                "it may divide an activation, as in AutoAWQ, but qtool cannot tell which layer "
                "makes up for that; if it is a parameter of its own, take its type and"
            )
            inventory.reject(name, module.lacks(reason, name, type=inventory.stored(name).dtype))


def _divisors(inventory: Inventory) -> dict[str, str]:
    """The name of the vector that divides a layer's input, by the prefix of that layer."""
    found = {}
    for vector, followers in _FOLLOWERS.items():
        absent = [
            name.removesuffix(vector) for name in inventory.absent if name.endswith(f".{vector}")
        ]
        for block in [*(module.prefix for module in modules_with(inventory, vector)), *absent]:
            layers = [Module(inventory, f"{block}{follower}.") for follower in followers]
            layers = [layer for layer in layers if layer.has("weight", *_PARTS)]
            if len(layers) == 1:
                found[layers[0].prefix] = block + vector
    return found


def _claim(module: Module, stored: list[str], divisor: str, widths: qweight.Widths | None) -> None:
    def build() -> Decoded:
        decoded = _build(module, widths) if widths else _unconverted(module)
        if not divisor:
            return decoded
        values = decoded.data
        vector = Module(module.inventory, "").need(divisor, FLOATS, values.shape[1:])
        blocks = values.block_shape if isinstance(values, Scaled) else values.shape
        return Decoded(_Divided(values, vector), decoded.type, blocks)

    module.inventory.claim(
        f"{module.prefix}weight", "awq", [*stored, *filter(None, [divisor])], build
    )


class _Divided(View):
    """A matrix whose columns are each divided by an entry of a vector."""

    __slots__ = ("vector",)

    def __init__(self, values: Array, vector: Array) -> None:
        super().__init__(values, values.shape, "float32")
        self.vector = vector

    def read(self, box: Box) -> Data:
        divisors = self.vector.values(box[1:])
        if not (np.isfinite(divisors).all() and divisors.all()):
            raise QtoolError("bad_scale", "a scale of the activation before it is 0 or not finite")
        with np.errstate(all="ignore"):
            return self.source.read(box) / divisors


def _unconverted(module: Module) -> Decoded:
    weight = module.need("weight", FLOATS, rank=2)
    return Decoded(Cast(weight), weight.dtype)


def _build(module: Module, settings: qweight.Widths) -> Decoded:
    words = module.need("qweight", ("int32",), rank=2)
    columns, groups = words.shape[0], module.need("scales", FLOATS, rank=2).shape[0]
    scales = module.need("scales", FLOATS, (groups, 8 * words.shape[1]))
    zeros = module.need("qzeros", ("int32",), (groups, words.shape[1]))
    sizes = settings.group_sizes(module, 4, columns, groups)
    blocks = (1, qweight.group_size(module, sizes, columns, groups))
    return Decoded(Scaled(_rows(words), "uint4", transpose(scales), blocks, _rows(zeros)), "uint4")


def _rows(words: Array) -> Array:
    return assembly.packed_outputs(words, assembly.INTERLEAVED)
