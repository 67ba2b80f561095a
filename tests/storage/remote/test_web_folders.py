"""A folder on a web server keeps its side files, whatever the server makes of listing it."""

import gzip

import pytest

from tests.support.helpers import refused, run
from tests.support.small_checkpoints import fp8_model, shard_name, snapshot

PAGE = b"<!DOCTYPE html><p>Sorry"


@pytest.fixture
def url(server, served):
    fp8_model(served / "m")
    (served / "m" / "merges.txt").write_text("".join(f"{n} {n + 1}\n" for n in range(20_000)))
    return f"{server.url}/m"


@pytest.fixture
def expected(url, served, tmp_path):
    run("dequantize", served / "m", tmp_path / "local")
    return snapshot(tmp_path / "local")


def test_a_fault_on_the_listing_is_not_taken_for_no_listing(server, served, url, out):
    (served / "m" / "unusual.py").write_text("pass")
    faults = [500]
    server.intercept = lambda h: h.name == "m/" and faults and h.answer(faults.pop())
    run("dequantize", f"{url}/", out / "q")
    assert (out / "q" / "unusual.py").read_text() == "pass"
    server.intercept = lambda handler: handler.name == "m/" and handler.answer(500)
    assert "500" in refused("dequantize", f"{url}/", out / "other")


def test_a_page_may_link_only_the_weights(server, url, out, expected):
    links = "".join(f"<A HREF={shard_name(n, 3)}>get</A>" for n in (1, 2, 3))
    page = f"<html>{links}".encode()
    server.intercept = lambda h: h.name == "m/" and h.answer(200, page, Content_Type="text/html")
    assert "does not list all of" in run("dequantize", url, out).err
    assert snapshot(out) == expected


def test_a_full_listing_gets_no_note(url, served):
    local = run("check", served / "m", "--json").json["findings"]
    assert run("check", url, "--json").json["findings"] == local


REFUSALS = {
    "403": lambda handler: handler.answer(403),
    "401": lambda handler: handler.answer(401),
    "web page": lambda handler: handler.answer(200, PAGE, Content_Type="text/html"),
}


@pytest.mark.parametrize("lists", [True, False])
@pytest.mark.parametrize(
    ("name", "refusal"), [("config.json", "403"), ("merges.txt", "401"), ("merges.txt", "web page")]
)
def test_a_file_that_is_refused_is_not_absent(server, url, out, lists, name, refusal):
    server.lists = lists
    server.intercept = lambda handler: handler.name == f"m/{name}" and REFUSALS[refusal](handler)
    message = refused("dequantize", url, out / "q")
    assert f"{url}/{name}" in message and refusal in message and not snapshot(out)


def test_nor_is_the_config_beside_a_lone_file(server, url):
    server.intercept = lambda handler: handler.name == "m/config.json" and handler.answer(403)
    outcome = run("inspect", f"{url}/{shard_name(1, 3)}", status=None)
    assert "config.json" in outcome.err and "403" in outcome.err


@pytest.mark.parametrize("refusal", REFUSALS)
def test_a_server_may_refuse_all_that_it_lacks(server, served, url, out, expected, refusal):
    server.intercept = lambda h: not (served / h.name).is_file() and REFUSALS[refusal](h)
    run("dequantize", url, out)
    assert snapshot(out) == expected


def test_a_file_that_is_sent_compressed_is_decoded(server, served, url, out, expected):
    """In two members, as `cat a.gz b.gz` makes."""
    text = (served / "m" / "merges.txt").read_bytes()
    body = gzip.compress(text[:1000]) + gzip.compress(text[1000:])

    def compressing(body):
        return lambda h: h.name == "m/merges.txt" and h.answer(200, body, Content_Encoding="gzip")

    server.intercept = compressing(body)
    run("dequantize", url, out / "q")
    assert snapshot(out / "q") == expected
    server.intercept = compressing(body[:-20])
    assert "cut off" in refused("dequantize", url, out / "other")
