"""NVIDIA ModelOpt's exports: NVFP4, MXFP8, and FP8 with a scale per tensor or per tile."""

from qtool.arrays import reshape, unpack_along
from qtool.kernels.dtypes import E4M3, FLOAT4, FLOAT8, FLOATS
from qtool.layouts.inventory import Decoded, Inventory
from qtool.layouts.shared import assembly, strays
from qtool.layouts.shared.declared import Declared
from qtool.layouts.shared.modules import Module, modules_with
from qtool.layouts.shared.static import StaticInputs
from qtool.models.config import side_quantization
from qtool.schemes.scaled import Scaled, one_block

_SIDE_FILE = "hf_quant_config.json"
#: How each `quant_algo` stores a weight.
_STORAGE = {name: name for name in ("NVFP4", "FP8", "FP8_PB_WO", "MXFP8")}
_STORAGE["W4A16_NVFP4"] = "NVFP4"
_MIXED = "MIXED_PRECISION"
_PARTS = ("weight", "weight_scale", "weight_scale_2")
_STACK_PARTS = ("", "_weight_scale", "_weight_scale_2")
_TILE = 128


def claim(inventory: Inventory) -> None:
    declared = inventory.method.startswith("modelopt") or (
        not inventory.method and "quant_algo" in inventory.quantization
    )
    config = _config(inventory) if declared else Declared({}, inventory.declarer)
    _algorithm(config, _MIXED)
    layers, static = config.section("quantized_layers"), StaticInputs(config)
    strays.warn(inventory, strays.unmatched(inventory, layers.values), config.source)
    # Early exports have no groups, and do not say whether they quantize activations.
    by_algorithm = not config.values.get("config_groups") and any(
        name.endswith("input_scale") for name in inventory.origin
    )
    doubtful = []
    for module in _modules(inventory, declared):
        keys = (module.name, module.name.rpartition(".")[0])
        own = next((layers.section(key) for key in keys if key in layers.values), config)
        if module.weight:
            doubtful.append(not declared and assembly.fits_tiles(module.get("weight_scale")))
        module.claim("modelopt", _PARTS if module.weight else _STACK_PARTS, _build, own)
        implied = by_algorithm and own.word("quant_algo") in ("fp8", "nvfp4")
        if implied or static.covers(module.name):
            module.needs_input_scale()
    if doubtful and all(doubtful):
        inventory.report(
            "assumed_layout",
            "warning",
            "no config says that ModelOpt wrote these NVFP4 weights, but they are read as its; "
            "if they are ComfyUI's and have lost their markers, the values are wrong",
        )


def _config(inventory: Inventory) -> Declared:
    if inventory.quantization.get("quant_algo"):
        return Declared(inventory.quantization, inventory.declarer)
    own = side_quantization(inventory.side_file(_SIDE_FILE) or {})
    return Declared(inventory.quantization | own, _SIDE_FILE if own else inventory.declarer)


def _modules(inventory: Inventory, declared: bool) -> list[Module]:
    """Linear layers, and stacks of experts, whose names have no `.weight`."""
    telling = ("weight_scale_2", "weight_scale") if declared else ("weight_scale_2",)
    stacks = {
        name.removesuffix(ending): None
        for ending in (f"_{part}" for part in telling)
        for name in inventory.arrays
        if name.endswith(ending)
    }
    found = [*modules_with(inventory, *telling), *(Module(inventory, name, "") for name in stacks)]
    return [module for module in found if module.dtype(module.weight) in ("uint8", *FLOAT8)]


def _algorithm(config: Declared, *others: str) -> str:
    algorithm = config.word("quant_algo").upper()
    if algorithm not in ("", *_STORAGE, *others):
        readable = f"{', '.join([*_STORAGE, *others])}, with no pre_quant_scale"
        raise config.unsupported("quant_algo", readable)
    return algorithm


def _build(module: Module, config: Declared) -> Decoded:
    weight, scale, factor = _PARTS if module.weight else _STACK_PARTS
    if module.dtype(weight) == "uint8" or module.has(factor):
        storage = "NVFP4"
    elif module.dtype(scale) in assembly.EXPONENTS:
        storage = "MXFP8"
    else:
        storage = "FP8_PB_WO" if len(module.need(scale, FLOATS).shape) == 4 else "FP8"
    algorithm = _algorithm(config, _MIXED)
    if _STORAGE.get(algorithm, storage) != storage:
        found = f"it is stored as {storage}"
        raise module.disagrees(f"quant_algo {algorithm}", found, config.source)
    fixed = {"NVFP4": 16, "MXFP8": 32}.get(storage)
    if fixed and algorithm != _MIXED and (size := config.count("group_size")) not in (None, fixed):
        found = f"{storage} has groups of {fixed}"
        raise module.disagrees(f"group_size {size}", found, config.source)
    if storage == "FP8":
        return assembly.per_tensor_fp8(module.need(weight, FLOAT8), module.need(scale, FLOATS, ()))
    if not module.weight:
        return _stacked_nvfp4(module)
    if storage == "MXFP8":
        exponents = module.need(scale, assembly.EXPONENTS)
        return assembly.microscaled("mxfp8", module.need(weight, (E4M3,)), exponents)
    return _nvfp4(module) if storage == "NVFP4" else _tiled_fp8(module)


def _nvfp4(module: Module) -> Decoded:
    codes = assembly.fp4_codes(module.need("weight", ("uint8",)))
    grid = (*codes.shape[:-1], -(-codes.shape[-1] // 16))
    return assembly.nvidia_fp4(module, codes, module.need("weight_scale", (E4M3,), grid))


def _stacked_nvfp4(module: Module) -> Decoded:
    """`[E, I, O]`, with pairs and blocks along the middle axis."""
    codes = unpack_along(module.need("", ("uint8",), rank=3), 4, 1)
    experts, inputs, outputs = codes.shape
    scale = module.need("_weight_scale", (E4M3,), (experts, -(-inputs // 16), outputs))
    factor = module.need("_weight_scale_2", FLOATS, ())
    product = Scaled(scale, E4M3, factor, one_block(scale.shape))
    return Decoded(Scaled(codes, FLOAT4, product, (1, 16, 1)), "nvfp4")


def _tiled_fp8(module: Module) -> Decoded:
    codes = module.need("weight", (E4M3,), rank=2)
    down, across = (-(-length // _TILE) for length in codes.shape)
    scale = reshape(module.need("weight_scale", FLOATS, (down, 1, across, 1)), (down, across))
    return Decoded(Scaled(codes, E4M3, scale, (_TILE, _TILE)), E4M3)
