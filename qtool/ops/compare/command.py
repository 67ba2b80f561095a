"""The command from start to end: open, pair, measure, diagnose, judge."""

from collections.abc import Iterator, Mapping
from functools import partial
from operator import attrgetter

from qtool.arrays import Array
from qtool.checkpoints.reading.source import PathName
from qtool.errors import Finding, QtoolError, Severity, counted, listing
from qtool.kernels.dtypes import OUTPUT_FLOATS, integer_bits
from qtool.ops.compare import entries, traces
from qtool.ops.compare.advice import advising
from qtool.ops.compare.examine import examine, workload
from qtool.ops.compare.folding import excuse_folding
from qtool.ops.compare.gates import LEAST_SQNR, Gates
from qtool.ops.compare.outcome import Method, Outcome
from qtool.ops.compare.pairing import Pair, Renames, narrowed, pair_up, parse_renames
from qtool.ops.compare.ties import with_ties
from qtool.ops.result import Result, records
from qtool.ops.run import Cluster, Globs, Run, Source, require_readable
from qtool.schemes.settings import JsonSource
from qtool.schemes.types import type_name

Examined = list[tuple[Pair, Outcome]]


def compare(
    a: Source,
    b: Source,
    *,
    min_sqnr: float | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    max_steps: int | None = None,
    exact: bool = False,
    round_to: str | None = None,
    rename: Renames = (),
    allow_missing: bool = False,
    html: PathName | None = None,
    calibration: PathName | None = None,
    params_a: JsonSource | None = None,
    params_b: JsonSource | None = None,
    include: Globs = (),
    exclude: Globs = (),
    threads: int | None = None,
    cluster: Cluster = None,
) -> Result:
    """Measure the error of `b` against the reference `a`, judge it, and name likely causes.

    The gates `min_sqnr`, `atol`, `rtol`, `max_steps` and `exact` decide, if any is given. Otherwise
    a tensor fails if its SQNR is under 3 dB or a cause other than clipping is found.
    With `calibration`, statistics of `a`, each matrix also gets its `predicted_kl`.
    """
    gates = Gates(min_sqnr, atol, rtol, max_steps, bool(exact))
    dtype = None if round_to is None else type_name(round_to, OUTPUT_FLOATS, "--round-to")
    renames = parse_renames(rename)
    with Run(threads, cluster) as run:
        rules = run.params(params_a, "--params-a"), run.params(params_b, "--params-b")
        with advising(run, "a"):
            first = run.open(a, rules[0])
        with advising(run, "b"):
            second = run.open(b, rules[1])
        sides = first, second
        everything = traces.matched(run, pair_up(run, *sides, renames), sides, rules)
        everything = with_ties(run, everything, *sides)
        pairs = narrowed(everything, include, exclude)
        for side in "ab":
            with advising(run, side):
                require_readable(filter(None, map(attrgetter(side), pairs)))
        producers = first.folded_by, second.folded_by
        folded_by = "" if all(producers) else "".join(producers)
        method = Method(*gates.tolerance, dtype, max_steps is not None, folded_by)
        if method.count_steps:
            _require_codes(run, gates, pairs, method)
        if html is not None:
            from qtool.ops import report

            report.check_destination(run, html)
        if calibration is not None:
            from qtool.ops.compare.costs import Costs

            costs = Costs(run, calibration, *sides)

        examined = _examined(run, pairs, everything, method)
        flow = traces.Flow(examined, sides)
        kls = None if calibration is None else costs.predict(examined, method)
        result = _result(run, examined, gates, allow_missing)
        result.summary.update(flow.summary)
        if kls is not None:
            entries.add_costs(result, kls)
        if html is not None:
            arrays = partial(_arrays, {pair.name: pair for pair in pairs}, method)
            report.write_report(run, html, result, arrays, (first.label, second.label))
        return result


def _examined(run: Run, pairs: list[Pair], everything: list[Pair], method: Method) -> Examined:
    """Each pair by itself, and then what only the whole model shows."""
    outcomes = run.spread(partial(examine, method), pairs, partial(workload, method))
    examined = list(zip(pairs, outcomes, strict=True))
    if any(outcome.is_unlike or outcome.probe for _, outcome in examined):
        from qtool.ops.compare.strays import name_strays

        name_strays(run, examined, everything, method)
    if method.folded_by:
        run.relay(excuse_folding(examined, method.folded_by))
    return examined


def _result(run: Run, examined: Examined, gates: Gates, allow_missing: bool) -> Result:
    tensors = []
    for pair, outcome in examined:
        if outcome.measured:
            findings = _judged(pair, outcome, gates)
        else:
            findings = _unmeasured(pair, allow_missing, outcome.cause)
        tensors.append(entries.entry(pair, outcome, list(findings)))
    measured = {pair.name: outcome for pair, outcome in examined if outcome.measured}
    overall = list(_pairing_findings([pair for pair, _ in examined]))
    return run.result(
        entries.summary(tensors, measured),
        tensors,
        ok=all(t["ok"] for t in tensors) and all(f.severity != "error" for f in overall),
        findings=records(overall),
        kinds=entries.kinds(tensors, measured),
    )


def _arrays(pairs: Mapping[str, Pair], method: Method, name: str) -> tuple[Array, Array]:
    _, a, b = pairs[name]
    assert a and b
    return method.values(a), method.values(b)


def _require_codes(run: Run, gates: Gates, pairs: list[Pair], method: Method) -> None:
    """A gate that has nothing to check must not look as if it had passed."""
    measurable = [(name, a, b) for name, a, b in pairs if a and b and a.shape == b.shape]
    without = [(name, a, b) for name, a, b in measurable if not method.counts_steps(a, b)]
    if without and len(without) == len(measurable):
        _, a, b = without[0]
        advice = "swap A and B, or " if a.scaled else ""
        if integer_bits(b.type) and not b.quantized:
            advice = "give its scale in --params-b, or "
        raise QtoolError(
            "usage",
            f"--max-steps counts B's codes, and no tensor of B has codes that it can count "
            f"(this one is {b.type}); {advice}use --atol or --min-sqnr",
            b.place,
        )
    if without and not gates.decide(Outcome()):
        run.note(
            "no_codes",
            "warning",
            f"--max-steps finds no codes to count in {listing(name for name, *_ in without)}, "
            f"where only a diagnosed cause or an SQNR under {LEAST_SQNR:g} dB fails",
        )


def _judged(pair: Pair, outcome: Outcome, gates: Gates) -> Iterator[Finding]:
    _, a, b = pair
    assert a and b
    if mismatched := outcome.sums.mismatched:
        message = f"NaN or infinity differs in {mismatched:,} of {counted(a.size, 'value')}"
        yield Finding("nonfinite", "error", message)
    if not outcome.sums.max_d:
        yield from gates.breaches(outcome)
        return
    if cause := outcome.cause:
        yield cause._replace(severity="warning") if gates.overrule(cause, outcome) else cause
    yield from gates.breaches(outcome)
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


def _pairing_findings(pairs: list[Pair]) -> Iterator[Finding]:
    quantized = [pair for pair in pairs if pair.b and pair.b.quantized]
    if not any(pair.a and pair.b for pair in pairs):
        why = "no name is on both sides" if pairs else "there are no tensors"
        yield Finding("no_pairs", "error", f"nothing was compared: {why}")
    elif quantized and not any(pair.a for pair in quantized):
        message = "none of B's quantized tensors has a partner in A, so they were not compared"
        yield Finding("no_pairs", "error", message)
    if any(pair.a is None for pair in pairs) and any(pair.b is None for pair in pairs):
        from qtool.ops.compare.suggestions import suggest_renames

        yield from suggest_renames(pairs)
