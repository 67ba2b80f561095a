"""Matching statistics to a GGUF file whose architecture qtool has no rules for.

Converters rename matrices, reorder their rows, stack experts, and cut or join matrices by rows.
None of that changes a column's sum of squares, so within a layer those sums tell which is which.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from qtool.arrays import Array, InMemory, whole
from qtool.calibration.column_squares import column_squares
from qtool.calibration.reading import Entries
from qtool.calibration.rearranging import rearranged
from qtool.errors import blame
from qtool.kernels.operands import Data, Shape
from qtool.models.kinds import layer_of
from qtool.models.roles import is_expert, without_expert
from qtool.models.rules.steps import InterleaveHalves, Join, Stack, Step, run_forward
from qtool.schemes.moments import Moments
from qtool.schemes.tensor import Tensor

#: This many of the sums are proof enough.
_COLUMNS_COMPARED = 64
#: Their typical relative difference. Rounding to 16 or 8 bits stays below it; other weights do not.
_TOLERANCE = 0.002
#: The most matrices that are fused into one, and the most of one width among which to try that.
_MOST_PARTS, _MOST_TO_COMBINE = 4, 16
_HEAD_LENGTHS = range(16, 513, 8)


class _Matrix(NamedTuple):
    """Of either side; a stack of experts counts as one."""

    name: str
    shape: Shape  # [..., outputs, inputs]
    squares: Data  # of some columns; NaN for an expert that has no statistics
    moments: Moments | None = None


def match_by_squares(entries: Entries, tensors: Mapping[str, Tensor]) -> dict[str, Moments]:
    """Statistics for those of the `tensors` that are recognised."""
    stored: dict[tuple[int | None, Shape], list[_Matrix]] = defaultdict(list)
    for name, tensor in tensors.items():
        if tensor.real and len(tensor.shape) <= 3:
            with blame(tensor.place):
                squares = _some_columns(column_squares(tensor.data))
            inputs = (*tensor.shape[:-2], tensor.shape[-1])
            stored[layer_of(name), inputs].append(_Matrix(name, tensor.shape, squares))
    keys: dict[int | None, list[str]] = defaultdict(list)
    for key in entries.column_squares:
        keys[layer_of(key)].append(key)
    found: dict[str, Moments] = {}
    for (layer, inputs), matrices in stored.items():
        measured = list(_measured(entries, keys[layer], inputs))
        for targets, sources in _matches(matrices, measured):
            found |= _statistics_for(targets, sources, tensors, entries.row_squares)
    return found


def _some_columns(squares: Data) -> Data:
    some: Data = squares[..., :: max(1, squares.shape[-1] // _COLUMNS_COMPARED)].astype(np.float64)
    return some


def _measured(entries: Entries, keys: list[str], inputs: Shape) -> Iterator[_Matrix]:
    """The matrices of one layer whose inputs have this shape, with their experts stacked."""

    def matrix(key: str) -> _Matrix:
        moments = replace(entries.moments[key], transposed=False)
        squares = entries.column_squares[key]
        assert moments.sensitivity
        shape = (*moments.sensitivity.shape, moments.diagonal.shape[-1])
        return _Matrix(key, shape, _some_columns(squares.values(whole(squares.shape))), moments)

    fitting = {key for key in keys if entries.moments[key].diagonal.shape == inputs[-1:]}
    for key in keys:
        if entries.moments[key].diagonal.shape == inputs and not is_expert(key):
            yield matrix(key)
    for pattern in sorted({without_expert(key) for key in fitting if is_expert(key)}):
        names = [pattern.replace("{}", str(n)) for n in range(inputs[0] if len(inputs) > 1 else 0)]
        experts = [matrix(name) if name in fitting else None for name in names]
        if first := next(filter(None, experts), None):
            each = [expert and expert.moments for expert in experts]
            (moments,) = rearranged([Stack()], [first.shape] * len(experts), each)
            squares = [expert.squares if expert else first.squares * np.nan for expert in experts]
            yield _Matrix(pattern, (len(experts), *first.shape), np.stack(squares), moments)


def _matches(
    stored: list[_Matrix], measured: list[_Matrix]
) -> Iterator[tuple[Sequence[_Matrix], Sequence[_Matrix]]]:
    """Some stored matrices and some measured ones that together have the same rows."""
    unmatched, used = [], set()
    for target in stored:
        nearest = min(measured, key=lambda source: _distance([target], [source]), default=None)
        if nearest and _distance([target], [nearest]) < _TOLERANCE:
            used.add(nearest.name)
            yield [target], [nearest]
        else:
            unmatched.append(target)
    unused = [source for source in measured if source.name not in used]
    if max(len(unmatched), len(unused)) > _MOST_TO_COMBINE:
        return
    for count in range(2, _MOST_PARTS + 1):
        split = [(parts, [one]) for one in unused for parts in combinations(unmatched, count)]
        joined = [([one], parts) for one in unmatched for parts in combinations(unused, count)]
        yield from (pair for pair in (*split, *joined) if _distance(*pair) < _TOLERANCE)


def _distance(targets: Sequence[_Matrix], sources: Sequence[_Matrix]) -> float:
    ours, theirs = (np.sum([each.squares for each in side], 0) for side in (targets, sources))
    return _relative_difference(ours, theirs)


def _relative_difference(ours: Data, theirs: Data) -> float:
    with np.errstate(all="ignore"):
        differences = np.abs(ours - theirs) / np.maximum(ours, theirs)
    differences = differences[np.isfinite(differences)]
    return float(differences.mean()) if differences.size else np.inf


def _statistics_for(
    targets: Sequence[_Matrix],
    sources: Sequence[_Matrix],
    tensors: Mapping[str, Tensor],
    row_squares: Mapping[str, Array],
) -> dict[str, Moments]:
    """What holds of the inputs is sure. Where the rows' order is not, they all count alike."""
    source, target, moments = sources[0], targets[0], sources[0].moments
    if len(sources) > 1:
        join = Join(tuple(each.shape[-2] for each in sources), axis=-2)
        (moments,) = rearranged([join], [s.shape for s in sources], [s.moments for s in sources])
    elif len(targets) == 1 and source.shape == target.shape and moments:
        if source.name not in row_squares:  # only queries and keys are commonly reordered
            return {target.name: replace(moments, row_correlation=None)}
        steps = _order_of_rows(row_squares[source.name], tensors[target.name].data)
        if steps is not None and (reordered := rearranged(steps, [source.shape], [moments])[0]):
            return {target.name: reordered}
    if not moments or not moments.sensitivity:
        return {}
    mean = moments.sensitivity.values(whole(moments.sensitivity.shape)).mean(-1, keepdims=True)
    alike = {each.name: InMemory(np.repeat(mean, each.shape[-2], -1)) for each in targets}
    return {n: replace(moments, sensitivity=s, row_correlation=None) for n, s in alike.items()}


def _order_of_rows(measured: Array, matrix: Array) -> list[Step] | None:
    """Rows are either in the same order, or in that of llama.cpp's rope. None if neither fits."""
    stored, rows = column_squares(matrix, transposed=True), matrix.shape[0]
    heads = [rows // length for length in _HEAD_LENGTHS if rows % length == 0]
    orders: list[list[Step]] = [[InterleaveHalves(count)] for count in heads]
    for steps in ([], *orders):
        (expected,) = run_forward(steps, [measured])
        if _relative_difference(stored, expected.values(whole(expected.shape))) < _TOLERANCE:
            return steps
    return None
