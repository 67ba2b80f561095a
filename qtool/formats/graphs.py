"""What ONNX and TFLite have in common: a graph whose constants are the tensors."""

from collections import Counter
from math import prod
from typing import NamedTuple

from qtool.arrays import Array, reinterpret, reshape, unpack
from qtool.errors import QtoolError
from qtool.kernels.dtypes import CARRIERS, FLOAT4, integer_bits
from qtool.kernels.operands import Shape


class Constant(NamedTuple):
    """Data in a graph. Elements below 8 bits are `stored` as a stream of bytes, low bits first."""

    stored: Array
    element: str
    shape: Shape

    @classmethod
    def of_bytes(cls, raw: Array, element: str, shape: Shape) -> "Constant":
        expected = byte_count(element, shape)
        if raw.size != expected:
            message = f"{element} of shape {list(shape)} takes {expected} bytes, but it has"
            raise QtoolError("damaged", f"{message} {raw.size}")
        packed = bit_width(element) < 8
        return cls(raw if packed else reshape(reinterpret(raw, element), shape), element, shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def elements(self) -> Array:
        """One array element for each of the constant's."""
        if self.element not in CARRIERS or (bits := bit_width(self.element)) >= 8:
            return self.stored
        signed = self.element.startswith("int")
        if self.shape and self.shape[-1] * bits % 8 == 0:
            rows = reshape(self.stored, (*self.shape[:-1], self.shape[-1] * bits // 8))
            return unpack(rows, bits, self.shape[-1], signed=signed)
        return reshape(unpack(self.stored, bits, self.size, signed=signed), self.shape)


def bit_width(element: str) -> int:
    return 4 if element == FLOAT4 else integer_bits(element) or 8 * CARRIERS[element].itemsize


def byte_count(element: str, shape: Shape) -> int:
    return -(-prod(shape) * bit_width(element) // 8)


class Names:
    """Makes names unique: the second `w` becomes `w#2`."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def unique(self, wanted: str) -> str:
        name = wanted
        while name in self._uses:
            self._uses[wanted] += 1
            name = f"{wanted}#{self._uses[wanted]}"
        self._uses[name] = 1
        return name
