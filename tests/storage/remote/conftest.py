"""No test here may find the machine's credentials, or reach anything but its own servers."""

import itertools
import os
import shutil

import pytest

from tests.support.object_stores import KEY, SECRET, Google, Place, files_of, seaweed
from tests.support.web_server import Server

PREFIXES = (f"case{number}" for number in itertools.count())
NOWHERE = "http://127.0.0.1:9"
SETTINGS = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": NOWHERE,
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "STORAGE_EMULATOR_HOST": NOWHERE,
    "NO_GCE_CHECK": "true",
    "NETRC": os.devnull,
}


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    config = pytest.importorskip("fsspec.config")
    pytest.importorskip("aiohttp")
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in SETTINGS.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(config.conf, "gs", {"token": "anon"})
    monkeypatch.setitem(config.conf, "gcs", {"token": "anon"})
    monkeypatch.setattr("qtool.storage.remote.faults.FIRST_PAUSE", 0.001)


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


@pytest.fixture(scope="package")
def endpoint(tmp_path_factory):
    pytest.importorskip("s3fs")
    program = shutil.which("weed") or pytest.skip("SeaweedFS's weed is not installed")
    with seaweed(program, tmp_path_factory.mktemp("seaweed")) as address:
        yield address


@pytest.fixture
def s3(endpoint, monkeypatch):
    import botocore.session

    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    client = botocore.session.get_session().create_client(
        "s3", endpoint_url=endpoint, aws_access_key_id=KEY, aws_secret_access_key=SECRET
    )
    if not client.list_buckets()["Buckets"]:
        client.create_bucket(Bucket="models")
        client.create_bucket(Bucket="public")
    prefix = next(PREFIXES)

    def put(key, data):
        client.put_object(Bucket="models", Key=f"{prefix}/{key}", Body=data)

    def contents():
        items = client.list_objects_v2(Bucket="models", Prefix=f"{prefix}/").get("Contents", [])
        bodies = {i["Key"]: client.get_object(Bucket="models", Key=i["Key"])["Body"] for i in items}
        return {key.partition("/")[2]: body.read() for key, body in bodies.items()}

    yield Place(f"s3://models/{prefix}", put, contents, client)
    client.close()


@pytest.fixture
def gs(server, served, monkeypatch):
    pytest.importorskip("gcsfs")
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
    google = server.intercept = Google(served)
    return Place(
        "gs://models/p",
        lambda key, data: google.put("models", f"p/{key}", data),
        lambda: files_of(served / "models" / "p"),
    )
