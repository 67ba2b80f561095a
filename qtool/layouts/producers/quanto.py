"""optimum-quanto: 8 bits as they are, and 4 or 2 bits in groups that have become rows."""

import re
from functools import partial
from math import gcd, isqrt, prod

import numpy as np

from qtool.arrays import Cast, Mapped, crop, reshape, unpack_along, whole
from qtool.errors import QtoolError
from qtool.kernels.dtypes import FLOAT8, FLOATS
from qtool.kernels.operands import Shape
from qtool.layouts.inventory import Decoded, Inventory
from qtool.layouts.shared import assembly
from qtool.layouts.shared.declared import Declared
from qtool.layouts.shared.modules import Module, modules_with
from qtool.schemes.blocking import inferred_blocks
from qtool.schemes.scaled import Scaled

_MAP = "quanto_qmap.json"
_PARTS = ("weight._data", "weight._data._data", "weight._scale", "weight._shift")
_LAYER = re.compile(r"model\.layers\.\d+\.(?:self_attn|mlp)\.(\w+)|(lm_head)")


def claim(inventory: Inventory) -> None:
    qmap = Declared(inventory.side_file(_MAP) or {}, _MAP)
    for module in modules_with(inventory, *_PARTS):
        module.claim("quanto", _PARTS, _build, qmap)


def _build(module: Module, qmap: Declared) -> Decoded:
    declared = qmap.section(module.name).word("weights")
    decoded = _narrow(module, declared) if module.has(_PARTS[1], _PARTS[3]) else _wide(module)
    if declared and not f"q{decoded.type.removeprefix('u')}".startswith(declared):
        message = f"{_MAP} says {declared!r:.60}, but it is stored as {decoded.type}"
        raise QtoolError("config_mismatch", message)
    return decoded._replace(dtype=module.dtype("weight._scale"))


def _wide(module: Module) -> Decoded:
    codes = module.need("weight._data", ("int8", *FLOAT8))
    scale = module.need("weight._scale", FLOATS[:3])
    blocks = inferred_blocks(codes.shape, scale.shape)
    return Decoded(Scaled(codes, codes.dtype, scale, blocks), codes.dtype)


def _narrow(module: Module, declared: str) -> Decoded:
    packed = module.need("weight._data._data", ("uint8",), rank=2)
    (height, size), groups = packed.shape, module.need("weight._scale", FLOATS[:3]).size
    scale = module.need("weight._scale", FLOATS, (groups, 1))
    shift = module.need("weight._shift", (*FLOATS, "int8", "uint8"), (groups, 1))
    widths = [bits for bits in (4, 2) if -(-groups * bits // 8) == height]
    if not widths:
        found = f"{groups} groups in {height} rows of bytes"
        raise QtoolError("undecodable", f"it has {found}, which is neither 4 nor 2 bits")
    bits = 2 if declared == "qint2" and 2 in widths else widths[0]
    shape = _shape(module, groups * size)
    planes = unpack_along(reshape(packed, (1, height, size)), bits, 0)
    rows = crop(reshape(planes, (height * 8 // bits, size)), whole((groups, size)))
    scale, blocks = assembly.flat_blocks(scale, shape, size)
    shift = assembly.flat_blocks(shift, shape, size)[0]
    build = partial(Scaled, reshape(rows, shape), f"uint{bits}", scale, blocks)
    if shift.dtype in FLOATS:
        return Decoded(build(bias=Mapped(np.negative, "float32", Cast(shift))), f"uint{bits}")
    return Decoded(build(zero_point=shift), f"uint{bits}")


def _shape(module: Module, count: int) -> Shape:
    """The file does not record it."""
    if (given := module.facts().shape) is not None:
        if prod(given) != count:
            raise QtoolError("usage", f"it has {count:,} values, which is not shape {list(given)}")
        return given
    if (shape := _architecture_shape(module)) and prod(shape) == count:
        return shape
    bias = module.get("bias")
    rows = bias.size if bias and bias.size else 1 << (isqrt(count).bit_length() - 1)
    rows = gcd(rows, count)
    reason = f"quanto does not record the shape of its {count:,} values; find it and"
    in_every_block = re.sub(r"\.\d+\.", ".*.", f"{module.prefix}weight", count=1)
    raise module.lacks(reason, in_every_block, shape=[rows, count // rows])


def _architecture_shape(module: Module) -> Shape | None:
    """The shape of a linear layer in a model built like Llama."""
    config, layer = Declared(module.inventory.config, "config.json"), _LAYER.fullmatch(module.name)
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    if not (layer and hidden and heads):
        return None
    head = config.count("head_dim") or hidden // heads
    queries, keys = heads * head, (config.count("num_key_value_heads") or heads) * head
    inner = config.count("intermediate_size") or 0
    return {
        "q_proj": (queries, hidden),
        "k_proj": (keys, hidden),
        "v_proj": (keys, hidden),
        "qkv_proj": (queries + 2 * keys, hidden),
        "o_proj": (hidden, queries),
        "gate_proj": (inner, hidden),
        "up_proj": (inner, hidden),
        "gate_up_proj": (2 * inner, hidden),
        "down_proj": (hidden, inner),
        "lm_head": (config.count("vocab_size") or 0, hidden),
    }.get(layer[1] or layer[2])
