"""`s3://`, and what speaks its protocol at `AWS_ENDPOINT_URL`.

s3fs finds the settings and makes the client. The requests are S3's own, through aiobotocore.
"""

import io
import os
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cache
from typing import Any

import aiohttp
from botocore import exceptions as boto
from botocore.parsers import ResponseParserError
from s3fs import S3FileSystem

from qtool.errors import QtoolError
from qtool.storage.location import RemoteStat, Url
from qtool.storage.remote import faults
from qtool.storage.remote.bucket import COPY_PATIENCE, Bucket, Upload, split_bucket_url
from qtool.storage.remote.faults import RequestRefused, StatusError, TransientFault
from qtool.storage.remote.loop import each, finish, start, uninterrupted
from qtool.storage.remote.replies import Reply, parse_reply, range_header

Answer = dict[str, Any]

PART_BYTES = 8 << 20
#: A larger object is copied in parts of this size, each of which is retried by itself.
COPY_PART_BYTES = 128 << 20
_MAX_PARTS = 9_900  # S3 allows 10,000, and a size may be a little underestimated
_UPLOADING_BYTES = 24 << 20
_PARTS_COPIED_AT_ONCE = 4
#: Metadata by which an upload knows its object, if the answer to its completion is lost.
_MARK = "qtool-upload"
#: The field without which an answer of 200 proves nothing. S3 sends that status before it starts
#: on a long request, so a broken connection can leave an empty body under it.
_PROOF: dict[str, Callable[[Answer], object]] = {
    "put_object": lambda answer: answer.get("ETag"),
    "upload_part": lambda answer: answer.get("ETag"),
    "create_multipart_upload": lambda answer: answer.get("UploadId"),
    "complete_multipart_upload": lambda answer: answer.get("ETag"),
    "copy_object": lambda answer: answer.get("CopyObjectResult", {}).get("ETag"),
    "upload_part_copy": lambda answer: answer.get("CopyPartResult", {}).get("ETag"),
    "list_objects_v2": lambda answer: answer.keys() & {"IsTruncated", "KeyCount", "Contents"},
}
_STATUS_OF_CODE = {
    "RequestTimeout": 408,
    "ConditionalRequestConflict": 503,  # which AWS says to repeat
    "BadDigest": 503,  # the data was damaged on its way
    "XAmzContentSHA256Mismatch": 503,
    "ExpiredToken": 403,
    "InvalidToken": 403,
}


def parse(text: str) -> Url:
    name, key = split_bucket_url(text)
    return Url(S3Bucket(name, key), key)


@cache
def _filesystem(seconds: float, is_anonymous: bool, *cache_key: object) -> S3FileSystem:
    """botocore does not retry, so that all waiting is ours and is bounded."""
    config = {
        "connect_timeout": seconds,
        "read_timeout": seconds,
        "max_pool_connections": 64,
        "retries": {"total_max_attempts": 1},
    }
    options = {"anon": True} if is_anonymous else {}
    return S3FileSystem(config_kwargs=config, skip_instance_cache=True, **options)


class S3Bucket(Bucket):
    login_advice = "give credentials that allow this, as in AWS_PROFILE or AWS_ACCESS_KEY_ID"

    def __init__(self, name: str, named_key: str) -> None:
        super().__init__(f"s3://{name}", (name, named_key))
        self.named_key = named_key
        self._is_anonymous = False

    def why_absent(self, key: str) -> str:
        return "there is no such bucket, object or prefix (404); check the URL and the endpoint"

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except boto.ClientError as error:
            about = error.response["ResponseMetadata"]
            code = error.response.get("Error", {}).get("Code", "")
            status = _STATUS_OF_CODE.get(code, about["HTTPStatusCode"])
            if status == 200:  # a failure after the status was sent
                status = 500
            raise StatusError(status, about["HTTPHeaders"], code) from None
        except boto.NoCredentialsError:  # a public bucket needs none
            self._is_anonymous = True
            raise TransientFault("there are no credentials") from None
        except (boto.ReadTimeoutError, boto.ConnectTimeoutError, TimeoutError):
            raise TimeoutError from None
        except boto.ConnectionError:
            raise TransientFault("the server cannot be reached") from None
        except (boto.HTTPClientError, boto.IncompleteReadError, aiohttp.ClientError):
            raise TransientFault("the connection failed") from None
        except ResponseParserError:
            raise TransientFault("the server's answer is not XML") from None
        except boto.BotoCoreError as error:
            message = f"check the bucket's name and AWS's settings ({type(error).__name__})"
            raise QtoolError("io", message, self.root) from None

    async def _send(self, method: str, patience: int = 1, **arguments: Any) -> Answer:
        """Make one request, with those of s3fs's settings that apply, such as an encryption key."""
        settings = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
        seconds = faults.timeout() * patience
        filesystem = _filesystem(seconds, self._is_anonymous, os.getpid(), *settings)
        client = await filesystem.set_session()
        model = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[method])
        extras = filesystem.s3_additional_kwargs | filesystem.req_kw
        extras = {name: extras[name] for name in extras if name in model.input_shape.members}
        answer: Answer = await getattr(client, method)(Bucket=self.name, **extras | arguments)
        return answer

    async def call(
        self, method: str, key: str, *, patience: int = 1, body: bytes | None = None, **more: Any
    ) -> Answer:
        """One of S3's operations, retried. `key` is what messages name."""

        async def attempt() -> Answer:
            arguments = more if body is None else more | {"Body": io.BytesIO(body)}
            with self._translating_errors():
                answer = await uninterrupted(self._send(method, patience, **arguments))
            if method in _PROOF and not _PROOF[method](answer):
                raise TransientFault("the server's answer is empty")
            return answer

        return await self.request(key, attempt)

    @asynccontextmanager
    async def get(self, key: str, span: range | None) -> AsyncIterator[Reply]:
        with self._translating_errors():
            wanted: Answer = {"Range": range_header(span)} if span else {}
            answer = await self._send("get_object", Key=key, **wanted)
            try:
                headers = answer["ResponseMetadata"]["HTTPHeaders"]
                yield parse_reply(headers, answer["Body"].iter_chunks(1 << 20), _etag(answer))
            finally:
                answer["Body"].close()

    async def list_objects(self, key: str) -> tuple[dict[str, RemoteStat], set[str]]:
        objects, folders = {}, set()
        prefix = f"{key}/" if key else ""
        query: Answer = {"Prefix": prefix, "Delimiter": "/"}
        while True:
            page = await self.call("list_objects_v2", key, **query)
            for item in page.get("Contents", ()):
                if name := item["Key"].removeprefix(prefix):  # else a console's mark for a folder
                    objects[name] = RemoteStat(item["Size"], _etag(item))
            for item in page.get("CommonPrefixes", ()):
                folders.add(item["Prefix"].removeprefix(prefix).removesuffix("/"))
            if not page.get("IsTruncated"):
                return objects, folders
            query["ContinuationToken"] = page["NextContinuationToken"]

    def start_upload(self, key: str, size: int) -> Upload:
        return _PartUpload(self, key, max(PART_BYTES, size // _MAX_PARTS))

    async def put(self, key: str, data: bytes, if_version: str) -> bool:
        condition: Answer = {"IfMatch": f'"{if_version}"'} if if_version else {"IfNoneMatch": "*"}
        try:
            await self.call("put_object", key, body=data, Key=key, **condition)
        except RequestRefused as refusal:
            if refusal.status == 412 or (refusal.status == 404 and if_version):
                return False
            if refusal.status != 501:
                raise
            # The server has no conditional writes. Callers also read before and after they write.
            await self.call("put_object", key, body=data, Key=key)
        return True

    async def remove(self, key: str) -> None:
        await self.call("delete_object", key, Key=key)

    async def copy(self, origin: str, key: str, size: int) -> None:
        source = {"Bucket": self.name, "Key": origin}
        if size <= COPY_PART_BYTES:
            await self.call("copy_object", key, patience=COPY_PATIENCE, Key=key, CopySource=source)
            return
        part_bytes = max(COPY_PART_BYTES, size // _MAX_PARTS)
        multipart = _Multipart(self, key)

        async def copy_part(start: int) -> str:
            answer = await multipart.call(
                "upload_part_copy",
                patience=COPY_PATIENCE,
                PartNumber=start // part_bytes + 1,
                CopySource=source,
                CopySourceRange=range_header(range(start, min(start + part_bytes, size))),
            )
            return str(answer["CopyPartResult"]["ETag"])

        try:
            await uninterrupted(multipart.create())
            etags = await each(copy_part, range(0, size, part_bytes), _PARTS_COPIED_AT_ONCE)
            await multipart.complete(etags, size)
        except BaseException:
            await uninterrupted(multipart.abort())
            raise

    async def abort_uploads(self, prefix: str, keys: set[str] | None = None) -> None:
        """It takes a permission of its own, so a refusal is no fault."""
        with suppress(RequestRefused):
            page = await self.call("list_multipart_uploads", prefix, Prefix=prefix)
            for upload in page.get("Uploads", ()):
                key = upload["Key"]
                if key.startswith(prefix) and (keys is None or key in keys):
                    await _Multipart(self, key, upload["UploadId"]).abort()


def _etag(about: Answer) -> str:
    return str(about.get("ETag", "")).strip('"')


class _Multipart:
    """One multipart upload, whose parts are sent or copied."""

    def __init__(self, bucket: S3Bucket, key: str, upload_id: str = "") -> None:
        self._bucket, self._key = bucket, key
        self.upload_id = upload_id
        self._mark = os.urandom(16).hex()

    async def create(self) -> None:
        answer = await self._bucket.call(
            "create_multipart_upload", self._key, Key=self._key, Metadata={_MARK: self._mark}
        )
        self.upload_id = answer["UploadId"]

    async def call(self, method: str, **arguments: Any) -> Answer:
        key = self._key
        arguments |= {"Key": key, "UploadId": self.upload_id}
        try:
            return await self._bucket.call(method, key, **arguments)
        except RequestRefused as refusal:
            if refusal.status != 404:
                raise
            message = "the store no longer has this upload, or what was being copied (404)"
            raise QtoolError("io", message, self._bucket.label(key)) from None

    async def complete(self, etags: list[str], size: int) -> None:
        """After a lost answer the retry finds no such upload, so the object itself must tell."""
        parts = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(etags, 1)]
        try:
            await self.call(
                "complete_multipart_upload",
                patience=COPY_PATIENCE,
                MultipartUpload={"Parts": parts},
            )
        except QtoolError:
            if not await self._has_appeared(size):
                raise

    async def _has_appeared(self, size: int) -> bool:
        with suppress(QtoolError):
            about = await self._bucket.call("head_object", self._key, Key=self._key)
            metadata = {name.lower(): value for name, value in about.get("Metadata", {}).items()}
            return metadata.get(_MARK) == self._mark and about.get("ContentLength") == size
        return False

    async def abort(self) -> None:
        if self.upload_id:
            with suppress(QtoolError):
                await self.call("abort_multipart_upload")


class _PartUpload:
    """Parts are sent side by side while the next is filled. One part alone is a plain PUT."""

    def __init__(self, bucket: S3Bucket, key: str, part_bytes: int) -> None:
        self._bucket, self._key, self._part_bytes = bucket, key, part_bytes
        self._multipart = _Multipart(bucket, key)
        self._buffer = io.BytesIO()
        self._size = 0
        self._sending: deque[Future[Answer]] = deque()
        self._etags: list[str] = []  # of the parts that have arrived

    def write(self, data: memoryview) -> None:
        self._size += len(data)
        while len(data):
            if self._buffer.tell() == self._part_bytes:
                self._send_part()
            room = self._part_bytes - self._buffer.tell()
            self._buffer.write(data[:room])
            data = data[room:]

    def _send_part(self) -> None:
        if not self._multipart.upload_id:
            finish(self._multipart.create())
        number = len(self._etags) + len(self._sending) + 1
        data, self._buffer = self._buffer.getvalue(), io.BytesIO()
        request = self._multipart.call("upload_part", PartNumber=number, body=data)
        self._sending.append(start(request))
        self._wait_for_parts(leaving=_UPLOADING_BYTES // self._part_bytes - 1)

    def _wait_for_parts(self, leaving: int) -> None:
        while len(self._sending) > max(0, leaving):
            self._etags.append(self._sending[0].result()["ETag"])
            self._sending.popleft()

    def complete(self) -> None:
        if not self._multipart.upload_id:
            data = self._buffer.getvalue()
            finish(self._bucket.call("put_object", self._key, body=data, Key=self._key))
            return
        self._send_part()
        self._wait_for_parts(leaving=0)
        finish(self._multipart.complete(self._etags, self._size))

    def abort(self) -> None:
        for part in self._sending:
            part.cancel()
        wait([start(self._multipart.abort())], faults.timeout())
