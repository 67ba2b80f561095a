"""Lines of B that are A's own, in other places."""

from typing import NamedTuple

import numpy as np

from qtool.arrays import Array, Gathered, InMemory, pieces
from qtool.comparison.parts.lines import Outliers, runs_of
from qtool.kernels.operands import Data

#: Each line is set against each possible origin, so these bound the time and the memory.
_MOST_PAIRS = 1 << 28
_MOST_LINES = 1 << 15
_SCOUTS = 16
_SKETCH = 128
_BATCH = 512

#: Undoing a move must leave no more of its lines' error than this.
_LEFT = 0.2


class Moves(NamedTuple):
    lines: Data  # of B, ascending
    origins: Data  # where A has each
    error: float  # the squared error that undoing them removes


@np.errstate(all="ignore")
def find_moves(a: Array, b: Array, outliers: Outliers) -> Moves | None:
    """`a` and `b` have the lines as rows. Moves are found by a few values, and proved on all."""
    lines, window = outliers.lines, outliers.window
    window = slice(window.start, min(window.stop, window.start + _SKETCH))
    # A wrong line may be a copy of a sound one. Doubtful lines must have changed places.
    is_open = outliers.is_wrong.any() and lines.size * a.shape[0] <= _MOST_PAIRS
    pool = np.arange(a.shape[0]) if is_open else lines
    if lines.size > _MOST_LINES or lines.size * pool.size > _MOST_PAIRS:
        return None
    if lines.size > 8 * _SCOUTS:
        scouts = lines[:: lines.size // _SCOUTS]
        if np.mean(_origins(a, b, scouts, pool, window) != scouts) < 0.5:
            return None
    origins = _origins(a, b, lines, pool, window)
    has_moved = origins != lines
    errors = outliers.errors
    if not has_moved.any() or errors[outliers.is_wrong & ~has_moved].sum() > _LEFT * errors.sum():
        return None
    lines, origins, before = lines[has_moved], origins[has_moved], errors[has_moved].sum()
    if not outliers.is_wrong.any() and np.isin(origins, lines).mean() < 0.9:
        return None
    after = _squared_error(Gathered(a, 0, InMemory(origins)), Gathered(b, 0, InMemory(lines)))
    return Moves(lines, origins, float(before - after)) if after < _LEFT * before else None


def _origins(a: Array, b: Array, lines: Data, pool: Data, window: slice) -> Data:
    """For each line of B, the line of A that it is much nearer to than to its own, or else that."""
    wanted = _sketch(b, lines, window)
    own = _sketch(a, lines, window)
    best = np.minimum(((wanted - own) ** 2).sum(1), (wanted**2).sum(1)) * 0.4
    origins = lines.copy()
    for start in range(0, pool.size, _BATCH):
        offered = _sketch(a, pool[start : start + _BATCH], window)
        for at in range(0, lines.size, 4 * _BATCH):
            part = slice(at, at + 4 * _BATCH)
            nearest, distance = nearest_rows(wanted[part], offered)
            is_better = distance < best[part]
            best[part][is_better] = distance[is_better]
            origins[part][is_better] = pool[start + nearest[is_better]]
    return origins


def nearest_rows(wanted: Data, offered: Data) -> tuple[Data, Data]:
    """For each wanted row, which offered row is nearest, and the squared distance to it."""
    nearest = ((offered**2).sum(1) - 2 * wanted @ offered.T).argmin(1)
    return nearest, ((wanted - offered[nearest]) ** 2).sum(1)


def _sketch(array: Array, lines: Data, window: slice) -> Data:
    parts = [array.values((slice(run.start, run.stop), window)) for run in runs_of(lines)]
    sketch: Data = np.nan_to_num(np.concatenate(parts), posinf=0, neginf=0)
    return sketch


def _squared_error(a: Array, b: Array) -> float:
    errors = (b.values(box) - a.values(box) for box in pieces(a.shape))
    return sum(float(np.square(d[np.isfinite(d)]).sum(dtype=np.float64)) for d in errors)
