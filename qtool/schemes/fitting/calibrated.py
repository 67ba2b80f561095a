"""Fitting and rounding codes with scales, under the statistics of a matrix's inputs."""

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
from qtool.schemes.fitting.moments import matrices, spans
from qtool.schemes.recipe import Recipe


def weighs(recipe: Recipe) -> bool:
    """Whether the values that share a scale differ in what their errors cost."""
    return recipe.moments is not None and recipe.block_shape[recipe.moments.axis] > 1


def has_groups(recipe: Recipe) -> bool:
    """Whether `fit` takes the recipe: it needs blocks that each lie within one output's inputs."""
    assert recipe.moments
    return recipe.has_levels and prod(recipe.block_shape) == recipe.block_shape[recipe.moments.axis]


def weights_in(box: Box, recipe: Recipe) -> Data:
    """What an error costs at each place in a box, up to 1, shaped to broadcast against it."""
    moments = recipe.moments
    assert moments
    inputs = box[moments.axis]
    weights = np.ones((*extent(box)[:-2], 1, inputs.stop - inputs.start), np.float32)
    for index, costs in matrices(moments, box):
        if (known := costs.weights()) is not None:
            weights[index] = known[inputs]
    return moments.upright(weights)


def fit(
    values: Data, box: Box, recipe: Recipe, unit: float, plain: Callable[[], FittedScales]
) -> FittedScales:
    """Search the parameters of whole groups. Matrices without statistics get the `plain` ones."""
    moments, plain = recipe.moments, cache(plain)
    assert moments
    length, grid = prod(recipe.block_shape), grid_shape(values.shape, recipe.block_shape)
    search = group_search(
        recipe.qtype.element,
        recipe.zero_point.load().item() if recipe.zero_point else 0,
        length,
        "zero_point" if recipe.fits_zero_point else "none",
        recipe.negative,
        recipe.scale_dtype,
    )._replace(unit=unit)
    scale, zero_point = np.empty(grid, np.float32), np.zeros(grid, np.int32)
    for index, costs in matrices(moments, box):
        if (weights := costs.weights()) is None:
            scale[index] = plain().scale[index]
            if (fitted := plain().zero_point) is not None:
                zero_point[index] = fitted[index]
            continue
        rows, weights = moments.upright(values[index]), weights[box[moments.axis]]
        if spare := -len(weights) % length:
            rows, weights = np.pad(rows, ((0, 0), (0, spare))), np.pad(weights, (0, spare))
        found = kernels.fit_groups(rows, weights, search)
        scale[index] = moments.upright(np.where(found.scale == 0, np.float32(1), found.scale))
        zero_point[index] = moments.upright(found.offset)
    return FittedScales(scale, zero_point if recipe.fits_zero_point else None)


def rounded(values: Data, box: Box, scaling: Scaling, recipe: Recipe) -> Codes:
    """The codes of finite values in whole spans, each making up for the errors before it."""
    moments, element = recipe.moments, recipe.qtype.element
    assert moments
    levels, codes = levels_of(element)
    blocks = [
        (np.arange(length) + offset) // size
        for length, size, offset in zip(values.shape, *scaling.blocking, strict=True)
    ]
    of_output, of_input = blocks[-3 - moments.axis], blocks[moments.axis]
    places, signal, noise = np.empty(values.shape, np.uint8), 0.0, 0.0
    for index, costs in matrices(moments, box):
        matrix = tuple(block[at] for block, at in zip(blocks, index, strict=False))
        scale, zero_point = (
            None if each is None else moments.upright(each[matrix])[of_output]
            for each in (scaling.scale, scaling.zero_point)
        )
        assert scale is not None
        rows, out = moments.upright(values[index]), moments.upright(places[index])
        for span, own in spans(box[moments.axis]):
            group_of = of_input[own]
            groups = np.s_[:, group_of[0] : group_of[-1] + 1]
            out[:, own], more_signal, more_noise = kernels.round_groups(
                rows[:, own],
                levels,
                group_of - group_of[0],
                scale[groups],
                None if zero_point is None else zero_point[groups],
                feedback=costs.feedback(span),
            )
            signal, noise = signal + more_signal, noise + more_noise
    data = places + codes[0] if levels.table is None else codes.take(places)
    return Codes(data.view(CARRIERS[element]), 0, signal, noise)
