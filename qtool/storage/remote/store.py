"""What every kind of remote store does: remember what it first saw, and fetch exact ranges."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Mapping
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, TypeVar

from fsspec.asyn import get_loop

from qtool.errors import QtoolError
from qtool.storage.datafile import changed
from qtool.storage.location import Entry, Url
from qtool.storage.remote.faults import Passing, Status, retrying

T = TypeVar("T")

#: Fetched on first asking about a file: all of a config, and many a header.
HEAD_BYTES = 32 << 10
#: Up to this size, a file can be read from a server that ignores ranges.
WHOLE_BYTES = 16 << 20
SIDE_BY_SIDE = 8
FILE_ENDINGS = (
    *(".safetensors", ".gguf", ".onnx", ".tflite", ".npy", ".npz", ".json", ".txt"),
    *(".bin", ".pt", ".pth", ".ckpt", ".raw", ".dat"),
)

#: A folder's files, each with its entry if listing gives that, and its folders.
Children = tuple[dict[str, Entry | None], set[str]]
#: Consecutive bytes as they arrived, each with its offset. Joining them would be one more copy.
Parts = list[tuple[int, bytes]]


def start(work: Coroutine[Any, Any, T]) -> Future[T]:
    """Set it going on fsspec's thread."""
    return asyncio.run_coroutine_threadsafe(work, get_loop())


def finish(work: Coroutine[Any, Any, T]) -> T:
    future = start(work)
    try:
        return future.result()
    finally:
        future.cancel()  # after an interrupt


async def each(
    work: Callable[[str], Awaitable[T]], keys: Iterable[str], patient: bool = False
) -> list[T]:
    """Side by side, until one fails. If `patient`, those that have begun then still finish."""
    has_failed = False
    slots = asyncio.Semaphore(SIDE_BY_SIDE)

    async def one(key: str) -> T:
        nonlocal has_failed
        async with slots:
            if has_failed:
                raise asyncio.CancelledError
            try:
                return await work(key)
            except Exception:
                has_failed = True
                raise

    tasks = [asyncio.create_task(one(key)) for key in keys]
    try:
        if patient and tasks:
            await asyncio.wait(tasks)
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class Reply(NamedTuple):
    """The successful answer to a request for a range."""

    start: int
    size: int | None  # of the whole file
    version: str
    is_range: bool
    body: AsyncIterator[bytes]


def reply(headers: Mapping[str, str], version: str, body: AsyncIterator[bytes]) -> Reply:
    if span := re.fullmatch(r"bytes (\d+)-\d+/(\d+)", headers.get("content-range", "").strip()):
        return Reply(int(span[1]), int(span[2]), version, True, body)
    if "content-range" in headers:
        raise QtoolError("io", "the server does not say how long the file is; download it first")
    length = headers.get("content-length", "")
    return Reply(0, int(length) if length.isdigit() else None, version, False, body)


class Denied(QtoolError):
    """A 401 or 403."""


class Store:
    """A host, a bucket or a repository. A subclass gives `get` and `children`.

    It pickles as its `arguments`, so another process finds its own credentials.
    """

    #: What to do about a 401 or 403.
    login = ""
    #: Whether files cannot change, as in a commit.
    is_immutable = False
    #: The key that the user gave. Others are mostly guesses, such as a config beside a file.
    named = ""

    def __init__(self, root: str, *arguments: object) -> None:
        self.root = root
        self.name = root.rpartition("/")[2]
        self._arguments = arguments
        self._entries: dict[str, Entry | None] = {}
        self._folders: dict[str, Children | None] = {}
        self._denial: QtoolError | None = None
        self.heads: dict[str, bytes] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self._arguments

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Store) and self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        return hash(self.root)

    def get(self, key: str, start: int, stop: int) -> AbstractAsyncContextManager[Reply]:
        """One request for a range. Failure is a `Status`."""
        raise NotImplementedError

    async def children(self, key: str) -> Children | None:
        """What is directly in a folder; None if there is no such folder."""
        raise NotImplementedError

    def why_absent(self, key: str) -> str:
        return "there is no such file or folder (404); check the URL"

    def absence(self, key: str) -> QtoolError:
        return self._denial or QtoolError("not_found", self.why_absent(key), self.label(key))

    def label(self, key: str) -> str:
        return str(Url(self, key))

    async def request(self, key: str, attempt: Callable[[], Awaitable[T]]) -> T:
        """Retry, and explain a failure."""
        try:
            return await retrying(attempt, self.label(key))
        except Status as status:
            raise self.refusal(key, status) from None

    def refusal(self, key: str, status: Status) -> QtoolError:
        if status.number in (401, 403):
            return Denied("io", f"{status}; {self.login}", self.label(key))
        if status.number in (404, 410):
            return QtoolError("not_found", self.why_absent(key), self.label(key))
        return QtoolError("io", str(status), self.label(key))

    def entry(self, key: str) -> Entry | None:
        """None unless it is a file."""
        if key not in self._entries:
            finish(self._entry(key))
        return self._entries[key]

    async def _entry(self, key: str) -> Entry | None:
        if key not in self._entries:
            folder, _, name = key.rpartition("/")
            listed = self._folders.get(folder)
            is_absent = not key or (listed and name not in listed[0])
            self._entries[key] = None if is_absent else await self.look(key)
        return self._entries[key]

    async def look(self, key: str, count: int = HEAD_BYTES) -> Entry | None:
        """Ask about a file now, and keep its first `count` bytes."""

        async def attempt() -> Entry | None:
            try:
                async with self.get(key, 0, count) as answer:
                    return await self._first_sight(key, answer, count)
            except Status as status:
                if status.number == 416:  # no range fits an empty file
                    return Entry(0, "empty")
                if self.means_absent(key, status):
                    return None
                raise

        return await self.request(key, attempt)

    def means_absent(self, key: str, status: Status) -> bool:
        """An unlistable bucket denies what it lacks, and a signature is for one file."""
        is_meant = key == self.named and key.lower().endswith(FILE_ENDINGS)
        is_listed = self._folders.get(key.rpartition("/")[0])
        if status.number in (400, 401, 403) and not (is_meant or is_listed):
            self._denial = self._denial or self.refusal(key, status)
            return True
        return status.number in (404, 410)

    async def _first_sight(self, key: str, answer: Reply, count: int) -> Entry | None:
        self._require_ranges(key, answer, answer.size or 0)
        head, size = b"", 0
        async for data in answer.body:
            head, size = head + data[: count - len(head)], size + len(data)
            self._require_ranges(key, answer, size)
            if answer.size is not None and len(head) == count:
                break
        if answer.start:
            raise Passing("the server sent other bytes than were asked for")
        self.heads.setdefault(key, head)
        return Entry(size if answer.size is None else answer.size, answer.version)

    def _require_ranges(self, key: str, answer: Reply, size: int) -> None:
        if not answer.is_range and size > WHOLE_BYTES:
            message = "the server ignores requests for a range of bytes; download the file first"
            raise QtoolError("io", message, self.label(key))

    def folder(self, key: str) -> Children | None:
        if key not in self._folders:
            try:
                found = finish(self.children(key))
            except Denied:
                if key == self.named or not self._entries.get(self.named):
                    raise
                found = None  # a file that may be read, in a folder that may not be listed
            for name, entry in (found[0] if found else {}).items():
                if entry:
                    self._entries.setdefault(f"{key}/{name}".lstrip("/"), entry)
            self._folders[key] = found
        return self._folders[key]

    def is_folder(self, key: str) -> bool:
        parent, _, name = key.rpartition("/")
        if key and (listed := self._folders.get(parent)):
            return name in listed[1]
        return not self.entry(key) and self.folder(key) is not None

    def names(self, key: str, pattern: str) -> list[str]:
        """At least those of a folder's names that match. None can lead out of the folder."""
        files, folders = self.folder(key) or ({}, set())
        return sorted(
            n for n in {*files, *folders} if n.strip(".") and not re.search(r"[/\\\0]", n)
        )

    async def fetch(
        self, key: str, seen: Entry, start: int, stop: int, room: Callable[[], Awaitable[object]]
    ) -> Parts:
        """Exactly these bytes of the version `seen`. The body waits until there is `room`."""
        parts: Parts = []
        at = start

        async def attempt() -> None:
            nonlocal at
            async with self.get(key, at, stop) as answer:
                self._require_same(key, seen, answer.size, answer.version)
                self._require_ranges(key, answer, seen.st_size)
                if (skip := at - answer.start) < 0:
                    raise Passing("the server sent other bytes than were asked for")
                await room()
                async for data in answer.body:
                    part = data[skip : skip + stop - at]
                    if parts and len(parts[-1][1]) + len(part) < HEAD_BYTES:
                        parts[-1] = parts[-1][0], parts[-1][1] + part
                    elif part:
                        parts.append((at, part))
                    at, skip = at + len(part), max(0, skip - len(data))
                    if at == stop:
                        break

        async def until_whole() -> None:
            while at < stop:
                before = at
                try:
                    await attempt()
                except Status as status:
                    if status.number in (404, 410, 416):
                        raise changed(self.label(key), 0, 0) from None
                    raise
                # Some servers cap the length of a range, which is no fault.
                if at < stop and at - before < HEAD_BYTES:
                    raise Passing("the server sent fewer bytes than were asked for")

        await self.request(key, until_whole)
        return parts

    async def verify(self, key: str, seen: Entry) -> None:
        if not self.is_immutable:
            size, version = await self.look(key, 1) or (0, "absent")
            self._require_same(key, seen, size, version)

    def _require_same(self, key: str, seen: Entry, size: int | None, version: str) -> None:
        size = seen.st_size if size is None else size
        if size != seen.st_size or (size and version != seen.version):
            raise changed(self.label(key), seen.st_size, size)
