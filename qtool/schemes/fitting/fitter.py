"""Fitting the scales and zero points of one tensor, piece by piece.

A file holds a tensor's codes and its scales in separate places, but both come from one reading of
the values. So the parameters are spooled as they are fitted, until it is their turn to be written.
"""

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
from qtool.kernels.dtypes import CARRIERS, E4M3
from qtool.kernels.operands import Blocking, BlockRanges, Data, Operand, Scaling, Shape
from qtool.schemes.fitting import calibrated, mse
from qtool.schemes.fitting.minmax import FittedScales, minmax, nvfp4_tensor_scale
from qtool.schemes.fitting.refusals import infinity_error, nan_error
from qtool.schemes.parameters import narrowed
from qtool.schemes.recipe import Recipe
from qtool.schemes.scaled import Scaled, clip_blocks, code_dtype, one_block
from qtool.storage.spool import Spool

#: Below this magnitude, no value is rounded to a level that decodes to infinity in float32.
_HUGE = 2.0**120


def encoding_unit(shape: Shape, block_shape: Shape, recipe: Recipe) -> Shape:
    """The smallest shape that holds whole blocks, and all that pass errors to each other."""
    if recipe.moments and recipe.feeds_back:
        block_shape = tuple(map(lcm, block_shape, recipe.moments.feedback_unit(len(shape))))
    return clip_blocks(block_shape, shape)


def _method(recipe: Recipe) -> Literal["minmax", "search", "calibrated", "trial"]:
    """How scales are found. "trial" is the slow way for what neither search kernel takes."""
    if not recipe.searches:
        return "minmax"
    if calibrated.affects_scales(recipe):
        is_short = prod(recipe.block_shape) <= mse.WHOLE_BLOCK
        return "calibrated" if is_short and calibrated.can_fit(recipe) else "trial"
    return "search" if mse.is_searchable(recipe) else "trial"


class Fitter:
    """Chooses and keeps the parameters of one tensor.

    Where whole blocks make up a piece, the encoder calls `fit` on each piece that it reads, so the
    source is read once. Larger blocks need a first pass over the source, and so do parameters that
    are written before their codes. `prepare` gives that pass as tasks for the threads. It is only
    for speed: a parameter that is read before it has been fitted is fitted then, on one thread.
    """

    __slots__ = (
        "_fitted_runs",
        "_known_tensor_scale",
        "_spools",
        "fits_while_encoding",
        "grid",
        "has_huge_values",
        "recipe",
        "source",
        "started",
    )

    def __init__(self, source: Array, recipe: Recipe) -> None:
        self.source = source
        self.recipe = recipe
        self.grid = grid_shape(source.shape, recipe.block_shape)
        unit = encoding_unit(source.shape, recipe.block_shape, recipe)
        self.fits_while_encoding = prod(band(source.shape, unit)) <= 4 * boxes.PIECE
        #: Whether a value has been seen that rounding could carry beyond the end of float32.
        self.has_huge_values = False
        self.started = False
        #: The runs of blocks that are fitted, as their start and stop in the grid's C order.
        self._fitted_runs: dict[int, int] = {}
        self._spools = {
            role: Spool(prod(shape) * CARRIERS[dtype].itemsize)
            for role, (shape, dtype) in self._parameter_forms().items()
        }
        #: nvfp4 alone has a scale for the whole tensor. It is None until that is known.
        self._known_tensor_scale = None if "tensor_scale" in self._spools else np.float32(1)

    def __reduce__(self) -> tuple[object, ...]:
        return Fitter, (self.source, self.recipe)

    def _parameter_forms(self) -> dict[str, tuple[Shape, str]]:
        """The shape and dtype of each parameter that is fitted, by its role."""
        recipe = self.recipe
        forms = {"scale": (self.grid, recipe.scale_dtype)}
        if recipe.fits_zero_point:
            forms["zero_point"] = (self.grid, code_dtype(recipe.qtype.element))
        if recipe.scale_dtype == E4M3:
            forms["tensor_scale"] = ((1,) * len(self.grid), "float32")
        return forms

    def parameters(self) -> tuple[Array, Array | None]:
        """The scales and zero points, as arrays that can be read once they are prepared."""
        arrays = {role: _SpooledParameter(self, role) for role in self._spools}
        scale: Array = arrays["scale"]
        if "tensor_scale" in arrays:
            scale = Scaled(scale, E4M3, arrays["tensor_scale"], one_block(self.grid))
        return scale, arrays.get("zero_point", self.recipe.zero_point)

    @property
    def is_small(self) -> bool:
        """Whether the passes should run in order, since threads would mostly wait for others."""
        return self.source.size * 16 <= boxes.PIECE

    @property
    def memory_factor(self) -> int:
        """How many times more memory fitting takes than plain encoding does."""
        is_trial = _method(self.recipe) == "trial"
        for_parameters = 3 // prod(self.recipe.block_shape)  # which counts only for tiny blocks
        return 1 + 2 * is_trial + for_parameters

    @property
    def has_first_pass(self) -> bool:
        return not self.fits_while_encoding or "tensor_scale" in self._spools

    def prepare(self, ahead_of_codes: bool) -> Iterator[Task]:
        """The tasks of any first pass. Only the first call gives some."""
        if self.started:
            return
        self.started = True
        self.fits_while_encoding = self.fits_while_encoding and not ahead_of_codes
        for task in self._passes(self.fits_while_encoding):
            if not self.is_small:
                yield task
            elif task is not BARRIER:
                yield task._replace(late=True)

    def can_fit(self, box: Box) -> bool:
        """Whether `fit` takes the box: it must be whole blocks, in one run of the grid."""
        if not self.fits_while_encoding or self._known_tensor_scale is None:
            return False
        blocks, _ = touched(box, self.recipe.block_shape)
        last_block = tuple([slice(part.stop - 1, part.stop) for part in blocks])
        first, last = flat_start(blocks, self.grid), flat_start(last_block, self.grid)
        is_run = last - first + 1 == prod(extent(blocks))
        return is_run and covered(blocks, self.recipe.block_shape, self.source.shape) == box

    def complete(self) -> None:
        """Fit the whole tensor now, unless that has been done."""
        end = 0
        while end in self._fitted_runs:
            end = self._fitted_runs[end]
        if end < prod(self.grid):
            run_tasks(self._passes(fits_while_encoding=False), threads=1)
        self._fitted_runs[0] = prod(self.grid) or 1

    def _passes(self, fits_while_encoding: bool) -> Iterator[Task]:
        shape, blocks = self.source.shape, self.recipe.block_shape
        if self._known_tensor_scale is None:
            found: list[BlockRanges] = []
            for box in () if self.recipe.tensor_scale else pieces(shape):
                _, blocking = touched(box, one_block(shape))
                work = partial(self._ranges, box, blocking)
                yield Task(work, done=found.append, size=prod(extent(box)))
            yield Task(partial(self._set_tensor_scale, found), late=True)
            yield BARRIER
        if fits_while_encoding:
            return
        if self.recipe.searches and prod(blocks) <= mse.WHOLE_BLOCK:
            if calibrated.fits_in_turn(self.recipe):
                blocks = band(shape, encoding_unit(shape, blocks, self.recipe))
            for box in pieces(shape, blocks):
                yield Task(partial(self.fit, box), size=self.memory_factor * prod(extent(box)))
        else:
            for region in pieces(self.grid, size=boxes.PIECE // 4):
                yield from self._fit_in_pieces(region)
        yield BARRIER

    def fit(self, box: Box, source: Operand | None = None) -> Scaling:
        """Fit and keep the parameters of a box made of whole blocks."""
        source = source or self.source.operand(box)
        blocks, blocking = touched(box, self.recipe.block_shape)
        ranges = self._ranges(box, blocking, source)
        self._note_huge_values(ranges.low, ranges.high)
        fit = self._fit_by_method(self.recipe, box, source, ranges.low, ranges.high)
        self._spool(blocks, fit)
        return self._scaling(blocking, fit)

    def _fit_by_method(
        self, recipe: Recipe, box: Box, source: Operand, low: Data, high: Data
    ) -> FittedScales:
        method, tensor_scale = _method(recipe), self._tensor_scale
        if method == "calibrated":
            plain = partial(
                self._fit_by_method, replace(recipe, moments=None), box, source, low, high
            )
            values, _ = kernels.decode(source)
            return calibrated.fit(values, box, recipe, tensor_scale.item(), uncalibrated=plain)
        if method == "trial":
            return mse.best(self._candidates(low, high), self._errors(box, source, low, high))
        fit = minmax(low, high, recipe, tensor_scale)
        return mse.search(source, fit, self._midpoint(fit), recipe) if method == "search" else fit

    def _fit_in_pieces(self, region: Box) -> Iterator[Task]:
        """Fit a box of the grid whose blocks are too large to read at once.

        One pass finds each block's range. To search, a second adds up each candidate's errors.
        """
        block_shape, recipe = self.recipe.block_shape, self.recipe
        low, high = np.zeros(extent(region), np.float32), np.zeros(extent(region), np.float32)
        errors: list[Data] = []

        def parts() -> Iterator[tuple[Box, Blocking, Box]]:
            """Each piece of the source, how it lies on its blocks, and their place in `region`."""
            for box in pieces_within(covered(region, block_shape, self.source.shape)):
                blocks, blocking = touched(box, block_shape)
                yield box, blocking, relative(blocks, region)

        def add_ranges(at: Box, ranges: BlockRanges) -> None:
            low[at], high[at] = np.minimum(low[at], ranges.low), np.maximum(high[at], ranges.high)

        def measure_candidates(box: Box, at: Box) -> list[Data]:
            ends = np.asarray(low[at]), np.asarray(high[at])
            return list(self._errors(box, self.source.operand(box), *ends))

        def add_errors(at: Box, found: list[Data]) -> None:
            errors.extend(np.zeros(low.shape, np.int64) for _ in found[len(errors) :])
            for total, part in zip(errors, found, strict=True):
                total[at] += part

        def finish() -> None:
            self._note_huge_values(low, high)
            fit = minmax(low, high, recipe, self._tensor_scale)
            self._spool(region, mse.best(self._candidates(low, high), errors) if errors else fit)

        for box, blocking, at in parts():
            work = partial(self._ranges, box, blocking)
            yield Task(work, done=partial(add_ranges, at), size=prod(extent(box)))
        if recipe.searches:
            yield BARRIER
            for box, _, at in parts():
                size = self.memory_factor * prod(extent(box))
                yield Task(partial(measure_candidates, box, at), partial(add_errors, at), size=size)
        yield Task(finish, late=True)

    def _ranges(self, box: Box, blocking: Blocking, source: Operand | None = None) -> BlockRanges:
        ranges = kernels.ranges(source or self.source.operand(box), blocking)
        if ranges.nans and not self.recipe.lenient:
            raise nan_error()
        if ranges.infinities and not self.recipe.lenient:
            raise infinity_error("give --scale, or --exclude it")
        return ranges

    def _note_huge_values(self, low: Data, high: Data) -> None:
        if not self.recipe.lenient and max(-float(low.min()), float(high.max())) >= _HUGE:
            self.has_huge_values = True

    def _set_tensor_scale(self, found: list[BlockRanges]) -> None:
        if given := self.recipe.tensor_scale:
            self._known_tensor_scale = np.float32(given.load().item())
        else:
            peak = max((max(-each.low.item(), each.high.item()) for each in found), default=0.0)
            self._known_tensor_scale = nvfp4_tensor_scale(peak)
        self._spools["tensor_scale"].write(0, np.asarray(self._tensor_scale))

    @property
    def _tensor_scale(self) -> np.float32:
        return self._known_tensor_scale or np.float32(1)

    def _candidates(self, low: Data, high: Data) -> Iterator[FittedScales]:
        return mse.candidates(low, high, self.recipe, self._tensor_scale)

    def _errors(self, box: Box, source: Operand, low: Data, high: Data) -> Iterator[Data]:
        """For each of the candidates, the error of each block that the box touches."""
        recipe = self.recipe
        _, blocking = touched(box, recipe.block_shape)
        scalings = (self._scaling(blocking, fit) for fit in self._candidates(low, high))
        weights = calibrated.weights_in(box, recipe) if calibrated.affects_scales(recipe) else None
        peaks = np.asarray(np.maximum(-low, high))
        return mse.trial_errors(source, scalings, peaks, recipe, weights)

    def _midpoint(self, fit: FittedScales) -> Data | None:
        """The fixed zero point of a symmetric unsigned type, once for each block."""
        midpoint = self.recipe.zero_point
        return np.full(fit.scale.shape, midpoint.load().item(), np.int32) if midpoint else None

    def _scaling(self, blocking: Blocking, fit: FittedScales) -> Scaling:
        scale = fit.scale if self._tensor_scale == 1 else np.asarray(fit.scale * self._tensor_scale)
        zero_point = self._midpoint(fit) if fit.zero_point is None else fit.zero_point
        return Scaling(blocking, scale, zero_point)

    def _spool(self, blocks: Box, fit: FittedScales) -> None:
        stored = {"scale": narrowed(fit.scale, self.recipe.scale_dtype)}
        if fit.zero_point is not None:
            stored["zero_point"] = fit.zero_point.astype(CARRIERS[self.recipe.qtype.element])
        start = flat_start(blocks, self.grid)
        for role, data in stored.items():
            self._spools[role].write(start * data.itemsize, data)
        self._fitted_runs[start] = max(start + fit.scale.size, self._fitted_runs.get(start, 0))


class _SpooledParameter(Stored):
    """The scales, the zero points or the tensor scale, read from where a `Fitter` spools them."""

    __slots__ = ("fitter", "role")

    def __init__(self, fitter: Fitter, role: str) -> None:
        shape, dtype = fitter._parameter_forms()[role]
        super().__init__(fitter._spools[role], offset=0, shape=shape, dtype=dtype)
        self.fitter, self.role = fitter, role

    def __reduce__(self) -> tuple[object, ...]:
        return _SpooledParameter, (self.fitter, self.role)

    def read(self, box: Box) -> Data:
        self.fitter.complete()
        return super().read(box)

    def prepare(self) -> Iterator[Task]:
        return self.fitter.prepare(ahead_of_codes=True)

    @property
    def late(self) -> bool:
        return True
