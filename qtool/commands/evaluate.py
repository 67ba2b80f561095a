"""`evaluate`: what other weights do to a language model's predictions."""

import math
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading.source import PathName
from qtool.commands.run import Run
from qtool.comparison.renaming import undo_renaming
from qtool.errors import QtoolError, listing
from qtool.kernels.operands import Data
from qtool.notes import Allow
from qtool.results.records import Record, Result, bits_per_value, finite
from qtool.runtimes.language.loading import Language, Text
from qtool.schemes.settings import whole_number

if TYPE_CHECKING:
    from qtool.runtimes.language.model import Model
    from qtool.runtimes.language.scoring import Scores

_LEAST_WINDOW = 4


def evaluate(
    reference: PathName,
    *candidates: PathName | Iterable[PathName],
    text: PathName,
    tokens: int = 8192,
    context: int | None = None,
    max_kl: float | None = None,
    device: str = "cpu",
    allow: Allow = None,
    threads: int | None = None,
) -> Result:
    """Run the model in the folder `reference` on `text`, then again with each candidate's weights.

    Candidates may be given one by one or as a list. The result is false if one exceeds `max_kl`.
    """
    paths = [p for c in candidates for p in ([c] if isinstance(c, str | os.PathLike) else c)]
    if not paths:
        raise QtoolError("usage", "name at least one candidate after the reference")
    tokens = whole_number("--tokens", tokens, _LEAST_WINDOW)
    if max_kl is not None and not (isinstance(max_kl, int | float) and max_kl >= 0):
        raise QtoolError("usage", f"--max-kl takes a number from 0 up, not {max_kl!r:.60}")
    with Run(threads, allow=allow) as run:
        passage = Text(run.sources, text)
        original, others = run.open(reference), [run.open(path) for path in paths]
        with Language(original, device, run.scheduler.threads, run.notes) as language:
            from qtool.runtimes.language.scoring import score

            models = [_paired(run, language, original, other) for other in others]
            windows = language.windows(passage, tokens, _length(language, tokens, context))
            with language.working(windows.size * (1 + len(models))):
                scores = score(language.model, models, windows)
        run.sources.verify()
        if not np.isfinite(scores[0].reference_surprise).all():
            message = "the reference's predictions are NaN or infinite; try `qtool check`"
            raise QtoolError("nan", message, original.label)
        entries = [_entry(run, *pair, max_kl) for pair in zip(others, scores, strict=True)]
        summary = {
            "tokens": windows.size,
            "context": windows.shape[1],
            "scored": scores[0].kl.size,
            "perplexity": _perplexity(scores[0].reference_surprise),
            **_size(original),
        }
        return run.result(summary, [], all(entry.ok for entry in entries), candidates=entries)


def _length(language: Language, tokens: int, context: int | None) -> int:
    if context is None:
        return language.window(tokens)
    context = whole_number("--context", context, _LEAST_WINDOW)
    if context > tokens:
        raise QtoolError("usage", f"--tokens {tokens} does not fill one --context of {context}")
    if language.longest and 0 < language.longest < context:
        message = f"--context {context} is more than the model's {language.longest} positions"
        raise QtoolError("usage", message)
    return context


def _paired(run: Run, language: Language, original: Checkpoint, other: Checkpoint) -> "Model":
    """The model on a candidate's weights, which must be all that it needs, and no others."""
    tensors, findings = undo_renaming(other.files, other.tensors, original.files, original.tensors)
    run.notes.relay(finding for finding in findings if finding.severity != "note")
    model = language.variant(tensors, other.label)
    strays = [n for n in model.weights.unused if n not in language.model.weights.unused]
    if strays := [name for name in strays if not model.weights.is_disposable(name)]:
        message = f"nothing in {original.label} pairs with {listing(strays)}"
        raise QtoolError("unpaired", message, other.label)
    return model


def _size(checkpoint: Checkpoint) -> dict[str, float | None]:
    tensors = checkpoint.tensors.values()
    nbytes, values = sum(t.nbytes for t in tensors), sum(t.size for t in tensors)
    return {
        "bytes": sum(file.size for file in checkpoint.opened),
        "bits_per_value": bits_per_value(nbytes, values),
    }


def _perplexity(surprise: Data) -> float | None:
    with np.errstate(over="ignore"):
        return finite(np.exp(surprise.mean()))


def _entry(run: Run, candidate: Checkpoint, scores: "Scores", max_kl: float | None) -> Record:
    kl, windows = finite(scores.kl.mean()), len(scores.kl)
    if kl is None:
        message = f"{candidate.label}: its predictions are NaN or infinite; try `qtool check`"
        run.notes.add("nan", "warning", message)
    has_spread = kl is not None and windows > 1
    return Record(
        source=candidate.label,
        **_size(candidate),
        kl=kl,
        kl_error=float(scores.kl.mean(1).std(ddof=1)) / math.sqrt(windows) if has_spread else None,
        kl_p99=None if kl is None else float(np.quantile(scores.kl, 0.99)),
        same_top=None if kl is None else float(scores.same_top.mean()),
        perplexity=_perplexity(scores.surprise),
        ok=kl is not None and (max_kl is None or kl <= max_kl),
    )
