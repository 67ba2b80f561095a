"""`convert`: the same values in another container, layout or shard size."""

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading.source import PathName
from qtool.checkpoints.writing.destination import Destination, parse_destination
from qtool.checkpoints.writing.plan import Plan
from qtool.commands.run import Run
from qtool.errors import QtoolError, blame, listing, reason_of
from qtool.layouts import is_found_in
from qtool.notes import Allow, Notes
from qtool.planning.builder import PlanBuilder
from qtool.planning.options import Assignments, KeyNames, LayoutFlags, OutputOptions
from qtool.planning.output import prepare_output, rows_of, write
from qtool.results.records import Result
from qtool.scheduler import Cluster
from qtool.schemes.selection import Globs
from qtool.schemes.settings import JsonSource
from qtool.schemes.tensor import Tensor

#: A tensor may grow by this factor, and by a few bytes, and still be "about the same size".
_GROWTH, _SLACK_BYTES = 1.5, 64


def convert(
    src: PathName,
    dst: PathName,
    *,
    layout: str | None = None,
    activations: str | None = None,
    set: Assignments = (),
    unset: KeyNames = (),
    no_vision: bool = False,
    base: PathName | None = None,
    params: JsonSource | None = None,
    max_shard_size: int | str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    dry_run: bool = False,
    allow: Allow = None,
    threads: int | None = None,
    cluster: Cluster = None,
) -> Result:
    """Write `src` again with no value changed, or refuse."""
    with Run(threads, cluster, allow=allow) as run:
        run.sources.use_base(base, src)
        parse_destination(dst, source_is_folder=True)  # fail before a pipe is drained
        source = run.open(src, params)
        destination = parse_destination(dst, source.is_folder, max_shard_size)
        flags = LayoutFlags(activations=activations, set=set, unset=unset, no_vision=no_vision)
        how = OutputOptions(layout=layout, flags=flags, keeps_codes=True)
        output = prepare_output(run, source, destination, how)
        output.select(include, exclude)
        builders = output.builders()
        for builder in builders:
            keeps_layout = layout is None and _travels_whole(builder.model.source, destination)
            _add_all(builder, keeps_layout, run.notes)
        return run.result(write(run, output, builders, dry_run), rows_of(builders))


def _add_all(builder: PlanBuilder, keeps_layout: bool, notes: Notes) -> None:
    model, plan = builder.model, builder.plan
    source, destination = model.source, model.destination
    selected = {tensor.name for tensor in model.selected}
    plan.keeps_layout = keeps_layout
    for tensor in model.tensors.values():
        with blame(tensor.place):
            if not tensor.quantized or (keeps_layout and model.writer.admits(tensor)):
                builder.add_verbatim(tensor)
            elif tensor.name not in selected:
                builder.add_unchanged(tensor)
            else:
                _store(builder, tensor)
    if keeps_layout and not source.single:
        plan.tensors += source.dropped.values()
    elif source.dropped and not source.single:
        message = f"only weights are carried over, not {listing(source.dropped)}"
        notes.add("dropped", "warning", message)
    if keeps_layout and destination.kind != "folder" and not destination.format.holds_one_array:
        _restore_order(plan)


def _travels_whole(source: Checkpoint, destination: Destination) -> bool:
    """Whether all that describes the source's layout can go along to the destination."""
    if source.described or not source.holds_named_arrays or destination.is_gguf:
        return False
    found = (is_found_in(destination.container, t.layout) for t in source.tensors.values())
    if not destination.format.holds_one_array and not all(found):
        return False
    whole_model = source.is_folder or (
        source.config and len(source.opened) == 1 and not source.single
    )
    if whole_model and destination.kind == "folder":
        return True
    # A selected tensor or a lone shard leaves behind what its layout keeps elsewhere.
    return not source.has_description_beside and (not source.single or source.describes_itself)


def _store(builder: PlanBuilder, tensor: Tensor) -> None:
    """Add a tensor in the writer's layout, unless that would change it or make it much larger."""
    writer = builder.model.writer
    try:
        size = builder.add_stored(writer.adapted(tensor)).bytes
        if size > _GROWTH * tensor.nbytes + _SLACK_BYTES:
            raise QtoolError(
                "inexact",
                f"layout {writer.name} would need {size:,} bytes to hold its "
                f"{tensor.nbytes:,} exactly; dequantize it, or quantize it anew",
            )
    except QtoolError as error:
        if not _travels_whole(builder.model.source, Destination("", "folder")):
            raise
        advice = f"to keep layout {tensor.layout}, write a folder with no --layout"
        raise QtoolError(error.code, f"{reason_of(error)}; {advice}") from None


def _restore_order(plan: Plan) -> None:
    """List arrays as the source does, so that a file comes back from npz byte for byte."""
    tensors = plan.tensors
    names = (name for contents in plan.source.files for name in contents.arrays)
    position = {name: index for index, name in enumerate(names)}
    if all(map(plan.writer.admits, tensors)):
        arrays = [Tensor.plain(n, array, t.file) for t in tensors for n, array in t.stored.items()]
        tensors[:] = sorted(arrays, key=lambda array: position.get(array.name, len(position)))
