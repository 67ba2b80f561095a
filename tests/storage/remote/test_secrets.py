"""A URL's password and query reach its server, and nothing else."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

import qtool
from qtool.storage.location import shown
from tests.support.helpers import run
from tests.support.small_checkpoints import float_model, snapshot


@pytest.mark.parametrize(
    ("typed", "printed"),
    [
        ("s3://KEY:SEC/RET@bucket/m", "s3://bucket/m"),
        ("s3://KEY:12/SEC?RET@bucket/m::w", "s3://bucket/m::w"),
        ("gs://KEY:/SECRET@bucket", "gs://bucket"),
        ("hf://me:SECRET@org/name", "hf://org/name"),
        ("https://me:SEC/R?E#T@host/m?sig=SECRET", "https://host/m"),
        ("https://me:SEC::RET@host:8/m::w", "https://host:8/m::w"),
        ("https://SECRET@host/m", "https://host/m"),
        ("https://me:12@host/m", "https://host/m"),
        ("https://me@example.org:SECRET@[::1]:8/m?SECRET::w", "https://[::1]:8/m::w"),
        ("https://host:8/a@b", "https://host:8/a@b"),
        ("https://host?sig=a:b@SECRET", "https://host"),
        ("hf://org/name@v2/a?b", "hf://org/name@v2/a?b"),
        ("hf://name@v2", "hf://name@v2"),
        ("s3://bucket/a:b@c", "s3://bucket/a:b@c"),
    ],
)
def test_a_url_is_shown_without_them(typed, printed):
    assert shown(typed) == printed


@pytest.mark.parametrize(
    "url", ["s3://KEY:SEC/RET@bucket/m.gguf", "http://me:SEC/RET@HOST/m", "http://HOST/m?s=SEC'RET"]
)
def test_no_error_quotes_them(server, served, url, out):
    url, model = url.replace("HOST", server.url.removeprefix("http://")), float_model(served / "x")
    for arguments in (
        ["inspect", url],
        ["inspect", model, url],
        [url],
        ["inspect", model, f"--sorce={url}"],
        ["inspect", model, "--threads", url],
        ["convert", model, url],
        ["quantize", model, out, "--type", url],
    ):
        for more in ([], ["--json"]):
            outcome = run(*arguments, *more, status=2)
            assert "SEC" not in (text := outcome.out + outcome.err) and "RET" not in text, text


class Recording(ThreadPoolExecutor):
    sent = b""

    def submit(self, *job):
        self.sent += pickle.dumps(job)
        return super().submit(*job)


def test_jobs_hold_none_and_workers_use_their_own(server, served, out, tmp_path, monkeypatch):
    model = float_model(served / "m")
    url = server.url.replace("://", "://me:SECRET@") + "/m?note=SECRET"
    login = "Basic bWU6U0VDUkVU"
    server.intercept = lambda h: h.headers["Authorization"] != login and h.answer(401)
    with Recording(2) as workers:
        with pytest.raises(qtool.QtoolError, match="not sent to workers"):
            qtool.files.convert(url, out / "remote", cluster=workers)
        (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password SECRET")
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        qtool.files.convert(url, out / "remote", cluster=workers)
    assert workers.sent and b"SECRET" not in workers.sent and login.encode() not in workers.sent
    qtool.files.convert(model, out / "local")
    assert snapshot(out / "remote") == snapshot(out / "local")
