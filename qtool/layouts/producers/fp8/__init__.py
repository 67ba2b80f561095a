"""FP8 with a scale per tile (DeepSeek-V3, Qwen3) or per tensor (AutoFP8, vLLM)."""

import re
from functools import partial

from qtool.arrays import Array
from qtool.errors import QtoolError
from qtool.kernels.dtypes import E4M3, E8M0, FLOAT4, FLOAT8
from qtool.kernels.operands import Shape
from qtool.layouts.inventory import Decoded, Inventory
from qtool.layouts.shared import assembly
from qtool.layouts.shared.declared import Declared
from qtool.layouts.shared.modules import Module, modules_with
from qtool.schemes.blocking import in_groups, in_tiles, stated_blocks
from qtool.schemes.scaled import Scaled

USUAL_TILE = (128, 128)
_SHARD = re.compile(r"(?P<table>.+\.)(?P<shard>shard_\d+\.weight)")
_CODES = (*FLOAT8, FLOAT4, "int8")


def claim(inventory: Inventory) -> None:
    declared = inventory.method in ("fp8", "mxfp8")
    config = Declared(inventory.quantization if declared else {}, inventory.declarer)
    tile = config.counts("weight_block_size", 2) or (
        (1, 32) if inventory.method == "mxfp8" else None
    )
    # Stacks of experts have no `.weight`, so the suffix may follow any name.
    for name in [name for name in inventory.arrays if name.endswith("_scale_inv")]:
        layer, dot, weight = name.removesuffix("_scale_inv").rpartition(".")
        _claim(Module(inventory, layer + dot, weight), f"{weight}_scale_inv", tile, config)
    for module in modules_with(inventory, "weight_scale") if declared else ():
        _claim(module, "weight_scale", tile, config)
    if declared:
        _claim_shards(inventory)
    for module in modules_with(inventory, "scale"):
        telling = module.dtype("weight") in FLOAT8 or module.dtype("scale") in assembly.EXPONENTS
        if declared or (module.prefix and telling and not module.has("weight_scale")):
            _claim(module, "scale", tile, config)


def _claim(module: Module, part: str, tile: Shape | None, config: Declared) -> None:
    codes, scale = module.get(module.weight), module.get(part)
    if codes and scale and codes.dtype in _CODES:
        layout = "fp8" if scale.size == 1 and not tile and part != "scale" else "block-fp8"
        module.claim(layout, (module.weight, part), _build, part, tile)
        if config.values.get("activation_scheme") == "static":
            module.needs_input_scale()


def _claim_shards(inventory: Inventory) -> None:
    """A large table may be stored as `shard_0.weight` and so on, beside one scale for them all."""
    shards = [found for name in inventory.arrays if (found := _SHARD.fullmatch(name))]
    for found in shards:
        table = Module(inventory, found["table"])
        scale = f"{table.prefix}weight_scale"
        if scale in inventory.origin and table.dtype(found["shard"]) in FLOAT8:
            build = partial(_build_shard, table, found["shard"])
            inventory.claim(found[0], "fp8", (found[0], scale), build)


def _build_shard(table: Module, shard: str) -> Decoded:
    table.need("weight_scale", assembly.SCALES, shape=())
    return _build(table._replace(weight=shard), "weight_scale", tile=None)


def _build(module: Module, part: str, tile: Shape | None) -> Decoded:
    codes = module.need(module.weight, _CODES)
    scale = assembly.real_scale(module.need(part, assembly.SCALES))
    if codes.dtype not in FLOAT8:
        return _fp4(
            module, codes if codes.dtype == FLOAT4 else assembly.fp4_codes(codes), scale, tile
        )
    blocks = _blocks(module, codes.shape, scale, tile)
    if (codes.dtype, scale.dtype, tile) == (E4M3, E8M0, (1, 32)):
        return assembly.microscaled("mxfp8", codes, scale)
    return Decoded(Scaled(codes, codes.dtype, scale, blocks), codes.dtype)


def _fp4(module: Module, codes: Array, scale: Array, tile: Shape | None) -> Decoded:
    """Experts of 4 bits have groups of 32, whatever tiles the config gives the other weights."""
    exponents, blocks = scale.dtype in assembly.EXPONENTS, in_groups(codes.shape, 32)
    if exponents and assembly.fits(codes.shape, blocks, scale):
        return assembly.microscaled("mxfp4", codes, scale)
    if module.inventory.method != "fp8" and module.dtype(module.weight) == "int8":
        raise QtoolError(
            "ambiguous",
            "it is int8 with a scale named as in block FP8, so each byte may be one integer or two "
            "4-bit floats; put the model's config.json beside it",
        )
    if not assembly.fits(codes.shape, blocks, scale):
        blocks = _blocks(module, codes.shape, scale, tile or USUAL_TILE)
    return Decoded(Scaled(codes, FLOAT4, scale, blocks), FLOAT4)


def _blocks(module: Module, shape: Shape, scale: Array, tile: Shape | None) -> Shape:
    """Never the quotient of the shapes: 192 columns under 2 scales are 128 + 64, not 96 + 96."""
    if tile is None and scale.size > 1 and (given := stated_blocks(shape, module.facts())):
        return given
    blocks = in_tiles(shape, tile or USUAL_TILE)
    if assembly.fits(shape, blocks, scale):
        return blocks
    if tile:
        found = f"shape {list(shape)} has scales of shape {list(scale.shape)}"
        raise module.disagrees(f"weight_block_size {list(tile)}", found)
    return assembly.evident_blocks(shape, scale) or assembly.asked_blocks(module, shape, scale)
