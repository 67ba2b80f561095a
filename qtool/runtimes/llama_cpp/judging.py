"""Scoring a GGUF file as llama.cpp runs it, against a reference that transformers runs."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from torch.nn import functional

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.errors import Finding, QtoolError
from qtool.runtimes.llama_cpp import log_probabilities, token_ids
from qtool.runtimes.llama_cpp.log_probabilities import LogProbabilityFile
from qtool.runtimes.llama_cpp.programs import LlamaCppModel, find_program
from qtool.runtimes.reference import ReferenceRun
from qtool.runtimes.scores import Scores
from qtool.runtimes.tasks.base import Sequences, TaskModel, TokenBatch
from qtool.runtimes.tasks.embedding import Embedder
from qtool.runtimes.tasks.language import LanguageModel
from qtool.runtimes.text import TextFile
from qtool.storage.atomic import require_room

_PERPLEXITY, _EMBEDDING = "llama-perplexity", "llama-embedding"
#: Stands for a token that the file lacks. llama-perplexity takes anything less likely as nothing.
_LEAST_LOG_PROBABILITY = -16.0
_PARAGRAPH_SEPARATOR = "<#next paragraph#>"
_EMBEDDING_ATTEMPTS = 3

RunReference = Callable[[Sequences], ReferenceRun]


class LlamaCppVerdict(NamedTuple):
    scores: Scores
    findings: list[Finding]


def require_programs(model: TaskModel) -> None:
    find_program(token_ids.PROGRAM)
    find_program(_EMBEDDING if isinstance(model, Embedder) else _PERPLEXITY)


def judge(
    candidate: Checkpoint,
    model: TaskModel,
    text: TextFile,
    sequences: Sequences,
    run_reference: RunReference,
) -> LlamaCppVerdict:
    """`model` is the reference, and `sequences` are its inputs from the text."""
    with TemporaryDirectory(prefix="qtool-") as scratch:
        gguf = LlamaCppModel(candidate, Path(scratch))
        if isinstance(model, Embedder):
            words = " ".join(map(model.text_of, sequences))
            scores = _score_embeddings(gguf, model, sequences, run_reference)
        else:
            assert isinstance(model, LanguageModel)
            words = model.opening_of(text, sum(map(len, sequences)))
            scores = _score_tokens(gguf, model, sequences, words, run_reference)
        return LlamaCppVerdict(scores, token_ids.tokenizer_findings(gguf, model.setup, words))


def _score_tokens(
    gguf: LlamaCppModel,
    model: LanguageModel,
    sequences: Sequences,
    text: str,
    run_reference: RunReference,
) -> Scores:
    """llama-perplexity makes its own tokens. The reference runs on those, even if they differ."""
    path = gguf.scratch / "log-probabilities"
    saved = _run_perplexity(gguf, model, sequences, text, path)
    windows = saved.windows.copy()
    if token_ids.adds_bos(gguf):
        windows[:, 0] = windows[0, 0]
    if windows.max() >= model.vocabulary:
        message = f"it gives token {windows.max()}, and the reference has only {model.vocabulary}"
        raise QtoolError("unpaired", message, gguf.label)
    with path.open("rb") as stream:
        stream.seek(saved.records_offset)

        def predict(batch: TokenBatch) -> Iterator[torch.Tensor]:
            count, length = batch.tokens.shape
            scored = count * (length - 1 - length // 2)
            for start in range(0, scored, model.head_tokens):
                run = saved.read_records(stream, min(model.head_tokens, scored - start))
                yield _with_vocabulary(torch.from_numpy(run), model)

        return run_reference(windows.tolist()).score(predict)


def _with_vocabulary(log_probabilities: torch.Tensor, model: LanguageModel) -> torch.Tensor:
    """Cut off or padded, since a converter may keep or drop an embedding's unused rows."""
    missing = model.head_rows - log_probabilities.shape[1]
    padded = functional.pad(log_probabilities, (0, missing), value=_LEAST_LOG_PROBABILITY)
    return padded.to(model.session.device)


def _run_perplexity(
    gguf: LlamaCppModel, model: LanguageModel, windows: Sequences, text: str, path: Path
) -> LogProbabilityFile:
    count, length = len(windows), len(windows[0])
    window_bytes = log_probabilities.window_bytes(length, model.vocabulary)
    require_room(path, count * window_bytes, "the scratch space (TMPDIR)")
    counted_bytes = 0

    def show_progress() -> None:
        nonlocal counted_bytes
        size = path.stat().st_size if path.exists() else 0
        model.session.advance(length * (size - counted_bytes) / window_bytes)
        counted_bytes = size

    options = {
        # It wants two windows of text even to score one, and drops a file's last line end.
        "--file": gguf.text_file(f"{text}\n{text}\n{text}\n"),
        "--chunks": count,
        "--ctx-size": length,
        "--batch-size": length,
        "--threads": model.session.threads,
        "--override-kv": "tokenizer.ggml.add_eos_token=bool:false",  # which it would abort on
        "--save-all-logits": path,
    }
    with model.session.showing_progress(count * length):
        arguments = (word for pair in options.items() for word in pair)
        gguf.run(_PERPLEXITY, *arguments, while_waiting=show_progress)
    if not (saved := log_probabilities.read_header(path, length)):
        raise gguf.failure(_PERPLEXITY, "left no whole file of log-probabilities")
    return saved


def _score_embeddings(
    gguf: LlamaCppModel, model: Embedder, sequences: Sequences, run_reference: RunReference
) -> Scores:
    vectors = iter(_run_embedding(gguf, model, sequences))

    def predict(batch: TokenBatch) -> Iterator[torch.Tensor]:
        yield torch.tensor([next(vectors) for _ in batch.tokens])

    return run_reference(sequences).score(predict)


def _run_embedding(gguf: LlamaCppModel, model: Embedder, sequences: Sequences) -> list[list[float]]:
    """llama-embedding writes no file, so it is run again if its output is cut off."""
    room = 2 * max(map(len, sequences))  # in case it makes more tokens than transformers
    options = {
        "--file": gguf.text_file(_PARAGRAPH_SEPARATOR.join(map(model.text_of, sequences))),
        "--embd-separator": _PARAGRAPH_SEPARATOR,
        "--embd-output-format": "array",
        "--ctx-size": room,
        "--batch-size": room,
        "--ubatch-size": room,
        "--threads": model.session.threads,
    }
    for _ in range(_EMBEDDING_ATTEMPTS):
        output = gguf.run(_EMBEDDING, "--no-escape", *(w for pair in options.items() for w in pair))
        if listed := re.search(rb"\[\[.*\]\]", output):
            vectors: list[list[float]] = json.loads(re.sub(rb"-?(nan|inf)", b"NaN", listed[0]))
            if len(vectors) != len(sequences):
                message = "llama.cpp gives a vector for each token; the file states no pooling"
                raise QtoolError("settings", message, gguf.label)
            return vectors
    raise gguf.failure(_EMBEDDING, "gave no embeddings")
