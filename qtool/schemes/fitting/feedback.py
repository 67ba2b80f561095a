"""Rounding with error feedback: each value makes up for the errors of those rounded before it.

This module decides what each span of columns should aim at, for any type. The type's encoder then
rounds the span, with feedback within it. Where the statistics say how the outputs' gradients are
correlated, rows take turns too, and make up for the rows before them.
"""

import threading
from collections.abc import Callable, Collection
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from qtool import kernels
from qtool.kernels.codebooks import VECTOR
from qtool.kernels.groups import Feedback
from qtool.kernels.operands import Data
from qtool.schemes.fitting.hessians import (
    BlockFactors,
    Conditional,
    Hessian,
    damping_of,
    factor_in_blocks,
)
from qtool.schemes.moments import SPAN, MatrixMoments, Moments, shifted, spans

#: Whether an encoder rounds one value at a time, or a vector of them.
Rounds = Literal["values", "vectors"]

#: Columns that stay together when vectors are put in order: the longest group of a codebook type.
ORDERED_TOGETHER = 32
#: So many rows of a span are rounded in each turn.
_ROWS_IN_TURN = 32
#: Gradients are correlated mostly within a head, so each turn takes rows from each such run.
_HEAD_ROWS = 64
#: Gradients are measured on about one token in so many.
_TOKENS_PER_GRADIENT = 4


class Span(NamedTuple):
    """How to round one span of columns. Its factors are None if the statistics are singular."""

    columns: slice
    weights: Data  # float32, up to 1: what a squared error costs in each column
    gains: Data  # as in `Conditional`
    loadings: Data | None
    for_values: Feedback | None = None
    for_vectors: BlockFactors | None = None


#: Given which rows of a piece these are, the span and the values to aim at, gives what they become.
RoundSpan = Callable[[Data | slice, Span, Data], Data]


class FeedbackPlan:
    """The spans of one matrix in their turn. They are factored once, when first needed."""

    def __init__(self, rounds: Collection[Rounds]) -> None:
        self.rounds = rounds
        self._lock = threading.Lock()
        self._spans: list[Span] = []

    def spans(self, matrix: MatrixMoments) -> list[Span]:
        with self._lock:
            if not self._spans:
                try:
                    conditionals = Hessian(matrix).conditionals()
                    self._spans = [self._factored(each) for each in conditionals][::-1]
                except np.linalg.LinAlgError:
                    self._spans = _without_feedback(matrix)
            return self._spans

    def _factored(self, conditional: Conditional) -> Span:
        columns, hessian, gains, loadings = conditional
        hessian = hessian / np.abs(hessian.diagonal()).max()
        weights = hessian.diagonal().copy()
        span = Span(columns, weights, gains, loadings)
        if "values" in self.rounds:
            if (factors := kernels.plan_feedback(hessian)) is None:
                raise np.linalg.LinAlgError
            span = span._replace(for_values=factors)
        if "vectors" in self.rounds and len(weights) == SPAN:
            runs = np.arange(SPAN).reshape(-1, ORDERED_TOGETHER)
            order = runs[np.argsort(-weights[runs].sum(1), kind="stable")].ravel()
            span = span._replace(for_vectors=factor_in_blocks(hessian, order, VECTOR))
        return span


def _without_feedback(matrix: MatrixMoments) -> list[Span]:
    weights = matrix.column_weights()
    assert weights is not None
    nothing = np.zeros((len(weights), 0), np.float32)
    return [
        Span(columns, weights[columns], gains=nothing[columns].T, loadings=nothing[columns])
        for columns in spans(slice(0, len(weights)))
    ]


# Every piece of a matrix needs the same plan, which takes tens of megabytes for wide rows. So only
# those in use are kept, and the latest.
_in_use: WeakValueDictionary[object, FeedbackPlan] = WeakValueDictionary()
_latest: WeakKeyDictionary[Moments, FeedbackPlan] = WeakKeyDictionary()
_plans_lock = threading.Lock()


def plan_of(matrix: MatrixMoments, rounds: Collection[Rounds]) -> FeedbackPlan:
    """Whoever will encode a matrix in several types can hold on to a plan that serves them all."""
    key = id(matrix.moments), matrix.index
    with _plans_lock:
        plan = _in_use.get(key)
        if plan is None or not set(rounds) <= set(plan.rounds):
            plan = _in_use[key] = FeedbackPlan(rounds)
            _latest.clear()
            _latest[matrix.moments] = plan
    return plan


def round_in_turn(
    values: Data,
    place: tuple[slice, slice],
    matrix: MatrixMoments,
    rounds: Rounds,
    round_span: RoundSpan,
) -> Data:
    """What float32 `[outputs, inputs]` become. They lie at `place` in a matrix with statistics,
    and are whole units of `Moments.feedback_unit`.
    """
    (rows, columns), plan = place, plan_of(matrix, [rounds])
    in_turn = [span for span in plan.spans(matrix) if columns.start <= span.columns.start]
    in_turn = [span for span in in_turn if span.columns.stop <= columns.stop]

    def rounded(which: Data | slice, wanted: Data) -> Data:
        decoded = np.empty(wanted.shape, np.float32)
        state = np.zeros((len(wanted), len(in_turn[0].gains)), np.float32)
        for span in in_turn:
            within = shifted(span.columns, columns.start)
            targets = wanted[:, within].copy()
            kernels.add_product(state, span.gains, targets)
            decoded[:, within] = round_span(which, span, targets)
            errors = wanted[:, within] - decoded[:, within]
            if span.loadings is None:
                state = np.hstack([state, errors])
            elif span is not in_turn[-1]:
                kernels.add_product(errors, span.loadings, state)
        return decoded

    if not matrix.moments.joins_rows:
        return rounded(slice(None), values)
    return _rows_in_turn(values, [row_factors(matrix, span) for span in spans(rows)], rounded)


def _rows_in_turn(
    values: Data, factors: list[BlockFactors], rounded: Callable[[Data, Data], Data]
) -> Data:
    """Each turn takes some rows of every span, since the kernels are faster on many."""
    order = np.concatenate([own.order + SPAN * number for number, own in enumerate(factors)])
    targets, decoded = values[order], np.empty(values.shape, np.float32)
    position_in_span = np.arange(len(order)) % SPAN
    for start in range(0, min(SPAN, len(order)), _ROWS_IN_TURN):
        stop = start + _ROWS_IN_TURN
        now = (start <= position_in_span) & (position_in_span < stop)
        decoded[order[now]] = rounded(order[now], targets[now])
        for own, span in zip(factors, spans(slice(0, len(order))), strict=True):
            done = order[span][start:stop]
            errors = values[done] - decoded[done]
            kernels.add_product(own.shares[stop:, start:stop], errors, targets[span][stop:])
    return decoded


def row_hessian(matrix: MatrixMoments, span: slice) -> Data:
    """The second moments of the gradients at one span of rows, damped with their trace kept."""
    hessian = matrix.row_hessian(span)
    if (largest := hessian.diagonal().max()) > 0:
        trace, tokens = hessian.trace(), matrix.moments.tokens // _TOKENS_PER_GRADIENT
        damping = damping_of(hessian.diagonal() / largest, correlations=SPAN, tokens=tokens)
        hessian += np.diag(damping) * largest
        hessian *= trace / hessian.trace()
    return hessian


def row_factors(matrix: MatrixMoments, span: slice) -> BlockFactors:
    """How the rows of one span take turns. In each head, those that matter most go first."""
    hessian = row_hessian(matrix, span)
    squares = hessian.diagonal()
    heads = np.split(squares, range(_HEAD_ROWS, len(squares), _HEAD_ROWS))
    ranks = [np.argsort(-head, kind="stable").argsort() / len(head) for head in heads]
    order = np.argsort(np.concatenate(ranks), kind="stable")
    try:
        return factor_in_blocks(hessian, order, _ROWS_IN_TURN)
    except np.linalg.LinAlgError:
        no_shares = np.zeros(hessian.shape, np.float32)
        return BlockFactors(order, squares[order].astype(np.float32), no_shares)
