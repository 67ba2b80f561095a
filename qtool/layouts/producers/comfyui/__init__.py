"""ComfyUI's single files: scaled FP8 in its older and newer forms, and its own NVFP4."""

from qtool.arrays import Array, Cast, crop, reinterpret, reshape, transpose, whole
from qtool.errors import QtoolError
from qtool.jsontext import parse_object
from qtool.kernels.dtypes import E4M3, FLOAT8, FLOATS
from qtool.layouts.pool import Decoded, Pool
from qtool.layouts.shared import assembly
from qtool.layouts.shared.declared import Declared
from qtool.layouts.shared.modules import Module, modules_with

_HEADER_KEY = "_quantization_metadata"
_FORMATS = ("float8_e4m3fn", "float8_e5m2", "nvfp4")
#: The second only chooses a kernel.
_OPTIONS = ("format", "full_precision_matrix_mult")
_PARTS = ("weight", "weight_scale", "weight_scale_2", "comfy_quant")


def claim(pool: Pool) -> None:
    _claim_older(pool)
    layers = Declared({}, f"the header entry '{_HEADER_KEY}'")
    for text in {contents.metadata.get(_HEADER_KEY) for contents in pool.files} - {None}:
        header = Declared(parse_object(text or "", layers.source), layers.source)
        layers.values.update(header.section("layers").values)
    marked = modules_with(pool, "comfy_quant")
    if not (marked or layers.values):
        return
    listed = [Module(pool, f"{layer}.") for layer in layers.values]
    # An unmarked layer of 4 bits must not be left to ModelOpt, which has the other nibble order.
    for module in [*marked, *listed, *modules_with(pool, "weight_scale_2")]:
        if module.has(*_PARTS[1:]) or module.dtype("weight") in ("uint8", "int8", *FLOAT8):
            module.claim("comfyui", _PARTS, _newer, layers)


def _claim_older(pool: Pool) -> None:
    for module in modules_with(pool, "scale_weight"):
        if module.dtype("weight") in FLOATS and _is_one(module.get("scale_weight")):
            pool.drop(module.prefix + "scale_weight")
        elif module.has("weight"):
            module.claim("comfyui", ("weight", "scale_weight"), _older)
    for module in modules_with(pool, "scaled_fp8"):
        marker = module.get("scaled_fp8")
        if marker and marker.size in (0, 2):
            pool.drop(module.prefix + "scaled_fp8")
            pool.implies_scales = f"the marker '{module.prefix}scaled_fp8'"


def _is_one(scale: Array | None) -> bool:
    return bool(scale and scale.size == 1 and scale.dtype in FLOATS and Cast(scale).load() == 1)


def _older(module: Module) -> Decoded:
    return assembly.per_tensor_fp8(
        module.need("weight", FLOAT8), module.need("scale_weight", FLOATS, ())
    )


def _newer(module: Module, layers: Declared) -> Decoded:
    if module.has("comfy_quant"):
        marker = Declared(module.marker("comfy_quant"), "its 'comfy_quant'")
    elif module.name in layers.values:
        marker = layers.section(module.name)
    else:
        raise QtoolError("undecodable", "other layers have ComfyUI's markers, but it has none")
    format = marker.word("format")
    if format not in _FORMATS:
        raise marker.unsupported("format", ", ".join(_FORMATS))
    if unknown := [key for key in marker.values if key not in _OPTIONS]:
        raise marker.unsupported(unknown[0], "no option that may change the values")
    if format == "nvfp4":
        return _nvfp4(module)
    if module.has("weight_scale_2"):
        raise QtoolError("undecodable", f"it is marked {format}, but has a 'weight_scale_2'")
    codes = reinterpret(module.need("weight", (format, "uint8")), format)
    return assembly.per_tensor_fp8(codes, module.need("weight_scale", FLOATS, ()))


def _nvfp4(module: Module) -> Decoded:
    codes = assembly.fp4_codes(module.need("weight", ("uint8",), rank=2), high_first=True)
    rows, blocks = codes.shape[0], -(-codes.shape[1] // 16)
    down, across = -(-rows // 128), -(-blocks // 4)
    tiled = module.need("weight_scale", (E4M3, "uint8"), (down * 128, across * 4))
    scale = transpose(reshape(tiled, (down, across, 32, 4, 4)), (0, 3, 2, 1, 4))
    rows, columns = _unpadded(module, *codes.shape)
    scale = crop(reshape(scale, tiled.shape), whole((rows, blocks)))
    return assembly.nvidia_fp4(module, crop(codes, whole((rows, columns))), scale)


def _unpadded(module: Module, rows: int, columns: int) -> tuple[int, int]:
    """Weights may be padded to multiples of 16. Only a bias, or the user, can tell."""
    shape, bias = module.facts().shape, module.get("bias")
    if shape is None:
        return (bias.size if bias and rows - 16 < bias.size < rows else rows), columns
    if len(shape) != 2 or not (rows - 16 < shape[0] <= rows and columns - 16 < shape[1] <= columns):
        raise QtoolError("usage", f"shape {list(shape)} is not padded to {[rows, columns]}")
    return shape[0], shape[1]
