"""One explanation of an error, and the account of what undoing it achieves."""

from dataclasses import dataclass, fields
from math import inf
from typing import NamedTuple

import numpy as np

from qtool.comparison.causes.blocks import BlockSums
from qtool.comparison.causes.faults import ZEROS, Fault
from qtool.comparison.causes.fits import Fit
from qtool.comparison.causes.orders import Order
from qtool.kernels.operands import Shape


@dataclass
class FaultSums:
    """Sums over the blocks seen so far. Those named `faulty` cover only the blocks chosen."""

    values: float = 0.0
    signal: float = 0.0
    variation: float = 0.0  # the signal about its mean
    before: float = 0.0
    after: float = 0.0
    faulty_values: float = 0.0
    faulty_signal: float = 0.0
    faulty_before: float = 0.0
    faulty_after: float = 0.0
    misfit: float = 0.0
    evidence: float = 0.0
    amounts: float = 0.0  # each block's amount times its values
    has_worst: float = 0.0
    low: float = inf  # of the amounts
    high: float = -inf

    @classmethod
    def of(cls, blocks: BlockSums, fit: Fit, worst: Shape) -> "FaultSums":
        chosen, holder = fit.chosen, blocks.holding(worst)
        values, signal = blocks.count.sum(), blocks.aa.sum()
        return cls(
            values=values,
            signal=signal,
            variation=signal - blocks.a.sum() ** 2 / max(values, 1),
            before=blocks.dd.sum(),
            after=np.where(chosen, fit.residual, blocks.dd).sum(),
            faulty_values=blocks.count[chosen].sum(),
            faulty_signal=blocks.aa[chosen].sum(),
            faulty_before=blocks.dd[chosen].sum(),
            faulty_after=fit.residual[chosen].sum(),
            misfit=fit.misfit[chosen].sum(),
            evidence=fit.evidence[chosen].sum(),
            amounts=(fit.amount * blocks.count)[chosen].sum(),
            has_worst=holder is not None and chosen[holder],
            low=np.fmin.reduce(fit.amount[chosen], initial=inf),
            high=np.fmax.reduce(fit.amount[chosen], initial=-inf),
        )

    def add(self, other: "FaultSums") -> None:
        low, high = min(self.low, other.low), max(self.high, other.high)
        for field in fields(self):
            setattr(self, field.name, getattr(self, field.name) + getattr(other, field.name))
        self.low, self.high = low, high


class Hypothesis(NamedTuple):
    """A fault at one granularity, perhaps after putting B in another order."""

    fault: Fault
    block_shape: Shape
    order: Order | None = None
    hint: str = ""  # what the window showed of how the fault came about

    def explains(self, tally: FaultSums, error: float) -> bool:
        """Whether undoing it removes the error; `error` is that of B as it stands."""
        if not tally.evidence > self.fault.least_evidence:
            return False
        if self.order:
            is_better = tally.after <= max(0.0, min(0.45 * tally.variation, 0.35 * error))
            return is_better and tally.misfit <= max(0.0, self.fault.limit * tally.variation)
        if not tally.misfit <= self.fault.limit * tally.faulty_before:
            return False
        is_most = tally.faulty_before > 0.7 * tally.before
        if is_most and tally.faulty_values > 0.4 * tally.values and self.fault is not ZEROS:
            return tally.after < 0.5 * tally.signal
        return (is_most or bool(tally.has_worst)) and self._stands_out(tally)

    def _stands_out(self, tally: FaultSums) -> bool:
        """A fault in a few blocks must be plain, since some of many blocks look odd by chance."""
        others, error = tally.values - tally.faulty_values, tally.before - tally.faulty_before
        if self.fault is ZEROS and 0 < others < 0.02 * tally.values:
            return False  # a few outliers may have taken the whole range
        signal = tally.signal - tally.faulty_signal
        joins_the_rest = tally.faulty_after * signal <= 4 * error * tally.faulty_signal
        return (
            tally.faulty_after < (0.2 if joins_the_rest else 0.05) * tally.faulty_before
            and tally.faulty_before * others >= 4 * error * tally.faulty_values
            and tally.faulty_before * signal >= 7 * error * tally.faulty_signal
            and tally.after < 0.2 * tally.signal
        )
