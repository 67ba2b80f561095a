"""Each fault as a model of the error: where it applies, how large it is, and what it leaves.

Callers silence NumPy's warnings. A block with nothing to fit gets NaN, which fails every test.
"""

from typing import NamedTuple

import numpy as np

from qtool.comparison.causes.blocks import BlockSums
from qtool.kernels.operands import Data

#: Evidence is the negative logarithm of the chance that noise would fit as well. One block among
#: millions needs this much to be singled out.
_SINGLED_OUT = 20.0

#: Float32 itself leaves this share of the energy unexplained.
_EXACT = 1e-14


class Fit(NamedTuple):
    """One entry per block."""

    chosen: Data  # whether the block has the fault
    residual: Data  # its squared error once the fault is undone
    misfit: Data  # the squared error that the fault does not account for, in the terms of `dd`
    evidence: Data
    amount: Data  # the factor, offset, jump or limit


def _evidence(blocks: BlockSums, unexplained: Data, parameters: int) -> Data:
    """A few large errors can fit anything, so blocks count as large as their error is spread."""
    spread_over = blocks.abs_d**2 / blocks.dd
    evidence: Data = (spread_over - parameters) / 2 * -np.log(np.maximum(unexplained, _EXACT))
    return evidence


def _chosen(blocks: BlockSums, eligible: Data, misfit: Data, evidence: Data) -> Data:
    """Where most blocks show a fault they vouch for each other; else each must prove its own."""
    likely: Data = eligible & (misfit < 0.6 * blocks.dd)
    if blocks.count[likely].sum() > 0.6 * blocks.count[blocks.aa > 0].sum():
        return likely
    proven: Data = likely & (misfit < 0.25 * blocks.dd) & (evidence > _SINGLED_OUT)
    return proven


def _unlikeness(aa: Data, bb: Data, ab: Data) -> Data:
    """One minus the squared correlation."""
    unlike: Data = np.maximum(1 - ab / aa * ab / bb, _EXACT)
    return unlike


def _centred_unlikeness(blocks: BlockSums) -> Data:
    varies = (blocks.aa_centred > 1e-12 * blocks.aa) & (blocks.bb_centred > 1e-12 * blocks.bb)
    return np.where(varies, _unlikeness(blocks.aa_centred, blocks.bb_centred, blocks.ab_centred), 1)


def _small_sample(blocks: BlockSums, parameters: int) -> Data:
    """Fitted parameters soak up some noise too; this factor puts it back."""
    factor: Data = blocks.count / np.maximum(blocks.count - parameters, 1e-9)
    return factor


def _is_notable(blocks: BlockSums, factors: Data) -> Data:
    """255/256 is as slight as rounding a scale to bfloat16: only steps can tell them apart."""
    notable: Data = np.abs(factors - 1) > (0.006 if blocks.sample.step is None else 0.003)
    return notable


def factor(blocks: BlockSums) -> Fit:
    """`b = amount * a`."""
    amount = blocks.ab / blocks.aa
    unlike = _unlikeness(blocks.aa, blocks.bb, blocks.ab) * _small_sample(blocks, 1)
    misfit = np.minimum(blocks.aa, blocks.bb) * unlike
    # Values that are all near one number are multiples of each other whatever their origin,
    # so B must follow A's ups and downs, and do so better than an offset would.
    strangeness = _centred_unlikeness(blocks)
    by_offset = blocks.dd - (blocks.b - blocks.a) ** 2 / blocks.count
    eligible = (misfit < 0.8 * by_offset) | (amount < 0.6) | (amount > 1.8)
    if blocks.is_whole and abs(np.log(np.abs(amount)).item()) > 0.6 and unlike.item() < 1e-3:
        strangeness = unlike
    eligible &= (strangeness < 0.5) & _is_notable(blocks, amount)
    evidence = _evidence(blocks, np.maximum(misfit / blocks.dd, strangeness), 1)
    chosen = _chosen(blocks, eligible, misfit, evidence)
    return Fit(chosen, blocks.aa * unlike, misfit, evidence, amount)


def slight_factor(blocks: BlockSums) -> Fit:
    """A factor, such as 127/128, whose error is no larger than that of rounding."""
    fit = factor(blocks)
    misfit = np.maximum(blocks.aa, blocks.bb) * _unlikeness(blocks.aa, blocks.bb, blocks.ab)
    chosen = (misfit < 0.9 * blocks.dd) & _is_notable(blocks, fit.amount)
    chosen &= _centred_unlikeness(blocks) < 0.5
    return Fit(chosen, fit.residual, misfit, _evidence(blocks, misfit / blocks.dd, 1), fit.amount)


def factor_and_offset(blocks: BlockSums) -> Fit:
    """`b = amount * a + offset`, as for codes that have lost both their parameters."""
    amount = blocks.ab_centred / blocks.aa_centred
    unlike = _centred_unlikeness(blocks) * _small_sample(blocks, 2)
    misfit = np.minimum(blocks.aa_centred, blocks.bb_centred) * unlike
    evidence = _evidence(blocks, np.maximum(misfit / blocks.dd, unlike), 2)
    eligible = (unlike < 0.3) & (np.abs(amount - 1) > 0.5) & (blocks.count >= 8)
    chosen = _chosen(blocks, eligible, misfit, evidence)
    return Fit(chosen, blocks.aa_centred * unlike, misfit, evidence, amount)


def crossed_factors(blocks: BlockSums) -> Fit:
    """`b = a * row factor * column factor`. The two are found in turn, by matching energies."""
    sample = blocks.sample
    aa, bb = sample.terms.aa, sample.terms.bb
    rows, columns = aa.sum(-1, keepdims=True), aa.sum(-2, keepdims=True)
    by_column = np.ones_like(columns)
    for _ in range(4):
        by_row = np.nan_to_num(rows / (bb * by_column).sum(-1, keepdims=True), posinf=0)
        by_column = np.nan_to_num(columns / (bb * by_row).sum(-2, keepdims=True), posinf=0)
    left = np.abs(sample.b * np.sqrt(by_row) * np.sqrt(by_column) - sample.a)
    residual = blocks.sum(left * left)
    residual *= _small_sample(blocks, by_row.size + by_column.size)
    evidence = _evidence(blocks, residual / np.minimum(blocks.dd, blocks.aa_centred), 1)
    by_offsets = min(sample.d.var(axis).mean() for axis in (-1, -2)) * sample.d.size
    chosen = (residual < 0.7 * by_offsets) & (residual < 0.4 * blocks.aa_centred)
    # Factors that have only bent to a few outliers, or a few lines, do nothing for the rest.
    chosen &= left.sum() < 0.8 * blocks.abs_d
    chosen &= np.median(left) <= 0.85 * np.median(sample.terms.abs_d)
    return Fit(chosen, residual, residual, evidence, np.ones_like(residual))


def offset(blocks: BlockSums) -> Fit:
    """`b = a + amount`, in steps if B has them."""
    step = blocks.sample.step
    if step is None:
        pull, weight = blocks.b - blocks.a, blocks.count
    else:
        pull, weight = blocks.sum(blocks.sample.d * step), blocks.sum(step * step)
    amount = pull / weight
    residual = np.maximum(blocks.dd - pull * amount, _EXACT * blocks.dd) * _small_sample(blocks, 1)
    eligible = residual < 0.6 * blocks.aa_centred
    if step is not None:
        eligible &= np.abs(amount) > 0.7
    evidence = _evidence(blocks, residual / np.minimum(blocks.dd, blocks.aa_centred), 1)
    return Fit(_chosen(blocks, eligible, residual, evidence), residual, residual, evidence, amount)


def wrap(blocks: BlockSums) -> Fit:
    """A's low values are raised by `amount` against its high ones, and so overtake them.

    That is what reading the top bit of a code with the other sign does, whatever the zero point.
    """
    sample = blocks.sample
    step = 1.0 if sample.step is None else sample.step
    a, d = sample.a / step, sample.d / step
    middle = (blocks.reduce(np.maximum, d) + blocks.reduce(np.minimum, d)) / 2
    raised = d > blocks.spread(middle)
    count = blocks.sum(raised)

    def means(values: Data) -> tuple[Data, Data]:
        part = blocks.sum(values * raised)
        return part / count, (blocks.sum(values) - part) / (blocks.count - count)

    (d_up, d_down), (a_up, a_down) = means(d), means(a)
    levels = np.where(raised, blocks.spread(d_up), blocks.spread(d_down))
    residual = blocks.sum(((d - levels) * step) ** 2) * _small_sample(blocks, 2)
    overlap = blocks.reduce(np.maximum, np.where(raised, a, -np.inf))
    overlap -= blocks.reduce(np.minimum, np.where(raised, np.inf, a))
    span = blocks.reduce(np.maximum, a) - blocks.reduce(np.minimum, a)
    eligible = (a_up + d_up > a_down + d_down) & (overlap < span / 4) & (d_up - d_down > span / 2)
    eligible &= (residual < 0.45 * blocks.aa_centred) & (blocks.count >= 8)
    evidence = _evidence(blocks, residual / blocks.dd, 1)
    chosen = _chosen(blocks, eligible, residual, evidence)
    return Fit(chosen, residual, residual, evidence, d_up - d_down)


def clipped_values(blocks: BlockSums) -> tuple[Data, Data]:
    """The elements at B's limits, and those of them whose A lies further out than rounding goes."""
    b, d, dd = blocks.sample.b, blocks.sample.d, blocks.sample.terms.dd
    top = b == blocks.spread(blocks.reduce(np.maximum, b))
    bottom = b == blocks.spread(blocks.reduce(np.minimum, b))
    inside = ~(top | bottom)
    noise = blocks.sum(dd * inside) / blocks.sum(inside)
    return ~inside, (top & (d < 0) | bottom & (d > 0)) & (dd > blocks.spread(4 * noise))


def clip(blocks: BlockSums) -> Fit:
    """`b = clip(a)`, where `amount` is a limit that values went beyond.

    A fitted scale clips on purpose, until a wider range would add as much rounding error as it
    saves. The evidence is by how much that balance is missed.
    """
    b, clipped = blocks.sample.b, clipped_values(blocks)[1]
    residual = blocks.sum(blocks.sample.terms.dd * ~clipped)
    half_range = (blocks.reduce(np.maximum, b) - blocks.reduce(np.minimum, b)) / 2
    saving = half_range * blocks.sum(blocks.sample.terms.abs_d * clipped)
    limit = blocks.reduce(np.fmax, np.where(clipped, np.abs(b), np.nan))
    return Fit(np.ones(limit.shape, bool), residual, residual, saving - 4 * residual, limit)


def zeros(blocks: BlockSums) -> Fit:
    """`b = 0`."""
    nothing = np.zeros_like(blocks.dd)
    return Fit((blocks.bb == 0) & (blocks.aa > 0), nothing, nothing, blocks.count, nothing)


def as_it_is(blocks: BlockSums) -> Fit:
    """`b = a`, for a B that has been put in another order.

    Rounding, however coarse, adds its error to B's energy or takes it away. The rest is misfit.
    """
    misfit = (blocks.dd - np.abs(blocks.aa - blocks.bb)) / 2
    return _everywhere(blocks, blocks.dd, 0)._replace(misfit=misfit)


def rescaled(blocks: BlockSums) -> Fit:
    """`b = a` but for each block's parameters: codes were moved, and their scales were not."""
    residual = blocks.aa_centred * _centred_unlikeness(blocks) * _small_sample(blocks, 2)
    return _everywhere(blocks, np.minimum(residual, blocks.dd), 2)


def _everywhere(blocks: BlockSums, residual: Data, parameters: int) -> Fit:
    unexplained = np.where(residual > 0, residual / blocks.aa_centred, 0).clip(_EXACT, 1)
    evidence = np.maximum(blocks.count - 1 - parameters, 0) / 2 * -np.log(unexplained)
    return Fit(np.ones(residual.shape, bool), residual, residual, evidence, np.ones_like(residual))
