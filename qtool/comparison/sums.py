"""Sums of errors: adding them up, and taking them where float32 would lose the answer."""

import numpy as np

from qtool.kernels.dtypes import INTEGERS
from qtool.kernels.operands import Data, ErrorSums

NOTHING = ErrorSums(0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, -1, 0, 0)
WHOLE = frozenset((*INTEGERS, "bool"))
COMPLEX = frozenset(("complex64", "complex128"))
_WIDE = frozenset(("int32", "uint32", "int64", "uint64"))


def added(x: ErrorSums, y: ErrorSums) -> ErrorSums:
    """The sums over both parts. `worst` is a position within a part, so it is not kept."""
    return ErrorSums(
        x.finite + y.finite,
        x.aa + y.aa,
        x.bb + y.bb,
        x.ab + y.ab,
        x.dd + y.dd,
        x.abs_d + y.abs_d,
        max(x.max_d, y.max_d),
        -1,
        x.beyond + y.beyond,
        x.mismatched + y.mismatched,
    )


def needs_width(a: str, b: str) -> bool:
    """Whether arrays of these dtypes could differ and yet be equal as float32."""
    if a in WHOLE and b in WHOLE:
        return a in _WIDE or b in _WIDE
    return a == b == "float64" or a in COMPLEX or b in COMPLEX


@np.errstate(all="ignore")
def nonfinite_mismatches(a: Data, b: Data) -> Data:
    """Where one side is NaN or infinite, and the other is not the same."""
    agrees = (np.isfinite(a) & np.isfinite(b)) | (a == b) | (np.isnan(a) & np.isnan(b))
    return np.asarray(~agrees)


@np.errstate(all="ignore")
def wide_sums(a: Data, b: Data, atol: float, rtol: float) -> ErrorSums:
    """As `kernels.error_sums`, for integers, float64 and complex numbers."""
    a, b = a.reshape(-1), b.reshape(-1)
    kind = np.result_type(a, b, np.float64)
    x, y = a.astype(kind), b.astype(kind)
    both = np.isfinite(x) & np.isfinite(y)
    mismatched = np.count_nonzero(nonfinite_mismatches(x, y))
    x[~both] = y[~both] = 0
    d = np.abs(_difference(a, b) if a.dtype.kind in "iub" and b.dtype.kind in "iub" else y - x)
    worst = int(np.where(both, d, -1).argmax()) if both.any() else -1
    return ErrorSums(
        int(np.count_nonzero(both)),
        _dot(x, x),
        _dot(y, y),
        _dot(x, y),
        _dot(d, d),
        float(d.sum()),
        float(d.max()),
        worst,
        int(np.count_nonzero(d > atol + rtol * np.abs(x))),
        int(mismatched),
    )


def _dot(x: Data, y: Data) -> float:
    return float(np.einsum("i,i", x.conj(), y).real)


def _difference(a: Data, b: Data) -> Data:
    """`b - a` for integers of any width and sign, rounded only after the subtraction."""

    def halves(x: Data) -> tuple[Data, Data]:
        x = x.astype(np.uint64 if x.dtype.kind == "u" else np.int64)
        return (x >> 32).astype(np.float64), (x & 0xFFFFFFFF).astype(np.float64)

    (a_high, a_low), (b_high, b_low) = halves(a), halves(b)
    difference: Data = (b_high - a_high) * 2.0**32 + (b_low - a_low)
    return difference


def quantile(values: Data, share: float) -> float:
    """The value with that share of them below it; 0 if there are none."""
    at = int(share * values.size)
    return float(np.partition(values, at)[at]) if values.size else 0.0
