"""The byte layouts of the GGML types that qtool writes, and packing and unpacking them."""

from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from qtool.kernels.api import pack, pack_rows, unpack, unpack_rows
from qtool.kernels.dtypes import CARRIERS, E8M0, FLOAT4, integer_bits, integer_range
from qtool.kernels.groups import NO_MULTIPLIERS, Multipliers
from qtool.kernels.operands import Data

#: What the codes of IQ4_NL and IQ4_XS stand for.
IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


#: The parts of a block. Its multipliers are those of its groups' scales, then of their offsets.
BlockPart = Literal["codes", "multipliers", "unit", "offset_unit"]


class Field(NamedTuple):
    """One member of a block's C struct. It holds some of the bits of every entry of one part."""

    part: BlockPart
    bits: int = 8  # of each entry; 6 means the special packing of Q4_K's and Q5_K's multipliers
    stride: int = 1  # entries that lie this far apart share a byte
    shift: int = 0  # the lowest of an entry's bits that this field holds


class BlockStruct(NamedTuple):
    """How the blocks of one type are laid out, and what they mean.

    A block is one or more groups of `length` values. A value is
    `unit * scale_multiplier * level + offset_unit * offset_multiplier`, where the units (GGML's `d`
    and `dmin`) are the block's and the multipliers are the group's. A block of one group has no
    multipliers. In a block with multipliers, the offsets' unit is stored negated.
    """

    element: str  # the format of one code
    length: int
    fields: tuple[Field, ...]  # in the order of their bytes
    multipliers: Multipliers = NO_MULTIPLIERS
    table: tuple[int, ...] = ()  # the level of each code, if that is not the code itself

    @property
    def groups(self) -> int:
        return 256 // self.length if self.multipliers.highest else 1

    @property
    def has_offset(self) -> bool:
        return _OFFSET_UNIT in self.fields

    @property
    def unit_dtype(self) -> str:
        return E8M0 if self.element == FLOAT4 else "float16"

    @property
    def code_bias(self) -> int:
        """What is added to a code to store it. Narrow signed codes count from their lowest."""
        return -integer_range(self.element)[0] if 0 < integer_bits(self.element) < 8 else 0

    @property
    def multiplier_bias(self) -> int:
        """What is added to a multiplier to store it. Those of 8 bits are in two's complement."""
        return 32 if self.multipliers.lowest == -32 else 0

    def entries(self, part: BlockPart) -> int:
        """How many entries of a part a block has. A unit's entries are its bytes."""
        if part == "codes":
            return self.groups * self.length
        if part == "multipliers":
            return self.groups * (2 if self.has_offset else 1)
        return CARRIERS[self.unit_dtype].itemsize


_codes = partial(Field, "codes")
_multipliers = partial(Field, "multipliers")
_UNIT, _OFFSET_UNIT = Field("unit"), Field("offset_unit")
_NIBBLES = _codes(bits=4, stride=16)
_FIFTH_BITS = _codes(bits=1, shift=4)
_K_SCALES = _UNIT, _OFFSET_UNIT, _multipliers(bits=6)

#: These follow the structs `block_q4_0` and so on, in ggml's `ggml-common.h`.
BLOCK_STRUCTS = {
    "Q8_0": BlockStruct("int8", 32, (_UNIT, _codes(bits=8))),
    "Q4_0": BlockStruct("int4", 32, (_UNIT, _NIBBLES)),
    "Q4_1": BlockStruct("uint4", 32, (_UNIT, _OFFSET_UNIT, _NIBBLES)),
    "Q5_0": BlockStruct("int5", 32, (_UNIT, _FIFTH_BITS, _NIBBLES)),
    "Q5_1": BlockStruct("uint5", 32, (_UNIT, _OFFSET_UNIT, _FIFTH_BITS, _NIBBLES)),
    "Q2_K": BlockStruct(
        "uint2",
        length=16,
        fields=(_multipliers(bits=4, stride=16), _codes(bits=2, stride=32), _UNIT, _OFFSET_UNIT),
        multipliers=Multipliers(0, 15),
    ),
    "Q3_K": BlockStruct(
        "int3",
        length=16,
        fields=(
            _codes(bits=1, stride=32, shift=2),
            _codes(bits=2, stride=32),
            _multipliers(bits=4, stride=8),
            _multipliers(bits=2, stride=4, shift=4),
            _UNIT,
        ),
        multipliers=Multipliers(-32, 31),
    ),
    "Q4_K": BlockStruct(
        "uint4",
        length=32,
        fields=(*_K_SCALES, _codes(bits=4, stride=32)),
        multipliers=Multipliers(0, 63),
    ),
    "Q5_K": BlockStruct(
        "uint5",
        length=32,
        fields=(*_K_SCALES, _codes(bits=1, stride=32, shift=4), _codes(bits=4, stride=32)),
        multipliers=Multipliers(0, 63),
    ),
    "Q6_K": BlockStruct(
        "int6",
        length=16,
        fields=(
            _codes(bits=4, stride=64),
            _codes(bits=2, stride=32, shift=4),
            _multipliers(bits=8),
            _UNIT,
        ),
        multipliers=Multipliers(-128, 127),
    ),
    "IQ4_NL": BlockStruct("uint4", 32, (_UNIT, _NIBBLES), table=IQ4_VALUES),
    "IQ4_XS": BlockStruct(
        "uint4",
        length=32,
        fields=(_UNIT, _multipliers(bits=2, shift=4), _multipliers(bits=4), _NIBBLES),
        multipliers=Multipliers(-32, 31),
        table=IQ4_VALUES,
    ),
    "MXFP4": BlockStruct(FLOAT4, 32, (_UNIT, _NIBBLES)),
}


def join_blocks(struct: BlockStruct, parts: dict[BlockPart, Data]) -> Data:
    """Blocks `[n, bytes]` from uint8 parts `[n, entries]`."""
    return np.concatenate([_packed(parts[field.part], field) for field in struct.fields], 1)


def block_part(struct: BlockStruct, blocks: Data, part: BlockPart) -> Data:
    """One uint8 part `[n, entries]` of blocks `[n, bytes]`."""
    entries, start = np.zeros((len(blocks), struct.entries(part)), np.uint8), 0
    for field in struct.fields:
        stop = start + struct.entries(field.part) * field.bits // 8
        if field.part == part:
            entries |= _unpacked(blocks[:, start:stop], field) << field.shift
        start = stop
    return entries


def _packed(entries: Data, field: Field) -> Data:
    bits, stride, shift = field.bits, field.stride, field.shift
    if bits == 8:
        return entries
    if bits == 6:
        # There are 8 scales and 8 offsets. The first 4 of each get a byte, whose top two bits are
        # the high bits of one of the last 4. The low nibbles of the last 4 fill four more bytes.
        first, last = np.moveaxis(entries.reshape(-1, 2, 2, 4).view(np.uint32)[..., 0], 2, 0)
        low = last & 0x0F0F0F0F
        words = np.column_stack([first | (last & 0x30303030) << 2, low[:, 0] | low[:, 1] << 4])
        return np.ascontiguousarray(words).view(np.uint8)
    if stride == 1:
        stream = pack(entries.ravel() >> shift, bits, row_bytes=entries.size * bits // 8)
        return stream.reshape(len(entries), -1)
    return pack_rows(entries.reshape(-1, 8 // bits, stride), shift).reshape(len(entries), -1)


def _unpacked(data: Data, field: Field) -> Data:
    bits, stride = field.bits, field.stride
    if bits == 8:
        return data
    if bits == 6:
        first, low = data[:, :8].reshape(-1, 2, 4), data[:, 8:]
        last = np.stack([low & 15, low >> 4], 1) | first >> 6 << 4
        return np.stack([first & 63, last], 2).reshape(-1, 16)
    if stride == 1:
        return unpack(data, bits, data.shape[1] * 8 // bits)
    entries = unpack_rows(data.reshape(-1, 1, stride), bits, order=tuple(range(8 // bits)))
    return entries.reshape(len(data), -1)
