"""Taking statistics through the steps by which conversion rearranges their matrices.

Each statistic is spread lazily over its matrix, sent through the rule's own steps, and read back
from the first row or column of the result. So no step needs to know about statistics.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from qtool.arrays import (
    Array,
    Box,
    Cast,
    Gathered,
    Generated,
    InMemory,
    Mapped,
    Stacked,
    broadcast,
    crop,
    extent,
    reshape,
    whole,
)
from qtool.arrays.boxes import replace_axis
from qtool.arrays.concatenated import Concatenated
from qtool.errors import QtoolError
from qtool.kernels.operands import Data, Shape
from qtool.models.rules.steps import Step, run_rearranging
from qtool.schemes.moments import SPAN, Moments
from qtool.schemes.scaled import constant

_ROWS, _COLUMNS = -2, -1


def rearranged(
    steps: Sequence[Step],
    shapes: Sequence[Shape],
    statistics: Sequence[Moments | None],
    backward: bool = False,
) -> list[Moments | None]:
    """The statistics of the steps' results, given those of the matrices of `shapes`.

    A matrix that has none, such as an expert that no token reached, counts as having zeros.
    """
    known = [moments for moments in statistics if moments]
    if not known:
        return [None] * len(run_rearranging(steps, [Array(s, "float32") for s in shapes], backward))
    for moments, shape in zip(statistics, shapes, strict=True):
        if moments:
            moments.check(shape)
    inputs, outputs = (_ROWS, _COLUMNS) if known[0].transposed else (_COLUMNS, _ROWS)

    def spread(name: str, axis: int) -> list[Array]:
        arrays = [getattr(moments, name, None) for moments in statistics]
        wholes = [_spread(each, shape, axis) for each, shape in zip(arrays, shapes, strict=True)]
        return run_rearranging(steps, wholes, backward)

    def numbered(axis: int, firsts: Sequence[int]) -> list[Array]:
        pairs = zip(shapes, firsts, strict=True)
        arrays = [
            Generated(shape, "int64", partial(_number, axis, first)) for shape, first in pairs
        ]
        return run_rearranging(steps, list(arrays), backward)

    row_spans, first_rows = _all_row_spans(statistics, shapes, outputs)
    results: list[Moments | None] = []
    for input_numbers, row_numbers, diagonal, sensitivity in zip(
        numbered(inputs, [0] * len(shapes)),
        numbered(outputs, first_rows),
        spread("diagonal", inputs),
        spread("sensitivity", outputs),
        strict=True,
    ):
        axis, order = find_inputs(input_numbers)
        if axis is None:
            results.append(None)
        elif axis == _ROWS and not backward and known[0].sensitivity:
            # The file's matrix is used the other way round, and its blocks run along the outputs.
            results.append(Moments(_line(sensitivity, _COLUMNS), None, _line(diagonal, _ROWS)))
        else:
            other = _ROWS if axis == _COLUMNS else _COLUMNS
            moments = Moments(
                diagonal=_line(diagonal, axis),
                sensitivity=_line(sensitivity, other) if known[0].sensitivity else None,
                transposed=axis == _ROWS,
                tokens=known[0].tokens,
                input_peak=max(filter(None, (each.input_peak for each in known)), default=None),
            )
            if row_spans and len(diagonal.shape) == 2:
                rows = corner_line(row_numbers, other, at_end=False)
                moments = replace(moments, row_correlation=_Reordered(row_spans, rows))
            results.append(_with_correlations(moments, statistics, order))
    return results


def _number(axis: int, first: int, *indices: Data) -> Data:
    return first + indices[axis]


def _all_row_spans(
    statistics: Sequence[Moments | None], shapes: Sequence[Shape], outputs: int
) -> tuple[Array | None, list[int]]:
    """All the matrices' row correlations end to end, and where in them each one's rows start.

    A matrix that has none gets negative numbers.
    """
    arrays: list[Array] = []
    firsts = []
    for moments, shape in zip(statistics, shapes, strict=True):
        spans = moments.row_correlation if moments else None
        firsts.append(SPAN * sum(each.shape[0] for each in arrays) if spans else -shape[outputs])
        arrays += [spans] if spans else []
    return Concatenated(arrays, axis=0) if arrays else None, firsts


def _with_correlations(
    moments: Moments, statistics: Sequence[Moments | None], order: Data
) -> Moments:
    """Add what is known of the inputs together. `order` has the old number of each."""
    stack, known = moments.diagonal.shape[:-1], [each for each in statistics if each]
    if not stack and (heavy := [each.heavy for each in known if each.heavy]):
        # Matrices that are joined must share one Hessian, so theirs are averaged.
        rows = Concatenated([_as_float32(each) for each in heavy], axis=0)
        mean = Mapped(partial(np.multiply, len(heavy) ** -0.5), "float32", rows)
        moments = replace(moments, heavy=Gathered(mean, -1, InMemory(order)))
    correlation = _per_matrix([each.correlation if each else None for each in statistics], stack)
    directions = _per_matrix([each.directions if each else None for each in statistics], stack)
    if np.array_equal(order, np.arange(known[0].diagonal.shape[-1])):
        return replace(moments, correlation=correlation, directions=directions)
    if not correlation or len(correlation.shape) != 3:
        return moments
    directions = directions and Gathered(directions, _ROWS, InMemory(order))
    correlation = _Reordered(correlation, order, directions)
    return replace(moments, correlation=correlation, directions=directions)


class _Reordered(Array):
    """Correlations within spans, for a new order of what is correlated.

    `order` has the old number of each. Two that did not share a span are correlated only along the
    `directions`, which are in the new order.
    """

    __slots__ = ("directions", "order", "spans")

    def __init__(self, spans: Array, order: Data, directions: Array | None = None) -> None:
        super().__init__((-(-len(order) // SPAN), SPAN, SPAN), "float32")
        self.spans, self.order, self.directions = spans, order, directions

    def read(self, box: Box) -> Data:
        out = np.zeros((extent(box)[0], SPAN, SPAN), np.float32)
        for table, span in zip(out, range(box[0].start, box[0].stop), strict=True):
            own = slice(span * SPAN, min((span + 1) * SPAN, len(self.order)))
            if self.directions:
                along = self.directions.values((own, slice(0, self.directions.shape[1])))
                table[: len(along), : len(along)] = along @ along.T
            old_spans, places = np.divmod(self.order[own], SPAN)
            for old in np.unique(old_spans[old_spans >= 0]).tolist():
                values = self.spans.values(replace_axis(whole(self.spans.shape), 0, old, old + 1))
                new = np.flatnonzero(old_spans == old)
                table[np.ix_(new, new)] = values[0][np.ix_(places[new], places[new])]
            np.fill_diagonal(table, 1)
        return np.ascontiguousarray(out[:, box[1], box[2]])


def find_inputs(numbers: Array) -> tuple[int | None, Data]:
    """The axis along which the inputs' numbers run, and those numbers.

    The axis is None for a result that is no matrix, or whose parts face different ways.
    """
    if len(numbers.shape) < 2:
        return None, np.arange(0)
    for axis in (_COLUMNS, _ROWS):
        first, last = (corner_line(numbers, axis, at_end) for at_end in (False, True))
        if np.array_equal(first, last) and len(np.unique(first)) == len(first):
            return axis, first
    return None, np.arange(0)


def corner_line(array: Array, axis: int, at_end: bool) -> Data:
    corner = tuple(slice(n - 1, n) if at_end else slice(0, 1) for n in array.shape)
    return array.read(replace_axis(corner, axis, 0, array.shape[axis])).ravel()


def _spread(values: Array | None, shape: Shape, axis: int) -> Array:
    """One value for each row or column, repeated over the whole of its matrix."""
    if values is None:
        return broadcast(constant(0), shape)
    *stack, length = values.shape
    matrix = (length, 1) if axis == _ROWS else (1, length)
    return broadcast(reshape(_as_float32(values), (*stack, *matrix)), shape)


def _line(array: Array, axis: int) -> Array:
    """The opposite of `_spread`."""
    other = _ROWS if axis == _COLUMNS else _COLUMNS
    first = crop(array, replace_axis(whole(array.shape), other, 0, 1))
    return reshape(first, (*array.shape[:-2], array.shape[axis]))


def _per_matrix(arrays: Sequence[Array | None], stack: Shape) -> Array | None:
    """Rearranging rows leaves what is known of the inputs as it is, but may stack it."""
    shapes = {array.shape for array in arrays if array}
    if len(shapes) > 1:
        raise QtoolError("shape", "its parts' statistics differ in shape")
    if not shapes or len(arrays) == 1 or not stack:
        return arrays[0]
    nothing = broadcast(constant(0), shapes.pop())
    # Where an expert's gate and up rows become one matrix, the first speaks for both.
    arrays = arrays[:: len(arrays) // stack[0]]
    return Stacked([_as_float32(array) if array else nothing for array in arrays])


def _as_float32(array: Array) -> Array:
    return array if array.dtype == "float32" else Cast(array, "float32", "inf")
