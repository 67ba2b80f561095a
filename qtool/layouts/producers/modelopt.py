"""NVIDIA ModelOpt's exports: NVFP4, and FP8 with one scale per tensor."""

from qtool.kernels.dtypes import E4M3, FLOAT8, FLOATS
from qtool.layouts.pool import Decoded, Pool
from qtool.layouts.shared import assembly
from qtool.layouts.shared.declared import Declared
from qtool.layouts.shared.modules import Module, modules_with

_ALGORITHMS = ("nvfp4", "fp8", "mixed_precision")


def claim(pool: Pool) -> None:
    declared = pool.method == "modelopt" or (not pool.method and "quant_algo" in pool.quantization)
    config = Declared(pool.quantization if declared else {}, pool.declarer)
    if config.word("quant_algo") not in ("", *_ALGORITHMS):
        raise config.unsupported("quant_algo", "NVFP4 and FP8, with no pre_quant_scale")
    doubtful = []
    for module in modules_with(pool, "weight_scale_2", *(["weight_scale"] if declared else [])):
        if module.dtype("weight") in ("uint8", *FLOAT8):
            doubtful.append(not declared and _fits_comfyui(module))
            module.claim("modelopt", ("weight", "weight_scale", "weight_scale_2"), _build, config)
    if doubtful and all(doubtful):
        pool.report(
            "assumed_layout",
            "warning",
            "no config says that ModelOpt wrote these NVFP4 weights, but they are read as its; "
            "if they are ComfyUI's and have lost their markers, the values are wrong",
        )


def _fits_comfyui(module: Module) -> bool:
    """It has the same names in another order, with the scales padded to tiles of 128 by 4."""
    scale = module.get("weight_scale")
    rows, columns = scale.shape if scale and len(scale.shape) == 2 else (1, 1)
    return rows % 128 == columns % 4 == 0


def _build(module: Module, config: Declared) -> Decoded:
    is_fp4 = module.dtype("weight") == "uint8" or module.has("weight_scale_2")
    algorithm = config.word("quant_algo")
    if algorithm == ("fp8" if is_fp4 else "nvfp4"):
        found = f"it is stored as {'NVFP4' if is_fp4 else 'FP8'}"
        raise module.disagrees(f"quant_algo {algorithm.upper()}", found)
    if not is_fp4:
        codes, scale = module.need("weight", FLOAT8), module.need("weight_scale", FLOATS, ())
        return assembly.per_tensor_fp8(codes, scale)
    if (size := config.count("group_size")) not in (None, 16):
        raise module.disagrees(f"group_size {size}", "NVFP4 has groups of 16")
    codes = assembly.fp4_codes(module.need("weight", ("uint8",)))
    grid = (*codes.shape[:-1], -(-codes.shape[-1] // 16))
    return assembly.nvidia_fp4(module, codes, module.need("weight_scale", (E4M3,), grid))
