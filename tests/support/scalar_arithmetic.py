"""qtool's arithmetic again, one number at a time and with none of its code."""

import itertools
import math

import ml_dtypes
import numpy as np

F = np.float32

#: bitsandbytes' table, from the QLoRA paper (Dettmers et al. 2023, appendix E).
NF4 = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    F,
)
ARM = {
    "qasymm8": "uint8",
    "qasymm8_signed": "int8",
    "qasymm16": "uint16",
    "qsymm8": "int8",
    "qsymm16": "int16",
    "qsymm8_per_channel": "int8",
}
INTEGERS = [f"{s}int{b}" for s in ("", "u") for b in (2, 3, 4, 5, 6, 7, 8, 16)] + ["int32"]
FLOAT8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
MICRO = ["mxfp4", "mxfp8", "nvfp4"]
ALL_TYPES = [*INTEGERS, *ARM, *FLOAT8, "float4_e2m1fn", "nf4", *MICRO]


def limits(name):
    name = ARM.get(name, name)
    bits = int(name.partition("int")[2])
    return (0, 2**bits - 1) if name[0] == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def table(name):
    """The value of each code of a small float."""
    if name == "nf4":
        return NF4
    name = {"mxfp4": "float4_e2m1fn", "nvfp4": "float4_e2m1fn", "mxfp8": FLOAT8[0]}.get(name, name)
    codes = np.arange(16 if "float4" in name else 256, dtype=np.uint8)
    return codes.view(getattr(ml_dtypes, name)).astype(F)


def rounded(quotient, rounding):
    if rounding == "half_even":
        return round(quotient)
    if rounding == "to_zero":
        return math.trunc(quotient)
    return int(math.copysign(math.floor(abs(quotient) + 0.5), quotient))


def encode(x, scale, zero_point, name, rounding):
    low, high = limits(name)
    with np.errstate(all="ignore"):
        quotient = float(F(x) / F(scale))
    if math.isnan(quotient):
        return zero_point
    return max(low, min(high, rounded(max(-1e12, min(1e12, quotient)), rounding) + zero_point))


def decode(code, scale, zero_point):
    return F(int(code) - int(zero_point)) * F(scale)


def blocks(shape, block_shape):
    """Each block's place in the grid, and its slices."""
    counts = [-(-n // b) for n, b in zip(shape, block_shape, strict=True)]
    for at in itertools.product(*map(range, counts)):
        yield at, tuple(slice(i * b, (i + 1) * b) for i, b in zip(at, block_shape, strict=True))


def spread(parameter, shape, block_shape):
    """One parameter per block as one per element."""
    for axis, size in enumerate(block_shape):
        parameter = np.repeat(parameter, size, axis)
    return parameter[tuple(map(slice, shape))]


def rounded_up(scale, dtype):
    dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
    narrow = np.array(scale, F).astype(dtype)
    if F(narrow) < scale or narrow == 0:
        narrow = (narrow.view(f"u{dtype.itemsize}") + 1).astype(f"u{dtype.itemsize}").view(dtype)
    return F(narrow)


def minmax(block, name, asymmetric, scale_dtype):
    low, high = limits(name)
    least, most = min(F(0), block.min()), max(F(0), block.max())
    if asymmetric:
        scale = rounded_up((most - least) / F(high - low), scale_dtype) if most > least else F(1)
        return scale, max(low, min(high, round(float(F(low) - least / scale))))
    midpoint, peak = (high + low + 1) // 2, max(most, -least)
    return rounded_up(peak / F(high - midpoint), scale_dtype) if peak else F(1), midpoint


def unpack(packed, bits, count, signed):
    """Rows of a little-endian bit stream, through Python's own integers."""
    rows = [int.from_bytes(row.tobytes(), "little") for row in packed.reshape(-1, packed.shape[-1])]
    fields = [[row >> (k * bits) & (2**bits - 1) for k in range(count)] for row in rows]
    codes = np.array(fields).reshape(*packed.shape[:-1], count)
    return np.where(signed & (codes >= 2 ** (bits - 1)), codes - 2**bits, codes)


def sqnr(reference, actual):
    a, b = np.asarray(reference, np.float64), np.asarray(actual, np.float64)
    return 10 * math.log10(np.sum(a * a) / np.sum((b - a) ** 2))
