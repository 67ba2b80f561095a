"""No write to an object store counts until it is known to be whole."""

import numpy as np
import pytest

from tests.support.helpers import SAMPLES, refused, run, write_safetensors
from tests.support.object_stores import Answer, Gate, files_of

SMALL = SAMPLES / "int8.safetensors"


@pytest.fixture
def large(tmp_path, monkeypatch, request):
    """A file that is uploaded, and copied, in three parts."""
    part = 5 << 20 if "weed" in request.node.name else 512 << 10  # S3 takes no smaller ones
    for name in ("s3.PART_BYTES", "s3.COPY_PART_BYTES", "gcs.PART_BYTES"):
        monkeypatch.setattr(f"qtool.storage.remote.{name}", part)
    values = np.random.default_rng(0).random(part * 5 // 8, np.float32)
    return write_safetensors(tmp_path / "large.safetensors", {"w": values})


def once_for_each(operations, fault):
    struck = set()

    def strike(request):
        kind = request.operation, request.key
        if request.operation in operations and kind not in struck:
            struck.add(kind)
            return fault
        return None

    return strike


@pytest.mark.parametrize(
    "fault",
    [Answer(200), Answer(503), Gate.LOST, Gate.EMPTY],
    ids=["an empty 200 and nothing done", "503", "a lost answer", "an empty 200 once done"],
)
def test_a_passing_fault_at_any_write_is_outlasted(place, large, out, fault):
    place.gate.fault = once_for_each(("put", "part", "complete", "copy", "list"), fault)
    run("convert", large, f"{place.url}/q/")
    run("convert", large, out)
    assert place.under("q") == files_of(out) and not place.billed_uploads()


@pytest.mark.parametrize("operation", ["complete", "copy"])
def test_a_lasting_empty_200_is_no_success(place, large, out, operation):
    place.gate.fault = lambda request: request.operation == operation and Answer(200)
    message = refused("convert", large, f"{place.url}/q/")
    assert "answer is" in message and not place.billed_uploads()
    assert all(name.startswith(".qtool.partial/") for name in place.under("q"))
    place.gate.fault = lambda request: None
    resumed = "resumed" in run("convert", large, f"{place.url}/q/").err
    run("convert", large, out)
    assert resumed == (operation == "copy") and place.under("q") == files_of(out)


def test_a_copy_that_is_reported_and_not_made_is_noticed(s3):
    lie = Answer(200, b"<CopyObjectResult><ETag>1</ETag></CopyObjectResult>")
    s3.gate.fault = lambda request: request.operation == "copy" and lie
    message = refused("convert", SMALL, f"{s3.url}/q/")
    assert "does not have" in message and "keeps 1 finished shard" in message


def test_an_older_object_of_the_same_size_does_not_pass_for_a_lost_completion(s3, large):
    run("convert", large, f"{s3.url}/x.safetensors")
    s3.gate.fault = lambda request: request.operation == "complete" and Answer(404)
    assert "no longer has this upload" in refused("convert", large, f"{s3.url}/x.safetensors")


def test_a_large_copy_repeats_only_the_part_that_failed(s3, large):
    s3.gate.fault = once_for_each(["copy"], Answer(503))
    run("convert", large, f"{s3.url}/q/")
    copies = [r for r in s3.gate.requests if r.operation == "copy" and "safetensors" in r.key]
    assert len(copies) == 3 + 1


def test_the_uploads_of_a_killed_run_are_aborted_by_the_next(s3, large):
    s3.gate.fault = lambda request: request.operation in ("part", "abort") and Answer(403)
    refused("convert", large, f"{s3.url}/q/")
    assert s3.billed_uploads()
    s3.gate.fault = lambda request: None
    run("convert", large, f"{s3.url}/q/")
    assert not s3.billed_uploads()


@pytest.mark.parametrize("server_checks", [True, False])
def test_an_upload_that_is_damaged_on_its_way_to_google_is_refused(gs, server_checks):
    def damage(request):
        if request.operation == "complete":
            request.handler.body = request.handler.body[:-1] + b"?"

    gs.put("x.safetensors", b"old")
    gs.gate.fault, gs.gate.store.checks_hashes = damage, server_checks
    message = refused("convert", SMALL, f"{gs.url}/x.safetensors")
    assert ("arrived damaged" if server_checks else "another size or hash") in message
    assert gs.contents() == ({"x.safetensors": b"old"} if server_checks else {})


def test_google_is_sent_the_rest_of_a_part_that_it_took_in_part(gs, large, out):
    def shorten(request):
        if request.operation == "part":
            request.handler.body = request.handler.body[: 256 << 10]

    gs.gate.fault = shorten
    run("convert", large, f"{gs.url}/x.safetensors")
    run("convert", large, out / "x.safetensors")
    assert gs.contents() == files_of(out)
