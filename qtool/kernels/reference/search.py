"""The search for each block's scale and zero point. `candidates` says what it tries.

Blocks are columns here. NumPy adds up a column from top to bottom, as a vector lane does in C.
Values are in units of the block's given scale, so that tiny and huge blocks are like any other.
"""

import numpy as np

from qtool.kernels.candidates import ScaleSearch
from qtool.kernels.operands import Data, Piece
from qtool.kernels.reference.encoding import round_whole
from qtool.kernels.reference.scales import storable
from qtool.kernels.reference.values import real_values

_TILE = 1 << 16  # values searched together, so that they stay in the cache
_HALF = np.float32(0.5)


@np.errstate(all="ignore")
def search(blocks: Piece, settings: ScaleSearch, scale: Data, zero_point: Data) -> None:
    values = real_values(blocks)
    step = max(_TILE // values.shape[1], 16)
    for start in range(0, len(values), step):
        rows = np.arange(start, min(start + step, len(values)))
        if rows.size == 1:
            rows = rows.repeat(2)  # a lone column would be summed pairwise
        columns = np.ascontiguousarray(values[rows].T)
        given = scale[rows], zero_point[rows].astype(np.float32)
        found = _explore(columns / given[0], settings, *given)
        weight = 1 / np.maximum(np.abs(given[0]), np.finfo(np.float32).tiny)
        error, before = (_true_error(columns, settings, weight, *each) for each in (found, given))
        better = error < before * np.float32(settings.margin)
        scale[rows[better]], zero_point[rows[better]] = found[0][better], found[1][better]


def _covering_scale(settings: ScaleSearch, least: Data, most: Data, zero: Data) -> Data:
    """The scale of least magnitude that clips nothing."""
    if settings.fit_zero_point:
        spanning: Data = (most - least) / np.float32(settings.high - settings.low)
        return spanning
    above, below = np.maximum(settings.high - zero, _HALF), np.maximum(zero - settings.low, _HALF)
    upright = np.maximum(most / above, -least / below)
    mirrored = np.maximum(-least / above, most / below)
    covering: Data = np.where(settings.negative & (mirrored < upright), -mirrored, upright)
    return covering


def _explore(units: Data, settings: ScaleSearch, unit: Data, given_zero: Data) -> tuple[Data, Data]:
    low, high = np.float32(settings.low), np.float32(settings.high)
    least, most = np.minimum(units.min(0), 0), np.maximum(units.max(0), 0)
    covering = _covering_scale(settings, least, most, given_zero) * unit
    energy = (units * units).sum(0)
    best, best_zero, best_error = unit, given_zero, np.full_like(unit, np.inf)
    for pair in settings.candidates:
        start, start_zero = best, best_zero
        for refines, factor, shift in pair:
            scale = storable((start if refines else covering) * factor, settings.format, np.rint)
            inverse, zero = unit / scale, given_zero
            if settings.fit_zero_point:
                centred = (low + high - (least + most) * inverse) * _HALF
                zero = np.rint(np.clip(start_zero + shift if refines else centred, low, high))
            scale, error = _refit(units, energy, settings, scale, inverse, zero)
            better = error < best_error
            best, best_zero = np.where(better, scale, best), np.where(better, zero, best_zero)
            best_error = np.where(better, error, best_error)
    return best, best_zero


def _refit(
    units: Data, energy: Data, settings: ScaleSearch, scale: Data, inverse: Data, zero: Data
) -> tuple[Data, Data]:
    """The least-squares scale for a candidate's codes, and the error that they have with it."""
    rest = units * inverse
    codes = np.minimum(np.maximum(rest, settings.low - zero), settings.high - zero)
    rest -= round_whole(codes, "to_zero" if settings.rounding == "to_zero" else "half_even")
    # Sums over the remainders r keep their digits where sums over the values would cancel.
    rr, rq = (rest * rest).sum(0), (rest * codes).sum(0)
    square, twice = inverse * inverse, rq + rq
    qq = np.fmax(energy * square - twice - rr, 1)
    fitted = storable(scale * (1 + rq / qq), settings.format, np.rint)
    change = fitted / scale - 1
    return fitted, (rr + change * (change * qq - twice)) / square


def _true_error(
    columns: Data, settings: ScaleSearch, weight: Data, scale: Data, zero: Data
) -> Data:
    """The squared error that encoding and decoding give, weighted to stay within float32."""
    codes = np.clip(columns / scale, settings.low - zero, settings.high - zero)
    error = (round_whole(codes, settings.rounding) * scale - columns) * weight
    total: Data = (error * error).sum(0)
    return total
