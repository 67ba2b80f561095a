"""A few values from the middle of a tensor, by which to recognise it without reading it all."""

import random
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from qtool.arrays import Array, Box, transpose
from qtool.comparison.parts.lines import as_lines, matrix_shape
from qtool.comparison.sums import COMPLEX
from qtool.errors import QtoolError
from qtool.kernels.operands import Data, Shape
from qtool.schemes.tensor import Tensor

Item = TypeVar("Item")

_VALUES = 2048
#: The share of a tensor's variance that the error of a copy may have. Codes of 2 bits come to the
#: first. Norms resemble one another, and are seldom quantized, so they must be nearer.
_COARSE_ERROR, _FINE_ERROR = 0.4, 0.02
#: The share of the energy that rounding to 16 bits may change, even where all values are equal.
_ROUNDING = 2e-5


def some_of(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count`, and always the same. At even steps they might all be of one kind."""
    return random.Random(0).sample(items, min(count, len(items)))


def middle(shape: Shape) -> Box:
    """A box of the tensor as a matrix. The first rows of an embedding would be special tokens."""
    rows, columns = matrix_shape(shape)
    width = min(columns, max(_VALUES // 8, _VALUES // rows))
    height = min(rows, _VALUES // width)
    return slice((rows - height) // 2, (rows + height) // 2), slice(0, width)


def probe(array: Array, box: Box) -> Data:
    """The values in a box of the array as a matrix, flat, with 0 for those that are not finite."""
    values = as_lines(array, 0).values(box).ravel()
    finite: Data = np.nan_to_num(values, posinf=0, neginf=0).astype(np.float64)
    return finite


def is_copy(a: Tensor, b: Tensor) -> bool:
    """Whether B looks like A, perhaps quantized or transposed."""
    if not a.size or not COMPLEX.isdisjoint((a.data.dtype, b.data.dtype)):
        return False
    views = [b.data, transpose(b.data)] if len(b.shape) == 2 else [b.data]
    is_coarse = len(a.shape) > 1 or a.quantized or b.quantized
    share = _COARSE_ERROR if is_coarse else _FINE_ERROR
    box = middle(a.shape)
    try:
        ours = probe(a.data, box)
        limit = share * ours.var() + _ROUNDING * np.square(ours).mean()
        errors = (probe(view, box) - ours for view in views if view.shape == a.shape)
        return any(np.square(error).mean() <= limit for error in errors)
    except QtoolError:  # a tensor that cannot be decoded is like no other
        return False
