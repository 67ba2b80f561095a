"""Output heads that share the embedding's weight, and that only one side stores."""

from collections.abc import Iterable, Iterator

import numpy as np

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.comparison.pairing import Pair
from qtool.errors import Finding
from qtool.models.config import values_of
from qtool.models.roles import may_be_tied
from qtool.notes import Notes
from qtool.schemes.tensor import Tensor

#: One of two tied tensors may be quantized coarsely. Untied ones are nowhere near so alike.
_LEAST_COSINE = 0.7
#: Rounding to bfloat16 leaves a copy more alike than this.
_COSINE_OF_A_COPY = 0.99999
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


def lost_heads(pairs: Iterable[Pair]) -> Iterator[Finding]:
    """Where one tensor of B stands for two of A that differ, a trained head has been dropped."""
    first_of: dict[str, Tensor] = {}
    for name, in_a, in_b in pairs:
        if in_a and in_b and not in_a.quantized and may_be_tied(name):
            twin = first_of.setdefault(in_b.name, in_a)
            if twin is not in_a and (_cosine(twin, in_a) or 1) < _COSINE_OF_A_COPY:
                message = f"'{twin.name}' and '{in_a.name}' differ in A, but B ties its output head"
                yield Finding("settings", "error", f"{message}, and has '{in_b.name}' for both")


def _are_alike(one: Tensor, other: Tensor) -> bool:
    return (_cosine(one, other) or 0) > _LEAST_COSINE


@np.errstate(all="ignore")
def _cosine(one: Tensor, other: Tensor) -> float | None:
    """Of some rows in the middle. None unless both are readable matrices of one shape."""
    if one.shape != other.shape or len(one.shape) != 2 or one.problem or other.problem:
        return None
    if not (one.size and one.real and other.real):
        return None
    rows, columns = one.shape
    box = slice(rows // 2, min(rows, rows // 2 + 32)), slice(0, min(columns, 1024))
    x, y = (tensor.data.values(box).astype(np.float64) for tensor in (one, other))
    return float((x * y).sum() / np.sqrt((x * x).sum() * (y * y).sum()))
