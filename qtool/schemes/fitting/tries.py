"""What the weighted search tries for each kind of group."""

from functools import cache, lru_cache
from typing import Literal

import numpy as np

from qtool import kernels
from qtool.kernels.anatomy import ANATOMIES
from qtool.kernels.dtypes import E8M0, integer_bits, integer_range
from qtool.kernels.floats import scale_format
from qtool.kernels.groups import BEST, COVERING, MIRRORED, GroupSearch, Levels
from qtool.kernels.operands import Data

Offset = Literal["none", "zero_point", "free"]
#: How hard to search: only the scale that covers the group, without statistics, or with them.
Effort = Literal["cover", "plain", "calibrated"]
Rows = list[tuple[float, ...]]

EMPHASIS = {"cover": 0.0, "plain": 3.0, "calibrated": 0.0}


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
    anatomy = ANATOMIES[type]
    levels = levels_of(anatomy.element, anatomy.table)[0]
    if anatomy.element == "int8":
        levels = Levels(-127.0, 127.0)  # llama.cpp never writes -128, and its kernels negate codes
    offset: Offset = "free" if anatomy.has_offset else "none"
    is_power = anatomy.count("unit") == 1
    negative = offset == "none" and not is_power and levels.low != -levels.high
    form = E8M0 if is_power else "float16"
    return _search(levels, anatomy.length, offset, negative, form, effort, anatomy.multipliers)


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
        tries = _tries(levels, length, offset, negative, effort, multipliers[1])
        neighbours += _neighbours(offset, form.epsilon, effort, multipliers[1])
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


def _tries(
    levels: Levels, length: int, offset: Offset, negative: bool, effort: Effort, multiplier: int
) -> Rows:
    half = (levels.high - levels.low) / 2 if levels.table is None else 8
    n = 12 if effort == "calibrated" else 6
    over = [0, *np.linspace(-min(half / 10, 5), 1.2, n), *([2, 3, 5, 8] if length > 64 else [])]
    tries: Rows = [(COVERING, half / (half + o), 0) for o in over]
    if negative:
        tries += [(MIRRORED, half / (half + o), 0) for o in over[::2]]
    if offset != "none":
        tries += [(COVERING, half / (half + o), s) for o in over[::2] for s in (-0.3, 0.3)]
    return [*tries, (BEST, 1, 0)]


def _neighbours(offset: Offset, epsilon: float, effort: Effort, multiplier: int) -> Rows:
    if multiplier:
        moves = (0, -1, 1) if offset == "free" else (0,)
        return [(step, move) for step in (0, -1, 1) for move in moves if step or move]
    return []
