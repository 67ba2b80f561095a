"""The kernels that fit and round groups of values under a weight for each column.

A group is a run of values in a row. Each is close to `scale * (level - zero_point) + offset`,
where the levels are the type's and the parameters are the group's. GGML's types are such schemes.
"""

from typing import Literal, NamedTuple

import numpy as np

from qtool.kernels.api import shape_of
from qtool.kernels.backends import active
from qtool.kernels.floats import ScaleFormat
from qtool.kernels.operands import Data, Operand

#: The most columns that are rounded together, feeding their errors back to each other.
SPAN = 256

#: The scale that a candidate starts from: the smallest that clips nothing, the smallest such scale
#: of the other sign, or the best candidate so far.
COVERING, MIRRORED, BEST = range(3)

#: What a group has besides its scale: nothing, a zero point, or an offset of any real value.
Offset = Literal["none", "zero_point", "free"]


class Candidate(NamedTuple):
    """One scale for the search to try."""

    start: int  # COVERING, MIRRORED or BEST
    factor: float  # what that scale is multiplied by
    shift: float = 0  # by how many steps the levels are moved, if there is an offset


class Neighbour(NamedTuple):
    """A way from the best candidate to parameters that can be stored."""

    scale_step: float  # a factor of the scale; with multipliers, what is added to the scale's
    offset_step: float = 0  # what is added to the zero point, or to the offset's multiplier


class Multipliers(NamedTuple):
    """The range of the whole numbers that a block's groups store in place of scales and offsets."""

    lowest: int
    highest: int


NO_MULTIPLIERS = Multipliers(0, 0)


class Levels(NamedTuple):
    """The whole numbers from `low` to `high`, or a rising float32 `table` of 16 or 256 values."""

    low: float
    high: float
    table: Data | None = None


class GroupSearch(NamedTuple):
    """The settings of one search. The C backend reads these fields in this order."""

    levels: Levels
    length: int  # values in a group
    #: Groups in a block. If there are several, the block has one float unit for scales and one for
    #: offsets, and each group has whole `multipliers` of those.
    groups: int
    offset: Offset
    negative: bool  # whether a scale may be negative
    format: ScaleFormat  # of scales and offsets, or of their units
    unit: float  # if a block is one group, a fixed factor of all stored scales, such as nvfp4's
    multipliers: Multipliers
    #: A value's weight is multiplied by `1 + emphasis * (value / the group's largest) ** 2`.
    emphasis: float
    candidates: Data  # float32 rows, each a `Candidate`
    neighbours: Data  # float32 rows, each a `Neighbour`


class GroupFit(NamedTuple):
    """Float32 parameters as they are stored. A group of zeros has a scale and an offset of 0."""

    scale: Data  # [rows, groups]
    offset: Data  # [rows, groups]: the zero points, if that is what was fitted
    unit: Data  # [rows, blocks]: what `scale` is multiplied by
    offset_unit: Data  # [rows, blocks]


class Feedback(NamedTuple):
    """The Hessian of some columns, factored as LDL with pivoting, for rounding with feedback."""

    order: Data  # uint8: the columns, in the order in which they are rounded
    pivots: Data  # float32: what each column's error costs, once later ones have made up for it
    shares: Data  # float32, a lower triangle: how much of each earlier error a column takes on


def fit_groups(values: Data, weights: Data, search: GroupSearch) -> GroupFit:
    """The parameters, of those tried, with the least sum of `weights * error**2` in each group.

    `values` is finite float32 `[rows, columns]`, in whole blocks. `weights` has one for each
    column, from 0 to 1, and not all 0 in any group.
    """
    rows, columns = values.shape
    blocks, spare = divmod(columns, search.length * search.groups)
    if spare or weights.shape != (columns,) or values.dtype != np.float32:
        raise ValueError(f"cannot fit {values.dtype} {values.shape} under {weights.shape} weights")
    per_group, per_block = (rows, blocks * search.groups), (rows, blocks)
    fit = GroupFit(
        scale=np.empty(per_group, np.float32),
        offset=np.empty(per_group, np.float32),
        unit=np.empty(per_block, np.float32),
        offset_unit=np.empty(per_block, np.float32),
    )
    if values.size:
        active().fit_groups(values, weights.astype(np.float32, copy=False), search, fit)
    return fit


def encode_q8_0(source: Operand, weights: Data, divisors: Data) -> tuple[Data, float, float]:
    """GGML's Q8_0 blocks as uint8 `[rows, bytes]`, with the sums of squares of values and errors.

    This is a quicker and narrower search than `fit_groups`, under the same `weights`. Each block
    tries its largest magnitude over each of 8 float32 `divisors` up to 127, rounded up to float16,
    and takes the scale with the least weighted error, as 16-bit integers estimate it. Codes are
    rounded to nearest, with ties to even.

    If a value is not finite, or is beyond 127 times the largest float16, the blocks mean nothing.
    The values' sum of squares shows that.
    """
    *rows, columns = shape = shape_of(source)
    are_divisors = divisors.shape == (8,) and divisors.dtype == np.float32
    if columns % 32 or weights.shape != (columns,) or not are_divisors:
        raise ValueError(f"cannot fit {shape} values under {weights.shape} weights")
    out = np.empty((*rows, columns // 32 * 34), np.uint8)
    if not out.size:
        return out, 0.0, 0.0
    # The search is in fixed point, and with larger weights a block's sum would overflow 31 bits.
    weights = np.ceil(weights * (4000 / weights.max())).astype(np.int16)
    signal, noise = active().encode_q8_0(source, weights, divisors, out)
    return out, signal, noise


def plan_feedback(moments: Data) -> Feedback | None:
    """Factor a symmetric float32 Hessian of up to `SPAN` rows. None if it is close to singular.

    The order is built from its end: of the columns left, the one whose error costs least is rounded
    last. Of columns that cost the same, the first is taken.
    """
    size = len(moments)
    if moments.shape != (size, size) or not 0 < size <= SPAN or moments.dtype != np.float32:
        raise ValueError(f"cannot factor {moments.dtype} of shape {moments.shape}")
    pivots, shares = (np.empty(n, np.float32) for n in (size, size * (size - 1) // 2))
    feedback = Feedback(np.empty(size, np.uint8), pivots, shares)
    return feedback if active().plan_feedback(moments, feedback) else None


def add_product(left: Data, right: Data, out: Data) -> None:
    """`out += left @ right` for float32 matrices, of which `out` is C-contiguous.

    Each sum runs from its first term to its last, so unlike a BLAS this gives the same bytes on
    every CPU, and for any number of rows.
    """
    is_float32 = left.dtype == right.dtype == out.dtype == np.float32
    if not is_float32 or left.shape[1] != len(right) or out.shape != (len(left), right.shape[1]):
        raise ValueError(f"cannot add the product of {left.shape} and {right.shape} to {out.shape}")
    active().add_product(left, right, out)


def round_groups(
    values: Data,
    levels: Levels,
    group_of: Data,
    scale: Data,
    zero_point: Data | None = None,
    offset: Data | None = None,
    feedback: Feedback | None = None,
) -> tuple[Data, float, float]:
    """The index of each value's level, as uint8, with the sums of squares of values and errors.

    `values` is finite float32 `[rows, columns]`, at most `SPAN` wide. Column `c` has the float32
    parameters `[:, group_of[c]]`. Each value gets the nearest level; a tie goes to the even one,
    or in a table to the lower one. With `feedback`, a value first has its shares of the errors so
    far added to it.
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
