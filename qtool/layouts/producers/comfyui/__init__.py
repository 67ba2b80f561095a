"""ComfyUI's single files: scaled FP8 in its older and newer forms, int8, NVFP4 and MXFP8."""

from qtool.arrays import Array, Cast, crop, grid_shape, reinterpret, reshape, transpose, whole
from qtool.errors import QtoolError, listing
from qtool.kernels.dtypes import E4M3, FLOAT8, FLOATS
from qtool.kernels.operands import Shape
from qtool.layouts.inventory import Decoded, Inventory
from qtool.layouts.producers.comfyui.markers import HeaderEntries, marker_of
from qtool.layouts.shared import assembly, strays
from qtool.layouts.shared.declared import Declared
from qtool.layouts.shared.modules import Module, modules_with
from qtool.schemes.scaled import Scaled
from qtool.schemes.types import float_name

_PARTS = ("weight", "weight_scale", "weight_scale_2", "comfy_quant")
_CODES = ("uint8", "int8", *FLOAT8)
#: The columns under one scale, where a format fixes them.
_GROUPS = {"nvfp4": 16, "mxfp8": 32}


def claim(inventory: Inventory) -> None:
    _claim_older(inventory)
    header, marked = HeaderEntries(inventory), modules_with(inventory, "comfy_quant")
    if not (marked or header.entries or header.unmatched):
        return
    for module in [*marked, *(Module(inventory, f"{layer}.") for layer in header.entries)]:
        if module.has(*_PARTS[1:]) or module.dtype("weight") in _CODES:
            module.claim("comfyui", _PARTS, _newer, header)
    # Other producers have the same names for another order of nibbles and of scales.
    for module in modules_with(inventory, "weight_scale", "weight_scale_2"):
        is_tiled = module.has("weight_scale_2") or module.dtype("weight_scale") not in FLOATS
        if is_tiled or (header.unmatched and module.dtype("weight") in _CODES):
            module.claim("comfyui", _PARTS, _unmarked, header)
    if not any(tensor.problem for tensor in inventory.tensors):
        strays.warn(inventory, header.unmatched, header.source)


def _claim_older(inventory: Inventory) -> None:
    for module in modules_with(inventory, "scale_weight"):
        if module.dtype("weight") in FLOATS and _is_one(module.get("scale_weight")):
            inventory.drop(module.prefix + "scale_weight")
        elif module.has("weight"):
            module.claim("comfyui", ("weight", "scale_weight"), _older)
    for module in modules_with(inventory, "scaled_fp8"):
        marker = module.get("scaled_fp8")
        if marker and marker.size in (0, 2):
            inventory.drop(module.prefix + "scaled_fp8")
            inventory.implies_scales = f"the marker '{module.prefix}scaled_fp8'"


def _is_one(scale: Array | None) -> bool:
    return bool(scale and scale.size == 1 and scale.dtype in FLOATS and Cast(scale).load() == 1)


def _older(module: Module) -> Decoded:
    return assembly.per_tensor_fp8(
        module.need("weight", FLOAT8), module.need("scale_weight", FLOATS, ())
    )


def _unmarked(module: Module, header: HeaderEntries) -> Decoded:
    message = "other layers have ComfyUI's markers, but it has none"
    if header.unmatched:
        message += f"; {header.source} has {listing(header.unmatched)}, which matches no module"
    raise QtoolError("undecodable", f"{message}; mend the marker, or go back to the original file")


def _newer(module: Module, header: HeaderEntries) -> Decoded:
    marker = marker_of(module, header)
    format = marker.word("format")
    if format != "nvfp4" and module.has("weight_scale_2"):
        raise QtoolError("undecodable", f"it is marked {format}, but has a 'weight_scale_2'")
    if format in _GROUPS and marker.count("group_size") not in (None, _GROUPS[format]):
        raise marker.unsupported("group_size", f"{format} in groups of {_GROUPS[format]}")
    decoded = _microscaled(module, marker) if format in _GROUPS else _scaled(module, marker)
    return decoded._replace(dtype=float_name(marker.values.get("orig_dtype")))


def _scaled(module: Module, marker: Declared) -> Decoded:
    if (format := marker.word("format")) in FLOAT8:
        codes = reinterpret(module.need("weight", (format, "uint8")), format)
        scale = module.need("weight_scale", FLOATS, ())
    else:
        codes, scale = module.need("weight", ("int8",), rank=2), module.need("weight_scale", FLOATS)
    if marker.values.get("orig_shape") is not None:
        shape = _unpadded(module, marker, codes.shape, 16)
        if scale.size > 1 and scale.shape[0] == codes.shape[0]:
            scale = crop(scale, whole((shape[0], *scale.shape[1:])))
        codes = crop(codes, whole(shape))
    if (blocks := assembly.evident_blocks(codes.shape, scale)) is None:
        found = f"shape {list(codes.shape)} has scales of shape {list(scale.shape)}"
        raise QtoolError("bad_scale", f"{found}, where {format} has one, or one for each row")
    return Decoded(Scaled(codes, codes.dtype, scale, blocks), codes.dtype)


def _microscaled(module: Module, marker: Declared) -> Decoded:
    format = marker.word("format")
    if format == "nvfp4":
        codes = assembly.fp4_codes(module.need("weight", ("uint8",), rank=2), high_first=True)
    else:
        codes = reinterpret(module.need("weight", (E4M3, "uint8"), rank=2), E4M3)
    size, dtypes = _GROUPS[format], (E4M3, "uint8") if format == "nvfp4" else assembly.EXPONENTS
    down, across = grid_shape(codes.shape, (128, 4 * size))
    tiled = module.need("weight_scale", dtypes, (down * 128, across * 4))
    scale = transpose(reshape(tiled, (down, across, 32, 4, 4)), (0, 3, 2, 1, 4))
    shape = _unpadded(module, marker, codes.shape, size)
    codes = crop(codes, whole(shape))
    scale = crop(reshape(scale, tiled.shape), whole(grid_shape(shape, (1, size))))
    if format == "nvfp4":
        return assembly.nvidia_fp4(module, codes, scale)
    return assembly.microscaled(format, codes, scale)


def _unpadded(module: Module, marker: Declared, stored: Shape, unit: int) -> Shape:
    """Weights may be padded to multiples of `unit`. The marker, the user or a bias can tell."""
    recorded, bias = marker.counts("orig_shape"), module.get("bias")
    shape = module.facts().shape if recorded is None else recorded
    if shape is None:
        return (bias.size, stored[1]) if bias and 0 < stored[0] - bias.size < unit else stored
    if len(shape) != len(stored) or not all(
        n and 0 <= padded - n < unit for n, padded in zip(shape, stored, strict=True)
    ):
        code, key = ("usage", "shape") if recorded is None else ("undecodable", "orig_shape")
        raise QtoolError(code, f"{key} {list(shape)} is not padded to {list(stored)}")
    return shape
