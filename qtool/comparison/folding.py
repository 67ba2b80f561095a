"""Factors that a producer has moved between tensors, which are no fault."""

from collections.abc import Iterator, Sequence

from qtool.comparison.outcome import Outcome
from qtool.comparison.pairing import Pair
from qtool.errors import Finding

_FOLDED = (
    "{} scales the input columns of each weight, and folds the inverse into the norm or the rows "
    "before it; so these tensors differ from the original's though the model computes the same"
)

#: A norm that is further than this from its partner was changed, not just rounded.
_UNCHANGED_DB = 40.0


def excuse_folding(examined: Sequence[tuple[Pair, Outcome]], producer: str) -> Iterator[Finding]:
    """Turn the causes that folding explains into notes, and yield one for the whole model."""
    norms = [outcome for pair, outcome in examined if _is_changed_vector(pair, outcome)]
    for _, outcome in examined if norms else ():
        outcome.cause = outcome.if_folded or outcome.cause
    note = Finding("folded_scales", "note", f"{producer} folds its scales into this tensor")
    for outcome in norms:
        if not outcome.cause or outcome.cause.code in ("wrong_scale", "wrong_values", "clipped"):
            outcome.cause = note
    if any(outcome.cause and outcome.cause.code == note.code for _, outcome in examined):
        yield note._replace(message=_FOLDED.format(producer))


def _is_changed_vector(pair: Pair, outcome: Outcome) -> bool:
    sides = pair.a, pair.b
    is_float = all(t and t.real and not t.quantized and len(t.shape) == 1 for t in sides)
    return is_float and outcome.sums.ab > 0 and outcome.sqnr_db < _UNCHANGED_DB
