"""No test here may find the machine's credentials, or reach anything but its own servers."""

import itertools
import os
import shutil
import socket

import pytest

from tests.support.in_memory_stores import Amazon, Google
from tests.support.object_stores import KEY, SECRET, Forwarder, Gate, Place, seaweed
from tests.support.web_server import Server

PREFIXES = (f"case{number}" for number in itertools.count())
SETTINGS = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "NETRC": os.devnull,
}


@pytest.fixture(scope="package")
def nowhere():
    """A port of our own that refuses every connection."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture(autouse=True)
def isolated(monkeypatch, nowhere):
    pytest.importorskip("fsspec")
    pytest.importorskip("urllib3")
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in SETTINGS.items():
        monkeypatch.setenv(name, value)
    for name in ("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST"):
        monkeypatch.setenv(name, f"http://{nowhere}")
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
        monkeypatch.setenv(name, nowhere)
    monkeypatch.setattr("qtool.storage.remote.faults.FIRST_PAUSE", 0.001)


@pytest.fixture(autouse=True)
def only_local_servers(request, monkeypatch):
    """Stops, and reports, any look-up of or connection to another host. Peers use the real hub."""
    strays = []

    def guarded(function, host_of):
        def call(*arguments, **options):
            host = host_of(*arguments)
            if host not in ("127.0.0.1", "::1", "localhost", None):
                strays.append(host)
                raise OSError("tests may reach only their own servers")
            return function(*arguments, **options)

        return call

    if not request.node.get_closest_marker("peers"):
        connect = guarded(socket.socket.connect, lambda _, address: address[0])
        monkeypatch.setattr(socket.socket, "connect", connect)
        monkeypatch.setattr(socket, "getaddrinfo", guarded(socket.getaddrinfo, lambda h, *_: h))
    yield
    assert not strays


@pytest.fixture
def served(tmp_path):
    (tmp_path / "served").mkdir()
    return tmp_path / "served"


@pytest.fixture
def server(served):
    with Server(served) as running:
        yield running


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def small_spans(monkeypatch):
    """Files of a few megabytes then take many requests, and do not fit in what is held."""
    monkeypatch.setattr("qtool.storage.remote.ranges.SPAN_BYTES", 128 << 10)
    monkeypatch.setattr("qtool.arrays.boxes.PIECE", 16 << 10)
    monkeypatch.setattr("qtool.arrays.stored._PANEL_BYTES", 192 << 10)


@pytest.fixture(params=["FOR_THE_LINK", "FOR_THE_PROCESSORS"])
def either_window(request, monkeypatch):
    """Which of them a job gets depends on its speed, so a test must choose."""
    from qtool.storage.remote import pacing

    window = getattr(pacing, request.param)
    monkeypatch.setattr(pacing.Pacing, "window", lambda self: window)
    return window


@pytest.fixture(scope="package")
def endpoint(tmp_path_factory):
    pytest.importorskip("s3fs")
    program = shutil.which("weed") or pytest.skip("SeaweedFS's weed is not installed")
    with seaweed(program, tmp_path_factory.mktemp("seaweed")) as address:
        yield address


@pytest.fixture
def weed(endpoint, monkeypatch):
    """A real S3 server."""
    import botocore.session

    client = botocore.session.get_session().create_client(
        "s3", endpoint_url=endpoint, aws_access_key_id=KEY, aws_secret_access_key=SECRET
    )
    if not client.list_buckets()["Buckets"]:
        client.create_bucket(Bucket="models")
        client.create_bucket(Bucket="public")
    prefix = next(PREFIXES)

    def put(key, data, **headers):
        headers = {name.replace("_", ""): value for name, value in headers.items()}
        client.put_object(Bucket="models", Key=f"{prefix}/{key}", Body=data, **headers)

    def contents():
        items = client.list_objects_v2(Bucket="models", Prefix=f"{prefix}/").get("Contents", [])
        bodies = {i["Key"]: client.get_object(Bucket="models", Key=i["Key"])["Body"] for i in items}
        return {key.partition("/")[2]: body.read() for key, body in bodies.items()}

    def uploads():
        return client.list_multipart_uploads(Bucket="models", Prefix=prefix).get("Uploads", [])

    with Server(None) as server:
        server.intercept = Gate(Forwarder(endpoint))
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield Place(f"s3://models/{prefix}", put, contents, uploads, server.intercept)
    client.close()


@pytest.fixture(scope="package")
def stand_in_server():
    """One address for all tests, as making a client for a new one is slow."""
    with Server(None) as server:
        yield server


def stand_in(server, scheme, store, uploads):
    server.intercept = Gate(store)
    server.requests.clear()
    return Place(
        url=f"{scheme}://models/p",
        put=lambda key, data, **headers: store.put(f"p/{key}", data, **headers),
        contents=lambda: store.contents("p/"),
        billed_uploads=uploads,
        gate=server.intercept,
    )


@pytest.fixture
def s3(stand_in_server, monkeypatch):
    pytest.importorskip("s3fs")
    monkeypatch.setenv("AWS_ENDPOINT_URL", stand_in_server.url)
    return stand_in(stand_in_server, "s3", store := Amazon(), lambda: list(store.uploads))


@pytest.fixture
def gs(stand_in_server, monkeypatch):
    pytest.importorskip("google.auth")
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", stand_in_server.url)
    return stand_in(stand_in_server, "gs", Google(), list)


@pytest.fixture(params=["s3", "gs", pytest.param("weed", marks=pytest.mark.slow)])
def place(request):
    return request.getfixturevalue(request.param)
