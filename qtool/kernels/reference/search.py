"""The search for each block's scale and zero point. `candidates` says what it tries.

Blocks are columns here. NumPy adds up a column from top to bottom, as a vector lane does in C.
Values are in units of the block's given scale, so that tiny and huge blocks are like any other.
"""

import numpy as np

from qtool.kernels.candidates import Search
from qtool.kernels.floats import binade
from qtool.kernels.operands import Data, Piece
from qtool.kernels.reference.encoding import round_whole
from qtool.kernels.reference.values import real_values

_TILE = 1 << 16  # values searched together, so that they stay in the cache
_HALF = np.float32(0.5)


@np.errstate(all="ignore")
def search(blocks: Piece, settings: Search, scale: Data, zero_point: Data) -> None:
    values = real_values(blocks)
    step = max(_TILE // values.shape[1], 16)
    for start in range(0, len(values), step):
        rows = np.arange(start, min(start + step, len(values)))
        if rows.size == 1:
            rows = rows.repeat(2)  # a lone column would be summed pairwise
        columns = np.ascontiguousarray(values[rows].T)
        given = scale[rows], zero_point[rows].astype(np.float32)
        found = _explore(columns / given[0], settings, *given)
        error, before = (_true_error(columns, settings, given[0], *each) for each in (found, given))
        better = error < before * np.float32(settings.margin)
        scale[rows[better]], zero_point[rows[better]] = found[0][better], found[1][better]


def _covering_scale(settings: Search, least: Data, most: Data, zero: Data) -> Data:
    """The scale of least magnitude that clips nothing."""
    if settings.fit_zero_point:
        return (most - least) / np.float32(settings.high - settings.low)
    above, below = np.maximum(settings.high - zero, _HALF), np.maximum(zero - settings.low, _HALF)
    upright = np.maximum(most / above, -least / below)
    mirrored = np.maximum(-least / above, most / below)
    return np.where(settings.negative & (mirrored < upright), -mirrored, upright)


def _explore(units: Data, settings: Search, unit: Data, given_zero: Data) -> tuple[Data, Data]:
    low, high = np.float32(settings.low), np.float32(settings.high)
    least, most = np.minimum(units.min(0), 0), np.maximum(units.max(0), 0)
    covering = _covering_scale(settings, least, most, given_zero) * unit
    best, best_zero, best_error = unit, given_zero, np.full_like(unit, np.inf)
    for refines, factor, shift in settings.candidates:
        scale = _storable((best if refines else covering) * factor, settings)
        inverse, ratio, zero = unit / scale, scale / unit, given_zero
        if settings.fit_zero_point:
            centred = (low + high - (least + most) * inverse) * _HALF
            zero = np.rint(np.clip(best_zero + shift if refines else centred, low, high))
        rest = units * inverse
        codes = np.minimum(np.maximum(rest, low - zero), high - zero)
        round_whole(codes, "to_zero" if settings.rounding == "to_zero" else "half_even")
        rest -= codes
        rr, rq, qq = (rest * rest).sum(0), (rest * codes).sum(0), (codes * codes).sum(0)
        # The least-squares scale for these codes, and the error that they would have with it.
        refit = _storable(scale * (1 + rq / np.maximum(qq, 1)), settings)
        change = refit / scale - 1
        error = (rr + change * (change * qq - (rq + rq))) * (ratio * ratio)
        better = error < best_error
        best, best_zero = np.where(better, refit, best), np.where(better, zero, best_zero)
        best_error = np.where(better, error, best_error)
    return best, best_zero


def _storable(scale: Data, settings: Search) -> Data:
    """The nearest scale that can be stored."""
    smallest = np.float32(settings.smallest)
    size = np.clip(np.abs(scale), smallest, np.float32(settings.largest))
    if settings.epsilon > 2.0**-23:
        step = np.maximum(binade(size) * np.float32(settings.epsilon), smallest)
        size = np.rint(size / step) * step
    signed: Data = np.copysign(size, scale)
    return signed


def _true_error(columns: Data, settings: Search, unit: Data, scale: Data, zero: Data) -> Data:
    """The squared error that encoding and decoding give, in units."""
    codes = np.clip(columns / scale, settings.low - zero, settings.high - zero)
    error = (round_whole(codes, settings.rounding) * scale - columns) / unit
    total: Data = (error * error).sum(0)
    return total
