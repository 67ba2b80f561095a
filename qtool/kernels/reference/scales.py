"""Scales that a narrower float format can store."""

import numpy as np

from qtool.kernels.floats import ScaleFormat
from qtool.kernels.operands import Data


def binade(magnitude: Data) -> Data:
    """The power of two at or below each float32; 0 for a subnormal."""
    return (magnitude.view(np.uint32) & np.uint32(0x7F800000)).view(np.float32)


def storable(scale: Data, form: ScaleFormat, rounding: np.ufunc) -> Data:
    """The magnitude rounded by `np.ceil` or `np.rint`, and kept from 0 and infinity."""
    smallest, largest, epsilon = np.array(form, np.float32)
    size = np.abs(scale)
    size = np.maximum(np.where(size < largest, size, largest), smallest)
    if epsilon > np.finfo(np.float32).eps:
        step = np.maximum(binade(size) * epsilon, smallest)
        size = rounding(size / step) * step
    signed: Data = np.copysign(size, scale)
    return signed


@np.errstate(all="ignore")
def round_scale(scale: Data, form: ScaleFormat, out: Data) -> None:
    out.reshape(-1)[:] = storable(scale.reshape(-1), form, np.ceil)
