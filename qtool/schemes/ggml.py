"""GGML's block types, which keep their scales and codes together in blocks of bytes."""

from functools import cache

import numpy as np

from qtool import kernels
from qtool.arrays import Array, Box, View
from qtool.arrays.boxes import replace_axis
from qtool.errors import QtoolError
from qtool.extras import optional_package
from qtool.kernels.block_structs import BLOCK_STRUCTS, BlockPart, block_part
from qtool.kernels.codebook_structs import CODEBOOK_STRUCTS
from qtool.kernels.dtypes import CARRIERS, FLOAT4
from qtool.kernels.ggml import BLOCKS, BlockType
from qtool.kernels.operands import Data, Overflow, Piece, Shape
from qtool.schemes.scaled import Scaled, code_dtype

#: Values handed to the `gguf` package at once: its temporary arrays should stay in the cache.
_STRIP = 1 << 17


class Blocks(Array):
    """The real values of `data`, whose rows are the bytes of blocks of a type."""

    __slots__ = ("block", "data")

    def __init__(self, data: Array, type: str | BlockType) -> None:
        self.block = block = BLOCKS[type] if isinstance(type, str) else type
        self.data = data
        length = data.shape[-1] // block.nbytes * block.values
        super().__init__((*data.shape[:-1], length), "float32")

    @property
    def type(self) -> str:
        return self.block.name

    @property
    def block_shape(self) -> Shape:
        return (*[1] * (len(self.shape) - 1), self.block.values)

    def unpacked(self) -> Scaled | None:
        """The same values as codes with a scale for each group, if each has a code of its own."""
        if (struct := BLOCK_STRUCTS.get(self.type)) is None:
            return None
        return Scaled(
            _Part(self, "codes", self.block.values, code_dtype(struct.element)),
            struct.element,
            _Part(self, "unit", struct.groups, "float32"),
            (*self.block_shape[:-1], struct.length),
            bias=_Part(self, "offset_unit", struct.groups, "float32")
            if struct.has_offset
            else None,
            table=np.array(struct.table, np.float32) if struct.table else None,
        )

    def read(self, box: Box) -> Data:
        return self.decode(box, "float32", "inf")[0]

    def decode(
        self, box: Box, dtype: str, overflow: Overflow, out: Data | None = None
    ) -> tuple[Data, int]:
        blocks, wanted = _covering(self.data, self.block.nbytes, box, self.block.values)
        aligned = not wanted.start and not wanted.stop % self.block.values
        if aligned:
            fused = kernels.decode_ggml(
                blocks, self.block, grid_of(self.type), dtype, overflow, out
            )
            if fused:
                return fused
        values = decoded_blocks(blocks, self.block)[..., wanted]
        return kernels.decode(Piece(values, "float32"), dtype, overflow, out)


def decoded_blocks(blocks: Data, block: BlockType) -> Data:
    """The float32 values of rows of blocks."""
    name, length, size = block
    if native := kernels.decode_ggml(blocks, block, grid_of(name)):
        return native[0]
    flat = np.ascontiguousarray(blocks).reshape(-1, size)
    values = np.empty((len(flat), length), np.float32)
    step = _STRIP // length
    with np.errstate(all="ignore"):
        for at in range(0, len(flat), step):
            strip = flat[at : at + step]
            decoded = _small(strip, name) if name in _SMALL else _by_package(strip, name)
            values[at : at + step] = decoded.reshape(-1, length)
    return values.reshape(*blocks.shape[:-1], -1)


@cache
def points_of(type: str) -> Data:
    """The int8 codebook of one of IQ1 to IQ3, flat, from the `gguf` package."""
    decoder = getattr(optional_package("gguf", purpose=f"the type {type}").quants, type)
    decoder.init_grid()
    points: Data = decoder.grid.astype(np.int8).ravel()
    return points


@cache
def grid_of(type: str) -> Data:
    """The points that a type's codes index, as `decode_ggml` takes them."""
    if type not in CODEBOOK_STRUCTS:
        return np.empty(0, np.int8)
    points = points_of(type)
    return np.concatenate([8 * points + 1, 8 * points - 1]) if type[2] == "1" else points


def _covering(data: Array, size: int, box: Box, entries: int) -> tuple[Data, slice]:
    """The blocks under a box of an array with some `entries` for each, and its place in those."""
    first, last = box[-1].start // entries, -(-box[-1].stop // entries)
    wanted = slice(box[-1].start - first * entries, box[-1].stop - first * entries)
    return data.read(replace_axis(box, -1, first * size, last * size)), wanted


class _Part(View):
    """The codes of some blocks, or their groups' scales or offsets, by the name of their unit."""

    __slots__ = ("block", "entries", "part")

    def __init__(self, blocks: Blocks, part: BlockPart, entries: int, dtype: str) -> None:
        count = blocks.shape[-1] // blocks.block.values * entries
        super().__init__(blocks.data, (*blocks.shape[:-1], count), dtype)
        self.block, self.part, self.entries = blocks.block, part, entries

    def read(self, box: Box) -> Data:
        struct = BLOCK_STRUCTS[self.block.name]
        rows, wanted = _covering(self.source, self.block.nbytes, box, self.entries)
        blocks = rows.reshape(-1, self.block.nbytes)
        data = block_part(struct, blocks, self.part)
        with np.errstate(all="ignore"):
            if self.part == "codes":
                data = (data - np.uint8(struct.code_bias)).view(CARRIERS[self.dtype])
            elif struct.element == FLOAT4:
                data = np.ldexp(np.float32(1), data.astype(np.int32) - 127)
            else:
                data = data.view("<f2").astype(np.float32)
            if self.part != "codes" and struct.groups > 1:
                stored = block_part(struct, blocks, "multipliers").view(np.int8)
                whole = stored - np.int8(struct.multiplier_bias)
                is_scale, groups = self.part == "unit", struct.groups
                data = data * whole[:, :groups] if is_scale else -(data * whole[:, groups:])
        return data.reshape(*rows.shape[:-1], -1)[..., wanted]


#: Types that the package lacks: a float16 scale, then codes for these levels, lowest bits first.
_SMALL = {"Q1_0": (-1, 1), "Q2_0": (-1, 0, 1, 2)}


def _small(blocks: Data, type: str) -> Data:
    levels, bits = np.array(_SMALL[type], np.float32), len(_SMALL[type]) // 2
    codes = kernels.unpack(blocks[:, 2:], bits, (blocks.shape[1] - 2) * 8 // bits)
    values: Data = levels[codes] * blocks[:, :2].copy().view("<f2").astype(np.float32)
    return values


def _by_package(blocks: Data, type: str) -> Data:
    gguf = optional_package("gguf")
    try:
        values: Data = gguf.dequantize(blocks.reshape(1, -1), gguf.GGMLQuantizationType[type])
    except (KeyError, NotImplementedError):
        message = f"this version of the gguf package cannot decode {type}; run: pip install -U gguf"
        raise QtoolError("missing_package", message) from None
    return values
