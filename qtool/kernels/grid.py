"""Where the blocks of a `Blocking` fall on a piece."""

from functools import lru_cache

import numpy as np

from qtool.kernels.operands import Blocking, Data, Shape


@lru_cache(maxsize=1024)
def blocks_touched(shape: Shape, blocking: Blocking) -> Shape:
    """How many blocks a piece touches along each axis."""
    block_shape, offsets = blocking
    if not len(shape) == len(block_shape) == len(offsets):
        raise ValueError(f"{blocking} does not have the rank of a piece of shape {shape}")
    grid = []
    for size, block, offset in zip(shape, block_shape, offsets, strict=True):
        if 0 not in shape and not 0 <= offset < block:
            raise ValueError(f"an offset of {blocking} lies outside its block")
        grid.append((offset + size - 1) // max(block, 1) + 1 if size else 0)
    return tuple(grid)


def block_starts(size: int, block: int, offset: int) -> Data:
    """The first index of each block along one axis."""
    return np.maximum(np.arange(-offset, size, block), 0)


def spread(parameter: Data, shape: Shape, blocking: Blocking) -> Data:
    """One entry per block, repeated until it broadcasts against the piece."""
    grid = blocks_touched(shape, blocking)
    for axis in reversed(range(len(shape))):
        if 1 < grid[axis] < shape[axis]:
            starts = block_starts(shape[axis], blocking.block_shape[axis], blocking.offset[axis])
            parameter = np.repeat(parameter, np.diff(starts, append=shape[axis]), axis)
    return parameter
