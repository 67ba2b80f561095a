"""Finding the tokens of half a million merges at once, by 64-bit hashes of their texts.

A dict would take a second for that. A text's hash is the sum of its bytes, each times the next
power of an odd number, so the hash of any span follows from running sums.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qtool.conversion.tokenizers.packing import LENGTH_BYTES, in_batches, pack_texts, text_ends
from qtool.formats.gguf.values import Value

_BASE = 0x9E3779B97F4A7C15
_INVERSE = pow(_BASE, -1, 1 << 64)

Hashes = NDArray[np.uint64]
Places = NDArray[np.intp]


class _Batch:
    """Some of the texts of a packed array, with their places in `data`."""

    def __init__(self, value: Value, ends: list[int]) -> None:
        self.data = np.frombuffer(value.data, np.uint8)[ends[0] : ends[-1]]
        places = np.array(ends, np.intp) - ends[0]
        self.starts, self.ends = places[:-1] + LENGTH_BYTES, places[1:]
        self.powers, self._inverses = (
            _powers(_BASE, len(self.data)),
            _powers(_INVERSE, len(self.data)),
        )
        self._sums = np.zeros(len(self.data) + 1, np.uint64)
        np.cumsum((self.data + np.uint64(1)) * self.powers[:-1], out=self._sums[1:])

    def hashes(self, starts: Places, ends: Places) -> Hashes:
        return (self._sums[ends] - self._sums[starts]) * self._inverses[starts]


def _powers(base: int, highest: int) -> Hashes:
    factors = np.full(highest + 1, base, np.uint64)
    factors[0] = 1
    return np.cumprod(factors)


def _batches(value: Value) -> Iterator[_Batch]:
    return (_Batch(value, ends) for ends in text_ends(value))


def merged_tokens(tokens: list[str], merges: Value) -> NDArray[np.int32]:
    """Three rows of token numbers: each merge's left part, its right part, and what it makes.

    A text that is no token has the number `len(tokens)`.
    """
    spelled = _batches(pack_texts(in_batches(tokens)))
    hashes = np.concatenate([batch.hashes(batch.starts, batch.ends) for batch in spelled])
    numbers = np.argsort(hashes).astype(np.int32)
    hashes = hashes[numbers]
    found = [np.empty((3, 0), np.int32)]
    for batch in _batches(merges):
        spaces = np.append(np.flatnonzero(batch.data == ord(" ")), len(batch.data))
        cuts = np.minimum(spaces[np.searchsorted(spaces, batch.starts)], batch.ends)
        lefts = batch.hashes(batch.starts, cuts)
        rights = batch.hashes(np.minimum(cuts + 1, batch.ends), batch.ends)
        wanted = np.stack([lefts, rights, lefts + rights * batch.powers[cuts - batch.starts]])
        at = np.minimum(search(hashes, wanted), len(tokens) - 1)
        found.append(np.where(hashes[at] == wanted, numbers[at], np.int32(len(tokens))))
    return np.hstack(found)


def search(haystack: NDArray[Any], needles: NDArray[Any]) -> Places:
    """As `np.searchsorted`, which is several times faster when the needles come in order."""
    order, places = np.argsort(needles, axis=None), np.empty(needles.size, np.intp)
    places[order] = np.searchsorted(haystack, needles.ravel()[order])
    return places.reshape(needles.shape)
