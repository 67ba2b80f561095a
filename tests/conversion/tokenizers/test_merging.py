"""The merges are run on all tokens at once, with the result of running them one at a time."""

import random
from itertools import pairwise

import pytest

from qtool.conversion.tokenizers import packing
from qtool.conversion.tokenizers.merging import run_merges
from qtool.conversion.tokenizers.packing import in_batches, pack_texts, unpack_texts


def one_at_a_time(text, ranks):
    """How many pieces the text ends in, and the rank of the merge that completes it."""
    pieces, rank = list(text), -1
    while found := [(ranks[pair], at) for at, pair in enumerate(pairwise(pieces)) if pair in ranks]:
        rank, at = min(found)
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    return len(pieces), rank if len(pieces) == 1 else -1


@pytest.mark.parametrize("letters", ["ab▁", "a\0🦙"])
def test_against_plain_byte_pair_encoding(monkeypatch, letters):
    monkeypatch.setattr(packing, "_BATCH", 37)
    draw = random.Random(letters)
    words = ("".join(draw.choices(letters, k=draw.randint(2, 6))) for _ in range(400))
    tokens = list(dict.fromkeys([*letters, *words, letters[0] * 300]))
    splits = [(text[:at], text[at:]) for text in tokens for at in range(1, len(text))]
    merges = draw.sample(splits, len(splits) * 3 // 4)
    texts = [*map(" ".join, merges), "nospace"]
    packed = pack_texts(in_batches(texts))
    assert list(unpack_texts(packed)) == texts
    ranks = {pair: rank for rank, pair in enumerate(merges) if set(pair) <= set(tokens)}
    outcome = run_merges(tokens, packed)
    expected = [one_at_a_time(text, ranks) for text in tokens]
    assert list(zip(outcome.pieces.tolist(), outcome.ranks.tolist(), strict=True)) == expected
