"""GGML's block types, which keep their scales and codes together in blocks of bytes."""

import numpy as np

from qtool import kernels
from qtool.arrays import Array, Box
from qtool.arrays.boxes import replace_axis
from qtool.errors import QtoolError
from qtool.extras import optional_package
from qtool.kernels.ggml import BLOCKS
from qtool.kernels.operands import Data, Overflow, Piece

#: Values handed to the `gguf` package at once: its temporary arrays should stay in the cache.
_STRIP = 1 << 17


class Blocks(Array):
    """The real values of `data`, whose rows are the bytes of blocks of a `type`."""

    __slots__ = ("block_bytes", "data", "length", "type")

    def __init__(self, data: Array, type: str) -> None:
        _, length, size = BLOCKS[type]
        super().__init__((*data.shape[:-1], data.shape[-1] // size * length), "float32")
        self.data = data
        self.type = type
        self.length = length
        self.block_bytes = size

    def read(self, box: Box) -> Data:
        return self.decode(box, "float32", "inf")[0]

    def decode(
        self, box: Box, dtype: str, overflow: Overflow, out: Data | None = None
    ) -> tuple[Data, int]:
        first, skip = divmod(box[-1].start, self.length)
        last, count = -(-box[-1].stop // self.length), box[-1].stop - box[-1].start
        size = self.block_bytes
        blocks = self.data.read(replace_axis(box, -1, first * size, last * size))
        aligned = count == (last - first) * self.length
        if aligned and (fused := kernels.decode_ggml(blocks, self.type, dtype, overflow)):
            if out is None:
                return fused
            out[...] = fused[0]
            return out, fused[1]
        values = self._as_float32(blocks)[..., skip : skip + count]
        return kernels.decode(Piece(values, "float32"), dtype, overflow, out)

    def _as_float32(self, blocks: Data) -> Data:
        if native := kernels.decode_ggml(blocks, self.type):
            return native[0]
        flat = blocks.reshape(-1, self.block_bytes)
        values = np.empty((len(flat), self.length), np.float32)
        step = _STRIP // self.length
        with np.errstate(all="ignore"):
            for at in range(0, len(flat), step):
                strip = flat[at : at + step]
                decoded = _signs(strip) if self.type == "Q1_0" else _by_package(strip, self.type)
                values[at : at + step] = decoded.reshape(-1, self.length)
        return values.reshape(*blocks.shape[:-1], -1)


def _signs(blocks: Data) -> Data:
    """Q1_0, which the package lacks: a float16 magnitude, then a bit per value, 1 for plus."""
    magnitude = blocks[:, :2].copy().view("<f2").astype(np.float32)
    return np.where(np.unpackbits(blocks[:, 2:], axis=1, bitorder="little"), magnitude, -magnitude)


def _by_package(blocks: Data, type: str) -> Data:
    gguf = optional_package("gguf")
    try:
        values: Data = gguf.dequantize(blocks.reshape(1, -1), gguf.GGMLQuantizationType[type])
    except (KeyError, NotImplementedError):
        message = f"this version of the gguf package cannot decode {type}; run: pip install -U gguf"
        raise QtoolError("missing_package", message) from None
    return values
