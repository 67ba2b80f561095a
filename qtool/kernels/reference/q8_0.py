"""Encoding GGML's Q8_0, with the best of a few scales for each block."""

import numpy as np

from qtool.kernels.floats import scale_format
from qtool.kernels.operands import Data, Operand
from qtool.kernels.reference.scales import storable
from qtool.kernels.reference.values import real_values

_BLOCKS_AT_ONCE = 1 << 10  # so that they stay in the cache


@np.errstate(all="ignore")
def encode_q8_0(source: Operand, weights: Data, divisors: Data, out: Data) -> tuple[float, float]:
    blocks = real_values(source).reshape(-1, 32)
    weights, out = weights.reshape(-1, 32), out.reshape(-1, 34)
    signal = noise = 0.0
    for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
        at = np.arange(start, min(start + _BLOCKS_AT_ONCE, len(blocks)))
        own = blocks[at]
        peak = np.abs(own).max(1, keepdims=True)
        scales = storable(peak / divisors, scale_format("float16"), np.ceil)
        best = _best(own, peak, weights[at % len(weights)], scales)
        scale = np.take_along_axis(scales, best, 1)
        codes = np.rint(np.clip(own / scale, -127, 127))
        out[at, :2] = np.where(peak > 0, scale, 0).astype("<f2").view(np.uint8)
        out[at, 2:] = codes.astype(np.int8).view(np.uint8)
        signal += float(np.square(own, dtype=np.float64).sum())
        noise += float(np.square(np.subtract(codes * scale, own, dtype=np.float64)).sum())
    return signal, noise


def _best(blocks: Data, peak: Data, weights: Data, scales: Data) -> Data:
    """For each block, which of its scales has the least error, as `[blocks, 1]`.

    Values become 16-bit integers. Times a scale's factor they are in 65536ths of its step, so the
    lowest 16 bits are what rounding loses. Errors that differ only in their last 3 bits are equal.
    """
    to_fixed = np.float32(32767) / np.maximum(peak, np.float32(2**-24))
    fixed = np.rint(blocks * to_fixed).T.astype(np.int32, order="C")[:, None]
    factors = (np.float32(2**32) / (scales * to_fixed)).T.astype(np.int32, order="C")
    rest = fixed * factors >> 16  # The product wraps, which drops the whole steps.
    sums = (rest * (rest * weights.T[:, None] >> 16)).sum(0, np.int32)
    errors = sums.T.astype(np.float32) * (scales * scales)
    best: Data = (errors.view(np.int32) >> 3).argmin(1, keepdims=True)
    return best
