"""The MXFP4 experts of gpt-oss, which transformers wants transposed and with no `.weight`."""

from qtool.arrays import reshape, transpose, unpack_along
from qtool.kernels.dtypes import FLOAT4
from qtool.layouts.pool import Decoded, Pool
from qtool.layouts.shared import assembly
from qtool.layouts.shared.modules import Module
from qtool.schemes.scaled import Scaled


def claim(pool: Pool) -> None:
    for name, array in list(pool.arrays.items()):
        if name.endswith("_blocks") and array.dtype == "uint8":
            module = Module(pool, name.removesuffix("_blocks"), "")
            evident = array.shape[3:] == (16,) and not module.has("_blocks_scale")
            if evident or pool.method == "mxfp4":
                module.claim("gpt-oss", ("_blocks", "_scales"), _build)


def _build(module: Module) -> Decoded:
    experts, rows, groups, _ = module.need("_blocks", ("uint8",), rank=4).shape
    blocks = module.need("_blocks", ("uint8",), (experts, rows, groups, 16))
    scales = module.need("_scales", assembly.EXPONENTS, (experts, rows, groups))
    packed = transpose(reshape(blocks, (experts, rows, groups * 16)), (0, 2, 1))
    codes = unpack_along(packed, 4, 1)
    scale = transpose(assembly.real_scale(scales), (0, 2, 1))
    return Decoded(Scaled(codes, FLOAT4, scale, (1, 32, 1)), "mxfp4")
