"""A tensor's parameters in the dtypes that files hold, exactly or not at all."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from qtool import kernels
from qtool.arrays import Array, Cast, InMemory, Mapped, reshape, whole
from qtool.arrays.boxes import PIECE, touched
from qtool.errors import QtoolError
from qtool.kernels.dtypes import CARRIERS, E4M3, E8M0, OUTPUT_FLOATS
from qtool.kernels.operands import Data, Piece, Scaling
from qtool.schemes.scaled import Scaled, checked_zero_point, code_dtype, one_block
from qtool.schemes.tensor import Tensor
from qtool.schemes.types import TYPES, QType


def affine(tensor: Tensor, layout: str) -> Scaled:
    """The tensor as codes, scales and zero points of a type in the table, if that is all it is."""
    scaled = tensor.scaled
    if tensor.problem:
        raise tensor.problem
    if scaled is None or tensor.type not in TYPES or not scaled.has_own_table:
        why = f"it has no such type as this {tensor.type}"
    elif scaled.bias:
        why = "it has no place for an offset that is not a whole number of steps"
    elif scaled.block_shape != tensor.block_shape:
        why = "it has no place for groups whose members are scattered, as in activation order"
    else:
        return scaled
    raise QtoolError(
        "inexact",
        f"layout {layout} cannot hold it exactly: {why}; dequantize it, or quantize it anew",
        tensor.place,
    )


def narrowed(scale: Data, dtype: str) -> Data:
    """Float32 scales in the carrier of `dtype`, rounded to nearest; E8M0 takes the exponent."""
    if dtype == E8M0:
        return np.asarray(np.clip(np.frexp(scale)[1] + 126, 0, 254), np.uint8)
    if dtype == "float32":
        return scale
    if dtype in OUTPUT_FLOATS:
        return kernels.decode(Piece(scale, "float32"), dtype)[0]
    blocking = touched(whole(scale.shape), one_block(scale.shape))[1]
    unit = Scaling(blocking, np.ones((1,) * scale.ndim, np.float32))
    return kernels.encode(Piece(scale, "float32"), dtype, unit).data


def widened(stored: Data, dtype: str) -> Data:
    return kernels.decode(Piece(stored, dtype))[0]


def exactly(scale: Array, dtype: str) -> Array:
    """The scales as `dtype`. Reading fails at one that the dtype cannot hold."""
    if scale.dtype == dtype and not isinstance(scale, Scaled):
        return scale
    return Mapped(partial(_narrowed_exactly, dtype), dtype, Cast(scale, "float32", "inf"))


def _narrowed_exactly(dtype: str, scale: Data) -> Data:
    stored = narrowed(scale, dtype)
    if (inexact := widened(stored, dtype) != scale).any():
        kind = "a power of two" if dtype == E8M0 else f"a {dtype} value"
        found = scale[inexact].flat[0]
        raise QtoolError("inexact", f"scale {found:.9g} is not {kind}, as it must be to be stored")
    return stored


def stored_scale(scaled: Scaled, qtype: QType) -> tuple[Array, Array | None]:
    """The block scales, and for nvfp4 the float32 factor that multiplies them all."""
    scale = scaled.scale
    if qtype.scale_format == E4M3:
        blocks, factor = _two_levels(scale)
        return blocks, reshape(factor, (1,) * len(scale.shape))
    if scaled.element == "int32" and scale.size == 1 and not scale.late:
        return InMemory(scaled.scaling(whole(scaled.shape)).scale), None  # 0 stands for 1
    own = scale.dtype if scale.dtype in OUTPUT_FLOATS else None
    return (exactly(scale, dtype) if (dtype := qtype.scale_format or own) else Cast(scale)), None


def _two_levels(scale: Array) -> tuple[Array, Array]:
    if isinstance(scale, Scaled) and scale.element == E4M3 and scale.scale.size <= 1:
        factor = scale.scale if scale.size else InMemory(np.ones(1, np.float32))
        return scale.codes, exactly(factor, "float32")
    if scale.dtype != E4M3 and 0 < scale.size <= PIECE:
        # Products, as QTensor.scale gives them: the usual factor makes the largest block 448.
        products = scale.values(whole(scale.shape))
        usual = products.max() / np.float32(kernels.largest(E4M3))
        for factor_value in (usual, np.nextafter(usual, np.inf), np.nextafter(usual, 0)):
            with np.errstate(all="ignore"):
                blocks = narrowed(products / factor_value, E4M3)
                if np.array_equal(widened(blocks, E4M3) * factor_value, products):
                    return InMemory(blocks, E4M3), InMemory(np.array(factor_value, np.float32))
    return exactly(scale, E4M3), InMemory(np.ones(1, np.float32))


def stored_zero_point(scaled: Scaled) -> Array | None:
    """The zero points in the dtype of the codes."""
    zero_point = scaled.zero_point
    if zero_point is None or not TYPES[scaled.element].has_zero_point:
        return None
    if zero_point.dtype == scaled.element:
        return zero_point
    if CARRIERS[zero_point.dtype].name != zero_point.dtype:
        zero_point = Cast(zero_point)
    return Mapped(_checker(scaled.element), code_dtype(scaled.element), zero_point)


@cache
def _checker(element: str) -> Callable[[Data], Data]:
    return partial(_checked, element)


def _checked(element: str, zero_point: Data) -> Data:
    checked_zero_point(zero_point, element)
    return zero_point
