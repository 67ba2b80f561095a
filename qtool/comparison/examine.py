"""All the work that needs only a pair of tensors, and can so be done anywhere."""

from collections.abc import Sequence

from qtool.arrays.pipeline import Execute
from qtool.comparison.measure import MeasuredPair
from qtool.comparison.outcome import Method, Outcome
from qtool.comparison.pairing import Pair
from qtool.comparison.sums import COMPLEX
from qtool.errors import Finding

#: Pairs whose working state is held at once.
_BATCH = 512


def examine(method: Method, pairs: Sequence[Pair], execute: Execute) -> list[Outcome]:
    """Measure and diagnose each pair. The tasks' `nbytes` add up to the `workload` of the pairs."""
    batches = (pairs[start : start + _BATCH] for start in range(0, len(pairs), _BATCH))
    return [outcome for batch in batches for outcome in _examined(batch, method, execute)]


def workload(method: Method, pair: Pair) -> int:
    """The bytes that stand for a pair in a progress bar."""
    _, a, b = pair
    return method.values(a).nbytes if a and b and a.shape == b.shape else 0


def _examined(pairs: Sequence[Pair], method: Method, execute: Execute) -> list[Outcome]:
    measurements = [
        MeasuredPair(a, b, method) if a and b and a.shape == b.shape else None for _, a, b in pairs
    ]
    execute(task for each in measurements if each for task in each.tasks())
    outcomes, suspects = [], []
    for pair, each in zip(pairs, measurements, strict=True):
        outcome = each.outcome if each else Outcome(measured=False)
        outcomes.append(outcome)
        sums = outcome.sums
        if sums.aa and not sums.bb and sums.finite > sums.mismatched:
            outcome.cause = Finding("all_zero", "error", "B is all zeros, and A is not")
        elif (each.suspect or each.lines.outliers) if each else _may_be_transposed(pair):
            suspects.append((pair, each, outcome))
    if suspects:
        from qtool.comparison.diagnosis import diagnose

        diagnose(suspects, method, execute)
    return outcomes


def _may_be_transposed(pair: Pair) -> bool:
    _, a, b = pair
    if not (a and b and a.shape and a.size == b.size > 0):
        return False
    return COMPLEX.isdisjoint((a.data.dtype, b.data.dtype))
