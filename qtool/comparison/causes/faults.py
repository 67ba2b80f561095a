"""The table of faults, with the tests that tell each from honest error that resembles it."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np

from qtool.comparison.causes import fits
from qtool.comparison.causes.blocks import BlockSums
from qtool.comparison.causes.fits import Fit
from qtool.comparison.causes.geometry import GROUP_SIZES
from qtool.kernels.operands import Shape


def _always(*_: object) -> bool:
    return True


class Fault(NamedTuple):
    code: str
    fit: Callable[[BlockSums], Fit]
    #: The share of the error in its blocks that it may leave unexplained.
    limit: float
    #: Asked of the window before the fit, with the block that holds the worst element.
    is_possible: Callable[[BlockSums, Shape], bool] = _always
    #: Asked of the window after the fit.
    is_credible: Callable[[BlockSums, Fit], bool] = _always
    least_evidence: float = 14.0


def _is_whole(blocks: BlockSums, worst: Shape) -> bool:
    return blocks.is_whole


def _is_matrix(blocks: BlockSums, worst: Shape) -> bool:
    shape = blocks.sample.a.shape
    return blocks.is_whole and len(shape) > 1 and min(shape[-2:]) >= 8


def _has_jump(blocks: BlockSums, worst: Shape) -> bool:
    """Whether the value raised most has passed the one lowered most, over half the range."""
    sample = blocks.sample
    a, b, d = (values[blocks.members(worst)] for values in (sample.a, sample.b, sample.d))
    up, down = d.argmax(), d.argmin()
    return bool(b.flat[up] > b.flat[down] and d.flat[up] - d.flat[down] > np.ptp(a) / 2)


def _overshoots(blocks: BlockSums, worst: Shape) -> bool:
    """Whether the worst element is at B's limit, and A further out than MX types may cut."""
    b, d = blocks.sample.b[blocks.members(worst)], blocks.sample.d[blocks.members(worst)]
    at = np.abs(d).argmax()
    outward = b if d.flat[at] < 0 else -b
    if b.size < 16 or outward.flat[at] != outward.max():
        return False
    levels = np.unique(outward)
    top = levels[min(np.searchsorted(levels, 0.6 * levels[-1]), levels.size - 2) :]
    return bool(abs(d.flat[at]) > 2.1 * np.diff(top).min(initial=np.inf))


def _has_zeros(blocks: BlockSums, worst: Shape) -> bool:
    return not blocks.bb[worst]


def _share_left(blocks: BlockSums, fit: Fit) -> float:
    return float(fit.misfit[fit.chosen].sum() / blocks.dd[fit.chosen].sum())


def _is_not_truncation(blocks: BlockSums, fit: Fit) -> bool:
    """Rounding toward zero shrinks values as a fault might, but never makes one larger."""
    a, b = np.abs(blocks.sample.a), np.abs(blocks.sample.b)
    # Whatever was truncated may since have been rounded to bfloat16.
    larger = blocks.sum(b > a * (1 + 2.0**-8))[fit.chosen].sum()
    return bool(larger > 0.01 * blocks.count[fit.chosen].sum())


def _is_within_a_step(blocks: BlockSums) -> bool:
    step = blocks.sample.step
    return step is not None and bool(np.abs(blocks.sample.d / step).max() <= 0.9999)


def _may_be_trained(blocks: BlockSums) -> bool:
    """Whether B is a float norm or bias. Training grows and shrinks those as a whole."""
    shape = blocks.sample.shape
    return blocks.sample.codes is None and max(shape) == prod(shape)


def _are_outliers(blocks: BlockSums, fit: Fit) -> bool:
    """Whether a value or two hold each block's energy. Any value is some multiple of another."""
    counts = blocks.bb**2 / blocks.sum(blocks.sample.terms.bb**2)
    return bool(np.median(counts[fit.chosen]) < min(2.2, blocks.count.max() / 4))


def _is_beyond_drift(blocks: BlockSums, fit: Fit) -> bool:
    """Two honest errors are factors too.

    An imatrix can bend a group's scale, by up to a half, to make its one weighty value exact.
    And where tokens are alike, a rounded weight makes each output a little larger or smaller.
    """
    factors = fit.amount[fit.chosen]
    sizes = zip(blocks.block_shape, blocks.sample.shape, strict=True)
    are_groups = any(prod(blocks.block_shape) == size < length for size, length in sizes)
    if are_groups and np.median(np.abs(factors - 1)) < 0.45 and fit.chosen.mean() < 0.4:
        return False
    is_slight = blocks.dd[fit.chosen].sum() < 0.005 * blocks.aa[fit.chosen].sum()
    return not (is_slight and blocks.sample.codes is None and factors.min() < 1 < factors.max())


def _is_factor(blocks: BlockSums, fit: Fit) -> bool:
    factors = fit.amount[fit.chosen]
    is_gross = np.median(np.abs(np.log(np.abs(factors)))) > 0.5 or (factors < 0).all()
    if not is_gross and _are_outliers(blocks, fit):
        return False
    if not _is_beyond_drift(blocks, fit):
        return False
    if _is_within_a_step(blocks):
        return _is_not_truncation(blocks, fit)
    # Of the usual block, since one clipped outlier may hold nearly all the error.
    if np.median((fit.misfit / blocks.dd)[fit.chosen]) < 0.04 or (factors < 0).all():
        return True
    if _may_be_trained(blocks) and np.median(np.abs(factors - 1)) < 0.25:
        return False
    return _is_not_truncation(blocks, fit)


def _is_crossed(blocks: BlockSums, fit: Fit) -> bool:
    """Where rows are alike, as a layer's outputs are, so many factors halve any slight error."""
    is_slight = blocks.dd.sum() < 0.01 * blocks.aa_centred.sum()
    return not (is_slight and _share_left(blocks, fit) > 0.1) and _is_not_truncation(blocks, fit)


def _leaves_rounding(blocks: BlockSums, fit: Fit) -> bool:
    """Whether what remains is uniform noise. Training, which also shrinks weights, leaves tails.

    The squared mean over the mean square of its size is 3/4, and 2/pi for a normal distribution.
    """
    if _may_be_trained(blocks):
        return False
    left = np.abs(blocks.sample.b / fit.amount.item() - blocks.sample.a)
    flatness = [0.0]
    for axis in {0, left.ndim - 1} if left.ndim > 1 else [0]:
        lines = np.moveaxis(left, axis, -1).reshape(-1)
        runs = lines[: lines.size // 32 * 32].reshape(-1, 32)
        ratios = runs.mean(1) ** 2 / (runs * runs).mean(1)
        if (ratios := ratios[np.isfinite(ratios)]).size:
            flatness.append(ratios.mean() - 0.1 / ratios.size**0.5)
    return bool(max(flatness) > 0.69) and _is_not_truncation(blocks, fit)


def offset_in_gaps(blocks: BlockSums, fit: Fit) -> float:
    """The typical offset of a float B, in the steps that its values show. NaN if they show none."""
    ratios = []
    chosen = np.argwhere(fit.chosen)
    for block in map(tuple, chosen[:: -(-len(chosen) // 15)]):
        values = blocks.sample.b[blocks.members(block)]
        # Far from zero, a float format spaces values evenly by itself.
        is_near_zero = np.abs(values).min() < np.ptp(values) / 2
        ratios.append(abs(fit.amount[block]) / blocks.gap(block) if is_near_zero else np.inf)
    typical = float(np.median(ratios))
    return typical if typical < np.inf else np.nan


def is_one_step(blocks: BlockSums, fit: Fit) -> bool:
    """Whether what remains is rounding noise of just the offset's size, as a step would leave."""
    if blocks.count[fit.chosen].sum() < max(128, blocks.count.sum() / 2):
        return False  # a few blocks can look so by chance
    left = np.abs(blocks.sample.d / blocks.spread(fit.amount) - 1)
    largest = blocks.reduce(np.maximum, left)[fit.chosen]
    return bool(np.median(largest) > 0.4 and largest.max() < 0.7)


def _is_zero_point(blocks: BlockSums, fit: Fit) -> bool:
    """Training shifts values too, so a slight shift must be a step or two of a quantized B."""
    if blocks.sample.step is not None:
        return not _is_within_a_step(blocks) or _is_not_truncation(blocks, fit)
    is_gross = blocks.dd[fit.chosen].sum() > 0.003 * blocks.aa[fit.chosen].sum()
    if is_gross and _share_left(blocks, fit) < 0.02:
        return True
    if _may_be_trained(blocks):  # then only a grid of 8 bits or fewer over all of it will do
        largest = np.abs(blocks.sample.b).max()
        if not (blocks.is_whole and blocks.gap((0,) * blocks.dd.ndim) > largest / 300):
            return False
    # Activations of like tokens err alike, and so by an offset per channel, but of either sign.
    is_one_way = abs(np.sign(fit.amount[fit.chosen]).mean()) > 0.8
    is_steps = is_one_way and 0.7 < offset_in_gaps(blocks, fit) < 2.5
    is_steps = is_steps and _is_not_truncation(blocks, fit)
    return is_steps or is_one_step(blocks, fit)


def _is_not_rounded_away(blocks: BlockSums, fit: Fit) -> bool:
    """Small values round to zero beside large ones. Then no neighbour as small has survived."""
    sample = blocks.sample
    worst = tuple(map(int, np.unravel_index(sample.terms.abs_d.argmax(), sample.a.shape)))
    neighbourhoods = [sample.b]
    for axis, at in enumerate(worst):
        line = np.moveaxis(sample.b, axis, -1)[worst[:axis] + worst[axis + 1 :]]
        neighbourhoods += [line, *(line[at - at % size :][:size] for size in GROUP_SIZES)]
    smallest = (np.abs(values[values != 0]).min(initial=np.inf) for values in neighbourhoods)
    return not any(abs(sample.a[worst]) < value < np.inf for value in smallest)


def _is_clipping(blocks: BlockSums, fit: Fit) -> bool:
    """Values between the limits are right, and those beyond were cut to a level or by a lot."""
    sample = blocks.sample
    at_limit, clipped = fits.clipped_values(blocks)
    if not sample.terms.dd[~at_limit].sum() < sample.terms.aa[~at_limit].sum() / 10:
        return False
    ends = sample.b[clipped]
    is_level = ends.size > np.unique(ends).size + 1
    return is_level or bool((sample.terms.abs_d > np.abs(sample.b) / 4)[clipped].any())


FACTOR = Fault("wrong_scale", fits.factor, limit=0.3, is_credible=_is_factor)
SLIGHT_FACTOR = Fault(
    "wrong_scale",
    fits.slight_factor,
    limit=0.85,
    is_possible=_is_whole,
    is_credible=_leaves_rounding,
    least_evidence=20.0,
)
OFFSET = Fault("wrong_zero_point", fits.offset, limit=0.5, is_credible=_is_zero_point)
WRAP = Fault("wrong_signedness", fits.wrap, limit=0.15, is_possible=_has_jump)
CROSSED = Fault(
    "wrong_scale",
    fits.crossed_factors,
    limit=0.5,
    is_possible=_is_matrix,
    is_credible=_is_crossed,
    least_evidence=100.0,
)
FACTOR_AND_OFFSET = Fault(
    "wrong_scale", fits.factor_and_offset, limit=0.1, is_credible=_is_beyond_drift
)
ZEROS = Fault(
    "all_zero", fits.zeros, limit=1.0, is_possible=_has_zeros, is_credible=_is_not_rounded_away
)
CLIP = Fault(
    "clipped",
    fits.clip,
    limit=0.4,
    is_possible=_overshoots,
    is_credible=_is_clipping,
    least_evidence=0.0,
)

#: Of faults that explain an error about equally well, the earlier is the simpler explanation.
FAULTS = (FACTOR, SLIGHT_FACTOR, OFFSET, WRAP, CROSSED, FACTOR_AND_OFFSET, ZEROS, CLIP)

#: What may remain to be undone once B's values are in the right order. An order that is nearly
#: right leaves much less error too, so here the limit is a share of A's own variation.
MOVED = Fault("", fits.as_it_is, limit=0.05, is_possible=_is_whole)
CODES_MOVED = Fault("", fits.rescaled, limit=0.05, least_evidence=40.0)
