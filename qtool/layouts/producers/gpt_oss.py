"""The MXFP4 experts of gpt-oss: as first released, and transposed, as transformers wants them."""

from qtool.arrays import reshape, transpose, unpack_along
from qtool.kernels.dtypes import FLOAT4
from qtool.layouts.inventory import Decoded, Inventory
from qtool.layouts.shared import assembly
from qtool.layouts.shared.modules import Module
from qtool.schemes.scaled import Scaled


def claim(inventory: Inventory) -> None:
    for name, array in list(inventory.arrays.items()):
        if name.endswith(("_blocks", ".blocks")) and array.dtype == "uint8":
            stem = name.removesuffix("blocks")
            module, joint = Module(inventory, stem[:-1], ""), stem[-1]
            evident = array.shape[3:] == (16,) and not module.has(f"{joint}blocks_scale")
            if evident or inventory.method == "mxfp4":
                module.claim("gpt-oss", (f"{joint}blocks", f"{joint}scales"), _build, joint)


def _build(module: Module, joint: str) -> Decoded:
    experts, rows, groups, _ = module.need(f"{joint}blocks", ("uint8",), rank=4).shape
    blocks = module.need(f"{joint}blocks", ("uint8",), (experts, rows, groups, 16))
    scales = module.need(f"{joint}scales", assembly.EXPONENTS, (experts, rows, groups))
    packed = reshape(blocks, (experts, rows, groups * 16))
    if joint == ".":
        return assembly.microscaled("mxfp4", assembly.fp4_codes(packed), scales)
    codes = unpack_along(transpose(packed, (0, 2, 1)), 4, 1)
    scale = transpose(assembly.real_scale(scales), (0, 2, 1))
    return Decoded(Scaled(codes, FLOAT4, scale, (1, 32, 1)), "mxfp4")
