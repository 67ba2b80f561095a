"""All that one command writes: a model, a model and its vision tower, or a pipeline's models."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.mlx_names import InTransformers, in_transformers
from qtool.checkpoints.reading.pipelines import models_of
from qtool.checkpoints.writing.commit import commit
from qtool.checkpoints.writing.destination import Destination
from qtool.checkpoints.writing.plan import Plan, joined
from qtool.errors import Finding, QtoolError, blame, listing
from qtool.planning.builder import PlanBuilder
from qtool.planning.checking import description_faults
from qtool.planning.context import Context
from qtool.planning.model import PreparedModel, as_it_is
from qtool.planning.options import OutputOptions
from qtool.planning.restoring import as_folder, is_gguf_model
from qtool.results.records import Record
from qtool.scheduler import doing
from qtool.schemes.selection import Globs, require_readable, selector

if TYPE_CHECKING:
    from qtool.schemes.moments import Moments


@dataclass(frozen=True)
class Output:
    source: Checkpoint
    destination: Destination
    #: What the command works on. There are several only in a pipeline.
    models: list[PreparedModel]
    #: Vision towers, each a GGUF file beside the model's. They are stored as they are.
    towers: list[PreparedModel]

    def names(self) -> Iterator[str]:
        """All that globs may match."""
        for model in self.models:
            for name in model.tensors:
                yield from model.names(name)

    def select(self, include: Globs, exclude: Globs) -> None:
        """Give each model its `selected` tensors, and refuse any of them that cannot be read."""
        is_all = not include and not exclude
        is_selected = selector(self.names(), include, exclude)
        for model in self.models:
            model.selected = [
                tensor
                for name, tensor in model.tensors.items()
                if is_all or is_selected(*model.names(name))
            ]
            require_readable(model.selected)

    def builders(self, moments: Mapping[str, "Moments"] | None = None) -> list[PlanBuilder]:
        """An empty plan for each model."""
        return [PlanBuilder(model, moments) for model in self.models]

    def settled(self, builders: Sequence[PlanBuilder]) -> Plan:
        """One plan of all the models' files. It takes the tensors out of the builders."""
        plans = {builder.model.prefix: builder.plan for builder in builders}
        for plan in plans.values():
            plan.settle()
        return plans.get("") or joined(plans, self.source, self.destination)


def prepare_output(
    run: Context,
    source: Checkpoint,
    destination: Destination,
    options: OutputOptions | None = None,
) -> Output:
    """Convert the source to the form that the destination needs, and choose the writer."""
    options = options or OutputOptions()
    if run.scheduler.cluster is not None and destination.kind not in ("folder", "parts"):
        message = "workers each write a file of their own, so --cluster needs several: "
        message += "name a folder, or split a GGUF file with --max-shard-size"
        raise QtoolError("usage", message, destination.label)
    source, mlx_names, findings = _with_usual_names(source, destination, options)
    sources = models_of(source)
    if "" not in sources and destination.kind != "folder":
        if destination.is_gguf:
            from qtool.planning.gguf import refuse_pipeline

            refuse_pipeline(sources, source.label)
        message = f"a pipeline is written to a folder; end DST with /, or name {listing(sources)}"
        raise QtoolError("usage", f"{message} as the source", source.label)

    towers: list[PreparedModel] = []
    more_flags: list[str] = []
    if destination.is_gguf:
        from qtool.planning.gguf import as_gguf

        model, *towers = as_gguf(source, destination, options)
        models = [model]
    elif destination.kind == "folder" and is_gguf_model(source):
        models, more_flags = [as_folder(source, destination, options)], ["no_vision"]
    else:
        models = [
            as_it_is(each, destination.within(prefix), options, prefix)
            for prefix, each in sources.items()
        ]
    if models[0].writer.name == "mlx":
        from qtool.planning.mlx import into_mlx  # which loads conversion

        models = list(map(into_mlx, models))
    elif mlx_names and not destination.is_gguf:
        models[0].source_names = mlx_names
    models[0].findings += findings
    options.flags.require_only([*models[0].writer.takes, *more_flags], models[0].writer.name)
    models[0].findings += description_faults(models[0])
    run.notes.enforce(
        _errors(f for each in (*models, *towers) for f in each.findings), source.label
    )
    return Output(source, destination, models, towers)


def _with_usual_names(
    source: Checkpoint, destination: Destination, options: OutputOptions
) -> InTransformers:
    """An MLX model gets transformers' names, unless it stays one or goes into a single file."""
    layout = str(options.layout or "").strip().lower()
    stays = layout == "mlx" or (options.keeps_codes and not layout)
    if destination.is_gguf or (destination.kind == "folder" and not stays):
        return in_transformers(source)
    return InTransformers(source, {}, [])


def write(
    run: Context, output: Output, builders: Sequence[PlanBuilder], dry_run: bool
) -> dict[str, Any]:
    """Check all that can be checked, write unless `dry_run`, and give the shared summary."""
    plan = output.settled(builders)
    summary = {
        "tensors": sum(len(builder.written) for builder in builders),
        "source_bytes": sum(tensor.nbytes for tensor in output.source.tensors.values()),
        "bytes": plan.tensor_bytes,
        "total_bytes": plan.total_bytes,
        "files": len(plan.shards),
        "dry_run": bool(dry_run),
    }
    for tower in output.towers:
        _add_tower(plan, tower)
        summary["total_bytes"] = plan.total_bytes
    if left := listing(plan.left_behind):
        message = f"not copied, as they are other weights or links to no file: {left}"
        run.notes.add("left_behind", "note", message)
    of_layouts = [finding for builder in builders for finding in builder.plan.layout_findings]
    run.notes.enforce(_errors(of_layouts))
    label = output.destination.label
    with doing(f"Writing {'stdout' if label == '-' else label}"):
        commit(plan, run.scheduler, run.sources, dry_run)
    of_models = [finding for each in (*output.models, *output.towers) for finding in each.findings]
    run.notes.relay([*plan.findings, *of_models, *of_layouts])
    return summary


def _errors(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def _add_tower(plan: Plan, tower: PreparedModel) -> None:
    """As one more file of the model's plan, so that both appear or neither does."""
    builder = PlanBuilder(tower)
    for tensor in tower.tensors.values():
        with blame(tensor.place):
            builder.add_unchanged(tensor)
    builder.plan.settle()
    plan.shards |= builder.plan.shards
    name, megabytes = tower.destination.path.name, builder.plan.tensor_bytes / 1e6
    message = f"the vision tower is beside the model, in {name} ({megabytes:,.1f} MB); llama.cpp "
    plan.findings.append(Finding("vision", "note", f"{message}takes it with --mmproj"))


def rows_of(
    builders: Sequence[PlanBuilder],
    more: Callable[[PlanBuilder, str], dict[str, Any]] | None = None,
) -> list[Record]:
    """The result's row for each tensor, with what `more` has to add, given the tensor's name."""
    return [
        facts.record(builder.model.prefix + name, **(more(builder, name) if more else {}))
        for builder in builders
        for name, facts in builder.written.items()
    ]
