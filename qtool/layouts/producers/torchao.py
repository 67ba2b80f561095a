"""torchao's flattened tensor subclasses, each described by a header entry of its own name."""

import re

from qtool.errors import QtoolError
from qtool.jsontext import parse_object
from qtool.kernels.dtypes import FLOAT8, FLOATS
from qtool.layouts.inventory import Decoded, Inventory
from qtool.layouts.shared import assembly
from qtool.layouts.shared.declared import Declared
from qtool.layouts.shared.modules import Module
from qtool.schemes.scaled import Scaled, checked_codes
from qtool.schemes.types import float_name

_CODES = {"Float8Tensor": FLOAT8, "Int8Tensor": ("int8",), "IntxUnpackedToInt8Tensor": ("int8",)}
_PARTS = ("qdata", "scale", "zero_point")
_ACTIVATIONS = ("act_scale", "act_quant_scale", "act_quant_zero_point")
_STORED = re.compile(r"(.*\.|)_(?:(weight)_\w+|(\w+)_qdata)")


def claim(inventory: Inventory) -> None:
    header = {key: text for contents in inventory.files for key, text in contents.metadata.items()}
    for match in filter(None, map(_STORED.fullmatch, list(inventory.arrays))):
        module = Module(inventory, match[1], match[2] or match[3])
        parts = [f"_{module.weight}_{part}" for part in _PARTS]
        entry = header.get(module.prefix + module.weight)
        if module.has(parts[0]) or (entry and module.has(*parts)):
            module.claim("torchao", parts, _build, entry)
            inventory.drop(*[f"{module.prefix}_{module.weight}_{part}" for part in _ACTIVATIONS])


def _build(module: Module, text: str | None) -> Decoded:
    if text is None:
        raise QtoolError(
            "undecodable",
            "the header entry in which torchao describes it is lost; go back to the original file",
        )
    entry = Declared(parse_object(text, "its header entry"), "its header entry")
    if (kind := entry.get("_type", str)) not in _CODES:
        raise entry.unsupported("_type", ", ".join(_CODES))
    names = entry.texts("_tensor_data_names")
    if unknown := [name for name in names if name not in (*_PARTS, *_ACTIVATIONS)]:
        message = f"it has a further tensor {unknown[0]!r:.60}, which qtool cannot apply"
        raise QtoolError("unsupported", message)
    qdata, scale_part, zero_part = (f"_{module.weight}_{part}" for part in _PARTS)
    codes, scale = module.need(qdata, _CODES[kind]), module.need(scale_part, FLOATS)
    data = entry.section("_data")
    blocks = data.counts("block_size", len(codes.shape))
    if blocks is None or not assembly.fits(codes.shape, blocks, scale):
        shapes = f"shape {list(codes.shape)} and scales of shape {list(scale.shape)}"
        raise data.wrong("block_size", f"the tile that fits {shapes}")
    zero_point = None
    if module.has(zero_part) or "zero_point" in names:
        zero_point = module.need(zero_part, ("int8", "int32", *FLOATS), scale.shape)
    type, narrow = codes.dtype, data.section("target_dtype").word("_data")
    if type == "int8" and re.fullmatch("int[2-7]", narrow):
        type, codes = narrow, checked_codes(codes, narrow)
    dtype = float_name(data.section("dtype").word("_data"))
    return Decoded(Scaled(codes, type, scale, blocks, zero_point), type, dtype=dtype)
