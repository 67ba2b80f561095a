"""Following the error through a model: where it begins, and which operators add most to it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from qtool.comparison.outcome import Outcome
from qtool.comparison.pairing import Pair
from qtool.comparison.traces.matching import FOLDED
from qtool.layouts.shared.traces import Trace
from qtool.results.records import SQNR_LIMIT, Record
from qtool.schemes.tensor import Tensor

#: A fall in SQNR that makes the error about three times as large.
_JUMP = 10.0
#: Above this, only float arithmetic differs.
_NEARLY_EXACT = 100.0
#: What rounding to 8 bits leaves at best. An operator with exact inputs loses what it falls below.
_ROUNDED = 48.0
#: SQNR that rises by more has only been given a large constant, such as an attention mask.
_MASKED = 25.0
_ONE_STEP = 1.01
_NAMED = 5


class _Found(NamedTuple):
    tensors: tuple[Tensor, Tensor]
    outcome: Outcome


_Measured = Mapping[str, _Found]
_Traces = Sequence[Trace | None]


def follow(examined: Sequence[tuple[Pair, Outcome]], traces: _Traces) -> dict[str, Any]:
    """What the summary says of the error in the order of execution: nothing without a trace."""
    if not any(traces):
        return {}
    measured = {n: _Found((a, b), o) for (n, a, b), o in examined if a and b and o.measured}
    inherited, operators = _inherited(traces, measured), _operators(traces, measured)
    differences, jumps = [], []
    sources = set()  # the tensors whose error is their operator's own
    for name, ((a, b), outcome) in measured.items():
        sqnr, before, mismatched = outcome.sqnr_db, inherited.get(name), outcome.sums.mismatched
        if not mismatched and sqnr >= (SQNR_LIMIT if b.quantized else _NEARLY_EXACT):
            continue
        is_first = before is None or before >= _NEARLY_EXACT
        loss = (_ROUNDED if before is None or is_first else before) - sqnr
        facts = {"input_sqnr_db": before, "sqnr_db": sqnr, "loss_db": loss}
        differences.append(Record(name=name, **operators[name], **facts))
        is_jump = loss >= _JUMP
        if a.quantized and b.quantized:  # two integer kernels may round apart, and no more
            is_jump = (is_jump or is_first) and (outcome.worst_steps or 0) > _ONE_STEP
        if is_jump or mismatched:
            jumps.append(differences[-1])
        if is_first or (is_jump and not all(traces)):
            sources.add(name)
    _drop_inherited_causes(measured, sources)
    outputs = {name for trace in traces if trace for name in trace.outputs}
    ends = [m.outcome.sqnr_db for m in measured.values() if outputs & {t.name for t in m.tensors}]
    losses = sorted((each for each in differences if each.loss_db > 0), key=lambda x: -x.loss_db)
    return {
        "first_difference": next(iter(differences), None),
        "first_jump": next(iter(jumps), None),
        "losses": losses[:_NAMED],
        "output_sqnr_db": min(ends, default=None),
    }


def _drop_inherited_causes(measured: _Measured, sources: set[str]) -> None:
    """No fault counts until some operator is to blame for one.

    A square or a softmax turns its input's noise into patterns like those of a wrong scale.
    """
    for name, (_, outcome) in measured.items():
        if outcome.cause and outcome.cause.severity == "error":
            if name in sources:
                break
            outcome.cause = None


def _inherited(traces: _Traces, measured: _Measured) -> dict[str, float]:
    """For each pair, the lowest SQNR among the nearest compared tensors that it is made from."""
    trace = traces[1] or traces[0]
    assert trace
    own = {found.tensors[bool(traces[1])].name: name for name, found in measured.items()}
    passed = {tensor: measured[name].outcome.sqnr_db for tensor, name in own.items()}
    inherited = {}
    for name, step in trace.makers().items():
        if known := [passed[each] for each in step.inputs if each in passed and each != name]:
            if name in own:
                inherited[own[name]] = min(known)
            if name not in own or min(known) + _MASKED < passed[name] < SQNR_LIMIT:
                passed[name] = min(known)
    return inherited


def _operators(traces: _Traces, measured: _Measured) -> dict[str, dict[str, Any]]:
    """What makes each pair's tensor: in A's model, unless only B's has such a tensor."""
    makers = [trace.makers() if trace else {} for trace in traces]
    seen: set[str] = set()
    operators = {}
    for name, found in measured.items():
        a, b = found.tensors
        step = makers[0].get(a.name) if traces[0] and a.name not in seen else makers[1].get(b.name)
        op = step and step.op
        if step and step.op in FOLDED and step.inputs and step.inputs[0] not in seen:
            step = makers[0].get(step.inputs[0], step)
            op = op if step.op == op else f"{step.op}+{op}"
        operators[name] = {"operator": step and step.number, "op": op, "node": step and step.node}
        seen.add(a.name)
    return operators
