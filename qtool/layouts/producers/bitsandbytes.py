"""bitsandbytes: NF4 and FP4 in blocks of the flattened tensor, and LLM.int8."""

from functools import lru_cache, partial
from math import prod

import numpy as np

from qtool.arrays import Array, Mapped, as_bytes, reshape, unpack
from qtool.arrays.boxes import checked_shape
from qtool.errors import QtoolError
from qtool.kernels.dtypes import FLOAT4, FLOATS, NF4
from qtool.kernels.operands import Data
from qtool.layouts.inventory import Decoded, Inventory
from qtool.layouts.shared import assembly
from qtool.layouts.shared.declared import Declared
from qtool.layouts.shared.modules import Module, modules_with
from qtool.schemes.scaled import Scaled, constant
from qtool.schemes.types import float_name

_STATE = ".quant_state.bitsandbytes__"
_STATES = {"nf4": NF4, "fp4": FLOAT4}
_PARTS = (
    "",
    *(f".{nested}{part}" for nested in ("", "nested_") for part in ("absmax", "quant_map")),
    *(_STATE + kind for kind in _STATES),
)


def claim(inventory: Inventory) -> None:
    config = Declared(
        inventory.quantization if inventory.method == "bitsandbytes" else {}, inventory.declarer
    )
    # Any parameter can be quantized to 4 bits, not only one named `weight`.
    telling = (*_PARTS[-2:], ".quant_map", "weight.absmax")
    for name in [name for name in inventory.arrays if name.endswith(telling)]:
        if name in inventory.arrays:
            tensor = name.partition(_STATE)[0] if _STATE in name else name.rpartition(".")[0]
            Module(inventory, tensor, "").claim("bitsandbytes", _PARTS, _four_bit, config)
    for module in modules_with(inventory, "SCB"):
        module.claim("bitsandbytes", ("weight", "SCB", "weight_format"), _eight_bit)


def _four_bit(module: Module, config: Declared) -> Decoded:
    kind = next((kind for kind in _STATES if module.has(_STATE + kind)), "nf4")
    state = Declared(module.marker(_STATE + kind), "its quant_state")
    if state.word("quant_type") not in ("", kind):
        raise state.wrong("quant_type", f"'{kind}', as its name says")
    if config.get("load_in_4bit", bool) and config.word("bnb_4bit_quant_type") not in ("", kind):
        declared = f"bnb_4bit_quant_type {config.word('bnb_4bit_quant_type')!r:.60}"
        raise module.disagrees(declared, f"it is stored as {kind}")
    shape, size = checked_shape(state.values.get("shape")), _block_size(state, "blocksize")
    count = prod(shape)
    packed = module.need("", ("uint8", "int8", *FLOATS))
    if not 0 <= packed.nbytes - -(-count // 2) < packed.itemsize:
        found = f"{packed.nbytes:,} bytes of codes"
        raise QtoolError(
            "undecodable", f"its quant_state has shape {list(shape)}, but it has {found}"
        )
    flat = unpack(as_bytes(reshape(packed, (packed.size,))), 4, count, high_first=True)
    scale, blocks = assembly.flat_blocks(_absmax(module, state, -(-count // size)), shape, size)
    table = _table(module, ".quant_map", 16)
    scaled = Scaled(reshape(flat, shape), _STATES[kind], scale, blocks, table=table)
    reported = (*blocks[:-1], size) if shape else ()
    return Decoded(scaled, kind, reported, float_name(state.values.get("dtype")))


def _absmax(module: Module, state: Declared, count: int) -> Array:
    if not module.has(".nested_absmax", ".nested_quant_map") and module.dtype(".absmax") != "uint8":
        return module.need(".absmax", FLOATS, (count,))
    size, offset = _block_size(state, "nested_blocksize"), state.values.get("nested_offset")
    if not isinstance(offset, int | float) or not abs(offset) <= float(np.finfo(np.float32).max):
        raise state.wrong("nested_offset", "a finite number")
    return Scaled(
        module.need(".absmax", ("uint8",), (count,)),
        "uint8",
        module.need(".nested_absmax", FLOATS, (-(-count // size),)),
        (size,),
        bias=constant(offset),
        table=_table(module, ".nested_quant_map", 256),
    )


def _block_size(state: Declared, key: str) -> int:
    if size := state.count(key):
        return size
    raise state.wrong(key, "a whole number above 0")


def _table(module: Module, part: str, entries: int) -> Data:
    return _shared(module.load(part, ("float32",), (entries,)).tobytes())


@lru_cache(8)
def _shared(table: bytes) -> Data:
    """Every tensor stores the same tables; one copy in memory serves them all."""
    return np.frombuffer(table, np.float32)


def _eight_bit(module: Module) -> Decoded:
    codes = module.need("weight", ("int8",), rank=2)
    peaks = module.need("SCB", FLOATS, codes.shape[:1])
    if module.has("weight_format") and (
        form := module.load("weight_format", ("uint8",), ()).item()
    ):
        raise QtoolError(
            "unsupported",
            f"its weight_format is {form}, a tiling for GPUs; qtool reads 0, which is row-major",
        )
    # Folding 1/127 into the scales would round differently, so this is not a plain `Scaled`.
    product = Scaled(codes, "int8", peaks, (1, codes.shape[1]))
    values = Mapped(partial(np.multiply, np.float32(1 / 127)), "float32", product)
    return Decoded(values, "int8", product.block_shape)
