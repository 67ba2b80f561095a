"""Object stores for the tests: SeaweedFS for S3, and a gate that makes any store misbehave."""

import http.client
import json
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
    billed_uploads: Any
    #: The `Gate` through which qtool reaches the store.
    gate: Any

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


class Answer(NamedTuple):
    status: int
    body: bytes = b""
    headers: dict | None = None


class Request(NamedTuple):
    """A request to either kind of store, by what it does: see `Gate.operation`."""

    operation: str
    key: str
    handler: Any

    @property
    def is_staged(self):
        return ".partial/" in self.key

    @property
    def origin(self):
        """What a copy is made from; empty for any other request."""
        origin, is_rewrite, _ = self.handler.name.partition("/rewriteTo/")
        return origin if is_rewrite else self.handler.headers.get("x-amz-copy-source", "")


class Gate:
    """Stands before a store. `fault(request)` may give an `Answer` in the store's place.

    It may also give `LOST` or `EMPTY`: the store then does as asked, and its answer goes missing.
    """

    LOST, EMPTY = "lost", "empty"

    def __init__(self, store):
        self.store, self.requests = store, []
        self.fault = lambda request: None

    def __call__(self, handler):
        self.requests.append(request := Request(*self.operation(handler), handler))
        fault = self.fault(request)
        status, body, headers = fault if isinstance(fault, Answer) else self.store(handler)
        if fault is self.LOST:
            return handler.hang_up()
        if fault is self.EMPTY:
            return handler.answer(200)
        return handler.answer(status, body, **(headers or {}))

    def operation(self, handler):
        query, name = dict(parse_qsl(handler.query, keep_blank_values=True)), handler.name
        is_google = "storage/v1/" in name
        key = query.get("name") or (name.rpartition("/o/") if is_google else name.partition("/"))[2]
        if handler.command in ("GET", "HEAD"):
            return "list" if "prefix" in query else "read", key
        if handler.command == "DELETE":
            return "abort" if query.keys() & {"uploadId", "upload_id"} else "delete", key
        if "/rewriteTo/" in name or "x-amz-copy-source" in handler.headers:
            return "copy", key
        if "upload_id" in query:
            is_last = not handler.headers["Content-Range"].endswith("/*")
            return "complete" if is_last else "part", self.store.uploads[query["upload_id"]].key
        if "uploads" in query or query.get("uploadType") == "resumable":
            return "begin", key
        if "uploadId" in query:
            return "part" if "partNumber" in query else "complete", key
        return "put", key


class Forwarder(NamedTuple):
    """Passes requests on to a server on the loopback address, with their signatures intact."""

    endpoint: str

    def __call__(self, handler):
        connection = http.client.HTTPConnection(self.endpoint.removeprefix("http://"))
        headers = {name: value for name, value in handler.headers.items() if name != "Expect"}
        connection.request(handler.command, handler.path, handler.body, headers)
        with connection.getresponse() as response:
            dropped = ("transfer-encoding", "connection", "date", "server")
            kept = {n: v for n, v in response.getheaders() if n.lower() not in dropped}
            answer = Answer(response.status, response.read(), kept)
        connection.close()
        return answer
