"""`gs://`. Reading is by plain requests with gcsfs's credentials, and writing is gcsfs's own."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from gcsfs.core import GCSFileSystem
from google.auth.exceptions import GoogleAuthError

from qtool.errors import QtoolError
from qtool.storage.location import Entry, Url
from qtool.storage.remote import faults
from qtool.storage.remote.objects import Bucket, Upload
from qtool.storage.remote.store import Children
from qtool.storage.remote.web import Web

PART_BYTES = 16 << 20


def parse(text: str) -> Url:
    name, _, key = text.removeprefix("gs://").partition("/")
    if not name or "@" in name:
        raise ValueError
    return Url(Gcs(name, key.strip("/")), key.strip("/"))


@cache
def _filesystem(*settings: object) -> GCSFileSystem:
    seconds = 8 * faults.timeout()  # gcsfs limits a whole request, and not a silence
    return GCSFileSystem(
        requests_timeout=seconds, skip_instance_cache=True, use_listings_cache=False
    )


class Gcs(Web, Bucket):
    login = (
        "log in with `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"
    )

    def __init__(self, name: str, named: str) -> None:
        super().__init__(f"gs://{name}", name, named)
        self.named = named
        with self.translating(""):
            self._client = _filesystem(os.getpid(), os.environ.get("STORAGE_EMULATOR_HOST"))

    @contextmanager
    def translating(self, key: str) -> Iterator[None]:
        """gcsfs raises errors of many classes, once its own retries are over."""
        try:
            yield
        except QtoolError:
            raise
        except Exception as error:
            status = 403 if str(error).startswith("Forbidden") else getattr(error, "code", None)
            status = 401 if isinstance(error, GoogleAuthError) else status
            status = 404 if isinstance(error, FileNotFoundError) else status
            if isinstance(status, int):
                raise self.refusal(key, faults.Status(status, {})) from None
            message = f"the request failed ({type(error).__name__})"
            raise QtoolError("io", message, self.label(key)) from None

    def credentials(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        with self.translating(""):
            self._client.credentials.apply(headers)
        return headers

    def address(self, key: str) -> str:
        host = self._client.base.removesuffix("/storage/v1/")
        return f"{host}/download/storage/v1/b/{quote(self.name)}/o/{quote(key, '')}?alt=media"

    def version(self, headers: Mapping[str, str]) -> str:
        return headers.get("x-goog-generation", "")

    async def children(self, key: str) -> Children | None:
        found: Children = {}, set()
        prefix = f"{key}/".lstrip("/")
        query = {"prefix": prefix, "delimiter": "/"}
        while True:
            address = f"{self._client.base}b/{quote(self.name)}/o?{urlencode(query)}"
            page = (await self.json(key, address))[0]
            for item in page.get("items", ()):
                if name := item["name"].removeprefix(prefix):
                    found[0][name] = Entry(int(item["size"]), str(item["generation"]))
            found[1].update(name.removeprefix(prefix)[:-1] for name in page.get("prefixes", ()))
            if "nextPageToken" not in page:
                return found if any(found) or not key else None
            query["pageToken"] = page["nextPageToken"]

    async def remove(self, key: str) -> None:
        with self.translating(key), suppress(FileNotFoundError):
            await self._client._rm_file(f"{self.name}/{key}")

    async def copy(self, origin: str, key: str) -> None:
        with self.translating(key):
            await self._client._cp_file(f"{self.name}/{origin}", f"{self.name}/{key}")

    @contextmanager
    def uploading(self, key: str, size: int) -> Iterator[Upload]:
        with self.translating(key):
            file = self._client.open(f"{self.name}/{key}", "wb", PART_BYTES)
        try:
            yield _Upload(self, key, file)
            with self.translating(key):
                file.close()
        except BaseException:
            with suppress(QtoolError), self.translating(key):
                file.discard()
            file.closed = True  # or collecting it would finish the object
            raise


class _Upload(NamedTuple):
    bucket: Gcs
    key: str
    file: Any

    def write(self, data: memoryview) -> None:
        with self.bucket.translating(self.key):
            self.file.write(data)
