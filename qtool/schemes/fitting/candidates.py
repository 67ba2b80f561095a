"""What the weighted search tries for each kind of group."""

from functools import cache, lru_cache
from itertools import pairwise
from typing import Literal

import numpy as np

from qtool import kernels
from qtool.kernels.block_structs import BLOCK_STRUCTS
from qtool.kernels.dtypes import E8M0, integer_bits, integer_range
from qtool.kernels.floats import scale_format
from qtool.kernels.groups import BEST, COVERING, MIRRORED, GroupSearch, Levels
from qtool.kernels.operands import Data

Offset = Literal["none", "zero_point", "free"]
#: How hard to search: only the scale that covers the group, without statistics, or with them.
Effort = Literal["cover", "plain", "calibrated"]
Rows = list[tuple[float, ...]]

EMPHASIS = {"cover": 0.0, "plain": 1.5, "calibrated": 0.0}


@cache
def levels_of(element: str, table: tuple[int, ...] = (), midpoint: int = 0) -> tuple[Levels, Data]:
    """What codes of up to 8 bits stand for, and the code of each level as a byte."""
    if integer_bits(element) and not table:
        low, high = integer_range(element)
        codes = np.arange(low, high + 1).astype(np.uint8)
        return Levels(float(low - midpoint), float(high - midpoint)), codes
    values = np.array(table, np.float32) if table else kernels.code_values(element)
    finite = np.flatnonzero(np.isfinite(values))
    codes = finite[np.unique(values[finite], return_index=True)[1]].astype(np.uint8)
    codes = np.pad(codes, (0, len(values) - len(codes)), "edge")
    return Levels(values[codes[0]].item(), values[codes[-1]].item(), values[codes]), codes


@cache
def block_search(type: str, effort: Effort) -> GroupSearch:
    """The search for one of GGML's types."""
    struct = BLOCK_STRUCTS[type]
    levels = levels_of(struct.element, struct.table)[0]
    if struct.element == "int8":
        levels = Levels(-127.0, 127.0)  # llama.cpp never writes -128, and its kernels negate codes
    offset: Offset = "free" if struct.has_offset else "none"
    is_power = struct.count("unit") == 1
    negative = offset == "none" and not is_power and levels.low != -levels.high
    form = E8M0 if is_power else "float16"
    return _search(levels, struct.length, offset, negative, form, effort, struct.multipliers)


@lru_cache(256)
def group_search(
    element: str, midpoint: int, length: int, offset: Offset, negative: bool, scale_dtype: str
) -> GroupSearch:
    """The calibrated search for groups that have scales of their own."""
    levels = levels_of(element, (), midpoint)[0]
    negative = negative and offset == "none" and levels.table is None
    return _search(levels, length, offset, negative, scale_dtype, "calibrated")


def _search(
    levels: Levels,
    length: int,
    offset: Offset,
    negative: bool,
    scale_dtype: str,
    effort: Effort,
    multipliers: tuple[int, int] = (0, 0),
) -> GroupSearch:
    form = scale_format(scale_dtype)
    tries: Rows = []
    neighbours: Rows = [(0, 0) if multipliers[1] else (1, 0)]
    if scale_dtype == E8M0:
        neighbours += [(2, 0), (0.5, 0)]
    elif effort != "cover":
        half = (levels.high - levels.low + 1) / 2 if levels.table is None else 8
        tries = _tries(half, length, offset, negative, effort)
        neighbours += _neighbours(half, offset, form.epsilon, effort, multipliers[1])
    return GroupSearch(
        levels,
        length,
        256 // length if multipliers[1] else 1,
        offset,
        negative,
        form,
        1.0,
        multipliers,
        EMPHASIS[effort],
        np.array(tries, np.float32).reshape(-1, 3),
        np.array(neighbours, np.float32),
    )


def _tries(half: float, length: int, offset: Offset, negative: bool, effort: Effort) -> Rows:
    """An overshoot is how many steps beyond the end of the levels a group's extreme falls.

    The error is jagged, so a lucky scale near the full range wins. Weights can make it pay to
    clip, and so does a long group. The constants were tuned on two language models.
    """
    count, most = (10, 1.8) if effort == "calibrated" else (6, 0.7)
    if offset != "none" or half > 64:
        count -= 2
    overshoots = np.linspace(-min(half / 6, 7), most, count).tolist()
    between = [(a + b) / 2 for a, b in pairwise(overshoots)]
    ladder = [half * share for share in (0.35, 0.55, 0.8, 1.2, 2, 3.5)] if length > 32 else []
    rows = [(COVERING, overshoot, 0.0) for overshoot in (0, *overshoots, *ladder)]
    if negative:
        rows += [(MIRRORED, overshoot, 0) for overshoot in between]
    if offset != "none":
        move = 0.3 if offset == "free" else 0.7
        rows += [(COVERING, overshoot, shift) for overshoot in between for shift in (-move, move)]
    tries: Rows = [(start, half / (half + overshoot), shift) for start, overshoot, shift in rows]
    if ladder:
        tries += [(BEST, factor, 0) for factor in (1.08, 0.92, 1.03, 0.97)]
    if offset == "zero_point":
        tries += [(BEST, 1, 1), (BEST, 1, -1)]
    return [*tries, (BEST, 1, 0)]


def _neighbours(half: float, offset: Offset, epsilon: float, effort: Effort, highest: int) -> Rows:
    """Rounding a scale for storage spoils a lucky fit, the more so the more levels there are."""
    if not highest:
        steps = (-1, 1, -2, 2) if half * epsilon > 0.2 else ()
        return [(1 + step * epsilon * 0.75, 0) for step in steps]
    reach = max(int(half) // (8 if effort == "calibrated" else 16), 1)
    moves = (0, -1, 1) if offset == "free" else (0,)
    return [(step, move) for step in range(-reach, reach + 1) for move in moves if step or move]
