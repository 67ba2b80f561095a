"""`inspect`: what is in a checkpoint, from its headers."""

from collections import Counter
from collections.abc import Iterable
from itertools import starmap
from typing import Any

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading.source import PathName
from qtool.commands.run import Run
from qtool.description import may_be_a_model
from qtool.errors import Finding, QtoolError, reason_of
from qtool.inspection.distribution import ValueSummary, summary_scan
from qtool.inspection.scan import Scan, scanned
from qtool.layouts import without_layout
from qtool.notes import Allow
from qtool.planning.entry import describe, drained
from qtool.results.records import Record, Result, bits_per_value, finite, records
from qtool.scheduler import doing
from qtool.schemes.selection import Globs, select
from qtool.schemes.settings import JsonSource
from qtool.schemes.tensor import Activation, Tensor


def inspect(
    src: PathName,
    *,
    stats: bool = False,
    base: PathName | None = None,
    params: JsonSource | None = None,
    include: Globs = (),
    exclude: Globs = (),
    allow: Allow = None,
    threads: int | None = None,
) -> Result:
    """List the logical tensors of `src`, including those that cannot be decoded.

    `model` tells of the architecture and the tokenizer, if `src` is a folder or a GGUF file that
    describes them. Only headers and those small files are read,
    unless `stats` asks for statistics of each tensor's values.
    """
    with Run(threads, allow=allow) as run:
        run.sources.use_base(base, src)
        checkpoint = run.sources.survey(src, run.options.params(params), reads_values=stats)
        for problem in checkpoint.problems:
            if stats and problem.code == "truncated":
                raise problem
        run.notes.relay(Finding(p.code, "warning", p.message) for p in checkpoint.problems)
        run.notes.relay([*checkpoint.findings, *checkpoint.faults])
        tensors = [checkpoint.tensors[n] for n in select(checkpoint.tensors, include, exclude)]
        summary = _summary(tensors) | {"files": len(checkpoint.files)}
        model = None if include or exclude else _model(checkpoint)
        outcomes: list[Any] = [None] * len(tensors)
        if stats:
            with doing(f"Reading {checkpoint.label}"):
                outcomes = scanned(run.scheduler, tensors, summary_scan, _outcome)
        return run.result(
            summary,
            starmap(_entry, drained(checkpoint, tensors, outcomes)),
            container=checkpoint.container,
            model=model,
            metadata=without_layout(checkpoint.metadata)
            | {key: value for part in checkpoint.files for key, value in part.keys.items()},
            activations=[_activation(activation) for activation in checkpoint.activations],
        )


def _model(checkpoint: Checkpoint) -> Record | None:
    if not may_be_a_model(checkpoint):
        return None
    from qtool.description.reading import description_of
    from qtool.description.summary import model_record

    return model_record(description_of(checkpoint))


def _outcome(scan: Scan[ValueSummary]) -> ValueSummary | QtoolError:
    return scan.problem or scan.summary


def _entry(tensor: Tensor, outcome: ValueSummary | QtoolError | None) -> Record:
    more: dict[str, Any] = outcome.record() if isinstance(outcome, ValueSummary) else {}
    problem = tensor.problem
    if isinstance(outcome, QtoolError):
        more, problem = dict.fromkeys(ValueSummary().record()), outcome
    findings = [Finding(problem.code, "warning", reason_of(problem))] if problem else []
    return describe(tensor, **more, findings=records(findings))


def _summary(tensors: list[Tensor]) -> dict[str, Any]:
    values, nbytes = sum(t.size for t in tensors), sum(t.nbytes for t in tensors)
    return {
        "tensors": len(tensors),
        "quantized": sum(tensor.quantized for tensor in tensors),
        "values": values,
        "bytes": nbytes,
        "bits_per_value": bits_per_value(nbytes, values),
        "types": dict(Counter(tensor.type for tensor in tensors).most_common()),
    }


def _activation(activation: Activation) -> Record:
    def plain(values: Iterable[float | None]) -> Any:
        listed = list(values)
        return listed[0] if len(listed) == 1 else listed

    return Record(
        name=activation.name,
        type=activation.type,
        shape=None if activation.shape is None else list(activation.shape),
        scale=plain(map(finite, activation.scale)),
        zero_point=plain(activation.zero_point or (0,)),
    )
