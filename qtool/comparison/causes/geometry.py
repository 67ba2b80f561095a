"""The parts of a tensor that diagnosis looks at, and the granularities at which it looks."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import product
from math import prod

from qtool.arrays import Box
from qtool.kernels.operands import Shape
from qtool.schemes.blocking import in_groups, in_tiles, per_axis
from qtool.schemes.scaled import one_block

GROUP_SIZES = (128, 64, 32, 16)
_SMALLEST_BLOCK = 4


@lru_cache(maxsize=256)
def _tile_shape(shape: Shape, size: int) -> Shape:
    """Near a cube, to hold rows and columns alike, and cut at powers of two, as groups are."""
    tile = list(shape)
    while prod(tile) > size:
        axis = tile.index(max(tile))
        tile[axis] = 1 << (tile[axis] - 1).bit_length() - 1
    return tuple(tile)


def _span(length: int, step: int, index: int) -> slice:
    """A short remainder would be too little to judge by, so the span before it takes it in."""
    last = max(0, (length - (step + 1) // 2) // step)
    number = min(index // step, last)
    return slice(number * step, length if number == last else (number + 1) * step)


def tile_at(shape: Shape, index: Shape, size: int) -> Box:
    """The tile of about `size` values that holds an element."""
    return tuple(map(_span, shape, _tile_shape(shape, size), index))


def tiles(shape: Shape, size: int) -> Iterator[Box]:
    def spans(length: int, step: int) -> Iterator[slice]:
        start = 0
        while start < length:
            yield (span := _span(length, step, start))
            start = span.stop

    return product(*map(spans, shape, _tile_shape(shape, size)))


def granularities(shape: Shape, known: Iterable[Shape | None]) -> list[Shape]:
    """The block shapes by which a fault may go, coarsest first. `known` are the tensors' own."""
    rank = len(shape)
    blocks = [one_block(shape), *(per_axis(shape, axis) for axis in range(rank) if rank > 1)]
    blocks += [block for block in known if block and len(block) == rank]
    if rank > 1:
        blocks += [in_groups(shape, shape[-1]), in_groups(shape, shape[-2], -2)]
        blocks += [in_tiles(shape, (128, 128))]
    for size, axis in product(GROUP_SIZES, (-1, -2)[:rank]):
        blocks.append(in_groups(shape, size, axis))
    usable = [b for b in dict.fromkeys(blocks) if prod(b) >= _SMALLEST_BLOCK or b == blocks[0]]
    return sorted(usable, key=prod, reverse=True)
