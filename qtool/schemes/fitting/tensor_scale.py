"""nvfp4's scale for a whole tensor, where several tensors must have the same one."""

import math
from collections.abc import Sequence

import numpy as np

from qtool import kernels
from qtool.arrays import Array, Box
from qtool.arrays.boxes import touched
from qtool.kernels.operands import Data
from qtool.schemes.fitting.minmax import nvfp4_tensor_scale
from qtool.schemes.scaled import one_block


class SharedTensorScale(Array):
    """The least power of two that serves all the sources. They are read when it first is.

    A layout that divides by its reciprocal then gives exactly the values that were fitted.
    """

    __slots__ = ("_value", "sources")

    def __init__(self, sources: Sequence[Array]) -> None:
        super().__init__((), "float32")
        self.sources = sources
        self._value: float | None = None

    def read(self, box: Box) -> Data:
        if self._value is None:
            least = nvfp4_tensor_scale(max(map(_largest_magnitude, self.sources)))
            self._value = 2.0 ** math.ceil(math.log2(least))
        return np.array(self._value, np.float32)


def _largest_magnitude(source: Array) -> float:
    """Of the finite values. Any others are refused when their tensor is encoded."""
    peak = 0.0
    for box in source.pieces():
        found = kernels.ranges(source.operand(box), touched(box, one_block(source.shape))[1])
        peak = max(peak, -found.low.item(), found.high.item())
    return peak
