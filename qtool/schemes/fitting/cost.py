"""The KL divergence that errors in a matrix are predicted to cause.

It is half the sum over outputs of `sensitivity * e H e`. Without a sensitivity each output counts
as 1, without correlations `H` is diagonal, and without any statistics it is the identity.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from qtool.arrays import Array, InMemory, crop, pieces, reshape, whole
from qtool.kernels.operands import Data, Shape
from qtool.schemes.fitting.encoding import encode
from qtool.schemes.fitting.moments import SPAN, InputStatistics, Moments, matrices, spans
from qtool.schemes.recipe import Recipe
from qtool.schemes.scaled import clip_blocks

#: How many matrices of a stack a sample is drawn from.
_SAMPLED_MATRICES = 4


def predicted_kl(
    reference: Array, candidate: Array, moments: Moments, rows: int | None = None
) -> float:
    """The cost of the candidate's errors: of them all, or judged by about `rows` outputs."""
    moments.check(reference.shape)
    total = 0.0
    if rows is not None:
        for costs, outputs, shares in _sample(reference.shape, moments, rows):
            errors = _rows(candidate, costs, outputs) - _rows(reference, costs, outputs)
            total += float(_row_costs(errors, costs, slice(0, errors.shape[1])) @ shares)
        return total / 2
    unit = [1] * len(reference.shape)
    unit[moments.axis], unit[-3 - moments.axis] = SPAN, 1024  # correlations are read seldom
    for box in pieces(reference.shape, clip_blocks(tuple(unit), reference.shape)):
        errors = candidate.values(box) - reference.values(box)
        for index, costs in matrices(moments, box):
            each = _row_costs(moments.upright(errors[index]), costs, box[moments.axis])
            total += float(each @ costs.sensitivity(box[-3 - moments.axis]))
    return total / 2


def estimated_kls(source: Array, recipes: Sequence[Recipe], rows: int = 64) -> list[float]:
    """The cost of encoding by each recipe, judged by about `rows` outputs that are read once.

    The recipes share their statistics. Their scales must be fitted ones.
    """
    given = recipes[0].moments
    moments = given or Moments(InMemory(np.ones(source.shape[-1], np.float32)))
    moments.check(source.shape)
    totals = np.zeros(len(recipes))
    for costs, outputs, shares in _sample(source.shape, moments, rows):
        values = _rows(source, costs, outputs)
        stored, own = InMemory(moments.upright(values)), given and _alone(costs)
        decoded = [encode(stored, _for_sample(recipe, stored, own), None) for recipe in recipes]
        errors = np.concatenate([moments.upright(each.load()) - values for each in decoded])
        each = _row_costs(errors, costs, slice(0, values.shape[1]))
        totals += each.reshape(len(recipes), -1) @ shares
    return [float(total) / 2 for total in totals]


def _for_sample(recipe: Recipe, sample: Array, moments: Moments | None) -> Recipe:
    blocks = clip_blocks(recipe.block_shape[-2:], sample.shape)
    zero_point = recipe.zero_point and reshape(recipe.zero_point, ())
    return replace(recipe, block_shape=blocks, zero_point=zero_point, moments=moments)


def _alone(costs: InputStatistics) -> Moments:
    """The statistics of the inputs of one matrix in a stack."""

    def own(array: Array, rank: int) -> Array:
        shape = array.shape[-rank:]
        stack = [slice(at, at + 1) for at in costs.index] if len(array.shape) > rank else []
        return reshape(crop(array, (*stack, *whole(shape))), shape)

    moments = costs.moments
    correlation = moments.correlation and own(moments.correlation, 3)
    return Moments(own(moments.diagonal, 1), correlation, None, moments.transposed)


def _row_costs(errors: Data, costs: InputStatistics, columns: slice) -> Data:
    """`e H e` for each row of errors, which start at a span."""
    with np.errstate(all="ignore"):
        scaled = errors * np.sqrt(costs.diagonal()[columns])
        total = np.zeros(len(errors))
        for span, own in spans(columns):
            part = scaled[:, own]
            mixed = part @ costs.correlation(span) if costs.moments.correlation else part
            # Correlations that were rounded for storage can make a cost slightly negative.
            total += np.maximum(np.einsum("ij,ij->i", mixed, part), 0)
    return total


def _sample(
    shape: Shape, moments: Moments, rows: int
) -> Iterator[tuple[InputStatistics, Data, Data]]:
    """Some matrices, some outputs of each, and how much sensitivity each of those stands for."""
    outputs = slice(0, shape[-3 - moments.axis])
    stack = [costs for _, costs in matrices(moments, whole(shape))] if prod(shape) else []
    sizes = [
        costs.sensitivity(outputs).sum(dtype=float) * costs.diagonal().sum(dtype=float)
        for costs in stack
    ]
    chosen, factors = _drawn(np.array(sizes), _SAMPLED_MATRICES)
    for at, factor in zip(chosen, factors, strict=True):
        sensitivity = stack[at].sensitivity(outputs).astype(np.float64)
        own, more = _drawn(sensitivity, max(rows // len(chosen), 1))
        yield stack[at], own, sensitivity[own] * more * factor


def _drawn(sizes: Data, count: int) -> tuple[Data, Data]:
    """Up to `count` items, drawn evenly by size, and how many like itself each stands for."""
    if np.count_nonzero(sizes) <= count:
        return np.flatnonzero(sizes), np.ones(np.count_nonzero(sizes))
    ends = np.cumsum(sizes)
    step = ends[-1] / count
    chosen, times = np.unique(
        ends.searchsorted((np.arange(count) + 0.5) * step), return_counts=True
    )
    return chosen, times * step / sizes[chosen]


def _rows(array: Array, costs: InputStatistics, outputs: Data) -> Data:
    """Some outputs' values, as rows."""
    moments, stack = costs.moments, [slice(at, at + 1) for at in costs.index]
    inputs = slice(0, array.shape[moments.axis])

    def row(at: int) -> Data:
        sides = slice(at, at + 1), inputs
        return array.values((*stack, *(sides[::-1] if moments.transposed else sides))).ravel()

    return np.stack([row(at) for at in outputs.tolist()])
