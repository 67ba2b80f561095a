"""`s3://`, and what speaks its protocol at `AWS_ENDPOINT_URL`."""

import io
import os
from collections import deque
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future, wait
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cache
from typing import Any

from botocore import exceptions as boto
from s3fs import S3FileSystem

from qtool.errors import QtoolError
from qtool.storage.location import Entry, Url
from qtool.storage.remote import faults
from qtool.storage.remote.faults import Passing, Status
from qtool.storage.remote.objects import Bucket, Upload
from qtool.storage.remote.store import Children, Reply, finish, reply, start

PART_BYTES = 8 << 20
_MOST_PARTS = 10_000  # S3's limit
_UPLOADING_BYTES = 24 << 20
#: Joining parts and copying are the server's own work, and it may be silent meanwhile.
_SLOW = 40


def parse(text: str) -> Url:
    name, _, key = text.removeprefix("s3://").partition("/")
    if not name or "@" in name:
        raise ValueError
    return Url(S3(name, key.strip("/")), key.strip("/"))


@cache
def _filesystem(seconds: float, is_anonymous: bool, *settings: object) -> S3FileSystem:
    """One for each process and its `settings`. Retrying is left to us, so that it is bounded."""
    config = {"connect_timeout": seconds, "read_timeout": seconds, "max_pool_connections": 32}
    options = {"anon": True} if is_anonymous else {}
    filesystem = S3FileSystem(
        config_kwargs=config | {"retries": {"total_max_attempts": 1}},
        skip_instance_cache=True,
        use_listings_cache=False,
        **options,
    )
    filesystem.retries = 1
    return filesystem


class S3(Bucket):
    login = "give credentials that allow this, as in AWS_PROFILE or AWS_ACCESS_KEY_ID"

    def __init__(self, name: str, named: str) -> None:
        super().__init__(f"s3://{name}", name, named)
        self.named = named
        self._is_anonymous = False

    def _client(self, slowness: int = 1) -> S3FileSystem:
        settings = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
        return _filesystem(faults.timeout() * slowness, self._is_anonymous, os.getpid(), *settings)

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except (OSError, boto.BotoCoreError, boto.ClientError) as raised:
            error = raised.__cause__ if isinstance(raised.__cause__, boto.ClientError) else raised
            if isinstance(error, boto.ClientError):
                about, word = error.response["ResponseMetadata"], error.response["Error"]["Code"]
                number = 408 if word == "RequestTimeout" else about["HTTPStatusCode"]
                number = 403 if word in ("ExpiredToken", "InvalidToken") else number
                raise Status(500 if number == 200 else number, about["HTTPHeaders"], word) from None
            if isinstance(error, boto.NoCredentialsError):  # a public bucket needs none
                self._is_anonymous = True
                raise Passing("there are no credentials") from None
            if isinstance(error, boto.ReadTimeoutError | boto.ConnectTimeoutError):
                raise TimeoutError from None
            if isinstance(error, boto.ConnectionError):
                raise Passing("the server cannot be reached") from None
            if isinstance(error, boto.HTTPClientError | boto.IncompleteReadError):
                raise Passing("the connection failed") from None
            if isinstance(error, boto.BotoCoreError):
                message = f"check the bucket's name and AWS's settings ({type(error).__name__})"
                raise QtoolError("io", message, self.root) from None
            raise

    async def call(self, method: str, key: str, slowness: int = 1, **arguments: Any) -> Any:
        async def attempt() -> Any:
            with self._translating():
                client = self._client(slowness)
                more = client.s3_additional_kwargs, client.req_kw
                body = {"Body": io.BytesIO(arguments["Body"])} if "Body" in arguments else {}
                return await client._call_s3(method, *more, Bucket=self.name, **arguments | body)

        return await self.request(key, attempt)

    @asynccontextmanager
    async def get(self, key: str, start: int, stop: int) -> AsyncIterator[Reply]:
        with self._translating():
            client, span = self._client(), f"bytes={start}-{stop - 1}"
            answer = await client._call_s3(
                "get_object", client.req_kw, Bucket=self.name, Key=key, Range=span
            )
            try:
                headers, body = answer["ResponseMetadata"]["HTTPHeaders"], answer["Body"]
                yield reply(headers, answer.get("ETag", "").strip('"'), body.iter_chunks(1 << 20))
            finally:
                answer["Body"].close()

    async def children(self, key: str) -> Children | None:
        found: Children = {}, set()
        prefix = f"{key}/".lstrip("/")
        more: dict[str, Any] = {}
        while True:
            page = await self.call("list_objects_v2", key, Prefix=prefix, Delimiter="/", **more)
            for item in page.get("Contents", ()):
                if name := item["Key"].removeprefix(prefix):  # else a console's mark for a folder
                    found[0][name] = Entry(item["Size"], item.get("ETag", "").strip('"'))
            for item in page.get("CommonPrefixes", ()):
                found[1].add(item["Prefix"].removeprefix(prefix).removesuffix("/"))
            if not page.get("IsTruncated"):
                return found if any(found) or not key else None
            more = {"ContinuationToken": page["NextContinuationToken"]}

    def why_absent(self, key: str) -> str:
        return "there is no such bucket, object or prefix (404); check the URL and the endpoint"

    async def remove(self, key: str) -> None:
        await self.call("delete_object", key, Key=key)

    async def copy(self, origin: str, key: str) -> None:
        async def attempt() -> None:
            with self._translating():
                await self._client(_SLOW)._cp_file(f"{self.name}/{origin}", f"{self.name}/{key}")

        await self.request(key, attempt)

    @contextmanager
    def uploading(self, key: str, size: int) -> Iterator[Upload]:
        upload = _Multipart(self, key, max(PART_BYTES, size // (_MOST_PARTS - 100)))
        try:
            yield upload
            upload.complete()
        except BaseException:
            upload.abort()
            raise


class _Multipart:
    """Parts are sent side by side while the next is filled."""

    def __init__(self, bucket: S3, key: str, part_bytes: int) -> None:
        self._bucket, self._key, self._part_bytes = bucket, key, part_bytes
        self._buffer = io.BytesIO()
        self._upload: dict[str, Any] = {}
        self._sending: deque[Future[Any]] = deque()
        self._sent: list[dict[str, Any]] = []

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._bucket.call(method, self._key, Key=self._key, **self._upload, **arguments)

    def write(self, data: memoryview) -> None:
        while len(data):
            if self._buffer.tell() == self._part_bytes:
                self._send()
            room = self._part_bytes - self._buffer.tell()
            self._buffer.write(data[:room])
            data = data[room:]

    def _send(self) -> None:
        if not self._upload:
            self._upload = {"UploadId": finish(self._call("create_multipart_upload"))["UploadId"]}
        number = len(self._sent) + len(self._sending) + 1
        self._sending.append(
            start(self._call("upload_part", PartNumber=number, Body=self._buffer.getvalue()))
        )
        self._buffer = io.BytesIO()
        self._await(_UPLOADING_BYTES // self._part_bytes - 1)

    def _await(self, left: int) -> None:
        while len(self._sending) > max(0, left):
            etag = self._sending[0].result()["ETag"]
            self._sent.append({"PartNumber": len(self._sent) + 1, "ETag": etag})
            self._sending.popleft()

    def complete(self) -> None:
        if not self._upload:
            finish(self._call("put_object", Body=self._buffer.getvalue()))
            return
        self._send()
        self._await(0)
        parts = {"Parts": self._sent}
        finish(self._call("complete_multipart_upload", slowness=_SLOW, MultipartUpload=parts))

    def abort(self) -> None:
        for part in self._sending:
            part.cancel()
        if self._upload:
            with suppress(QtoolError):
                wait([start(self._call("abort_multipart_upload"))], faults.timeout())
