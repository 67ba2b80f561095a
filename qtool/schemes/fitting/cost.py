"""Predicting the KL divergence that the rounding errors of one matrix cause in a model's output.

The prediction is half the sum, over the matrix's rows, of `sensitivity * e H e`, where `e` is the
row's error and `H` the Hessian of `moments`. Without a sensitivity each row counts as 1, without
correlations `H` is diagonal, and without any statistics it is the identity. Where the gradients'
correlations are known, pairs of rows count too.

Feedback fits the errors to the measured correlations, so under those they cost less than on new
text. `H` is therefore damped, the more the fewer the tokens, and scaled back to its trace. Of what
feedback between rows promises, measurements bear out about the root.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod, sqrt
from typing import NamedTuple

import numpy as np

from qtool.arrays import Array, InMemory, crop, pieces, reshape, whole
from qtool.kernels.operands import Data, Shape
from qtool.schemes.fitting.blocks import ENCODERS
from qtool.schemes.fitting.encoding import encode
from qtool.schemes.fitting.feedback import plan_of, row_factors, row_hessian
from qtool.schemes.fitting.hessians import Hessian
from qtool.schemes.moments import SPAN, MatrixMoments, Moments, matrices, shifted, spans, stack_box
from qtool.schemes.recipe import Recipe
from qtool.schemes.scaled import clip_blocks

#: How many matrices of a stack a sample is drawn from.
_SAMPLED_MATRICES = 4
#: More experts than this share their correlations, so feedback gains about as much in each. Only
#: one of them is then encoded, since factoring its Hessian is most of the work.
_MOST_EXPERTS_APART = 16


class _Sample(NamedTuple):
    """Some rows of one matrix, which stand in for the rows that are not looked at."""

    matrix: MatrixMoments
    outputs: Data  # the rows' numbers
    sensitivities: Data  # for each row, the total sensitivity of the rows that it stands for

    def rows_of(self, array: Array) -> Data:
        """The values of these rows, as `[outputs, inputs]`."""
        moments, stack = self.matrix.moments, stack_box(self.matrix.index)
        inputs = slice(0, array.shape[moments.input_axis])

        def row(at: int) -> Data:
            output = slice(at, at + 1)
            within = (inputs, output) if moments.transposed else (output, inputs)
            return array.values((*stack, *within)).ravel()

        return np.stack([row(at) for at in self.outputs.tolist()])

    @np.errstate(all="ignore")
    def signal(self, array: Array) -> float:
        """Twice the cost of erasing the rows that these stand for, without correlations."""
        costs = np.square(self.rows_of(array)) @ self.matrix.mean_squares()
        return float(costs.astype(np.float64) @ self.sensitivities)


def predicted_kl(
    reference: Array, candidate: Array, moments: Moments, rows: int | None = None
) -> float:
    """The KL divergence that the candidate's errors cause. With `rows`, a sample estimates it."""
    total, shape = 0.0, reference.shape
    moments.check(shape)
    if rows is not None:
        for sample in _samples(shape, moments, rows):
            errors = sample.rows_of(candidate) - sample.rows_of(reference)
            costs = _row_costs(errors, sample.matrix)
            total += float(costs @ sample.sensitivities)
        return total / 2
    unit = [1] * len(shape)
    unit[moments.input_axis], unit[moments.output_axis] = moments.inputs, SPAN
    apart = 0.0  # what the rows cost if their gradients are not correlated
    for box in pieces(shape, clip_blocks(tuple(unit), shape)):
        errors, outputs = candidate.values(box) - reference.values(box), box[moments.output_axis]
        for index, matrix in matrices(moments, box):
            own = moments.upright(errors[index])
            apart += float(_row_costs(own, matrix) @ matrix.sensitivity(outputs))
            if moments.joins_rows:
                total += float(_row_costs(_mixed_rows(own, matrix, outputs), matrix).sum())
    if not moments.joins_rows:
        return apart / 2
    # Rows that cost far less together than apart were fitted to each other, and that is doubted.
    left = min(_share_left_by_rows(matrix) for _, matrix in matrices(moments, whole(shape)))
    return max(total, min(left * apart, total / (left or 1))) / 2


def _mixed_rows(errors: Data, matrix: MatrixMoments, outputs: slice) -> Data:
    """Rows whose plain costs add up to what these rows cost together."""
    mixed = np.empty(errors.shape, np.float32)
    for span in spans(outputs):
        strengths, directions = np.linalg.eigh(row_hessian(matrix, span))
        root = (directions * np.sqrt(np.maximum(strengths, 0))).astype(np.float32)
        mixed[shifted(span, outputs.start)] = root.T @ errors[shifted(span, outputs.start)]
    return mixed


def erasing_cost(source: Array, moments: Moments | None, rows: int) -> float:
    """The KL divergence if all values became 0, from about `rows` rows and without correlations."""
    moments = moments or _no_statistics(source)
    moments.check(source.shape)
    return sum(sample.signal(source) for sample in _samples(source.shape, moments, rows)) / 2


def _no_statistics(source: Array) -> Moments:
    return Moments(InMemory(np.ones(source.shape[-1], np.float32)))


def estimated_kls(source: Array, recipes: Sequence[Recipe], rows: int = 64) -> list[float]:
    """The KL divergence that each recipe would cause, estimated by encoding about `rows` rows.

    The rows are read only once. The recipes must share their moments, and fit their own scales.
    """
    measured = recipes[0].moments
    moments = measured or _no_statistics(source)
    moments.check(source.shape)
    totals = np.zeros(len(recipes))
    rounds = {ENCODERS[r.qtype.name].rounds if r.qtype.block_type else "values" for r in recipes}
    samples = list(_samples(source.shape, moments, rows))
    if moments.correlation and prod(source.shape[:-2]) > _MOST_EXPERTS_APART and samples:
        samples = [_standing_for_all(samples, source)]
    for sample in samples:
        values = sample.rows_of(source)
        stored = InMemory(moments.upright(values))
        sample_moments = measured and _unstacked(sample.matrix)
        # While it is held, this one plan serves all the recipes.
        plan = sample_moments and plan_of(MatrixMoments(sample_moments, ()), rounds)
        encoded = [encode(stored, _for_sample(r, stored, sample_moments), None) for r in recipes]
        errors = np.concatenate([moments.upright(each.load()) - values for each in encoded])
        del plan
        costs = _row_costs(errors, sample.matrix).reshape(len(recipes), -1) @ sample.sensitivities
        feeds_back = [recipe.feeds_back for recipe in recipes]
        totals += costs * np.where(feeds_back, _share_left_by_rows(sample.matrix), 1)
    return [float(total) / 2 for total in totals]


def _standing_for_all(samples: list[_Sample], source: Array) -> _Sample:
    """The sample with the most signal, made to count for that of all."""
    signals = np.array([sample.signal(source) for sample in samples])
    best = samples[signals.argmax()]
    factor = signals.sum() / signals.max() if 0 < signals.max() < np.inf else 1.0
    return best._replace(sensitivities=best.sensitivities * factor)


def _share_left_by_rows(matrix: MatrixMoments) -> float:
    """The root of the share of the cost that feedback between rows promises to leave."""
    if not (matrix.moments.joins_rows and matrix.moments.sensitivity):
        return 1.0
    outputs = slice(0, matrix.moments.sensitivity.shape[-1])
    left = sum(row_factors(matrix, span).weights.sum(dtype=float) for span in spans(outputs))
    return sqrt(left / (matrix.sensitivity(outputs).sum(dtype=float) or 1))


def _for_sample(recipe: Recipe, sample: Array, moments: Moments | None) -> Recipe:
    """The recipe of a whole tensor, adapted to a matrix of a few of its rows."""
    blocks = clip_blocks(recipe.block_shape[-2:], sample.shape)
    zero_point = recipe.zero_point and reshape(recipe.zero_point, ())
    return replace(recipe, block_shape=blocks, zero_point=zero_point, moments=moments)


def _unstacked(matrix: MatrixMoments) -> Moments:
    """The moments of the inputs of one matrix in a stack, as if it were a tensor of its own."""

    def part_of(array: Array, rank: int) -> Array:
        shape = array.shape[-rank:]
        stack = stack_box(matrix.index) if len(array.shape) > rank else ()
        return reshape(crop(array, (*stack, *whole(shape))), shape)

    moments = matrix.moments
    return Moments(
        diagonal=part_of(moments.diagonal, rank=1),
        correlation=moments.correlation and part_of(moments.correlation, rank=3),
        transposed=moments.transposed,
        directions=moments.directions and part_of(moments.directions, rank=2),
        heavy=moments.heavy and part_of(moments.heavy, rank=2),
        tokens=moments.tokens,
    )


@np.errstate(all="ignore")
def _row_costs(errors: Data, matrix: MatrixMoments) -> Data:
    """`e H e` for each whole row `e` of the errors."""
    total = np.zeros(len(errors))
    if not matrix.diagonal().any():
        return total
    if not matrix.moments.correlation:
        total += np.square(errors) @ matrix.mean_squares()
        return total
    hessian = Hessian(matrix)
    along_directions = np.zeros((len(errors), hessian.rank), np.float32)
    for span in spans(slice(0, errors.shape[1])):
        part = errors[:, span]
        mixed = part @ hessian.own_part(span) + part * hessian.expected_damping[span]
        total += np.einsum("ij,ij->i", mixed, part)
        along_directions += part @ hessian.shared_part(span)
    light, heavy = np.hsplit(np.square(along_directions), [hessian.directions.shape[1]])
    costs: Data = np.maximum(total + light.sum(1), 0) * hessian.undamped_share + heavy.sum(1)
    return costs * hessian.size


def _samples(shape: Shape, moments: Moments, rows: int) -> Iterator[_Sample]:
    """About `rows` rows in all, from a few matrices. Both are drawn by how much they matter."""
    all_outputs = slice(0, shape[moments.output_axis])
    stack = [matrix for _, matrix in matrices(moments, whole(shape))] if prod(shape) else []
    drawn = _drawn_matrices(stack, all_outputs)
    for matrix, matrix_weight in drawn:
        sensitivity = matrix.sensitivity(all_outputs).astype(np.float64)
        outputs, row_weights = _systematic_sample(sensitivity, max(rows // len(drawn), 1))
        if outputs.size:
            yield _Sample(matrix, outputs, sensitivity[outputs] * row_weights * matrix_weight)


def _drawn_matrices(
    stack: list[MatrixMoments], outputs: slice
) -> list[tuple[MatrixMoments, float]]:
    """A few of the matrices, each with the number of matrices like it that it stands for."""
    if len(stack) == 1:
        return [(stack[0], 1.0)]
    importance = [
        matrix.sensitivity(outputs).sum(dtype=float) * matrix.mean_squares().sum(dtype=float)
        for matrix in stack
    ]
    chosen, weights = _systematic_sample(np.array(importance), _SAMPLED_MATRICES)
    return [(stack[at], weight) for at, weight in zip(chosen, weights, strict=True)]


def _systematic_sample(sizes: Data, count: int) -> tuple[Data, Data]:
    """Draw up to `count` items, at even steps along their cumulative sizes.

    Returns their indices, and for each how many items of its size it stands for.
    """
    if np.count_nonzero(sizes) <= count:
        return np.flatnonzero(sizes), np.ones(np.count_nonzero(sizes))
    ends = np.cumsum(sizes)
    step = ends[-1] / count
    drawn = ends.searchsorted((np.arange(count) + 0.5) * step)
    chosen, times = np.unique(drawn, return_counts=True)
    return chosen, times * step / sizes[chosen]
