"""Output heads that share the embedding's weight, and that only one side stores."""

import numpy as np

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.comparison.pairing import Pair
from qtool.models.config import values_of
from qtool.models.roles import may_be_tied
from qtool.notes import Notes
from qtool.schemes.tensor import Tensor

#: One of two tied tensors may be quantized coarsely. Untied ones are nowhere near so alike.
_LEAST_COSINE = 0.7
_MOST_TENSORS = 16


def with_ties(notes: Notes, pairs: list[Pair], a: Checkpoint, b: Checkpoint) -> list[Pair]:
    """A tensor that repeats its own side's embedding pairs with the other side's embedding."""
    if all(pair.a and pair.b for pair in pairs):
        return pairs
    tables = [pair for pair in pairs if may_be_tied(pair.name)][:_MOST_TENSORS]
    twins = [pair for pair in tables if pair.a and pair.b]
    tied = {}
    for name, in_a, in_b in tables:
        lacking = b if in_a else a
        if (in_a and in_b) or values_of(lacking.config, "tie_word_embeddings")[:1] == [False]:
            continue
        for twin in twins:
            stored, on_its_side = (in_a, twin.a) if in_a else (in_b, twin.b)
            if stored and on_its_side and _are_alike(stored, on_its_side):
                tied[name] = Pair(name, in_a or twin.a, in_b or twin.b)
                message = f"only {'A' if in_a else 'B'} stores '{name}', which is tied to "
                notes.add("tied", "note", f"{message}'{twin.name}', so it was compared with that")
                break
    return [tied.get(pair.name, pair) for pair in pairs]


@np.errstate(all="ignore")
def _are_alike(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape or len(one.shape) != 2 or one.problem or other.problem:
        return False
    if not (one.size and one.real and other.real):
        return False
    rows, columns = one.shape
    box = slice(rows // 2, min(rows, rows // 2 + 32)), slice(0, min(columns, 1024))
    x, y = (tensor.data.values(box).astype(np.float64) for tensor in (one, other))
    return bool((x * y).sum() > _LEAST_COSINE * np.sqrt((x * x).sum() * (y * y).sum()))
