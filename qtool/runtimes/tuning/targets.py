"""The output's quantized tensors, filled in a matrix at a time as tuning reaches them."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from qtool.arrays import Array, Box, InMemory, Stacked, crop, extent, reshape, whole
from qtool.arrays.filling import materialize
from qtool.errors import blame
from qtool.kernels.dtypes import E4M3
from qtool.kernels.operands import Data, Shape
from qtool.runtimes.streaming.scratch import Scratch
from qtool.schemes.fitting.encoding import Encoded, encode
from qtool.schemes.fitting.tally import Loss, Tally
from qtool.schemes.ggml import Blocks
from qtool.schemes.moments import Moments, matrix_indices, stack_box
from qtool.schemes.recipe import Recipe
from qtool.schemes.scaled import Scaled
from qtool.schemes.tensor import Tensor

#: The axes that each statistic has for one matrix.
_RANKS = {"diagonal": 1, "sensitivity": 1, "directions": 2, "correlation": 3}


class Target(Array):
    """The decoded values of a matrix, or of a stack of them. The codes wait in scratch space.

    A matrix that is read without having been tuned is then encoded as it would be without tuning.
    """

    __slots__ = ("_matrices", "_scratch", "_tally", "_threads", "recipe", "tensor")

    def __init__(self, tensor: Tensor, recipe: Recipe, scratch: Scratch, threads: int) -> None:
        super().__init__(tensor.shape, "float32")
        self.tensor, self.recipe = tensor, recipe
        self._scratch, self._threads, self._tally = scratch, threads, Tally()
        self._matrices: dict[Shape, Scaled | Blocks] = {}

    @staticmethod
    def takes(tensor: Tensor, recipe: Recipe) -> bool:
        """Whether each of its matrices can be encoded by itself."""
        shares_scales = recipe.scale or recipe.scale_dtype == E4M3 or recipe.block_shape[:1] != (1,)
        return bool(tensor.size) and len(tensor.shape) in ((2,) if shares_scales else (2, 3))

    def has(self, index: Shape) -> bool:
        return index in self._matrices

    def original(self, index: Shape) -> Array:
        return matrix_of(self.tensor.data, index)

    def measured(self, index: Shape) -> Moments | None:
        """One matrix's statistics from calibration."""
        if not (moments := self.recipe.moments) or not index:
            return moments
        parts: dict[str, Any] = {}
        for field, rank in _RANKS.items():
            if (array := getattr(moments, field)) and len(array.shape) > rank:
                parts[field] = matrix_of(array, index)
        return replace(moments, **parts)

    def encode(
        self, index: Shape, values: Data | None = None, moments: Moments | None = None
    ) -> None:
        """Encode `values` in place of one matrix's own. Its loss is measured against its own."""
        original, recipe = self.original(index), self.recipe
        recipe = replace(recipe, moments=moments or self.measured(index))
        if index:
            midpoint = recipe.zero_point and reshape(recipe.zero_point, ())  # of an unsigned type
            recipe = replace(recipe, block_shape=recipe.block_shape[1:], zero_point=midpoint)
        with blame(self.tensor.place):
            source = original if values is None else InMemory(np.ascontiguousarray(values))
            kept = self._matrices[index] = self._kept(encode(source, recipe, None, measure=False))
            for box in original.pieces():
                exact = original.values(box)
                signal, noise = (
                    np.square(each).sum(dtype=float) for each in (exact, exact - kept.values(box))
                )
                self._tally.parts.append(Loss(signal, noise))

    def _kept(self, encoded: Scaled | Blocks) -> Scaled | Blocks:
        if isinstance(encoded, Blocks):
            return Blocks(self._saved(encoded.data), encoded.block)
        codes, recipe = self._saved(encoded.codes), self.recipe
        if recipe.scale:
            return encoded.with_parts(codes, encoded.scale, encoded.zero_point)
        scale, zero_point = encoded.scale, encoded.zero_point
        scale = self._kept(scale) if isinstance(scale, Scaled) else self._saved(scale)
        if zero_point and recipe.fits_zero_point:
            zero_point = self._saved(zero_point)
        return encoded.with_parts(codes, scale, zero_point)

    def _saved(self, array: Array) -> Array:
        return self._scratch.keep(materialize(array, self._threads), array.dtype)

    def _matrix(self, index: Shape) -> Scaled | Blocks:
        if not self.has(index):
            self.encode(index)
        return self._matrices[index]

    def read(self, box: Box) -> Data:
        out = np.empty(extent(box), np.float32)
        for within, index in matrix_indices(box):
            out[within] = self._matrix(index).values(box[-2:])
        return out

    def finished(self) -> Encoded | None:
        """None if no part of it has been needed, so that it can be encoded as it is written."""
        if not self._matrices:
            return None
        if len(self.shape) == 2:
            return Encoded(self._matrices[()], self._tally)
        parts = [self._matrix((at,)) for at in range(prod(self.shape[:-2]))]
        if blocks := [part for part in parts if isinstance(part, Blocks)]:
            return Encoded(Blocks(Stacked([b.data for b in blocks]), blocks[0].block), self._tally)
        scaled = [part for part in parts if isinstance(part, Scaled)]
        zero_points = [part.zero_point for part in scaled if part.zero_point]
        stack = Scaled(
            codes=Stacked([part.codes for part in scaled]),
            element=scaled[0].element,
            scale=Stacked([part.scale for part in scaled]),
            block_shape=self.recipe.block_shape,
            zero_point=Stacked(zero_points)
            if self.recipe.fits_zero_point
            else self.recipe.zero_point,
        )
        return Encoded(stack, self._tally)


def matrix_of(array: Array, index: Shape) -> Array:
    """One matrix of a stack. With an empty index, the array is that matrix already."""
    shape = array.shape[len(index) :]
    return reshape(crop(array, (*stack_box(index), *whole(shape))), shape) if index else array
