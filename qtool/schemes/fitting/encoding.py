"""Quantizing as a lazy array: codes are made as they are read, and the loss is measured."""

import math
from collections.abc import Iterator

from qtool import kernels
from qtool.arrays import Array, Box, pieces
from qtool.arrays.boxes import band
from qtool.arrays.pipeline import Task
from qtool.kernels.operands import Data
from qtool.schemes.fitting.fitter import Fitter, nan_error
from qtool.schemes.recipe import Recipe
from qtool.schemes.scaled import Scaled, code_dtype


class Tally:
    """The loss in encoding one tensor. The order in which pieces arrive does not show in it."""

    __slots__ = ("parts",)

    def __init__(self) -> None:
        self.parts: list[tuple[float, float, int]] = []  # signal, noise and NaNs of each piece

    def totals(self) -> tuple[float, float, int]:
        signals, noises, nans = zip((0.0, 0.0, 0), *self.parts, strict=True)
        return math.fsum(signals), math.fsum(noises), sum(nans)


def encode(source: Array, recipe: Recipe, tally: Tally | None, measure: bool = True) -> Scaled:
    """The source's real values, quantized. `tally` is given the loss of each box that is read."""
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
        whole_blocks = self.fitter and self.fitter.in_passing
        return pieces(
            self.shape, band(self.shape, self.recipe.block_shape) if whole_blocks else None
        )

    @property
    def values_per_element(self) -> int:
        return self.fitter.weight if self.fitter and self.fitter.in_passing else 1

    @property
    def late(self) -> bool:
        return bool(self.fitter and self.fitter.is_small and self.fitter.has_first_pass)

    def read(self, box: Box, out: Data | None = None) -> Data:
        source, recipe = self.source.operand(box), self.recipe
        if self.fitter and self.fitter.can_fit(box):
            scaling = self.fitter.fit(box, source)
        else:
            scaling = self.with_parameters().scaling(box)
        element = recipe.qtype.element
        codes = kernels.encode(
            source, element, scaling, recipe.rounding, recipe.saturate, self.measure, out
        )
        if codes.nans and not recipe.lenient:
            raise nan_error()
        if self.tally:
            self.tally.parts.append((codes.signal, codes.noise, codes.nans))
        return codes.data

    def fill(self, box: Box, out: Data) -> None:
        self.read(box, out)
