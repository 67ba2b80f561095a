"""What a list of merges does, found by running it on the text of every token.

Wherever byte-pair encoding makes a token, it does so by the steps that it takes on that token's
text alone. So two tokenizers split all text alike if they reach the same tokens in the same order.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qtool.conversion.tokenizers.lookup import merged_tokens, search
from qtool.conversion.tokenizers.packing import unpack_texts
from qtool.formats.gguf.values import Value

#: A longer token is taken to be out of reach. Published ones have up to 256 characters.
_LONGEST_TOKEN = 1024
_NO_MERGE = np.iinfo(np.int32).max

Numbers = NDArray[np.int32]


class MergeOutcome(NamedTuple):
    #: For each token, how many pieces its text ends in: 1 if the merges reach it.
    pieces: Numbers
    #: For each token, the rank of the merge that completes it, or -1.
    ranks: Numbers


def merge_pairs(merges: Value) -> Iterator[tuple[str, str]]:
    for merge in unpack_texts(merges):
        left, _, right = merge.partition(" ")
        yield left, right


class _MergeTable:
    """Merges by the numbers of their tokens. The number after the last stands for an absent one."""

    def __init__(self, tokens: list[str], merges: Value) -> None:
        self.absent = absent = len(tokens)
        lefts, rights, self.results = merged_tokens(tokens, merges)
        usable = np.flatnonzero(np.maximum(lefts, rights) < absent)
        keys, first = np.unique(self._keys(lefts, rights)[usable], return_index=True)
        self._sorted_keys = np.append(keys, np.iinfo(np.int64).max)
        self._ranks = np.append(usable[first], _NO_MERGE).astype(np.int32)
        self.characters = np.full(0x110000, absent, np.int32)
        for number, text in enumerate(tokens):
            if len(text) == 1:
                self.characters[ord(text)] = number

    def _keys(self, lefts: Numbers, rights: Numbers) -> NDArray[np.int64]:
        return lefts.astype(np.int64) * (self.absent + 1) + rights

    def ranks(self, lefts: Numbers, rights: Numbers) -> Numbers:
        keys = self._keys(lefts, rights)
        at = search(self._sorted_keys, keys)
        return np.where(self._sorted_keys[at] == keys, self._ranks[at], np.int32(_NO_MERGE))


def run_merges(tokens: list[str], merges: Value) -> MergeOutcome:
    """All tokens of one length take a step together, and then join those that are one shorter."""
    table = _MergeTable(tokens, merges)
    lengths = np.fromiter(map(len, tokens), np.int32, len(tokens))
    starts = np.cumsum(lengths) - lengths
    characters = table.characters[np.frombuffer("".join(tokens).encode("utf-32-le"), "<u4")]
    outcome = MergeOutcome(lengths.copy(), np.full(len(tokens), -1, np.int32))
    longest = int(lengths[lengths <= _LONGEST_TOKEN].max(initial=1))
    numbers = np.empty(0, np.intp)
    pieces, ranks = np.empty((0, longest), np.int32), np.empty((0, longest - 1), np.int32)
    for length in range(longest, 1, -1):
        joining = np.flatnonzero(lengths == length)
        spelled = characters[starts[joining, None] + np.arange(length)]
        numbers, pieces = np.append(numbers, joining), np.vstack([pieces, spelled])
        ranks = np.vstack([ranks, table.ranks(spelled[:, :-1], spelled[:, 1:])])
        going_on = ranks.min(axis=1) != _NO_MERGE
        numbers, pieces, ranks = numbers[going_on], pieces[going_on], ranks[going_on]
        outcome.pieces[numbers] = length - 1
        if length == 2:
            outcome.ranks[numbers] = ranks[:, 0]
        else:
            pieces, ranks = _merge_best(table, pieces, ranks)
    return outcome


def _merge_best(table: _MergeTable, pieces: Numbers, ranks: Numbers) -> tuple[Numbers, Numbers]:
    """Join the best pair in each row. `ranks` has the rank of each pair of neighbours."""
    count, length = pieces.shape
    rows, best = np.arange(count), ranks.argmin(axis=1)
    pieces[rows, best] = table.results[ranks[rows, best]]
    pieces = pieces[np.arange(length) != best[:, None] + 1].reshape(count, length - 1)
    ranks = ranks[np.arange(length - 1) != best[:, None]].reshape(count, length - 2)
    for pair in (best - 1, best):
        exists = (pair >= 0) & (pair < length - 2)
        row, column = rows[exists], pair[exists]
        ranks[row, column] = table.ranks(pieces[row, column], pieces[row, column + 1])
    return pieces, ranks
