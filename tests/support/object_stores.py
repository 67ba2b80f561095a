"""Object stores for the tests: SeaweedFS for S3, and a stand-in for Google Cloud Storage."""

import json
import re
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from tests.support.small_checkpoints import snapshot

KEY, SECRET = "test-key", "test-secret"


class Place(NamedTuple):
    """A prefix in a bucket, and ways to reach it that do not go through qtool."""

    url: str
    put: Any
    contents: Any
    client: Any = None

    def upload(self, folder, name):
        for key, data in files_of(folder).items():
            self.put(f"{name}/{key}", data)
        return f"{self.url}/{name}"

    def under(self, name):
        pairs = self.contents().items()
        return {k.removeprefix(f"{name}/"): v for k, v in pairs if k.startswith(f"{name}/")}


def files_of(folder):
    return {name: data for name, data in snapshot(folder).items() if data is not None}


@contextmanager
def seaweed(program, folder):
    """The address of a server that listens only on the loopback address."""
    services = [
        f"{name}.port{end}" for name in ("s3", "master", "volume", "filer") for end in ("", ".grpc")
    ]
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in services]
        ports = [each.getsockname()[1] for each in sockets]
    identities = [
        {
            "name": "t",
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin"],
        },
        {"name": "anonymous", "actions": ["Read:public", "List:public"]},
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    command = [
        *(program, "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"),
        *(f"-s3.config={folder}/s3.json", "-master.telemetry=false", "-master.peers=none"),
        *("-volume.max=500", "-master.volumeSizeLimitMB=256", "-volume.minFreeSpace=0"),
        *(f"-{service}={port}" for service, port in zip(services, ports, strict=True)),
    ]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
    try:
        deadline = time.monotonic() + 120
        while not _listens(ports[0]):
            assert process.poll() is None and time.monotonic() < deadline, folder / "log"
            time.sleep(0.2)
        yield f"http://127.0.0.1:{ports[0]}"
    finally:
        process.kill()
        process.wait()


def _listens(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


class Google:
    """As much of the JSON API as qtool and gcsfs use, over a server's folder of buckets."""

    def __init__(self, folder):
        self.folder, self.uploads = folder, {}

    def about(self, bucket, key):
        seen = (self.folder / bucket / key).stat()
        return {"name": key, "size": str(seen.st_size), "generation": str(seen.st_mtime_ns)}

    def put(self, bucket, key, data):
        (self.folder / bucket / key).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / bucket / key).write_bytes(data)
        return self.about(bucket, key)

    def __call__(self, handler):
        def answer(document):
            return handler.answer(200, json.dumps(document).encode())

        query = dict(parse_qsl(handler.query))
        api, bucket, key = re.fullmatch(r"(\w+)/.*?b/(\w+)/o/?(.*)", handler.name).groups()
        path = self.folder / bucket / key
        if api == "upload":
            return self.upload(handler, bucket, query, answer)
        if "/rewriteTo/" in key:
            origin, target = re.split(r"/rewriteTo/b/\w+/o/", key)
            self.put(bucket, target, (self.folder / bucket / origin).read_bytes())
            return answer({"done": True})
        if not key:
            return answer(self.listing(bucket, query))
        if not path.is_file():
            return handler.answer(404)
        if handler.command == "DELETE":
            path.unlink()
            return handler.answer(204)
        return handler.send_path(path, X_Goog_Generation=self.about(bucket, key)["generation"])

    def listing(self, bucket, query):
        root, prefix = self.folder / bucket, query.get("prefix", "")
        keys = [p.relative_to(root).as_posix() for p in root.rglob("*") if p.is_file()]
        names = sorted(
            {re.match("[^/]*/?", k[len(prefix) :])[0] for k in keys if k.startswith(prefix)}
        )
        start = int(query.get("pageToken", 0))
        page = [prefix + name for name in names[start : start + 3]]
        return {
            "items": [self.about(bucket, key) for key in page if not key.endswith("/")],
            "prefixes": [key for key in page if key.endswith("/")],
        } | ({"nextPageToken": str(start + 3)} if start + 3 < len(names) else {})

    def upload(self, handler, bucket, query, answer):
        if query.get("uploadType") == "resumable":
            self.uploads[number := str(len(self.uploads))] = json.loads(handler.body)["name"], []
            place = f"{handler.server.url}/upload/storage/v1/b/{bucket}/o?upload_id={number}"
            return handler.answer(200, Location=place)
        key, parts = self.uploads[query["upload_id"]]
        if handler.command == "DELETE":
            return handler.answer(204)
        parts.append(handler.body)
        if handler.headers["Content-Range"].endswith("/*"):
            return handler.answer(308, Range=f"bytes=0-{sum(map(len, parts)) - 1}")
        return answer(self.put(bucket, key, b"".join(parts)))
