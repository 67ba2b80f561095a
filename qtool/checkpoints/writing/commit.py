"""The last step: having a plan's shards written, and giving the result its name."""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING

from qtool.arrays.pipeline import Job
from qtool.checkpoints.sources import Sources
from qtool.checkpoints.writing.destination import Destination
from qtool.checkpoints.writing.plan import Plan, as_text
from qtool.errors import Finding, counted
from qtool.scheduler import Scheduler
from qtool.storage.atomic import (
    creating,
    refuse_sources,
    replacing,
    require_replaceable,
    require_room,
)
from qtool.storage.location import Url
from qtool.storage.pipes import streaming

if TYPE_CHECKING:
    from qtool.storage.remote.objects import ObjectStaging
    from qtool.storage.staging import Staging


def commit(plan: Plan, scheduler: Scheduler, sources: Sources, dry_run: bool) -> None:
    """Check the destination; then, unless `dry_run`, write it whole or not at all."""
    destination = plan.destination
    if destination.kind in ("folder", "parts"):
        _commit_staged(plan, scheduler, sources, dry_run)
        return
    (shard,), is_file = plan.shards.values(), destination.kind == "file"
    size, path, label = shard.sink.size, destination.path, destination.label
    if is_file:
        refuse_sources(path, sources.files)
        if isinstance(path, Path):
            require_room(Path(os.path.realpath(path)), size, label)
    elif label == "-":
        refuse_sources(1, sources.files, "stdout")
    if not dry_run:
        opened = replacing(path, size) if is_file else streaming(label)
        if isinstance(path, Url) and shard.sink.has_members:
            opened = _seekable(opened)
        with opened as stream, scheduler.executing(size) as execute:
            shard.write(stream, execute)
            sources.verify()


@contextmanager
def _seekable(upload: AbstractContextManager[IO[bytes]]) -> Iterator[IO[bytes]]:
    """An archive goes back to fill in each member's header, so it is uploaded once complete."""
    import tempfile

    with tempfile.TemporaryFile() as scratch:
        yield scratch
        scratch.seek(0)
        with upload as stream:
            shutil.copyfileobj(scratch, stream)


def _staging(destination: Destination, fingerprint: str) -> "Staging | ObjectStaging":
    path, is_folder = destination.path, destination.kind == "folder"
    if isinstance(path, Url):
        from qtool.storage.remote.objects import ObjectStaging

        return ObjectStaging(path, fingerprint, beside=not is_folder)
    from qtool.storage.parts import Parts
    from qtool.storage.staging import Staging

    return (Staging if is_folder else Parts)(path, fingerprint)


def _commit_staged(plan: Plan, scheduler: Scheduler, sources: Sources, dry_run: bool) -> None:
    shards, destination = plan.shards, plan.destination
    fingerprint = sources.fingerprint(shard.sink.header for shard in shards.values())
    staging = _staging(destination, fingerprint)
    for name in shards if destination.kind == "parts" else ():
        refuse_sources(part := destination.path.with_name(name), sources.files)
        require_replaceable(part)
    staging.require_room(plan.total_bytes)
    if dry_run:
        return
    with staging.building(shards):
        pending = [name for name in shards if name not in staging.finished]
        saves = [partial(shards[name].save, staging.path_for(name)) for name in pending]
        jobs = [
            Job(save, shards[name].sink.size) for name, save in zip(pending, saves, strict=True)
        ]
        with closing(scheduler.perform(jobs, staging.root)) as receipts:
            for position, receipt in receipts:
                staging.record(pending[position], receipt)
        staging.tidy()
        sources.verify()  # once will do: a changed source also stops shards being resumed
        for name, path in plan.copies.items():
            copy = creating(staging.path_for(name), str(destination.path / name), 0)
            with path.open("rb") as original, copy as stream:
                shutil.copyfileobj(original, stream, 1 << 20)
        for name, document in plan.documents.items():
            with creating(staging.path_for(name), str(destination.path / name), 0) as stream:
                stream.write(as_text(document))
        for name, receipt in staging.finished.items():
            shards[name].accept(receipt)
    if resumed := len(shards) - len(pending):
        message = f"resumed, keeping {counted(resumed, 'finished shard')}"
        plan.findings.append(Finding("resumed", "note", message))
