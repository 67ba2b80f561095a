"""The candidate scales that the weighted search tries, for each kind of group.

The search itself is the kernel `fit_groups`. The constants here were tuned on two language models.
"""

from functools import cache, lru_cache
from itertools import pairwise
from math import frexp
from typing import NamedTuple

import numpy as np

from qtool import kernels
from qtool.kernels.block_structs import BLOCK_STRUCTS
from qtool.kernels.dtypes import E8M0, integer_bits, integer_range
from qtool.kernels.floats import scale_format
from qtool.kernels.groups import (
    BEST,
    COVERING,
    MIRRORED,
    NO_MULTIPLIERS,
    Candidate,
    GroupSearch,
    Levels,
    Multipliers,
    Neighbour,
    Offset,
)
from qtool.kernels.operands import Data
from qtool.schemes.fitting.block_rows import Effort

#: The extra weight of a group's largest value. Measured weights need no such guess.
_EMPHASIS = {"cover": 0.0, "plain": 1.5, "calibrated": 0.0}


class CodedLevels(NamedTuple):
    levels: Levels
    codes: Data  # uint8: the code of each level, from the lowest level up


@cache
def levels_of(element: str, table: tuple[int, ...] = (), midpoint: int = 0) -> CodedLevels:
    """The values that codes of up to 8 bits stand for, before any scale is applied."""
    if integer_bits(element) and not table:
        low, high = integer_range(element)
        codes = np.arange(low, high + 1).astype(np.uint8)
        return CodedLevels(Levels(float(low - midpoint), float(high - midpoint)), codes)
    values = np.array(table, np.float32) if table else kernels.code_values(element)
    finite = np.flatnonzero(np.isfinite(values))
    _, first_of_each = np.unique(values[finite], return_index=True)
    codes = finite[first_of_each].astype(np.uint8)
    # The kernels take tables of 16 or 256 levels, so the highest is repeated.
    codes = np.pad(codes, (0, len(values) - len(codes)), "edge")
    rising = values[codes]
    return CodedLevels(Levels(rising[0].item(), rising[-1].item(), rising), codes)


@cache
def block_search(type: str, effort: Effort) -> GroupSearch:
    """The search for one of the GGML types in `BLOCK_STRUCTS`."""
    struct = BLOCK_STRUCTS[type]
    levels = levels_of(struct.element, struct.table).levels
    if struct.element == "int8":
        levels = Levels(-127.0, 127.0)  # llama.cpp never writes -128, and its kernels negate codes
    # A negative scale helps only where the levels reach further on one side of 0.
    is_lopsided = not struct.has_offset and levels.low != -levels.high
    return _search(
        levels,
        struct.length,
        offset="free" if struct.has_offset else "none",
        negative=is_lopsided and struct.unit_dtype != E8M0,
        scale_dtype=struct.unit_dtype,
        effort=effort,
        multipliers=struct.multipliers,
    )


@lru_cache(256)
def group_search(
    element: str, midpoint: int, length: int, offset: Offset, negative: bool, scale_dtype: str
) -> GroupSearch:
    """The calibrated search for a type whose scales are an array of their own."""
    levels = levels_of(element, midpoint=midpoint).levels
    return _search(
        levels,
        length,
        offset=offset,
        negative=negative and offset == "none" and levels.table is None,
        scale_dtype=scale_dtype,
        effort="calibrated",
    )


def _search(
    levels: Levels,
    length: int,
    *,
    offset: Offset,
    negative: bool,
    scale_dtype: str,
    effort: Effort,
    multipliers: Multipliers = NO_MULTIPLIERS,
) -> GroupSearch:
    format = scale_format(scale_dtype)
    candidates: list[Candidate] = []
    # The first neighbour is the storable scale that is nearest to the best candidate.
    neighbours = [Neighbour(0) if multipliers.highest else Neighbour(1)]
    if scale_dtype == E8M0:
        neighbours += [Neighbour(2), Neighbour(0.5)]
        # With a larger scale than this, the highest level would decode to infinity in float32.
        format = format._replace(largest=2.0 ** (128 - frexp(levels.high)[1]))
    elif effort != "cover":
        half = (levels.high - levels.low + 1) / 2 if levels.table is None else 8
        candidates = _candidates(half, length, offset, negative, effort)
        if multipliers.highest:
            neighbours += _neighbouring_multipliers(half, offset, effort)
        else:
            neighbours += _neighbouring_floats(half, format.epsilon)
    return GroupSearch(
        levels=levels,
        length=length,
        groups=256 // length if multipliers.highest else 1,
        offset=offset,
        negative=negative,
        format=format,
        unit=1.0,
        multipliers=multipliers,
        emphasis=_EMPHASIS[effort],
        candidates=np.array(candidates, np.float32).reshape(-1, 3),
        neighbours=np.array(neighbours, np.float32),
    )


def _candidates(
    half: float, length: int, offset: Offset, negative: bool, effort: Effort
) -> list[Candidate]:
    """The scales to try for groups of `length` values, where `half` is half the number of levels.

    Each is chosen by its overshoot: how many steps beyond the last level the group's extreme value
    falls. The error is a jagged function of the scale, so usually a lucky scale with an overshoot
    near 0 wins. Clipping the extreme can pay under measured weights, or in a long group.
    """

    def overshooting(start: int, overshoot: float, shift: float = 0) -> Candidate:
        return Candidate(start, half / (half + overshoot), shift)

    count, most = (10, 1.8) if effort == "calibrated" else (6, 0.7)
    if offset != "none" or half > 64:
        count -= 2
    near = np.linspace(-min(half / 6, 7), most, count).tolist()
    between = [(a + b) / 2 for a, b in pairwise(near)]
    clipping = [half * share for share in (0.35, 0.55, 0.8, 1.2, 2, 3.5)] if length > 32 else []

    candidates = [overshooting(COVERING, overshoot) for overshoot in (0, *near, *clipping)]
    if negative:
        candidates += [overshooting(MIRRORED, overshoot) for overshoot in between]
    if offset != "none":
        shifts = (-0.3, 0.3) if offset == "free" else (-0.7, 0.7)
        candidates += [overshooting(COVERING, over, shift) for over in between for shift in shifts]
    # The rest refine the best so far.
    if clipping:
        candidates += [Candidate(BEST, factor) for factor in (1.08, 0.92, 1.03, 0.97)]
    if offset == "zero_point":
        candidates += [Candidate(BEST, 1, shift) for shift in (1, -1)]
    return [*candidates, Candidate(BEST, 1)]


def _neighbouring_floats(half: float, epsilon: float) -> list[Neighbour]:
    """Rounding a scale to a coarse float spoils a lucky fit, the more so with many levels."""
    steps = (-1, 1, -2, 2) if half * epsilon > 0.2 else ()
    return [Neighbour(1 + step * epsilon * 0.75) for step in steps]


def _neighbouring_multipliers(half: float, offset: Offset, effort: Effort) -> list[Neighbour]:
    """Rounding a scale to a whole multiplier spoils a lucky fit too, so nearby ones are tried."""
    reach = max(int(half) // (8 if effort == "calibrated" else 16), 1)
    return [
        Neighbour(scale_step, offset_step)
        for scale_step in range(-reach, reach + 1)
        for offset_step in ((0, -1, 1) if offset == "free" else (0,))
        if scale_step or offset_step
    ]
