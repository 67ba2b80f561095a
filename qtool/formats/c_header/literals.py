"""Numbers as exact C literals: rows of ASCII, of one width for each dtype."""

from functools import cache
from typing import Any

import numpy as np

from qtool.kernels.operands import Data

_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_SPACE, _MINUS, _PLUS = b" -+"
#: The widest literals. C has no negative ones, and 2**63 is too large to be negated.
_LOWEST_INT64 = "-9223372036854775807-1"
_WIDEST = {
    "bool": "1",
    "int64": _LOWEST_INT64,
    "uint64": "18446744073709551615u",
    "float32": "-QTOOL_SNAN(3fffff)",
    "float64": "-QTOOL_SNAN64(7ffffffffffff)",
}


def c_type(dtype: np.dtype[Any]) -> str:
    names = {"float32": "float", "float64": "double", "bool": "uint8_t"}
    return names.get(dtype.name, f"{dtype.name}_t")


def width(dtype: np.dtype[Any]) -> int:
    return len(_WIDEST.get(dtype.name) or str(np.iinfo(dtype).min or np.iinfo(dtype).max))


def of(values: Data) -> Data:
    """One row for each of these values, which have one axis."""
    if values.dtype.kind == "f":
        return _floats(values)
    if values.dtype.kind == "b":
        return _DIGITS.take(values.view(np.uint8).clip(0, 1)).reshape(-1, 1)
    if values.itemsize <= 2:
        return _table(values.dtype).take(values.view(f"u{values.itemsize}"), 0)
    words = values.astype("S")
    if values.dtype == np.uint64:
        words = np.char.add(words, b"u")
    elif values.dtype == np.int64:
        words = np.where(values == -(2**63), _LOWEST_INT64.encode(), words)
    return _rows(words, width(values.dtype))


@cache
def _table(dtype: np.dtype[Any]) -> Data:
    patterns = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}")
    return _rows(patterns.view(dtype).astype("S"), width(dtype))


def _rows(words: Data, length: int) -> Data:
    return np.char.rjust(words, length).astype(f"S{length}").view(np.uint8).reshape(-1, length)


def _floats(values: Data) -> Data:
    """Hexadecimal, as in -0x1.99999ap-004f, which no compiler has to round."""
    info, single = np.finfo(values.dtype), values.itemsize == 4
    bits = values.view(f"u{values.itemsize}").astype(np.uint64)
    fraction = (bits & np.uint64((1 << info.nmant) - 1)).astype(np.int64)
    biased = (bits >> np.uint64(info.nmant)).astype(np.int64) & (1 << info.nexp) - 1
    exponent = np.where(biased | fraction, np.maximum(biased, 1) + info.minexp - 1, 0)
    places = -(-info.nmant // 4)
    shifted = fraction << 4 * places - info.nmant
    columns: list[Any] = [
        np.where(np.signbit(values), _MINUS, _SPACE),
        *b"0x",
        _DIGITS[np.minimum(biased, 1)],
        *b".",
        *(_DIGITS[shifted >> 4 * place & 15] for place in reversed(range(places))),
        *b"p",
        np.where(exponent < 0, _MINUS, _PLUS),
        *(_DIGITS[abs(exponent) // 10**place % 10] for place in (3, 2, 1, 0)[single:]),
        *b"f" * single,
    ]
    rows = np.full((values.size, width(values.dtype)), _SPACE, np.uint8)
    for at, column in enumerate(columns, -len(columns)):
        rows[:, at] = column
    if (special := biased == (1 << info.nexp) - 1).any():
        patterns, which = np.unique(bits[special], return_inverse=True)
        words = np.array([_not_finite(pattern, info) for pattern in patterns.tolist()], "S")
        rows[special] = _rows(words, rows.shape[1])[which]
    return rows


def _not_finite(pattern: int, info: np.finfo[Any]) -> str:
    """An infinity, or a NaN with its sign, its quiet bit and its payload."""
    sign = "-" * (pattern >> info.bits - 1)
    is_quiet, payload = divmod(pattern % (1 << info.nmant), 1 << info.nmant - 1)
    if not is_quiet and not payload:
        return f"{sign}QTOOL_INF"
    return f"{sign}QTOOL_{'NAN' if is_quiet else 'SNAN'}{'64' * (info.bits == 64)}({payload:x})"
