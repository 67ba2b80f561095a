"""The search for the points and multipliers of codebook types.

Blocks are columns here, and values are counted in their block's unit. The search for a point keeps
its key in the low bits of its float32 error, so one minimum of integers finds both.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from qtool.kernels.codebooks import (
    BEST,
    BLOCK,
    SHIFT,
    VECTOR,
    Codebook,
    CodebookFit,
    CodebookSearch,
    key_of,
)
from qtool.kernels.floats import scale_format
from qtool.kernels.operands import Data
from qtool.kernels.reference.groups import clamp
from qtool.kernels.reference.scales import storable

_TILE = 512  # blocks searched together, so that their tables stay in the cache
_F = np.float32


class _Rounding(NamedTuple):
    """One way to round a vector or a group, in each block."""

    cost: Data  # [blocks]
    points: Data  # [points, blocks]
    decoded: Data  # [values, blocks]


@np.errstate(all="ignore")
def fit_codebook(
    values: Data, weights: Data, search: CodebookSearch, shares: Data | None, fit: CodebookFit
) -> None:
    blocks, weights = values.reshape(-1, BLOCK), weights.reshape(2, -1, BLOCK)
    for start in range(0, len(blocks), _TILE):
        at = np.arange(start, min(start + _TILE, len(blocks)))
        own_weights, size_weights = weights[:, at % weights.shape[1]].swapaxes(1, 2).copy()
        found = _fit_blocks(search, blocks[at].T.copy(), own_weights, size_weights, shares)
        for out, part in zip(fit, found, strict=True):
            out.reshape(len(blocks), -1)[at] = part.T


def _fit_blocks(
    search: CodebookSearch, values: Data, weights: Data, size_weights: Data, shares: Data | None
) -> CodebookFit:
    groups = [slice(at, at + search.length) for at in range(0, BLOCK, search.length)]
    largest = np.max([_guess(search, values[own], size_weights[own]) for own in groups], 0)
    float16 = scale_format("float16")
    unit = storable(largest / _F(search.top_multiplier), float16, np.rint)
    unit = np.where(largest > _F(float16.smallest), unit, _F(0))
    values = np.where(unit != 0, values / unit, _F(0))
    targets, points, steps = values.copy(), [], []
    for own in groups:
        guess = _guess(search, targets[own], size_weights[own])
        own_shares = None if shares is None else shares[own, own]
        step, best = _best_try(search, guess, values[own], targets[own], weights[own], own_shares)
        points.append(best.points)
        steps.append(step)
        if shares is not None:
            _pass_on(values[own] - best.decoded, shares[own.stop :, own], targets[own.stop :])
    return CodebookFit(np.concatenate(points), np.stack(steps), unit[None])


def _pass_on(errors: Data, shares: Data, targets: Data) -> None:
    for error, share in zip(errors, shares.T, strict=True):
        targets += share[:, None] * error


def _summed(terms: Data) -> Data:
    """From top to bottom, as a vector lane does in C."""
    total: Data = reduce(np.add, terms)
    return total


def _guess(search: CodebookSearch, values: Data, size_weights: Data) -> Data:
    size = np.sqrt(_summed(values * values * size_weights))
    guess: Data = size + np.abs(values).max(0) * _F(search.peak_share)
    return guess


def _better(new: _Rounding, old: _Rounding | None) -> tuple[Data, _Rounding]:
    """Where the new rounding costs less, and the cheaper of the two in each block."""
    if old is None:
        return np.ones(len(new.cost), bool), new
    is_better = new.cost < old.cost
    return is_better, _Rounding(
        *(np.where(is_better, *pair) for pair in zip(new, old, strict=True))
    )


def _best_try(
    search: CodebookSearch,
    guess: Data,
    values: Data,
    targets: Data,
    weights: Data,
    shares: Data | None,
) -> tuple[Data, _Rounding]:
    """The step of the best multiplier for one group, and its rounding."""
    last = search.multipliers - 1
    best_step = first = np.rint(clamp((guess - 1) * _F(0.5), 0, last))
    shift_choices: list[tuple[float, ...]] = [(0,)]
    if search.signs == "group_shift":
        shift_choices = [(SHIFT,), (-SHIFT,)]
    elif search.signs == "vector_shift":
        shift_choices = [(SHIFT, -SHIFT)]
    best = None
    for start, move in search.tries:
        step = clamp((best_step if start == BEST else first) + move, 0, last)
        for shifts in shift_choices:
            own_targets, parts = targets.copy(), []
            for at in range(0, search.length, VECTOR):
                own, part = slice(at, at + VECTOR), None
                for shift in shifts:
                    new = _rounded(search, own_targets[own], weights[own], 2 * step + 1, shift)
                    _, part = _better(new, part)
                assert part
                parts.append(part)
                if shares is not None:
                    later = slice(own.stop, None)
                    _pass_on(values[own] - part.decoded, shares[later, own], own_targets[later])
            costs, points, decoded = map(np.vstack, zip(*parts, strict=True))
            is_better, best = _better(_Rounding(_summed(costs), points, decoded), best)
            best_step = np.where(is_better, step, best_step)
    assert best
    return best_step, best


def _rounded(
    search: CodebookSearch, targets: Data, weights: Data, multiplier: Data, shift: float
) -> _Rounding:
    """One vector at one multiplier."""
    codebook, width = search.codebook, search.codebook.width
    is_negative = np.zeros(targets.shape, bool) if shift else targets < 0
    if search.signs == "even":
        places = np.arange(VECTOR, dtype=np.int32)[:, None]
        cheapest = ((np.abs(targets) * weights).view(np.int32) & ~7 | places).min(0) & 7
        is_negative ^= (places == cheapest) & np.logical_xor.reduce(is_negative)
    wanted = np.where(is_negative, -targets, targets) * (1 / multiplier) - _F(shift)
    points, levels = [], []
    for own in (slice(at, at + width) for at in range(0, VECTOR, width)):
        key = _nearest(codebook, wanted[own], weights[own])
        flags = (is_negative[own] << np.arange(width)[:, None]).sum(0) | (shift < 0)
        points.append(key | flags << 16)
        bits = 16 // width
        levels.append(codebook.levels[key >> np.arange(width)[::-1, None] * bits & (1 << bits) - 1])
    decoded = (np.vstack(levels) + _F(shift)) * multiplier
    decoded = np.where(is_negative, -decoded, decoded)
    errors = targets - decoded
    return _Rounding(_summed(errors * errors * weights), np.stack(points), decoded)


def _nearest(codebook: Codebook, wanted: Data, weights: Data) -> Data:
    """The key of the point with the least weighted squared error."""
    count, half = (3, 4) if codebook.width == 8 else (8, 2)

    def pair_sums(tables: Data) -> Data:
        """Joins neighbouring tables of errors `[tables, entries, blocks]`."""
        sums = tables[::2, :, None] + tables[1::2, None]
        return sums.reshape(len(sums), -1, sums.shape[-1])

    errors = wanted[:, None] - codebook.levels[:count, None]
    tables = errors * errors * weights[:, None]
    while len(tables) > 2:
        tables = pair_sums(tables)
    numbers = np.indices((count,) * half).reshape(half, -1).T
    keys = (key_of(np.pad(numbers, ((0, 0), (half, 0))))[:, None]).astype(np.int32)
    seconds = tables[1].view(np.int32) & ~0xFF | keys
    used, ends = np.flatnonzero(codebook.counts), codebook.counts.cumsum(dtype=np.intp)
    runs = np.split(codebook.second_halves, ends[used[:-1]])
    best = np.stack([seconds[run].min(0) for run in runs])
    totals = (tables[0][used] + best.view(np.float32)).view(np.int32)
    nearest: Data = (totals & ~0xFFFF | keys[used] << 8 | best & 0xFF).min(0) & 0xFFFF
    return nearest
