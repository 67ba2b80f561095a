"""The arithmetic once more, one value at a time, in exact fractions where rounding matters."""

import math
from fractions import Fraction

import numpy as np

from qtool.kernels.dtypes import integer_range

#: Mantissa bits, lowest normal exponent and highest exponent.
FORMATS = {"float32": (23, -126, 127), "float16": (10, -14, 15), "bfloat16": (7, -126, 127)}


def round_to(value, dtype="float32"):
    """The nearest value of a float format, ties to even, as a Python float."""
    if value == 0 or not math.isfinite(value):
        return float(value)
    bits, lowest, highest = FORMATS[dtype]
    size = abs(Fraction(value))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, lowest) - bits)
    size = round(size / step) * step
    return math.copysign(math.inf if size >= 2 ** (highest + 1) else size, value)


def encode(value, scale, zero_point, dtype, rounding):
    quotient = round_to(Fraction(value) / Fraction(scale))
    whole = {
        "half_even": round,
        "half_away": lambda x: int(x + (Fraction(1, 2) if x > 0 else -Fraction(1, 2))),
        "to_zero": int,
    }[rounding](Fraction(quotient))
    low, high = integer_range(dtype)
    return min(max(whole + zero_point, low), high)


def block_of(index, blocking):
    return tuple((i + offset) // block for i, block, offset in zip(index, *blocking, strict=True))


def as_floats(data, dtype):
    """What `decode` gave, as float64."""
    if dtype == "bfloat16":
        data = (data.astype(np.uint32) << 16).view(np.float32)
    return data.astype(np.float64)


def assert_equal_floats(actual, expected):
    """Equal to the bit, except that any NaN equals any other."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    np.testing.assert_array_equal(actual, expected)
    number = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[number]), np.signbit(expected[number]))
