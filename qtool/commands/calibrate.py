"""`calibrate`: measure what errors in each of a model's matrices cost."""

from collections.abc import Callable
from contextvars import ContextVar

from qtool.calibration import statistics
from qtool.checkpoints.reading.source import PathName
from qtool.checkpoints.writing.destination import parse_destination
from qtool.checkpoints.writing.guards import STATISTICS
from qtool.checkpoints.writing.output_file import OutputFile
from qtool.commands.run import Run
from qtool.errors import QtoolError, counted, listing
from qtool.notes import Allow
from qtool.results.records import Record, Result
from qtool.runtimes.opening import opened_model
from qtool.runtimes.text import TextFile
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
    base: PathName | None = None,
    allow: Allow = None,
    threads: int | None = None,
) -> Result:
    """Run the model in the folder `src` on `text`, or on its own writing, and save statistics."""
    tokens = whole_number("--tokens", tokens, _LEAST_TOKENS)
    seed = whole_number("--seed", seed, 0) % (1 << 63)
    with Run(threads, allow=allow) as run:
        run.sources.use_base(base, src)
        destination = parse_destination(dst, source_is_folder=True)
        if destination.kind == "folder" or destination.container != statistics.CONTAINER:
            raise QtoolError("usage", "statistics go in a .safetensors file", destination.label)
        passage = None if text is None else TextFile(run.sources, text)
        source = run.open(src)
        file = OutputFile(destination, STATISTICS, run.sources)
        with opened_model(source, device, run.scheduler.threads) as model:
            from qtool.runtimes.measuring.calibration_run import CalibrationRun

            planned = CalibrationRun(model, passage, tokens, run.notes)
            file.check(planned.expected_bytes)
            if tell := announce.get():
                tell(planned.expected_bytes)
            measured, unreached = planned.measure(seed)
        facts = {"tokens": planned.tokens, "own_text": passage is None, "seed": seed}
        data = statistics.serialized(measured, source.tensors, facts, run.scheduler.threads)
        run.sources.verify()
        file.write(data)
        if unreached:
            message = f"no token reached {counted(len(unreached), 'tensor')}: {listing(unreached)}"
            run.notes.add("no_statistics", "warning", f"{message}; they will be quantized plainly")
        entries = [
            Record(
                name=name,
                shape=list(source.tensors[name].shape),
                correlations=own.correlations is not None,
            )
            for name, own in measured.items()
        ]
        return run.result({"tensors": len(entries), "bytes": len(data), **facts}, entries)
