"""The kernel that rounds several values at once to a point of a codebook, as IQ1 to IQ3 do.

A block of 256 values has one float16 unit, and each of its groups has an odd multiplier of that.
A value is `unit * multiplier * (level + shift)`, or the negative of that where signs are stored.
The levels of 4 or 8 neighbouring values must together be one of the codebook's points.
"""

from typing import Literal, NamedTuple

import numpy as np

from qtool.kernels.backends import active
from qtool.kernels.operands import Data

BLOCK = 256
#: This many neighbouring values are rounded together. They are one point, or two.
VECTOR = 8

#: What a vector stores besides its points. "free" is a sign for each value, and "even" the same
#: with an even number of minuses. The others have signed levels, which are all shifted up or down
#: by `SHIFT`, in one direction for the whole group or in one for each vector.
Signs = Literal["free", "even", "group_shift", "vector_shift"]
SHIFT = 0.125

#: The multiplier that a try starts from: the guess, or the best so far.
GUESS, BEST = range(2)


class Codebook(NamedTuple):
    """The points, arranged so that the search adds up each half's error only once.

    A quarter of a point is two values of 3 levels each, or one value of 8 levels. Quarters, and
    pairs of them, are numbered in lexical order.
    """

    width: int  # values in a point
    levels: Data  # float32 [8], rising; if there are 3, zeros follow
    counts: Data  # uint8 [81 or 64]: for each first half, how many points start with it
    second_halves: Data  # uint8 [points]: of the points in lexical order


class CodebookSearch(NamedTuple):
    """The settings of one search. The C backend reads these fields in this order."""

    codebook: Codebook
    signs: Signs
    length: int  # values in a group
    multipliers: int  # how many there are: 1, 3, 5 and so on
    #: A group's scale is guessed as this share of its largest magnitude, plus a weighted size.
    peak_share: float
    #: The multiplier that the largest guess in a block gets, which fixes the block's unit.
    top_multiplier: float
    tries: Data  # float32 rows of GUESS or BEST, and how many multipliers to step up from there


class CodebookFit(NamedTuple):
    #: int32 [rows, points]. The low 16 bits are the point's key, as `key_of` gives it. The next
    #: have a 1 for each negative value, from the first on, or a single 1 for a shift downwards.
    points: Data
    steps: Data  # float32 [rows, groups]: the multiplier is `2 * step + 1`
    unit: Data  # float32 [rows, blocks], all values of float16


def key_of(level_numbers: Data) -> Data:
    """For points `[..., width]`, the numbers of their levels in 16 bits, the first on top."""
    width = level_numbers.shape[-1]
    keys: Data = (level_numbers << np.arange(width)[::-1] * (16 // width)).sum(-1)
    return keys


def codebook_of(points: Data) -> Codebook:
    """From distinct points: `[n, 8]` with 3 levels, or `[n, 4]` with 8."""
    levels, numbers = np.unique(points, return_inverse=True)
    width = points.shape[1]
    powers = len(levels) ** np.arange(width)[::-1]
    halves = len(levels) ** (width // 2)
    first, second = np.divmod(np.sort(numbers.reshape(points.shape) @ powers), halves)
    return Codebook(
        width=width,
        levels=np.pad(levels.astype(np.float32), (0, 8 - len(levels))),
        counts=np.bincount(first, minlength=halves).astype(np.uint8),
        second_halves=second.astype(np.uint8),
    )


def fit_codebook(
    values: Data,
    weights: Data,
    size_weights: Data,
    search: CodebookSearch,
    shares: Data | None = None,
) -> CodebookFit:
    """Encode finite float32 `[rows, columns]`, in whole blocks, one group after the other.

    Each group gets the multiplier, of those tried, with the least sum of `weights * error**2`. For
    each try every point is considered; errors within 1% of each other may count as equal. Where the
    minuses must be even and are not, the value with the least `weight * magnitude` changes sign.
    A group's weighted size is the root of the sum of `size_weights * value**2`.

    With `shares`, float32 `[256, 256]`, the rows must be one block long. Each value then first has
    its row of shares, times the errors of the vectors before its own, added to it.
    """
    rows, columns = values.shape
    is_shaped = weights.shape == size_weights.shape == (columns,) and not columns % BLOCK
    if shares is not None:
        is_shaped = is_shaped and shares.shape == (BLOCK, columns) == (BLOCK, BLOCK)
    if not is_shaped or values.dtype != np.float32:
        raise ValueError(f"cannot fit {values.dtype} {values.shape} under {weights.shape} weights")
    fit = CodebookFit(
        points=np.empty((rows, columns // search.codebook.width), np.int32),
        steps=np.empty((rows, columns // search.length), np.float32),
        unit=np.empty((rows, columns // BLOCK), np.float32),
    )
    if values.size:
        both = np.stack([weights, size_weights]).astype(np.float32, copy=False)
        active().fit_codebook(values, both, search, shares, fit)
    return fit
