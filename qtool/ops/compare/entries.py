"""The records of a comparison: one for each tensor, one for each kind of layer, and the whole."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from qtool.errors import Finding
from qtool.models.kinds import kind_of
from qtool.ops.compare.outcome import Outcome
from qtool.ops.compare.pairing import Pair
from qtool.ops.result import Record, finite, records, sqnr_db

_ERRORS = ("max_abs_error", "mean_abs_error", "rmse", "sqnr_db", "cosine")
_UNMEASURED = dict.fromkeys((*_ERRORS, "worst_index", "worst_steps", "max_steps"))


def entry(pair: Pair, outcome: Outcome, findings: list[Finding]) -> Record:
    name, a, b = pair
    node = (a and a.node) or (b and b.node)
    return Record(
        name=name,
        ok=all(finding.severity != "error" for finding in findings),
        type_a=a and a.type,
        type_b=b and b.type,
        shape=list(a.shape if a else b.shape if b else ()),
        **(_metrics(outcome) if outcome.measured else _UNMEASURED),
        findings=records(findings),
        **({"node": node} if node else {}),
    )


def _metrics(measured: Outcome) -> dict[str, Any]:
    count, aa, bb, ab, dd, abs_d, max_d = measured.sums[:7]
    norms = math.sqrt(aa) * math.sqrt(bb)
    cosine = finite(ab / norms) if norms else None
    return {
        "max_abs_error": finite(max_d),
        "mean_abs_error": finite(abs_d / count) if count else None,
        "rmse": finite(math.sqrt(dd / count)) if count else None,
        "sqnr_db": sqnr_db(aa, dd),
        "cosine": cosine and (max(-1.0, min(1.0, cosine)) if dd else 1.0),
        "worst_index": None if measured.worst is None else list(measured.worst),
        "worst_steps": finite(measured.worst_steps),
        "max_steps": measured.max_steps,
    }


def summary(entries: list[Record], measured: Mapping[str, Outcome]) -> dict[str, Any]:
    largest = max((m.sums.max_d for m in measured.values()), default=None)
    return {
        "tensors": len(entries),
        "compared": len(measured),
        "failed": sum(not entry["ok"] for entry in entries),
        "missing": sum(entry["type_b"] is None for entry in entries),
        "extra": sum(entry["type_a"] is None for entry in entries),
        "sqnr_db": _overall(measured.values()) if measured else None,
        "max_abs_error": finite(largest),
    }


def kinds(entries: list[Record], measured: Mapping[str, Outcome]) -> list[Record]:
    """The compared tensors by kind of layer, in order of first appearance."""
    groups = defaultdict(list)
    for entry in entries:
        if entry["name"] in measured:
            groups[kind_of(entry["name"])].append(entry)
    return [
        Record(
            kind=kind,
            tensors=len(members),
            failed=sum(not member["ok"] for member in members),
            sqnr_db=_overall([measured[member["name"]] for member in members]),
            min_sqnr_db=min(member["sqnr_db"] for member in members),
        )
        for kind, members in groups.items()
    ]


def add_costs(result: Record, kls: Mapping[str, float]) -> None:
    """Give each tensor, each kind and the summary a `predicted_kl`, which is null where unknown."""
    by_kind = defaultdict(list)
    for entry in result.tensors:
        entry["predicted_kl"] = kls.get(entry.name)
        if entry.name in kls:
            by_kind[kind_of(entry.name)].append(kls[entry.name])
    for kind in result.kinds:
        kind["predicted_kl"] = math.fsum(by_kind[kind.kind]) if kind.kind in by_kind else None
    result.summary["predicted_kl"] = math.fsum(kls.values()) if kls else None


def _overall(measurements: Collection[Outcome]) -> float:
    """One large counter would drown all the weights, so integers count only as a last resort."""
    counted = [m.sums for m in measurements if not m.integers]
    if not any(sums.dd for sums in counted):
        counted += [m.sums for m in measurements if m.sums.dd]
    return sqnr_db(sum(sums.aa for sums in counted), sum(sums.dd for sums in counted))
