"""Block ranges and sums of errors."""

from collections.abc import Iterator

import numpy as np

from qtool.kernels.grid import block_starts
from qtool.kernels.operands import Blocking, Data, ErrorSums, LineSums, Operand, Shape
from qtool.kernels.reference.values import real_values

_STRIP = 1 << 15  # values whose float64 temporaries stay in the cache


@np.errstate(all="ignore")
def ranges(
    source: Operand, shape: Shape, blocking: Blocking, low: Data, high: Data
) -> tuple[int, int]:
    values = real_values(source)
    finite = np.isfinite(values)
    nans = infinities = 0
    if not finite.all():
        nans = int(np.count_nonzero(np.isnan(values)))
        infinities = int(np.count_nonzero(np.isinf(values)))
        values = np.where(finite, values, np.float32(0))
    for extreme, beyond, out in ((np.minimum, np.less, low), (np.maximum, np.greater, high)):
        reduced = values
        for axis in reversed(range(len(shape))):
            if out.shape[axis] == 1:
                reduced = extreme.reduce(reduced, axis, keepdims=True)
            elif out.shape[axis] < shape[axis]:
                starts = block_starts(
                    shape[axis], blocking.block_shape[axis], blocking.offset[axis]
                )
                reduced = extreme.reduceat(reduced, starts, axis)
        np.copyto(np.atleast_1d(out), reduced, where=beyond(reduced, 0))
    return nans, infinities


def _strips(a: Data, b: Data) -> Iterator[tuple[int, Data, Data]]:
    a, b = a.reshape(-1), b.reshape(-1)
    for start in range(0, a.size, _STRIP):
        part = slice(start, start + _STRIP)
        yield start, a[part].astype(np.float64), b[part].astype(np.float64)


def _dot(a: Data, b: Data) -> float:
    # np.dot would start the BLAS library's own threads.
    return float(np.einsum("i,i", a, b))


def signal_and_noise(values: Data, decoded: Data) -> tuple[float, float]:
    """The sums of `values` squared and of the error squared, where `values` is finite."""
    signal = noise = 0.0
    for _, x, y in _strips(values, decoded):
        other = ~np.isfinite(x)
        x[other] = y[other] = 0
        y -= x
        signal += _dot(x, x)
        noise += _dot(y, y)
    return signal, noise


def _add_lines(a: Data, b: Data, lines: LineSums) -> None:
    a, b = (side.reshape(lines.rows.shape[1], lines.columns.shape[1]) for side in (a, b))
    if not (both := np.isfinite(a) & np.isfinite(b)).all():
        a, b = np.where(both, a, 0), np.where(both, b, 0)
    for rows, columns, values in zip(*lines, (a, b, b - a), strict=True):
        rows += np.einsum("ij,ij->i", values, values)
        columns += np.einsum("ij,ij->j", values, values)


@np.errstate(all="ignore")
def error_sums(
    a: Operand, b: Operand, atol: float, rtol: float, lines: LineSums | None
) -> ErrorSums:
    values = real_values(a), real_values(b)
    if lines:
        _add_lines(*values, lines)
    finite = beyond = mismatched = 0
    aa = bb = ab = dd = abs_d = max_d = 0.0
    worst = -1
    for start, x, y in _strips(*values):
        both = np.isfinite(x) & np.isfinite(y)
        if not both.all():
            same = (x == y) | (np.isnan(x) & np.isnan(y))
            mismatched += int(np.count_nonzero(~both & ~same))
            x, y = x[both], y[both]
            if not x.size:
                continue
        d = np.abs(y - x)
        finite += x.size
        aa, bb, ab, dd = aa + _dot(x, x), bb + _dot(y, y), ab + _dot(x, y), dd + _dot(d, d)
        abs_d += float(d.sum())
        beyond += int(np.count_nonzero(d > atol + rtol * np.abs(x)))
        at = d.argmax()
        if worst < 0 or d[at] > max_d:
            max_d, worst = float(d[at]), start + int(np.flatnonzero(both)[at])
    return ErrorSums(finite, aa, bb, ab, dd, abs_d, max_d, worst, beyond, mismatched)
