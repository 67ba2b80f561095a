"""HQQ: slabs of rows packed into bit fields, float zero points, and settings stored as tensors."""

from math import prod

import numpy as np

from qtool.arrays import Array, Box, Cast, Mapped, View, reinterpret, reshape
from qtool.arrays.boxes import checked_shape
from qtool.errors import QtoolError
from qtool.kernels.dtypes import FLOATS
from qtool.kernels.operands import Data
from qtool.layouts.inventory import Decoded, Inventory
from qtool.layouts.shared import assembly
from qtool.layouts.shared.modules import Module, modules_with
from qtool.schemes.scaled import Scaled
from qtool.schemes.types import float_name

_PARTS = (
    *("W_q", "scale", "zero", "shape", "nbits", "group_size", "axis", "packing"),
    *("view_as_float", "unpack_view_dtype", "compute_dtype", "quant_scale", "quant_zero"),
    *("channel_wise", "optimize", "round_zero"),
    *("encoded_state_dict", "stores_quant_config", "offload_meta"),
)
#: The bits of a field, the fields of a word, and the dtype of a word.
_PACKINGS = {
    "8bit_u8": (8, 1, "uint8"),
    "4bit_u8": (4, 2, "uint8"),
    "3bit_32": (3, 10, "int32"),
    "2bit_u8": (2, 4, "uint8"),
}


def claim(inventory: Inventory) -> None:
    for module in modules_with(inventory, "W_q", "nbits"):
        if module.has("nbits", "packing") and module.has("W_q", "zero"):
            module.claim("hqq", _PARTS, _build)
    for module in modules_with(inventory, "weight_scale") if inventory.method == "hqq" else ():
        raise module.disagrees("quant_method hqq", f"'{module.name}' has a 'weight_scale'")


def _build(module: Module) -> Decoded:
    for flag in ("quant_scale", "quant_zero"):
        if module.has(flag) and _number(module, flag):
            raise QtoolError("unsupported", f"its '{flag}' is set; qtool reads HQQ's float ones")
    shape = checked_shape(module.load("shape", ("int64", "int32"), (2,)).tolist())
    size, axis = _number(module, "group_size"), _number(module, "axis")
    if axis not in (0, 1) or not 0 < size <= prod(shape) or prod(shape) % size:
        found = f"group_size {size} and axis {axis}"
        raise QtoolError("undecodable", f"it has {found}, which do not divide {list(shape)}")
    groups = prod(shape) // size
    view, grid = ((groups, size), (groups, 1)) if axis else ((size, groups), (1, groups))
    codes, type = _codes(module, *view)
    scale, zero = (module.need(part, FLOATS, grid) for part in ("scale", "zero"))
    bias: Array = Mapped(_offset, "float32", Cast(zero), Cast(scale, overflow="inf"))
    dtype = float_name(_text(module, "compute_dtype")) if module.has("compute_dtype") else None
    if axis == 0:
        # A group takes values from all over the weight, so only the view has blocks.
        values = reshape(Scaled(codes, type, scale, (size, 1), bias=bias), shape)
        return Decoded(values, type, (size, 1), dtype)
    scale, blocks = assembly.flat_blocks(scale, shape, size)
    bias = assembly.flat_blocks(bias, shape, size)[0]
    scaled = Scaled(reshape(codes, shape), type, scale, blocks, bias=bias)
    return Decoded(scaled, type, (1, size), dtype)


def _offset(zero: Data, scale: Data) -> Data:
    """For 16-bit parameters this is exact, so `q * scale + offset` is rounded only once."""
    return -zero * scale


def _codes(module: Module, rows: int, columns: int) -> tuple[Array, str]:
    packing, nbits = _text(module, "packing"), _number(module, "nbits")
    if packing not in _PACKINGS:
        message = f"its packing is {packing!r}, and qtool reads {', '.join(_PACKINGS)}"
        raise QtoolError("unsupported", message)
    bits, fields, word = _PACKINGS[packing]
    if nbits != bits and (nbits, bits) not in ((5, 8), (6, 8)):
        raise QtoolError("undecodable", f"it has nbits {nbits}, but packing {packing}")
    as_float = module.has("view_as_float") and _number(module, "view_as_float")
    words = reinterpret(module.need("W_q", FLOATS if as_float else (word,), rank=2), word)
    if words.shape != (-(-rows // fields), columns):
        found = f"{[rows, columns]} codes of {bits} bits"
        raise QtoolError("undecodable", f"its 'W_q' of shape {list(words.shape)} is not {found}")
    return _Slabs(words, bits, fields, rows), f"uint{bits}"


def _number(module: Module, part: str) -> int:
    return int(module.load(part, ("int32", "int64", "uint8", "bool"), ()).item())


def _text(module: Module, part: str) -> str:
    stored = module.need(part, ("uint8",), rank=1)
    return stored.read((slice(0, min(stored.size, 60)),)).tobytes().decode(errors="replace")


class _Slabs(View):
    """Of `P` rows of words, field `j` of row `p`, counted from the high end, is row `j*P + p`."""

    __slots__ = ("bits", "fields")

    def __init__(self, words: Array, bits: int, fields: int, rows: int) -> None:
        super().__init__(words, (rows, words.shape[1]), "uint8")
        self.bits = bits
        self.fields = fields

    def read(self, box: Box) -> Data:
        (rows, columns), height, slabs = box, self.source.shape[0], []
        for field in range(rows.start // height, -(-rows.stop // height)):
            top = field * height
            own = slice(max(rows.start - top, 0), min(rows.stop - top, height))
            shifted = self.source.read((own, columns)) >> self.bits * (self.fields - 1 - field)
            slabs.append(shifted.astype(np.uint8, copy=False) & np.uint8((1 << self.bits) - 1))
        return slabs[0] if len(slabs) == 1 else np.concatenate(slabs)
