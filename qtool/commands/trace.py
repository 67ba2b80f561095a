"""`trace`: run a model once, and write what each of its operators computes."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path

from qtool.arrays import Array, InMemory, Stored
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading.source import PathName, split_source
from qtool.checkpoints.writing.destination import parse_destination
from qtool.commands.run import Run
from qtool.errors import QtoolError, blame, listing, reason_of, suggest
from qtool.formats.base import Contents
from qtool.formats.graphs import Constant
from qtool.kernels.dtypes import integer_bits
from qtool.layouts.shared.graphs import scaled_along
from qtool.layouts.shared.traces import Trace
from qtool.notes import Allow
from qtool.planning.builder import PlanBuilder
from qtool.planning.output import prepare_output, rows_of, write
from qtool.results.records import Record, Result
from qtool.runtimes import graphs
from qtool.runtimes.feeds import expectation, feeds_for
from qtool.schemes.scaled import Scaled, constant
from qtool.schemes.selection import Globs, select
from qtool.schemes.settings import JsonSource
from qtool.schemes.tensor import Tensor
from qtool.schemes.types import TYPES


def trace(
    model: PathName,
    input: PathName,
    dst: PathName,
    *,
    params: JsonSource | None = None,
    include: Globs = (),
    exclude: Globs = (),
    allow: Allow = None,
    threads: int | None = None,
) -> Result:
    """Run a TFLite or ONNX `model` on `input`; write its inputs and each operator's output.

    Quantized tensors keep their codes and parameters. `params` describes `input`. A `model` that
    ends in `::NAME` gives only that tensor.
    """
    with Run(threads, allow=allow) as run, ExitStack() as stack:
        destination = parse_destination(dst)
        if destination.is_gguf:
            message = "a trace is not a model; write .safetensors, .npz or .h"
            raise QtoolError("usage", message, destination.label)
        path, only = split_source(model)
        opened = _open(run, path)
        runtime, contents = graphs.runtime_for(opened), opened.files[0]
        with blame(opened.label):
            program = runtime.program(contents, {each.name: each for each in opened.activations})
            if only is not None and only not in program.kept:
                message = f"it computes no tensor '{only}'{suggest(only, program.kept)}"
                raise QtoolError("no_match", message)
        names = select(program.kept if only is None else [only], include, exclude)
        kept = {name: program.kept[name] for name in names}
        feeds = feeds_for(
            run.notes, program.ports, run.open(input, params), run.options.params(params)
        )

        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="qtool-")))
        keys = _keys(kept, feeds)
        staged = runtime.stage(contents, keys, folder / "model")
        try:
            job = graphs.GraphJob(runtime.__name__, str(staged), feeds, keys, run.scheduler.threads)
            outcome = graphs.run_apart(job, folder)
        except QtoolError as error:
            advice = f"; {expectation(program.ports)}" if error.code == "runtime" else ""
            raise QtoolError(error.code, f"{reason_of(error)}{advice}", opened.label) from None
        stack.enter_context(closing(outcome.file))

        tensors = _tensors(run, kept, _values(outcome, feeds))
        metadata = program.trace._replace(runtime=outcome.runtime).metadata()
        made = Checkpoint(opened.label, tensors, [Contents("", outcome.file, {}, metadata)])
        output = prepare_output(run, made, destination)
        (builder,) = builders = output.builders()
        for tensor in tensors.values():
            with blame(tensor.place):
                _add(builder, tensor)
        written = write(run, output, builders, dry_run=False)
        summary = {key: value for key, value in written.items() if key != "source_bytes"}
        summary |= {"operators": len(program.trace.steps), "runtime": outcome.runtime}
        return run.result(summary, _with_operators(rows_of(builders), program.trace))


def _open(run: Run, model: PathName) -> Checkpoint:
    """The runtime decodes the weights, so it does not matter whether qtool could."""
    try:
        return run.sources.survey(model)
    except QtoolError as error:
        if error.code != "missing_package":
            raise
        raise graphs.missing_extra("it has the packages that read models") from None


def _add(builder: PlanBuilder, tensor: Tensor) -> None:
    if not tensor.scaled:
        builder.add_verbatim(tensor)
    elif builder.model.destination.format.holds_one_array:  # as a device would dump it
        builder.add_plain(tensor, tensor.scaled.codes)
    else:
        builder.add_stored(tensor)


def _with_operators(entries: Iterable[Record], trace: Trace) -> Iterator[Record]:
    makers = trace.makers()
    for entry in entries:
        step = makers.get(entry.name)
        yield Record(entry, operator=step and step.number, op=step and step.op)


def _keys(kept: Mapping[str, graphs.Kept], feeds: list[graphs.Computed]) -> list[str]:
    """What the runtime is asked for: the kept values, and those parameters that it computes."""
    wanted = (part for each in kept.values() for part in each if isinstance(part, str))
    given = {feed.key for feed in feeds}
    return [key for key in dict.fromkeys(wanted) if key not in given]


def _values(outcome: graphs.ComputedValues, feeds: list[graphs.Computed]) -> dict[str, Constant]:
    values = {
        key: Constant(InMemory(data, element), element, shape)
        for key, element, shape, data in feeds
    }
    for key, (element, shape, offset, length) in outcome.values.items():
        raw = Stored(outcome.file, offset, (length,), "uint8")
        values[key] = Constant.of_bytes(raw, element, shape)
    return values


def _tensors(
    run: Run, kept: Mapping[str, graphs.Kept], values: Mapping[str, Constant]
) -> dict[str, Tensor]:
    tensors = {}
    for name, recipe in kept.items():
        if not (value := values.get(recipe.key)):
            continue
        tensors[name] = Tensor.plain(name, value.elements())
        try:
            if scaled := _scaled(value, recipe, values):
                tensors[name] = Tensor(
                    name, scaled, value.element, scaled.block_shape, dtype="float32"
                )
        except QtoolError as error:
            run.notes.add(
                error.code, "warning", f"'{name}' is kept with no scale: {reason_of(error)}"
            )
    if lacking := [name for name in kept if name not in tensors]:
        message = f"left out, as the runtime gives no array of numbers for them: {listing(lacking)}"
        run.notes.add("not_traced", "warning", message)
    return tensors


def _scaled(value: Constant, recipe: graphs.Kept, values: Mapping[str, Constant]) -> Scaled | None:
    def parameter(part: Array | str | None) -> Array | None:
        return values[part].elements() if isinstance(part, str) else part

    scale, zero_point = parameter(recipe.scale), parameter(recipe.zero_point)
    if scale is None:
        return None
    if value.element not in TYPES or (recipe.axis is None and scale.size != 1):
        found = f"{value.element} with scales of shape {list(scale.shape)}"
        raise QtoolError("unsupported", f"it is {found}")
    codes, element = value.elements(), value.element
    scaled = scaled_along(codes, element, scale, zero_point, recipe.axis or 0, recipe.group)
    if scaled.zero_point or not integer_bits(element):
        return scaled
    # A program that reads the trace can then count on every tensor having one.
    return Scaled(codes, element, scaled.scale, scaled.block_shape, constant(0, "int32"))
