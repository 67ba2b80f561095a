"""The encoder of IQ1 to IQ3, in which several values together are one point of a codebook."""

from functools import cache
from typing import NamedTuple

import numpy as np

from qtool import kernels
from qtool.kernels.codebook_structs import CODEBOOK_STRUCTS, CodebookParts
from qtool.kernels.codebooks import (
    BEST,
    BLOCK,
    GUESS,
    CodebookFit,
    CodebookSearch,
    codebook_of,
    key_of,
)
from qtool.kernels.operands import Data
from qtool.schemes.fitting.block_rows import EncodedRows, RowsToEncode
from qtool.schemes.fitting.refusals import float16_scale_error
from qtool.schemes.ggml import points_of

_LARGEST_FLOAT16 = kernels.largest("float16")


class _Tuning(NamedTuple):
    """A group's scale is first guessed from its size and its peak, each over the codebook's own."""

    size_share: float
    peak_share: float
    top_multiplier: float
    from_guess: tuple[int, ...]  # steps of the multiplier that are tried from the guess
    from_best: tuple[int, ...] = ()  # and then from the best so far


_WIDE, _CLOSE = (0, -2, 2, -4, 4), (0, -1, 1, -2, 2, -3, 3)
#: These were tuned on rows of one language model. Trying every multiplier gains less than 1% more.
_TUNING = {
    "IQ1_S": _Tuning(1.0, 0.0, top_multiplier=12.6, from_guess=(0, -1, 1, 2)),
    "IQ1_M": _Tuning(1.0, 0.0, top_multiplier=13.8, from_guess=(0, -1, 1, 2)),
    "IQ2_XXS": _Tuning(0.85, 0.2, top_multiplier=23, from_guess=_WIDE, from_best=(-1, 1)),
    "IQ2_XS": _Tuning(0.79, 0.2, top_multiplier=25, from_guess=_WIDE, from_best=(-1, 1)),
    "IQ2_S": _Tuning(0.79, 0.2, top_multiplier=26, from_guess=_WIDE, from_best=(-1, 1)),
    "IQ3_XXS": _Tuning(0.59, 0.5, top_multiplier=28, from_guess=_CLOSE),
    "IQ3_S": _Tuning(0.78, 0.4, top_multiplier=28, from_guess=_CLOSE),
}


class PreparedSearch(NamedTuple):
    search: CodebookSearch
    size_factor: float
    index_of_key: Data


@cache
def codebook_search(type: str) -> PreparedSearch:
    struct, tuning = CODEBOOK_STRUCTS[type], _TUNING[type]
    points = points_of(type).reshape(-1, struct.width) * np.float32(struct.factor)
    numbers = np.unique(points, return_inverse=True)[1].reshape(points.shape)
    index_of_key = np.zeros(1 << 16, np.uint32)
    index_of_key[key_of(numbers)] = np.arange(len(points))
    tries = [(GUESS, step) for step in tuning.from_guess]
    tries += [(BEST, step) for step in tuning.from_best]
    search = CodebookSearch(
        codebook=codebook_of(points),
        signs=struct.signs,
        length=struct.length,
        multipliers=struct.multipliers,
        peak_share=tuning.peak_share / float(points.max()),
        top_multiplier=float(tuning.top_multiplier),
        tries=np.array(tries, np.float32),
    )
    size_factor = tuning.size_share**2 / float(np.square(points, dtype=np.float64).mean())
    return PreparedSearch(search, size_factor, index_of_key)


def encode(rows: RowsToEncode) -> EncodedRows:
    """Search for each group's multiplier and points, and pack the blocks."""
    search, size_factor, _ = codebook_search(rows.type)
    if rows.peak > _LARGEST_FLOAT16 * search.top_multiplier * search.codebook.levels.max() / 2:
        raise float16_scale_error(rows.peak, rows.type, "keep it as BF16 or F32 with --rules")

    def fitted(values: Data, weights: Data, shares: Data | None) -> CodebookFit:
        roots = np.sqrt(weights).reshape(-1, search.length)
        size_weights = roots / roots.sum(1, keepdims=True) * np.float32(size_factor)
        return kernels.fit_codebook(values, weights, size_weights.ravel(), search, shares)

    if not (factors := rows.span and rows.span.for_vectors):
        return EncodedRows(_packed(rows.type, fitted(rows.values, rows.weights, None)))
    points, steps, unit = fitted(rows.values.take(factors.order, 1), *factors[1:])

    def in_stored_order(entries: Data) -> Data:
        return entries.take(factors.order[:: BLOCK // entries.shape[1]].argsort(), 1)

    fit = CodebookFit(in_stored_order(points), in_stored_order(steps), unit)
    return EncodedRows(_packed(rows.type, fit))


def _packed(type: str, fit: CodebookFit) -> Data:
    """The bytes of the blocks, as `[rows, bytes]`."""
    struct, blocks = CODEBOOK_STRUCTS[type], fit.unit.size
    points = fit.points.reshape(blocks, -1).view(np.uint32)
    signs = points >> 16
    parts = CodebookParts(
        unit=fit.unit.reshape(blocks, 1).astype(np.float16).view(np.uint16).astype(np.uint32),
        steps=fit.steps.reshape(blocks, -1).astype(np.uint32),
        indices=codebook_search(type).index_of_key.take(points & 0xFFFF),
        signs=signs if struct.width == 8 else signs[:, ::2] | signs[:, 1::2] << 4,
    )
    return np.concatenate(struct.fields(parts), 1).reshape(len(fit.unit), -1)
