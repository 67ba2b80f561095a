"""Quantizing as a lazy array: codes are made as they are read, and their error is measured."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qtool import kernels
from qtool.arrays import Array, Box, pieces
from qtool.arrays.boxes import band, relative, widened_to
from qtool.arrays.pipeline import Task
from qtool.errors import QtoolError
from qtool.kernels.operands import Codes, Data, Shape
from qtool.schemes.fitting import calibrated
from qtool.schemes.fitting.blocks import EncodedBlocks
from qtool.schemes.fitting.fitter import Fitter, encoding_unit
from qtool.schemes.fitting.refusals import nan_error, overflow_error
from qtool.schemes.fitting.tally import Loss, Tally
from qtool.schemes.ggml import Blocks
from qtool.schemes.recipe import Recipe
from qtool.schemes.scaled import Scaled, code_dtype


class Encoded(NamedTuple):
    """A tensor whose codes have been made already, and what that lost."""

    data: Scaled | Blocks
    tally: Tally


def encode(
    source: Array, recipe: Recipe, tally: Tally | None, measure: bool = True
) -> Scaled | Blocks:
    """The source's real values, quantized. `tally` is given the loss of each box that is read.

    Without `measure` the errors need not be summed, which is faster. NaNs are counted either way.
    """
    if recipe.moments:
        recipe.moments.check(source.shape)
    if recipe.qtype.block_type and not recipe.lenient:
        return Blocks(EncodedBlocks(source, recipe, tally), recipe.qtype.block_type)
    return encode_scaled(source, recipe, tally, measure)


def encode_scaled(source: Array, recipe: Recipe, tally: Tally | None, measure: bool) -> Scaled:
    """As `encode`, for callers that need the codes and the scales as separate arrays."""
    if recipe.qtype.block_type:
        message = f"{recipe.qtype.name} is a type of GGUF files alone; choose another, such as int4"
        raise QtoolError("usage", message)
    return _LazyCodes(source, recipe, tally, measure).with_parameters()


class _LazyCodes(Array):
    """The codes of a source. A `Fitter` chooses their scales, unless the recipe gives some."""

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
        if self.fitter and self.fitter.fits_while_encoding:
            unit = encoding_unit(self.shape, self.recipe.block_shape, self.recipe)
        elif self.recipe.feeds_back:
            unit = self._span_shape
        else:
            return pieces(self.shape)
        return pieces(self.shape, band(self.shape, unit))

    @property
    def _span_shape(self) -> Shape:
        """The shape of the values that feed their rounding errors back to each other."""
        return encoding_unit(self.shape, (1,) * len(self.shape), self.recipe)

    @property
    def values_per_element(self) -> int:
        return self.fitter.memory_factor if self.fitter and self.fitter.fits_while_encoding else 1

    @property
    def is_direct(self) -> bool:
        scale = self.recipe.scale
        return bool(scale and scale.size == 1 and not self.recipe.moments and self.source.is_direct)

    @property
    def late(self) -> bool:
        return bool(self.fitter and self.fitter.is_small and self.fitter.has_first_pass)

    def read(self, box: Box, out: Data | None = None) -> Data:
        recipe = self.recipe
        wide = widened_to(box, self._span_shape, self.shape) if recipe.feeds_back else box
        source = self.source.operand(wide)
        if self.fitter and self.fitter.can_fit(wide):
            scaling = self.fitter.fit(wide, source)
        else:
            scaling = self.with_parameters().scaling(wide)
        if not recipe.feeds_back:
            codes = kernels.encode(
                source,
                recipe.qtype.element,
                scaling,
                rounding=recipe.rounding,
                saturate=recipe.saturate,
                measure=self.measure or self._may_overflow,
                out=out,
            )
            return self._checked(codes)
        values, _ = kernels.decode(source)
        if not self.fitter and not np.isfinite(values).all():  # a fitter would have refused them
            raise QtoolError("nonfinite", "it holds NaN or infinity, so it cannot be calibrated")
        codes = calibrated.round_with_feedback(values, wide, scaling, recipe)
        data = self._checked(codes)[relative(box, wide)]
        if out is not None:
            out[...] = data
        return data

    @property
    def _may_overflow(self) -> bool:
        return self.fitter is not None and self.fitter.has_huge_values

    def _checked(self, codes: Codes) -> Data:
        """The codes' data, after refusing any that are wrong and adding their loss to the tally."""
        if codes.nans and not self.recipe.lenient:
            raise nan_error()
        if self._may_overflow and not math.isfinite(codes.noise):
            raise overflow_error(self.recipe.qtype.name)
        if self.tally:
            self.tally.parts.append(Loss(codes.signal, codes.noise, codes.nans))
        return codes.data

    def fill(self, box: Box, out: Data) -> None:
        self.read(box, out)
