"""The `minmax` method: parameters from each block's range. Its results must never change."""

from typing import NamedTuple

import numpy as np

from qtool import kernels
from qtool.kernels.dtypes import E4M3, E8M0, integer_range
from qtool.kernels.operands import Data
from qtool.schemes.parameters import narrowed, widened
from qtool.schemes.recipe import THROUGH_EXTREME, Recipe

_ONE = np.float32(1)


class FittedScales(NamedTuple):
    """The parameters of some blocks, with one entry for each."""

    scale: Data  # float32 values that the recipe's scale dtype holds exactly
    zero_point: Data | None = None  # int32, where it is fitted


def minmax(low: Data, high: Data, recipe: Recipe, tensor_scale: np.float32 = _ONE) -> FittedScales:
    """Fit blocks whose finite values, and 0, lie from `low` to `high`. All steps are float32."""
    with np.errstate(all="ignore"):
        if recipe.fits_zero_point:
            fit = _through_extreme if recipe.method == THROUGH_EXTREME else _asymmetric
            return fit(low, high, recipe)
        peak, highest = np.maximum(-low, high), _highest_level(recipe)
        if recipe.scale_dtype == E8M0:
            # OCP MX: the peak's power of two, over the element format's largest power of two.
            exponent = np.maximum(np.frexp(peak)[1] - np.frexp(highest)[1], -127)
            scale = np.ldexp(_ONE, exponent)
        elif recipe.scale_dtype == E4M3:
            nearest = widened(narrowed(np.asarray(peak / (highest * tensor_scale)), E4M3), E4M3)
            smallest_positive = kernels.code_values(E4M3)[1]
            scale = np.maximum(nearest, smallest_positive)
        else:
            scale = kernels.round_scale(np.asarray(peak / highest), recipe.scale_dtype)
        return FittedScales(np.where(peak == 0, _ONE, scale))


def nvfp4_tensor_scale(peak: float) -> np.float32:
    """nvfp4's scale for a whole tensor, under which its largest block scale is E4M3's largest.

    It is kept large enough that its product with a block scale is never 0.
    """
    with np.errstate(under="ignore"):
        factor = np.float32(peak) / np.float32(6 * 448)
    return max(factor, np.float32(2.0**-126)) if peak else _ONE


def _highest_level(recipe: Recipe) -> np.float32:
    """The largest positive value of a code, less the midpoint if the type is unsigned."""
    qtype = recipe.qtype
    return np.float32(
        (1 << (qtype.bits - 1)) - 1 if qtype.is_integer else kernels.largest(qtype.element)
    )


def _asymmetric(low: Data, high: Data, recipe: Recipe) -> FittedScales:
    lowest, highest = integer_range(recipe.qtype.element)
    steps, span = np.float32(highest - lowest), high - low
    scale = np.where(np.isinf(span), high / steps - low / steps, span / steps)
    scale = np.where(span == 0, _ONE, kernels.round_scale(scale, recipe.scale_dtype))
    zero_point = np.rint(np.float32(lowest) - low / scale).astype(np.float64)
    return FittedScales(scale, np.asarray(np.clip(zero_point, lowest, highest), np.int32))


def _through_extreme(low: Data, high: Data, recipe: Recipe) -> FittedScales:
    """Levels that nearly span the range, and hit both 0 and the value of the largest magnitude."""
    lowest, highest = integer_range(recipe.qtype.element)
    steps, peak = np.float32(highest - lowest), np.maximum(-low, high)
    share = np.fmin(peak / (high / 2 - low / 2) / 2, _ONE)  # of the range; 1 for a block of zeros
    steps_to_peak = np.rint(steps * share)
    scale = np.where(peak == 0, _ONE, kernels.round_scale(peak / steps_to_peak, recipe.scale_dtype))
    below_zero = np.where(high > -low, steps - steps_to_peak, steps_to_peak)
    return FittedScales(scale, np.asarray(below_zero + lowest, np.int32))
