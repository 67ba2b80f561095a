"""Finding Google's credentials, and leaving them alone for an emulator."""

import socket

import pytest

import qtool
from tests.support.helpers import SAMPLES, run

auth = pytest.importorskip("google.auth")
login = pytest.importorskip("qtool.storage.remote.google_login")


@pytest.fixture
def lookup(monkeypatch):
    """Takes the place of google-auth's search, which would ask the machine's metadata server."""

    def finds(outcome):
        def default(scopes):
            if isinstance(outcome, Exception):
                raise outcome
            return outcome, None

        monkeypatch.setattr(auth, "default", default)
        monkeypatch.delenv("STORAGE_EMULATOR_HOST")

    login._default_credentials.cache_clear()
    yield finds
    login._default_credentials.cache_clear()


def test_with_an_emulator_nothing_else_is_contacted(gs, stand_in_server, monkeypatch):
    monkeypatch.setattr(auth, "default", lambda **_: pytest.fail("credentials were looked for"))
    ports, connect = set(), socket.socket.connect
    monkeypatch.setattr(socket.socket, "connect", lambda s, to: ports.add(to[1]) or connect(s, to))
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", stand_in_server.url.removeprefix("http://"))
    names, gate = set(), stand_in_server.intercept
    stand_in_server.intercept = lambda h: names.update(map(str.lower, h.headers)) or gate(h)

    run("convert", SAMPLES / "int8.safetensors", f"{gs.url}/a.safetensors")
    run("check", f"{gs.url}/a.safetensors")
    assert ports <= {int(stand_in_server.url.rpartition(":")[2])}
    assert {name for name in names if name.startswith(("x-", "authorization"))} <= {
        "x-goog-hash",
        "x-goog-if-generation-match",
    }


def test_a_token_is_fetched_once_and_again_when_it_has_expired(lookup):
    class Credentials(auth.credentials.Credentials):
        renewals = 0

        def refresh(self, request):
            self.renewals += 1
            self.token = f"token-{self.renewals}"

    lookup(credentials := Credentials())
    found = login.GoogleLogin("gs://bucket")
    assert found.endpoint == "https://storage.googleapis.com"
    assert found.headers() == found.headers() == {"authorization": "Bearer token-1"}
    credentials.token = None
    assert found.headers() == {"authorization": "Bearer token-2"}


def test_a_public_bucket_needs_no_credentials(lookup):
    lookup(auth.exceptions.DefaultCredentialsError())
    assert login.GoogleLogin("gs://bucket").headers() == {}


def test_a_key_file_that_does_not_work_is_reported_and_not_quoted(lookup, monkeypatch, tmp_path):
    lookup(auth.exceptions.DefaultCredentialsError("SECRET"))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    with pytest.raises(qtool.QtoolError, match="GOOGLE_APPLICATION_CREDENTIALS") as caught:
        login.GoogleLogin("gs://bucket")
    assert "SECRET" not in str(caught.value)
