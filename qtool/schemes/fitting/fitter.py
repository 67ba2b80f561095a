"""Fitting one tensor's parameters, piece by piece, and keeping them until they are written."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import lcm, prod
from typing import Literal

import numpy as np

from qtool import kernels
from qtool.arrays import Array, Box, Stored, boxes, extent, grid_shape, pieces
from qtool.arrays.boxes import band, covered, flat_start, pieces_within, relative, touched
from qtool.arrays.pipeline import BARRIER, Task, run_tasks
from qtool.errors import QtoolError
from qtool.kernels.dtypes import CARRIERS, E4M3
from qtool.kernels.operands import Blocking, BlockRanges, Data, Operand, Scaling, Shape
from qtool.schemes.fitting import calibrated, mse
from qtool.schemes.fitting.minmax import FittedScales, minmax, nvfp4_tensor_scale
from qtool.schemes.fitting.moments import SPAN
from qtool.schemes.parameters import narrowed
from qtool.schemes.recipe import Recipe
from qtool.schemes.scaled import Scaled, clip_blocks, code_dtype, one_block
from qtool.storage.spool import Spool


def nan_error() -> QtoolError:
    return QtoolError("nonfinite", "it holds NaN, which cannot be quantized; mend or --exclude it")


def together(shape: Shape, recipe: Recipe, block_shape: Shape | None = None) -> Shape:
    """The least unit of whole blocks, by default the recipe's, that can be encoded by itself."""
    unit = list(block_shape or recipe.block_shape)
    if recipe.moments and recipe.feeds_back:
        unit[recipe.moments.axis] = lcm(unit[recipe.moments.axis], SPAN)
    return clip_blocks(tuple(unit), shape)


def _method(recipe: Recipe) -> Literal["minmax", "search", "calibrated", "try out"]:
    if not recipe.searches:
        return "minmax"
    if calibrated.weighs(recipe):
        is_short = prod(recipe.block_shape) <= mse.WHOLE_BLOCK
        return "calibrated" if is_short and calibrated.has_groups(recipe) else "try out"
    return "search" if mse.is_searchable(recipe) else "try out"


class Fitter:
    """Where whole blocks make up a piece, `fit` is called as each piece is encoded.

    Otherwise, or if the parameters are wanted before the codes, they take a pass of their own.
    `prepare` only lets threads share that pass: what is read before it is fitted is fitted then.
    """

    __slots__ = ("_kept", "_peak", "_spools", "grid", "in_passing", "recipe", "source", "started")

    def __init__(self, source: Array, recipe: Recipe) -> None:
        self.source = source
        self.recipe = recipe
        self.grid = grid_shape(source.shape, recipe.block_shape)
        self.in_passing = (
            prod(band(source.shape, together(source.shape, recipe))) <= 4 * boxes.PIECE
        )
        self.started = False
        self._kept: dict[int, int] = {}  # where each fitted run of the grid starts and stops
        self._spools = {
            role: Spool(prod(shape) * CARRIERS[dtype].itemsize)
            for role, (shape, dtype) in self._outputs().items()
        }
        self._peak = None if "tensor_scale" in self._spools else 0.0

    def __reduce__(self) -> tuple[object, ...]:
        return Fitter, (self.source, self.recipe)

    def _outputs(self) -> dict[str, tuple[Shape, str]]:
        recipe = self.recipe
        outputs = {"scale": (self.grid, recipe.scale_dtype)}
        if recipe.fits_zero_point:
            outputs["zero_point"] = (self.grid, code_dtype(recipe.qtype.element))
        if recipe.scale_dtype == E4M3:
            outputs["tensor_scale"] = ((1,) * len(self.grid), "float32")
        return outputs

    def parameters(self) -> tuple[Array, Array | None]:
        """The scales and zero points, as arrays that can be read once they are prepared."""
        arrays = {role: _Fitted(self, role) for role in self._spools}
        scale: Array = arrays["scale"]
        if "tensor_scale" in arrays:
            scale = Scaled(scale, E4M3, arrays["tensor_scale"], one_block(self.grid))
        return scale, arrays.get("zero_point", self.recipe.zero_point)

    @property
    def is_small(self) -> bool:
        """Whether its passes simply run in order: threads would gain less than waiting costs."""
        return self.source.size * 16 <= boxes.PIECE

    @property
    def weight(self) -> int:
        """The memory that fitting takes, in units of what plain encoding does."""
        tries_out = _method(self.recipe) == "try out"
        return 1 + 2 * tries_out + 3 // prod(self.recipe.block_shape)

    @property
    def has_first_pass(self) -> bool:
        return not self.in_passing or "tensor_scale" in self._spools

    def prepare(self, ahead_of_codes: bool) -> Iterator[Task]:
        if self.started:
            return
        self.started = True
        self.in_passing = self.in_passing and not ahead_of_codes
        for task in self._passes(self.in_passing):
            if not self.is_small:
                yield task
            elif task is not BARRIER:
                yield task._replace(late=True)

    def can_fit(self, box: Box) -> bool:
        """Whether `fit` takes the box: whole blocks, which lie together on the grid."""
        if not self.in_passing or self._peak is None:
            return False
        blocks = touched(box, self.recipe.block_shape)[0]
        first, last = flat_start(blocks, self.grid), tuple(slice(p.stop - 1, 0) for p in blocks)
        is_run = flat_start(last, self.grid) - first + 1 == prod(extent(blocks))
        return is_run and covered(blocks, self.recipe.block_shape, self.source.shape) == box

    def complete(self) -> None:
        """Fit the whole tensor now, unless that has been done."""
        end = 0
        while end in self._kept:
            end = self._kept[end]
        if end < prod(self.grid):
            run_tasks(self._passes(in_passing=False), threads=1)
        self._kept[0] = prod(self.grid) or 1

    def _passes(self, in_passing: bool) -> Iterator[Task]:
        shape, blocks = self.source.shape, self.recipe.block_shape
        if self._peak is None:
            found: list[BlockRanges] = []
            for box in pieces(shape):
                work = partial(self._ranges, box, touched(box, one_block(shape))[1])
                yield Task(work, found.append, prod(extent(box)))
            yield Task(partial(self._note_peak, found), late=True)
            yield BARRIER
        if in_passing:
            return
        if self.recipe.searches and prod(blocks) <= mse.WHOLE_BLOCK:
            for box in pieces(shape, blocks):
                yield Task(partial(self.fit, box), size=self.weight * prod(extent(box)))
        else:
            for region in pieces(self.grid, size=boxes.PIECE // 4):
                yield from self._fit_in_pieces(region)
        yield BARRIER

    def fit(self, box: Box, source: Operand | None = None) -> Scaling:
        """Fit and keep the parameters of a box made of whole blocks."""
        source = source or self.source.operand(box)
        blocks, blocking = touched(box, self.recipe.block_shape)
        low, high, *_ = self._ranges(box, blocking, source)
        fit = self._fitted(self.recipe, box, source, low, high)
        self._keep(blocks, fit)
        return self._scaling(blocking, fit)

    def _fitted(
        self, recipe: Recipe, box: Box, source: Operand, low: Data, high: Data
    ) -> FittedScales:
        method, unit = _method(recipe), self._tensor_scale
        if method == "calibrated":
            plain = partial(self._fitted, replace(recipe, moments=None), box, source, low, high)
            return calibrated.fit(kernels.decode(source)[0], box, recipe, unit.item(), plain)
        if method == "try out":
            return mse.best(self._candidates(low, high), self._errors(box, source, low, high))
        fit = minmax(low, high, recipe, unit)
        return mse.search(source, fit, self._midpoint(fit), recipe) if method == "search" else fit

    def _fit_in_pieces(self, region: Box) -> Iterator[Task]:
        """Fit a box of the grid whose blocks are too large to read at once."""
        block_shape, recipe = self.recipe.block_shape, self.recipe
        low, high = np.zeros(extent(region), np.float32), np.zeros(extent(region), np.float32)
        errors: list[Data] = []

        def parts() -> Iterator[tuple[Box, Blocking, Box]]:
            for box in pieces_within(covered(region, block_shape, self.source.shape)):
                blocks, blocking = touched(box, block_shape)
                yield box, blocking, relative(blocks, region)

        def widen(at: Box, ranges: BlockRanges) -> None:
            low[at], high[at] = np.minimum(low[at], ranges.low), np.maximum(high[at], ranges.high)

        def try_out(box: Box, at: Box) -> list[Data]:
            ends = np.asarray(low[at]), np.asarray(high[at])
            return list(self._errors(box, self.source.operand(box), *ends))

        def add(at: Box, found: list[Data]) -> None:
            errors.extend(np.zeros(low.shape, np.int64) for _ in found[len(errors) :])
            for total, part in zip(errors, found, strict=True):
                total[at] += part

        def finish() -> None:
            fit = minmax(low, high, recipe, self._tensor_scale)
            self._keep(region, mse.best(self._candidates(low, high), errors) if errors else fit)

        for box, blocking, at in parts():
            yield Task(partial(self._ranges, box, blocking), partial(widen, at), prod(extent(box)))
        if recipe.searches:
            yield BARRIER
            for box, _, at in parts():
                work = partial(try_out, box, at)
                yield Task(work, partial(add, at), self.weight * prod(extent(box)))
        yield Task(finish, late=True)

    def _ranges(self, box: Box, blocking: Blocking, source: Operand | None = None) -> BlockRanges:
        ranges = kernels.ranges(source or self.source.operand(box), blocking)
        if ranges.nans and not self.recipe.lenient:
            raise nan_error()
        if ranges.infinities and not self.recipe.lenient:
            raise QtoolError(
                "nonfinite",
                "it holds infinity, to which no scale can be fitted; give --scale, or --exclude it",
            )
        return ranges

    def _note_peak(self, found: list[BlockRanges]) -> None:
        self._peak = max((max(-each.low.item(), each.high.item()) for each in found), default=0.0)
        self._spools["tensor_scale"].write(0, np.asarray(self._tensor_scale))

    @property
    def _tensor_scale(self) -> np.float32:
        return nvfp4_tensor_scale(self._peak or 0.0)

    def _candidates(self, low: Data, high: Data) -> Iterator[FittedScales]:
        return mse.candidates(low, high, self.recipe, self._tensor_scale)

    def _errors(self, box: Box, source: Operand, low: Data, high: Data) -> Iterator[Data]:
        recipe, blocking = self.recipe, touched(box, self.recipe.block_shape)[1]
        scalings = (self._scaling(blocking, fit) for fit in self._candidates(low, high))
        weights = calibrated.weights_in(box, recipe) if calibrated.weighs(recipe) else None
        return mse.trial_errors(
            source, scalings, np.asarray(np.maximum(-low, high)), recipe, weights
        )

    def _midpoint(self, fit: FittedScales) -> Data | None:
        midpoint = self.recipe.zero_point
        return np.full(fit.scale.shape, midpoint.load().item(), np.int32) if midpoint else None

    def _scaling(self, blocking: Blocking, fit: FittedScales) -> Scaling:
        scale = np.asarray(fit.scale * self._tensor_scale) if self._peak else fit.scale
        zero_point = self._midpoint(fit) if fit.zero_point is None else fit.zero_point
        return Scaling(blocking, scale, zero_point)

    def _keep(self, blocks: Box, fit: FittedScales) -> None:
        stored = {"scale": narrowed(fit.scale, self.recipe.scale_dtype)}
        if fit.zero_point is not None:
            stored["zero_point"] = fit.zero_point.astype(CARRIERS[self.recipe.qtype.element])
        start = flat_start(blocks, self.grid)
        for role, data in stored.items():
            self._spools[role].write(start * data.itemsize, data)
        self._kept[start] = max(start + fit.scale.size, self._kept.get(start, 0))


class _Fitted(Stored):
    __slots__ = ("fitter", "role")

    def __init__(self, fitter: Fitter, role: str) -> None:
        super().__init__(fitter._spools[role], 0, *fitter._outputs()[role])
        self.fitter, self.role = fitter, role

    def __reduce__(self) -> tuple[object, ...]:
        return _Fitted, (self.fitter, self.role)

    def read(self, box: Box) -> Data:
        self.fitter.complete()
        return super().read(box)

    def prepare(self) -> Iterator[Task]:
        return self.fitter.prepare(ahead_of_codes=True)

    @property
    def late(self) -> bool:
        return True
