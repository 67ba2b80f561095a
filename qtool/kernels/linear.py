"""A formula in whole numbers for adding or subtracting 8-bit codes, proved on all their pairs."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from qtool.kernels.dtypes import CARRIERS, integer_bits, integer_range
from qtool.kernels.operands import Binary, Blocking, Data, Piece, Rounding, Scaling

#: A proof waits until its parameters have served this many values, on which it would have paid.
WORTH_PROVING = 1 << 24

_MIDDLE = np.arange(-128, 128)
_Encode = Callable[[Binary, str, Scaling, Rounding, bool, bool, Data], object]


class Linear(NamedTuple):
    """`(a * x + b * y + constant) >> shift` is how far a result is above the lowest code.

    `a` and `b` are the operands' codes, less 128 if unsigned. `x` and `y` have 24 bits.
    """

    x: int
    y: int
    constant: int
    shift: int


class _Affine(NamedTuple):
    dtype: str
    scale: float
    zero_point: int

    def scaling(self) -> Scaling:
        scale = np.full((1, 1), self.scale, np.float32)
        zero_point = np.full((1, 1), self.zero_point, np.int32)
        return Scaling(Blocking((256, 256), (0, 0)), scale, zero_point)


def formula_for(
    source: Binary, result: Piece, rounding: Rounding, encode: _Encode
) -> Linear | None:
    """One that gives the codes that `encode` does, if there is one and it is worth looking for."""
    operation, a, b = source
    if operation not in ("add", "sub") or a.dtype != b.dtype or a.data.size != b.data.size:
        return None
    first, second, last = _affine(a), _affine(b), _affine(result)
    if not (first and second and last):
        return None
    case = _cases(operation, rounding, encode, first, second, last)
    case.served += result.data.size
    return case.formula if case.served >= WORTH_PROVING else None


def _affine(piece: Piece) -> _Affine | None:
    """None unless it has one-byte integer codes under a single ordinary scale."""
    _, dtype, scaling, table = piece
    if not 0 < integer_bits(dtype) <= 8 or table is not None or scaling is None:
        return None
    _, scale, zero_point, bias = scaling
    if scale.size != 1 or bias is not None or not 1e-12 < abs(scale.item()) < 1e12:
        return None
    return _Affine(dtype, scale.item(), 0 if zero_point is None else zero_point.item())


class _Case:
    def __init__(
        self, operation: str, rounding: Rounding, encode: _Encode, *affines: _Affine
    ) -> None:
        self.operation, self.rounding, self.encode = operation, rounding, encode
        self.affines, self.served = affines, 0

    @cached_property
    def formula(self) -> Linear | None:
        a, b, result = self.affines
        middle, (low, high) = 128 * a.dtype.startswith("u"), integer_range(result.dtype)
        codes = np.meshgrid(*[(_MIDDLE + middle).astype(CARRIERS[a.dtype])] * 2, indexing="ij")
        pieces = Piece(codes[0], a.dtype, a.scaling()), Piece(codes[1], b.dtype, b.scaling())
        source, truth = Binary(self.operation, *pieces), np.empty((256, 256), CARRIERS[result[0]])
        self.encode(source, result.dtype, result.scaling(), self.rounding, True, False, truth)
        x, y = a.scale / result.scale, b.scale / result.scale * (-1) ** (self.operation == "sub")
        constant = (middle - a.zero_point) * x + (middle - b.zero_point) * y + result.zero_point
        return _proved(truth.astype(np.int64) - low, high - low, x, y, constant - low + 0.5)


_cases = lru_cache(64)(_Case)


def _proved(truth: Data, top: int, x: float, y: float, constant: float) -> Linear | None:
    """One near the given real formula that gives `truth` once it is clamped to 0..`top`.

    There is none where many results are ties, since those do not all round the same way.
    """
    reach = abs(constant) + 128 * (abs(x) + abs(y))
    if not reach < 1 << 14:
        return None
    shift = 31 - int(max(reach, 256 * abs(x), 256 * abs(y)) + 2).bit_length()
    # The sum, less the constant, must lie from `least` to `most`.
    least, most = truth << shift, ((truth + 1) << shift) - 1
    least[truth == 0], most[truth == top] = -(1 << 40), 1 << 40
    nearest = [round(factor * (1 << shift)) for factor in (x, y)]
    sums = np.add.outer(_MIDDLE * nearest[0], _MIDDLE * nearest[1])
    low, high = least - sums, most - sums
    # Only pairs that are close to a tie can decide among factors that are close to these.
    steps, slack = sorted(range(-4, 5), key=abs), 16 * 255
    (a, b), (c, d) = np.nonzero(low >= low.max() - slack), np.nonzero(high <= high.min() + slack)
    low, high = low[a, b], high[c, d]
    for more_x, more_y in product(steps, repeat=2):
        found = int((low - _MIDDLE[a] * more_x - _MIDDLE[b] * more_y).max())
        if found <= (high - _MIDDLE[c] * more_x - _MIDDLE[d] * more_y).min():
            formula = Linear(nearest[0] + more_x, nearest[1] + more_y, found, shift)
            return formula if _gives(formula, top, truth) else None
    return None


def _gives(formula: Linear, top: int, truth: Data) -> bool:
    """The proof: every pair, with sums that wrap around as they do in C."""
    x, y, constant, shift = formula
    sums = np.add.outer(_MIDDLE * x, _MIDDLE * y) + constant
    fits = max(abs(x), abs(y)) < 1 << 23 and abs(constant) < 1 << 31
    return fits and np.array_equal((sums.astype(np.int32) >> shift).clip(0, top), truth)
