"""The `mse` method: of some fixed candidates, the parameters with the least squared error.

Integer blocks that fit in the cache go to the `search` kernel. All others are fitted by trial: the
block is encoded and decoded with each candidate. Those errors are summed as integers, so that the
sum is the same however the block is cut into pieces.
"""

from collections.abc import Iterable, Iterator
from math import prod

import numpy as np

from qtool import kernels
from qtool.arrays import grid_shape
from qtool.kernels.dtypes import E8M0
from qtool.kernels.grid import block_starts
from qtool.kernels.operands import Blocking, Data, Operand, Piece, Scaling, Shape
from qtool.schemes.fitting.minmax import FittedScales, minmax
from qtool.schemes.recipe import Recipe
from qtool.schemes.scaled import code_dtype

#: The most values in a block that is searched whole.
WHOLE_BLOCK = 1 << 16

# A trial multiplies the block's range by each of these. The first is minmax, which wins ties.
_INTEGER_FACTORS = (
    *(1, 0.97, 0.93, 0.88, 0.8, 0.7, 0.6, 0.5),
    *(0.42, 0.35, 0.28, 0.22, 0.16, 0.1, 0.05),
)
_FLOAT_FACTORS = (1, 0.7, 0.8, 0.88, 0.94, 1.06, 1.12, 1.2, 1.35, 1.5)
_POWER_FACTORS = (1, 2, 0.5)


def is_searchable(recipe: Recipe) -> bool:
    qtype = recipe.qtype
    return qtype.is_integer and qtype.bits <= 16 and prod(recipe.block_shape) <= WHOLE_BLOCK


def search(
    source: Operand, start: FittedScales, midpoint: Data | None, recipe: Recipe
) -> FittedScales:
    """Improve on the minmax fit of a piece made of whole blocks."""
    if isinstance(source, Piece) and source.scaling is None and not recipe.lenient:
        piece = source
    else:
        piece = Piece(_finite(source), "float32")
    zero_point = start.zero_point if midpoint is None else midpoint
    scale, zero_point = kernels.search(
        Piece(_block_rows(piece.data, recipe.block_shape), piece.dtype),
        recipe.qtype.element,
        start.scale.ravel(),
        None if zero_point is None else zero_point.ravel(),
        fit_zero_point=recipe.fits_zero_point,
        negative=recipe.negative,
        scale_dtype=recipe.scale_dtype,
        rounding=recipe.rounding,
    )
    grid = start.scale.shape
    fitted = zero_point.reshape(grid) if zero_point is not None and midpoint is None else None
    return FittedScales(scale.reshape(grid), fitted)


def candidates(
    low: Data, high: Data, recipe: Recipe, tensor_scale: np.float32
) -> Iterator[FittedScales]:
    """The fits that a trial compares: minmax, with each block's range narrowed or widened."""
    factors: tuple[float, ...] = _INTEGER_FACTORS if recipe.qtype.is_integer else _FLOAT_FACTORS
    limit = np.finfo(np.float32).max
    for factor in map(np.float32, _POWER_FACTORS if recipe.scale_dtype == E8M0 else factors):
        with np.errstate(over="ignore", under="ignore"):
            new_low, new_high = np.maximum(low * factor, -limit), np.minimum(high * factor, limit)
        yield minmax(new_low, new_high, recipe, tensor_scale)


def trial_errors(
    source: Operand, scalings: Iterable[Scaling], peak: Data, recipe: Recipe, weights: Data | None
) -> Iterator[Data]:
    """For each scaling, every block's squared error, relative to its `peak` and as an int64."""
    values, element = _finite(source), recipe.qtype.element
    # No relative error counts for more than 4, so a block's sum stays within 62 bits.
    unit = 2.0 ** (60 - prod(recipe.block_shape).bit_length())
    peaks = None
    for scaling in scalings:
        if peaks is None:  # decoding ones repeats each block's peak for each of its values
            ones = Piece(np.ones(values.shape, np.int8), "int8", Scaling(scaling.blocking, peak))
            peaks = np.maximum(kernels.decode(ones)[0], np.finfo(np.float32).smallest_subnormal)
        codes = kernels.encode(Piece(values, "float32"), element, scaling, recipe.rounding).data
        decoded = kernels.decode(Piece(codes, code_dtype(element), scaling))[0]
        with np.errstate(over="ignore", under="ignore"):
            errors = np.minimum(np.square((decoded - values) / peaks), np.float32(4))
            if weights is not None:
                errors *= weights
        yield _block_sums(np.asarray(errors * np.float32(unit), np.int64), scaling.blocking)


def best(fits: Iterable[FittedScales], errors: Iterable[Data]) -> FittedScales:
    """For each block, the first fit with the least error."""
    trials = zip(fits, errors, strict=True)
    (scale, zero_point), least = next(trials)
    for fit, error in trials:
        better = error < least
        least, scale = np.where(better, error, least), np.where(better, fit.scale, scale)
        if zero_point is not None and fit.zero_point is not None:
            zero_point = np.where(better, fit.zero_point, zero_point)
    return FittedScales(scale, zero_point)


def _finite(source: Operand) -> Data:
    """The real values, with 0 in place of NaN and infinity."""
    values = kernels.decode(source)[0]
    return np.where(np.isfinite(values), values, np.float32(0))


def _block_rows(data: Data, block_shape: Shape) -> Data:
    """One row for each block. Short blocks are padded with zeros, which encode exactly."""
    grid, rank = grid_shape(data.shape, block_shape), data.ndim
    padding = [(0, g * b - n) for g, b, n in zip(grid, block_shape, data.shape, strict=True)]
    if any(after for _, after in padding):
        data = np.pad(data, padding)
    split = data.reshape([n for pair in zip(grid, block_shape, strict=True) for n in pair])
    order = (*range(0, 2 * rank, 2), *range(1, 2 * rank, 2))
    return split.transpose(order).reshape(prod(grid), prod(block_shape))


def _block_sums(data: Data, blocking: Blocking) -> Data:
    for axis, (size, offset) in reversed(list(enumerate(zip(*blocking, strict=True)))):
        if size > 1:
            data = np.add.reduceat(data, block_starts(data.shape[axis], size, offset), axis)
    return data
