"""From an operand to its real values in float32. Callers silence NumPy's warnings."""

from collections.abc import Callable

import numpy as np

from qtool.kernels.dtypes import FLOATS
from qtool.kernels.floats import TABULATED, code_values
from qtool.kernels.grid import spread
from qtool.kernels.operands import Data, Operand, Piece

_OPERATIONS: dict[str, Callable[[Data, Data], Data]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    # np.minimum and np.maximum choose between -0 and +0 differently on different CPUs.
    "min": lambda a, b: np.where((a < b) | (a != a) | ((a == b) & np.signbit(a)), a, b),
    "max": lambda a, b: np.where((a > b) | (a != a) | ((a == b) & np.signbit(b)), a, b),
    "squared_diff": lambda a, b: np.square(a - b),
    # float_power calls the C library's pow, whereas power has vector versions of its own.
    "power": lambda a, b: np.float_power(a, b, dtype=np.float64),
    "prelu": lambda a, b: np.where(a > 0, a, a * b),
    "equal": np.equal,
    "not_equal": np.not_equal,
    "greater": np.greater,
    "greater_equal": np.greater_equal,
    "less": np.less,
    "less_equal": np.less_equal,
}


def real_values(source: Operand) -> Data:
    """The values, with a rank of at least 1. They may be the source's own memory."""
    if not isinstance(source, Piece):
        result = _OPERATIONS[source.operation](real_values(source.a), real_values(source.b))
        return result.astype(np.float32, copy=False)
    if source.scaling is None:
        return _unscaled(source, None)
    shape = source.data.shape
    blocking, scale, zero_point, bias = source.scaling
    if zero_point is not None:
        zero_point = spread(np.asarray(zero_point, np.int32), shape, blocking)
    values: Data = _unscaled(source, zero_point) * spread(
        np.asarray(scale, np.float32), shape, blocking
    )
    if bias is not None:
        values += spread(np.asarray(bias, np.float32), shape, blocking)
    return values


def _unscaled(piece: Piece, zero_point: Data | None) -> Data:
    data = np.atleast_1d(piece.data)
    if piece.table is not None or piece.dtype in TABULATED:
        table = code_values(piece.dtype) if piece.table is None else piece.table
        padded = np.full(256, np.nan, np.float32)
        padded[: table.size] = table.reshape(-1)
        return padded.take(data.view(np.uint8))
    if piece.dtype == "bfloat16":
        data = np.left_shift(data, 16, dtype=np.uint32).view(np.float32)
    elif piece.dtype == "bool":
        data = data.view(np.uint8)
    if zero_point is not None and piece.dtype not in FLOATS:
        if data.itemsize == 8:
            data = wide_difference(data, zero_point)
        else:
            data = np.subtract(data, zero_point, dtype=np.float64)
    return data.astype(np.float32, copy=False)


def wide_difference(data: Data, zero_point: Data | int) -> Data:
    """`data - zero_point` for 64-bit integers, as a float64 that is safe to round again.

    Bits that float64 cannot keep are folded into the lowest one it can (rounding to odd).
    """
    low = (data & data.dtype.type(0xFFFFFFFF)).astype(np.int64) - zero_point
    high = (data >> data.dtype.type(32)).astype(np.int64) + (low >> 32)
    low &= 0xFFFFFFFF
    inexact = (np.abs(high) >= 1 << 20) & (low & 0xFFF != 0)
    low[inexact] = low[inexact] & ~0xFFF | 0x1000
    difference: Data = high * 2.0**32 + low
    return difference
