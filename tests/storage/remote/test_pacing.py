"""When spans share a request, and what becomes of one whose parts are not all wanted."""

from types import SimpleNamespace

import numpy as np
import pytest

from qtool.storage.opening import locate
from tests.support.helpers import run, write_safetensors

CONTENT = np.random.default_rng(0).bytes(400_000)
PARTS = [range(start, start + 100_000) for start in range(0, 400_000, 100_000)]


@pytest.mark.parametrize(
    ("megabytes", "seconds", "cpu_seconds", "shares"),
    [
        (1500, 1, 3.2, True),
        (1500, 1, 2, False),  # processors are to spare
        (300, 1, 4, False),  # the job is slow, whatever the link
        (40, 0.01, 0.04, False),  # it all lay in buffers
    ],
)
def test_requests_are_shared_only_by_a_fast_job_on_busy_processors(
    monkeypatch, megabytes, seconds, cpu_seconds, shares
):
    from qtool.storage.remote import pacing

    clock = SimpleNamespace(monotonic=lambda: 50, process_time=lambda: 7)
    monkeypatch.setattr(pacing, "time", clock)
    monkeypatch.setattr(pacing, "usable_processors", lambda: 4)
    job = pacing.Pacing()
    assert not job.window().shares_requests
    job.note_read(megabytes * 10**6)
    clock.monotonic, clock.process_time = lambda: 50 + seconds, lambda: 7 + cpu_seconds
    assert job.window().shares_requests == shares


@pytest.mark.usefixtures("small_spans")
def test_shared_requests_are_fewer_and_give_the_same_file(server, served, out, either_window):
    weights = np.random.default_rng(0).normal(size=(2048, 1024)).astype("f4")  # 64 spans
    source = write_safetensors(served / "m.safetensors", {"odd": np.ones(3, "i1"), "w": weights})
    run("quantize", f"{server.url}/m.safetensors", out / "remote.safetensors")
    run("quantize", source, out / "local.safetensors")
    assert (out / "remote.safetensors").read_bytes() == (out / "local.safetensors").read_bytes()
    assert (len(server.sent) < 20) if either_window.shares_requests else (len(server.sent) > 64)


@pytest.fixture
def send(server, served):
    from qtool.storage.remote.transfers import request

    (served / "x.raw").write_bytes(CONTENT)
    url = locate(f"{server.url}/x.raw")
    seen = url.stat()
    server.sent.clear()
    return lambda: request(url.store, url.key, seen, PARTS)


def content_of(transfer):
    return b"".join(chunk.data for chunk in transfer.chunks.result(timeout=30))


def test_a_part_arrives_though_those_around_it_are_cancelled(server, send):
    first, second, third, fourth = send()
    first.chunks.cancel()
    fourth.chunks.cancel()
    third.receive()
    assert content_of(third) == CONTENT[200_000:300_000]
    assert content_of(second) == CONTENT[100_000:200_000]
    assert len(server.sent) == 1


def test_a_shared_request_goes_on_from_where_it_broke_off(server, served, send):
    server.intercept = lambda handler: handler.send_path(served / "x.raw", cut=130_000)
    transfers = send()
    transfers[-1].receive()
    assert b"".join(map(content_of, transfers)) == CONTENT
    assert [sent.start for sent in server.sent] == [0, 130_000, 260_000, 390_000]


def test_a_lasting_fault_reaches_every_part_that_had_not_arrived(server, served, send):
    server.intercept = lambda h: (
        h.answer(403) if h.span[0] else h.send_path(served / "x.raw", cut=130_000)
    )
    first, *others = send()
    others[-1].receive()
    assert content_of(first) == CONTENT[:100_000]
    assert all("403" in str(transfer.chunks.exception(timeout=30)) for transfer in others)
