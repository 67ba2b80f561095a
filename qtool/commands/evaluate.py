"""`evaluate`: what other weights do to a model's output."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.mlx_names import comparable, in_transformers
from qtool.checkpoints.reading.source import PathName
from qtool.checkpoints.writing.guards import MARKDOWN, SVG
from qtool.checkpoints.writing.output_file import OutputFile
from qtool.commands.run import Run
from qtool.comparison.renaming import undo_renaming
from qtool.errors import Finding, QtoolError
from qtool.notes import Allow
from qtool.results.model_card import markdown_table
from qtool.results.records import Record, Result, bits_per_value, records
from qtool.results.size_chart import size_chart
from qtool.runtimes.opening import opened_model, pipeline_of
from qtool.runtimes.scores import Scores
from qtool.runtimes.text import TextFile
from qtool.scheduler import doing
from qtool.schemes.settings import whole_number

if TYPE_CHECKING:
    from qtool.runtimes.evaluation import Evaluation
    from qtool.runtimes.tasks.base import TaskModel

#: Told each candidate's entry as soon as it is scored. Only the command line sets this.
on_scored: ContextVar[Callable[[Record], None] | None] = ContextVar("on_scored", default=None)

RUNTIMES = ("transformers", "llama.cpp")
_LEAST_WINDOW = 4


class _Gates(NamedTuple):
    max_kl: float | None
    min_cosine: float | None

    def passes(self, entry: Record) -> bool:
        """A figure that is null, because the model computes NaN, never passes."""
        if "cosine" in entry:
            return entry.cosine is not None and entry.cosine >= (self.min_cosine or -1)
        return entry.kl is not None and (self.max_kl is None or entry.kl <= self.max_kl)


class _Candidate(NamedTuple):
    checkpoint: Checkpoint
    model: "TaskModel | None"  # None if llama.cpp runs it
    findings: list[Finding]


def evaluate(
    reference: PathName,
    *candidates: PathName | Iterable[PathName],
    text: PathName,
    tokens: int = 8192,
    context: int | None = None,
    max_kl: float | None = None,
    min_cosine: float | None = None,
    runtime: str = "transformers",
    markdown: PathName | None = None,
    chart: PathName | None = None,
    device: str = "cpu",
    base: PathName | None = None,
    allow: Allow = None,
    threads: int | None = None,
) -> Result:
    """Run the model in the folder `reference` on `text`, then again with each candidate's weights.

    Candidates may be given one by one or as a list. The result is false if one misses the gate,
    `max_kl` for a language model or `min_cosine` for an embedder, or has an error in `findings`.
    """
    paths = [p for c in candidates for p in ([c] if isinstance(c, str | os.PathLike) else c)]
    if not paths:
        raise QtoolError("usage", "name at least one candidate after the reference")
    tokens = whole_number("--tokens", tokens, _LEAST_WINDOW)
    context = None if context is None else whole_number("--context", context, _LEAST_WINDOW)
    gates, runtime = _checked_gates(max_kl, min_cosine), _checked_runtime(runtime)
    with Run(threads, allow=allow) as run:
        run.sources.use_base(base, reference, *paths)
        passage = TextFile(run.sources, text)
        original = in_transformers(run.open(reference)).checkpoint
        others = [comparable(run.open(path), original) for path in paths]
        _require_fitting_options(original, others, gates, runtime)
        reports = [
            (OutputFile(path, kind, run.sources, option), render)
            for path, kind, option, render in (
                (markdown, MARKDOWN, "--markdown", markdown_table),
                (chart, SVG, "--chart", size_chart),
            )
            if path is not None
        ]
        with opened_model(original, device, run.scheduler.threads) as model:
            from qtool.runtimes.evaluation import Evaluation

            sequences = model.inputs(passage, tokens, context, run.notes)
            with closing(Evaluation(model, original, passage, sequences, run.notes)) as evaluation:
                # Every candidate is paired before any runs, so that a mistake costs no waiting.
                prepared = [_prepared(run, evaluation, original, each, runtime) for each in others]
                entries, scores = zip(*_scored(run, evaluation, prepared, gates), strict=True)
        run.sources.verify()
        summary = {
            "tokens": sum(map(len, sequences)),
            "context": max(map(len, sequences)),
            **scores[0].reference_figures(),
            **_size(original),
        }
        ok = all(entry.ok for entry in entries)
        result = run.result(summary, [], ok, candidates=list(entries))
        for file, render in reports:
            file.write(render(result, original.label))
        return result


def _checked_gates(max_kl: float | None, min_cosine: float | None) -> _Gates:
    if max_kl is not None and not (isinstance(max_kl, int | float) and max_kl >= 0):
        raise QtoolError("usage", f"--max-kl takes a number from 0 up, not {max_kl!r:.60}")
    if min_cosine is not None and not (isinstance(min_cosine, int | float) and 0 < min_cosine <= 1):
        message = f"--min-cosine takes a number above 0 and up to 1, not {min_cosine!r:.60}"
        raise QtoolError("usage", message)
    return _Gates(max_kl, min_cosine)


def _checked_runtime(runtime: str) -> str:
    if (name := str(runtime).lower()) not in RUNTIMES:
        raise QtoolError("usage", f"--runtime takes {' or '.join(RUNTIMES)}, not {runtime!r:.60}")
    return name


def _require_fitting_options(
    original: Checkpoint, others: list[Checkpoint], gates: _Gates, runtime: str
) -> None:
    """An option that would have no effect is refused, since a gate that never fails misleads."""
    is_embedder = pipeline_of(original) is not None
    if is_embedder and gates.max_kl is not None:
        message = "an embedder has no KL; its gate is --min-cosine"
        raise QtoolError("usage", message, original.label)
    if not is_embedder and gates.min_cosine is not None:
        message = "--min-cosine is for sentence-transformers models; this one's gate is --max-kl"
        raise QtoolError("usage", message, original.label)
    if runtime == "llama.cpp" and all(other.container != "gguf" for other in others):
        raise QtoolError("usage", "--runtime llama.cpp runs GGUF files, and no candidate is one")


def _prepared(
    run: Run, evaluation: "Evaluation", original: Checkpoint, other: Checkpoint, runtime: str
) -> _Candidate:
    from qtool.comparison.descriptions import description_findings  # loads every architecture

    findings = description_findings(original, other)
    if runtime == "llama.cpp" and other.container == "gguf":
        evaluation.require_llama_cpp()
        return _Candidate(other, None, findings)
    _, tensors, notes = undo_renaming(original, other)
    run.notes.relay(note for note in notes if note.severity != "note")
    return _Candidate(other, evaluation.paired(other, tensors), findings)


def _scored(
    run: Run, evaluation: "Evaluation", candidates: list[_Candidate], gates: _Gates
) -> Iterator[tuple[Record, Scores]]:
    for checkpoint, model, findings in candidates:
        with doing(f"Evaluating {checkpoint.label}"):
            if model is None:
                scores, on_token_ids = evaluation.score_in_llama_cpp(checkpoint)
            else:
                scores, on_token_ids = evaluation.score_in_transformers(model), []
        findings = run.notes.graded([*findings, *on_token_ids])
        entry = Record(
            source=checkpoint.label,
            runtime="llama.cpp" if model is None else "transformers",
            **_size(checkpoint),
            **scores.figures(),
            findings=records(findings),
        )
        entry["ok"] = gates.passes(entry) and all(each.severity != "error" for each in findings)
        if entry.get("kl", entry.get("cosine")) is None:
            message = f"{checkpoint.label}: its predictions are NaN or infinite; try `qtool check`"
            run.notes.add("nan", "warning", message)
        if tell := on_scored.get():
            tell(entry)
        yield entry, scores


def _size(checkpoint: Checkpoint) -> dict[str, float | None]:
    tensors = checkpoint.tensors.values()
    nbytes, values = sum(t.nbytes for t in tensors), sum(t.size for t in tensors)
    return {
        "bytes": sum(file.size for file in checkpoint.opened),
        "bits_per_value": bits_per_value(nbytes, values),
    }
