"""Servers on a bad day. Each fault ends in the right bytes, or a clear error and no output."""

import itertools
import os
import threading
import time

import numpy as np
import pytest

from tests.support.helpers import needs_posix, refused, run, write_safetensors
from tests.support.web_server import Server

pytestmark = pytest.mark.usefixtures("small_spans", "either_window")


def weights(seed):
    rng = np.random.default_rng(seed)
    return {f"w{n}": rng.normal(size=(256, 256)).astype(np.float32) for n in range(4)}


@pytest.fixture
def url(server, served):
    write_safetensors(served / "m.safetensors", weights(0))
    return f"{server.url}/m.safetensors"


def assert_copied(url, served, out):
    run("convert", url, out / "remote.safetensors")
    run("convert", served / "m.safetensors", out / "local.safetensors")
    assert (out / "remote.safetensors").read_bytes() == (out / "local.safetensors").read_bytes()


def is_data(handler):
    return handler.span and handler.span[0] > 100_000


def sent(handler, **changes):
    return handler.send_path(handler.server.folder / handler.name, **changes)


def other_range(handler):
    handler.span = handler.span and (handler.span[0] + 4, handler.span[1] + 4)


def short_range(handler, count):
    handler.span = handler.span and (handler.span[0], min(handler.span[1], handler.span[0] + count))


FAULTS = {
    "503": (lambda h: h.answer(503), "503 Service Unavailable"),
    "429": (lambda h: h.answer(429, Retry_After=0), "429 Too Many Requests"),
    "dropped": (lambda h: h.hang_up(), "the connection failed"),
    "short body": (lambda h: sent(h, cut=1000), "the connection failed"),
    "short range": (lambda h: short_range(h, 100), "fewer bytes"),
    "another range": (other_range, "other bytes"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_passing_fault_is_outlasted(server, served, url, out, fault):
    struck = set()

    def once_each(handler):
        request = handler.name, handler.span and handler.span[1]
        return request not in struck and (struck.add(request) or FAULTS[fault][0](handler))

    server.intercept = once_each
    assert_copied(url, served, out)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_lasting_fault_is_named_and_leaves_nothing(server, url, out, fault):
    strike, words = FAULTS[fault]
    server.intercept = lambda handler: is_data(handler) and strike(handler)
    for arguments in (["quantize", url, out / "q.safetensors"], ["convert", url, f"{out}/q/"]):
        message = refused(*arguments)
        assert url in message and words in message and "gave up after 6 attempts" in message
        assert not os.listdir(out)


@pytest.mark.parametrize("command", [["check"], ["inspect", "--stats"], ["compare", "SAME"]])
def test_a_lasting_fault_is_no_finding_about_the_model(server, url, command):
    server.intercept = lambda handler: is_data(handler) and handler.answer(503)
    assert "503" in refused(*[url if word == "SAME" else word for word in command], url)


def test_a_server_may_cap_its_ranges(server, served, url, out):
    server.intercept = lambda handler: short_range(handler, 40_000)
    assert_copied(url, served, out)


def test_retry_after_is_obeyed_unless_it_is_long(server, url):
    times = []
    server.intercept = lambda h: (
        times.append(time.monotonic()) or (len(times) == 1 and h.answer(429, Retry_After=1))
    )
    run("inspect", url)
    assert times[1] - times[0] > 0.99
    server.intercept = lambda handler: handler.answer(429, Retry_After=3600)
    assert "asks for a wait of 3600 s" in refused("inspect", url)


def test_a_server_that_ignores_ranges_serves_only_small_files(
    server, served, url, out, monkeypatch
):
    server.intercept = lambda handler: setattr(handler, "span", None)
    assert_copied(url, served, out)
    monkeypatch.setattr("qtool.storage.remote.store.WHOLE_BYTES", 100_000)
    assert "ignores requests for a range of bytes; download" in refused("inspect", url)


@pytest.mark.parametrize("in_body", [False, True])
def test_a_server_that_never_answers_is_given_up(server, url, out, monkeypatch, in_body):
    over = threading.Event()

    def stall(handler):
        if in_body:
            handler.answer(206, Content_Length=999, Content_Range="bytes 0-998/999")
        return over.wait()

    monkeypatch.setenv("QTOOL_TIMEOUT", "0.05")
    server.intercept = stall
    try:
        message = refused("convert", url, out / "x.safetensors")
    finally:
        over.set()
    assert "did not answer in time" in message and "3 attempts" in message and not os.listdir(out)


def test_a_closed_port_is_reported(served):
    with Server(served) as gone:
        pass
    assert "cannot be reached" in refused("inspect", f"{gone.url}/m.safetensors")


def test_an_expired_redirect_is_asked_for_again(server, served, url, out):
    with Server(served) as cdn:
        uses, numbers = {}, itertools.count()

        def expiring(handler):
            uses[handler.query] = uses.get(handler.query, 0) + 1
            return uses[handler.query] > 2 and handler.answer(403)

        cdn.intercept = expiring
        server.intercept = lambda h: (
            (served / h.name).is_file()
            and h.answer(302, Location=f"{cdn.url}/{h.name}?signature=SECRET{next(numbers)}")
        )
        assert_copied(url, served, out)
        assert max(uses.values()) > 2
        cdn.intercept = lambda handler: is_data(handler) and handler.answer(403, b"SECRET")
        message = refused("convert", url, out / "x.safetensors")
        assert "403" in message and "SECRET" not in message


@pytest.mark.parametrize("how", ["replaced", "removed", "shortened"])
@pytest.mark.parametrize("command", ["convert", "check"])
def test_a_file_that_changes_midway_gives_no_result(server, served, url, out, how, command):
    needs_posix("replacing a file that the server has open")
    other = write_safetensors(served / "other", weights(1))
    os.utime(other, (0, 0))
    once = threading.Lock()

    def change(handler):
        if is_data(handler) and once.acquire(blocking=False):
            os.truncate(other, 200_000 if how == "shortened" else other.stat().st_size)
            other.replace(served / "m.safetensors")
            if how == "removed":
                (served / "m.safetensors").unlink()

    server.intercept = change
    destination = [out / "x.safetensors"] if command == "convert" else []
    assert "changed while it was being read" in refused(command, url, *destination)
    assert not os.listdir(out)


@pytest.mark.parametrize("name", ["m.safetensors", "model/", "model"])
@pytest.mark.parametrize("command", ["inspect", "check"])
def test_a_refusal_says_what_to_do(server, name, command):
    for status, advice in {401: ".netrc", 403: "expired", 404: "check the URL"}.items():
        server.intercept = lambda handler, status=status: handler.answer(status)
        message = refused(command, f"{server.url}/{name}")
        assert str(status) in message and advice in message


def test_a_login_page_is_not_taken_for_data(server, url):
    server.intercept = lambda h: h.answer(
        200, b"<!DOCTYPE html><p>Log in", Content_Type="text/html"
    )
    assert "web page" in refused("inspect", url)


def test_credentials_are_sent_and_never_printed(server, url, out):
    server.intercept = lambda h: (
        ((h.name, h.query) != ("m.safetensors", "sig=SECRET%2F") or not h.headers["Authorization"])
        and h.answer(403, b"SECRET")
    )
    signed = url.replace("://", "://me:SECRET@") + "?sig=SECRET%2F"
    commands = [
        ["inspect", signed],
        ["check", signed],
        ["show", f"{signed}::w1"],
        ["compare", signed, signed, "--html", out / "report.html"],
        ["quantize", signed, out / "q.safetensors"],
        ["elementwise", "add", f"{signed}::w1", 1, out / "sum.npy"],
    ]
    failing = [
        ["show", signed],
        ["show", f"{signed}::absent"],
        ["inspect", signed.replace("m.safe", "n.safe")],
        ["inspect", signed.replace("http", "ftp")],
        ["inspect", signed.replace("127.0.0.1:", "127.0.0.1:x")],
        ["convert", url, signed],
        ["compare", url, url, "--html", signed],
        ["quantize", signed, out / "x.npy", "--like", signed],
        ["quantize", signed, out / "x.npz", "--rules", signed],
    ]
    for arguments, more in itertools.product(commands + failing, ([], ["--json"])):
        outcome = run(*arguments, *more, status=2 if arguments in failing else 0)
        assert "SECRET" not in outcome.out + outcome.err, arguments
    assert not any(b"SECRET" in path.read_bytes() for path in out.iterdir())


def test_a_password_comes_from_netrc(server, url, tmp_path, monkeypatch):
    server.intercept = lambda h: h.headers["Authorization"] != "Basic bWU6cHc=" and h.answer(401)
    assert "401" in refused("inspect", url)
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password pw")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    run("inspect", url)


def test_a_proxy_is_used(server, served, url, monkeypatch):
    with Server(served) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        run("inspect", url)
    assert proxy.requests[0][0] == url and not server.requests
    assert proxy.requests[0][1]["Host"] == server.url.split("/")[2]
