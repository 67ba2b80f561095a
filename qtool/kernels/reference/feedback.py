"""Rounding to levels, with each column's error passed on to the columns not yet rounded.

With errors `e` in the order of rounding, `e H e` is the sum of `pivot * (e[i] + shares · e[:i])²`.
So each column in turn is best rounded as if its shares of the earlier errors were added to it.
"""

import numpy as np

from qtool.kernels.groups import Feedback, Levels
from qtool.kernels.operands import Data
from qtool.kernels.reference.groups import nearest_level
from qtool.kernels.reference.statistics import signal_and_noise

_ROWS = 512  # rounded together, so that their errors stay in the cache


def _accumulated(start: Data, factors: Data, terms: Data) -> Data:
    """`start + factors @ terms`, added up from left to right."""
    parts = np.empty((len(terms) + 1, max(start.size, 2)), np.float32)  # one would go pairwise
    parts[0] = start
    np.multiply(terms, factors[:, None], out=parts[1:])
    total: Data = parts.sum(0)[: start.size]
    return total


@np.errstate(all="ignore")
def add_product(left: Data, right: Data, out: Data) -> None:
    for start in range(0, len(out), _ROWS):
        rows = slice(start, start + _ROWS)
        for factors, terms in zip(left[rows].T, right, strict=True):
            out[rows] += factors[:, None] * terms


@np.errstate(all="ignore")
def plan_feedback(moments: Data, feedback: Feedback) -> bool:
    size = len(moments)
    left, waiting = moments.diagonal().copy(), np.arange(size)
    rows, taken = np.empty((size, size), np.float32), np.empty(size, np.float32)
    for step in range(size):
        column = waiting[left[waiting].argmin()]
        if not left[column] > max(moments[column, column] * np.float32(2.0**-10), 0):
            return False
        waiting = waiting[waiting != column]
        feedback.order[size - 1 - step] = column
        feedback.pivots[column] = taken[step] = left[column]
        rows[step] = _accumulated(moments[column], -rows[:step, column] / taken[:step], rows[:step])
        left -= rows[step] / taken[step] * rows[step]
    feedback.shares[:] = (rows / taken[:, None])[::-1, feedback.order][
        np.tri(size, k=-1, dtype=bool)
    ]
    return True


@np.errstate(all="ignore")
def round_groups(
    values: Data,
    levels: Levels,
    group_of: Data,
    parameters: tuple[Data, Data | None, Data | None],
    feedback: Feedback | None,
    out: Data,
) -> tuple[float, float]:
    zeros = np.zeros_like(parameters[0])
    given = np.array([zeros if each is None else each for each in parameters], np.float32)
    decoded = np.empty(values.shape, np.float32)
    for start in range(0, len(values), _ROWS):
        rows = slice(start, start + _ROWS)
        own = given[:, rows]
        if feedback is None:
            out[rows], decoded[rows] = _rounded(values[rows], levels, *own[..., group_of])
            continue
        errors = np.empty(values[rows].shape[::-1], np.float32)
        for turn, column in enumerate(feedback.order):
            shares = feedback.shares[turn * (turn - 1) // 2 :][:turn]
            target = _accumulated(values[rows, column], shares, errors[:turn])
            out[rows, column], decoded[rows, column] = _rounded(
                target, levels, *own[..., group_of[column]]
            )
            errors[turn] = values[rows, column] - decoded[rows, column]
    return signal_and_noise(values, decoded)


def _rounded(
    values: Data, levels: Levels, scale: Data, zero_point: Data, offset: Data
) -> tuple[Data, Data]:
    """The places of the nearest levels, and their real values."""
    quotient = np.where(scale != 0, (values - offset) / scale, np.float32(0)) + zero_point
    level, place = nearest_level(levels, quotient)
    return level - levels.low if place is None else place, (level - zero_point) * scale + offset
