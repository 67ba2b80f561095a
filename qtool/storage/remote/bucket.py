"""Object stores, which can be written. An object appears whole, but cannot be renamed."""

import io
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, Protocol

from qtool.errors import QtoolError
from qtool.storage.checksum import Checksum
from qtool.storage.location import RemoteStat, Url
from qtool.storage.remote.store import FolderContents, Store

#: For `put`: the version of an object that does not exist.
NO_VERSION = ""
#: Joining parts and copying are the server's own work, and it may be silent this many times longer.
COPY_PATIENCE = 40
_SMALL_OBJECT_BYTES = 64 << 20


class Upload(Protocol):
    def write(self, data: memoryview, /) -> None: ...

    def complete(self) -> None:
        """Make the object appear, and fail unless the store confirms that it is whole."""

    def abort(self) -> None:
        """Leave nothing of it, as far as the store can be reached."""


class Bucket(Store):
    """No write counts as done on a status of 200 alone: the answer must describe the new object."""

    @abstractmethod
    async def list_objects(self, key: str) -> tuple[dict[str, RemoteStat], set[str]]:
        """The objects and the folders that are in a folder now, with the sizes that are stored."""

    @abstractmethod
    def start_upload(self, key: str, size: int) -> Upload:
        """`size` is a hint, and may be 0."""

    @abstractmethod
    async def put(self, key: str, data: bytes, if_version: str) -> bool:
        """Write a small object if it has that version now, in one step. False if it has another."""

    @abstractmethod
    async def copy(self, origin: str, key: str, size: int) -> None:
        """Copy within the store, so that no data travels."""

    @abstractmethod
    async def remove(self, key: str) -> None:
        """It is no fault if the object is absent."""

    async def abort_uploads(self, prefix: str, keys: set[str] | None = None) -> None:
        """Remove what killed runs left of uploads under a prefix, or of those with these keys."""

    async def list_folder(self, key: str) -> FolderContents | None:
        """A listing's sizes are not used for reading: a gzip-encoded object's is of its gzip."""
        objects, folders = await self.list_objects(key)
        is_folder = objects or folders or not key
        return FolderContents(dict.fromkeys(objects), folders) if is_folder else None

    async def read_small(self, key: str) -> bytes | None:
        """What an object holds now; None if it is absent."""
        sighting = await self.look(key, _SMALL_OBJECT_BYTES)
        return sighting.head if sighting else None


def split_bucket_url(text: str) -> tuple[str, str]:
    """The bucket and the key."""
    name, _, key = text.partition("://")[2].partition("/")
    if not name or "@" in name or ":" in name:
        raise ValueError
    return name, key.strip("/")


def bucket_of(url: Url) -> Bucket:
    if not isinstance(url.store, Bucket):
        message = "of URLs, only s3:// and gs:// can be written; write a path and upload that"
        raise QtoolError("unsupported", message, str(url))
    return url.store


class _UploadStream(io.RawIOBase):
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
def uploading(url: Url, size: int, checksum: Checksum | None = None) -> Iterator[IO[bytes]]:
    """A stream whose contents become the object if the block succeeds, and else vanish."""
    upload = bucket_of(url).start_upload(url.key, size)
    try:
        with _UploadStream(upload, checksum) as raw:  # closed first, so a failure flushes nothing
            stream = io.BufferedWriter(raw)
            yield stream
            stream.flush()
        upload.complete()
    except BaseException:
        upload.abort()
        raise
