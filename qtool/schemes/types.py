"""The table of types that users can name."""

import re
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from qtool.errors import QtoolError, suggest
from qtool.kernels.block_structs import BLOCK_STRUCTS
from qtool.kernels.codebook_structs import CODEBOOK_STRUCTS
from qtool.kernels.dtypes import E8M0, FLOAT4, FLOAT8, NF4, OUTPUT_FLOATS, integer_bits
from qtool.kernels.ggml import BLOCKS, BlockType
from qtool.kernels.operands import Rounding


@dataclass(frozen=True)
class QType:
    """A quantized type: the format of one code, and the defaults that go with the name."""

    name: str
    element: str
    blocks: Literal["tensor", "axis"] | int  # a number is a group size along the last axis
    asymmetric: bool = False
    rounding: Rounding = "half_even"
    has_zero_point: bool = True  # whether it may have one other than 0
    scale_format: str | None = None  # set where a specification fixes the scales and the blocks
    block_type: BlockType | None = None  # set for GGML's types, which only GGUF files hold

    @cached_property
    def bits(self) -> int:
        return element_bits(self.element)

    @cached_property
    def is_integer(self) -> bool:
        return integer_bits(self.element) > 0 and not self.block_type


def element_bits(element: str) -> int:
    return integer_bits(element) or (8 if element in FLOAT8 else 4)


def _integer(name: str) -> QType:
    blocks: Literal["axis"] | int = 32 if integer_bits(name) < 8 else "axis"
    return QType(name, name, blocks, asymmetric=name.startswith("u"))


def _ggml(name: str, element: str) -> QType:
    block = BLOCKS[name]
    return QType(name, element, block.values, has_zero_point=False, block_type=block)


TYPES = {
    qtype.name: qtype
    for qtype in (
        *(_integer(f"{sign}int{bits}") for sign in ("", "u") for bits in (*range(2, 9), 16)),
        _integer("int32"),
        QType("qasymm8", "uint8", "tensor", True, "half_away"),
        QType("qasymm8_signed", "int8", "tensor", True, "half_away"),
        QType("qasymm16", "uint16", "tensor", True, "half_away"),
        QType("qsymm8", "int8", "tensor", rounding="half_away", has_zero_point=False),
        QType("qsymm16", "int16", "tensor", rounding="half_away", has_zero_point=False),
        QType("qsymm8_per_channel", "int8", "axis", rounding="half_away", has_zero_point=False),
        *(QType(name, name, "axis", has_zero_point=False) for name in FLOAT8),
        QType(FLOAT4, FLOAT4, 32, has_zero_point=False),
        QType(NF4, NF4, 64, has_zero_point=False),
        QType("mxfp4", FLOAT4, 32, has_zero_point=False, scale_format=E8M0),
        QType("mxfp8", "float8_e4m3fn", 32, has_zero_point=False, scale_format=E8M0),
        QType("nvfp4", FLOAT4, 16, has_zero_point=False, scale_format="float8_e4m3fn"),
        *(_ggml(name, struct.element) for name, struct in BLOCK_STRUCTS.items()),
        # The values of these have no codes of their own, so the element only tells their precision.
        *(_ggml(name, "int3" if name.startswith("IQ3") else "int2") for name in CODEBOOK_STRUCTS),
    )
}

#: The types whose codes and scales are arrays of their own.
SCALED_TYPES = {name: qtype for name, qtype in TYPES.items() if not qtype.block_type}

#: Types that are not quantized.
PLAIN_TYPES = (*OUTPUT_FLOATS, "bool")

_ALIASES = {
    "bf16": "bfloat16",
    "f16": "float16",
    "fp16": "float16",
    "f32": "float32",
    "fp32": "float32",
    "fp8": "float8_e4m3fn",
    "boolean": "bool",
    "qasymmu8": "qasymm8",
    "qasymms8": "qasymm8_signed",
    "qsymms8": "qsymm8",
    "qsymms16": "qsymm16",
    "signed32": "int32",
}


def type_name(name: object, allowed: tuple[str, ...] = (), option: str = "type") -> str:
    """The table's spelling of a type, given as text or as a NumPy or torch dtype.

    GGML's types are in capitals, but its MXFP4 is `mxfp4` wherever that is allowed.
    """
    allowed = allowed or (*TYPES, *PLAIN_TYPES)
    text = str(getattr(name, "__name__", name)).strip().lower().removeprefix("torch.")
    text = _ALIASES.get(text, text)
    if text not in allowed and text.upper() in allowed:
        return text.upper()
    if mix := re.fullmatch(r"(Q\d_K)_[SML]|IQ[23]_M|IQ3_XS|MXFP4_MOE", text.upper()):
        message = f"{mix[0]} is a mix of types for a whole GGUF file, so give it to quantize's "
        advice = f"; one tensor may be {mix[1]}" if mix[1] in allowed else ""
        raise QtoolError("usage", f"{message}--type, with a DST that ends in .gguf{advice}")
    if text not in allowed:
        raise QtoolError(
            "usage",
            f"{option} cannot be '{name}'{suggest(text, allowed)}; "
            f"choose from {', '.join(allowed)}",
        )
    return sys.intern(text)  # or each tensor would keep a copy


def float_name(name: object) -> str | None:
    """The float dtype that a config or header names, if it is one that qtool writes."""
    try:
        return type_name(name, OUTPUT_FLOATS)
    except QtoolError:
        return None
