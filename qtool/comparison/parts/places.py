"""Lines of a tensor in words, such as `rows 128:192`."""

from math import prod

import numpy as np

from qtool.comparison.parts.lines import matrix_shape, runs_of
from qtool.comparison.parts.moves import Moves
from qtool.kernels.operands import Data, Shape

_MOST_RUNS = 4


def place(shape: Shape, axis: int, lines: Data) -> str:
    """Rows (axis 0) or columns (axis 1) of the tensor as a matrix, by its own axes if they fit."""
    if len(shape) <= 2:
        noun = ("rows", "columns")[axis] if len(shape) == 2 else "values"
        return f"{noun} {_listed(lines)}"
    matrix = matrix_shape(shape)
    split = max(k for k in range(len(shape)) if prod(shape[k:]) == matrix[1])
    axes = range(split, len(shape)) if axis else range(split)
    indices = [np.unique(each) for each in np.unravel_index(lines, [shape[k] for k in axes])]
    parts = [
        f"{_noun(k, len(shape))} {_listed(each)} of axis {k}"
        for k, each in zip(axes, indices, strict=True)
        if each.size < shape[k]
    ]
    if parts and lines.size > 0.7 * prod(each.size for each in indices):
        return ", ".join(parts)
    return f"{place(matrix, axis, lines)} of it as a matrix of {list(matrix)}"


def _noun(axis: int, rank: int) -> str:
    return "columns" if axis == rank - 1 else "rows" if (axis, rank) == (1, 3) else "indices"


def _listed(indices: Data) -> str:
    runs = runs_of(indices)
    shown = runs[: _MOST_RUNS - (len(runs) > _MOST_RUNS)]
    words = [f"{run.start}:{run.stop}" for run in shown]
    if more := indices.size - sum(map(len, shown)):
        words.append(f"{more:,} more")
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def movement(shape: Shape, axis: int, moves: Moves) -> str:
    """Which lines went where."""
    lines, origins = moves.lines, moves.origins
    is_band = np.diff(origins - lines) == 0
    breaks = np.flatnonzero(~is_band | (np.diff(lines) != 1)) + 1
    first = slice(breaks[0] if breaks.size else None)
    here, there = place(shape, axis, lines[first]), place(shape, axis, origins[first])
    if not breaks.size:
        return f"{here} of B are {there} of A"
    if breaks.size == 1 and np.array_equal(origins, np.roll(lines, lines.size // 2)):
        return f"{here} and {there} are exchanged"
    return f"{place(shape, axis, lines)} are out of order: {here} of B are {there} of A, and so on"
