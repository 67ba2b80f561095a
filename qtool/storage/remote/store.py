"""What every kind of remote store does: remember what it first saw, and fetch exact ranges."""

import asyncio
import io
import os
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple, TypeVar

from qtool.errors import QtoolError, blame
from qtool.storage.datafile import changed
from qtool.storage.location import RemoteStat, Url
from qtool.storage.remote.faults import RequestRefused, StatusError, TransientFault, retrying
from qtool.storage.remote.loop import finish
from qtool.storage.remote.replies import Reply

Value = TypeVar("Value")

#: Fetched on first asking about a file: all of a config, and many a header.
HEAD_BYTES = 32 << 10
#: Up to this size, a file can be read from a server that ignores ranges.
WHOLE_BYTES = 16 << 20
#: The same for a file that is stored compressed, as a large tokenizer may be.
COMPRESSED_BYTES = 64 << 20
_STREAM_BYTES = 8 << 20
#: A name with one of these endings is a file's. Any other may be a folder's.
FILE_ENDINGS = (
    *(".safetensors", ".gguf", ".onnx", ".tflite", ".npy", ".npz", ".json", ".txt"),
    *(".bin", ".pt", ".pth", ".ckpt", ".raw", ".dat", ".jinja", ".model", ".md", "/license"),
)
ABSENT = (404, 410)
#: An expired or wrong signature gives 400 on some servers.
DENIED = (400, 401, 403)
_RANGE_NOT_SATISFIABLE = 416


@dataclass
class FolderContents:
    """What is directly in a folder."""

    #: None for a file that must be asked about itself, as the listing does not tell its size.
    files: dict[str, RemoteStat | None] = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)


class Chunk(NamedTuple):
    """Bytes of a file as they arrived. Joining consecutive chunks would copy them once more."""

    start: int
    data: bytes | memoryview

    @property
    def stop(self) -> int:
        return self.start + len(self.data)


#: Is given the chunks that have arrived, and may take some out of the list.
Pace = Callable[[list[Chunk]], Awaitable[None]]


class Sighting(NamedTuple):
    """What one request found out about a file."""

    stat: RemoteStat
    head: bytes
    age: float = 0  # in seconds, by the server's clock


class Store(ABC):
    """A host, a bucket or a repository, in which a key names a file or a folder.

    It pickles as its `arguments`, which hold no secret: another process finds its own credentials.
    """

    #: What to do about a 401 or 403.
    login_advice = ""
    #: Whether files cannot change, as in a commit.
    is_immutable = False
    #: Whether a name that a folder's listing lacks is sure to be absent.
    has_full_listings = True
    #: The key that the user gave. Others are mostly guesses, such as a config beside a file.
    named_key = ""

    def __init__(self, root: str, arguments: tuple[object, ...] = ()) -> None:
        self.root = root
        self.name = root.rpartition("/")[2]
        #: The first bytes of each file that was asked about.
        self.heads: dict[str, bytes] = {}
        self._arguments = arguments
        self._stats: dict[str, RemoteStat | None] = {}
        self._folders: dict[str, FolderContents | None] = {}
        self._first_denial: QtoolError | None = None
        self._answers_for_absent: dict[tuple[str, str], Sighting | int] = {}
        self._asking_for_absent = asyncio.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self._arguments

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Store) and self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        return hash(self.root)

    @abstractmethod
    def get(self, key: str, span: range | None) -> AbstractAsyncContextManager[Reply]:
        """Make one attempt at a range of a file, or all of it. It may raise a `StatusError`."""

    @abstractmethod
    async def list_folder(self, key: str) -> FolderContents | None:
        """Ask now what is in a folder; None if there is no such folder."""

    # Failures

    def label(self, key: str) -> str:
        return str(Url(self, key))

    def why_absent(self, key: str) -> str:
        return "there is no such file or folder (404); check the URL"

    def absence(self, key: str) -> QtoolError:
        """The error for a file that is needed and was not found."""
        return self._first_denial or QtoolError("not_found", self.why_absent(key), self.label(key))

    async def request(self, key: str, attempt: Callable[[], Awaitable[Value]]) -> Value:
        """Repeat the attempt while its faults are transient, and explain any other failure."""
        try:
            with blame(self.label(key)):
                return await retrying(attempt, self.label(key))
        except StatusError as error:
            raise self.refusal(key, error) from None

    def refusal(self, key: str, error: StatusError) -> RequestRefused:
        code, message = "io", str(error)
        if error.status in (401, 403):
            message += f"; {self.login_advice}"
        elif error.status in ABSENT:
            code, message = "not_found", self.why_absent(key)
        refusal = RequestRefused(code, message, self.label(key))
        refusal.status = error.status
        return refusal

    # Which files there are

    def stat(self, key: str) -> RemoteStat | None:
        """The file as it was when first asked about; None unless it is a file."""
        if key not in self._stats:
            finish(self._remember_stat(key))
        return self._stats[key]

    async def _remember_stat(self, key: str) -> None:
        if key in self._stats:
            return
        is_absent = not key or (self.has_full_listings and self._listing_has(key) is False)
        sighting = None if is_absent else await self._first_look(key)
        if key not in self._stats:  # another thread may have asked meanwhile
            if sighting:
                self.heads[key] = sighting.head
            self._stats[key] = sighting.stat if sighting else None

    def _listing_has(self, key: str) -> bool | None:
        """Whether its folder's listing names this file; None if no listing has been seen."""
        folder, _, name = key.rpartition("/")
        contents = self._folders.get(folder)
        return name in contents.files if contents else None

    async def _first_look(self, key: str) -> Sighting | None:
        try:
            return await self.look(key)
        except RequestRefused as refusal:
            if refusal.status not in DENIED or not await self._denial_hides_absence(key, refusal):
                raise
            self._first_denial = self._first_denial or refusal
            return None

    async def _denial_hides_absence(self, key: str, refusal: RequestRefused) -> bool:
        """A bucket that may not be listed denies what it lacks, and so does a signed link."""
        if self._listing_has(key):
            return False
        if not is_file_name(key):
            return True
        return key != self.named_key and await self.answer_for_absent(key) == refusal.status

    async def answer_for_absent(self, key: str) -> Sighting | int:
        """The page or status that the server gives for a name like `key` that cannot exist."""
        folder, suffix = key.rpartition("/")[0], PurePosixPath(key).suffix
        async with self._asking_for_absent:
            if (folder, suffix) not in self._answers_for_absent:
                impossible = join(folder, f"absent-{os.urandom(8).hex()}{suffix}")
                try:
                    answer: Sighting | int = await self.look(impossible) or 404
                except RequestRefused as refusal:
                    answer = refusal.status
                self._answers_for_absent[folder, suffix] = answer
        return self._answers_for_absent[folder, suffix]

    async def look(self, key: str, head_bytes: int = HEAD_BYTES) -> Sighting | None:
        """Ask about a file now, whatever was seen before; None if it is absent."""

        async def attempt() -> Sighting | None:
            try:
                async with self._get_content(key, range(head_bytes)) as reply:
                    return await _sighting(reply, head_bytes)
            except StatusError as error:
                if error.status == _RANGE_NOT_SATISFIABLE:  # no range fits an empty file
                    return Sighting(RemoteStat(0, "empty"), b"")
                if error.status in ABSENT:
                    return None
                raise

        return await self.request(key, attempt)

    def folder(self, key: str) -> FolderContents | None:
        """The folder as it was when first listed."""
        if key not in self._folders:
            try:
                contents = finish(self.list_folder(key))
            except RequestRefused as refusal:
                names_a_file = key != self.named_key and self._stats.get(self.named_key)
                if refusal.status not in (401, 403) or not names_a_file:
                    raise
                contents = None  # the file may be read, though its folder may not be listed
            for name, seen in contents.files.items() if contents else ():
                if seen:
                    self._stats.setdefault(join(key, name), seen)
            self._folders[key] = contents
        return self._folders[key]

    def is_folder(self, key: str) -> bool:
        parent, _, name = key.rpartition("/")
        if key and (siblings := self._folders.get(parent)):
            return name in siblings.folders
        return not self.stat(key) and self.folder(key) is not None

    def is_listed(self, key: str) -> bool:
        """Whether `names` knows all that is in a folder, and not only what it could guess."""
        return self.folder(key) is not None

    def names(self, key: str, pattern: str) -> list[str]:
        """At least those of a folder's names that match. None can lead out of the folder."""
        contents = self.folder(key) or FolderContents()
        names = {*contents.files, *contents.folders}
        return sorted(name for name in names if name.strip(".") and not re.search(r"[/\\\0]", name))

    # Reading

    @asynccontextmanager
    async def _get_content(self, key: str, span: range | None) -> AsyncIterator[Reply]:
        """As `get`, but a range of a compressed file is of no use, so all of it is asked for."""
        async with self.get(key, span) as reply:
            if not (reply.is_compressed and reply.is_range):
                yield reply
                return
        async with self.get(key, None) as reply:
            yield reply

    async def fetch(
        self, key: str, seen: RemoteStat, span: range, pace: Pace | None = None
    ) -> list[Chunk]:
        """Exactly these bytes of the version `seen`.

        The request is sent at once. `pace` is awaited before each read of its body.
        """
        chunks: list[Chunk] = []
        position = span.start

        async def receive() -> None:
            nonlocal position
            rest = None if seen.is_compressed else range(position, span.stop)
            async with self._get_content(key, rest) as reply:
                self._require_same(key, seen, reply.size, reply.version)
                _require_ranges(reply, seen.st_size)
                if (unwanted := position - reply.start) < 0:
                    raise TransientFault("the server sent other bytes than were asked for")
                if pace:
                    await pace(chunks)
                async for data in reply.body:
                    wanted = data[unwanted : unwanted + span.stop - position]
                    if chunks and len(chunks[-1].data) + len(wanted) < HEAD_BYTES:
                        chunks[-1] = Chunk(chunks[-1].start, bytes(chunks[-1].data) + wanted)
                    elif wanted:
                        chunks.append(Chunk(position, wanted))
                    position += len(wanted)
                    unwanted = max(0, unwanted - len(data))
                    if position == span.stop:
                        break
                    if pace:
                        await pace(chunks)

        async def attempt() -> None:
            while position < span.stop:
                before = position
                try:
                    await receive()
                except StatusError as error:
                    if error.status in (*ABSENT, _RANGE_NOT_SATISFIABLE):
                        raise changed(self.label(key)) from None
                    raise
                # Some servers cap the length of a range, which is no fault.
                if position < span.stop and position - before < HEAD_BYTES:
                    raise TransientFault("the server sent fewer bytes than were asked for")

        await self.request(key, attempt)
        return chunks

    def open(self, key: str, seen: RemoteStat) -> IO[bytes]:
        """A file to be read once from its start, as a config is."""
        return io.BufferedReader(_Download(self, key, seen), _STREAM_BYTES)

    async def verify(self, key: str, seen: RemoteStat) -> None:
        """Fail unless the file is still the version `seen`."""
        if not self.is_immutable:
            sighting = await self.look(key, head_bytes=1)
            now = sighting.stat if sighting else RemoteStat(0, "absent")
            self._require_same(key, seen, now.st_size, now.version)

    def _require_same(self, key: str, seen: RemoteStat, size: int | None, version: str) -> None:
        size = seen.st_size if size is None else size
        if size != seen.st_size or (size and version != seen.version):
            raise changed(self.label(key), seen.st_size, size)


class _Download(io.RawIOBase):
    def __init__(self, store: Store, key: str, seen: RemoteStat) -> None:
        self._store, self._key, self._seen = store, key, seen
        self._position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        start, head = self._position, self._store.heads.get(self._key, b"")
        stop = min(start + len(buffer), start + _STREAM_BYTES, self._seen.st_size)
        if start < len(head):
            chunks = [Chunk(start, head[start:stop])]
        else:
            chunks = finish(self._store.fetch(self._key, self._seen, range(start, stop)))
        for chunk in chunks:
            buffer[chunk.start - start : chunk.stop - start] = chunk.data
            self._position = chunk.stop
        return self._position - start

    def readall(self) -> bytes:
        buffer = bytearray(self._seen.st_size - self._position)
        rest = memoryview(buffer)
        while rest:
            rest = rest[self.readinto(rest) :]
        return bytes(buffer)


def join(folder: str, name: str) -> str:
    """The key of a name in a folder, which may be the root."""
    return f"{folder}/{name}" if folder else name


def is_file_name(key: str) -> bool:
    return f"/{key}".lower().endswith(FILE_ENDINGS)


async def _sighting(reply: Reply, head_bytes: int) -> Sighting:
    """Read the start of the file, and all of it if only that tells its size."""
    _require_ranges(reply, reply.size or 0)
    head, received = b"", 0
    async for data in reply.body:
        head += data[: head_bytes - len(head)]
        received += len(data)
        _require_ranges(reply, received)
        if reply.size is not None and len(head) == head_bytes:
            break
    if reply.start:
        raise TransientFault("the server sent other bytes than were asked for")
    size = received if reply.size is None else reply.size
    return Sighting(RemoteStat(size, reply.version, reply.is_compressed), head, reply.age)


def _require_ranges(reply: Reply, size: int) -> None:
    """Without ranges each read fetches the file from its start, so it must be small."""
    if reply.is_compressed and size > COMPRESSED_BYTES:
        message = "it is stored gzip-encoded, so cannot be read by range; download it first"
        raise QtoolError("io", message)
    if not reply.is_compressed and not reply.is_range and size > WHOLE_BYTES:
        message = "the server ignores requests for a range of bytes; download the file first"
        raise QtoolError("io", message)
