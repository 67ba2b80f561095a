"""What errors in a weight matrix cost, as calibration measured it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import numpy as np

from qtool import kernels
from qtool.arrays import Array, Box, whole
from qtool.errors import QtoolError
from qtool.kernels.groups import SPAN as SPAN
from qtool.kernels.groups import Feedback
from qtool.kernels.operands import Data, Shape

#: How much of the measured correlations is believed. In full they overfit the calibration text.
TRUST = 0.9
#: The share of the mean cost that every input is given on top of its own. In that mean, none
#: counts for more than `_CAP` medians, or a few huge inputs would make all the others look alike.
DAMPING, _CAP = 0.2, 30


@dataclass(frozen=True, slots=True, eq=False)
class Moments:
    """Statistics of a matrix `[outputs, inputs]`, or of a stack of them, as lazy real arrays.

    The second moments of the inputs are `H[i, j] = correlation * sqrt(diagonal[i] * diagonal[j])`.
    For a stack, each array has the stack's leading axes too, or none if the matrices share it.
    A matrix whose diagonal is all 0 has no statistics, and is quantized plainly.
    """

    diagonal: Array  # [inputs]: the mean square of each input
    correlation: Array | None = None  # [spans, SPAN, SPAN], symmetric; the last span is padded
    sensitivity: Array | None = None  # [outputs]: the mean square of the loss's gradient
    transposed: bool = False  # whether the tensor is stored as [inputs, outputs]

    @property
    def axis(self) -> int:
        """The tensor's axis of inputs. That of outputs is `-3 - axis`."""
        return -2 if self.transposed else -1

    def upright(self, data: Data) -> Data:
        """A view of stored matrices as `[outputs, inputs]`, or the way back."""
        return data.swapaxes(-1, -2) if self.transposed else data

    def check(self, shape: Shape) -> None:
        """Refuse statistics that are not those of a tensor of this shape."""
        outputs, inputs = (shape[-3 - self.axis], shape[self.axis]) if shape[1:] else (-1, -1)
        spans = -(-inputs // SPAN), SPAN, SPAN
        parts = (
            (self.diagonal, (inputs,)),
            (self.correlation, spans),
            (self.sensitivity, (outputs,)),
        )
        for array, own in parts:
            if array and array.shape not in (own, (*shape[:-2], *own)):
                message = f"statistics of shape {list(array.shape)} do not fit shape {list(shape)}"
                raise QtoolError("shape", message)


@dataclass(frozen=True, slots=True)
class InputStatistics:
    """The statistics of one matrix, in the forms that fitting uses."""

    moments: Moments
    index: Shape  # its place in the stack

    def _values(self, array: Array, box: Box) -> Data:
        stack = [slice(at, at + 1) for at in self.index] if len(array.shape) > len(box) else []
        values: Data = array.values((*stack, *box))[(0,) * len(stack)]
        if not np.isfinite(values).all() or (len(box) == 1 and values.min() < 0):
            message = "its statistics hold NaN, infinity or a negative square; calibrate again"
            raise QtoolError("nonfinite", message)
        return values

    def diagonal(self) -> Data:
        return self._values(self.moments.diagonal, whole(self.moments.diagonal.shape[-1:]))

    def sensitivity(self, rows: slice) -> Data:
        if self.moments.sensitivity is None:
            return np.ones(rows.stop - rows.start, np.float32)
        return self._values(self.moments.sensitivity, (rows,))

    def correlation(self, span: int) -> Data:
        """That of the inputs in one span, with ones on the diagonal."""
        assert self.moments.correlation
        size = min(SPAN, self.moments.diagonal.shape[-1] - span * SPAN)
        box = slice(span, span + 1), slice(0, SPAN), slice(0, SPAN)
        values: Data = self._values(self.moments.correlation, box)[0, :size, :size].copy()
        np.fill_diagonal(values, 1)
        return values

    def weights(self) -> Data | None:
        """What an error costs in each column, above 0 and up to 1. None without statistics."""
        diagonal = self.diagonal()
        if not diagonal.any():
            return None
        weights = diagonal / diagonal.max()
        capped = np.minimum(weights, _CAP * np.median(weights[weights > 0]))
        floor = np.float32(max(DAMPING * capped.mean(dtype=np.float64), 1e-12))
        damped: Data = (weights + floor) / (1 + floor)
        return damped

    def feedback(self, span: int) -> Feedback | None:
        """None if the span's correlations are unknown, or are those of no real inputs."""
        return _feedback(self, span) if self.moments.correlation else None


@lru_cache(128)  # 16 MB: every piece of a matrix needs the same ones
def _feedback(costs: InputStatistics, span: int) -> Feedback | None:
    if (weights := costs.weights()) is None:
        return None
    own, diagonal = slice(span * SPAN, (span + 1) * SPAN), costs.diagonal()
    roots = np.sqrt(diagonal[own] / diagonal.max() * np.float32(TRUST))
    moments = costs.correlation(span) * np.outer(roots, roots)
    np.fill_diagonal(moments, weights[own])
    return kernels.plan_feedback(moments)


def stacked(box: Box) -> Iterator[tuple[Shape, Shape]]:
    """Each matrix that a box touches: its index within the box, and within the stack."""
    stack = box[:-2]
    for index in product(*(range(part.start, part.stop) for part in stack)):
        yield tuple(at - part.start for at, part in zip(index, stack, strict=True)), index


def matrices(moments: Moments, box: Box) -> Iterator[tuple[Shape, InputStatistics]]:
    """Each matrix that a box touches: its index within the box, and its statistics."""
    return ((within, InputStatistics(moments, index)) for within, index in stacked(box))


def spans(columns: slice) -> Iterator[tuple[int, slice]]:
    """The number of each span in some columns that start at one, and where it lies in them."""
    for start in range(0, columns.stop - columns.start, SPAN):
        yield (columns.start + start) // SPAN, slice(start, start + SPAN)
