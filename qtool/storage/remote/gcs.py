"""`gs://`, through Google Cloud Storage's JSON API."""

import asyncio
import base64
import hashlib
import json
import re
from collections.abc import Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlencode

from yarl import URL

from qtool.errors import QtoolError
from qtool.jsontext import Json
from qtool.storage.location import RemoteStat, Url
from qtool.storage.remote import faults, google_login
from qtool.storage.remote.bucket import COPY_PATIENCE, Bucket, Upload, split_bucket_url
from qtool.storage.remote.faults import RequestRefused, TransientFault
from qtool.storage.remote.loop import finish, start, uninterrupted
from qtool.storage.remote.web import WebStore, json_of, redirect_target

#: Each but the last must be a multiple of 256 KiB.
PART_BYTES = 16 << 20
_INCOMPLETE = 308
_UPLOAD_CANCELLED = 499
_JSON_BODY = {"Content-Type": "application/json"}


def parse(text: str) -> Url:
    name, key = split_bucket_url(text)
    return Url(GcsBucket(name, key), key)


class GcsBucket(WebStore, Bucket):
    login_advice = google_login.ADVICE

    def __init__(self, name: str, named_key: str) -> None:
        self._login = google_login.GoogleLogin(f"gs://{name}")
        self._endpoint = self._login.endpoint
        super().__init__(f"gs://{name}", self._endpoint, (name, named_key))
        self.named_key = named_key

    def credentials(self) -> dict[str, str]:
        return self._login.headers()

    def _object_path(self, key: str) -> str:
        return f"b/{quote(self.name)}/o/{quote(key, safe='')}"

    def address(self, key: str) -> str:
        return f"{self._endpoint}/download/storage/v1/{self._object_path(key)}?alt=media"

    def _api(self, path: str, **query: str) -> URL:
        return URL(f"{self._endpoint}/{path}?{urlencode(query)}".rstrip("?"), encoded=True)

    def upload_url(self, **query: str) -> URL:
        return self._api(f"upload/storage/v1/b/{quote(self.name)}/o", **query)

    def version(self, headers: Mapping[str, str]) -> str:
        return headers.get("x-goog-generation", "")

    async def _post(self, key: str, url: URL, body: bytes, proof: str, **options: Any) -> Json:
        """The JSON answer, which counts only if it has the field `proof`."""

        async def send() -> Json:
            async with self.send("POST", url, body=body, **options) as response:
                return _having(await json_of(response), proof)

        return await self.request(key, lambda: uninterrupted(send()))

    async def list_objects(self, key: str) -> tuple[dict[str, RemoteStat], set[str]]:
        objects, folders = {}, set()
        prefix = f"{key}/" if key else ""
        query = {"prefix": prefix, "delimiter": "/"}
        while True:
            url = self._api(f"storage/v1/b/{quote(self.name)}/o", **query)
            page = (await self.get_json(key, str(url))).document
            for item in page.get("items", ()):
                if name := item["name"].removeprefix(prefix):  # else a console's mark for a folder
                    objects[name] = RemoteStat(int(item["size"]), str(item["generation"]))
            for name in page.get("prefixes", ()):
                folders.add(name.removeprefix(prefix).removesuffix("/"))
            if "nextPageToken" not in page:
                return objects, folders
            query["pageToken"] = page["nextPageToken"]

    def start_upload(self, key: str, size: int) -> Upload:
        return _ResumableUpload(self, key)

    async def put(self, key: str, data: bytes, if_version: str) -> bool:
        url = self.upload_url(uploadType="media", name=key, ifGenerationMatch=if_version or "0")
        try:
            await self._post(key, url, data, proof="generation")
        except RequestRefused as refusal:
            if refusal.status == 412:
                return False
            raise
        return True

    async def remove(self, key: str, **condition: str) -> None:
        async def send() -> None:
            url = self._api(f"storage/v1/{self._object_path(key)}", **condition)
            async with self.send("DELETE", url, accepted=(200, 204, 404)):
                pass

        await self.request(key, lambda: uninterrupted(send()))

    async def copy(self, origin: str, key: str, size: int) -> None:
        """A large copy takes several requests, each of which goes on from the last."""
        path = f"storage/v1/{self._object_path(origin)}/rewriteTo/{self._object_path(key)}"
        query: dict[str, str] = {}
        while True:
            url = self._api(path, **query)
            answer = await self._post(key, url, b"", proof="done", patience=COPY_PATIENCE)
            if answer["done"] or "rewriteToken" not in answer:
                break
            query = {"rewriteToken": answer["rewriteToken"]}
        if not answer["done"] or int(answer.get("resource", {}).get("size", size)) != size:
            raise QtoolError("io", "the store's copy of it is not whole", self.label(key))


def _having(answer: Any, field: str) -> Json:
    if not isinstance(answer, dict) or field not in answer:
        raise TransientFault("the server's answer is empty")
    return answer


class _ResumableUpload:
    """One part is sent while the next is filled. After a fault, the server says what it has."""

    def __init__(self, bucket: GcsBucket, key: str) -> None:
        self._bucket, self._key = bucket, key
        self._session: URL | None = None
        self._buffer = bytearray()
        self._sending: Future[Json | None] | None = None
        self._size = 0  # of the parts that have been handed over for sending
        self._md5 = hashlib.md5(usedforsecurity=False)

    def write(self, data: memoryview) -> None:
        while len(data):
            if len(self._buffer) == PART_BYTES:
                self._start_sending(is_last=False)
            room = PART_BYTES - len(self._buffer)
            self._buffer += data[:room]
            data = data[room:]

    def _start_sending(self, is_last: bool) -> "Future[Json | None]":
        if self._sending:
            self._sending.result()
        part, self._buffer = bytes(self._buffer), bytearray()
        self._sending = start(self._send_part(part, self._size, is_last))
        self._size += len(part)
        return self._sending

    def complete(self) -> None:
        stored = self._start_sending(is_last=True).result() or {}
        digest = self._digest()
        if int(stored["size"]) != self._size or stored.get("md5Hash", digest) != digest:
            # Google refuses such an upload itself, given its hash. Another server may not.
            generation = str(stored.get("generation", 0))
            with suppress(QtoolError):
                finish(self._bucket.remove(self._key, ifGenerationMatch=generation))
            message = "the object that the store made has another size or hash than what was sent"
            raise QtoolError("io", message, self._bucket.label(self._key))

    def _digest(self) -> str:
        return base64.b64encode(self._md5.digest()).decode()

    async def _open_session(self) -> URL:
        url, about = self._bucket.upload_url(uploadType="resumable"), {"name": self._key}
        body = json.dumps(about).encode()
        async with self._bucket.send("POST", url, _JSON_BODY, body=body) as response:
            if "location" not in response.headers:
                raise TransientFault("the server's answer is empty")
            return redirect_target(response)

    async def _send_part(self, part: bytes, offset: int, is_last: bool) -> Json | None:
        """For the last part, the description of the object that was made."""
        await asyncio.to_thread(self._md5.update, part)
        session = self._session or await self._bucket.request(self._key, self._open_session)
        self._session = session
        stop = offset + len(part)
        is_retry = False

        async def put(data: bytes, headers: dict[str, str]) -> Json | int:
            """The object if it is finished, and else how many of its bytes the server has."""
            accepted = (200, 201, _INCOMPLETE)
            request = self._bucket.send("PUT", session, headers, body=data, accepted=accepted)
            async with request as response:
                if response.status == _INCOMPLETE:
                    last_byte = re.fullmatch(r"bytes=0-(\d+)", response.headers.get("range", ""))
                    return int(last_byte[1]) + 1 if last_byte else 0
                if not is_last:
                    raise TransientFault("the server ended the upload early")
                return _having(await json_of(response), "size")

        async def attempt() -> Json | None:
            nonlocal is_retry
            must_ask, is_retry = is_retry, True
            state = await put(b"", {"Content-Range": "bytes */*"}) if must_ask else offset
            while isinstance(state, int):
                if not offset <= (received := state) <= stop:
                    raise QtoolError("io", "the store has lost part of the upload")
                if received == stop and not is_last:
                    return None
                span = f"{received}-{stop - 1}" if received < stop else "*"
                headers = {"Content-Range": f"bytes {span}/{stop if is_last else '*'}"}
                if is_last:
                    headers["X-Goog-Hash"] = f"md5={self._digest()}"
                state = await put(part[received - offset :], headers)
                if state == received:
                    raise TransientFault("the server takes no more of the upload")
            return state

        try:
            return await self._bucket.request(self._key, attempt)
        except RequestRefused as refusal:
            if refusal.status not in (400, 404, 410):
                raise
            why = "it arrived damaged" if refusal.status == 400 else "it has expired"
            message = f"the store refused the upload ({refusal.status}), perhaps as {why}"
            raise QtoolError("io", message, self._bucket.label(self._key)) from None

    def abort(self) -> None:
        if self._sending:
            self._sending.cancel()
        if self._session:
            wait([start(self._cancel(self._session))], faults.timeout())

    async def _cancel(self, session: URL) -> None:
        """One attempt will do: an unfinished upload is not billed, and expires in a week."""
        async with self._bucket.send("DELETE", session, accepted=(204, _UPLOAD_CANCELLED)):
            pass
