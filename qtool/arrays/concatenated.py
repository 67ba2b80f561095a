"""Lazy arrays joined end to end."""

import numpy as np

from qtool.arrays.base import Array
from qtool.arrays.boxes import Box, replace_axis
from qtool.kernels.operands import Data


class Concatenated(Array):
    """Arrays of one dtype along an existing axis, as `numpy.concatenate` joins them."""

    __slots__ = ("axis", "parts")

    def __init__(self, parts: list[Array], axis: int) -> None:
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        super().__init__(tuple(shape), parts[0].dtype)
        self.parts = parts
        self.axis = axis % len(shape)

    def read(self, box: Box) -> Data:
        wanted, pieces, offset = box[self.axis], [], 0
        for part in self.parts:
            length = part.shape[self.axis]
            start, stop = max(wanted.start - offset, 0), min(wanted.stop - offset, length)
            if start < stop:
                pieces.append(part.read(replace_axis(box, self.axis, start, stop)))
            offset += length
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, self.axis)
