"""Encoding a model of very many tensors, where Python's overhead for each outweighs the work.

Small tensors of one shape are encoded together, as one stack. For a larger tensor, the objects
that encode it are made only when it is read. In both cases, the shapes and dtypes of the codes and
parameters are taken from a template: the first tensor that had the same shape, dtype and recipe.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from qtool import kernels
from qtool.arrays import Array, Box, InMemory, Stacked, boxes, reshape, whole
from qtool.arrays.pipeline import Task
from qtool.errors import QtoolError
from qtool.kernels.dtypes import E4M3
from qtool.kernels.operands import Data, Piece
from qtool.schemes.fitting.encoding import encode, encode_scaled
from qtool.schemes.fitting.tally import Loss, Tally
from qtool.schemes.ggml import Blocks
from qtool.schemes.recipe import Recipe
from qtool.schemes.scaled import Scaled

_MOST_IN_BATCHES = 512
_MOST_TEMPLATES = 512

#: The attribute of a `Scaled` that an array is.
_Role = Literal["codes", "scale", "zero_point"]


class Encoder:
    """Gives the same bytes as `encode`, for many tensors that are read in about the order given."""

    def __init__(self) -> None:
        self._open_batches: dict[object, _Batch] = {}
        self._tensors = self._values = 0  # in all the open batches
        self._templates: dict[object, Scaled | None] = {}

    def encode(
        self, source: Array, recipe: Recipe, tally: Tally, measure: bool, file: str = ""
    ) -> Scaled | Blocks:
        """Only tensors of one `file` share a batch, so that a worker reads only its own shard."""
        size, key = source.size, (source.shape, source.dtype, recipe)
        if key not in self._templates:
            if len(self._templates) == _MOST_TEMPLATES:
                self._templates.clear()
            self._templates[key] = _template(source, recipe)
        if not (template := self._templates[key]):
            return encode(source, recipe, tally, measure)
        part: Callable[[_Role, Array], Array]
        if measure and not recipe.lenient and source.shape and 0 < size <= boxes.PIECE // 64:
            batch = self._batch((key, file), recipe, size)
            part = partial(_BatchedPart, batch, batch.add(source, tally))
        else:
            part = partial(_PostponedPart, _Postponed(source, recipe, tally, measure))
        zero_point = template.zero_point
        if zero_point and recipe.fits_zero_point:
            zero_point = part("zero_point", zero_point)
        codes, scale = part("codes", template.codes), part("scale", template.scale)
        return template.with_parts(codes, scale, zero_point)

    def _batch(self, key: object, recipe: Recipe, size: int) -> "_Batch":
        self._tensors, self._values = self._tensors + 1, self._values + size
        if self._tensors > _MOST_IN_BATCHES or self._values > boxes.PIECE // 4:
            # A batch is kept in memory until its last tensor is written.
            self._open_batches, self._tensors, self._values = {}, 1, size
        if key not in self._open_batches:
            self._open_batches[key] = _Batch(recipe)
        return self._open_batches[key]


def _template(source: Array, recipe: Recipe) -> Scaled | None:
    """None for a recipe that needs the general path."""
    has_tensor_scale = recipe.scale_dtype == E4M3
    if recipe.scale or recipe.moments or recipe.qtype.block_type or has_tensor_scale:
        return None
    return encode_scaled(source, recipe, tally=None, measure=False)


class _Postponed:
    """A call of `encode_scaled` that is made when its result is first needed."""

    __slots__ = ("_scaled", "measure", "recipe", "source", "tally")

    def __init__(self, source: Array, recipe: Recipe, tally: Tally, measure: bool) -> None:
        self.source, self.recipe, self.tally, self.measure = source, recipe, tally, measure
        self._scaled: Scaled | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return _Postponed, (self.source, self.recipe, self.tally, self.measure)

    def part(self, role: _Role) -> Array:
        if self._scaled is None:
            self._scaled = encode_scaled(self.source, self.recipe, self.tally, self.measure)
        part: Array = getattr(self._scaled, role)
        return part


class _PostponedPart(Array):
    """The codes, scales or zero points of a tensor whose encoding is postponed."""

    __slots__ = ("postponed", "role")

    def __init__(self, postponed: _Postponed, role: _Role, template: Array) -> None:
        self.shape, self.dtype, self.postponed, self.role = (
            template.shape,
            template.dtype,
            postponed,
            role,
        )

    def read(self, box: Box) -> Data:
        return self.postponed.part(self.role).read(box)

    def pieces(self) -> Iterator[Box]:
        return self.postponed.part(self.role).pieces()

    def prepare(self) -> Iterator[Task]:
        return self.postponed.part(self.role).prepare()

    @property
    def late(self) -> bool:
        return self.role != "codes" or self.postponed.part("codes").late

    @property
    def values_per_element(self) -> int:
        return self.postponed.part(self.role).values_per_element


class _Batch:
    """Small tensors of one shape, which are all encoded when the first of them is read."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.sources: list[Array] = []
        self.tallies: list[Tally] = []
        self._encoded_parts: dict[_Role, Data] | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_encoded_parts": None}

    def add(self, source: Array, tally: Tally) -> int:
        self.sources.append(source)
        self.tallies.append(tally)
        self._encoded_parts = None
        return len(self.sources) - 1

    def part(self, index: int, role: _Role) -> Data:
        parts = self._encoded_parts
        if parts is None:
            try:
                parts = self._encoded(self.sources, self.tallies)
            except QtoolError:  # Each is then encoded alone, so the error names the right tensor.
                parts = {}
            self._encoded_parts = parts
        if parts:
            found: Data = parts[role][index]
        else:
            found = self._encoded([self.sources[index]], [self.tallies[index]])[role][0]
        return found

    def _encoded(self, sources: list[Array], tallies: list[Tally]) -> dict[_Role, Data]:
        """The codes and parameters of the sources, stacked. Each tally is given its loss."""
        stack, recipe = Stacked(sources), self.recipe
        source, box = InMemory(stack.load(), stack.dtype), whole(stack.shape)
        midpoint = recipe.zero_point and reshape(recipe.zero_point, ())  # of an unsigned type
        recipe = replace(recipe, block_shape=(1, *recipe.block_shape), zero_point=midpoint)
        scaled = encode_scaled(source, recipe, tally=None, measure=False)
        parts: dict[_Role, Data] = {"codes": scaled.codes.load(), "scale": scaled.scale.load()}
        if scaled.zero_point and recipe.fits_zero_point:
            parts["zero_point"] = scaled.zero_point.load()
        decoded, _ = kernels.decode(Piece(parts["codes"], scaled.codes.dtype, scaled.scaling(box)))
        values = source.values(box).reshape(len(sources), -1).astype(np.float64)
        errors = values - decoded.reshape(values.shape)
        signals, noises = (np.square(each).sum(1).tolist() for each in (values, errors))
        for tally, signal, noise in zip(tallies, signals, noises, strict=True):
            tally.parts[:] = [Loss(signal, noise)]
        return parts


class _BatchedPart(Array):
    """The codes, scales or zero points of one tensor of a batch."""

    __slots__ = ("batch", "index", "role")

    def __init__(self, batch: _Batch, index: int, role: _Role, template: Array) -> None:
        self.shape, self.dtype = template.shape, template.dtype
        self.batch, self.index, self.role = batch, index, role

    def read(self, box: Box) -> Data:
        return self.batch.part(self.index, self.role)[box]

    def load(self) -> Data:
        return self.batch.part(self.index, self.role)

    @property
    def late(self) -> bool:
        return True
