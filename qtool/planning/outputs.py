"""All that one command writes: one model, or each model of a pipeline."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading.pipelines import models_of
from qtool.checkpoints.writing.commit import commit
from qtool.checkpoints.writing.destination import Destination
from qtool.checkpoints.writing.plan import joined
from qtool.errors import QtoolError, listing
from qtool.layouts.writer import Options
from qtool.planning.context import Context
from qtool.planning.model_output import Output
from qtool.results.records import Record
from qtool.schemes.selection import Globs, require_readable, selector
from qtool.schemes.settings import flag

#: `--set`: texts such as "KEY=VALUE", or a mapping.
Assignments = str | Iterable[str] | Mapping[str, Any]


class Outputs:
    def __init__(
        self,
        run: Context,
        source: Checkpoint,
        destination: Destination,
        layout: str | None = None,
        **flags: Any,
    ) -> None:
        """`flags` are those of `Options`."""
        self.run, self.source, self.destination = run, source, destination
        given = {key: value for key, value in flags.items() if value}
        if "set" in given:
            given["set"] = _assignments(given["set"])
        if "unset" in given:
            given["unset"] = _assignments(given["unset"])
        run.sources.remember(given)
        if run.scheduler.cluster is not None and destination.kind not in ("folder", "parts"):
            message = "workers each write a file of their own, so --cluster needs several: "
            message += "name a folder, or split a GGUF file with --max-shard-size"
            raise QtoolError("usage", message, destination.label)
        own = destination.format.layout
        if layout and destination.format.holds == "model" and str(layout).lower() != own:
            message = f"a .{destination.container} file has a layout of its own; leave out --layout"
            raise QtoolError("usage", message, destination.label)
        models = models_of(source)
        if "" not in models and destination.kind != "folder":
            message = (
                f"a pipeline is written to a folder; end DST with /, or name {listing(models)}"
            )
            raise QtoolError("usage", f"{message} as the source", source.label)
        self.each = [
            Output(run, model, destination.within(prefix), layout, Options(**given), prefix)
            for prefix, model in models.items()
        ]
        writer = self.each[0].writer
        if unknown := [key for key in given if key not in writer.takes]:
            raise QtoolError("usage", f"{flag(unknown[0])} does not apply to layout {writer.name}")

    def __iter__(self) -> Iterator[Output]:
        return iter(self.each)

    def names(self) -> Iterator[str]:
        """All that globs may match."""
        return (each for output in self for name in output.tensors for each in output.names(name))

    def select(self, include: Globs, exclude: Globs) -> None:
        """Give each output its `selected` tensors, all of which can be read."""
        is_all = not include and not exclude
        is_selected = selector(self.names(), include, exclude)
        for output in self:
            output.selected = [
                t for n, t in output.tensors.items() if is_all or is_selected(*output.names(n))
            ]
            require_readable(output.selected)

    def write(self, dry_run: bool) -> dict[str, Any]:
        """Check all that can be checked, write unless `dry_run`, and give the shared summary."""
        plans = {output.prefix: output.plan for output in self}
        for plan in plans.values():
            plan.settle()
        plan = plans.get("") or joined(plans, self.source, self.destination)
        if left := listing(plan.left_behind):
            message = f"not copied, as they are other weights or links to no file: {left}"
            self.run.notes.add("left_behind", "note", message)
        faults = [f for output in self for f in output.writer.findings if f.severity == "error"]
        self.run.notes.enforce(faults, self.source.label)
        commit(plan, self.run.scheduler, self.run.sources, dry_run)
        self.run.notes.relay(plan.findings + [f for output in self for f in output.writer.findings])
        return {
            "tensors": sum(len(output.written) for output in self),
            "source_bytes": sum(tensor.nbytes for tensor in self.source.tensors.values()),
            "bytes": plan.tensor_bytes,
            "total_bytes": plan.total_bytes,
            "files": len(plan.shards),
            "dry_run": bool(dry_run),
        }

    def entries(self, more: Callable[[Output, str], dict[str, Any]] | None = None) -> list[Record]:
        """The result's row for each tensor, with what `more` has to add, given its name."""
        return [
            facts.record(output.prefix + name, **(more(output, name) if more else {}))
            for output in self
            for name, facts in output.written.items()
        ]


def _assignments(given: Assignments) -> tuple[str, ...]:
    if isinstance(given, Mapping):
        as_json = bool, list, tuple
        return tuple(
            f"{k}={json.dumps(v) if isinstance(v, as_json) else v}" for k, v in given.items()
        )
    return (given,) if isinstance(given, str) else tuple(map(str, given))
