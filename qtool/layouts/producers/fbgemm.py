"""FBGEMM's FP8, as in Meta's Llama 3.1: one scale for each row."""

from qtool.kernels.dtypes import FLOAT8, FLOATS
from qtool.layouts.pool import Decoded, Pool
from qtool.layouts.shared.modules import Module, modules_with
from qtool.schemes.scaled import Scaled


def claim(pool: Pool) -> None:
    for module in modules_with(pool, "weight_scale") if pool.method == "fbgemm_fp8" else ():
        if module.dtype("weight") not in (None, *FLOATS):
            module.claim("fbgemm", ("weight", "weight_scale"), _build)
            pool.drop(module.prefix + "input_scale_ub")


def _build(module: Module) -> Decoded:
    codes = module.need("weight", FLOAT8, rank=2)
    rows, columns = codes.shape
    scale = module.need("weight_scale", FLOATS, (rows, 1))
    return Decoded(Scaled(codes, codes.dtype, scale, (1, columns)), codes.dtype)
