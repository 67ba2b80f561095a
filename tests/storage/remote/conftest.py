"""No test here may find the machine's credentials, or reach anything but its own servers."""

import os

import pytest

from tests.storage.remote.server import Server

NOWHERE = "http://127.0.0.1:9"
SETTINGS = {
    "AWS_ACCESS_KEY_ID": "test-key",
    "AWS_SECRET_ACCESS_KEY": "test-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": NOWHERE,
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "STORAGE_EMULATOR_HOST": NOWHERE,
    "NO_GCE_CHECK": "true",
    "NETRC": os.devnull,
    "no_proxy": "127.0.0.1",
}


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    config = pytest.importorskip("fsspec.config")
    pytest.importorskip("aiohttp")
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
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
