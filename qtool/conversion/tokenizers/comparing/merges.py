"""Differences in the order in which pieces are joined, whether by merges or by scores."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qtool.conversion.tokenizers.comparing.sides import Sides, TokenizerDifference
from qtool.conversion.tokenizers.description import (
    BYTE_LEVEL,
    BYTE_OF,
    NORMAL,
    SPACE,
    UNIGRAM,
    TokenizerDescription,
)
from qtool.errors import counted


def merge_differences(sides: Sides) -> Iterator[TokenizerDifference]:
    a, b, shared = sides.a, sides.b, sides.shared
    ordinary = (a.types[:shared] == NORMAL) & (b.types[:shared] == NORMAL)
    if a.kind == UNIGRAM and a.scores is not None and b.scores is not None:
        is_close = np.isclose(a.scores[:shared], b.scores[:shared], rtol=1e-6, equal_nan=True)
        for number in np.flatnonzero(ordinary & ~is_close)[:1]:
            what = f"the score of the token {a.named(number)}"
            yield sides.differs(what, f"{a.scores[number]:g}", f"{b.scores[number]:g}")
    elif a.merges is not None and b.merges is not None and a.merges.data == b.merges.data:
        return
    elif all(side.merges is not None or side.scores is not None for side in (a, b)):
        yield from _order_of_merging(sides, ordinary)
    elif (a.merges is None) != (b.merges is None):
        found = ("absent" if side.merges is None else "present" for side in (a, b))
        yield sides.differs("the list of merges", *found, is_mild=a.pre_tokenizer == "kimi-k2")


def _order_of_merging(sides: Sides, ordinary: NDArray[np.bool_]) -> Iterator[TokenizerDifference]:
    a, b, shared = sides.a, sides.b, sides.shared
    among = ordinary & (np.fromiter(map(len, a.tokens), np.int32, shared) > 1)
    # Under scores any two pieces that make a token are joined, so none is left at two.
    pieces = [s.merge_outcome.pieces[:shared] for s in (a, b) if s.merges is not None]
    if pieces:
        is_lost = pieces[0] == 2 if len(pieces) == 1 else (pieces[0] == 1) != (pieces[1] == 1)
        if len(lost := np.flatnonzero(among & is_lost)):
            is_in_a = a.merges is None or a.merge_outcome.pieces[lost[0]] == 1
            ways = ["made from two others", "out of the merges' reach"]
            what = f"the merges differ for {counted(len(lost), 'token')}: {a.named(lost[0])}"
            yield sides.differs(what, *(ways if is_in_a else reversed(ways)))
            return
        among &= pieces[0] == 1
    ranks, scores = -_scores(a)[:shared], _scores(b)[:shared]
    if not (wrong := misordered(ranks, scores, among)):
        return
    # Published models rank runs of spaces differently in their two tokenizer files, and give
    # a few tokens equal scores, which no list of merges can express.
    among[[n for n, text in enumerate(a.tokens[:shared]) if not text.strip(SPACE)]] = False
    for values in (ranks, scores):
        _, group, sizes = np.unique(values[among], return_inverse=True, return_counts=True)
        if 2 * len(sizes) > len(group):
            among[among] = sizes[group] == 1
    serious = misordered(ranks, scores, among)
    message = f"the merges come in another order in {sides.b_name} than in {sides.a_name}"
    message += f", starting with the one that makes {a.named((serious or wrong)[0])}"
    yield TokenizerDifference("tokenizer", message, is_mild=not serious)


def unreached_words(description: TokenizerDescription) -> list[int]:
    """The tokens that a text gets only under `ignore_merges`."""
    if description.merges is None:
        return []
    unreached = (description.merge_outcome.pieces > 1) & (description.types == NORMAL)
    return [n for n in np.flatnonzero(unreached).tolist() if _is_word(description, n)]


def _is_word(description: TokenizerDescription, number: int) -> bool:
    """Whether a pre-tokenizer could cut out this token's text, which must be whole characters."""
    text = description.tokens[number]
    if description.kind != BYTE_LEVEL:
        return True
    try:
        word = bytes(map(BYTE_OF.__getitem__, text)).decode()
    except (KeyError, UnicodeDecodeError):
        return False
    return not re.search(r"[A-Za-z0-9][\]>|]", word)  # as in reserved tokens, which are cut there


def misordered(ranks: NDArray[Any], scores: NDArray[Any], among: NDArray[np.bool_]) -> list[int]:
    """The tokens whose score is not below that of the token which the merges make before them."""
    numbers = np.flatnonzero(among)
    numbers = numbers[np.argsort(ranks[numbers], kind="stable")]
    later, earlier = numbers[1:], numbers[:-1]
    is_tied = ranks[later] == ranks[earlier]
    is_right = np.where(is_tied, scores[later] == scores[earlier], scores[later] < scores[earlier])
    return [int(number) for number in later[~is_right]]


def _scores(side: TokenizerDescription) -> NDArray[np.float64]:
    """Of two pairs, the one whose token has the higher score is joined first."""
    if side.merges is not None:
        return -side.merge_outcome.ranks.astype(np.float64)
    assert side.scores is not None
    return side.scores.astype(np.float64)
