"""Whether B's precision explains the error of a line.

B's own scales cannot be asked: floats have none, and a row of zeros is given a scale of 1. But
values that share a scale lie on one grid, so the least gap between them is at least their step.
"""

import numpy as np

from qtool.arrays import Array
from qtool.comparison.parts.lines import KEPT, WINDOW
from qtool.kernels.operands import Data

#: How many values may share a scale, along a line or across lines.
_GROUPS = (8, 16, 32, 64, 128, WINDOW)
_TILES = (128, WINDOW)
_LONGEST = 1 << 16


@np.errstate(all="ignore")
def is_rounding(a: Array, b: Array, line: int, window: slice) -> bool:
    """Whether some grouping of B shows a step, or a limit, that accounts for most of the error."""
    start = window.start - window.start % _LONGEST
    along = slice(line, line + 1), slice(start, min(start + _LONGEST, a.shape[1]))
    x, y = (side.values(along)[0].astype(np.float64) for side in (a, b))
    if _is_a_spike(x, y) or _is_a_drift(x, y):
        return True
    for size in (*(size for size in _GROUPS[1:] if size < y.size), y.size):
        groups = np.pad(y, (0, -y.size % size), "edge").reshape(-1, size)
        if _explains(x, y, *(np.repeat(each, size)[: y.size] for each in _grids(groups))):
            return True

    first = line - line % WINDOW
    patch = b.values((slice(first, min(first + WINDOW, a.shape[0])), window)).T
    x, y = (side[window.start - start : window.stop - start] for side in (x, y))
    at, patch = line - first, patch[: y.size]
    if any(_explains(x, y, *_grids(patch[:, at - at % n :][:, :n])) for n in _GROUPS):
        return True
    for size in _TILES:
        band = patch[:, at - at % size :][:, :size]
        tiles = np.pad(band, ((0, -y.size % size), (0, 0)), "edge").reshape(
            -1, size * band.shape[1]
        )
        if _explains(x, y, *(np.repeat(each, size)[: y.size] for each in _grids(tiles))):
            return True
    return False


def _is_a_spike(a: Data, b: Data) -> bool:
    """Whether the line is sound but for a few values, as at the outliers of activations."""
    errors, energies = np.nan_to_num(np.square([b - a, a]), nan=0, posinf=0)
    others = np.argsort(errors)[: -max(2, errors.size // 50)]
    rest = errors[others].sum()
    return errors.size >= 16 and bool(rest < min(errors.sum() / 20, energies[others].sum() / 4))


def _is_a_drift(a: Data, b: Data) -> bool:
    """Whether B follows A at a distance like A's own size, as a channel of float activations may.

    Values on a grid of 8 bits have no such excuse, since the distance is then many steps.
    """
    a, b = np.nan_to_num([a, b], posinf=0, neginf=0)
    is_fine = np.ptp(b) > 300 * _grids(b[None])[0].item()
    noise, offset = (b - a).var(), (b - a).mean()
    follows = ((a - a.mean()) * b).mean() > KEPT * a.var() and noise < a.var()
    return bool(is_fine and follows and noise < offset**2 < 2 * (a * a).mean())


def _grids(groups: Data) -> tuple[Data, Data, Data]:
    """Each row's least gap, lowest value and highest value. One value alone shows none of them."""
    ordered = np.sort(groups, axis=1)
    gaps = np.diff(ordered, axis=1)
    step = np.where(gaps > 0, gaps, np.inf).min(1, initial=np.inf)
    step[step == np.inf] = np.nan
    # Among a few values, too many are the lowest or the highest for that to be a limit.
    low, high = np.where((step > 0) & (groups.shape[1] > _GROUPS[0]), ordered.T[[0, -1]], np.nan)
    return step, low, high


def _explains(a: Data, b: Data, step: Data, low: Data, high: Data) -> bool:
    error = np.nan_to_num(np.abs(b - a), nan=0, posinf=0)
    is_clipped = ((b == high) & (a > b) & (b > 0)) | ((b == low) & (a < b) & (b < 0))
    is_explained = (error <= 1.01 * step) | is_clipped
    return bool((error[~is_explained] ** 2).sum() < 0.25 * (error**2).sum())
