"""Arrays of the dtype F4 that have no scale, and so stand for their own values."""

from qtool.kernels.dtypes import FLOAT4
from qtool.layouts.inventory import Decoded, Inventory
from qtool.layouts.shared.modules import Module
from qtool.schemes.scaled import Scaled, constant, one_block


def claim(inventory: Inventory) -> None:
    for name in [name for name, array in inventory.arrays.items() if array.dtype == FLOAT4]:
        Module(inventory, name, "").claim("handmade", ("",), _build)


def _build(module: Module) -> Decoded:
    codes = module.inventory.stored(module.prefix)
    return Decoded(Scaled(codes, FLOAT4, constant(1), one_block(codes.shape)), FLOAT4)
