"""What the `mse` search tries, as data that both backends follow."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from qtool.kernels.dtypes import integer_bits, integer_range
from qtool.kernels.floats import ScaleFormat, scale_format
from qtool.kernels.operands import Data, Rounding


class ScaleSearch(NamedTuple):
    """The settings of one search."""

    low: int
    high: int
    fit_zero_point: bool
    negative: bool
    rounding: Rounding
    format: ScaleFormat
    margin: float  # an error must shrink to this share, for the gain to be more than rounding
    #: Pairs of float32 (refines, factor, shift). The scale to try is `factor` times the one that
    #: just covers the block or, to refine, times the best of the earlier pairs, whose zero point
    #: then moves by `shift`.
    candidates: Data


@lru_cache(maxsize=256)
def plan_search(
    dtype: str,
    length: int,
    fit_zero_point: bool,
    negative: bool,
    scale_dtype: str,
    rounding: Rounding,
) -> ScaleSearch:
    """The search for blocks of `length` values."""
    return ScaleSearch(
        *integer_range(dtype),
        bool(fit_zero_point),
        bool(negative),
        rounding,
        scale_format(scale_dtype),
        1 - (length + 8) * 2.0**-23,
        np.array(_candidates(integer_bits(dtype), length, fit_zero_point), np.float32).reshape(
            -1, 2, 3
        ),
    )


def _candidates(bits: int, length: int, fit_zero_point: bool) -> list[tuple[bool, float, int]]:
    """An overshoot is how many codes beyond the end of the range the block's extreme falls.

    The constants were tuned on a language model's weights, against a dense search.
    """
    half = 1 << (min(bits, 8) - 1)
    if length > 256:
        # The error is smooth and clipping pays: climb a steep ladder, then close in.
        overshoots = [0, 1, 2.5, 5, 11, 24]
        step = 2.5 / (half + 8)
        refinements = [1 + step, 1 - step, 1 + step / 2.5, 1 - step / 2.5]
    else:
        # The error is jagged, and a lucky scale near the full range wins.
        first = -min(half / 10, 5)
        last = (5 if length <= 64 else 9) / bits if bits < 6 else 0.6
        overshoots = [first + (last - first) * i / 5 for i in range(6)]
        refinements = [1, 1 - 0.3 / half] if bits > 4 else []
    shifts = [1, -1] if fit_zero_point and (length > 256 or bits < 4) else []
    return [
        *((False, half / (half + overshoot), 0) for overshoot in overshoots),
        *((True, 1, shift) for shift in shifts),
        *((True, factor, 0) for factor in refinements),
    ]
