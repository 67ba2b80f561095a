"""Which tensors to diagnose, and which of the causes found are not faults at all."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from qtool.errors import Finding
from qtool.ops.compare.measure import Measurement
from qtool.ops.compare.pairing import Pair
from qtool.ops.compare.steps import has_even_steps
from qtool.ops.compare.sums import COMPLEX
from qtool.ops.run import Run

if TYPE_CHECKING:
    from qtool.ops.compare.causes.search import Case

_FOLDED = (
    "{} scales the input columns of each weight, and folds the inverse into the norm or the rows "
    "before it; so these tensors differ from the original's though the model computes the same"
)

#: A norm that is further than this from its partner was changed, not just rounded.
_UNCHANGED_DB = 40.0


def find_causes(
    run: Run, pairs: list[Pair], measured: Mapping[str, Measurement], folded_by: str
) -> dict[str, Finding]:
    """At most one finding for each name. `folded_by` is who folded scales into just one side."""
    causes = {
        name: Finding("all_zero", "error", "B is all zeros, and A is not")
        for name, m in measured.items()
        if m.sums.aa and not m.sums.bb and m.sums.finite > m.sums.mismatched
    }
    suspects = [
        pair
        for pair in pairs
        if pair.name not in causes
        and (measured[pair.name].suspect if pair.name in measured else _may_be_transposed(pair))
    ]
    norms = [name for name, m in measured.items() if folded_by and _is_changed_vector(m)]
    if suspects:
        causes |= _diagnosed(run, suspects, measured, folded_by, bool(norms))
    for name in norms:
        if name not in causes or causes[name].code in ("wrong_scale", "clipped"):
            causes[name] = Finding(
                "folded_scales", "note", f"{folded_by} folds its scales into this tensor"
            )
    if any(cause.code == "folded_scales" for cause in causes.values()):
        run.note("folded_scales", "note", _FOLDED.format(folded_by))
    return causes


def _may_be_transposed(pair: Pair) -> bool:
    _, a, b = pair
    if not (a and b and a.shape and a.size == b.size > 0):
        return False
    return COMPLEX.isdisjoint((a.data.dtype, b.data.dtype))


def _is_changed_vector(measured: Measurement) -> bool:
    is_float = all(tensor.real and not tensor.quantized for tensor in measured.tensors)
    is_alike = measured.sums.ab > 0 and len(measured.a.shape) == 1
    return is_float and is_alike and measured.sqnr_db < _UNCHANGED_DB


def _diagnosed(
    run: Run,
    suspects: list[Pair],
    measured: Mapping[str, Measurement],
    folded_by: str,
    has_folded_norms: bool,
) -> Iterator[tuple[str, Finding]]:
    from qtool.ops.compare.causes import evidence
    from qtool.ops.compare.causes.search import Case, diagnose

    cases = {}
    for name, a, b in suspects:
        if m := measured.get(name):
            cases[name] = Case(m.a, m.b, m.tensors, m.worst or (), m.sums)
        elif a and b:
            cases[name] = Case(a.data, b.data, (a, b), tuple(n // 2 for n in a.shape))
    diagnose(run, cases)
    for name, case in cases.items():
        if case.verdict is None:
            continue
        unit = " steps" if has_even_steps(case.tensors[1].scaled) else ""
        found = evidence.finding(*case.verdict, case.a.shape, case.worst, unit)
        if folded_by and _is_folding(case, has_folded_norms):
            outcome = found.message.rpartition("; ")[2]
            found = Finding(
                "folded_scales", "note", f"{folded_by} has scaled its channels; {outcome}"
            )
        yield name, found


def _is_folding(case: "Case", has_folded_norms: bool) -> bool:
    """Columns are scaled by the producer. Rows alone could be a fault, unless norms changed too."""
    from qtool.ops.compare.causes.faults import CROSSED, FACTOR

    if case.verdict is None or len(case.a.shape) != 2:
        return False
    (trial, tally), (rows, columns) = case.verdict, case.a.shape
    channels = [(rows, 1), (1, columns)] if has_folded_norms else [(rows, 1)]
    by_channel = trial.fault is FACTOR and trial.block_shape in channels and tally.low > 0
    return by_channel or trial.fault is CROSSED
