"""The command from start to end: open, pair, measure, diagnose, judge."""

from collections.abc import Iterator, Mapping

from qtool.checkpoints.reading.source import PathName
from qtool.errors import Finding, QtoolError, Severity, counted, listing
from qtool.kernels.dtypes import OUTPUT_FLOATS, integer_bits
from qtool.ops.compare import entries
from qtool.ops.compare.diagnosis import find_causes
from qtool.ops.compare.gates import LEAST_SQNR, Gates
from qtool.ops.compare.measure import Measurement, Method
from qtool.ops.compare.pairing import Pair, Renames, narrowed, pair_up, parse_renames
from qtool.ops.result import Result, records
from qtool.ops.run import Globs, Run, Source, require_readable
from qtool.schemes.settings import JsonSource
from qtool.schemes.types import type_name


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
    params_a: JsonSource | None = None,
    params_b: JsonSource | None = None,
    include: Globs = (),
    exclude: Globs = (),
    threads: int | None = None,
) -> Result:
    """Measure the error of `b` against the reference `a`, judge it, and name likely causes.

    The gates `min_sqnr`, `atol`, `rtol`, `max_steps` and `exact` decide, if any is given. Otherwise
    a tensor fails if its SQNR is under 3 dB or a cause other than clipping is found.
    """
    gates = Gates(min_sqnr, atol, rtol, max_steps, bool(exact))
    dtype = None if round_to is None else type_name(round_to, OUTPUT_FLOATS, "--round-to")
    method = Method(*gates.tolerance, dtype, count_steps=max_steps is not None)
    renames = parse_renames(rename)
    with Run(threads) as run:
        rules = run.params(params_a, "--params-a"), run.params(params_b, "--params-b")
        first, second = run.open(a, rules[0]), run.open(b, rules[1])
        pairs = narrowed(pair_up(run, first, second, renames), include, exclude)
        require_readable(tensor for pair in pairs for tensor in (pair.a, pair.b) if tensor)
        measured = {
            name: Measurement(ours, theirs, method)
            for name, ours, theirs in pairs
            if ours and theirs and ours.shape == theirs.shape
        }
        if method.count_steps:
            _require_codes(run, gates, measured)
        if html is not None:
            from qtool.ops import report

            report.check_destination(run, html)

        tasks = (task for measurement in measured.values() for task in measurement.tasks())
        run.execute(tasks, sum(measurement.a.nbytes for measurement in measured.values()))
        folders = first.folded_by, second.folded_by
        causes = find_causes(run, pairs, measured, "" if all(folders) else "".join(folders))

        tensors = []
        for pair in pairs:
            measurement, cause = measured.get(pair.name), causes.get(pair.name)
            if measurement:
                findings = _judged(measurement, gates, cause)
            else:
                findings = _unmeasured(pair, allow_missing, cause)
            tensors.append(entries.entry(pair, measurement, list(findings)))
        overall = list(_pairing_findings(pairs))
        result = run.result(
            entries.summary(tensors, measured),
            tensors,
            ok=all(t["ok"] for t in tensors) and all(f.severity != "error" for f in overall),
            findings=records(overall),
            kinds=entries.kinds(tensors, measured),
        )
        if html is not None:
            arrays = {name: (m.a, m.b) for name, m in measured.items()}
            report.write_report(run, html, result, arrays, (first.label, second.label))
        return result


def _require_codes(run: Run, gates: Gates, measured: Mapping[str, Measurement]) -> None:
    """A gate that has nothing to check must not look as if it had passed."""
    without = [name for name, m in measured.items() if m.max_steps is None]
    if without and len(without) == len(measured):
        a, b = measured[without[0]].tensors
        advice = "swap A and B, or " if a.scaled else ""
        if integer_bits(b.type) and not b.quantized:
            advice = "give its scale in --params-b, or "
        raise QtoolError(
            "usage",
            f"--max-steps counts B's codes, and no tensor of B has codes that it can count "
            f"(this one is {b.type}); {advice}use --atol or --min-sqnr",
            b.place,
        )
    if unchecked := [name for name in without if not gates.decide(measured[name])]:
        run.note(
            "no_codes",
            "warning",
            f"--max-steps finds no codes to count in {listing(unchecked)}, "
            f"where only a diagnosed cause or an SQNR under {LEAST_SQNR:g} dB fails",
        )


def _judged(measured: Measurement, gates: Gates, cause: Finding | None) -> Iterator[Finding]:
    if mismatched := measured.sums.mismatched:
        message = (
            f"NaN or infinity differs in {mismatched:,} of {counted(measured.a.size, 'value')}"
        )
        yield Finding("nonfinite", "error", message)
    if not measured.sums.max_d:
        yield from gates.breaches(measured)
        return
    if cause:
        overruled = cause.severity == "error" and gates.decide(measured)
        yield cause._replace(severity="warning") if overruled else cause
    yield from gates.breaches(measured)
    a, b = measured.tensors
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
