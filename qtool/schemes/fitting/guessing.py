"""What errors may cost in each column of a matrix, guessed from the weights alone.

A column whose spread is unusual, either way, tends to have an important input. Training makes it
nearly constant where the input is huge: five such columns of GPT-2's output head would otherwise
cause most of that model's loss.
"""

from functools import lru_cache

import numpy as np

from qtool.arrays import Array
from qtool.kernels.operands import Data, Shape

#: The rows that are looked at: some runs of them, shorter if they are very long.
_RUNS, _RUN_ROWS, _RUN_VALUES = 4, 32, 1 << 18
#: The most that a column can weigh, where an ordinary one weighs 2. One near 0 may well be dead.
_HEAVIEST, _HEAVIEST_NEAR_ZERO = 2e4, 50


@lru_cache(16)  # every piece of a matrix needs the same ones
def guessed_weights(source: Array, index: Shape) -> Data:
    """Float32 weights up to 1 for the matrix at an index of a stack. Too few rows give all ones."""
    *_, rows, columns = (1, *source.shape)
    ones, run = np.ones(columns, np.float32), min(_RUN_ROWS, _RUN_VALUES // columns)
    if rows < _RUNS * _RUN_ROWS or run < 8:
        return ones
    stack = [slice(at, at + 1) for at in index]
    sample = np.empty((_RUNS * run, columns), np.float32)
    for number, part in enumerate(np.split(sample, _RUNS)):
        start = (2 * number + 1) * rows // (2 * _RUNS) - run // 2
        values = source.values((*stack, slice(start, start + run), slice(0, columns)))
        part[...] = values.reshape(run, columns)
    with np.errstate(all="ignore"):
        sizes = np.sqrt(np.square(sample).sum(1, keepdims=True))
        means = sample.mean(0)
        sample -= means
        steadiness = np.square(means) / np.square(sample).mean(0)
        spread = np.square(sample / np.where(sizes > 0, sizes, 1)).sum(0)
        spread /= np.median(spread)
        limit = np.fmin(np.fmax(steadiness, 1) * _HEAVIEST_NEAR_ZERO, _HEAVIEST)
        weights: Data = np.minimum(np.square(spread) + 1 / np.square(spread), limit) / _HEAVIEST
    return weights if np.isfinite(weights).all() else ones
