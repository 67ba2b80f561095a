"""Statistics and histograms of values, summed in float64 a piece at a time."""

import math
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from qtool.arrays import Array, Box
from qtool.inspection.scan import Scan, numbers
from qtool.kernels.operands import Data
from qtool.results.records import Record, finite
from qtool.schemes.tensor import Tensor

_STRIP = 1 << 15  # values whose float64 copy stays in the cache


class ValueSummary(NamedTuple):
    """All but the last two fields describe the finite values."""

    size: int = 0
    low: float = math.inf
    high: float = -math.inf
    mean: float = 0.0
    deviations: float = 0.0  # the sum of squared distances from the mean
    zeros: int = 0
    nans: int = 0
    infinities: int = 0

    def merged(self, other: "ValueSummary") -> "ValueSummary":
        """Chan's update, which unlike a sum of squares keeps a small spread about a large mean."""
        size, shift = self.size + other.size, other.mean - self.mean
        weight = other.size / size if size else 0.0
        return ValueSummary(
            size,
            min(self.low, other.low),
            max(self.high, other.high),
            self.mean + shift * weight,
            self.deviations + other.deviations + self.size * weight * shift * shift,
            self.zeros + other.zeros,
            self.nans + other.nans,
            self.infinities + other.infinities,
        )

    def record(self) -> Record:
        return Record(
            min=self.low if self.size else None,
            max=self.high if self.size else None,
            mean=finite(self.mean) if self.size else None,
            std=finite(math.sqrt(self.deviations / self.size)) if self.size else None,
            zeros=self.zeros,
            nans=self.nans,
            infinities=self.infinities,
        )


def summary_scan(tensor: Tensor) -> Scan[ValueSummary]:
    return Scan(tensor, _of_piece, ValueSummary.merged, ValueSummary())


def pooled(entries: Iterable[Record]) -> Record:
    """The statistics of several tensors taken together, from those of each."""

    def restored(entry: Record) -> ValueSummary:
        counts = entry.zeros, entry.nans, entry.infinities
        if entry.min is None:
            return ValueSummary(0, math.inf, -math.inf, 0.0, 0.0, *counts)
        size = math.prod(entry.shape) - entry.nans - entry.infinities
        mean, std = (math.nan if n is None else n for n in (entry.mean, entry.std))
        return ValueSummary(size, entry.min, entry.max, mean, std * std * size, *counts)

    return reduce(ValueSummary.merged, map(restored, entries), ValueSummary()).record()


def _strips(values: Data) -> Iterator[Data]:
    flat = values.reshape(-1)
    return (flat[start : start + _STRIP] for start in range(0, flat.size, _STRIP))


def _of_piece(array: Array, box: Box) -> ValueSummary:
    return reduce(ValueSummary.merged, map(_of_strip, _strips(numbers(array, box))), ValueSummary())


@np.errstate(all="ignore")
def _of_strip(values: Data) -> ValueSummary:
    if not values.size:
        return ValueSummary()
    low, high = values.min().item(), values.max().item()
    if not (math.isfinite(low) and math.isfinite(high)):
        rest, nans = values[np.isfinite(values)], int(np.count_nonzero(np.isnan(values)))
        return _of_strip(rest)._replace(nans=nans, infinities=values.size - rest.size - nans)
    wide = values.astype(np.float64)
    mean = float(np.einsum("i->", wide)) / wide.size
    wide -= mean
    deviations = float(np.einsum("i,i", wide, wide))  # np.dot would start BLAS's own threads
    return ValueSummary(wide.size, low, high, mean, deviations, int(np.count_nonzero(values == 0)))


@np.errstate(all="ignore")
def bin_counts(values: Data, low: float, high: float, bins: int) -> Data:
    """Finite values in equal bins from `low` to `high`. Those beyond count in the end bins."""
    counts = np.zeros(bins, np.int64)
    half_span = high / 2 - low / 2 or 1.0  # the whole span of float64 would overflow
    for strip in _strips(values):
        places = (strip[np.isfinite(strip)].astype(np.float64) / 2 - low / 2) / half_span * bins
        counts += np.bincount(np.clip(places, 0, bins - 1).astype(np.intp), minlength=bins)
    return counts
