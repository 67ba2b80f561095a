"""A source that changes is noticed, even if it keeps its size and its modification time."""

import os

import numpy as np
import pytest

from qtool.checkpoints.writing.shard import Shard
from qtool.errors import QtoolError
from qtool.storage.datafile import LocalFile
from tests.support.helpers import needs_posix, refused, run, write_safetensors
from tests.support.small_checkpoints import float_model, shard_name, snapshot


def overwrite(path):
    """The last value, in place. A status change has a coarse clock, so wait for it to move."""
    needs_posix("the time of a status change")
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        with path.open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(np.float32(0.125).tobytes())
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def stop_before_the_last_shard(monkeypatch, *arguments):
    def save(shard, *more, save=Shard.save):
        if shard.label.endswith(shard_name(3, 3)):
            raise QtoolError("io", "the disk is full")
        return save(shard, *more)

    with monkeypatch.context() as patch:
        patch.setattr(Shard, "save", save)
        assert "keeps 2 finished shards" in refused(*arguments)


@pytest.mark.parametrize("command", ["check", "inspect --stats", "show", "compare OTHER"])
def test_a_command_that_only_reads_fails(tmp_path, monkeypatch, command):
    values = {"w": np.arange(1 << 16, dtype=np.float32)}
    source = write_safetensors(tmp_path / "source.safetensors", values)
    other = write_safetensors(tmp_path / "other.safetensors", values)

    def read_runs(file, offsets, out, read_runs=LocalFile.read_runs):
        read_runs(file, offsets, out)
        if file.path == source and out.size == values["w"].nbytes:
            overwrite(source)

    monkeypatch.setattr(LocalFile, "read_runs", read_runs)
    words = [other if word == "OTHER" else word for word in command.split()]
    assert f"{source}: the file changed" in refused(*words, source)


def test_another_model_is_not_resumed_into(tmp_path, monkeypatch):
    model, out = float_model(tmp_path / "model"), tmp_path / "out"
    stop_before_the_last_shard(monkeypatch, "convert", model, out)
    overwrite(model / shard_name(1, 3))
    assert "resumed" not in run("convert", model, out).err
    run("compare", model, out, "--exact")


@pytest.mark.parametrize("name", ["one", "two"])
def test_only_the_same_operand_is_resumed(tmp_path, monkeypatch, name):
    numbers = {"one": np.float32([1]), "two": np.float32([2])}
    operands = write_safetensors(tmp_path / "numbers.safetensors", numbers)
    job, out = ["elementwise", "add", float_model(tmp_path / "model")], tmp_path / "out"
    stop_before_the_last_shard(monkeypatch, *job, f"{operands}::one", out)
    assert ("resumed" in run(*job, f"{operands}::{name}", out).err) == (name == "one")
    run(*job, f"{operands}::{name}", tmp_path / "fresh")
    assert snapshot(out) == snapshot(tmp_path / "fresh")
