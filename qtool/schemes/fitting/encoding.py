"""Quantizing as a lazy array: codes are made as they are read, and the loss is measured."""

from collections.abc import Iterator

import numpy as np

from qtool import kernels
from qtool.arrays import Array, Box, pieces
from qtool.arrays.boxes import band, covered, relative, touched
from qtool.arrays.pipeline import Task
from qtool.errors import QtoolError
from qtool.kernels.operands import Codes, Data, Shape
from qtool.schemes.fitting import calibrated
from qtool.schemes.fitting.blocks import EncodedBlocks
from qtool.schemes.fitting.fitter import Fitter, nan_error, together
from qtool.schemes.fitting.tally import Tally as Tally
from qtool.schemes.ggml import Blocks
from qtool.schemes.recipe import Recipe
from qtool.schemes.scaled import Scaled, code_dtype


def encode(
    source: Array, recipe: Recipe, tally: Tally | None, measure: bool = True
) -> Scaled | Blocks:
    """The source's real values, quantized. `tally` is given the loss of each box that is read."""
    if recipe.moments:
        recipe.moments.check(source.shape)
    if recipe.qtype.block_type and not recipe.lenient:
        return Blocks(EncodedBlocks(source, recipe, tally), recipe.qtype.block_type)
    return encode_scaled(source, recipe, tally, measure)


def encode_scaled(source: Array, recipe: Recipe, tally: Tally | None, measure: bool) -> Scaled:
    """As `encode`, for those who need codes and scales as arrays of their own."""
    if recipe.qtype.block_type:
        message = f"{recipe.qtype.name} is a type of GGUF files alone; choose another, such as int4"
        raise QtoolError("usage", message)
    return _Encoded(source, recipe, tally, measure).with_parameters()


class _Encoded(Array):
    __slots__ = ("fitter", "measure", "recipe", "source", "tally")

    def __init__(self, source: Array, recipe: Recipe, tally: Tally | None, measure: bool) -> None:
        super().__init__(source.shape, code_dtype(recipe.qtype.element))
        self.source, self.recipe, self.tally, self.measure = source, recipe, tally, measure
        self.fitter = None if recipe.scale else Fitter(source, recipe)

    def with_parameters(self) -> Scaled:
        recipe = self.recipe
        given = recipe.scale, recipe.zero_point
        scale, zero_point = self.fitter.parameters() if self.fitter else given
        assert scale
        return Scaled(self, recipe.qtype.element, scale, recipe.block_shape, zero_point)

    def prepare(self) -> Iterator[Task]:
        return self.fitter.prepare(ahead_of_codes=False) if self.fitter else iter(())

    def pieces(self) -> Iterator[Box]:
        if self.fitter and self.fitter.in_passing:
            return pieces(self.shape, band(self.shape, together(self.shape, self.recipe)))
        return pieces(self.shape, band(self.shape, self._spans) if self.recipe.feeds_back else None)

    @property
    def _spans(self) -> Shape:
        return together(self.shape, self.recipe, (1,) * len(self.shape))

    @property
    def values_per_element(self) -> int:
        return self.fitter.weight if self.fitter and self.fitter.in_passing else 1

    @property
    def is_direct(self) -> bool:
        scale = self.recipe.scale
        return bool(scale and scale.size == 1 and not self.recipe.moments and self.source.is_direct)

    @property
    def late(self) -> bool:
        return bool(self.fitter and self.fitter.is_small and self.fitter.has_first_pass)

    def read(self, box: Box, out: Data | None = None) -> Data:
        recipe, wide = self.recipe, box
        if recipe.feeds_back:
            wide = covered(touched(box, self._spans)[0], self._spans, self.shape)
        source = self.source.operand(wide)
        if self.fitter and self.fitter.can_fit(wide):
            scaling = self.fitter.fit(wide, source)
        else:
            scaling = self.with_parameters().scaling(wide)
        if not recipe.feeds_back:
            options = recipe.rounding, recipe.saturate, self.measure, out
            return self._counted(kernels.encode(source, recipe.qtype.element, scaling, *options))
        values = kernels.decode(source)[0]
        if not self.fitter and not np.isfinite(values).all():
            raise QtoolError("nonfinite", "it holds NaN or infinity, so it cannot be calibrated")
        data = self._counted(calibrated.rounded(values, wide, scaling, recipe))[relative(box, wide)]
        if out is not None:
            out[...] = data
        return data

    def _counted(self, codes: Codes) -> Data:
        if codes.nans and not self.recipe.lenient:
            raise nan_error()
        if self.tally:
            self.tally.parts.append((codes.signal, codes.noise, codes.nans))
        return codes.data

    def fill(self, box: Box, out: Data) -> None:
        self.read(box, out)
