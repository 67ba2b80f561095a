"""Writing a safetensors file."""

import zlib
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from json.encoder import encode_basestring as quoted
from operator import mod
from typing import IO

from qtool.arrays import Array
from qtool.errors import QtoolError
from qtool.formats.base import Metadata, Sink, stored_arrays
from qtool.formats.safetensors.types import SPELLINGS, Float4
from qtool.jsontext import MAX_JSON_BYTES
from qtool.kernels.operands import Shape
from qtool.schemes.tensor import Tensor


class SafetensorsSink(Sink):
    """The header lists the arrays in the order given; their data may follow in another.

    Until it is written it is kept deflated, since for 100,000 tensors it takes 50 MB.
    """

    def __init__(self, tensors: list[Tensor], metadata: Metadata) -> None:
        if "__metadata__" in (arrays := stored_arrays(tensors)):
            raise QtoolError("unsupported", "no tensor in a safetensors file can be '__metadata__'")
        sizes = [array.nbytes for array in arrays.values()]
        order = _aligned(sizes, [array.itemsize for array in arrays.values()])
        starts, end = memoryview(bytearray(8 * len(sizes))).cast("q"), 0
        for position in order:
            starts[position], end = end, end + sizes[position]
        self._length, packer, packed = 0, zlib.compressobj(1), []
        try:
            for text in _header(metadata, arrays, starts, sizes):
                self._length += len(data := text.encode())
                packed.append(packer.compress(data))
        except UnicodeEncodeError as error:
            found = error.object[max(0, error.start - 20) : error.end]
            raise QtoolError(
                "unsupported", f"safetensors names must be Unicode: {found!a}"
            ) from None
        self.header = b"".join(
            [*packed, packer.compress(b" " * (-self._length % 8)), packer.flush()]
        )
        self._length += -self._length % 8
        if self._length > MAX_JSON_BYTES:
            raise QtoolError(
                "limit",
                f"the header would take {self._length:,} bytes, more than safetensors allows; "
                "write a folder with --max-shard-size",
            )
        if not isinstance(order, range):
            names = list(arrays)
            arrays = {names[position]: arrays[names[position]] for position in order}
        arrays |= {name: array.packed for name, array in arrays.items() if type(array) is Float4}
        self.arrays, self.size = arrays, 8 + self._length + end

    def open(self, stream: IO[bytes]) -> None:
        self._stream = stream
        stream.write(self._length.to_bytes(8, "little"))
        unpacker = zlib.decompressobj()
        for start in range(0, len(self.header), 1 << 14):
            stream.write(unpacker.decompress(self.header[start : start + (1 << 14)]))


def _header(
    metadata: Metadata, arrays: dict[str, Array], starts: memoryview, sizes: list[int]
) -> Iterator[str]:
    yield '{"__metadata__":{'
    for position, (key, value) in enumerate(metadata.items()):
        yield f'{"," if position else ""}{quoted(key)}:"'
        yield from (quoted(piece)[1:-1] for piece in ([value] if isinstance(value, str) else value))
        yield '"'
    members = ["}"]
    for (name, array), start, size in zip(arrays.items(), starts, sizes, strict=True):
        if array.dtype not in SPELLINGS and not isinstance(array, Float4):
            raise QtoolError("unsupported", f"safetensors cannot hold '{name}', of {array.dtype}")
        members.append(
            f",{quoted(name)}:{_opening(array.dtype, array.shape)}{start},{start + size}]}}"
        )
        if len(members) == 2000:
            yield "".join(members)
            members.clear()
    yield "".join(members) + "}"


@lru_cache(256)
def _opening(dtype: str, shape: Shape) -> str:
    spelling, lengths = SPELLINGS.get(dtype, "F4"), ",".join(map(str, shape))
    return f'{{"dtype":"{spelling}","shape":[{lengths}],"data_offsets":['


def _aligned(sizes: list[int], widths: list[int]) -> range | list[int]:
    """An order that starts each array at a multiple of its item size, as mapping readers need.

    The format allows no padding. So an array that would leave the next one misaligned waits for
    others that make up the difference, and they go together, widest first.
    """
    unit = max(widths, default=1)
    if not any(map(mod, accumulate(sizes, initial=0), widths)):
        return range(len(sizes))
    order: list[int] = []
    waiting: list[int] = []
    for position, (size, end) in enumerate(zip(sizes, accumulate(sizes), strict=True)):
        (waiting if size % unit else order).append(position)
        if end % unit == 0 and waiting:
            order += sorted(waiting, key=lambda held: -widths[held])
            waiting.clear()
    return order + sorted(waiting, key=lambda held: -widths[held])
