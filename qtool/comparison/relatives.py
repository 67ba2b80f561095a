"""Whether B's weights are A's after more training, and so not a conversion of them.

Converting and quantizing leave float norms as they are, but for rounding to 16 bits, and put a
matrix on a grid. Training changes norms, or changes matrices and leaves them on no grid.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from qtool.comparison.pairing import Pair
from qtool.comparison.parts.lines import as_lines
from qtool.comparison.probes import middle, some_of
from qtool.kernels.operands import Data
from qtool.results.records import sqnr_db
from qtool.schemes.tensor import Tensor

#: How many vectors are probed, and how many matrices.
_PROBED = 64
#: Rounding to bfloat16 leaves a higher SQNR than the first, and a fault as a rule a lower one
#: than the second.
_UNCHANGED_DB, _FAULTY_DB = 47.0, 3.0
#: LoRA on queries and values alone changes two matrices of seven.
_CHANGED_MATRICES, _CHANGED_VECTORS = 0.2, 0.5
#: Of 16 neighbours, about 0.15 repeat another in bfloat16, and 0.7 or more on a grid of 8 bits.
_RUN, _REPEATS_ON_A_GRID = 16, 0.4

Tensors = tuple[Tensor, Tensor]


def is_relative(pairs: Iterable[Pair], has_folded_scales: bool) -> bool:
    """A producer that folds scales, such as AWQ, changes norms too."""
    alike = [
        (a, b)
        for _, a, b in pairs
        if a and b and a.shape == b.shape and a.size and _is_readable(a) and _is_readable(b)
    ]
    vectors = [(a, b) for a, b in alike if len(a.shape) == 1]
    matrices = [(a, b) for a, b in alike if len(a.shape) > 1]
    if not has_folded_scales and _share_trained(vectors) > _CHANGED_VECTORS:
        return True
    return _share_trained(matrices) > _CHANGED_MATRICES


def _is_readable(tensor: Tensor) -> bool:
    return tensor.real and not tensor.problem


def _share_trained(tensors: Sequence[Tensors]) -> float:
    probed = some_of(tensors, _PROBED)
    return sum(_is_trained(a, b) for a, b in probed) / max(len(probed), 1)


@np.errstate(all="ignore")
def _is_trained(a: Tensor, b: Tensor) -> bool:
    if a.quantized or b.quantized:
        return False
    box = middle(a.shape)
    ours, theirs = (as_lines(side.data, 0).values(box).astype(np.float64) for side in (a, b))
    sqnr = sqnr_db(np.square(ours).sum(), np.square(theirs - ours).sum())
    if not _FAULTY_DB < sqnr < _UNCHANGED_DB:
        return False
    return len(a.shape) == 1 or not any(map(_was_quantized, (a, b)))


def _was_quantized(matrix: Tensor) -> bool:
    """Whether neighbours repeat each other, as values that share a scale do, along either axis."""
    lines = as_lines(matrix.data, 0)
    rows, columns = lines.shape
    first = rows // 2 // _RUN * _RUN
    patch = lines.values((slice(first, min(first + 2 * _RUN, rows)), slice(0, min(columns, 128))))
    return max(_repeats(patch), _repeats(patch.T)) > _REPEATS_ON_A_GRID


def _repeats(rows: Data) -> float:
    """The mean number of values in a run that equal another in it."""
    runs = np.sort(rows[:, : rows.shape[1] // _RUN * _RUN].reshape(-1, _RUN))
    return np.count_nonzero(runs[:, 1:] == runs[:, :-1]) / max(len(runs), 1)
