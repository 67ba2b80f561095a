"""What the bytes hold, in each of the GGML block types that qtool writes."""

from typing import NamedTuple

import numpy as np

from qtool.kernels.api import pack, pack_rows, unpack, unpack_rows
from qtool.kernels.dtypes import FLOAT4
from qtool.kernels.operands import Data

#: What the codes of IQ4_NL and IQ4_XS stand for.
IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Field(NamedTuple):
    """Some bits of each entry of a part. Entries that lie `run` apart share a byte."""

    part: str  # "codes", "multipliers" (of scales, then of offsets), "unit" or "offset_unit"
    bits: int = 8  # 6 stands for the 12 bytes of Q4_K's multipliers
    run: int = 1
    shift: int = 0


class BlockStruct(NamedTuple):
    """A value is `unit * multiplier * level + offset_unit * multiplier`, in groups of `length`.

    Units are float16, but MXFP4's is E8M0. With multipliers, the offsets' unit is stored negated.
    Signed codes and multipliers of fewer than 8 bits are counted from the lowest.
    """

    element: str
    length: int
    fields: tuple[Field, ...]
    multipliers: tuple[int, int] = (0, 0)  # the lowest and the highest, if there are any
    table: tuple[int, ...] = ()

    @property
    def groups(self) -> int:
        return 256 // self.length if self.multipliers[1] else 1

    @property
    def has_offset(self) -> bool:
        return _OFFSET in self.fields

    @property
    def code_bias(self) -> int:
        """What is added to a code to store it."""
        return (
            1 << int(self.element[3:]) - 1
            if self.element in ("int3", "int4", "int5", "int6")
            else 0
        )

    @property
    def multiplier_bias(self) -> int:
        return 32 if self.multipliers[0] == -32 else 0

    def count(self, part: str) -> int:
        """How many entries a block has of a part. A unit's entries are its bytes."""
        if part == "codes":
            return self.groups * self.length
        if part == "multipliers":
            return self.groups * (1 + self.has_offset)
        return 1 if self.element == FLOAT4 else 2


def _codes(bits: int, run: int, shift: int = 0) -> Field:
    return Field("codes", bits, run, shift)


def _multipliers(bits: int, run: int = 1, shift: int = 0) -> Field:
    return Field("multipliers", bits, run, shift)


_UNIT, _OFFSET, _NIBBLES = Field("unit"), Field("offset_unit"), _codes(4, 16)
_K_HEAD = _UNIT, _OFFSET, _multipliers(6)

BLOCK_STRUCTS = {
    "Q8_0": BlockStruct("int8", 32, (_UNIT, Field("codes"))),
    "Q4_0": BlockStruct("int4", 32, (_UNIT, _NIBBLES)),
    "Q4_1": BlockStruct("uint4", 32, (_UNIT, _OFFSET, _NIBBLES)),
    "Q5_0": BlockStruct("int5", 32, (_UNIT, _codes(1, 1, 4), _NIBBLES)),
    "Q5_1": BlockStruct("uint5", 32, (_UNIT, _OFFSET, _codes(1, 1, 4), _NIBBLES)),
    "Q2_K": BlockStruct("uint2", 16, (_multipliers(4, 16), _codes(2, 32), _UNIT, _OFFSET), (0, 15)),
    "Q3_K": BlockStruct(
        "int3",
        16,
        (_codes(1, 32, 2), _codes(2, 32), _multipliers(4, 8), _multipliers(2, 4, 4), _UNIT),
        (-32, 31),
    ),
    "Q4_K": BlockStruct("uint4", 32, (*_K_HEAD, _codes(4, 32)), (0, 63)),
    "Q5_K": BlockStruct("uint5", 32, (*_K_HEAD, _codes(1, 32, 4), _codes(4, 32)), (0, 63)),
    "Q6_K": BlockStruct(
        "int6", 16, (_codes(4, 64), _codes(2, 32, 4), _multipliers(8), _UNIT), (-128, 127)
    ),
    "IQ4_NL": BlockStruct("uint4", 32, (_UNIT, _NIBBLES), table=IQ4_VALUES),
    "IQ4_XS": BlockStruct(
        "uint4",
        32,
        (_UNIT, _multipliers(2, 1, 4), _multipliers(4), _NIBBLES),
        (-32, 31),
        IQ4_VALUES,
    ),
    "MXFP4": BlockStruct(FLOAT4, 32, (_UNIT, _NIBBLES)),
}


def join_blocks(struct: BlockStruct, parts: dict[str, Data]) -> Data:
    """Blocks `[n, bytes]` from uint8 parts `[n, entries]`."""
    return np.concatenate([_packed(parts[field.part], field) for field in struct.fields], 1)


def block_part(struct: BlockStruct, blocks: Data, part: str) -> Data:
    """One uint8 part `[n, entries]` of blocks `[n, bytes]`."""
    entries, start = np.zeros((len(blocks), struct.count(part)), np.uint8), 0
    for field in struct.fields:
        stop = start + struct.count(field.part) * field.bits // 8
        if field.part == part:
            entries |= _unpacked(blocks[:, start:stop], field) << field.shift
        start = stop
    return entries


def _packed(entries: Data, field: Field) -> Data:
    _, bits, run, shift = field
    if bits == 8:
        return entries
    if bits == 6:
        # The first four of each kind keep their low bits, and take the last four's high bits.
        first, last = np.moveaxis(entries.reshape(-1, 2, 2, 4).view(np.uint32)[..., 0], 2, 0)
        low = last & 0x0F0F0F0F
        words = np.column_stack([first | (last & 0x30303030) << 2, low[:, 0] | low[:, 1] << 4])
        return np.ascontiguousarray(words).view(np.uint8)
    if run == 1:
        return pack(entries.ravel() >> shift, bits, entries.size * bits // 8).reshape(
            len(entries), -1
        )
    return pack_rows(entries.reshape(-1, 8 // bits, run), shift).reshape(len(entries), -1)


def _unpacked(data: Data, field: Field) -> Data:
    _, bits, run, _ = field
    if bits == 8:
        return data
    if bits == 6:
        first, low = data[:, :8].reshape(-1, 2, 4), data[:, 8:]
        last = np.stack([low & 15, low >> 4], 1) | first >> 6 << 4
        return np.stack([first & 63, last], 2).reshape(-1, 16)
    if run == 1:
        return unpack(data, bits, data.shape[1] * 8 // bits)
    return unpack_rows(data.reshape(-1, 1, run), bits, (*range(8 // bits),)).reshape(len(data), -1)
