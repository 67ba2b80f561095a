"""FBGEMM's FP8, as in Meta's Llama 3.1: one scale for each row."""

from qtool.kernels.dtypes import FLOAT8, FLOATS
from qtool.layouts.inventory import Decoded, Inventory
from qtool.layouts.shared.modules import Module, modules_with
from qtool.schemes.scaled import Scaled


def claim(inventory: Inventory) -> None:
    for module in (
        modules_with(inventory, "weight_scale") if inventory.method == "fbgemm_fp8" else ()
    ):
        if module.dtype("weight") not in (None, *FLOATS):
            module.claim("fbgemm", ("weight", "weight_scale"), _build)
            inventory.drop(module.prefix + "input_scale_ub")


def _build(module: Module) -> Decoded:
    codes = module.need("weight", FLOAT8, rank=2)
    rows, columns = codes.shape
    scale = module.need("weight_scale", FLOATS, (rows, 1))
    return Decoded(Scaled(codes, codes.dtype, scale, (1, columns)), codes.dtype)
