"""Factoring a matrix's Hessian, for rounding with error feedback.

Spans of columns are rounded one after the other, the heaviest first. The errors so far shift the
values that the next span aims at. What its own errors then cost, given that the spans after it will
make up for them as far as they can, is its conditional Hessian. This is a block LDL factorization.

The factors are found by NumPy's LAPACK on both backends.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qtool.kernels.operands import Data
from qtool.schemes.moments import SPAN, MatrixMoments, robust_mean, spans

# Measured correlations overfit the calibration text, so the diagonal is raised by three parts.
#: A share of each entry, to which is added so much for each measured correlation per token.
DOUBT, DOUBT_PER_CORRELATION = 0.35, 1.5
#: In that part, an entry counts as at most this many medians. Huge inputs are measured well.
DOUBTED_MEDIANS = 2
#: A share of each entry, however large, and a share of their mean.
RIDGE, DAMPING = 0.03, 0.1
#: From so many correlations per token on, new text bears out all of that damping.
_OVERFITTING = 1 / 6
#: With spans alone there is less to overfit, and these two shares do better without the doubt.
_SPANS_RIDGE, _SPANS_DAMPING = 0.1 / 0.9, 0.2 / 0.9
#: A direction overfits about as much as the correlations of this many more columns would.
_COLUMNS_PER_DIRECTION = 8


class Conditional(NamedTuple):
    """One span's part of the factorization. All that came before it is summed up in a state."""

    columns: slice
    hessian: Data  # float32 [size, size]
    gains: Data  # float32 [state, size]: `state @ gains` is added to the span's values
    #: float32 [size, state]: `errors @ loadings` is added to the state. If None, the errors are
    #: appended to it.
    loadings: Data | None


def damping_of(squares: Data, *, correlations: int, tokens: int) -> Data:
    """What is added to a diagonal, whose entries were each correlated with so many others."""
    doubt = DOUBT + DOUBT_PER_CORRELATION * correlations / max(tokens, 1)
    doubted = np.minimum(squares, DOUBTED_MEDIANS * np.median(squares[squares > 0]))
    damping: Data = doubt * doubted + RIDGE * squares + DAMPING * robust_mean(squares)
    return damping.astype(np.float32)


class Hessian:
    """The Hessian of a matrix that has statistics, divided by `size` to keep within float32."""

    def __init__(self, matrix: MatrixMoments) -> None:
        self._matrix, moments = matrix, matrix.moments
        self.size = float(matrix.mean_squares().max())
        squares = np.maximum(matrix.diagonal() / np.float32(self.size), 0)
        squares[squares.argmax()] = max(squares.max(), 1e-20)
        self.roots = np.sqrt(squares)
        self.heavy = matrix.heavy().T / np.float32(np.sqrt(self.size))
        self.directions = matrix.directions()
        self.rank = self.directions.shape[1] + self.heavy.shape[1]
        correlations = SPAN + _COLUMNS_PER_DIRECTION * self.directions.shape[1]
        if moments.has_all_correlations or correlations > moments.inputs:
            correlations = moments.inputs
        heavy_squares = np.square(self.heavy).sum(1)
        if self.rank or moments.has_all_correlations:
            self.damping = damping_of(squares, correlations=correlations, tokens=moments.tokens)
            borne_out = min(correlations / max(moments.tokens, 1) / _OVERFITTING, 1) ** 2
        else:
            self.damping = _float32(_SPANS_RIDGE * squares + _SPANS_DAMPING * robust_mean(squares))
            borne_out = 1
        #: The part of the damping that predictions count, and what then keeps the trace.
        self.expected_damping = self.damping * np.float32(borne_out)
        self.undamped_share = float(squares.sum() / (squares.sum() + self.expected_damping.sum()))
        self.expected_damping += np.float32(RIDGE * borne_out) * heavy_squares
        self.damping += np.float32(RIDGE) * heavy_squares + np.float32(1e-12)
        self.diagonal = squares + heavy_squares + self.damping

    def shared_part(self, span: slice) -> Data:
        """`[size, rank]`: between two spans, the Hessian is one's part times the other's."""
        return np.hstack([self.directions[span] * self.roots[span, None], self.heavy[span]])

    def own_part(self, span: slice) -> Data:
        """What the Hessian has within a span besides the shared part. It is not damped."""
        roots, directions = self.roots[span], self.directions[span]
        own: Data = self._matrix.correlation(span) - directions @ directions.T
        own *= np.outer(roots, roots)
        return own

    def conditionals(self) -> Iterator[Conditional]:
        """The spans, from the one that is rounded last. Raises LinAlgError if it is singular."""
        moments = self._matrix.moments
        in_turn = sorted(spans(slice(0, moments.inputs)), key=lambda s: -self.diagonal[s].sum())
        if moments.has_all_correlations:
            return self._factored_in_full(in_turn)
        return self._factored_by_directions(in_turn, joined=moments.joins_spans)

    def _factored_by_directions(self, in_turn: list[slice], joined: bool) -> Iterator[Conditional]:
        """The state is the errors' sum along each direction, and `price` is what that costs."""
        price = np.eye(self.rank)
        for span in reversed(in_turn):
            loadings = self.shared_part(span)
            priced = loadings @ price
            hessian = self.own_part(span) + np.diag(self.damping[span]) + priced @ loadings.T
            if joined:
                gains = np.linalg.solve(hessian, priced)
                price -= priced.T @ gains
                price = (price + price.T) / 2
            else:
                gains = loadings = loadings[:, :0]
            yield Conditional(span, _float32(hessian), _float32(gains.T), _float32(loadings))

    def _factored_in_full(self, in_turn: list[slice]) -> Iterator[Conditional]:
        """The state is all the errors so far. This is a Cholesky factorization, from the end."""
        order = np.r_[tuple(in_turn)]
        factor, stop = np.zeros((len(order), len(order)), np.float32), len(order)
        for span in reversed(in_turn):
            start = stop - (span.stop - span.start)
            rows = self._matrix.whole_correlation(span)
            rows *= np.outer(self.roots[span], self.roots)
            rows += self.heavy[span] @ self.heavy.T
            rows[:, span] += np.diag(self.damping[span])
            rows = rows.take(order[:stop], 1) - factor[stop:, start:stop].T @ factor[stop:, :stop]
            hessian = rows[:, start:]
            inverse = _float32(np.linalg.inv(np.linalg.cholesky(hessian)))
            factor[start:stop, :start] = inverse @ rows[:, :start]
            gains = factor[start:stop, :start].T @ inverse
            yield Conditional(span, _float32(hessian), _float32(gains), loadings=None)
            stop = start


class BlockFactors(NamedTuple):
    """A Hessian factored for rounding blocks of several lines at once, one block after the other.

    With errors `e` in the order of rounding, `e H e` is the sum over the blocks of what
    `e + shares @ e` costs in each.
    """

    order: Data  # the lines, in the order in which they are rounded
    weights: Data  # float32, in that order: what each line's error costs
    shares: Data  # float32 [size, size], in that order, with zeros from each line's own block on


def factor_in_blocks(hessian: Data, order: Data, block: int) -> BlockFactors:
    """Raises LinAlgError if the Hessian is not positive definite."""
    backwards = order[::-1]
    lower = np.linalg.cholesky(hessian[backwards][:, backwards].astype(np.float64)).T[::-1, ::-1]
    weights, shares = np.empty(len(order), np.float32), np.zeros(lower.shape, np.float32)
    for start in range(0, len(order), block):
        own = slice(start, start + block)
        weights[own] = np.square(lower[own, own]).sum(0)
        shares[own, :start] = np.linalg.inv(lower[own, own]) @ lower[own, :start]
    return BlockFactors(order, weights, shares)


def _float32(data: Data) -> Data:
    return np.ascontiguousarray(data, np.float32)
