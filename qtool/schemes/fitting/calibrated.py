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
from qtool.kernels.operands import Codes, Data, Scaling
from qtool.schemes.fitting.candidates import group_search, levels_of
from qtool.schemes.fitting.minmax import FittedScales
from qtool.schemes.moments import matrices, spans
from qtool.schemes.recipe import Recipe


def affects_scales(recipe: Recipe) -> bool:
    """Whether a block spans several inputs, so that its values differ in what their errors cost."""
    return recipe.moments is not None and recipe.block_shape[recipe.moments.input_axis] > 1


def can_fit(recipe: Recipe) -> bool:
    """Whether `fit` takes the recipe: each block must be a group of one output's inputs."""
    assert recipe.moments
    is_in_one_row = prod(recipe.block_shape) == recipe.block_shape[recipe.moments.input_axis]
    return recipe.has_levels and is_in_one_row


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
        rows, weights = moments.upright(values[index]), weights[box[moments.input_axis]]
        if padding := -len(weights) % length:  # a row's last group may be short
            rows, weights = np.pad(rows, ((0, 0), (0, padding))), np.pad(weights, (0, padding))
        found = kernels.fit_groups(rows, weights, search)
        scale[index] = moments.upright(np.where(found.scale == 0, np.float32(1), found.scale))
        zero_point[index] = moments.upright(found.offset)
    return FittedScales(scale, zero_point if recipe.fits_zero_point else None)


def round_with_feedback(values: Data, box: Box, scaling: Scaling, recipe: Recipe) -> Codes:
    """The codes of finite values, each of which makes up for the errors before it in its span.

    The box must hold whole spans.
    """
    moments, element = recipe.moments, recipe.qtype.element
    assert moments
    levels, level_codes = levels_of(element)
    blocking = scaling.blocking
    # For each axis, the block that each of the box's indices lies in.
    block_of = [
        (np.arange(length) + offset) // size
        for length, size, offset in zip(
            values.shape, blocking.block_shape, blocking.offset, strict=True
        )
    ]

    def by_row(parameter: Data, index: tuple[int, ...]) -> Data:
        """One matrix's parameters as `[outputs, groups]`, repeated where a block spans rows."""
        in_grid = tuple(block_of[axis][at] for axis, at in enumerate(index))
        rows: Data = moments.upright(parameter[in_grid])[block_of[moments.output_axis]]
        return rows

    level_indices, signal, noise = np.empty(values.shape, np.uint8), 0.0, 0.0
    for index, matrix in matrices(moments, box):
        scale = by_row(scaling.scale, index)
        zero_point = None if scaling.zero_point is None else by_row(scaling.zero_point, index)
        rows, out = moments.upright(values[index]), moments.upright(level_indices[index])
        for span, within in spans(box[moments.input_axis]):
            group_of = block_of[moments.input_axis][within]
            groups = np.s_[:, group_of[0] : group_of[-1] + 1]
            out[:, within], span_signal, span_noise = kernels.round_groups(
                rows[:, within],
                levels,
                group_of=group_of - group_of[0],
                scale=scale[groups],
                zero_point=None if zero_point is None else zero_point[groups],
                feedback=matrix.feedback(span),
            )
            signal, noise = signal + span_signal, noise + span_noise
    if levels.table is None:
        codes = level_indices + level_codes[0]
    else:
        codes = level_codes.take(level_indices)
    return Codes(codes.view(CARRIERS[element]), nans=0, signal=signal, noise=noise)
