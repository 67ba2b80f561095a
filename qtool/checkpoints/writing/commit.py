"""The last step: having a plan's shards written, and giving the result its name."""

import io
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from typing import IO, TYPE_CHECKING

from qtool.arrays.pipeline import Job
from qtool.checkpoints.purposes import Purpose, purpose_of
from qtool.checkpoints.sources import Sources
from qtool.checkpoints.writing.guards import FileKind, refuse_to_replace, tensor_file
from qtool.checkpoints.writing.output_file import OutputFile
from qtool.checkpoints.writing.plan import Plan
from qtool.errors import Finding, QtoolError, counted, listing
from qtool.scheduler import Scheduler
from qtool.storage.atomic import creating, require_replaceable
from qtool.storage.location import Url

if TYPE_CHECKING:
    from qtool.storage.remote.staging import ObjectStaging
    from qtool.storage.staging import Staging


def commit(plan: Plan, scheduler: Scheduler, sources: Sources, dry_run: bool) -> None:
    """Check the destination; then, unless `dry_run`, write it whole or not at all.

    Several shards for a destination that is no folder are a set of files beside its name. The
    first is the one that loaders start from.
    """
    if plan.destination.kind in ("folder", "parts") or len(plan.shards) > 1:
        _commit_staged(plan, scheduler, sources, dry_run)
        return
    ((name, shard),) = plan.shards.items()
    size = shard.sink.size
    file = OutputFile(plan.destination, _kind_of(plan, name), sources)
    if dry_run:
        file.check(size)
        return
    opened = file.writing(size)
    if isinstance(file.path, Url) and shard.sink.has_members:
        opened = _seekable(opened)
    with opened as stream, scheduler.executing(size) as execute:
        shard.write(stream, execute)
        sources.verify()


def _kind_of(plan: Plan, name: str) -> FileKind:
    """An output is for what its source is for, unless its container cannot say so."""
    container, files = plan.destination.container, plan.source.files
    purposes = [purpose_of(files[0]) if files else Purpose.WEIGHTS]
    if files and files[0].container not in ("", container):
        purposes.append(Purpose.WEIGHTS)
    if name.lower().startswith("mmproj"):
        purposes.append(Purpose.PROJECTOR)
    return tensor_file(container, *purposes)


@contextmanager
def _seekable(upload: AbstractContextManager[IO[bytes]]) -> Iterator[IO[bytes]]:
    """An archive goes back to fill in each member's header, so it is uploaded once complete."""
    import tempfile

    with tempfile.TemporaryFile() as scratch:
        yield scratch
        scratch.seek(0)
        with upload as stream:
            shutil.copyfileobj(scratch, stream)


def _stale_names(plan: Plan, sources: Sources) -> list[str]:
    """What an earlier run at this name left that a split file does not replace: the whole file,
    or parts of another count. Sources and files of other kinds are never among them.
    """
    path = plan.destination.path
    if plan.destination.kind != "parts" or not path.parent.is_dir():
        return []
    part = re.escape(path.stem) + r"-\d{5}-of-\d{5}" + re.escape(path.suffix.lower())
    stale = []
    for name in sorted(other.name for other in path.parent.iterdir()):
        if name in plan.shards or not (name == path.name or re.fullmatch(part, name)):
            continue
        try:
            refuse_to_replace(path.with_name(name), _kind_of(plan, name), sources.inputs)
        except QtoolError as error:
            if error.code not in ("same_file", "other_kind"):
                raise
        else:
            stale.append(name)
    return stale


def _staging(plan: Plan, fingerprint: str, stale: list[str]) -> "Staging | ObjectStaging":
    path, is_folder = plan.destination.path, plan.destination.kind == "folder"
    if isinstance(path, Url):
        from qtool.storage.remote.staging import ObjectStaging

        return ObjectStaging(path, fingerprint, beside=not is_folder, stale=stale)
    from qtool.storage.file_set import FileSet
    from qtool.storage.staging import Staging

    return Staging(path, fingerprint) if is_folder else FileSet(path, fingerprint, stale)


def _commit_staged(plan: Plan, scheduler: Scheduler, sources: Sources, dry_run: bool) -> None:
    from qtool.checkpoints.writing.fingerprint import fingerprint_of  # which loads OpenSSL

    shards, destination = plan.shards, plan.destination
    fingerprint = fingerprint_of(plan, sources)
    stale = _stale_names(plan, sources)
    staging = _staging(plan, fingerprint, stale)
    if destination.kind != "folder":
        for name in shards:
            path = destination.path.with_name(name)
            refuse_to_replace(path, _kind_of(plan, name), sources.inputs)
            require_replaceable(path)
    staging.require_room(plan.total_bytes)
    if dry_run:
        return
    with staging.building(list(shards)):
        pending = [name for name in shards if name not in staging.finished]
        jobs = [
            Job(partial(shards[name].save, staging.path_for(name)), shards[name].sink.size)
            for name in pending
        ]
        with closing(scheduler.perform(jobs, staging.root)) as receipts:
            for position, receipt in receipts:
                staging.record(pending[position], receipt)
        staging.tidy()
        sources.verify()  # once will do: a changed source also stops shards being resumed
        _write_side_files(plan, staging)
        for name, receipt in staging.finished.items():
            shards[name].accept(receipt)
    if resumed := len(shards) - len(pending):
        message = f"resumed, keeping {counted(resumed, 'finished shard')}"
        plan.findings.append(Finding("resumed", "note", message))
    if stale:
        message = f"removed {listing(stale)}, which this output replaces"
        plan.findings.append(Finding("replaced", "note", message))


def _write_side_files(plan: Plan, staging: "Staging | ObjectStaging") -> None:
    def new_file(name: str) -> AbstractContextManager[IO[bytes]]:
        return creating(staging.path_for(name), str(plan.destination.path / name), 0)

    for name, copied in plan.copies.items():
        original = io.BytesIO(copied) if isinstance(copied, bytes) else copied.open("rb")
        with original, new_file(name) as stream:
            shutil.copyfileobj(original, stream, 1 << 20)
    for name, document in plan.documents.items():
        with new_file(name) as stream:
            stream.write(document)
