"""compressed-tensors, as llmcompressor writes it and vLLM loads it."""

from functools import partial

import numpy as np

from qtool.arrays import Array, Cast, Mapped, crop, reinterpret, reshape, transpose, unpack, whole
from qtool.arrays.boxes import checked_shape, replace_axis
from qtool.errors import QtoolError, listing
from qtool.kernels.dtypes import E4M3, FLOAT8, FLOATS
from qtool.kernels.operands import Shape
from qtool.layouts.inventory import Decoded, Inventory
from qtool.layouts.producers.compressed_tensors.config import ConfigGroups, DeclaredScheme
from qtool.layouts.shared import assembly
from qtool.layouts.shared.declared import Declared
from qtool.layouts.shared.groups import grouped
from qtool.layouts.shared.modules import Module, modules_with
from qtool.layouts.shared.static import StaticInputs
from qtool.schemes.blocking import in_groups, in_tiles
from qtool.schemes.scaled import Scaled, checked_codes, one_block
from qtool.schemes.types import TYPES

_PARTS = (
    "weight_scale",
    "weight_zero_point",
    "weight_g_idx",
    "weight_global_scale",
    "weight_shape",
)
_WIDTHS = range(2, 9)


def claim(inventory: Inventory) -> None:
    declared = inventory.method in ("compressed-tensors", "compressed_tensors") or (
        not inventory.method
        and bool(inventory.quantization.keys() & {"config_groups", "sparsity_config"})
    )
    described = Declared(inventory.quantization if declared else {}, inventory.declarer)
    config, static = ConfigGroups(described), StaticInputs(described)
    ignored, doubtful = [], []
    for module in modules_with(inventory, "weight_packed", "weight_shape", "weight_scale"):
        if _is_evident(module) or (declared and _has_codes(module)):
            codes = "weight_packed" if module.has("weight_packed") else "weight"
            if not declared and module.dtype(codes) == E4M3:
                doubtful.append(assembly.fits_tiles(module.get("weight_scale")))
            module.claim("compressed-tensors", (codes, *_PARTS), _build, config)
            if config.ignores(module.name):
                ignored.append(module.name)
            elif static.covers(module.name):
                module.needs_input_scale()
    if doubtful and all(doubtful):
        inventory.report(
            "assumed_layout",
            "warning",
            "no config says that the scales of these MXFP8 weights are in row order, but they are "
            "read so; if they are ComfyUI's and have lost their markers, the values are wrong",
        )
    if ignored:
        message = f"{inventory.declarer} ignores {listing(ignored)}, which is stored quantized"
        inventory.report("config_mismatch", "error", f"{message}; qtool goes by the tensors")


def _has_codes(module: Module) -> bool:
    return module.has("weight_packed") or module.dtype("weight") in ("int8", *FLOAT8)


def _is_evident(module: Module) -> bool:
    """Whether the tensors alone tell the layout. qtool's own, with no header, never do."""
    if not module.has("weight_packed", "weight"):
        return module.has("weight_shape") and module.has("weight_scale")
    if module.has("weight_packed"):
        telling = module.has("weight_shape", "weight_global_scale")
        return telling or module.dtype("weight_scale") == module.dtype("weight_packed") == "uint8"
    if module.dtype("weight") == E4M3:
        return module.dtype("weight_scale") == "uint8"
    return module.has("weight_g_idx") and _has_codes(module)


def _build(module: Module, config: ConfigGroups) -> Decoded:
    errors = []
    for scheme in config.schemes(module.name):
        try:
            return _decode(module, scheme, config.pads_words)
        except QtoolError as error:
            errors.append(error)
    raise errors[0]


def _decode(module: Module, scheme: DeclaredScheme, pads_words: bool | None) -> Decoded:
    if module.dtype("weight_packed") == "uint8":
        return _floats(module, scheme, _fp4(module))
    if module.dtype("weight") in FLOAT8 and not module.has("weight_packed"):
        return _floats(module, scheme, _fp8(module, scheme))
    if scheme.type not in (None, "int") or scheme.bits not in (None, *_WIDTHS):
        raise module.disagrees(_describe(scheme), "it is stored as integers of 2 to 8 bits")
    _refuse_parts(module, "weight_global_scale")
    scale = module.need("weight_scale", FLOATS)
    if module.has("weight_packed") or not module.has("weight"):
        shape = checked_shape(module.load("weight_shape", ("int64", "int32"), (2,)).tolist())
        packed = module.need("weight_packed", ("int32",), rank=2)
        bits, padded = _packing(module, scheme, packed, shape, pads_words)
        codes = _signed_fields(packed, bits, shape[1], padded)
    else:
        bits, padded = scheme.bits or 8, False
        codes = checked_codes(module.need("weight", ("int8",)), f"int{bits}")
    zero_point = None
    if module.dtype("weight_zero_point") == "int32" and len(scale.shape) == 2:
        words = _words(scale.shape[0], bits, padded)
        packed = module.need("weight_zero_point", ("int32",), (words, scale.shape[1]))
        zero_point = transpose(_signed_fields(transpose(packed), bits, scale.shape[0], padded))
    elif module.has("weight_zero_point"):
        zero_point = module.need("weight_zero_point", ("int8",), scale.shape)
    zero_point = _checked_symmetry(module, scheme.symmetric, zero_point)
    blocks, type = _blocks(module, scheme, codes.shape, scale), f"int{bits}"
    if module.has("weight_g_idx") and len(blocks) == 2 and blocks[0] == 1:
        index = module.need("weight_g_idx", ("int32", "int64"), codes.shape[1:])
        return grouped(
            codes, type, scale, zero_point, blocks[1], index if module.will_be_read else None
        )
    _refuse_parts(module, "weight_g_idx")
    if scheme.act_order and scheme.tile:
        raise module.disagrees("actorder 'group'", "its 'weight_g_idx' is missing")
    return Decoded(Scaled(codes, type, scale, blocks, zero_point), type)


def _fp4(module: Module) -> Decoded:
    codes = assembly.fp4_codes(module.need("weight_packed", ("uint8",)))
    if not module.has("weight_global_scale") and module.dtype("weight_scale") != E4M3:
        return assembly.microscaled("mxfp4", codes, module.need("weight_scale", assembly.EXPONENTS))
    scale = module.need("weight_scale", (E4M3,))
    divisor = reshape(module.need("weight_global_scale", FLOATS, ()), ())
    quotient = Mapped(np.divide, "float32", Cast(scale), Cast(divisor))
    return assembly.microscaled("nvfp4", codes, quotient)


def _fp8(module: Module, scheme: DeclaredScheme) -> Decoded:
    _refuse_parts(module, "weight_global_scale")
    codes, scale = module.need("weight", FLOAT8), module.need("weight_scale", assembly.SCALES)
    if scale.dtype in assembly.EXPONENTS and codes.dtype == E4M3:
        return assembly.microscaled("mxfp8", codes, scale)
    blocks = _blocks(module, scheme, codes.shape, scale)
    return Decoded(Scaled(codes, codes.dtype, assembly.real_scale(scale), blocks), codes.dtype)


def _floats(module: Module, scheme: DeclaredScheme, decoded: Decoded) -> Decoded:
    """Small floats, once they are seen to be what the config says."""
    qtype = TYPES[decoded.type]
    fixed_blocks = qtype.scale_format and scheme.tile not in (None, (1, qtype.blocks))
    if scheme.type not in (None, "float") or scheme.bits not in (None, qtype.bits) or fixed_blocks:
        raise module.disagrees(_describe(scheme), f"it is stored as {decoded.type}")
    _refuse_parts(module, "weight_g_idx")
    if module.has("weight_zero_point"):
        _checked_symmetry(
            module, True, module.need("weight_zero_point", (*FLOAT8, *FLOATS, "int8"))
        )
    return decoded


def _refuse_parts(module: Module, part: str) -> None:
    if module.has(part):
        raise QtoolError("unsupported", f"it has a '{part}', which does not go with such codes")


def _checked_symmetry(module: Module, symmetric: bool | None, zero: Array | None) -> Array | None:
    if symmetric is False and zero is None:
        raise module.disagrees("that it is asymmetric", "its 'weight_zero_point' is missing")
    if not (symmetric and zero):
        return zero
    # Early releases saved zero points of 0 with symmetric weights.
    if module.will_be_read and any(zero.values(box).any() for box in zero.pieces()):
        raise module.disagrees("that it is symmetric", "it has zero points other than 0")
    return None


def _blocks(module: Module, scheme: DeclaredScheme, shape: Shape, scale: Array) -> Shape:
    if scheme.tile:
        blocks = in_tiles(shape, scheme.tile)
    elif scheme.strategy in ("tensor", "channel") and shape:
        blocks = one_block(shape) if scheme.strategy == "tensor" else in_groups(shape, shape[-1])
    elif (evident := assembly.evident_blocks(shape, scale)) is not None:
        return evident
    elif len(shape) > 1 and scale.shape[:-1] == shape[:-1] and not shape[-1] % scale.shape[-1]:
        return in_groups(shape, shape[-1] // scale.shape[-1])
    else:
        return assembly.asked_blocks(module, shape, scale)
    if not assembly.fits(shape, blocks, scale):
        found = f"shape {list(shape)} has scales of shape {list(scale.shape)}"
        raise module.disagrees(_describe(scheme), found)
    return blocks


def _packing(
    module: Module, scheme: DeclaredScheme, packed: Array, shape: Shape, pads_words: bool | None
) -> tuple[int, bool]:
    """The width of a code, and whether each word ends in unused bits."""
    found = f"shape {list(shape)} is packed into words of shape {list(packed.shape)}"
    widths = [scheme.bits] if scheme.bits else list(_WIDTHS)
    dense, padded = (
        [bits for bits in widths if packed.shape == (shape[0], _words(shape[1], bits, padding))]
        for padding in (False, True)
    )
    if not (widths := dense or padded):
        if scheme.bits:
            raise module.disagrees(_describe(scheme), found)
        raise QtoolError("undecodable", f"{found}, which fits no width of 2 to 8 bits")
    if len(widths) > 1:
        types = {f"int{bits}": bits for bits in widths}
        if (given := module.facts().type) not in types:
            reason = f"{found}, so it is {' or '.join(types)}; find out which and"
            raise module.lacks(reason, type=f"int{widths[-1]}")
        widths = [types[given]]
    bits = widths[0]
    if bits in dense and bits in padded and 32 % bits:
        if pads_words is None:
            raise QtoolError(
                "ambiguous",
                f"{found}, as releases both before and after 0.18 would pack {bits} bits; "
                "put the `version` that wrote it in quantization_config",
            )
        return bits, pads_words
    return bits, bits not in dense


def _words(count: int, bits: int, padded: bool) -> int:
    return -(-count // (32 // bits)) if padded else -(-count * bits // 32)


def _signed_fields(words: Array, bits: int, count: int, padded: bool) -> Array:
    """The first `count` codes of each row of words, less the offset with which they are stored."""
    if padded and 32 % bits:
        rows, length = words.shape
        fields = unpack(reshape(words, (rows, length, 1)), bits, 32 // bits)
        fields = reshape(fields, (rows, length * (32 // bits)))
        fields = crop(fields, replace_axis(whole(fields.shape), 1, 0, count))
    elif 8 % bits:
        fields = unpack(words, bits, count)
    else:
        # Flipping each code's top bit subtracts the offset, and is cheapest while they are packed.
        top_bits = np.uint32(0xFFFFFFFF // ((1 << bits) - 1) << (bits - 1)).view(np.int32)
        flipped = Mapped(partial(np.bitwise_xor, top_bits), "int32", words)
        return unpack(flipped, bits, count, signed=True)
    return Mapped(partial(np.add, np.int8(-1 << (bits - 1))), "int8", reinterpret(fields, "int8"))


def _describe(scheme: DeclaredScheme) -> str:
    facts = {
        "type": scheme.type,
        "num_bits": scheme.bits,
        "strategy": scheme.strategy,
        "block_structure": scheme.strategy == "block" and list(scheme.tile or ()),
        "group_size": scheme.strategy != "block" and scheme.tile and scheme.tile[1],
    }
    return ", ".join(f"{key} {value}" for key, value in facts.items() if value)
