"""How a quantized tensor uses its codes and scales."""

import math
from collections.abc import Iterator
from operator import add
from typing import NamedTuple

import numpy as np

from qtool import kernels
from qtool.arrays import Box
from qtool.arrays.boxes import touched
from qtool.errors import Finding, counted
from qtool.kernels.dtypes import NF4, integer_bits, integer_range
from qtool.kernels.operands import Blocking, Data, Piece, Scaling, Shape
from qtool.schemes.scaled import Scaled, one_block

_SAMPLE = 1 << 16  # codes of a piece that are enough to tell what share lies at a limit
_FEW = 64  # values that say nothing about a distribution
_SATURATED = 0.05  # the share of values, beyond each block's own extremes, that is too much
_PILE = 3  # times as many at a limit as at the code before it; honest MXFP8 comes to 2.5
_UNUSED = 8  # using one code in this many wastes three bits
_INT32_END = 2**31 - 128  # a bias is clipped here if that was done in float32
_SHUT = -100.0  # an additive mask's value is lower


class Usage(NamedTuple):
    """Levels are what codes stand for before the zero point and the scale apply."""

    low: float = math.inf  # the lowest level or zero point
    high: float = -math.inf
    sampled: int = 0
    live: int = 0  # sampled values other than 0
    #: How many of those lie at each of the three lowest or highest levels, from the outside in.
    lowest: tuple[int, ...] = (0, 0, 0)
    highest: tuple[int, ...] = (0, 0, 0)
    not_finite: str = ""  # the first such scale
    dead: str = ""  # the first scale of 0 under live codes
    least: float = math.inf  # of the sampled values other than 0
    most: float = -math.inf
    clipped: int = 0  # codes at the ends of int32

    def merged(self, other: "Usage") -> "Usage":
        return Usage(
            low=min(self.low, other.low),
            high=max(self.high, other.high),
            sampled=self.sampled + other.sampled,
            live=self.live + other.live,
            lowest=tuple(map(add, self.lowest, other.lowest)),
            highest=tuple(map(add, self.highest, other.highest)),
            not_finite=self.not_finite or other.not_finite,
            dead=self.dead or other.dead,
            least=min(self.least, other.least),
            most=max(self.most, other.most),
            clipped=self.clipped + other.clipped,
        )

    @property
    def is_mask(self) -> bool:
        """Whether there is one value besides 0, and it is 1 or shuts attention off."""
        return self.least == self.most and (abs(self.most - 1) < 0.01 or self.most < _SHUT)


def usage(scaled: Scaled, box: Box, piece: Piece, values: Data) -> Usage:
    """Of one piece, given both as stored and as decoded."""
    assert piece.scaling
    found = _scale_faults(scaled, box, piece, piece.scaling)
    if scaled.element == "int32":
        at_ends = (piece.data >= _INT32_END) | (piece.data <= -_INT32_END)
        return found._replace(clipped=int(np.count_nonzero(at_ends)))
    table = _table(scaled)
    levels = _levels(scaled)
    if not 8 <= len(levels) <= 1 << 16:  # 2-bit codes live at the limits, and biases far from them
        return found
    step = piece.data.size // _SAMPLE | 1  # odd, so as not to fall in step with the blocks
    reals = values.reshape(-1)[::step]
    live = reals != 0  # a zero point may be a limit, and zeros are not clipped
    sample, reals = piece.data.reshape(-1)[::step][live], reals[live]
    if reals.size:
        found = found._replace(least=reals.min().item(), most=reals.max().item())
    if table is None:
        parts = [part for part in (piece.data, piece.scaling.zero_point) if part is not None]
        zero = [0] if len(parts) == 1 else []
        extremes = [*zero, *(end.item() for part in parts for end in (part.min(), part.max()))]
    else:
        ranges = _whole_range(piece._replace(scaling=None))
        extremes = [ranges.low.item(), ranges.high.item()]
        sample = table.take(sample.view(np.uint8), mode="clip")
    return found._replace(
        low=min(extremes),
        high=max(extremes),
        sampled=live.size,
        live=sample.size,
        lowest=tuple(int(np.count_nonzero(sample == level)) for level in levels[:3]),
        highest=tuple(int(np.count_nonzero(sample == level)) for level in levels[::-1][:3]),
    )


def _whole_range(piece: Piece) -> kernels.BlockRanges:
    shape = piece.data.shape
    return kernels.ranges(piece, Blocking(one_block(shape), (0,) * len(shape)))


def _table(scaled: Scaled) -> Data | None:
    if scaled.table is not None or integer_bits(scaled.element):
        return scaled.table
    return kernels.code_values(scaled.element)


def _levels(scaled: Scaled) -> Data | range:
    """Every level, ascending. Integers wider than 16 bits are not of interest, so have none."""
    if (table := _table(scaled)) is not None:
        return np.unique(table[np.isfinite(table)])
    lowest, highest = integer_range(scaled.element)
    return range(lowest, highest + 1) if integer_bits(scaled.element) <= 16 else range(0)


def _scale_faults(scaled: Scaled, box: Box, piece: Piece, scaling: Scaling) -> Usage:
    scale, origin = scaling.scale, [part.start for part in touched(box, scaled.block_shape)[0]]

    def first(where: Data) -> str:
        if not where.any():
            return ""
        at = np.unravel_index(where.argmax(), where.shape)
        steps = zip(at, origin, scaled.block_shape, strict=True)
        corner = [int(index + start) * size for index, start, size in steps]
        name = "its scale" if scaled.scale.size == 1 else f"the scale of the block at {corner}"
        return f"{name} is {scale[at]:g}"

    found = Usage(not_finite=first(~np.isfinite(scale)))
    if scale.all():
        return found
    if scaled.element == NF4:  # bitsandbytes divides a block of zeros by 0, and stores code 0
        piece = Piece(piece.data, "uint8")
    probe = scaling._replace(scale=np.asarray(scale == 0, np.float32), bias=None)
    ranges = kernels.ranges(piece._replace(scaling=probe), scaling.blocking)
    return found._replace(dead=first(ranges.low != ranges.high))


def findings(scaled: Scaled, block_shape: Shape, found: Usage) -> Iterator[Finding]:
    if found.not_finite:
        yield Finding("bad_scale", "error", f"{found.not_finite}; a scale must be finite")
    if found.dead:
        message = f"{found.dead}, which erases the codes under it"
        yield Finding("zero_scale", "error", message)
    if found.clipped:
        message = (
            f"{counted(found.clipped, 'code')} of {scaled.size:,} stopped at the limits of int32, "
            "so the bias was clipped and its layer is wrong; its scale is the input's times the "
            "weights', so raise the weights' scale in those channels"
        )
        yield Finding("clipped_bias", "warning", message)
    if found.sampled < _FEW or not found.live or found.is_mask:
        return
    if share := _saturated_share(scaled.element, block_shape, found):
        message = (
            f"{share:.0%} of its values sit at the limits of {scaled.element}, so they were "
            "probably clipped; is the scale too small?"
        )
        yield Finding("saturated", "warning", message)
    levels = np.asarray(_levels(scaled))
    used = int(np.count_nonzero((levels >= found.low) & (levels <= found.high)))
    if used * _UNUSED < len(levels):
        message = (
            f"its codes lie between {found.low:g} and {found.high:g}, which is {used:,} of the "
            f"{len(levels):,} that {scaled.element} has; is the scale too large?"
        )
        yield Finding("unused_range", "warning", message)


def _saturated_share(element: str, block_shape: Shape, found: Usage) -> float:
    """The share of values at the limits, if they pile up there as only clipping makes them.

    Fitting puts one value of each block at a limit, and narrow types have many there anyway. So
    what counts is the excess over the former, where it dwarfs the neighbouring code.
    """
    fitted = found.sampled / math.prod(block_shape)
    lower, upper = found.lowest, found.highest
    if not lower[0]:  # symmetric encoders leave the lowest integer unused
        lower = lower[1:]
    piles = [limit for limit, inner, *_ in (lower, upper) if limit - fitted > _PILE * inner]
    # A norm's weights are nearly equal, so they may all round to the code of the largest.
    alike = len(block_shape) < 2 and (integer_bits(element) < 8 or found.live in piles)
    if alike or sum(piles) - fitted * len(piles) <= _SATURATED * found.sampled:
        return 0.0
    return sum(piles) / found.sampled
