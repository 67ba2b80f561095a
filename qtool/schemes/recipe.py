"""Everything that decides one tensor's codes, with the defaults filled in."""

from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING

from qtool.arrays import Array, InMemory, grid_shape
from qtool.errors import QtoolError
from qtool.kernels.dtypes import FLOAT8
from qtool.kernels.operands import Rounding, Shape
from qtool.schemes.blocking import default_blocks, inferred_blocks, on_grid, stated_blocks
from qtool.schemes.scaled import constant, given_zero_point, one_block
from qtool.schemes.settings import Settings, flag
from qtool.schemes.types import TYPES, QType

if TYPE_CHECKING:
    from qtool.schemes.moments import Moments

#: A form of `minmax` that a layout may choose, in which each block's largest weight is exact.
THROUGH_EXTREME = "through_extreme"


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
    tensor_scale: Array | None = None  # nvfp4's factor for the whole tensor, if that is given
    negative: bool = False  # whether a fitted scale may be negative
    saturate: bool = True
    #: Whether NaN and infinity are encoded as best they can be, and not refused.
    lenient: bool = False
    moments: "Moments | None" = None  # with these, errors are weighed by what they cost
    is_method_given: bool = False  # if not, statistics bring a search with them

    @property
    def searches(self) -> bool:
        """Whether scales are searched for, and not taken from each block's range."""
        if self.moments is None or self.is_method_given:
            return self.method == "mse"
        return self.qtype.element not in FLOAT8  # whose relative errors no scale changes

    @property
    def has_levels(self) -> bool:
        """Whether each value goes to the nearest of at most 256 levels."""
        return self.qtype.bits <= 8 and self.rounding != "to_zero" and not self.lenient

    @property
    def feeds_back(self) -> bool:
        """Whether each input's rounding errors are passed on to other inputs."""
        return self.has_levels and self.moments is not None and self.moments.correlation is not None


def recipe_for(shape: Shape, settings: Settings, usual_blocks: Shape | None = None) -> Recipe:
    """`usual_blocks` replaces the type's default blocks, unless a specification fixes those."""
    qtype = TYPES[settings.type or "int8"]
    if qtype.block_type:
        return _block_recipe(shape, qtype, settings)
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
        is_method_given=settings.method is not None,
    )
    if scale:
        return replace(recipe, scale=on_grid(scale, shape, blocks))
    # Arm's libraries, whose names the other integer types bear, want positive scales.
    return replace(recipe, fits_zero_point=asymmetric, negative=qtype.name == qtype.element)


def _block_recipe(shape: Shape, qtype: QType, settings: Settings) -> Recipe:
    assert qtype.block_type
    name, length, _ = qtype.block_type
    if fixed := [flag(key) for key in settings.said() if key not in ("type", "method")]:
        message = f"{name} fixes its own blocks, scales and rounding; leave out {', '.join(fixed)}"
        raise QtoolError("usage", message)
    if not shape or shape[-1] % length:
        message = f"{name} needs rows of a multiple of {length} values, not shape {list(shape)}"
        raise QtoolError("usage", message)
    blocks = (*[1] * (len(shape) - 1), length)
    method, is_given = settings.method or "mse", settings.method is not None
    return Recipe(qtype, blocks, "half_even", method, "float16", is_method_given=is_given)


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
