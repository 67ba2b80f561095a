"""`calibrate`: measure what errors in each of a language model's matrices cost."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar

import numpy as np

from qtool.calibration import statistics
from qtool.calibration.statistics import Measured
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading.source import PathName
from qtool.checkpoints.writing.destination import parse_destination
from qtool.checkpoints.writing.guards import STATISTICS
from qtool.checkpoints.writing.output_file import OutputFile
from qtool.checkpoints.writing.shard import Shard
from qtool.commands.run import Run
from qtool.errors import QtoolError, counted, listing
from qtool.notes import Allow
from qtool.results.records import Record, Result
from qtool.runtimes.language.loading import Language, Text
from qtool.schemes.settings import whole_number

#: Told the file's expected size in bytes, before the long work. Only the command line sets this.
announce: ContextVar[Callable[[int], None] | None] = ContextVar("announce", default=None)

_LEAST_TOKENS = 16


def calibrate(
    src: PathName,
    dst: PathName,
    *,
    text: PathName | None = None,
    tokens: int = 16384,
    seed: int = 0,
    device: str = "cpu",
    allow: Allow = None,
    threads: int | None = None,
) -> Result:
    """Run the model in the folder `src` on `text`, or on its own writing, and save statistics."""
    tokens = whole_number("--tokens", tokens, _LEAST_TOKENS)
    seed = whole_number("--seed", seed, 0) % (1 << 63)
    with Run(threads, allow=allow) as run:
        destination = parse_destination(dst, source_is_folder=True)
        if destination.kind == "folder" or destination.container != statistics.CONTAINER:
            raise QtoolError("usage", "statistics go in a .safetensors file", destination.label)
        passage = None if text is None else Text(run.sources, text)
        source = run.open(src)
        file = OutputFile(destination, STATISTICS, run.sources)
        with Language(source, device, run.scheduler.threads, run.notes) as language:
            from qtool.runtimes.language import measuring, writing

            model, length = language.model, language.window(tokens)
            windows = language.windows(passage, tokens, length) if passage else None
            if windows is None:
                writing.require_memory(model)
            shape = (tokens // length, length) if windows is None else windows.shape
            facts = {"tokens": shape[0] * length, "own_text": windows is None, "seed": seed}
            expected = measuring.expected_bytes(model)
            file.check(expected)
            if tell := announce.get():
                tell(expected)
            with language.working(measuring.work(shape, windows is None)):
                measured = measuring.measure(model, language.tokenizer, windows, shape, seed)
            unused = set(model.weights.unused)
        sink = statistics.sink(measured, source.tensors, facts)
        with file.writing(sink.size) as stream, run.scheduler.executing(sink.size) as execute:
            Shard(destination.label, sink, {}, {}).write(stream, execute)
            run.sources.verify()
        _note_unreached(run, source, measured, unused)
        entries = [_entry(name, source, own) for name, own in measured.items()]
        return run.result({"tensors": len(entries), "bytes": sink.size, **facts}, entries)


def _note_unreached(
    run: Run, source: Checkpoint, measured: Mapping[str, Measured], unused: set[str]
) -> None:
    matrices = (n for n, t in source.tensors.items() if t.real and len(t.shape) > 1)
    names = [n for n in matrices if n not in measured and n not in unused and "bias" not in n]
    for name, own in measured.items():
        if own.moments.ndim > 1:
            names += [f"{name}[{expert}]" for expert in np.flatnonzero(~own.moments.any(-1))]
    if names:
        message = f"no token reached {counted(len(names), 'tensor')}: {listing(names)}"
        run.notes.add("no_statistics", "warning", f"{message}; they will be quantized plainly")


def _entry(name: str, source: Checkpoint, own: Measured) -> Record:
    shape, correlated = list(source.tensors[name].shape), own.correlations is not None
    return Record(name=name, shape=shape, correlations=correlated)
