"""Choosing how far a refit may move a matrix, by how it then does on tokens that it has not seen.

In the first layers most of the drift can be predicted, and in later ones very little. A regression
that moves too far learns the accidents of its text, and adds them as noise to every other text.
"""

from functools import cache
from typing import NamedTuple

import torch

#: The ridge that is tried first is so many times the median input's squares, for each input per
#: token. Others are tried by steps of a factor, for as long as they do better.
_FIRST_RIDGE, _STEP, _MOST_STEPS = 4.0, 3.0, 5
#: An input is priced by the root of its squares, after this share of the median is added to them.
_FLOOR = 0.2
#: So much of each input's squares keeps the equations within the precision of float32.
_STEADYING = 1e-3
_MOST_GROWTH = 0.2


class ProbedTokens(NamedTuple):
    inputs: torch.Tensor  # [tokens, inputs]
    drift: torch.Tensor  # [tokens, probes]: what the probes' outputs lack


class Prior(NamedTuple):
    """The refit is drawn towards the matrix times `1 + growth`, since rounding shrinks weights."""

    ridge: torch.Tensor  # [inputs]: the price of a squared step away from that
    growth: float


class _Trial(NamedTuple):
    error: float
    prior: Prior


def solved(rows: torch.Tensor, hessian: torch.Tensor, ridge: torch.Tensor) -> torch.Tensor:
    """The rows times the inverse of the Hessian, to which the ridge is added in place."""
    hessian.diagonal().add_(ridge)
    return torch.cholesky_solve(rows.T, torch.linalg.cholesky(hessian)).T


def best_prior(
    hessian: torch.Tensor,
    cross: torch.Tensor,
    probes: torch.Tensor,
    judges: ProbedTokens,
    tokens: int,
) -> Prior | None:
    """The prior under which the judges drift least. None if they are best left as they are.

    `hessian` and `cross` are the other tokens' sums of `q q^T` and of `drift q^T`. `probes` are
    the rows whose outputs drifted.
    """
    squares, untouched = hessian.diagonal(), float(judges.drift.square().sum())
    if not (untouched > 0 and squares.any() and squares.isfinite().all()):
        return None
    median = squares[squares > 0].median()
    first = _FIRST_RIDGE * len(squares) / tokens * median * (squares / median + _FLOOR).sqrt()

    @cache
    def tried(step: int) -> _Trial:
        ridge = first * _STEP**step + _STEADYING * squares
        changes = solved(torch.cat([cross, probes * ridge]), hessian.clone(), ridge)
        fitted, grown = (judges.inputs @ changes.T).chunk(2, dim=1)
        left = judges.drift - fitted
        growth = ((left * grown).sum() / grown.square().sum()).nan_to_num(0)
        growth = growth.clamp(-_MOST_GROWTH, _MOST_GROWTH)
        return _Trial(float((left - growth * grown).square().sum()), Prior(ridge, float(growth)))

    best = 0
    for direction in (-1, 1):
        while abs(best) < _MOST_STEPS and tried(best + direction).error < tried(best).error:
            best += direction
        if best:
            break
    return tried(best).prior if tried(best).error < untouched else None
