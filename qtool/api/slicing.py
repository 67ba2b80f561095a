"""Parts of a quantized tensor that are quantized tensors themselves."""

import operator
from typing import Any

import numpy as np

from qtool.arrays import Array, Box, Gathered, InMemory, crop, extent, grid_shape, reshape
from qtool.arrays.boxes import touched
from qtool.errors import QtoolError
from qtool.kernels.operands import Shape
from qtool.schemes.scaled import Scaled


class _BadIndex(QtoolError, IndexError):
    """An IndexError as any sequence raises, and a QtoolError as any expected failure is."""


def sliced(scaled: Scaled, index: Any) -> Scaled:
    box, kept = _parse(index, scaled.shape)
    for axis, (part, size) in enumerate(zip(box, scaled.block_shape, strict=True)):
        if part.start % size and part.start // size < (part.stop - 1) // size:
            message = f"axis {axis} has blocks of {size}, so a slice of several must begin at a"
            raise _BadIndex("usage", f"{message} multiple of that, not {part.start}")
    return _part(scaled, box, kept)


def _part(scaled: Scaled, box: Box, kept: list[int]) -> Scaled:
    grid = grid_shape(extent(box), scaled.block_shape)
    firsts = (part.start for part in touched(box, scaled.block_shape)[0])
    blocks = tuple(slice(first, first + n) for first, n in zip(firsts, grid, strict=True))

    def cut(array: Array, box: Box) -> Array:
        if isinstance(array, Scaled):
            return _part(array, box, kept)
        return reshape(crop(array, box), tuple(extent(box)[axis] for axis in kept))

    return Scaled(
        cut(scaled.codes, box),
        scaled.element,
        cut(scaled.scale, blocks),
        tuple(scaled.block_shape[axis] for axis in kept),
        scaled.zero_point and cut(scaled.zero_point, blocks),
        table=scaled.table,
    )


def _parse(index: Any, shape: Shape) -> tuple[Box, list[int]]:
    """The box, and the axes that an integer does not remove."""
    parts = list(index) if isinstance(index, tuple) else [index]
    gap = next((at for at, part in enumerate(parts) if part is ...), len(parts))
    del parts[gap : gap + 1]
    if len(parts) > len(shape):
        raise _BadIndex("usage", f"{len(parts)} indices are too many for shape {list(shape)}")
    parts[gap:gap] = [slice(None)] * (len(shape) - len(parts))
    box = tuple(_span(part, length) for part, length in zip(parts, shape, strict=True))
    return box, [axis for axis, part in enumerate(parts) if isinstance(part, slice)]


def _span(part: Any, length: int) -> slice:
    try:
        if isinstance(part, slice) and (span := range(length)[part]).step == 1:
            return slice(span.start, max(span.start, span.stop))
        if not isinstance(part, bool):
            start = range(length)[operator.index(part)]
            return slice(start, start + 1)
    except IndexError:
        raise _BadIndex("usage", f"index {part} is outside an axis of {length}") from None
    except (TypeError, ValueError):
        pass
    message = f"a QTensor takes integers, slices with no step and ..., not {part!r:.40}"
    raise _BadIndex("usage", f"{message}; for more, dequantize it")


def preview(values: Array) -> str:
    """As NumPy prints a large array, from only the elements that it shows."""
    is_cut = values.size > 200
    for axis, length in enumerate(values.shape):
        if is_cut and length > 7:
            values = Gathered(values, axis, InMemory(np.r_[0:4, length - 3 : length]))
    return np.array2string(values.load(), precision=4, threshold=0 if is_cut else 200, edgeitems=3)
