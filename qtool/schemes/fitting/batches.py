"""Encoding very many tensors, where the objects for each cost more than its work.

Small tensors of one shape are encoded as one stack. Others get their encoder only when it is their
turn. Either way the first of a kind serves as the pattern for the parts of the rest.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from qtool import kernels
from qtool.arrays import Array, Box, InMemory, Stacked, boxes, reshape, whole
from qtool.arrays.pipeline import Task
from qtool.errors import QtoolError
from qtool.kernels.dtypes import E4M3
from qtool.kernels.operands import Data, Piece
from qtool.schemes.fitting.encoding import encode, encode_scaled
from qtool.schemes.fitting.tally import Tally
from qtool.schemes.ggml import Blocks
from qtool.schemes.recipe import Recipe
from qtool.schemes.scaled import Scaled

_MOST_TENSORS = 512
_ROLES = ("codes", "scale", "zero_point")


class Encoder:
    """`encode`, with the same bytes, for many tensors that will be read in about this order."""

    def __init__(self) -> None:
        self._open: dict[object, _Batch] = {}
        self._tensors = self._values = 0
        self._patterns: dict[object, Scaled | None] = {}

    def encode(
        self, source: Array, recipe: Recipe, tally: Tally, measure: bool, file: str = ""
    ) -> Scaled | Blocks:
        """A stack keeps to one source `file`, so that a worker reads no other shard's."""
        size, key = source.size, (source.shape, source.dtype, recipe)
        if key not in self._patterns:
            if len(self._patterns) == _MOST_TENSORS:
                self._patterns.clear()
            is_plain = not (recipe.scale or recipe.scale_dtype == E4M3 or recipe.qtype.block_type)
            is_plain = is_plain and not recipe.moments
            self._patterns[key] = encode_scaled(source, recipe, None, False) if is_plain else None
        if not (like := self._patterns[key]):
            return encode(source, recipe, tally, measure)
        part: Callable[[int, Array], Array]
        if measure and not recipe.lenient and source.shape and 0 < size <= boxes.PIECE // 64:
            batch = self._batch((key, file), recipe, size)
            part = partial(_Stacked, batch, batch.add(source, tally))
        else:
            part = partial(_Deferred, _Waiting(source, recipe, tally, measure))
        zero_point = like.zero_point
        if zero_point and recipe.fits_zero_point:
            zero_point = part(2, zero_point)
        return like.with_parts(part(0, like.codes), part(1, like.scale), zero_point)

    def _batch(self, key: object, recipe: Recipe, size: int) -> "_Batch":
        self._tensors, self._values = self._tensors + 1, self._values + size
        if self._tensors > _MOST_TENSORS or self._values > boxes.PIECE // 4:
            # A batch is kept in memory until its last tensor is written.
            self._open, self._tensors, self._values = {}, 1, size
        if key not in self._open:
            self._open[key] = _Batch(recipe)
        return self._open[key]


class _Waiting:
    __slots__ = ("_made", "measure", "recipe", "source", "tally")

    def __init__(self, source: Array, recipe: Recipe, tally: Tally, measure: bool) -> None:
        self.source, self.recipe, self.tally, self.measure = source, recipe, tally, measure
        self._made: Scaled | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return _Waiting, (self.source, self.recipe, self.tally, self.measure)

    def part(self, role: int) -> Array:
        if self._made is None:
            self._made = encode_scaled(self.source, self.recipe, self.tally, self.measure)
        part: Array = getattr(self._made, _ROLES[role])
        return part


class _Deferred(Array):
    """One tensor's codes, scales or zero points."""

    __slots__ = ("role", "waiting")

    def __init__(self, waiting: _Waiting, role: int, like: Array) -> None:
        self.shape, self.dtype, self.waiting, self.role = like.shape, like.dtype, waiting, role

    def read(self, box: Box) -> Data:
        return self.waiting.part(self.role).read(box)

    def pieces(self) -> Iterator[Box]:
        return self.waiting.part(self.role).pieces()

    def prepare(self) -> Iterator[Task]:
        return self.waiting.part(self.role).prepare()

    @property
    def late(self) -> bool:
        return self.role > 0 or self.waiting.part(0).late

    @property
    def values_per_element(self) -> int:
        return self.waiting.part(self.role).values_per_element


class _Batch:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.sources: list[Array] = []
        self.tallies: list[Tally] = []
        self._made: list[Data] | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_made": None}

    def add(self, source: Array, tally: Tally) -> int:
        self.sources.append(source)
        self.tallies.append(tally)
        self._made = None
        return len(self.sources) - 1

    def part(self, index: int, role: int) -> Data:
        made = self._made
        if made is None:
            try:
                made = self._encoded(self.sources, self.tallies)
            except QtoolError:  # then each is done alone, so that the error is the right one's
                made = []
            self._made = made
        if made:
            found: Data = made[role][index]
        else:
            found = self._encoded([self.sources[index]], [self.tallies[index]])[role][0]
        return found

    def _encoded(self, sources: list[Array], tallies: list[Tally]) -> list[Data]:
        stack, recipe = Stacked(sources), self.recipe
        source, box = InMemory(stack.load(), stack.dtype), whole(stack.shape)
        midpoint = recipe.zero_point and reshape(recipe.zero_point, ())  # if symmetric
        recipe = replace(recipe, block_shape=(1, *recipe.block_shape), zero_point=midpoint)
        scaled = encode_scaled(source, recipe, None, False)
        made = [getattr(scaled, role).load() for role in _ROLES[: 2 + recipe.fits_zero_point]]
        decoded = kernels.decode(Piece(made[0], scaled.codes.dtype, scaled.scaling(box)))[0]
        values = source.values(box).reshape(len(sources), -1).astype(np.float64)
        errors = values - decoded.reshape(values.shape)
        signals, noises = (np.square(each).sum(1).tolist() for each in (values, errors))
        for tally, signal, noise in zip(tallies, signals, noises, strict=True):
            tally.parts[:] = [(signal, noise, 0)]
        return made


class _Stacked(Array):
    """One tensor's codes, scales or zero points."""

    __slots__ = ("batch", "index", "role")

    def __init__(self, batch: _Batch, index: int, role: int, like: Array) -> None:
        self.shape, self.dtype = like.shape, like.dtype
        self.batch, self.index, self.role = batch, index, role

    def read(self, box: Box) -> Data:
        return self.batch.part(self.index, self.role)[box]

    def load(self) -> Data:
        return self.batch.part(self.index, self.role)

    @property
    def late(self) -> bool:
        return True
