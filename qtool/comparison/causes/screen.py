"""Whether a tensor's error could have a cause, decided without reading anything more."""

import math

import numpy as np

from qtool import kernels
from qtool.arrays import Box
from qtool.arrays.boxes import touched
from qtool.comparison.causes.geometry import tile_at
from qtool.kernels.operands import Data, ErrorSums, Piece, Scaling, Shape

_PATCH = 1024

#: Rounding to the nearest code errs by half a step; a scale that was rounded adds a little.
_HONEST_STEPS = 0.55


def is_suspect(sums: ErrorSums, steps: float | None, a: Piece, b: Piece, index: Shape) -> bool:
    """`a` and `b` hold the worst element at `index`, and `steps` is its error in B's steps.

    A wrong yes costs a few milliseconds, so each test here leans that way.
    """
    count, aa, bb, ab, dd = sums.finite, sums.aa, sums.bb, sums.ab, sums.dd
    # Rounding leaves a factor of 1 between ab/aa and bb/ab, whether or not it shrinks values.
    pull = max(ab - aa, ab - bb)
    is_scaled = pull > dd / 4 and pull * pull > min(16 / count, 0.8) * aa * dd
    if steps is not None and steps <= _HONEST_STEPS:
        return is_scaled and dd > aa / 2
    if is_scaled:
        return True
    if sums.max_d <= max(_half_ulp(a, index), _half_ulp(b, index)):
        return False
    is_gross, is_sparse = dd > aa / 3, sums.abs_d * sums.abs_d < count * dd / 4
    if is_gross or is_sparse:
        return True
    box = tile_at(a.data.shape, index, _PATCH)
    return _has_pattern(_values(a, box), _values(b, box))


def is_unlike(sums: ErrorSums, steps: float | None, a: Piece, b: Piece, index: Shape) -> bool:
    """Whether B may be some other tensor. Vectors are cheap to try, and alike by nature."""
    if steps is not None and steps <= _HONEST_STEPS:
        return False
    if sums.max_d <= max(_half_ulp(a, index), _half_ulp(b, index)):
        return False
    # Rounding adds its error to B's energy, or takes it away. Other values leave the energy alone.
    is_replaced = sums.dd > 2 * abs(sums.aa - sums.bb)
    return is_replaced or sums.dd > sums.aa / 2 or max(a.data.shape) == a.data.size


def _half_ulp(piece: Piece, index: Shape) -> float:
    """The most that rounding to a 16-bit float can have changed one value."""
    if piece.dtype == "bfloat16":
        exponent = (piece.data.item(*index) >> 7 & 0xFF) - 127
        return math.ldexp(1, exponent - 8)
    if piece.dtype == "float16":
        return math.ldexp(1, max(math.frexp(piece.data.item(*index) or 1e-9)[1], -13) - 12)
    return 0.0


def _values(piece: Piece, box: Box) -> Data:
    data, dtype, scaling, table = piece
    if data.size > _PATCH:
        data = data[box]
        if scaling:
            (block_shape, offset), scale, zero_point, bias = scaling
            moved = [slice(p.start + at, p.stop + at) for p, at in zip(box, offset, strict=True)]
            blocks, blocking = touched(tuple(moved), block_shape)
            others = (None if p is None else p[blocks] for p in (zero_point, bias))
            scaling = Scaling(blocking, scale[blocks], *others)
    return kernels.decode(Piece(data, dtype, scaling, table))[0].astype(np.float64)


@np.errstate(all="ignore")
def _has_pattern(a: Data, b: Data) -> bool:
    """Whether an offset or a factor for each line of a patch accounts for more than chance does."""
    d = b - a
    aa, dd = np.square(a).sum(), np.square(d).sum()
    if not dd < (aa - a.sum() ** 2 / a.size) / 2:  # also if something is not finite
        return True
    # A line is a run along the last axis, or all that shares one index of some axis.
    all_but_one = [tuple(k for k in range(a.ndim) if k != axis) for axis in range(a.ndim)]
    terms = d, d * a, a * a
    for axes in dict.fromkeys([(a.ndim - 1,), *filter(None, all_but_one)]):
        offsets, pulls, energies = (term.sum(axes).reshape(-1) for term in terms)
        length = a.size // offsets.size
        by_factor = (pulls * pulls / (energies + 1e-300)).sum()
        if max((offsets * offsets).sum() / length, by_factor) > (0.12 + 2.5 / length) * dd:
            return True
    return False
