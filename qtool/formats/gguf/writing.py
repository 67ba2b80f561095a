"""Writing a GGUF file, or one part of a split one."""

import struct
from typing import NamedTuple

from qtool.arrays import Array
from qtool.errors import QtoolError, place_of
from qtool.formats.base import Sink, stored_arrays
from qtool.formats.gguf.finite import finite_only
from qtool.formats.gguf.types import PLAIN_TYPES
from qtool.formats.gguf.values import (
    Keys,
    alignment_of,
    counted_text,
    padded,
    plain_values,
    value_of,
)
from qtool.kernels.ggml import BLOCK_TYPES, BlockType
from qtool.schemes.tensor import Tensor

SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")
GGML_MAX_RANK = 4
_MAX_PARTS = 65_535
_NUMBERS = {name: number for number, name in PLAIN_TYPES.items()}
_NUMBERS |= {block.name: number for number, block in BLOCK_TYPES.items()}


class Description(NamedTuple):
    """What a header says besides the arrays' names and sizes."""

    keys: Keys
    #: The type of each array that is rows of blocks.
    blocks: dict[str, BlockType]
    #: The most axes that the program which is to load the file takes.
    max_rank: int = GGML_MAX_RANK

    def part(self, number: int, count: int, arrays: int) -> "Description":
        """For one of `count` files, from 0, that hold `arrays` in all. The first has the keys."""
        if count > _MAX_PARTS:
            message = f"{count:,} parts are over GGUF's limit of {_MAX_PARTS:,}"
            raise QtoolError("limit", f"{message}; raise --max-shard-size")
        keys = {k: v for k, v in self.keys.items() if not number or k == "general.alignment"}
        values = value_of(number, "uint16"), value_of(count, "uint16"), value_of(arrays, "int32")
        return self._replace(keys=keys | dict(zip(SPLIT_KEYS, values, strict=True)))


def sink(tensors: list[Tensor], description: Description) -> Sink:
    arrays = stored_arrays(tensors).items()
    checked = {name: finite_only(array, description.blocks.get(name)) for name, array in arrays}
    return _Sink(checked, description)


class _Sink(Sink):
    has_members = True

    def __init__(self, arrays: dict[str, Array], description: Description) -> None:
        self.alignment = alignment_of(plain_values(description.keys))
        header = bytearray(struct.pack("<4sIQQ", b"GGUF", 3, len(arrays), len(description.keys)))
        for key, value in description.keys.items():
            header += counted_text(key) + value.data
        offset = 0
        for name, array in arrays.items():
            header += _entry(name, array, description, offset)
            offset += padded(array.nbytes, self.alignment)
        header += bytes(-len(header) % self.alignment)
        super().__init__(header, arrays)
        self.size = len(header) + offset
        self._padding = 0

    def begin(self, name: str, array: Array) -> None:
        self.finish()
        self._padding = -array.nbytes % self.alignment

    def finish(self) -> None:
        self._stream.write(bytes(self._padding))


def _entry(name: str, array: Array, description: Description, offset: int) -> bytes:
    block = description.blocks.get(name)
    shape, type = array.shape, block.name if block else array.dtype
    if block:
        shape = (*shape[:-1], shape[-1] // block.nbytes * block.values)
    if type not in _NUMBERS or len(shape) > description.max_rank:
        what = f"{len(shape)} axes" if type in _NUMBERS else f"the type {type}"
        raise QtoolError("unsupported", f"GGUF cannot hold {what}", place_of("", name))
    numbers = len(shape), *shape[::-1], _NUMBERS[type], offset
    return counted_text(name) + struct.pack(f"<I{len(shape)}QIQ", *numbers)
