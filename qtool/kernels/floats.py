"""The floating-point formats: their limits, and the value of each code."""

from functools import cache
from typing import NamedTuple

import numpy as np

from qtool.kernels.dtypes import E8M0, FLOAT4, FLOAT8, NF4
from qtool.kernels.operands import Data

#: Formats whose codes are looked up in `code_values`.
TABULATED = frozenset((*FLOAT8, FLOAT4, E8M0, NF4))


class FloatFormat(NamedTuple):
    """A binary format. One that uses the sign bit alone for NaN has no negative zero."""

    mantissa_bits: int
    min_exponent: int  # of a normal number
    largest: float
    sign_bit: int = 0
    nan_code: int = 0

    def ceiling(self, saturate: bool) -> float:
        """The highest magnitude to encode. One step past `largest` is the code for overflow."""
        if saturate or not self.nan_code:
            return self.largest
        return self.largest + 2.0 ** (int(self.largest).bit_length() - 1 - self.mantissa_bits)


class ScaleFormat(NamedTuple):
    """The positive values of a format."""

    smallest: float
    largest: float
    epsilon: float  # the step between values from 1 to 2


FORMATS = {
    "float64": FloatFormat(52, -1022, (2 - 2.0**-52) * 2.0**1023),
    "float32": FloatFormat(23, -126, (2 - 2.0**-23) * 2.0**127),
    "bfloat16": FloatFormat(7, -126, (2 - 2.0**-7) * 2.0**127),
    "float16": FloatFormat(10, -14, 65504.0),
    "float8_e4m3fn": FloatFormat(3, -6, 448.0, 0x80, 0x7F),
    "float8_e5m2": FloatFormat(2, -14, 57344.0, 0x80, 0x7E),
    "float8_e4m3fnuz": FloatFormat(3, -7, 240.0, 0x80, 0x80),
    "float8_e5m2fnuz": FloatFormat(2, -15, 57344.0, 0x80, 0x80),
    FLOAT4: FloatFormat(1, 0, 6.0, 0x8),
    E8M0: FloatFormat(0, -127, 2.0**127),
}

# The quantiles of QLoRA's NormalFloat, as the float32 values that bitsandbytes stores.
_NF4_VALUES = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip


def _format(dtype: str) -> FloatFormat:
    if dtype not in FORMATS:
        raise ValueError(f"{dtype} is not a floating-point format")
    return FORMATS[dtype]


def largest(dtype: str) -> float:
    """The largest finite value of a float format or nf4."""
    return 1.0 if dtype == NF4 else _format(dtype).largest


@cache
def code_values(dtype: str) -> Data:
    """The float32 value of every code of a small float, e8m0 or nf4. Read-only."""
    if dtype not in TABULATED:
        raise ValueError(f"{dtype} has no table of values")
    if dtype == NF4:
        table = np.array(_NF4_VALUES, np.float32)
    elif dtype == E8M0:
        table = np.append(np.ldexp(1.0, np.arange(-127, 128)), np.nan).astype(np.float32)
    else:
        table = _signed_values(dtype).astype(np.float32)
    table.flags.writeable = False
    return table


def _signed_values(dtype: str) -> Data:
    form = FORMATS[dtype]
    exponent, fraction = np.divmod(np.arange(form.sign_bit), 1 << form.mantissa_bits)
    significand = fraction + (exponent > 0) * (1 << form.mantissa_bits)
    magnitude = np.ldexp(significand * scale_format(dtype).smallest, np.maximum(exponent - 1, 0))
    values = np.concatenate([magnitude, -magnitude])
    values[np.abs(values) > form.largest] = np.nan
    if form.nan_code:
        values[form.nan_code] = np.nan
    if dtype == "float8_e5m2":
        values[[0x7C, 0xFC]] = np.inf, -np.inf
    return values


@cache
def nf4_thresholds() -> Data:
    """The 15 midpoints between nf4's values. A code is the number of these that lie below."""
    values = code_values(NF4)
    midpoints: Data = (values[:-1] + values[1:]) / np.float32(2)
    return midpoints


@cache
def scale_format(dtype: str) -> ScaleFormat:
    """What rounding a scale to `dtype` needs to know."""
    form = _format(dtype)
    return ScaleFormat(
        2.0 ** (form.min_exponent - form.mantissa_bits), form.largest, 2.0**-form.mantissa_bits
    )
