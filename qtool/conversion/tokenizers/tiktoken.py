"""Kimi's tokenizer, which is published as a `tiktoken.model` and the code that loads it.

The file has a line for each token: its bytes in base64, and its rank. tiktoken joins the two
neighbours that make the token of the lowest rank, so the merges follow from the ranks.
"""

import base64
from collections.abc import Iterator

from qtool.conversion.tokenizers.description import BYTE_OF
from qtool.conversion.tokenizers.files import StoredVocabulary
from qtool.conversion.tokenizers.packing import in_batches
from qtool.conversion.tokenizers.pipeline import byte_level_step, sequence_step, split_step
from qtool.conversion.tokenizers.splitting import KIMI_ALTERNATIVES
from qtool.errors import QtoolError
from qtool.jsontext import Json
from qtool.models.side_files import SideFiles

_RANKS = "tiktoken.model"
_CODE = ("tokenization_kimi.py", "tokenization_moonshot.py")
_CHARACTER_OF = {byte: character for character, byte in BYTE_OF.items()}
#: A longer token gets no merge. Published ones have up to 256 bytes.
_LONGEST_TOKEN = 1024


def read_tiktoken(folder: SideFiles) -> tuple[Json, StoredVocabulary] | None:
    """A document like `tokenizer.json` without its long lists, and the vocabulary."""
    text = folder.text(_RANKS)
    if text is None:
        return None
    # The code is only searched for the pattern, and never run.
    code = "".join(folder.text(name) or "" for name in _CODE)
    if not all(alternative in code for alternative in KIMI_ALTERNATIVES):
        raise QtoolError(
            "unknown_tokenizer",
            f"{_RANKS} does not say how text is split into words, and there is no {_CODE[0]} "
            "beside it with Kimi's pattern; save the tokenizer as a tokenizer.json",
        )
    ranks = {}
    for line in filter(str.strip, text.splitlines()):
        token, rank = line.split()
        characters = base64.b64decode(token, validate=True).decode("latin-1")
        ranks[characters.translate(_CHARACTER_OF)] = int(rank)
    vocabulary = StoredVocabulary()
    vocabulary.set_numbered([ranks])
    vocabulary.set_merges(in_batches(_merges(ranks)))
    steps = split_step("|".join(KIMI_ALTERNATIVES)), byte_level_step(False, False)
    model = {"type": "BPE", "ignore_merges": True}
    return {"pre_tokenizer": sequence_step("pretokenizers", *steps), "model": model}, vocabulary


def _merges(ranks: dict[str, int]) -> Iterator[str]:
    """For each token, the two pieces that are joined last when its own text is encoded."""
    no_token = max(ranks.values(), default=0) + 1
    for token in sorted(ranks, key=ranks.__getitem__):
        pieces = list(token) if len(token) <= _LONGEST_TOKEN else []
        while len(pieces) > 2:
            joined = [
                ranks.get(pieces[n] + pieces[n + 1], no_token) for n in range(len(pieces) - 1)
            ]
            if (lowest := min(joined)) == no_token:
                break
            place = joined.index(lowest)
            pieces[place : place + 2] = [pieces[place] + pieces[place + 1]]
        if len(pieces) == 2:
            yield " ".join(pieces)
