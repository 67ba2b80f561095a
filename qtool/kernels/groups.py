"""Groups of values along rows, each near `scale * (level - zero_point) + offset`.

These kernels fit any such scheme under weights, and round to it. GGML's types are among them.
"""

from typing import Literal, NamedTuple

import numpy as np

from qtool.kernels.backends import active
from qtool.kernels.floats import ScaleFormat
from qtool.kernels.operands import Data

#: The most columns that are rounded together.
SPAN = 256

#: Where a try starts: the scale that just covers the group, that of the other sign, or the best.
COVERING, MIRRORED, BEST = range(3)


class Levels(NamedTuple):
    """The whole numbers from `low` to `high`, or a rising float32 `table` of 16 or 256 values."""

    low: float
    high: float
    table: Data | None = None


class GroupSearch(NamedTuple):
    """The settings of one search, which both backends follow."""

    levels: Levels
    length: int  # values in a group
    #: Groups in a block. Several have whole `multipliers` of units that are fitted to the block.
    groups: int
    offset: Literal["none", "zero_point", "free"]
    negative: bool  # whether a scale may be negative
    format: ScaleFormat  # of scales and offsets, or of their units
    unit: float  # what scales count in, if a block is one group
    multipliers: tuple[int, int]  # the lowest and the highest
    emphasis: float  # the extra weight of a group's largest value; others get it by their squares
    #: Float32 rows of (start, factor, shift): a multiple of a scale, and a move of the levels.
    tries: Data
    #: Float32 rows that lead from the best try to what can be stored: a factor of the scale or a
    #: step of its multiplier, and a step of the zero point or of the offset's multiplier.
    neighbours: Data


class GroupFit(NamedTuple):
    """Float32 parameters as they are stored. A group of zeros has a scale and an offset of 0."""

    scale: Data  # [rows, groups]
    offset: Data  # [rows, groups]: the zero points, if that is what was fitted
    unit: Data  # [rows, blocks]: what `scale` is multiplied by
    offset_unit: Data  # [rows, blocks]


class Feedback(NamedTuple):
    """The second moments of some columns, in the form that rounding uses."""

    order: Data  # uint8: the columns, in the order in which they are rounded
    pivots: Data  # float32: what each column's error costs, once later ones have made up for it
    shares: Data  # float32: for each turn, how much of each earlier turn's error it takes on


def fit_groups(values: Data, weights: Data, search: GroupSearch) -> GroupFit:
    """The parameters, of those tried, with the least sum of `weights * error**2` in each group.

    `values` is finite float32 `[rows, columns]`, in whole blocks. `weights` has one for each
    column, from 0 to 1, and not all 0 in any group.
    """
    rows, columns = values.shape
    blocks, spare = divmod(columns, search.length * search.groups)
    if spare or weights.shape != (columns,) or values.dtype != np.float32:
        raise ValueError(f"cannot fit {values.dtype} {values.shape} under {weights.shape} weights")
    widths = (blocks * search.groups,) * 2 + (blocks,) * 2
    fit = GroupFit(*(np.empty((rows, width), np.float32) for width in widths))
    if values.size:
        active().fit_groups(values, weights.astype(np.float32, copy=False), search, fit)
    return fit


def plan_feedback(moments: Data) -> Feedback | None:
    """Factor a symmetric float32 matrix of up to `SPAN` rows. None if it is close to singular.

    The column whose error costs least is rounded last, and so on backwards, ties to the first.
    """
    size = len(moments)
    if moments.shape != (size, size) or not 0 < size <= SPAN or moments.dtype != np.float32:
        raise ValueError(f"cannot factor {moments.dtype} of shape {moments.shape}")
    pivots, shares = (np.empty(n, np.float32) for n in (size, size * (size - 1) // 2))
    feedback = Feedback(np.empty(size, np.uint8), pivots, shares)
    return feedback if active().plan_feedback(moments, feedback) else None


def round_groups(
    values: Data,
    levels: Levels,
    group_of: Data,
    scale: Data,
    zero_point: Data | None = None,
    offset: Data | None = None,
    feedback: Feedback | None = None,
) -> tuple[Data, float, float]:
    """The place of each value's level, as uint8, with the sums of squares of values and errors.

    `values` is finite float32 `[rows, columns]`, at most `SPAN` wide. Column `c` has the float32
    parameters `[:, group_of[c]]`. The level is the nearest, with ties to even or down a table;
    with `feedback`, it is the nearest to the value plus its shares of the errors so far.
    """
    rows, columns = values.shape
    parameters = scale, zero_point, offset
    shapes = {each.shape for each in parameters if each is not None}
    if shapes != {(rows, scale.shape[-1])} or group_of.shape != (columns,) or columns > SPAN:
        raise ValueError(f"cannot round {values.shape} with parameters of shape {scale.shape}")
    out = np.empty(values.shape, np.uint8)
    if not out.size:
        return out, 0.0, 0.0
    signal, noise = active().round_groups(values, levels, group_of, parameters, feedback, out)
    return out, signal, noise
