"""Putting existing codes together with parameters that come with no statement of their blocks."""

from qtool.arrays import Array, InMemory, reinterpret
from qtool.errors import QtoolError
from qtool.kernels.dtypes import E8M0, FLOAT8, FLOATS
from qtool.schemes.blocking import blocks_for, default_blocks, on_grid
from qtool.schemes.scaled import Scaled, given_zero_point
from qtool.schemes.settings import Settings
from qtool.schemes.types import QType


def with_parameters(
    codes: Array, qtype: QType, scale: Array, zero_point: Array | None, settings: Settings
) -> Scaled:
    """The blocks are those of the settings, else of the type's specification, else inferred."""
    scale, shape = _usable(scale, qtype), codes.shape
    if qtype.scale_format and not settings.has_blocks:
        blocks = default_blocks(shape, qtype)
    else:
        blocks = blocks_for(shape, settings, [scale, *filter(None, [zero_point])])
    zero_point = given_zero_point(zero_point, qtype)
    zero_point = zero_point and on_grid(zero_point, shape, blocks)
    return Scaled(codes, qtype.element, on_grid(scale, shape, blocks), blocks, zero_point)


def _usable(scale: Array, qtype: QType) -> Array:
    if qtype.scale_format and scale.dtype == "uint8":
        return reinterpret(scale, qtype.scale_format)
    if scale.dtype not in (*FLOATS, *FLOAT8, E8M0):
        raise QtoolError(
            "bad_scale",
            f"its scale is stored as {scale.dtype}, which could be a number or an exponent; "
            "store it as a float, or in --params give this tensor's `scale`, or its `type` if "
            "that is mxfp4 or mxfp8",
        )
    typed_zero = isinstance(scale, InMemory) and scale.size == 1 and not scale.data.any()
    if typed_zero and qtype.element != "int32":
        raise QtoolError("bad_scale", "a scale of 0 would make every value 0")
    return scale
