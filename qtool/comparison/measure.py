"""The one pass over a pair of tensors that gives its metrics."""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from qtool import kernels
from qtool.arrays import Box, boxes, extent, pieces
from qtool.arrays.pipeline import Task
from qtool.comparison import steps
from qtool.comparison.advice import advised
from qtool.comparison.causes.screen import is_suspect, is_unlike
from qtool.comparison.outcome import Method, Outcome, are_integers
from qtool.comparison.parts.lines import Lines
from qtool.comparison.sums import (
    COMPLEX,
    NOTHING,
    added,
    needs_width,
    nonfinite_mismatches,
    wide_sums,
)
from qtool.errors import QtoolError, located
from qtool.kernels.operands import Data, ErrorSums, LineSums, Operand, Piece, Shape
from qtool.schemes.tensor import Tensor

#: NumPy's temporaries take this many times the memory that the kernels do.
_NUMPY_COST = 4


class _Part(NamedTuple):
    box: Box
    sums: ErrorSums
    lines: LineSums | None
    operands: tuple[Operand, Operand]
    farthest: tuple[int, Shape] | None = None


class MeasuredPair:
    """Two tensors of one shape. Once `tasks` have run, `outcome` has their metrics."""

    def __init__(self, a: Tensor, b: Tensor, method: Method) -> None:
        self.tensors = a, b
        self.a, self.b = method.values(a), method.values(b)
        max_steps = 0 if method.counts_steps(a, b) else None
        self.outcome = Outcome(integers=are_integers(a, b), max_steps=max_steps)
        self._sums = NOTHING
        self.lines = Lines(a.shape)
        self.suspect = False  # whether it is worth looking for a cause
        self._is_real = COMPLEX.isdisjoint((self.a.dtype, self.b.dtype))
        self._method = method
        self._held: _Part | None = None  # the piece with the largest error so far
        self._step: float | None = 1.0 if self.outcome.integers else None  # B's, at that error

    def tasks(self) -> Iterator[Task]:
        wide = needs_width(self.a.dtype, self.b.dtype)
        cost = _NUMPY_COST if wide or self.outcome.max_steps is not None else 1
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
            raise advised(located(error, self.tensors[side].place), "ab"[side]) from None

    def _measure(self, box: Box) -> _Part:
        a, b, lines = self._operand(0, box), self._operand(1, box), self.lines.blank(box)
        sums = kernels.error_sums(a, b, self._method.atol, self._method.rtol, lines)
        codes = None if self.outcome.max_steps is None else steps.counted_codes(self.tensors[1])
        if codes is None or not sums.max_d:
            return _Part(box, sums, lines, (a, b))
        rounding = steps.rounding_of(self.tensors[1])
        apart = steps.distances(kernels.decode(a)[0], codes, box, rounding)
        at = int(apart.argmax())
        farthest = int(apart.flat[at]), _within(box, _unravel(at, apart.shape))
        return _Part(box, sums, lines, (a, b), farthest)

    def _measure_wide(self, box: Box) -> _Part:
        a, b, lines = _numbers(self._operand(0, box)), _numbers(self._operand(1, box)), None
        operands = Piece(a, a.dtype.name), Piece(b, b.dtype.name)
        if self._is_real:  # an error that float32 loses is too slight to single out a line
            kernels.error_sums(*operands, lines=(lines := self.lines.blank(box)))
        return _Part(box, wide_sums(a, b, self._method.atol, self._method.rtol), lines, operands)

    def _add(self, part: _Part) -> None:
        outcome = self.outcome
        if part.sums.max_d > self._sums.max_d:
            self._held = part
            index = _unravel(part.sums.worst, extent(part.box))
            outcome.worst = _within(part.box, index)
            if not outcome.integers:
                self._step = steps.step_at(part.operands[1], index)
        if part.sums.mismatched and outcome.first_mismatch is None:
            outcome.first_mismatch = _within(part.box, _first_mismatch(*part.operands))
        if part.farthest and part.farthest[0] > (outcome.max_steps or 0):
            outcome.max_steps, outcome.farthest = part.farthest
        self._sums = part.sums if self._sums is NOTHING else added(self._sums, part.sums)
        if part.lines:
            self.lines.add(part.box, part.lines, self._step)

    def _add_last(self, part: _Part) -> None:
        """The piece with the worst element is still in memory, so it can be looked at for free."""
        self._add(part)
        held, self._held, outcome = self._held, None, self.outcome
        outcome.sums = sums = self._sums
        if held is None:
            return
        index = _unravel(held.sums.worst, extent(held.box))
        outcome.worst_steps = self._step and sums.max_d / self._step
        if outcome.integers and outcome.max_steps is not None:
            outcome.max_steps, outcome.farthest = int(sums.max_d), outcome.worst or ()
        a, b = held.operands
        if index and self._is_real and isinstance(a, Piece) and isinstance(b, Piece):
            self.suspect = is_suspect(sums, outcome.worst_steps, a, b, index)
            outcome.is_unlike = is_unlike(sums, outcome.worst_steps, a, b, index)


def _numbers(piece: Operand) -> Data:
    """The values at their full width if they are plain numbers, and otherwise as float32."""
    if isinstance(piece, Piece) and not piece.scaling and piece.dtype == piece.data.dtype.name:
        return piece.data
    return kernels.decode(piece)[0]


def _first_mismatch(a: Operand, b: Operand) -> Shape:
    differs = nonfinite_mismatches(_numbers(a), _numbers(b))
    return _unravel(int(np.argmax(differs)), differs.shape)


def _unravel(position: int, shape: Shape) -> Shape:
    index = []
    for size in reversed(shape):
        position, at = divmod(position, size)
        index.append(at)
    return tuple(index[::-1])


def _within(box: Box, index: Shape) -> Shape:
    return tuple([part.start + at for part, at in zip(box, index, strict=True)])
