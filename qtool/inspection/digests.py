"""Holding remote files to the SHA-256 that their store publishes, as the hub does."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from qtool.arrays import Stored
from qtool.arrays.pipeline import Execute, Task
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading.pipelines import models_of
from qtool.errors import Finding
from qtool.scheduler import Scheduler
from qtool.storage.datafile import DataFile
from qtool.storage.location import RemoteStat, Url
from qtool.storage.opening import open_data_file

if TYPE_CHECKING:
    from qtool.storage.remote.file import RemoteFile

_STEP_BYTES = 8 << 20
#: Side files that may be large enough to have a digest, such as a tokenizer.
_SIDE_FILE_SUFFIXES = (".json", ".model", ".txt")


class _Remainder(NamedTuple):
    """What is still to be hashed of a file. As an array, it gets prefetched."""

    file: "RemoteFile"
    data: Stored


def start_hashing(checkpoint: Checkpoint) -> "list[RemoteFile]":
    """The files that have a published digest. From now on they are hashed as they are read."""
    models = models_of(checkpoint).values()
    contents = [each for model in models for each in model.files]
    files = [file for each in contents for file in (each.file, *each.others) if _has_digest(file)]
    if not files:
        return []
    for model in models:
        if model.is_folder and isinstance(model.folder, Url):
            paths = [path for path in model.folder.iterdir() if path.suffix in _SIDE_FILE_SUFFIXES]
            files += filter(_has_digest, (open_data_file(path) for path in paths if path.is_file()))
    from qtool.storage.remote.file import RemoteFile

    remote = list({file.label: file for file in files if isinstance(file, RemoteFile)}.values())
    for file in remote:
        file.hash_while_reading()
    return remote


def _has_digest(file: DataFile) -> bool:
    return isinstance(file.stat, RemoteStat) and bool(file.stat.sha256)


def digest_findings(scheduler: Scheduler, files: "Sequence[RemoteFile]") -> list[Finding]:
    """Read whatever of the files has not been hashed yet, and report those that differ."""
    if not files:
        return []
    remainders = [
        _Remainder(file, Stored(file, file.hashed_bytes, (file.size - file.hashed_bytes,), "uint8"))
        for file in files
    ]
    digests = scheduler.spread(_digests, remainders, lambda remainder: remainder.data.nbytes)
    return [
        Finding(
            "damaged",
            "error",
            f"{file.label}: its SHA-256 is {digest}, and the hub lists {file.stat.sha256}; "
            "the hub's copy, or a mirror or proxy on the way, is damaged",
        )
        for file, digest in zip(files, digests, strict=True)
        if digest != file.stat.sha256
    ]


def _digests(remainders: Sequence[_Remainder], execute: Execute) -> Iterator[str]:
    for file, data in remainders:
        file.hash_while_reading()
        execute(_hashing_tasks(file, data.offset))
        yield file.sha256()


def _hashing_tasks(file: "RemoteFile", start: int) -> Iterator[Task]:
    for offset in range(start, file.size, _STEP_BYTES):
        stop = min(offset + _STEP_BYTES, file.size)
        yield Task(partial(file.hash_up_to, stop), nbytes=stop - offset, late=True)
