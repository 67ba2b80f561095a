"""A stream that ends after its header, as from `head` or `curl --range`, can be listed."""

import io
import json

import pytest

from tests.support.helpers import SAMPLES, refused, run

SOURCE = SAMPLES / "int8.safetensors"
HEADER = 8 + int.from_bytes(SOURCE.read_bytes()[:8], "little")


@pytest.fixture
def stream(tmp_path, monkeypatch):
    with io.FileIO(tmp_path / "stdin", "w+") as file:

        def holding(count):
            file.write(SOURCE.read_bytes()[:count])
            file.seek(0)

        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(file))
        yield holding


@pytest.mark.parametrize("count", [HEADER, HEADER + 1000])
def test_inspect_lists_it_and_says_so(stream, count):
    stream(count)
    cut, whole = run("inspect", "-", "--json"), run("inspect", SOURCE, "--json")
    assert cut.json["summary"]["values"] == whole.json["summary"]["values"]
    assert [t["name"] for t in cut.json["tensors"]] == [t["name"] for t in whole.json["tensors"]]
    assert "ends after the header" in json.dumps(cut.json["notes"])


def test_its_values_cannot_be_read(stream, tmp_path):
    stream(HEADER + 1000)
    assert "truncated" in refused("dequantize", "-", tmp_path / "x.safetensors")
    assert not (tmp_path / "x.safetensors").exists()


def test_part_of_a_header_is_not_enough(stream):
    stream(HEADER - 1)
    assert f"needs {HEADER} bytes" in refused("inspect", "-")
