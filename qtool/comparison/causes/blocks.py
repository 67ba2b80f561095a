"""A box of both tensors in memory, and its sums over blocks."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from qtool.arrays import Array, Box
from qtool.arrays.boxes import touched
from qtool.comparison.steps import has_even_steps
from qtool.kernels.grid import block_starts, blocks_touched, spread
from qtool.kernels.operands import Data, Shape
from qtool.schemes.scaled import Scaled


class Terms(NamedTuple):
    """What each element adds to the sums from which faults are fitted. `aa` is `a * a`."""

    finite: Data  # 1 where both sides are finite
    a: Data
    b: Data
    abs_d: Data
    aa: Data
    bb: Data
    ab: Data
    dd: Data


class Sample:
    """The values `a`, `b` and `d = b - a` in float64, and 0 wherever either side is not finite."""

    def __init__(self, a: Array, b: Array, box: Box, codes: Scaled | None = None) -> None:
        self.box = box
        self.shape = a.shape  # of the tensors
        x, y = a.values(box), b.values(box)
        both = np.isfinite(x) & np.isfinite(y)
        self.a, self.b = (np.where(both, side, 0).astype(np.float64) for side in (x, y))
        self.d = self.b - self.a
        #: All the terms as one array, so that one reduction sums them over blocks.
        self.stacked = np.empty((len(Terms._fields), *x.shape))
        self.terms = terms = Terms(*(self.stacked[at, ...] for at in range(len(self.stacked))))
        terms.finite[...], terms.a[...], terms.b[...] = both, self.a, self.b
        np.abs(self.d, out=terms.abs_d)
        np.square(self.a, out=terms.aa)
        np.square(self.b, out=terms.bb)
        np.multiply(self.a, self.b, out=terms.ab)
        np.square(self.d, out=terms.dd)
        self.codes = codes

    @cached_property
    def scale(self) -> Data | None:
        """B's scale at each element, if B has any."""
        if self.codes is None:
            return None
        blocking, scale = self.codes.scaling(self.box)[:2]
        scale = np.where(np.isfinite(scale) & (scale != 0), scale, 1).astype(np.float64)
        return np.broadcast_to(spread(scale, self.a.shape, blocking), self.a.shape)

    @property
    def step(self) -> Data | None:
        """The scale, where it is also the distance between codes."""
        return self.scale if has_even_steps(self.codes) else None


class BlockSums:
    """A sample divided into blocks. Each sum has one entry per block; `aa` is that of `a * a`."""

    def __init__(self, sample: Sample, block_shape: Shape) -> None:
        self.sample = sample
        self.block_shape = block_shape
        self.is_whole = block_shape == sample.shape
        self.box, self._blocking = touched(sample.box, block_shape)
        self._grid = blocks_touched(sample.a.shape, self._blocking)
        sums = Terms(*self.reduce(np.add, sample.stacked))
        self.count, self.a, self.b, self.abs_d = sums.finite, sums.a, sums.b, sums.abs_d
        self.aa, self.bb, self.ab, self.dd = sums.aa, sums.bb, sums.ab, sums.dd
        n = np.maximum(self.count, 1)
        #: The same sums about each block's mean.
        self.aa_centred = np.maximum(self.aa - self.a * self.a / n, 0)
        self.bb_centred = np.maximum(self.bb - self.b * self.b / n, 0)
        self.ab_centred = self.ab - self.a * self.b / n

    def reduce(self, operation: np.ufunc, values: Data) -> Data:
        """Reduce each block of the trailing axes."""
        for axis, (block, offset) in enumerate(zip(*self._blocking, strict=True), -len(self._grid)):
            size, count = values.shape[axis], self._grid[axis]
            if count == 1:
                values = operation.reduce(values, axis, keepdims=True)
            elif axis < -1 and size == count * block > count:  # reduceat is slow down columns
                split = (*values.shape[:axis], count, block, *values.shape[axis + 1 :])
                values = operation.reduce(values.reshape(split), axis)
            elif count < size:
                values = operation.reduceat(values, block_starts(size, block, offset), axis)
        return values

    def sum(self, values: Data) -> Data:
        return self.reduce(np.add, np.asarray(values, np.float64))

    def spread(self, per_block: Data) -> Data:
        return spread(per_block, self.sample.a.shape, self._blocking)

    def holding(self, index: Shape) -> Shape | None:
        """The block with an element of the tensor, if the sample has that element."""
        if not all(p.start <= i < p.stop for i, p in zip(index, self.sample.box, strict=True)):
            return None
        triples = zip(index, self.block_shape, self.box, strict=True)
        return tuple(i // size - part.start for i, size, part in triples)

    def members(self, block: Shape) -> Box:
        """Where one block lies in the sample."""
        triples = zip(block, *self._blocking, strict=True)
        return tuple(slice(max(0, i * size - at), (i + 1) * size - at) for i, size, at in triples)

    def gap(self, block: Shape) -> float:
        """The least distance between B's values in a block: its step, if B was once quantized."""
        gaps = np.diff(np.unique(self.sample.b[self.members(block)]))
        return float(gaps.min()) if gaps.size else np.nan
