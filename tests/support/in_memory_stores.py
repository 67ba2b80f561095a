"""Stand-ins for S3 and Google Cloud Storage, to put behind an `object_stores.Gate`."""

import base64
import gzip
import hashlib
import itertools
import json
import re
import threading
import time
from dataclasses import dataclass, field
from email.utils import formatdate
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

from tests.support.object_stores import Answer


@dataclass
class StoredObject:
    data: bytes
    generation: int = 0
    written: float = field(default_factory=time.time)
    headers: dict = field(default_factory=dict)

    @property
    def etag(self):
        return f'"{hashlib.md5(self.data).hexdigest()}"'


@dataclass
class PendingUpload:
    key: str
    headers: dict = field(default_factory=dict)
    parts: dict = field(default_factory=dict)
    result: Answer | None = None

    @property
    def data(self):
        return b"".join(self.parts[number] for number in sorted(self.parts))


class InMemoryStore:
    """One bucket, whose listings come three names to a page."""

    def __init__(self):
        self.objects, self.uploads = {}, {}
        self.numbers, self.lock = itertools.count(1), threading.RLock()

    def __call__(self, handler):
        with self.lock:
            return self.answer(handler, dict(parse_qsl(handler.query, keep_blank_values=True)))

    def put(self, key, data, **headers):
        with self.lock:
            self.objects[key] = StoredObject(data, next(self.numbers), headers=headers)
            return self.objects[key]

    def contents(self, prefix):
        with self.lock:
            pairs = self.objects.items()
            return {k.removeprefix(prefix): o.data for k, o in pairs if k.startswith(prefix)}

    def page(self, prefix, after):
        """The keys of objects, those of folders, and the token for the next page."""
        names = {prefix + re.match("[^/]*/?", name)[0] for name in self.contents(prefix)}
        keys = sorted(name for name in names if name > after)
        folders = [key for key in keys[:3] if key.endswith("/") and key != prefix]
        return [key for key in keys[:3] if key not in folders], folders, keys[3:] and keys[2]

    def download(self, stored, span, **headers):
        headers |= stored.headers | {"Last_Modified": formatdate(stored.written, usegmt=True)}
        if not span:
            return Answer(200, stored.data, headers)
        start, stop = span[0], min(span[1], len(stored.data))
        if start >= stop:
            return Answer(416)
        headers["Content_Range"] = f"bytes {start}-{stop - 1}/{len(stored.data)}"
        return Answer(206, stored.data[start:stop], headers)


class Amazon(InMemoryStore):
    """As much of S3 as qtool uses. The same tests run against SeaweedFS, when slow ones do."""

    def answer(self, handler, query):
        key, method = handler.name.partition("/")[2], handler.command
        metadata = {n: v for n, v in handler.headers.items() if n.lower().startswith("x-amz-meta")}
        if not key:
            return self.listing(query)
        if "uploads" in query:
            self.uploads[number := str(next(self.numbers))] = PendingUpload(key, metadata)
            return _xml("InitiateMultipartUploadResult", _tags(UploadId=number))
        data, is_copy = handler.body, "x-amz-copy-source" in handler.headers
        if is_copy:
            origin = unquote(handler.headers["x-amz-copy-source"]).lstrip("/").partition("/")[2]
            if origin not in self.objects:
                return _xml("Error", _tags(Code="NoSuchKey"), 404)
            data = self.objects[origin].data
            if span := re.findall(r"\d+", handler.headers.get("x-amz-copy-source-range", "")):
                data = data[int(span[0]) : int(span[1]) + 1]
        if "uploadId" in query:
            return self.multipart(method, query, data, is_copy)
        stored = self.objects.get(key)
        if method == "DELETE":
            self.objects.pop(key, None)
            return Answer(204)
        if method != "PUT":
            return self.download(stored, handler.span, ETag=stored.etag) if stored else Answer(404)
        wanted = handler.headers["If-Match"]
        if wanted and not stored:
            return Answer(404)
        if stored and (handler.headers["If-None-Match"] or wanted not in (None, stored.etag)):
            return _xml("Error", _tags(Code="PreconditionFailed"), 412)
        etag = self.put(key, data, **metadata).etag
        return _written(etag, "CopyObjectResult" if is_copy else None)

    def multipart(self, method, query, data, is_copy):
        if not (upload := self.uploads.get(query["uploadId"])):
            return _xml("Error", _tags(Code="NoSuchUpload"), 404)
        if method == "PUT":
            upload.parts[int(query["partNumber"])] = data
            etag = StoredObject(data).etag
            return _written(etag, "CopyPartResult" if is_copy else None)
        del self.uploads[query["uploadId"]]
        if method == "DELETE":
            return Answer(204)
        stored = self.put(upload.key, upload.data, **upload.headers)
        return _xml("CompleteMultipartUploadResult", _tags(ETag=stored.etag))

    def listing(self, query):
        if "uploads" in query:
            uploads = [_tags(Key=u.key, UploadId=number) for number, u in self.uploads.items()]
            return _xml(
                "ListMultipartUploadsResult", "".join(f"<Upload>{u}</Upload>" for u in uploads)
            )
        keys, folders, token = self.page(query["prefix"], query.get("continuation-token", ""))
        text = _tags(IsTruncated=str(bool(token)).lower(), NextContinuationToken=token or "")
        for key in keys:
            about = _tags(Key=key, Size=len(self.objects[key].data), ETag=self.objects[key].etag)
            text += f"<Contents>{about}</Contents>"
        text += "".join(f"<CommonPrefixes>{_tags(Prefix=key)}</CommonPrefixes>" for key in folders)
        return _xml("ListBucketResult", text)


def _tags(**fields):
    return "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in fields.items())


def _xml(root, text, status=200):
    return Answer(status, f"<{root}>{text}</{root}>".encode())


def _written(etag, root):
    return _xml(root, _tags(ETag=etag)) if root else Answer(200, b"", {"ETag": etag})


def _json(document):
    return Answer(200, json.dumps(document).encode())


def _md5(data):
    return base64.b64encode(hashlib.md5(data).digest()).decode()


class Google(InMemoryStore):
    """As much of Google Cloud Storage's JSON API as qtool uses."""

    checks_hashes = True

    def about(self, key):
        stored = self.objects[key]
        size, generation = str(len(stored.data)), str(stored.generation)
        return {"name": key, "size": size, "generation": generation, "md5Hash": _md5(stored.data)}

    def answer(self, handler, query):
        api, key = re.fullmatch(r"(\w+)/.*?b/\w+/o/?(.*)", handler.name).groups()
        stored = self.objects.get(query.get("name", key))
        if query.get("ifGenerationMatch") not in (None, str(stored.generation if stored else 0)):
            return Answer(412)
        if api == "upload":
            return self.upload(handler, query)
        if "/rewriteTo/" in key:
            origin, target = re.split(r"/rewriteTo/b/\w+/o/", key)
            if origin not in self.objects:
                return Answer(404)
            if len(self.objects[origin].data) > 1 << 20 and "rewriteToken" not in query:
                return _json({"done": False, "rewriteToken": "more"})
            self.put(target, self.objects[origin].data)
            return _json({"done": True, "resource": self.about(target)})
        if not key:
            keys, folders, token = self.page(query["prefix"], query.get("pageToken", ""))
            page = {"items": list(map(self.about, keys)), "prefixes": folders}
            return _json(page | ({"nextPageToken": token} if token else {}))
        if not stored:
            return Answer(404)
        if handler.command == "DELETE":
            del self.objects[key]
            return Answer(204)
        headers = {"X_Goog_Generation": stored.generation}
        if stored.headers == {"Content_Encoding": "gzip"}:  # it is transcoded, and ranges ignored
            headers["X_Goog_Stored_Content_Encoding"] = "gzip"
            return Answer(200, gzip.decompress(stored.data), headers)
        return self.download(stored, handler.span, **headers)

    def upload(self, handler, query):
        if query.get("uploadType") == "media":
            self.put(query["name"], handler.body)
            return _json(self.about(query["name"]))
        if query.get("uploadType") == "resumable":
            number = str(next(self.numbers))
            self.uploads[number] = PendingUpload(json.loads(handler.body)["name"])
            place = f"{handler.server.url}/{handler.name}?upload_id={number}"
            return Answer(200, b"", {"Location": place})
        upload = self.uploads[query["upload_id"]]
        if handler.command == "DELETE" or upload.result:
            return upload.result or Answer(499)
        start, total = re.fullmatch(
            r"bytes (\d*)[^/]*/(.+)", handler.headers["Content-Range"]
        ).groups()
        if start:
            assert int(start) == len(upload.data)
            upload.parts[int(start)] = handler.body
        if total != str(size := len(upload.data)):
            return Answer(308, b"", {"Range": f"bytes=0-{size - 1}"} if size else {})
        if self.checks_hashes and handler.headers["X-Goog-Hash"] not in (
            None,
            f"md5={_md5(upload.data)}",
        ):
            return Answer(400)
        self.put(upload.key, upload.data)
        upload.result = _json(self.about(upload.key))
        return upload.result
