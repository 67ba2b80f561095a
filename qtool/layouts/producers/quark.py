"""AMD Quark's exports: FP8, MXFP4, and 4-bit integers packed along the output axis."""

from fnmatch import fnmatchcase

import numpy as np

from qtool.arrays import Array, Mapped, crop, transpose, whole
from qtool.errors import QtoolError
from qtool.kernels.dtypes import E4M3, FLOATS
from qtool.kernels.operands import Data
from qtool.layouts.inventory import Decoded, Inventory
from qtool.layouts.shared import assembly, strays
from qtool.layouts.shared.declared import Declared
from qtool.layouts.shared.modules import Module, modules_with
from qtool.schemes.blocking import in_groups
from qtool.schemes.scaled import Scaled, one_block
from qtool.schemes.settings import is_pattern

_PARTS = ("weight", "weight_scale", "weight_zero_point")
_FLOAT8 = {"fp8_e4m3": E4M3, "fp8_e5m2": "float8_e5m2"}
_INTEGERS = ("int4", "uint4")
_ORDERS = {"reorder": assembly.INTERLEAVED, "order": ()}
_FORMULA_KEYS = ("dtype", "qscheme", "group_size")


def claim(inventory: Inventory) -> None:
    if inventory.method != "quark":
        return
    config = Declared(inventory.quantization, inventory.declarer)
    _refuse_rotations(config)
    by_class = config.section("layer_type_quant_config")
    general = by_class.section("Linear")
    general = general if general.values else config.section("global_quant_config")
    overrides = config.section("layer_quant_config")
    globs = [key for key in overrides.values if is_pattern(key)]
    differing = [k for k in overrides.values if _formula(overrides.section(k)) != _formula(general)]
    unmatched = strays.unmatched(inventory, differing)
    doubted = False
    for module in modules_with(inventory, "weight_scale", "weight_zero_point"):
        if module.dtype("weight") in FLOATS:
            continue
        named = [module.name] if module.name in overrides.values else []
        key = next(iter(named or (glob for glob in globs if fnmatchcase(module.name, glob))), None)
        spec = general if key is None else overrides.section(key)
        # Only the config tells signed nibbles from unsigned ones.
        doubts = unmatched if key is None and module.dtype("weight") == "int32" else []
        module.claim("quark", _PARTS, _build, config, spec, doubts)
        doubted |= bool(doubts)
        inputs = spec.values.get("input_tensors")
        if isinstance(inputs, dict) and inputs.get("is_dynamic") is False:
            module.needs_input_scale()
    if not doubted:
        strays.warn(inventory, unmatched, config.source)


def _refuse_rotations(config: Declared) -> None:
    steps = config.values.get("algo_config")
    for step in steps if isinstance(steps, list) else [steps]:
        if isinstance(step, dict) and (step.get("online_r1_rotation") or step.get("r4")):
            raise QtoolError(
                "unsupported",
                f"the algo_config in {config.source} rotates inputs as the model runs, so decoded "
                "on their own the weights would not be the model's; use a release without that",
            )


def _formula(spec: Declared) -> object:
    weight = spec.values.get("weight")
    return [weight.get(key) for key in _FORMULA_KEYS] if isinstance(weight, dict) else weight


def _build(module: Module, config: Declared, spec: Declared, unmatched: list[str]) -> Decoded:
    if isinstance(spec.values.get("weight"), list):
        raise spec.unsupported("weight", "weights that are quantized in one stage")
    weight = spec.section("weight")
    dtype = weight.word("dtype")
    if dtype not in (*_FLOAT8, "fp4", *_INTEGERS):
        raise weight.unsupported("dtype", ", ".join([*_FLOAT8, "fp4", *_INTEGERS]))
    if dtype in _INTEGERS:
        decoded = _integers(module, weight, config.section("export"))
        return strays.vouched_for(module, decoded, unmatched, config.source)
    if module.has("weight_zero_point"):
        raise module.disagrees(f"dtype {dtype}", "it has a 'weight_zero_point'")
    return _fp4(module, weight) if dtype == "fp4" else _fp8(module, weight)


def _fp8(module: Module, weight: Declared) -> Decoded:
    codes = module.need("weight", (_FLOAT8[weight.word("dtype")],), rank=2)
    scale, scheme = module.need("weight_scale", FLOATS), weight.word("qscheme")
    if scheme not in ("per_tensor", "per_channel"):
        raise weight.unsupported("qscheme", "FP8 per_tensor and per_channel")
    if scheme == "per_channel" and weight.values.get("ch_axis") not in (None, 0, -2):
        raise weight.unsupported("ch_axis", "one scale for each row")
    shape = codes.shape
    blocks = one_block(shape) if scheme == "per_tensor" else in_groups(shape, shape[-1])
    if not assembly.fits(shape, blocks, scale):
        found = f"shape {list(shape)} has scales of shape {list(scale.shape)}"
        raise module.disagrees(f"qscheme {scheme}", found)
    return Decoded(Scaled(codes, codes.dtype, scale, blocks), codes.dtype)


def _fp4(module: Module, weight: Declared) -> Decoded:
    if weight.word("scale_format") != "e8m0":
        raise weight.unsupported("scale_format", "fp4 with e8m0 scales")
    if weight.count("group_size") != 32:
        raise weight.unsupported("group_size", "fp4 in groups of 32")
    codes = assembly.fp4_codes(module.need("weight", ("uint8",)))
    return assembly.microscaled("mxfp4", codes, module.need("weight_scale", assembly.EXPONENTS))


def _integers(module: Module, weight: Declared, export: Declared) -> Decoded:
    if weight.word("qscheme") != "per_group":
        raise weight.unsupported("qscheme", "4-bit integers per_group")
    if export.word("pack_method") not in _ORDERS:
        raise export.unsupported("pack_method", " and ".join(_ORDERS))
    type, order = weight.word("dtype"), _ORDERS[export.word("pack_method")]
    scale = module.need("weight_scale", FLOATS, rank=2)
    (groups, rows), columns = scale.shape, module.need("weight", ("int32",), rank=2).shape[0]
    size = weight.group_size()
    if not size or -(-columns // size) != groups:
        raise module.disagrees(f"group_size {size}", f"it has {columns} columns in {groups} groups")

    def unpacked(part: str, count: int) -> Array:
        words = module.need(part, ("int32",), (count, -(-rows // 8)))
        fields = crop(assembly.packed_outputs(words, order), whole((rows, count)))
        return Mapped(_signed, "int8", fields) if type == "int4" else fields

    codes, zero_point = unpacked("weight", columns), unpacked("weight_zero_point", groups)
    return Decoded(Scaled(codes, type, transpose(scale), (1, size), zero_point), type)


def _signed(nibbles: Data) -> Data:
    return (nibbles ^ np.uint8(8)).view(np.int8) - np.int8(8)
