"""`check`: the health of one checkpoint, with no reference to compare it with."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import starmap

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading.pipelines import models_of
from qtool.checkpoints.reading.source import PathName, split_source
from qtool.commands.run import Run
from qtool.description import may_be_a_model
from qtool.errors import Finding, QtoolError, reason_of
from qtool.inspection import digests, integrity, structure, values
from qtool.inspection.scan import Scan, scanned
from qtool.notes import Allow, Notes
from qtool.planning.entry import describe, drained
from qtool.results.records import Record, Result, records
from qtool.scheduler import Cluster, doing
from qtool.schemes.selection import Globs, select
from qtool.schemes.settings import JsonSource, Rules
from qtool.schemes.tensor import Tensor

#: Failures of the command or the machine, which say nothing about the checkpoint.
_NOT_ITS_FAULT = ("usage", "no_match", "missing_package", "io", "memory", "cluster")


def check(
    src: PathName,
    *,
    base: PathName | None = None,
    params: JsonSource | None = None,
    include: Globs = (),
    exclude: Globs = (),
    allow: Allow = None,
    threads: int | None = None,
    cluster: Cluster = None,
) -> Result:
    """Read all of `src` and list what is wrong with it. The result is ok unless one is an error.

    Damage is a finding, not an exception: in `findings` if it concerns whole files, and otherwise
    in the `findings` of a tensor. Unless globs choose some tensors, they are also held against the
    model's settings and tokenizer; `allow` turns such errors into warnings, by their codes.
    """
    with Run(threads, cluster, allow=allow) as run:
        run.sources.use_base(base, src)
        checkpoint = _open(run, src, run.options.params(params))
        known = checkpoint.tensors
        names = select(known, include, exclude) if known or not checkpoint.damage else []
        tensors, scales = [known[n] for n in names], list(structure.activation_scales(checkpoint))
        is_whole = not (include or exclude or split_source(src)[1])
        hashed = digests.start_hashing(checkpoint) if is_whole else []
        with doing(f"Checking {checkpoint.label}"):
            found = scanned(run.scheduler, tensors, values.health_scan, _tensor_findings)
            sides = (
                scanned(run.scheduler, scales, values.health_scan, values.side_finding)
                if scales
                else []
            )
        overall = [*_file_findings(checkpoint), *filter(None, sides)]
        with doing(f"Verifying the checksums of {checkpoint.label}"):
            overall += digests.digest_findings(run.scheduler, hashed)
        if is_whole:
            is_sound = all(f.severity != "error" for each in (overall, *found) for f in each)
            overall += integrity.damaged_members(checkpoint)
            overall += integrity.refused_by_safetensors(checkpoint) if is_sound else ()
        overall += run.notes.graded(checkpoint.faults)
        if not include and not exclude:
            overall += _description_findings(checkpoint, run.notes)
        for position, tensor in enumerate(tensors):
            if not tensor.problem:
                found[position] += tuple(structure.leftovers(tensor, known))
        entries = list(starmap(_entry, drained(checkpoint, tensors, found)))
        findings = records(dict.fromkeys(overall))
        counts = Counter(f.severity for f in (*findings, *(f for e in entries for f in e.findings)))
        summary = {
            "tensors": len(entries),
            "bytes": sum(entry.bytes for entry in entries),
            "errors": counts["error"],
            "warnings": counts["warning"],
        }
        return run.result(summary, entries, not counts["error"], findings=findings)


def _open(run: Run, src: PathName, params: Rules) -> Checkpoint:
    path = split_source(src)[0]
    try:
        checkpoint = run.sources.survey(src, params, tolerant=True)
    except QtoolError as error:
        if error.code == "not_found" and not os.path.isfile(path):
            raise
        checkpoint = Checkpoint(path, {}, damage=[error])
    for damage in checkpoint.damage:
        if damage.code in _NOT_ITS_FAULT:
            raise damage
    return checkpoint


def _file_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    """A pipeline has its components' findings; what is only found now must say in which."""
    yield from structure.file_findings(checkpoint)
    for prefix, model in models_of(checkpoint).items():
        if prefix and not model.damage:
            for found in structure.file_findings(replace(model, findings=[])):
                if all(found.message != problem.message for problem in model.problems):
                    yield found._replace(message=f"{prefix}: {found.message}")


def _description_findings(checkpoint: Checkpoint, notes: Notes) -> list[Finding]:
    if checkpoint.problems or not may_be_a_model(checkpoint):
        return []
    from qtool.description.checking import check_description
    from qtool.description.reading import description_of, is_excerpt

    description = description_of(checkpoint, with_projector=True)
    if description.states_a_model and is_excerpt(description):
        message = "has only a few of its model's tensors, so it was not checked as a whole model"
        notes.add("excerpt", "note", f"{checkpoint.label} {message}")
    return notes.graded(check_description(description))


def _tensor_findings(scan: Scan[values.Health]) -> tuple[Finding, ...]:
    if scan.problem and scan.problem.code == "missing_package":
        raise scan.problem
    if scan.problem:
        return (Finding(scan.problem.code, "error", reason_of(scan.problem)),)
    return tuple(values.findings(scan.tensor, scan.summary))


def _entry(tensor: Tensor, found: tuple[Finding, ...]) -> Record:
    ok = all(finding.severity != "error" for finding in found)
    return describe(tensor, ok=ok, findings=records(found))
