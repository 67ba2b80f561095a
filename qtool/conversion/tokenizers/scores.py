"""The scores under which llama.cpp joins pieces as a SentencePiece BPE does."""

import numpy as np
from numpy.typing import NDArray

from qtool.conversion.tokenizers.comparing.merges import misordered
from qtool.conversion.tokenizers.description import (
    CONTROL,
    NORMAL,
    UNKNOWN,
    UNUSED,
)
from qtool.conversion.tokenizers.from_folder import BAD_CONTENTS, FolderTokenizer
from qtool.conversion.tokenizers.sentencepiece import read_tokenizer_model
from qtool.errors import QtoolError

#: The scores that llama.cpp's converter gives to added tokens, and to rows with no token.
ADDED_SCORE, PADDING_SCORE = -1000, -10000
#: Below the score of any merge.
_UNMERGED_SCORE = -1e9


def sentencepiece_scores(folder: FolderTokenizer, types: NDArray[np.int32]) -> NDArray[np.float32]:
    """llama.cpp joins the pair whose token scores highest, so scores follow the merges.

    `types` has the GGUF type of each row's token. The token for unknown text is marked in it.
    """
    source = folder.description
    count = min(len(types), len(source.tokens))
    is_ordinary = source.types[:count] == NORMAL
    scores = np.full(len(types), PADDING_SCORE, np.float32)
    scores[:count][source.is_added[:count]] = ADDED_SCORE
    trained = _trained_scores(folder, types)
    if source.merges is not None:
        ranks = source.merge_outcome.ranks[:count]
        is_merged = is_ordinary & (ranks >= 0)
        if trained is None or misordered(ranks, trained, is_merged):
            trained = np.where(is_merged, -ranks, _UNMERGED_SCORE).astype(np.float32)
            trained[source.is_added[:count]] = ADDED_SCORE
    assert trained is not None
    np.copyto(scores[:count], trained, where=source.types[:count] != UNUSED)
    return scores


def _trained_scores(
    folder: FolderTokenizer, types: NDArray[np.int32]
) -> NDArray[np.float32] | None:
    """The scores in `tokenizer.model`, as the converter writes them, if its tokens agree."""
    source = folder.description
    count = min(len(types), len(source.tokens))
    try:
        proto = read_tokenizer_model(folder.files)
    except QtoolError as error:
        if error.code not in BAD_CONTENTS:
            raise
        return None  # tokenizer.json is whole, and transformers reads nothing else
    if proto is None or proto.vocabulary.scores is None or proto.vocabulary.types is None:
        return None
    pieces = proto.vocabulary.tokens[:count]
    is_same = np.zeros(count, bool)
    is_same[: len(pieces)] = [a == b for a, b in zip(pieces, source.tokens, strict=False)]
    if source.merges is not None and (~is_same & (source.types[:count] == NORMAL)).any():
        return None
    listed = (n for n in folder.added.listed_by_config() if 0 <= n < count)
    is_same[[number for number in listed if source.is_added[number]]] = False
    kept = np.flatnonzero(is_same)
    scores = np.full(count, ADDED_SCORE, np.float32)
    scores[kept] = proto.vocabulary.scores[kept]
    is_unknown = (proto.vocabulary.types[kept] == UNKNOWN) & (types[kept] == CONTROL)
    types[kept[is_unknown]] = UNKNOWN
    return scores
