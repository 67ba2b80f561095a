"""A shard's description can be sent to another process, which writes the same bytes."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import qtool
from qtool.checkpoints.writing.shard import Shard
from qtool.storage.checksum import Checksum
from tests.support.helpers import ROOT, SAMPLES, corpus_cases, run, write_safetensors
from tests.support.small_checkpoints import fp8_model


@pytest.fixture
def described(monkeypatch):
    """The pickle of each shard that is saved, and the receipt that saving it here gave."""
    found, save = {}, Shard.save

    def spy(shard, path, *execute):
        description = pickle.dumps(shard)
        found[path.name] = description, save(shard, path, *execute)
        return found[path.name][1]

    monkeypatch.setattr(Shard, "save", spy)
    return found


def test_another_process_writes_the_same_shard(tmp_path, described):
    weights = {f"w{n}": np.random.default_rng(n).normal(size=(600, 2048)) for n in range(4)}
    source = write_safetensors(tmp_path / "s.safetensors", weights)
    qtool.files.quantize(source, f"{tmp_path}/q/", type="uint4", max_shard_size="2MB")
    name, (description, receipt) = list(described.items())[1]
    assert len(description) < 4000
    script = (
        "import pathlib, pickle, sys; shard = pickle.load(sys.stdin.buffer);"
        "pickle.dump(shard.save(pathlib.Path(sys.argv[1])), sys.stdout.buffer)"
    )
    command = [sys.executable, "-c", script, tmp_path / "there"]
    answer = subprocess.check_output(command, input=description, cwd=ROOT)
    assert (tmp_path / "there").read_bytes() == (tmp_path / "q" / name).read_bytes()
    assert pickle.loads(answer) == receipt


def assert_copies_write_the_same(described, folder):
    for name, (description, _) in list(described.items()):
        pickle.loads(description).save(folder.with_name("copy"))
        assert folder.with_name("copy").read_bytes() == (folder / name).read_bytes()


@pytest.mark.parametrize("type", ["int8", "int3", "nvfp4", "mxfp4", "nf4"])
@pytest.mark.parametrize("container", ["safetensors", "npz"])
def test_every_encoding_travels(tmp_path, described, type, container):
    run("convert", SAMPLES / "int8.safetensors", source := tmp_path / f"s.{container}")
    run("quantize", source, f"{tmp_path}/q/", "--type", type)
    assert described
    assert_copies_write_the_same(described, tmp_path / "q")


@pytest.mark.parametrize("case", [*corpus_cases("layouts"), *corpus_cases("containers")])
def test_every_layout_travels(tmp_path, described, case):
    source = case["root"] / case["input"]
    status = run("dequantize", source, f"{tmp_path}/f/", status=None).status
    assert bool(described) or status == 2
    if status == 0:
        assert_copies_write_the_same(described, tmp_path / "f")


def test_a_copy_refuses_a_source_that_has_changed(tmp_path, described):
    fp8_model(tmp_path / "model")
    run("dequantize", tmp_path / "model", tmp_path / "f")
    name, (description, _) = next(iter(described.items()))
    write_safetensors(tmp_path / "model" / name, {"other": np.ones(3)})
    with pytest.raises(qtool.QtoolError, match="changed"):
        pickle.loads(description).save(tmp_path / "copy")


@pytest.mark.parametrize("step", [1, 3, 8, 13, 1000])
def test_the_checksum_ignores_how_bytes_are_cut(step):
    data, checksum = np.random.default_rng(0).bytes(203), Checksum()
    for at in range(0, len(data), step):
        checksum.update(data[at : at + step])
    words = (int.from_bytes(data[at : at + 8], "little") for at in range(0, len(data), 8))
    assert (checksum.size, checksum.total) == (203, sum(words) % 2**64)
