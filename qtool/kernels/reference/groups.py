"""The weighted search for groups' scales and offsets.

Groups are columns here. NumPy adds up a column from top to bottom, as a vector lane does in C.
"""

from typing import NamedTuple

import numpy as np

from qtool.kernels.groups import BEST, MIRRORED, GroupFit, GroupSearch, Levels
from qtool.kernels.operands import Data
from qtool.kernels.reference.scales import binade, storable

_TILE = 1 << 16  # values searched together, so that they stay in the cache
_F = np.float32
_FLOOR = _F(2.0**-20)


class _Groups(NamedTuple):
    """Values divided by `size`, less their `mean`: they are near `scale * (level - shift)`."""

    values: Data
    weights: Data
    size: Data
    mean: Data
    least: Data
    most: Data
    nonzero: Data


def clamp(values: Data, low: float, high: float) -> Data:
    """NaN gives `low`."""
    clamped: Data = np.fmin(np.fmax(values, _F(low)), _F(high))
    return clamped


def nearest_level(levels: Levels, quotient: Data) -> tuple[Data, Data | None]:
    """The nearest levels, and their places if they are in a table."""
    if (table := levels.table) is None:
        return np.rint(clamp(quotient, levels.low, levels.high)), None
    place = np.searchsorted((table[:-1] + table[1:]) * _F(0.5), np.fmax(quotient, -np.inf))
    return table[place], place


@np.errstate(all="ignore")
def fit_groups(values: Data, weights: Data, search: GroupSearch, fit: GroupFit) -> None:
    groups, length = search.groups, search.length
    blocks, weights = values.reshape(-1, groups, length), weights.reshape(-1, groups, length)
    step = max(_TILE // (groups * length), 16)
    for start in range(0, len(blocks), step):
        at = np.arange(start, min(start + step, len(blocks)))
        if at.size == 1:
            at = at.repeat(2)  # a lone column would be summed pairwise
        tiles = (
            np.moveaxis(part, -1, 0).copy() for part in (blocks[at], weights[at % len(weights)])
        )
        own = _normalised(search, *tiles)
        scale, shift = _explore(search, own)
        units = _block_units(search, own, scale, shift)
        for out, found in zip(
            fit, (*_settle(search, own, scale, shift, *units), *units), strict=True
        ):
            out.reshape(len(blocks), -1)[at] = found


def _normalised(search: GroupSearch, values: Data, columns: Data) -> _Groups:
    least, most = values.min(0), values.max(0)
    if search.offset != "free" or search.groups > 1:
        least, most = np.minimum(least, 0), np.maximum(most, 0)
    peak = np.maximum(np.abs(least), np.abs(most))
    size = clamp(binade(peak), 2.0**-100, 2.0**100)
    inverse = 1 / size
    top = np.maximum(peak * inverse, _FLOOR)
    values = values * inverse
    weights = (values * values * (_F(search.emphasis) / (top * top)) + 1) * columns
    mean = np.zeros_like(size)
    if search.offset == "free":
        mean = (weights * values).sum(0) / weights.sum(0)
    ends = least * inverse - mean, most * inverse - mean
    return _Groups(values - mean, weights, size, mean, *ends, peak > 0)


def _remainders(levels: Levels, own: _Groups, inverse: Data, shift: Data) -> tuple[Data, Data]:
    """What rounding leaves, and the same times the weights."""
    rest = own.values * inverse + shift
    rest -= nearest_level(levels, rest)[0]
    return rest, rest * own.weights


def _whole_shift(levels: Levels, shift: Data) -> Data:
    whole: Data = np.rint(clamp(shift, levels.low, levels.high))
    return whole


def _starts(search: GroupSearch, least: Data, most: Data) -> tuple[Data, Data]:
    """The scale of least magnitude that clips nothing, and the one of the other sign."""
    low, high = _F(search.levels.low), _F(search.levels.high)
    if search.offset != "none":
        spanning = np.maximum((most - least) / (high - low), _FLOOR)
        return spanning, spanning
    upright = np.maximum(np.maximum(most / high, least / low), _FLOOR)
    mirrored = np.maximum(np.maximum(-least / high, -most / low), _FLOOR)
    if not search.negative:
        return upright, upright
    smaller = mirrored < upright
    return np.where(smaller, -mirrored, upright), np.where(smaller, upright, -mirrored)


def _explore(search: GroupSearch, own: _Groups) -> tuple[Data, Data]:
    """The best scale and shift as if any could be stored. Each try is refitted to its levels."""
    levels, shifted = search.levels, search.offset != "none"
    starts, ends = _starts(search, own.least, own.most), own.least + own.most
    middle, zeros = _F(levels.low) + _F(levels.high), np.zeros_like(ends)
    weight, energy = own.weights.sum(0), (own.weights * own.values * own.values).sum(0)
    best, best_error = starts[0], np.full_like(ends, np.inf)
    best_shift = (middle - ends / best) * _F(0.5) if shifted else zeros
    for start, factor, move in search.candidates:
        scale = (best if start == BEST else starts[int(start == MIRRORED)]) * factor
        inverse, shift = 1 / scale, zeros
        if shifted:
            shift = (best_shift if start == BEST else (middle - ends * inverse) * _F(0.5)) + move
        if search.offset == "zero_point":
            shift = _whole_shift(levels, shift)
        # Sums over the remainders r keep their digits where sums over the levels would cancel.
        rest, weighted = _remainders(levels, own, inverse, shift)
        rr, ur = (weighted * rest).sum(0), (weighted * own.values).sum(0) * inverse
        if search.offset == "free":
            total = weighted.sum(0)
            drift = total / weight
            rr, shift = rr - total * drift, shift - drift
        uu = energy * inverse * inverse
        change = clamp((ur - rr) / np.fmax(uu - (ur + ur) + rr, _F(2.0**-60)), -0.25, 0.25)
        ratio = change + 1
        error = (change * (change * uu - (ur + ur) * ratio) + ratio * ratio * rr) * (scale * scale)
        better = error < best_error
        if shifted and search.groups > 1:  # with multipliers, an offset cannot be above 0
            better &= own.mean <= scale * ratio * shift
        best, best_shift = (
            np.where(better, scale * ratio, best),
            np.where(better, shift, best_shift),
        )
        best_error = np.where(better, error, best_error)
    return best, best_shift


def _block_units(search: GroupSearch, own: _Groups, scale: Data, shift: Data) -> tuple[Data, Data]:
    """What a block's multipliers count in: its extreme scale and offset get the last of them."""
    if search.groups == 1:
        return np.full_like(scale, search.unit), np.ones_like(scale)
    lowest, highest = map(_F, search.multipliers)
    scales = scale * own.size
    extreme = np.take_along_axis(scales, np.abs(scales).argmax(1)[:, None], 1)
    deepest = np.maximum((-(own.mean - scale * shift) * own.size).max(1, keepdims=True), 0) + 0
    unit = storable(extreme / (lowest or highest), search.format, np.ceil)
    return unit, -storable(deepest / highest, search.format, np.ceil)


def _settle(
    search: GroupSearch, own: _Groups, best: Data, best_shift: Data, unit: Data, offset_unit: Data
) -> tuple[Data, Data]:
    """Choose among the scales and offsets that can be stored."""

    def stored_near(exact: Data, step: np.float32) -> Data:
        if search.groups == 1:
            return storable(exact * step, search.format, np.rint)
        return clamp(np.rint(clamp(exact, *search.multipliers)) + step, *search.multipliers)

    exact, norm = best * own.size / unit, 1 / own.size
    found = found_offset = least = np.zeros_like(exact)
    for number, (step, move) in enumerate(search.neighbours):
        stored = stored_near(exact, step)
        scale = (stored * unit + 0) * norm
        scale = np.copysign(np.fmax(np.abs(scale), _F(2.0**-30)), scale)
        inverse = 1 / scale
        offset = shift = np.zeros_like(exact)
        if search.offset == "zero_point":
            offset = shift = _whole_shift(search.levels, best_shift + move)
        elif search.offset == "free":
            wanted = (own.mean - scale * best_shift) * own.size + 0
            offset = stored_near(wanted / offset_unit, move if search.groups > 1 else _F(1))
            shift = (own.mean - offset * offset_unit * norm) * inverse
        rest, weighted = _remainders(search.levels, own, inverse, shift)
        error = (weighted * rest).sum(0) * (scale * scale)
        better = (error < least) | (number == 0)
        found, found_offset = (
            np.where(better, stored, found),
            np.where(better, offset, found_offset),
        )
        least = np.where(better, error, least)
    return np.where(own.nonzero, found, _F(0)) + 0, np.where(own.nonzero, found_offset, _F(0)) + 0
