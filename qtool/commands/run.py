"""One command in progress: its notes, its open sources, its options and its scheduler."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.sources import Source, Sources
from qtool.commands.options import OptionParser
from qtool.errors import QtoolError, from_os_error
from qtool.notes import Allow, Notes
from qtool.results.records import Record, Result, Rows, records
from qtool.scheduler import Cluster, Scheduler
from qtool.schemes.settings import JsonSource, Rules


class Run:
    """Holds the parts that a command hands to the packages below it.

    Leaving it closes the sources and the cluster, and turns system errors into `QtoolError`.
    """

    def __init__(
        self, threads: int | None = None, cluster: Cluster = None, *, allow: Allow = None
    ) -> None:
        self.notes = Notes(allow)
        self.sources = Sources(self.notes, for_cluster=cluster is not None)
        self.options = OptionParser(self.sources)
        self.scheduler = Scheduler(self.sources, threads, cluster)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.sources.close()
        self.scheduler.close()
        if isinstance(error, OSError):
            raise from_os_error(error) from error
        if isinstance(error, MemoryError):
            raise QtoolError("memory", "out of memory; try --threads 1") from error

    def open(self, source: Source, params: JsonSource | Rules | None = None) -> Checkpoint:
        """Open a source in order to read values, with `--params` as the user gave them."""
        return self.sources.open(source, self.options.params(params))

    def result(
        self, summary: Mapping[str, Any], tensors: Iterable[Record], ok: bool = True, **more: Any
    ) -> Result:
        notes = records(dict.fromkeys(self.notes.findings))
        return Result(ok=ok, summary=Record(summary), **more, notes=notes, tensors=Rows(tensors))
