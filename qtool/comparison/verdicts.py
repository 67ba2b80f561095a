"""The findings of each pair, and those of the pairing as a whole."""

from collections.abc import Iterator

from qtool.comparison.gates import Gates
from qtool.comparison.outcome import Outcome
from qtool.comparison.pairing import Pair
from qtool.errors import Finding, Severity, counted
from qtool.kernels.dtypes import integer_bits


def findings_of(pair: Pair, outcome: Outcome, gates: Gates, allow_missing: bool) -> list[Finding]:
    if outcome.measured:
        return list(_judged(pair, outcome, gates))
    return list(_unmeasured(pair, allow_missing, outcome.cause))


def _judged(pair: Pair, outcome: Outcome, gates: Gates) -> Iterator[Finding]:
    _, a, b = pair
    assert a and b
    if mismatched := outcome.sums.mismatched:
        message = f"NaN or infinity differs in {mismatched:,} of {counted(a.size, 'value')}"
        if position := outcome.first_mismatch:
            message += f", {'first ' if mismatched > 1 else ''}at {list(position)}"
        yield Finding("nonfinite", "error", message)
    if not outcome.sums.max_d:
        yield from gates.breaches(outcome, (a.type, b.type))
        return
    if cause := outcome.cause:
        yield cause._replace(severity="warning") if gates.overrule(cause, outcome) else cause
    yield from gates.breaches(outcome, (a.type, b.type))
    for side, bare, other in (("A", a, b), ("B", b, a)):
        if other.real and not bare.real and integer_bits(bare.type):
            yield Finding(
                "no_params",
                "warning",
                f"{side} holds {bare.type} with no scale, so it was compared as plain numbers; "
                f"if these are codes, give their scale in --params-{side.lower()}",
            )


def _unmeasured(pair: Pair, allow_missing: bool, cause: Finding | None) -> Iterator[Finding]:
    severity: Severity = "note" if allow_missing else "error"
    if pair.b is None:
        yield Finding("missing", severity, "only in A")
    elif pair.a is None:
        yield Finding("extra", severity, "only in B")
    else:
        yield Finding("shape", "error", f"A is {list(pair.a.shape)}, B is {list(pair.b.shape)}")
        yield from filter(None, [cause])


def pairing_findings(pairs: list[Pair]) -> Iterator[Finding]:
    quantized = [pair for pair in pairs if pair.b and pair.b.quantized]
    if not any(pair.a and pair.b for pair in pairs):
        why = "no name is on both sides" if pairs else "there are no tensors"
        yield Finding("no_pairs", "error", f"nothing was compared: {why}")
    elif quantized and not any(pair.a for pair in quantized):
        message = "none of B's quantized tensors has a partner in A, so they were not compared"
        yield Finding("no_pairs", "error", message)
    if any(pair.a is None for pair in pairs) and any(pair.b is None for pair in pairs):
        from qtool.comparison.suggestions import suggest_renames

        yield from suggest_renames(pairs)
