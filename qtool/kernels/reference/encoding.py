"""From real values to codes."""

import numpy as np

from qtool.kernels.dtypes import NF4, integer_bits, integer_range
from qtool.kernels.floats import FORMATS, FloatFormat, nf4_thresholds
from qtool.kernels.grid import spread
from qtool.kernels.operands import Data, Operand, Piece, Rounding, Scaling
from qtool.kernels.reference.scales import binade
from qtool.kernels.reference.statistics import signal_and_noise
from qtool.kernels.reference.values import real_values

# Adding 0.5 itself would carry the float32 just below 0.5 up to 1.
_UNDER_HALF = np.nextafter(np.float32(0.5), np.float32(0))


@np.errstate(all="ignore")
def encode(
    source: Operand,
    dtype: str,
    scaling: Scaling,
    rounding: Rounding,
    saturate: bool,
    measure: bool,
    out: Data,
) -> tuple[int, float, float]:
    values = real_values(source)
    quotient = values / spread(np.asarray(scaling.scale, np.float32), out.shape, scaling.blocking)
    nan = np.isnan(quotient)
    quotient[nan] = 0
    codes = np.atleast_1d(out)
    if integer_bits(dtype):
        whole = round_whole(quotient, rounding)
        if scaling.zero_point is not None or dtype == "int32":
            whole = whole.astype(np.float64)  # for digits that float32 lacks
        if scaling.zero_point is not None:
            whole += spread(np.asarray(scaling.zero_point, np.int32), out.shape, scaling.blocking)
        codes[...] = np.clip(whole, *integer_range(dtype), out=whole)
        del whole
    elif dtype == NF4:
        codes[...] = 0
        for threshold in nf4_thresholds():
            codes += quotient > threshold
    else:
        _small_float(quotient, FORMATS[dtype], saturate, codes)
        codes[nan] = FORMATS[dtype].nan_code
    del quotient
    nans = int(np.count_nonzero(nan))
    if not measure:
        return nans, 0.0, 0.0
    return nans, *signal_and_noise(values, real_values(Piece(out, dtype, scaling)))


def round_whole(quotient: Data, rounding: Rounding) -> Data:
    """Round float32 values to whole numbers, in place."""
    if rounding == "half_away":
        quotient += np.copysign(_UNDER_HALF, quotient)
    (np.rint if rounding == "half_even" else np.trunc)(quotient, out=quotient)
    return quotient


def _small_float(quotient: Data, form: FloatFormat, saturate: bool, codes: Data) -> None:
    magnitude = np.minimum(np.abs(quotient), np.float32(form.ceiling(saturate)))
    base = np.maximum(binade(magnitude), np.float32(2.0**form.min_exponent))
    magnitude /= base
    magnitude *= np.float32(1 << form.mantissa_bits)
    # A significand that rounds up to the next power of two carries into the exponent.
    codes[...] = np.rint(magnitude, out=magnitude)
    exponent = np.right_shift(base.view(np.int32), 23, out=np.empty_like(codes), casting="unsafe")
    codes += (exponent - np.uint8(127 + form.min_exponent)) << form.mantissa_bits
    # ONNX adds a zero point of +0 for float4 alone, which turns a quotient of -0 into +0.
    negative = np.signbit(quotient) if form.nan_code else quotient < 0
    if form.nan_code == form.sign_bit:
        negative &= codes != 0
    codes |= negative * np.uint8(form.sign_bit)
