"""The command from start to end: open, pair, measure, diagnose, judge."""

import os
from collections.abc import Iterator
from functools import partial
from operator import attrgetter

from qtool.arrays import Array
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.mlx_names import comparable
from qtool.checkpoints.reading.source import PathName
from qtool.checkpoints.sources import Source
from qtool.commands.run import Run
from qtool.comparison import traces
from qtool.comparison.advice import advising
from qtool.comparison.entries import Ledger
from qtool.comparison.examine import examine, workload
from qtool.comparison.folding import excuse_folding
from qtool.comparison.gates import LEAST_SQNR, Gates
from qtool.comparison.outcome import Method, Outcome
from qtool.comparison.pairing import Pair, Renames, narrowed, pair_up, parse_renames
from qtool.comparison.ties import with_ties
from qtool.comparison.verdicts import findings_of, pairing_findings
from qtool.description import may_be_a_model
from qtool.errors import QtoolError, listing
from qtool.kernels.dtypes import OUTPUT_FLOATS, integer_bits
from qtool.notes import Allow
from qtool.results.records import Result, records
from qtool.scheduler import Cluster, doing
from qtool.schemes.selection import Globs, require_readable
from qtool.schemes.settings import JsonSource, Rules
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
    base: PathName | None = None,
    params_a: JsonSource | None = None,
    params_b: JsonSource | None = None,
    include: Globs = (),
    exclude: Globs = (),
    allow: Allow = None,
    threads: int | None = None,
    cluster: Cluster = None,
) -> Result:
    """Measure the error of `b` against the reference `a`, judge it, and name likely causes.

    The gates `min_sqnr`, `atol`, `rtol`, `max_steps` and `exact` decide, if any is given. Otherwise
    a tensor fails if its SQNR is under 3 dB or a cause other than clipping is found.
    With `calibration`, statistics of `a`, each matrix also gets its `predicted_kl`.

    Where both sides are models, a difference in their settings, tokenizers, stop tokens or chat
    templates is in `findings`, and fails the comparison unless its code is in `allow`.
    """
    gates = Gates(min_sqnr, atol, rtol, max_steps, bool(exact))
    dtype = None if round_to is None else type_name(round_to, OUTPUT_FLOATS, "--round-to")
    renames = parse_renames(rename)
    with Run(threads, cluster, allow=allow) as run:
        run.sources.use_base(base, a, b)
        rules = (
            run.options.params(params_a, "--params-a"),
            run.options.params(params_b, "--params-b"),
        )
        sides = first, second = _opened(run, (a, b), rules)
        everything = traces.matched(run.notes, pair_up(run.notes, *sides, renames), sides, rules)
        everything = with_ties(run.notes, everything, *sides)
        pairs = narrowed(everything, include, exclude)
        for side in "ab":
            with advising(run.notes, side):
                require_readable(filter(None, map(attrgetter(side), pairs)))
        producers = first.folded_by, second.folded_by
        folded_by = "" if all(producers) else "".join(producers)
        is_tuned = first.is_tuned or second.is_tuned
        method = Method(*gates.tolerance, dtype, max_steps is not None, folded_by, is_tuned)
        if method.count_steps:
            _require_codes(run, gates, pairs, method)
        if html is not None:
            from qtool.checkpoints.writing.guards import HTML
            from qtool.checkpoints.writing.output_file import OutputFile
            from qtool.comparison import report

            page = OutputFile(html, HTML, run.sources, "--html")
        if calibration is not None:
            from qtool.comparison.costs import Costs

            costs = Costs(run.scheduler, run.sources, run.notes, calibration, *sides)
        traced = traces.traces_of(sides)
        overall = []
        if not (include or exclude) and all(map(may_be_a_model, sides)):
            from qtool.comparison.descriptions import description_findings

            overall = run.notes.graded(description_findings(first, second, pairs))

        # Two large models fill most of the memory, so each part goes once it has done its job.
        for source in run.sources.checkpoints:
            source.tensors, source.files = {}, []
        overall += pairing_findings(pairs)
        with doing(f"Comparing {second.label} with {first.label}"):
            examined = _examined(run, pairs, everything, method)
        del pairs, everything
        flow = traces.follow(examined, traced)
        with doing(f"Predicting the KL of {second.label}"):
            kls = None if calibration is None else costs.predict(examined, method)
        ledger = Ledger(kls)
        shortlist = None if html is None else report.Shortlist(by_kl=any((kls or {}).values()))
        for pair, outcome in _drained(examined):
            entry = ledger.add(pair, outcome, findings_of(pair, outcome, gates, allow_missing))
            if shortlist and pair.a and pair.b:
                shortlist.offer(entry, method.values(pair.a), method.values(pair.b))
        result = run.result(
            ledger.summary() | flow,
            ledger.entries,
            ok=not ledger.whole.failed and all(f.severity != "error" for f in overall),
            findings=records(overall),
            kinds=ledger.kinds(),
        )
        if shortlist:
            with doing(f"Drawing {page.path}"):
                labels = first.label, second.label
                report.write_report(run.scheduler, page, result, shortlist, labels)
        return result


def _opened(
    run: Run, sources: tuple[Source, Source], rules: tuple[Rules, Rules]
) -> tuple[Checkpoint, Checkpoint]:
    """A quantized header takes the most memory to read, so B goes first, unless it is a pipe."""
    b, opened = sources[1], {}
    is_on_disk = not isinstance(b, Checkpoint) and (os.path.isfile(b) or os.path.isdir(b))
    for side in (1, 0) if is_on_disk else (0, 1):
        with advising(run.notes, "ab"[side]):
            opened[side] = run.open(sources[side], rules[side])
        if not isinstance(sources[side], Checkpoint):
            unwanted: dict[str, Array] = {}
            for tensor in opened[side].tensors.values():
                tensor.stored = unwanted  # only values are compared, whatever they are stored as
    return comparable(opened[0], opened[1]), comparable(opened[1], opened[0])


def _examined(run: Run, pairs: list[Pair], everything: list[Pair], method: Method) -> Examined:
    """Each pair by itself, and then what only the whole model shows."""
    outcomes = run.scheduler.spread(partial(examine, method), pairs, partial(workload, method))
    examined = list(zip(pairs, outcomes, strict=True))
    if any(outcome.is_unlike or outcome.probe for _, outcome in examined):
        from qtool.comparison.mixups import name_mixups

        name_mixups(run.scheduler, examined, everything, method)
    if method.folded_by:
        run.notes.relay(excuse_folding(examined, method.folded_by))
    return examined


def _drained(examined: Examined) -> Iterator[tuple[Pair, Outcome]]:
    examined.reverse()
    while examined:
        yield examined.pop()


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
        run.notes.add(
            "no_codes",
            "warning",
            f"--max-steps finds no codes to count in {listing(name for name, *_ in without)}, "
            f"where only a diagnosed cause or an SQNR under {LEAST_SQNR:g} dB fails",
        )
