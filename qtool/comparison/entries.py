"""The records of a comparison: one for each tensor, one for each kind of layer, and the whole."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from qtool.comparison.outcome import Outcome
from qtool.comparison.pairing import Pair
from qtool.errors import Finding
from qtool.models.kinds import kind_of, layer_of, stack_of
from qtool.results.records import Record, finite, records, sqnr_db

_ERRORS = ("max_abs_error", "mean_abs_error", "rmse", "sqnr_db", "cosine")
_UNMEASURED = dict.fromkeys((*_ERRORS, "worst_index", "worst_steps", "max_steps"))


@dataclass(slots=True)
class _Total:
    """Of some tensors. Only those that were measured count, other than in `failed`."""

    tensors: int = 0
    failed: int = 0
    largest: float = 0.0
    least_sqnr: float = math.inf
    reals: tuple[float, float] = (0.0, 0.0)  # signal and noise
    integers: tuple[float, float] = (0.0, 0.0)
    kls: list[float] = field(default_factory=list)

    def add(self, entry: Record, outcome: Outcome) -> None:
        self.failed += not entry["ok"]
        if not outcome.measured:
            return
        sums = outcome.sums
        self.tensors += 1
        self.largest = max(self.largest, sums.max_d)
        self.least_sqnr = min(self.least_sqnr, entry["sqnr_db"])
        if not outcome.integers:
            self.reals = self.reals[0] + sums.aa, self.reals[1] + sums.dd
        elif sums.dd:
            self.integers = self.integers[0] + sums.aa, self.integers[1] + sums.dd
        if (kl := entry.get("predicted_kl")) is not None:
            self.kls.append(kl)

    @property
    def sqnr_db(self) -> float | None:
        """One large counter would drown all the weights, so integers count as a last resort."""
        if not self.tensors:
            return None
        signal, noise = self.reals
        return (
            sqnr_db(signal, noise)
            if noise
            else sqnr_db(signal + self.integers[0], self.integers[1])
        )


class Ledger:
    """Takes the pairs in order, and keeps their records and nothing else of them.

    With `kls`, by the name of a pair, every record has a `predicted_kl`, null where unknown.
    """

    def __init__(self, kls: Mapping[str, float] | None) -> None:
        self.entries: list[Record] = []
        self.whole = _Total()
        self._kinds: dict[str, _Total] = defaultdict(_Total)
        self._kls = kls

    def add(self, pair: Pair, outcome: Outcome, findings: list[Finding]) -> Record:
        self.entries.append(entry := _entry(pair, outcome, findings))
        if self._kls is not None:
            entry["predicted_kl"] = self._kls.get(pair.name)
        self.whole.add(entry, outcome)
        if is_paired(entry):
            self._kinds[kind_of(pair.name)].add(entry, outcome)
        return entry

    def summary(self) -> dict[str, Any]:
        whole = self.whole
        return {
            "tensors": len(self.entries),
            "compared": whole.tensors,
            "failed": whole.failed,
            "missing": sum(entry["type_b"] is None for entry in self.entries),
            "extra": sum(entry["type_a"] is None for entry in self.entries),
            "sqnr_db": whole.sqnr_db,
            "max_abs_error": finite(whole.largest) if whole.tensors else None,
            **self._cost(whole),
        }

    def kinds(self) -> list[Record]:
        """The paired tensors by kind of layer, in order of first appearance."""
        return [
            Record(
                kind=kind,
                tensors=total.tensors,
                failed=total.failed,
                sqnr_db=total.sqnr_db,
                min_sqnr_db=finite(total.least_sqnr),
                **self._cost(total),
            )
            for kind, total in self._kinds.items()
        ]

    def _cost(self, total: _Total) -> dict[str, float | None]:
        kl = math.fsum(total.kls) if total.kls else None
        return {} if self._kls is None else {"predicted_kl": kl}


def is_paired(entry: Record) -> bool:
    return entry["type_a"] is not None and entry["type_b"] is not None


def first_failure(entries: Iterable[Record]) -> Record | None:
    """The first pair that failed, or else the first tensor that has no partner.

    Files often sort their names as text, so within a stack of layers the lowest number is first.
    """
    failed = [entry for entry in entries if not entry["ok"]]
    if not (candidates := list(filter(is_paired, failed)) or failed):
        return None
    stack = stack_of(candidates[0].name)
    in_stack = (entry for entry in candidates if stack_of(entry.name) == stack)
    return min(in_stack, key=lambda entry: layer_of(entry.name) or 0)


def worst_first(groups: Iterable[Record]) -> list[Record]:
    """Kinds of layer, or other such totals: by failure, then predicted KL, then lowest SQNR."""

    def badness(group: Record) -> tuple[bool, float, float]:
        lowest = -math.inf if group.min_sqnr_db is None else group.min_sqnr_db
        return not group.failed, -(group.get("predicted_kl") or 0.0), lowest

    return sorted(groups, key=badness)


def _entry(pair: Pair, outcome: Outcome, findings: list[Finding]) -> Record:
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
    sums = measured.sums
    norms = math.sqrt(sums.aa) * math.sqrt(sums.bb)
    cosine = finite(sums.ab / norms) if norms else None
    return {
        "max_abs_error": finite(sums.max_d),
        "mean_abs_error": finite(sums.abs_d / sums.finite) if sums.finite else None,
        "rmse": finite(math.sqrt(sums.dd / sums.finite)) if sums.finite else None,
        "sqnr_db": measured.sqnr_db,
        "cosine": cosine and (max(-1.0, min(1.0, cosine)) if sums.dd else 1.0),
        "worst_index": None if measured.worst is None else list(measured.worst),
        "worst_steps": finite(measured.worst_steps),
        "max_steps": measured.max_steps,
    }
