"""What calibration measured of a weight matrix, and from that what its rounding errors cost.

An error `e` in one row of the matrix changes that row's output by `e H e` in mean square, where
`H`, the Hessian, holds the second moments of the matrix's inputs. Correlations between inputs are
kept only within spans of `SPAN` neighbouring columns, so `H` is block-diagonal.
"""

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

#: The measured correlations are multiplied by this. In full they overfit the calibration text.
SHRINKAGE = 0.9
#: This share of the mean of the Hessian's diagonal is added to each of its entries.
DAMPING = 0.2
#: In that mean, no entry counts for more than this many times the median. Otherwise a few huge
#: inputs would raise the damping until all the other inputs looked alike.
_MOST_MEDIANS = 30


@dataclass(frozen=True, slots=True, eq=False)
class Moments:
    """Statistics of a matrix `[outputs, inputs]`, or of a stack of them, as lazy real arrays.

    The Hessian is `H[i, j] = correlation[i, j] * sqrt(diagonal[i] * diagonal[j])`.
    For a stack, each array has the stack's leading axes too, or none if the matrices share it.
    A matrix whose diagonal is all 0 has no statistics, and is quantized as if uncalibrated.
    """

    diagonal: Array  # [inputs]: the mean square of each input
    correlation: Array | None = None  # [spans, SPAN, SPAN], symmetric; the last span is padded
    sensitivity: Array | None = None  # [outputs]: the mean square of the loss's gradient
    transposed: bool = False  # whether the tensor is stored as [inputs, outputs]

    @property
    def input_axis(self) -> int:
        return -2 if self.transposed else -1

    @property
    def output_axis(self) -> int:
        return -1 if self.transposed else -2

    def upright(self, data: Data) -> Data:
        """A view of stored matrices as `[outputs, inputs]`. Applied again, it gives them back."""
        return data.swapaxes(-1, -2) if self.transposed else data

    def check(self, shape: Shape) -> None:
        """Refuse statistics that are not those of a tensor of this shape."""
        outputs = inputs = -1  # nothing fits a tensor that is not a matrix
        if len(shape) >= 2:
            outputs, inputs = shape[self.output_axis], shape[self.input_axis]
        expected = (
            (self.diagonal, (inputs,)),
            (self.correlation, (-(-inputs // SPAN), SPAN, SPAN)),
            (self.sensitivity, (outputs,)),
        )
        for array, for_one_matrix in expected:
            if array and array.shape not in (for_one_matrix, (*shape[:-2], *for_one_matrix)):
                message = f"statistics of shape {list(array.shape)} do not fit shape {list(shape)}"
                raise QtoolError("shape", message)


@dataclass(frozen=True, slots=True)
class MatrixMoments:
    """The moments of a single matrix, read and checked, in the forms that fitting uses."""

    moments: Moments
    index: Shape  # the matrix's place in its stack; empty if the tensor is one matrix

    def _read(self, array: Array, box: Box) -> Data:
        stack = stack_box(self.index) if len(array.shape) > len(box) else ()
        values: Data = array.values((*stack, *box))[(0,) * len(stack)]
        holds_squares = len(box) == 1
        if not np.isfinite(values).all() or (holds_squares and values.min() < 0):
            message = "its statistics hold NaN, infinity or a negative square; calibrate again"
            raise QtoolError("nonfinite", message)
        return values

    def diagonal(self) -> Data:
        return self._read(self.moments.diagonal, whole(self.moments.diagonal.shape[-1:]))

    def sensitivity(self, rows: slice) -> Data:
        if self.moments.sensitivity is None:
            return np.ones(rows.stop - rows.start, np.float32)
        return self._read(self.moments.sensitivity, (rows,))

    def correlation(self, span: int) -> Data:
        """The correlations between the inputs of one span, with ones on the diagonal."""
        assert self.moments.correlation
        size = min(SPAN, self.moments.diagonal.shape[-1] - span * SPAN)
        box = slice(span, span + 1), slice(0, SPAN), slice(0, SPAN)
        values: Data = self._read(self.moments.correlation, box)[0, :size, :size].copy()
        np.fill_diagonal(values, 1)
        return values

    def column_weights(self) -> Data | None:
        """The damped diagonal, scaled to lie above 0 and up to 1. None if nothing was measured."""
        diagonal = self.diagonal()
        if not diagonal.any():
            return None
        weights = diagonal / diagonal.max()
        capped = np.minimum(weights, _MOST_MEDIANS * np.median(weights[weights > 0]))
        damping = np.float32(max(DAMPING * capped.mean(dtype=np.float64), 1e-12))
        damped: Data = (weights + damping) / (1 + damping)
        return damped

    def feedback(self, span: int) -> Feedback | None:
        """One span's Hessian, factored for rounding. None if it is unknown or nearly singular."""
        return _factored(self, span) if self.moments.correlation else None


@lru_cache(128)  # at most 16 MB; every piece of a matrix needs the same factors
def _factored(matrix: MatrixMoments, span: int) -> Feedback | None:
    if (weights := matrix.column_weights()) is None:
        return None
    columns, diagonal = slice(span * SPAN, (span + 1) * SPAN), matrix.diagonal()
    roots = np.sqrt(diagonal[columns] / diagonal.max() * np.float32(SHRINKAGE))
    hessian = matrix.correlation(span) * np.outer(roots, roots)
    np.fill_diagonal(hessian, weights[columns])
    return kernels.plan_feedback(hessian)


def stack_box(index: Shape) -> Box:
    """The leading slices of a box that holds just the matrix at this index of a stack."""
    return tuple([slice(at, at + 1) for at in index])


def matrix_indices(box: Box) -> Iterator[tuple[Shape, Shape]]:
    """For each matrix that a box touches: its index within the box, and its index in the stack."""
    stack = box[:-2]
    for index in product(*(range(part.start, part.stop) for part in stack)):
        yield tuple(at - part.start for at, part in zip(index, stack, strict=True)), index


def matrices(moments: Moments, box: Box) -> Iterator[tuple[Shape, MatrixMoments]]:
    """For each matrix that a box touches: its index within the box, and its moments."""
    return ((within, MatrixMoments(moments, index)) for within, index in matrix_indices(box))


def spans(columns: slice) -> Iterator[tuple[int, slice]]:
    """For each span of these columns: its number in the matrix, and its place in the columns.

    The columns must start where a span does.
    """
    for start in range(0, columns.stop - columns.start, SPAN):
        yield (columns.start + start) // SPAN, slice(start, start + SPAN)
