"""Building a folder or a set of files in a bucket, so that a repeat of the command can resume."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from urllib.parse import quote

from qtool.errors import QtoolError, counted, listing
from qtool.jsontext import Json, parse_object
from qtool.storage.location import Url, relative
from qtool.storage.remote import faults
from qtool.storage.remote.bucket import bucket_of, uploading
from qtool.storage.remote.lease import Lease
from qtool.storage.remote.loop import Operation, each, finish
from qtool.storage.remote.placement import Placement, StagedObject

#: After a failure with one of these codes the same command may succeed, so finished shards stay.
_RESUMABLE = ("io", "not_found", "cluster", "memory")
_DATA, _RECEIPT = ".partial", ".receipt"


class ObjectStaging:
    """As `storage.staging.Staging`. Files wait in `root`, and are then copied into place.

    With `beside`, they are a set of files beside the destination's name, such as the parts of a
    GGUF file. They then replace what has their names, and the `stale` names are deleted after that.
    """

    def __init__(
        self, destination: Url, fingerprint: str, beside: bool, stale: Sequence[str] = ()
    ) -> None:
        self._bucket = bucket_of(destination)
        self._label = str(destination)
        self._beside, self._stale = beside, stale
        self._home = destination.parent if beside else destination
        self.root = self._home / (f".{destination.name}.partial" if beside else ".qtool.partial")
        self._job_prefix = f"{fingerprint[:16]}-"
        self._lease = Lease(self._bucket, (self.root / "lock").key, self._label)
        self._placement = Placement(self._home, self.root, self._lease)
        self._names: set[str] = set()
        self._is_half_placed = False
        self.finished: dict[str, Json] = {}  # the receipt of each shard that is staged
        self.require_vacant()

    def require_vacant(self) -> None:
        """What a run had put in place before it was killed is no obstacle: it will be undone."""
        if self._beside:
            return
        if self._home.key and finish(self._bucket.look(self._home.key, head_bytes=1)):
            raise self._occupied("is a file")
        unfinished: set[str] | None = None
        for name in self._names_under(self._home):
            if unfinished is None:
                journal = finish(self._placement.journal())
                unfinished = journal.new_sizes.keys() - {journal.entry} if journal else set()
            if name not in unfinished:
                raise self._occupied("is not empty")

    def _names_under(self, folder: Url) -> Iterator[str]:
        objects, folders = finish(self._bucket.list_objects(folder.key))
        yield from (relative(f"{folder}/{name}", self._home) for name in objects)
        for name in folders:
            inner = Url(self._bucket, f"{folder.key}/{name}".removeprefix("/"))
            if inner.key not in (self.root.key, folder.key):
                yield from self._names_under(inner)

    def _occupied(self, how: str) -> QtoolError:
        message = f"the destination exists and {how}; name a new or empty folder"
        return QtoolError("not_empty", message, self._label)

    def require_room(self, nbytes: int) -> None:
        """A bucket has no limit."""

    def tidy(self) -> None:
        """An upload that was cut short leaves no object."""

    def _staged(self, name: str, ending: str) -> Url:
        return self.root / f"{self._job_prefix}{quote(name, safe='')}{ending}"

    def _staged_sizes(self) -> dict[str, int]:
        objects, _ = finish(self._bucket.list_objects(self.root.key))
        return {name: seen.st_size for name, seen in objects.items()}

    def path_for(self, name: str) -> Url:
        self._names.add(name)
        return self._staged(name, _DATA)

    def record(self, shard: str, receipt: Json) -> None:
        """Note a shard that is now staged. The receipt's `checksum` begins with its size."""
        text = json.dumps(receipt).encode()
        with uploading(self._staged(shard, _RECEIPT), len(text)) as stream:
            stream.write(text)
        self.finished[shard] = receipt

    @contextmanager
    def building(self, shards: Sequence[str]) -> Iterator[None]:
        """Hold the destination; on success put the files in place.

        Of a set of files, the first shard is the one that loaders start from.
        """
        with self._lease.held():
            finish(self._placement.settle())
            self.require_vacant()
            self._resume(shards)
            try:
                yield
                self.require_vacant()
                self._commit(shards)
            except BaseException as error:
                note = self._abandon(error)
                if note and isinstance(error, QtoolError):
                    raise QtoolError(error.code, f"{error}; {note}") from error
                if note:
                    error.add_note(note)
                raise
            self._clean_up()

    def _resume(self, shards: Sequence[str]) -> None:
        """Find the shards that an earlier run of this very job finished."""
        sizes = self._staged_sizes()
        recorded = [shard for shard in shards if self._staged(shard, _RECEIPT).name in sizes]
        keys = [self._staged(shard, _RECEIPT).key for shard in recorded]
        for shard, text in zip(recorded, finish(each(self._bucket.read_small, keys)), strict=True):
            with suppress(QtoolError):
                receipt = parse_object(text or b"", "a receipt")
                if _size_in(receipt) == sizes.get(self._staged(shard, _DATA).name):
                    self.finished[shard] = receipt

    def _commit(self, shards: Sequence[str]) -> None:
        sizes, staged = self._staged_sizes(), {}
        for name in self._names | self.finished.keys():
            url = self._staged(name, _DATA)
            size = sizes.get(url.name)
            if size is None or (name in self.finished and size != _size_in(self.finished[name])):
                self.finished.pop(name, None)
                raise QtoolError("io", "the store has lost this upload, or part of it", str(url))
            staged[name] = StagedObject(url.key, size)
        if not staged:
            return
        if self._beside:
            rounds = [sorted(staged.keys() - {shards[0]}), [shards[0]]]
        else:
            *others, entry = sorted(staged, key=lambda name: (_turn(name), name))
            rounds = [*(list(names) for _, names in groupby(others, _turn)), [entry]]
        self._is_half_placed = True
        placing = Operation(self._placement.place(staged, rounds))
        try:
            placing.result()
        except BaseException as error:
            # A copy that is still under way could land on top of what is put back.
            is_committed = placing.stop(faults.timeout()) and self._settle()
            if not is_committed:
                raise
            if not isinstance(error, QtoolError):  # else only the last answer was lost
                with suppress(QtoolError):
                    self._clean_up()
                raise

    def _settle(self) -> bool:
        """Undo the commit if the store allows it. True if it had in fact succeeded."""
        with suppress(QtoolError):
            is_committed = finish(self._placement.settle())
            self._is_half_placed = False
            return is_committed
        return False

    def _abandon(self, error: BaseException) -> str:
        """Delete what this job staged and cannot use again, and tell the user what stays."""
        code = error.code if isinstance(error, QtoolError) else "io"
        if code == "busy":  # all that is there is now another run's
            return ""
        if code not in _RESUMABLE:
            self.finished = {}
        kept = {self._staged(name, end).name for name in self.finished for end in (_DATA, _RECEIPT)}
        with suppress(QtoolError):
            own = {name for name in self._staged_sizes() if name.startswith(self._job_prefix)}
            self._remove([self.root / name for name in own - kept])
        if self._is_half_placed:
            what = "the new files, and any old ones that they had begun to replace"
            return f"{self.root} keeps {what}; repeat the command to finish"
        if self.finished:
            what = counted(len(self.finished), "finished shard")
            return f"{self.root} keeps {what}; repeat the command to resume, or delete that"
        return ""

    def _clean_up(self) -> None:
        """Once the output is whole, what it replaces can go, and so can what dead runs staged."""
        self._is_half_placed = False
        self.finished = {}
        try:
            finish(self._placement.forget())
            self._remove([self._home / name for name in self._stale])
            staged = self._staged_sizes()
            ours = [name for name in staged if name.endswith((_DATA, _RECEIPT))]
            self._remove([self.root / name for name in ours])
            finish(self._bucket.abort_uploads(f"{self.root.key}/"))
        except QtoolError as error:
            left = listing([str(self.root), *self._stale])
            message = f"the output is complete, but {left} could not be deleted ({error})"
            raise QtoolError(error.code, message, self._label) from error

    def _remove(self, urls: list[Url]) -> None:
        async def remove(url: Url) -> None:
            await self._lease.confirm()
            await self._bucket.remove(url.key)

        finish(each(remove, urls))


def _size_in(receipt: Json) -> int:
    size: int = receipt["checksum"][0]
    return size


def _turn(name: str) -> int:
    """What loaders start from comes late: indexes, then configs, then the outermost of those."""
    if name == "model_index.json":
        return 4
    if name.rpartition("/")[2] == "config.json":
        return 2 if "/" in name else 3
    return 1 if name.endswith(".index.json") else 0
