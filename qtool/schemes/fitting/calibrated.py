"""Fitting scales and rounding codes under calibration, for every type but GGML's.

Scales make each group's squared error least, with its columns weighted by the Hessian's diagonal.
Rounding then feeds each column's error back into the columns that follow, as GPTQ does.
"""

from collections.abc import Callable
from functools import cache
from math import prod

import numpy as np

from qtool import kernels
from qtool.arrays import Box, extent, grid_shape
from qtool.kernels.dtypes import CARRIERS
from qtool.kernels.groups import GroupSearch, Levels
from qtool.kernels.operands import Codes, Data, Piece, Scaling
from qtool.schemes.fitting.candidates import group_search, levels_of
from qtool.schemes.fitting.feedback import Span, round_in_turn
from qtool.schemes.fitting.minmax import FittedScales
from qtool.schemes.moments import SPAN, MatrixMoments, Moments, matrices, shifted, spans
from qtool.schemes.recipe import Recipe


def affects_scales(recipe: Recipe) -> bool:
    """Whether a block spans several inputs, so that its values differ in what their errors cost."""
    return recipe.moments is not None and recipe.block_shape[recipe.moments.input_axis] > 1


def can_fit(recipe: Recipe) -> bool:
    """Whether `fit` takes the recipe: each block must be a group of one output's inputs."""
    assert recipe.moments
    is_in_one_row = prod(recipe.block_shape) == recipe.block_shape[recipe.moments.input_axis]
    return recipe.has_levels and is_in_one_row


def fits_in_turn(recipe: Recipe) -> bool:
    """Whether `fit` chooses each span's scales once it knows what earlier spans left to it."""
    moments = recipe.moments
    if not (moments and moments.joins_spans and recipe.feeds_back and can_fit(recipe)):
        return False
    return SPAN % prod(recipe.block_shape) == 0


def weights_in(box: Box, recipe: Recipe) -> Data:
    """What an error costs at each place in a box, up to 1, shaped to broadcast against it."""
    moments = recipe.moments
    assert moments
    inputs = box[moments.input_axis]
    weights = np.ones((*extent(box)[:-2], 1, inputs.stop - inputs.start), np.float32)
    for index, matrix in matrices(moments, box):
        if (measured := matrix.column_weights()) is not None:
            weights[index] = measured[inputs]
    return moments.upright(weights)


def fit(
    values: Data,
    box: Box,
    recipe: Recipe,
    tensor_scale: float,
    uncalibrated: Callable[[], FittedScales],
) -> FittedScales:
    """Search for the scales of a box of whole groups.

    A matrix of a stack that has no statistics takes its part of the `uncalibrated` fit.
    """
    moments, uncalibrated = recipe.moments, cache(uncalibrated)
    assert moments
    length, grid = prod(recipe.block_shape), grid_shape(values.shape, recipe.block_shape)
    search = group_search(
        recipe.qtype.element,
        midpoint=recipe.zero_point.load().item() if recipe.zero_point else 0,
        length=length,
        offset="zero_point" if recipe.fits_zero_point else "none",
        negative=recipe.negative,
        scale_dtype=recipe.scale_dtype,
    )._replace(unit=tensor_scale)
    scale, zero_point = np.empty(grid, np.float32), np.zeros(grid, np.int32)
    for index, matrix in matrices(moments, box):
        if (weights := matrix.column_weights()) is None:
            plain = uncalibrated()
            scale[index] = plain.scale[index]
            if plain.zero_point is not None:
                zero_point[index] = plain.zero_point[index]
            continue
        rows, place = moments.upright(values[index]), _place(box, moments)
        if fits_in_turn(recipe) and rows.shape[1] == moments.inputs:
            found = _fitted_in_turn(rows, place, matrix, search, recipe)
        else:
            found = _fitted(rows, weights[place[1]], search)
        scale[index], zero_point[index] = map(moments.upright, found)
    return FittedScales(scale, zero_point if recipe.fits_zero_point else None)


def _place(box: Box, moments: Moments) -> tuple[slice, slice]:
    return box[moments.output_axis], box[moments.input_axis]


def _fitted(rows: Data, weights: Data, search: GroupSearch) -> tuple[Data, Data]:
    """The scales and zero points of `[outputs, inputs]`."""
    if padding := -len(weights) % search.length:  # a row's last group may be short
        rows, weights = np.pad(rows, ((0, 0), (0, padding))), np.pad(weights, (0, padding))
    found = kernels.fit_groups(rows, weights, search)
    return np.where(found.scale == 0, np.float32(1), found.scale), found.offset


def _fitted_in_turn(
    rows: Data,
    place: tuple[slice, slice],
    matrix: MatrixMoments,
    search: GroupSearch,
    recipe: Recipe,
) -> tuple[Data, Data]:
    """The codes are dropped. Given these scales, `round_with_feedback` finds the same again."""
    length = search.length
    scale, zero_point = np.empty((2, len(rows), -(-rows.shape[1] // length)), np.float32)

    def round_span(which: Data | slice, span: Span, targets: Data) -> Data:
        groups = slice(span.columns.start // length, -(-span.columns.stop // length))
        own_scale, own_zero_point = _fitted(targets, span.weights, search)
        scale[which, groups], zero_point[which, groups] = own_scale, own_zero_point
        return _rounded(
            targets,
            search.levels,  # which are counted from any fixed zero point
            group_of=np.arange(targets.shape[1]) // length,
            scale=own_scale * np.float32(search.unit),
            zero_point=own_zero_point if recipe.fits_zero_point else None,
            span=span,
        )[1]

    round_in_turn(rows, place, matrix, "values", round_span)
    return scale, zero_point


def _rounded(
    targets: Data,
    levels: Levels,
    *,
    group_of: Data,
    scale: Data,
    zero_point: Data | None,
    span: Span | None,
) -> tuple[Data, Data]:
    """The index of each value's level, and the real value that this stands for."""
    indices, _, _ = kernels.round_groups(
        targets, levels, group_of, scale, zero_point, feedback=span and span.for_values
    )
    if levels.table is None:
        decoded = indices + np.float32(levels.low)
    else:
        decoded = levels.table.take(indices)
    if zero_point is not None:
        decoded -= zero_point.astype(np.float32).take(group_of, 1)
    with np.errstate(over="ignore"):
        return indices, decoded * scale.take(group_of, 1)


def round_with_feedback(values: Data, box: Box, scaling: Scaling, recipe: Recipe) -> Codes:
    """The codes of finite values, each of which makes up for the errors of those before it.

    The box must hold whole units of `Moments.feedback_unit`.
    """
    moments, element = recipe.moments, recipe.qtype.element
    assert moments
    levels, level_codes = levels_of(element)
    blocking, place = scaling.blocking, _place(box, moments)
    # For each axis, the block that each of the box's indices lies in.
    block_of = [
        (np.arange(length) + offset) // size
        for length, size, offset in zip(
            values.shape, blocking.block_shape, blocking.offset, strict=True
        )
    ]
    level_indices, decoded = np.empty(values.shape, np.uint8), np.empty(values.shape, np.float32)

    def by_row(parameter: Data, index: tuple[int, ...]) -> Data:
        """One matrix's parameters as `[outputs, groups]`, repeated where a block spans rows."""
        in_grid = tuple(block_of[axis][at] for axis, at in enumerate(index))
        rows: Data = moments.upright(parameter[in_grid])[block_of[moments.output_axis]]
        return rows

    def round_matrix(index: tuple[int, ...], matrix: MatrixMoments) -> Data:
        scale = by_row(scaling.scale, index)
        zero_point = None if scaling.zero_point is None else by_row(scaling.zero_point, index)
        rows, out = moments.upright(values[index]), moments.upright(level_indices[index])

        def round_columns(which: Data | slice, at: slice, targets: Data, span: Span | None) -> Data:
            within = shifted(at, place[1].start)
            group_of = block_of[moments.input_axis][within]
            groups = which, slice(group_of[0], group_of[-1] + 1)
            out[which, within], real = _rounded(
                targets,
                levels,
                group_of=group_of - group_of[0],
                scale=scale[groups],
                zero_point=None if zero_point is None else zero_point[groups],
                span=span,
            )
            return real

        def round_span(which: Data | slice, span: Span, targets: Data) -> Data:
            return round_columns(which, span.columns, targets, span)

        if matrix.diagonal().any():
            return round_in_turn(rows, place, matrix, "values", round_span)
        parts = [(at, rows[:, shifted(at, place[1].start)]) for at in spans(place[1])]
        return np.hstack([round_columns(slice(None), at, part, None) for at, part in parts])

    for index, matrix in matrices(moments, box):
        moments.upright(decoded[index])[...] = round_matrix(index, matrix)
    if levels.table is None:
        codes = level_indices + level_codes[0]
    else:
        codes = level_codes.take(level_indices)
    sums = kernels.error_sums(Piece(values, "float32"), Piece(decoded, "float32"))
    noise = np.inf if sums.mismatched else sums.dd
    return Codes(codes.view(CARRIERS[element]), nans=0, signal=sums.aa, noise=noise)
