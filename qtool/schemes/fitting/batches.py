"""Small tensors of one shape, encoded as one stack: alone, each costs far more Python than work."""

from dataclasses import replace

import numpy as np

from qtool import kernels
from qtool.arrays import Array, Box, InMemory, Stacked, boxes, reshape, whole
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
        self._open: dict[object, _Batch | None] = {}
        self._tensors = self._values = 0

    def encode(self, source: Array, recipe: Recipe, tally: Tally, measure: bool) -> Scaled | Blocks:
        size, key = source.size, (source.shape, source.dtype, recipe)
        self._tensors, self._values = self._tensors + 1, self._values + size
        if self._tensors > _MOST_TENSORS or self._values > boxes.PIECE // 4:
            # A batch is kept in memory until its last tensor is written.
            self._open, self._tensors, self._values = {}, 1, size
        if key not in self._open:
            stacks = measure and source.shape and 0 < size <= boxes.PIECE // 64
            self._open[key] = _Batch(source, recipe) if stacks and _stacks(recipe) else None
        batch = self._open[key]
        return batch.add(source, tally) if batch else encode(source, recipe, tally, measure)


def _stacks(recipe: Recipe) -> bool:
    """Whether each block's parameters follow from its own values alone."""
    is_given = recipe.scale or recipe.moments or (recipe.zero_point and recipe.zero_point.size > 1)
    has_two_levels = recipe.scale_dtype == E4M3 or recipe.qtype.block_type
    return not is_given and not has_two_levels and not recipe.lenient


class _Batch:
    def __init__(self, first: Array, recipe: Recipe) -> None:
        self.recipe = recipe
        self.sources: list[Array] = []
        self.tallies: list[Tally] = []
        self.like = encode_scaled(first, recipe, None, False)
        self._made: list[Data] | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_made": None}

    def add(self, source: Array, tally: Tally) -> Scaled:
        like, index = self.like, len(self.sources)
        self.sources.append(source)
        self.tallies.append(tally)
        self._made = None
        zero_point = like.zero_point
        if zero_point and self.recipe.fits_zero_point:
            zero_point = _Part(self, index, 2, zero_point)
        codes, scale = _Part(self, index, 0, like.codes), _Part(self, index, 1, like.scale)
        return like.with_parts(codes, scale, zero_point)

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
        midpoint = recipe.zero_point and reshape(recipe.zero_point, ())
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


class _Part(Array):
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
