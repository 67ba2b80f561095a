"""Which elements share a scale: from the options, from a type's default, or from the scales."""

from math import prod

from qtool.arrays import Array, grid_shape, reshape
from qtool.errors import QtoolError
from qtool.kernels.operands import Shape
from qtool.schemes.scaled import clip_blocks, one_block
from qtool.schemes.settings import Settings
from qtool.schemes.types import QType


def per_axis(shape: Shape, axis: int) -> Shape:
    """One block for each index of an axis."""
    axis = _checked_axis(shape, axis)
    return tuple(1 if index == axis else n or 1 for index, n in enumerate(shape))


def in_groups(shape: Shape, size: int, axis: int = -1) -> Shape:
    """One block for every `size` values along an axis."""
    if not shape:
        return ()
    axis = _checked_axis(shape, axis)
    return clip_blocks(tuple(size if index == axis else 1 for index in range(len(shape))), shape)


def in_tiles(shape: Shape, tile: Shape) -> Shape:
    """Tiles over the last axes; further leading axes get tiles of their own."""
    padded = (1,) * len(shape) + tile
    return clip_blocks(padded[len(padded) - len(shape) :], shape)


def stated_blocks(shape: Shape, settings: Settings) -> Shape | None:
    """The block shape that the options give, if they give one."""
    if settings.per_tensor:
        return one_block(shape)
    if settings.block_shape is not None:
        if len(settings.block_shape) > len(shape):
            raise QtoolError(
                "usage",
                f"--block-shape {list(settings.block_shape)} has more axes than {list(shape)}",
            )
        return in_tiles(shape, settings.block_shape)
    if settings.group_size is not None:
        return in_groups(shape, settings.group_size, -1 if settings.axis is None else settings.axis)
    return None if settings.axis is None else per_axis(shape, settings.axis)


def default_blocks(shape: Shape, qtype: QType) -> Shape:
    if isinstance(qtype.blocks, int):
        return in_groups(shape, qtype.blocks)
    return per_axis(shape, 0) if qtype.blocks == "axis" and len(shape) > 1 else one_block(shape)


def inferred_blocks(shape: Shape, scale_shape: Shape) -> Shape:
    """The block shape that a scale's shape implies, where that leaves no doubt."""
    if prod(scale_shape) == 1:
        return one_block(shape)
    if len(scale_shape) == len(shape):
        sizes = tuple(_group_size(n, count) for n, count in zip(shape, scale_shape, strict=True))
        if all(sizes):
            return sizes
    elif len(scale_shape) == 1:
        axes = [axis for axis, n in enumerate(shape) if n == scale_shape[0]]
        if len(axes) == 1:
            return per_axis(shape, axes[0])
        if axes:
            raise QtoolError(
                "ambiguous",
                f"its {scale_shape[0]} scales could lie along axis {' or '.join(map(str, axes))} "
                f"of shape {list(shape)}; say which with --axis, or `axis` in --params",
            )
    raise QtoolError(
        "bad_scale",
        f"a scale of shape {list(scale_shape)} does not tell how shape {list(shape)} is divided; "
        "if they belong together, give --axis, --group-size or --block-shape, or the same "
        "in --params",
    )


def blocks_for(shape: Shape, settings: Settings, parameters: list[Array]) -> Shape:
    """The blocks of existing parameters: as the options say, else as the parameters imply."""
    longest = max(parameters, key=lambda parameter: parameter.size != 1)
    stated = stated_blocks(shape, settings)
    return inferred_blocks(shape, longest.shape) if stated is None else stated


def overrules(shape: Shape, settings: Settings, parameters: list[Array]) -> bool:
    """Whether parameters tell their own blocks, and these are not the ones in the options."""
    longest = max(parameters, key=lambda parameter: parameter.size != 1)
    if longest.size == 1:
        return True
    if len(longest.shape) != len(shape) or not all(map(_group_size, shape, longest.shape)):
        return False
    try:
        stated = stated_blocks(shape, settings)
    except QtoolError:
        return True
    return stated is not None and grid_shape(shape, stated) != longest.shape


def on_grid(parameter: Array, shape: Shape, block_shape: Shape) -> Array:
    """A flat list with one entry per block, laid out on the grid in C order."""
    grid = grid_shape(shape, block_shape)
    flat = len(parameter.shape) == 1 and parameter.size == prod(grid)
    return reshape(parameter, grid) if flat else parameter


def _group_size(length: int, count: int) -> int:
    """0 if it cannot be known: 192 values under 2 scales may be 96 + 96 or 128 + 64."""
    if count in (length, 1):
        return 1 if count == length else length or 1
    size, rest = divmod(length, count) if count else (0, 0)
    return size if not rest and size.bit_count() == 1 else 0


def _checked_axis(shape: Shape, axis: int) -> int:
    if not -len(shape) <= axis < len(shape):
        raise QtoolError("usage", f"--axis {axis} is out of range for shape {list(shape)}")
    return axis % len(shape)
