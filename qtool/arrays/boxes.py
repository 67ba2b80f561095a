"""Geometry: boxes within a shape, grids of blocks, and how work is cut into pieces."""

from collections.abc import Iterator
from functools import lru_cache
from math import lcm, prod

from qtool.errors import QtoolError
from qtool.kernels.operands import Blocking, Shape

#: One slice per axis, each with an explicit start and stop inside the shape, and no step.
Box = tuple[slice, ...]

#: Values in a piece: enough to make Python's share of the work small, few enough for the cache.
PIECE = 1 << 20

#: Rows are cut at multiples of this, so that packed codes of any width fill whole 32-bit words.
ROW_CUT = 32

MAX_RANK = 16
MAX_VALUES = 1 << 48


def checked_shape(shape: object) -> Shape:
    """A shape from a file or a user, refused unless it is one and is within the limits."""
    if not isinstance(shape, list | tuple) or any(type(n) is not int or n < 0 for n in shape):
        raise QtoolError("damaged", f"{shape!r:.80} is not a shape")
    if len(shape) > MAX_RANK:
        raise QtoolError("limit", f"rank {len(shape)} is over the limit of {MAX_RANK}")
    if prod(n or 1 for n in shape) > MAX_VALUES:
        raise QtoolError("limit", f"shape {list(shape)} is over the limit of 2^48 values")
    return shared(tuple(shape))


@lru_cache(256)
def shared(shape: Shape) -> Shape:
    """One object for equal shapes, of which a model has many."""
    return shape


def whole(shape: Shape) -> Box:
    return tuple([slice(0, n) for n in shape])


def extent(box: Box) -> Shape:
    return tuple([part.stop - part.start for part in box])


def replace_axis(box: Box, axis: int, start: int, stop: int) -> Box:
    return (*box[:axis], slice(start, stop), *box[axis:][1:])


def relative(inner: Box, outer: Box) -> Box:
    """Where `inner` lies in data that was read for `outer`."""
    pairs = zip(inner, outer, strict=True)
    return tuple([slice(i.start - o.start, i.stop - o.start) for i, o in pairs])


def strides(shape: Shape) -> Shape:
    """Elements between neighbours along each axis, in C order."""
    return tuple([prod(shape[axis + 1 :]) for axis in range(len(shape))])


def flat_start(box: Box, shape: Shape) -> int:
    """The C-order position of the box's first element."""
    position = 0
    for part, n in zip(box, shape, strict=True):
        position = position * n + part.start
    return position


@lru_cache(256)
def grid_shape(shape: Shape, block_shape: Shape) -> Shape:
    """Blocks along each axis; edge blocks may be short."""
    return tuple([-(-n // b) for n, b in zip(shape, block_shape, strict=True)])


def touched(box: Box, block_shape: Shape) -> tuple[Box, Blocking]:
    """The blocks that a box touches, as a box of the grid, and how it lies on them."""
    pairs = list(zip(box, block_shape, strict=True))
    blocks = tuple([slice(part.start // b, -(-part.stop // b)) for part, b in pairs])
    return blocks, Blocking(block_shape, tuple([part.start % b for part, b in pairs]))


def covered(blocks: Box, block_shape: Shape, shape: Shape) -> Box:
    """The elements that a box of the grid holds."""
    triples = zip(blocks, block_shape, shape, strict=True)
    return tuple([slice(part.start * b, min(part.stop * b, n)) for part, b, n in triples])


def widened_to(box: Box, unit: Shape, shape: Shape) -> Box:
    """The smallest box that holds this one and is made of whole units."""
    units, _ = touched(box, unit)
    return covered(units, unit, shape)


@lru_cache(256)
def band(shape: Shape, block_shape: Shape) -> Shape:
    """The smallest unit made of whole blocks that is contiguous in C order."""
    unit = list(block_shape)
    tall = next((axis for axis, b in enumerate(unit) if b > 1), len(unit))
    unit[tall + 1 :] = shape[tall + 1 :]
    if unit and unit[-1] > 1:
        unit[-1] = min(lcm(unit[-1], ROW_CUT), shape[-1])
    return tuple(unit)


def pieces(shape: Shape, unit: Shape | None = None, size: int = 0) -> Iterator[Box]:
    """Cut a shape into boxes of about `size` values (default `PIECE`), in C order.

    Each box holds whole `unit`s, and at least one. With no unit, or with a `band`, the boxes are
    contiguous runs of the data. An empty shape has no pieces.
    """
    size = size or PIECE
    if prod(shape) <= size or not shape:
        if 0 not in shape:
            yield whole(shape)
        return
    steps = list(unit or (1,) * len(shape))
    for axis in reversed(range(len(shape))):
        fitting = max(1, size // prod(steps))
        if steps[axis] == 1 and axis == len(shape) - 1 and fitting < shape[axis]:
            fitting = max(ROW_CUT, fitting - fitting % ROW_CUT)
        steps[axis] = min(steps[axis] * fitting, shape[axis])
        if steps[axis] < shape[axis]:
            break
    yield from _tiles(shape, steps)


def _tiles(shape: Shape, steps: list[int]) -> Iterator[Box]:
    # itertools.product would hold every start of every axis in memory.
    if not shape:
        yield ()
        return
    for outer in _tiles(shape[:-1], steps[:-1]):
        for start in range(0, shape[-1], steps[-1]):
            yield (*outer, slice(start, min(start + steps[-1], shape[-1])))


def pieces_within(box: Box, size: int = 0) -> Iterator[Box]:
    """`pieces` of a part of an array."""
    for piece in pieces(extent(box), size=size):
        pairs = zip(piece, box, strict=True)
        yield tuple([slice(p.start + b.start, p.stop + b.start) for p, b in pairs])


def flat_run(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The few boxes that make up C-order positions `start` to `stop`, in order."""
    if not shape:
        yield ()
        return
    inner = prod(shape[1:])
    while start < stop:
        row, within = divmod(start, inner)
        rows = 0 if within else (stop - start) // inner
        if rows:
            yield (slice(row, row + rows), *whole(shape[1:]))
            start += rows * inner
        else:
            end = min(inner, within + stop - start)
            for rest in flat_run(shape[1:], within, end):
                yield (slice(row, row + 1), *rest)
            start += end - within
