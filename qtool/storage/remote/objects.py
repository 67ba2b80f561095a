"""Object stores as destinations. An object appears whole, but there is no renaming."""

import io
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import IO, Any, Protocol
from urllib.parse import quote

from qtool.errors import QtoolError, counted
from qtool.jsontext import Json, read_object
from qtool.storage.checksum import Checksum
from qtool.storage.location import Url
from qtool.storage.remote.store import Store, each, finish


class Upload(Protocol):
    def write(self, data: memoryview, /) -> object: ...


class Bucket(Store):
    """A store that can be written."""

    def uploading(self, key: str, size: int) -> AbstractContextManager[Upload]:
        """The object appears if the block succeeds, and else nothing is left of it."""
        raise NotImplementedError

    async def copy(self, origin: str, key: str) -> None:
        """Within the store, so that no data travels."""
        raise NotImplementedError

    async def remove(self, key: str) -> None:
        raise NotImplementedError

    def now(self, key: str) -> tuple[dict[str, int], set[str]]:
        """The sizes of a folder's files and the names of its folders, whatever was seen before."""
        files, folders = finish(self.children(key)) or ({}, set())
        return {name: entry.st_size for name, entry in files.items() if entry}, folders


def bucket_of(url: Url) -> Bucket:
    if not isinstance(url.store, Bucket):
        message = "of URLs, only s3:// and gs:// can be written; write a path and upload that"
        raise QtoolError("unsupported", message, str(url))
    return url.store


class _Stream(io.RawIOBase):
    def __init__(self, upload: Upload, checksum: Checksum | None) -> None:
        self._upload, self._checksum = upload, checksum

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if (view := memoryview(data)).nbytes:
            self._upload.write(view.cast("B"))
            if self._checksum:
                self._checksum.update(view)
        return view.nbytes


@contextmanager
def creating(url: Url, size: int, checksum: Checksum | None) -> Iterator[IO[bytes]]:
    with bucket_of(url).uploading(url.key, size) as upload, _Stream(upload, checksum) as raw:
        stream = io.BufferedWriter(raw)
        try:
            yield stream
            stream.flush()
        finally:
            raw.close()  # first, so that a failure flushes nothing


class ObjectStaging:
    """As `storage.staging.Staging`. Files wait under other names, and are then copied into place.

    With `beside`, they are the parts of one file, and replace what has their names.
    """

    def __init__(
        self, destination: Url, fingerprint: str, beside: bool, stale: Sequence[str] = ()
    ) -> None:
        self._stale = [(destination.parent / name).key for name in stale]
        self._bucket, self._beside = bucket_of(destination), beside
        self._home = destination.parent if beside else destination
        self.root = self._home / (f".{destination.name}.partial" if beside else ".qtool.partial")
        self._job, self._label = fingerprint[:16], str(destination)
        self._names: set[str] = set()
        self.finished: dict[str, Json] = {}
        self.require_vacant()

    def require_vacant(self) -> None:
        """What a run had put in place before it was killed is no obstacle to its repeat."""
        if self._beside:
            return
        files, folders = self._bucket.now(self._home.key)
        staged = self._bucket.now(self.root.key)[0] if self.root.name in folders else {}
        ours = [name.removeprefix(f"{self._job}-") for name in staged]
        is_file = self._home.key and finish(self._bucket.look(self._home.key, 1))
        foreign = [name for name in files if f"{quote(name, '')}.partial" not in ours]
        for name in folders - {self.root.name}:
            if not any(own.startswith(quote(f"{name}/", "")) for own in ours):
                foreign.append(name)
        if is_file or foreign:
            what = "is not empty" if foreign else "is a file"
            message = f"the destination exists and {what}; name a new or empty folder"
            raise QtoolError("not_empty", message, self._label)

    def require_room(self, nbytes: int) -> None:
        """A bucket has no limit."""

    def _staged(self, name: str, ending: str = "partial") -> Url:
        return self.root / f"{self._job}-{quote(name, '')}.{ending}"

    def path_for(self, name: str) -> Url:
        self._names.add(name)
        return self._staged(name)

    def record(self, shard: str, receipt: Json) -> None:
        text = json.dumps(receipt).encode()
        with creating(self._staged(shard, "receipt"), len(text), None) as stream:
            stream.write(text)
        self.finished[shard] = receipt

    def tidy(self) -> None:
        """An upload that was cut short leaves no object."""

    def _clear(self) -> None:
        """Remove all but the finished shards."""
        kept = {self._staged(s, end).name for s in self.finished for end in ("partial", "receipt")}
        names = self._bucket.now(self.root.key)[0].keys() - kept
        finish(each(self._bucket.remove, [f"{self.root.key}/{name}" for name in names]))

    @contextmanager
    def building(self, shards: Iterable[str]) -> Iterator[None]:
        sizes = self._bucket.now(self.root.key)[0]
        for shard in shards:
            if self._staged(shard, "receipt").name in sizes:
                receipt = read_object(self._staged(shard, "receipt"))
                if receipt["checksum"][0] == sizes.get(self._staged(shard).name):
                    self.finished[shard] = receipt
        try:
            yield
            self.require_vacant()
            self._commit()
        except BaseException as error:
            if self._beside or (isinstance(error, QtoolError) and error.code != "io"):
                self.finished = {}
            with suppress(QtoolError):
                self._clear()
            if self.finished:
                kept = counted(len(self.finished), "finished shard")
                note = f"{self.root} keeps {kept}; repeat the command to resume, or delete that"
                if isinstance(error, QtoolError):
                    raise QtoolError(error.code, f"{error}; {note}") from error
                error.add_note(note)
            raise
        finish(each(self._bucket.remove, self._stale))
        self.finished = {}
        self._clear()

    def _commit(self) -> None:
        """What loaders start from comes last: the first of several parts, or the JSON files."""
        names = sorted(self._names | self.finished.keys())
        if self._beside:
            rounds = [names[1:], names[:1]]
            if len(names) > 1:
                finish(self._bucket.remove((self._home / names[0]).key))
        else:
            rounds = [[name for name in names if _turn(name) == turn] for turn in range(4)]
        begun: list[str] = []

        async def place(name: str) -> None:
            begun.append(key := (self._home / name).key)
            await self._bucket.copy(self._staged(name).key, key)

        try:
            for together in rounds:
                finish(each(place, together, patient=True))
        except BaseException:
            if not self._beside or len(names) > 1:  # a lone file is the old one or the new, whole
                with suppress(QtoolError):
                    finish(each(self._bucket.remove, reversed(begun)))
            raise


def _turn(name: str) -> int:
    if name == "model_index.json":
        return 3
    return 2 if name.rpartition("/")[2] == "config.json" else int(name.endswith(".index.json"))
