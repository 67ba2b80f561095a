"""Taking statistics through the steps by which conversion rearranges their matrices.

Each statistic is spread lazily over its matrix, sent through the rule's own steps, and read back
from the first row or column of the result. So no step needs to know about statistics.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from qtool.arrays import Array, Cast, Generated, Stacked, broadcast, crop, reshape, whole
from qtool.arrays.boxes import replace_axis
from qtool.errors import QtoolError
from qtool.kernels.operands import Data, Shape
from qtool.models.rules.steps import Step, run_rearranging
from qtool.schemes.moments import Moments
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

    numbered = [Generated(shape, "int64", partial(_index_along, inputs)) for shape in shapes]
    results: list[Moments | None] = []
    for input_numbers, diagonal, sensitivity in zip(
        run_rearranging(steps, list(numbered), backward),
        spread("diagonal", inputs),
        spread("sensitivity", outputs),
        strict=True,
    ):
        axis, is_in_order = _find_inputs(input_numbers)
        if axis is None:
            results.append(None)
        elif axis == _ROWS and not backward and known[0].sensitivity:
            # The file's matrix is used the other way round, and its blocks run along the outputs.
            results.append(Moments(_line(sensitivity, _COLUMNS), None, _line(diagonal, _ROWS)))
        else:
            other = _ROWS if axis == _COLUMNS else _COLUMNS
            stack = diagonal.shape[:-2]
            is_intact = is_in_order and diagonal.shape[axis] == shapes[0][inputs]
            results.append(
                Moments(
                    diagonal=_line(diagonal, axis),
                    correlation=_correlations(statistics, stack) if is_intact else None,
                    sensitivity=_line(sensitivity, other) if known[0].sensitivity else None,
                    transposed=axis == _ROWS,
                )
            )
    return results


def _index_along(axis: int, *indices: Data) -> Data:
    return indices[axis]


def _find_inputs(numbers: Array) -> tuple[int | None, bool]:
    """The axis along which the inputs' numbers run, and whether they are still 0, 1, 2 and so on.

    The axis is None for a result that is no matrix, or whose parts face different ways.
    """
    if len(numbers.shape) < 2:
        return None, False
    for axis in (_COLUMNS, _ROWS):
        first, last = (_corner_line(numbers, axis, at_end) for at_end in (False, True))
        if np.array_equal(first, last) and len(np.unique(first)) == len(first):
            return axis, np.array_equal(first, np.arange(len(first)))
    return None, False


def _corner_line(array: Array, axis: int, at_end: bool) -> Data:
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


def _correlations(statistics: Sequence[Moments | None], stack: Shape) -> Array | None:
    """Rearranging rows leaves the correlations of the inputs as they are."""
    arrays = [moments.correlation if moments else None for moments in statistics]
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
