"""Guessing how much each column of a matrix matters, when there is no calibration.

A column whose variance is unusually high or low tends to have an important input. Training makes
a column nearly constant where its input is huge: five such columns of GPT-2's output head would
otherwise cause most of that model's loss.
"""

from functools import lru_cache

import numpy as np

from qtool.arrays import Array
from qtool.kernels.operands import Data, Shape
from qtool.schemes.moments import stack_box

#: The sample is this many runs of neighbouring rows, spread evenly over the matrix.
_RUNS = 4
#: The rows in a run, unless that would be more values than `_MOST_RUN_VALUES`.
_RUN_ROWS = 32
_MOST_RUN_VALUES = 1 << 18
_FEWEST_RUN_ROWS = 8
#: The most that a column can weigh, where an ordinary one weighs 2.
_HEAVIEST = 2e4
#: The same for a column whose values are all near 0, since its input may simply be dead.
_HEAVIEST_NEAR_ZERO = 50


@lru_cache(16)  # every piece of a matrix needs the same weights
def guessed_weights(source: Array, index: Shape) -> Data:
    """A float32 weight, up to 1, for each column of the matrix at this index of a stack.

    A matrix with too few rows to judge by gets all ones.
    """
    *_, rows, columns = (1, *source.shape)
    ones = np.ones(columns, np.float32)
    run_rows = min(_RUN_ROWS, _MOST_RUN_VALUES // columns)
    if rows < _RUNS * _RUN_ROWS or run_rows < _FEWEST_RUN_ROWS:
        return ones
    sample = np.empty((_RUNS * run_rows, columns), np.float32)
    for number, run in enumerate(np.split(sample, _RUNS)):
        start = (2 * number + 1) * rows // (2 * _RUNS) - run_rows // 2
        box = (*stack_box(index), slice(start, start + run_rows), slice(0, columns))
        run[...] = source.values(box).reshape(run_rows, columns)
    with np.errstate(all="ignore"):
        row_norms = np.sqrt(np.square(sample).sum(1, keepdims=True))
        means = sample.mean(0)
        sample -= means
        # This is large for a column that is nearly constant and not near 0.
        constancy = np.square(means) / np.square(sample).mean(0)
        variance = np.square(sample / np.where(row_norms > 0, row_norms, 1)).sum(0)
        variance /= np.median(variance)
        limit = np.fmin(np.fmax(constancy, 1) * _HEAVIEST_NEAR_ZERO, _HEAVIEST)
        weights: Data = np.minimum(np.square(variance) + 1 / np.square(variance), limit) / _HEAVIEST
    return weights if np.isfinite(weights).all() else ones


def are_ordinary(weights: Data) -> bool:
    """Whether these guessed weights single out no column for being nearly constant."""
    return bool(weights.max() <= _HEAVIEST_NEAR_ZERO * weights.min())
