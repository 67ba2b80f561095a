"""An elementwise operation as a lazy array, so that writing its result is just quantizing."""

from qtool import kernels
from qtool.arrays import Array, Box, broadcast, reshape
from qtool.arrays.boxes import shared
from qtool.errors import QtoolError
from qtool.kernels.operands import Binary, Data, Piece, Shape


class Elementwise(Array):
    """`operation(a, b)` on real values, in float32, with NumPy's broadcasting."""

    __slots__ = ("operation", "sides")

    def __init__(self, operation: str, a: Array, b: Array) -> None:
        super().__init__(_broadcast_shape(a.shape, b.shape), "float32")
        self.operation = operation
        self.sides = tuple(
            reshape(side, ()) if side.size == 1 < self.size else broadcast(side, self.shape)
            for side in (a, b)
        )

    def operand(self, box: Box) -> Binary:
        a, b = (side.operand(box if side.shape else ()) for side in self.sides)
        assert isinstance(a, Piece) and isinstance(b, Piece), "operations do not nest"
        return Binary(self.operation, a, b)

    def read(self, box: Box) -> Data:
        return kernels.decode(self.operand(box))[0]

    @property
    def is_direct(self) -> bool:
        return all(side.is_direct or not side.shape for side in self.sides)


def _broadcast_shape(a: Shape, b: Shape) -> Shape:
    pairs = list(zip((1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b, strict=True))
    if any(m != n and 1 not in (m, n) for m, n in pairs):
        raise QtoolError("shape", f"shapes {list(a)} and {list(b)} do not broadcast together")
    return shared(tuple(n if m == 1 else m for m, n in pairs))
