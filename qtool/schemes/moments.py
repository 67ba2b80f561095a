"""What calibration measured of a weight matrix, and from that what its rounding errors cost.

An error `e` in one row of the matrix changes that row's output by `e H e` in mean square, where
`H`, the Hessian, holds the second moments of the matrix's inputs. All of `H` would be too large to
store. So correlations are kept in full only within spans of `SPAN` neighbouring columns, and
between spans only along the strongest directions.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from qtool.arrays import Array, Box, whole
from qtool.errors import QtoolError
from qtool.kernels.groups import SPAN as SPAN
from qtool.kernels.operands import Data, Shape

#: Without feedback, this share of the mean of the Hessian's diagonal is added to each entry.
_DAMPING = 0.2
#: In that mean, no entry counts for more than this many times the median. Otherwise a few huge
#: inputs would raise the damping until all the other inputs looked alike.
_MOST_MEDIANS = 30
#: Very wide rows use only their first directions, so that these take no more values than this.
_MOST_DIRECTION_VALUES = 1 << 21
#: Feedback along a transposed matrix's whole rows needs all of it in memory at once.
_LARGEST_TRANSPOSED = 1 << 22


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class Moments:
    """Statistics of a matrix `[outputs, inputs]`, or of a stack of them, as lazy real arrays.

    The Hessian is `H[i, j] = correlation[i, j] * sqrt(diagonal[i] * diagonal[j])`, plus the part
    of the `heavy` tokens. For a stack, each array has the stack's leading axes too, or none if the
    matrices share it. A matrix whose diagonal is all 0 has no statistics, and is quantized as if
    uncalibrated.
    """

    diagonal: Array  # [inputs]: the mean square of each input
    #: [spans, SPAN, SPAN], symmetric, with the last span padded; or [1, inputs, inputs].
    correlation: Array | None = None
    sensitivity: Array | None = None  # [outputs]: the mean square of the loss's gradient
    transposed: bool = False  # whether the tensor is stored as [inputs, outputs]
    #: [inputs, rank], the strongest first. `directions @ directions.T` correlates different spans.
    directions: Array | None = None
    #: [tokens, inputs]: weighted inputs of the tokens that matter most. H has `heavy.T @ heavy`.
    heavy: Array | None = None
    #: [spans, SPAN, SPAN]: the correlations of the outputs' gradients, within spans of rows.
    row_correlation: Array | None = None
    #: How many tokens were measured. The fewer, the less their correlations are trusted.
    tokens: int = 16384
    #: The largest magnitude of any input at any token, for runtimes that round activations.
    input_peak: float | None = None

    @property
    def input_axis(self) -> int:
        return -2 if self.transposed else -1

    @property
    def output_axis(self) -> int:
        return -1 if self.transposed else -2

    @property
    def inputs(self) -> int:
        return self.diagonal.shape[-1]

    @property
    def has_all_correlations(self) -> bool:
        return self.correlation is not None and self.correlation.shape[-1] > SPAN

    @property
    def joins_spans(self) -> bool:
        """Whether errors are fed back over the whole row, and not only within each span."""
        if self.has_all_correlations:
            return True
        outputs = self.sensitivity.shape[-1] if self.sensitivity else 1
        is_too_large = self.transposed and self.inputs * outputs > _LARGEST_TRANSPOSED
        return bool(self.correlation and (self.directions or self.heavy)) and not is_too_large

    @property
    def joins_rows(self) -> bool:
        """Whether errors are fed back between the rows of a span, too."""
        return bool(self.row_correlation and self.sensitivity) and self.joins_spans

    def feedback_unit(self, rank: int) -> Shape:
        """In a tensor of so many axes, the shape of the values that pass errors to each other."""
        unit = [1] * rank
        unit[self.input_axis] = self.inputs if self.joins_spans else SPAN
        unit[self.output_axis] = SPAN if self.joins_rows else 1
        return tuple(unit)

    def upright(self, data: Data) -> Data:
        """A view of stored matrices as `[outputs, inputs]`. Applied again, it gives them back."""
        return data.swapaxes(-1, -2) if self.transposed else data

    def check(self, shape: Shape) -> None:
        """Refuse statistics that are not those of a tensor of this shape."""
        outputs = inputs = -1  # nothing fits a tensor that is not a matrix
        if len(shape) >= 2:
            outputs, inputs = shape[self.output_axis], shape[self.input_axis]
        is_whole = self.correlation and self.correlation.shape[-1] != SPAN
        expected = (
            (self.diagonal, (inputs,)),
            (self.correlation, (1, inputs, inputs) if is_whole else _span_shape(inputs)),
            (self.sensitivity, (outputs,)),
            (self.directions, (inputs, *(self.directions or self.diagonal).shape[-1:])),
            (self.heavy, (*(self.heavy or self.diagonal).shape[-2:-1], inputs)),
            (self.row_correlation, _span_shape(outputs)),
        )
        for array, for_one_matrix in expected:
            if array and array.shape not in (for_one_matrix, (*shape[:-2], *for_one_matrix)):
                message = f"statistics of shape {list(array.shape)} do not fit shape {list(shape)}"
                raise QtoolError("shape", message)


def _span_shape(length: int) -> Shape:
    return -(-length // SPAN), SPAN, SPAN


@dataclass(frozen=True, slots=True)
class MatrixMoments:
    """The moments of a single matrix, read and checked."""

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
        """Without the part of the heavy tokens."""
        return self._read(self.moments.diagonal, whole((self.moments.inputs,)))

    def mean_squares(self) -> Data:
        """The Hessian's diagonal, with that part."""
        squares: Data = self.diagonal() + np.square(self.heavy()).sum(0)
        return squares

    def sensitivity(self, rows: slice) -> Data:
        if self.moments.sensitivity is None:
            return np.ones(rows.stop - rows.start, np.float32)
        return self._read(self.moments.sensitivity, (rows,))

    def heavy(self) -> Data:
        if (heavy := self.moments.heavy) is None or not heavy.size:
            return np.zeros((0, self.moments.inputs), np.float32)
        return self._read(heavy, whole(heavy.shape[-2:]))

    def directions(self) -> Data:
        directions, inputs = self.moments.directions, self.moments.inputs
        if directions is None or not directions.size or self.moments.has_all_correlations:
            return np.zeros((inputs, 0), np.float32)
        rank = min(directions.shape[-1], max(_MOST_DIRECTION_VALUES // inputs, 1))
        return self._read(directions, whole((inputs, rank)))

    def correlation(self, span: slice) -> Data:
        """The correlations between the inputs of one span, with ones on the diagonal."""
        assert self.moments.correlation
        if self.moments.has_all_correlations:
            return self.whole_correlation(span)[:, span]
        return self._span_of(self.moments.correlation, span)

    def whole_correlation(self, span: slice) -> Data:
        """The correlations between the inputs of one span and all inputs, if those are known."""
        assert self.moments.correlation
        box = slice(0, 1), span, slice(0, self.moments.inputs)
        values: Data = self._read(self.moments.correlation, box)[0].copy()
        np.fill_diagonal(values[:, span], 1)
        return values

    def row_hessian(self, span: slice) -> Data:
        """The second moments of the gradients at one span of rows, as float64."""
        assert self.moments.row_correlation
        roots = np.sqrt(self.sensitivity(span), dtype=np.float64)
        hessian: Data = self._span_of(self.moments.row_correlation, span) * np.outer(roots, roots)
        return hessian

    def _span_of(self, array: Array, span: slice) -> Data:
        number, size = span.start // SPAN, span.stop - span.start
        box = slice(number, number + 1), slice(0, size), slice(0, size)
        values: Data = self._read(array, box)[0].copy()
        np.fill_diagonal(values, 1)
        return values

    def column_weights(self) -> Data | None:
        """The damped diagonal, scaled to lie above 0 and up to 1. None if nothing was measured."""
        if not self.diagonal().any():
            return None
        squares = self.mean_squares()
        weights = squares / squares.max()
        damping = np.float32(max(_DAMPING * robust_mean(weights), 1e-12))
        damped: Data = (weights + damping) / (1 + damping)
        return damped


def robust_mean(squares: Data) -> float:
    """The mean of mean squares, some of them above 0, in which a few huge ones count for little."""
    most = _MOST_MEDIANS * np.median(squares[squares > 0])
    return float(np.minimum(squares, most).mean(dtype=np.float64))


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


def spans(lines: slice) -> list[slice]:
    """The spans of some rows or columns, which must start where a span does."""
    return [slice(at, min(at + SPAN, lines.stop)) for at in range(lines.start, lines.stop, SPAN)]


def shifted(span: slice, start: int) -> slice:
    """Where a span lies in data that begins at `start`."""
    return slice(span.start - start, span.stop - start)
