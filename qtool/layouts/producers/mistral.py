"""Mistral's own FP8, which `params.json` describes: a scale per tensor, or per tile."""

from qtool.kernels.dtypes import E4M3, FLOATS
from qtool.layouts.inventory import Decoded, Inventory
from qtool.layouts.shared import assembly
from qtool.layouts.shared.declared import Declared
from qtool.layouts.shared.modules import Module, modules_with
from qtool.schemes.blocking import in_tiles
from qtool.schemes.scaled import Scaled

_CONFIG = "params.json"


def claim(inventory: Inventory) -> None:
    # A config.json in the same folder is about another copy, under transformers' names.
    config = Declared(inventory.side_file(_CONFIG) or {}, _CONFIG).section("quantization")
    if config.word("qformat_weight") not in ("", "fp8_e4m3"):
        raise config.unsupported("qformat_weight", "fp8_e4m3")
    if config.word("qscheme_weight") not in ("", "tensor", "block"):
        raise config.unsupported("qscheme_weight", "TENSOR and BLOCK")
    static = config.word("qscheme_act") == "tensor" and not config.get("qdynamic_act", bool)
    for module in modules_with(inventory, "qscale_weight"):
        module.claim("mistral", ("weight", "qscale_weight"), _build, config)
        if static:
            module.needs_input_scale("qscale_act")
    inventory.drop(
        *[module.prefix + "qscale_act" for module in modules_with(inventory, "qscale_act")]
    )


def _build(module: Module, config: Declared) -> Decoded:
    codes, scale = module.need("weight", (E4M3,)), module.need("qscale_weight", FLOATS)
    found = f"shape {list(codes.shape)} has scales of shape {list(scale.shape)}"
    rows, columns = config.count("block_size_out"), config.count("block_size_in")
    if config.word("qscheme_weight") == "block" and rows and columns:
        blocks = in_tiles(codes.shape, (rows, columns))
        if not assembly.fits(codes.shape, blocks, scale):
            raise module.disagrees(f"blocks of {rows} by {columns}", found, _CONFIG)
    elif config.word("qscheme_weight") == "tensor" and scale.size > 1:
        raise module.disagrees("qscheme_weight TENSOR", found, _CONFIG)
    else:
        evident = assembly.evident_blocks(codes.shape, scale)
        blocks = assembly.asked_blocks(module, codes.shape, scale) if evident is None else evident
    return Decoded(Scaled(codes, E4M3, scale, blocks), E4M3)
