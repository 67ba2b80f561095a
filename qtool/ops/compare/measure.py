"""The one pass over a pair of tensors that gives its metrics."""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import NamedTuple

from qtool import kernels
from qtool.arrays import Array, Box, Cast, boxes, extent, pieces
from qtool.arrays.pipeline import Task
from qtool.errors import QtoolError, located
from qtool.kernels.operands import Data, ErrorSums, Operand, Piece, Shape
from qtool.ops.compare import steps
from qtool.ops.compare.causes.screen import is_suspect
from qtool.ops.compare.sums import COMPLEX, NOTHING, WHOLE, added, needs_width, wide_sums
from qtool.ops.result import sqnr_db
from qtool.schemes.tensor import Tensor

#: NumPy's temporaries take this many times the memory that the kernels do.
_NUMPY_COST = 4


class Method(NamedTuple):
    """What the options ask of the pass."""

    atol: float
    rtol: float
    round_to: str | None
    count_steps: bool


class _Part(NamedTuple):
    box: Box
    sums: ErrorSums
    operands: tuple[Operand, Operand]
    farthest: tuple[int, Shape] | None = None


class Measurement:
    """Two tensors of one shape, and what is known of their difference once `tasks` have run."""

    __slots__ = (
        "_held", "_method", "a", "b", "farthest", "max_steps", "sums", "suspect", "tensors",
        "worst", "worst_steps",
    )  # fmt: skip

    def __init__(self, a: Tensor, b: Tensor, method: Method) -> None:
        self.tensors = a, b
        self.a, self.b = _rounded(a, method.round_to), _rounded(b, method.round_to)
        self.sums = NOTHING
        self.worst: Shape | None = None  # where the largest error is, if there is an error
        self.worst_steps: float | None = None  # that error, in B's steps there
        has_steps = method.count_steps and (self.integers or steps.counted_codes(b) is not None)
        self.max_steps: int | None = 0 if has_steps else None  # codes between A and B, at most
        self.farthest: Shape = ()  # where that is
        self.suspect = False  # whether it is worth looking for a cause
        self._method = method
        self._held: _Part | None = None

    @property
    def integers(self) -> bool:
        return self.a.dtype in WHOLE and self.b.dtype in WHOLE

    @property
    def sqnr_db(self) -> float:
        return sqnr_db(self.sums.aa, self.sums.dd)

    def tasks(self) -> Iterator[Task]:
        wide = needs_width(self.a.dtype, self.b.dtype)
        cost = _NUMPY_COST if wide or self.max_steps is not None else 1
        work = self._measure_wide if wide else self._measure
        left = self.a.size
        for box in pieces(self.a.shape, size=boxes.PIECE // cost):
            size = prod(extent(box))
            left -= size
            done = self._add if left else self._add_last
            yield Task(partial(work, box), done, size * cost, nbytes=size * self.a.itemsize)

    def _operand(self, side: int, box: Box) -> Operand:
        try:
            return (self.b if side else self.a).operand(box)
        except QtoolError as error:
            raise located(error, self.tensors[side].place) from None

    def _measure(self, box: Box) -> _Part:
        a, b = self._operand(0, box), self._operand(1, box)
        sums = kernels.error_sums(a, b, self._method.atol, self._method.rtol)
        codes = None if self.max_steps is None else steps.counted_codes(self.tensors[1])
        if codes is None or not sums.max_d:
            return _Part(box, sums, (a, b))
        rounding = steps.rounding_of(self.tensors[1])
        apart = steps.distances(kernels.decode(a)[0], codes, box, rounding)
        at = int(apart.argmax())
        farthest = int(apart.flat[at]), _within(box, _unravel(at, apart.shape))
        return _Part(box, sums, (a, b), farthest)

    def _measure_wide(self, box: Box) -> _Part:
        def numbers(side: int) -> Data:
            piece = self._operand(side, box)
            if (
                isinstance(piece, Piece)
                and not piece.scaling
                and piece.dtype == piece.data.dtype.name
            ):
                return piece.data
            return kernels.decode(piece)[0]

        a, b = numbers(0), numbers(1)
        operands = Piece(a, a.dtype.name), Piece(b, b.dtype.name)
        return _Part(box, wide_sums(a, b, self._method.atol, self._method.rtol), operands)

    def _add(self, part: _Part) -> None:
        if part.sums.max_d > self.sums.max_d:
            self._held = part
        if part.farthest and part.farthest[0] > (self.max_steps or 0):
            self.max_steps, self.farthest = part.farthest
        self.sums = part.sums if self.sums is NOTHING else added(self.sums, part.sums)

    def _add_last(self, part: _Part) -> None:
        """The piece with the worst element is still in memory, so it can be looked at for free."""
        self._add(part)
        held, self._held = self._held, None
        if held is None:
            return
        index = _unravel(held.sums.worst, extent(held.box))
        self.worst = _within(held.box, index)
        if self.integers:
            self.worst_steps = self.sums.max_d
            if self.max_steps is not None:
                self.max_steps, self.farthest = int(self.sums.max_d), self.worst
        elif step := steps.step_at(held.operands[1], index):
            self.worst_steps = self.sums.max_d / step
        a, b = held.operands
        if index and isinstance(a, Piece) and isinstance(b, Piece):
            is_real = COMPLEX.isdisjoint((a.dtype, b.dtype))
            self.suspect = is_real and is_suspect(self.sums, self.worst_steps, a, b, index)


def _rounded(tensor: Tensor, dtype: str | None) -> Array:
    """The values to compare. Integers are never rounded."""
    if dtype is None or not tensor.real:
        return tensor.data
    return Cast(tensor.data, dtype, "inf")


def _unravel(position: int, shape: Shape) -> Shape:
    index = []
    for size in reversed(shape):
        position, at = divmod(position, size)
        index.append(at)
    return tuple(index[::-1])


def _within(box: Box, index: Shape) -> Shape:
    return tuple([part.start + at for part, at in zip(box, index, strict=True)])
