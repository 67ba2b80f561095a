"""Everything that decides one tensor's codes, with the defaults filled in."""

from dataclasses import dataclass, replace
from math import prod

from qtool.arrays import Array, InMemory, grid_shape
from qtool.errors import QtoolError
from qtool.kernels.operands import Rounding, Shape
from qtool.schemes.blocking import default_blocks, inferred_blocks, on_grid, stated_blocks
from qtool.schemes.scaled import constant, given_zero_point, one_block
from qtool.schemes.settings import Settings
from qtool.schemes.types import TYPES, QType


@dataclass(frozen=True, slots=True, eq=False)
class Recipe:
    qtype: QType
    block_shape: Shape
    rounding: Rounding
    method: str
    scale_dtype: str
    fits_zero_point: bool = False
    scale: Array | None = None  # given, so not fitted
    zero_point: Array | None = None  # given, or the midpoint of a symmetric unsigned type
    negative: bool = False  # whether a fitted scale may be negative
    saturate: bool = True
    #: Whether NaN and infinity are encoded as best they can be, and not refused.
    lenient: bool = False


def recipe_for(shape: Shape, settings: Settings, usual_blocks: Shape | None = None) -> Recipe:
    """`usual_blocks` replaces the type's default blocks, unless a specification fixes those."""
    qtype = TYPES[settings.type or "int8"]
    _refuse_contradictions(qtype, settings)
    scale, zero_point = settings.scale, settings.zero_point
    assert not isinstance(scale, str) and not isinstance(zero_point, str)
    blocks = _blocks(shape, qtype, settings, [p for p in (scale, zero_point) if p], usual_blocks)
    asymmetric = qtype.asymmetric if settings.symmetric is None else not settings.symmetric
    if zero_point is None and qtype.asymmetric and qtype.element.startswith("u") and not asymmetric:
        zero_point = constant(1 << (qtype.bits - 1), "int32")
    zero_point = given_zero_point(zero_point, qtype)
    narrow = qtype.bits < 8
    recipe = Recipe(
        qtype,
        blocks,
        settings.rounding or qtype.rounding,
        settings.method or ("mse" if narrow and qtype.is_integer else "minmax"),
        qtype.scale_format or settings.scale_dtype or ("bfloat16" if narrow else "float32"),
        zero_point=zero_point and on_grid(zero_point, shape, blocks),
    )
    if scale:
        return replace(recipe, scale=on_grid(scale, shape, blocks))
    # Arm's libraries, whose names the other integer types bear, want positive scales.
    return replace(recipe, fits_zero_point=asymmetric, negative=qtype.name == qtype.element)


def _blocks(
    shape: Shape, qtype: QType, settings: Settings, given: list[Array], usual: Shape | None
) -> Shape:
    stated, default = stated_blocks(shape, settings), default_blocks(shape, qtype)
    if qtype.scale_format:
        if stated not in (None, default):
            message = f"{qtype.name} always has groups of {qtype.blocks} along the last axis"
            raise QtoolError("usage", f"{message}; leave out the block options")
        return default
    if stated is not None:
        return stated
    default = default if usual is None else usual
    listed = next((parameter for parameter in given if parameter.size != 1), None)
    if listed is None:
        return one_block(shape) if given else default
    grid = grid_shape(shape, default)
    return (
        default if listed.shape in (grid, (prod(grid),)) else inferred_blocks(shape, listed.shape)
    )


def _refuse_contradictions(qtype: QType, settings: Settings) -> None:
    scale, wrong = settings.scale, None
    if settings.zero_point is not None and scale is None:
        wrong = "--zero-point needs --scale; to have one fitted, use --asymmetric"
    elif isinstance(scale, InMemory) and not scale.data.all() and qtype.name != "int32":
        wrong = "a scale cannot be 0"
    elif settings.symmetric is False and not qtype.has_zero_point:
        wrong = f"{qtype.name} has no zero point, so it cannot be --asymmetric"
    elif settings.rounding not in (None, "half_even") and not qtype.is_integer:
        wrong = f"{qtype.name} always rounds to nearest; --rounding is for integer types"
    elif settings.scale_dtype and qtype.scale_format:
        wrong = f"{qtype.name} always has {qtype.scale_format} scales; leave out --scale-dtype"
    if wrong:
        raise QtoolError("usage", wrong)
