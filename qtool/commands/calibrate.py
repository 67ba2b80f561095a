"""`calibrate`: measure what errors in each of a model's matrices cost."""

from collections.abc import Callable
from contextvars import ContextVar

from qtool.calibration import statistics
from qtool.checkpoints.mlx_names import in_transformers
from qtool.checkpoints.reading.source import PathName
from qtool.checkpoints.writing.destination import parse_destination
from qtool.checkpoints.writing.guards import STATISTICS
from qtool.checkpoints.writing.output_file import OutputFile
from qtool.commands.run import Run
from qtool.errors import QtoolError, counted, listing
from qtool.notes import Allow
from qtool.results.records import Record, Result
from qtool.runtimes.opening import opened_model
from qtool.runtimes.text import LEAST_CALIBRATION_TOKENS, TextFile
from qtool.scheduler import doing
from qtool.schemes.settings import whole_number

#: Told the file's expected size in bytes, before the long work. Only the command line sets this.
announce: ContextVar[Callable[[int], None] | None] = ContextVar("announce", default=None)


def calibrate(
    src: PathName,
    dst: PathName,
    *,
    text: PathName | None = None,
    tokens: int | None = None,
    seed: int = 0,
    device: str = "cpu",
    base: PathName | None = None,
    allow: Allow = None,
    threads: int | None = None,
) -> Result:
    """Run the model in the folder `src` on `tokens` (16384) of `text`, and save statistics.

    Without a text, a bundled one serves, and the model writes half if it can do so quickly.
    """
    tokens = None if tokens is None else whole_number("--tokens", tokens, LEAST_CALIBRATION_TOKENS)
    seed = whole_number("--seed", seed, 0) % (1 << 63)
    with Run(threads, allow=allow) as run:
        run.sources.use_base(base, src)
        destination = parse_destination(dst, source_is_folder=True)
        if destination.kind == "folder" or destination.container != statistics.CONTAINER:
            raise QtoolError("usage", "statistics go in a .safetensors file", destination.label)
        passage = None if text is None else TextFile(run.sources, text)
        source = in_transformers(run.open(src)).checkpoint
        file = OutputFile(destination, STATISTICS, run.sources)
        with opened_model(source, device, run.scheduler.threads) as model:
            from qtool.runtimes.measuring.calibration_run import CalibrationRun

            planned = CalibrationRun(model, passage, tokens=tokens, seed=seed, notes=run.notes)
            file.check(planned.expected_bytes)
            if tell := announce.get():
                tell(planned.expected_bytes)
            with doing(f"Calibrating {source.label}"):
                measured, unreached = planned.measure()
            tensors = model.streamed.weights.tensors
        facts = {
            "tokens": planned.tokens,
            "own_text": planned.has_own_text,
            "bundled_text": planned.has_bundled_text,
            "seed": seed,
        }
        gathered = statistics.gathered(measured, tensors, facts, run.scheduler.threads)
        contents = gathered.laid_out()
        run.sources.verify()
        with file.writing(contents.size) as stream:
            statistics.write(contents, stream)
        if unreached:
            message = f"no token reached {counted(len(unreached), 'tensor')}: {listing(unreached)}"
            run.notes.add("no_statistics", "warning", f"{message}; they will be quantized plainly")
        entries = [
            Record(
                name=name,
                shape=list(tensors[name].shape),
                correlations=own.correlations is not None,
            )
            for name, own in measured.items()
        ]
        return run.result({"tensors": len(entries), "bytes": contents.size, **facts}, entries)
