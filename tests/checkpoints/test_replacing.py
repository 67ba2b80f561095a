"""An output replaces only what it was asked to, and a set of files arrives all at once."""

import errno
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

from qtool.checkpoints.sources import Sources
from qtool.checkpoints.writing.guards import HTML, MARKDOWN, STATISTICS, SVG
from qtool.checkpoints.writing.output_file import OutputFile
from qtool.errors import QtoolError
from qtool.notes import Notes
from qtool.storage import atomic, file_set
from tests.support.helpers import ROOT, SAMPLES, needs_posix, refused, run, write_safetensors
from tests.support.model_folders import config_of, write_model
from tests.support.small_checkpoints import snapshot

FIXTURES = ROOT / "tests" / "fixtures" / "statistics-1"
SOURCE = SAMPLES / "int8.safetensors"
SPLIT = ["--max-shard-size", "100kB"]


@pytest.fixture
def model(tmp_path):
    pytest.importorskip("gguf")
    folder = write_model(tmp_path / "model", config_of("llama"))
    (folder / "README.md").write_text("| A model card |")
    return folder


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def sources(model):
    opened = Sources(Notes())
    opened.open(model)
    yield opened
    opened.close()


@pytest.mark.parametrize(
    ("kind", "name", "code"),
    [
        (HTML, "b.gguf", "other_kind"),
        (HTML, "weights.html", "other_kind"),
        (HTML, "notes.txt", "other_kind"),
        (HTML, "new.gguf", "usage"),
        (HTML, "model/config.json", "same_file"),
        (HTML, "model/model.safetensors", "same_file"),
        (HTML, "link.html", "same_file"),
        (HTML, "model", "usage"),
        (MARKDOWN, "model/README.md", "same_file"),
        (SVG, "notes.txt", "other_kind"),
        (STATISTICS, "other.safetensors", "other_kind"),
    ],
)
def test_a_file_of_another_kind_or_of_the_source_is_kept(tmp_path, sources, kind, name, code):
    shutil.copy(FIXTURES / "imatrix.gguf", tmp_path / "b.gguf")
    shutil.copy(SOURCE, tmp_path / "weights.html")
    shutil.copy(SOURCE, tmp_path / "other.safetensors")
    (tmp_path / "notes.txt").write_text("a week of work")
    (tmp_path / "link.html").symlink_to(tmp_path / "model" / "tokenizer.json")
    before = snapshot(tmp_path)
    with pytest.raises(QtoolError) as refusal:
        OutputFile(tmp_path / name, kind, sources).write("new")
    assert refusal.value.code == code and snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("kind", "name", "text"),
    [
        (HTML, "model/report.HTML", "anything"),
        (HTML, "report", "\n<!DOCTYPE html>"),
        (MARKDOWN, "README.md", "# Another model"),
        (MARKDOWN, "table.txt", "| a |"),
        (SVG, "chart", '<?xml version="1.0"?>\n<svg>'),
    ],
)
def test_a_file_of_its_own_kind_is_replaced(tmp_path, sources, kind, name, text):
    OutputFile(tmp_path / name, kind, sources).write(text)
    OutputFile(tmp_path / name, kind, sources).write("né")
    assert (tmp_path / name).read_bytes() == b"n\xc3\xa9"


@pytest.mark.parametrize(
    ("name", "holds"), [("stats.safetensors", "statistics"), ("imatrix.gguf", "an imatrix")]
)
def test_a_model_does_not_replace_calibration(model, out, name, holds):
    shutil.copy(FIXTURES / name, out)
    assert holds in refused("quantize", model, out / name)
    assert snapshot(out) == {name: (FIXTURES / name).read_bytes()}


def test_statistics_are_converted_over_their_copy_but_not_over_a_model(out):
    for _ in range(2):
        run("convert", FIXTURES / "stats.safetensors", out / "copy.safetensors")
    write_safetensors(out / "w.safetensors", {"w": np.ones(3)})
    assert "weights" in refused("convert", FIXTURES / "stats.safetensors", out / "w.safetensors")


@pytest.mark.parametrize("split", [[], ["--max-shard-size", "1GB"]])
def test_a_link_is_written_through_and_the_mode_is_kept(tmp_path, model, out, split):
    needs_posix("modes")
    real = tmp_path / "real.gguf"
    real.touch(0o600)
    (out / "x.gguf").symlink_to(real)
    run("convert", model, out / "x.gguf", *split)
    assert (out / "x.gguf").is_symlink() and os.listdir(out) == ["x.gguf"]
    assert real.read_bytes()[:4] == b"GGUF" and real.stat().st_mode & 0o777 == 0o600


def test_a_part_is_written_through_a_link_to_another_disk(model, out):
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == out.stat().st_dev:
        pytest.skip("needs a second file system")
    run("convert", model, out / "x.gguf", *SPLIT)
    expected, last = snapshot(out), max(out.iterdir())
    with tempfile.TemporaryDirectory(dir="/dev/shm") as far:
        Path(far, "part.gguf").write_bytes(b"old")
        last.unlink()
        last.symlink_to(Path(far, "part.gguf"))
        run("convert", model, out / "x.gguf", *SPLIT)
        assert last.is_symlink() and snapshot(out) == expected and os.listdir(far) == ["part.gguf"]


@pytest.mark.parametrize("split", [[], ["--max-shard-size", "1GB"]])
@pytest.mark.parametrize("named", ["in the snapshot", "by a link to it"])
def test_a_blob_in_the_hubs_cache_is_never_written(tmp_path, model, split, named):
    repository = tmp_path / "hub" / "models--org--name"
    blob, link = repository / "blobs" / "0a1b", repository / "snapshots" / "rev" / "x.gguf"
    for folder in (blob.parent, link.parent):
        folder.mkdir(parents=True)
    blob.write_bytes(b"shared")
    link.symlink_to("../../blobs/0a1b")
    if named == "by a link to it":
        (tmp_path / "x.gguf").symlink_to(link)
        link = tmp_path / "x.gguf"
    run("convert", model, link, *split)
    assert blob.read_bytes() == b"shared" and link.read_bytes()[:4] == b"GGUF"


def test_splitting_removes_the_older_file_and_parts_of_another_count(tmp_path, model, out):
    run("convert", model, tmp_path / "x.gguf", *SPLIT)
    expected = {path.name: path.read_bytes() for path in tmp_path.glob("*.gguf")}
    run("quantize", model, out / "x.gguf", "--max-shard-size", "40kB")
    run("quantize", model, out / "x.gguf")
    assert len(os.listdir(out)) > len(expected) + 1
    expected["x-other.gguf"] = shutil.copy(out / "x.gguf", out / "x-other.gguf").read_bytes()
    assert "removed" in run("convert", model, out / "x.gguf", *SPLIT).err
    assert snapshot(out) == expected


def test_splitting_a_file_in_place_keeps_it(model, out):
    run("convert", model, out / "x.gguf")
    before = (out / "x.gguf").read_bytes()
    run("convert", out / "x.gguf", out / "x.gguf", *SPLIT)
    assert (out / "x.gguf").read_bytes() == before and len(os.listdir(out)) > 2


def test_a_set_is_all_old_whichever_rename_fails(out, monkeypatch):
    old = {"x.gguf": b"old model", "mmproj-x.gguf": b"old tower", "stale": b"old part"}
    new = {"x.gguf": b"model", "mmproj-x.gguf": b"tower"}
    for name, data in old.items():
        (out / name).write_bytes(data)

    def commit(failing):
        renames = []

        def rename(origin, place):
            seen = {name: (out / name).read_bytes() for name in old if (out / name).exists()}
            assert seen == old or "x.gguf" not in seen  # what SIGKILL would leave now
            renames.append(origin)
            if len(renames) == failing:
                raise OSError(errno.EIO, "broken")
            os.replace(origin, place)

        monkeypatch.setattr(file_set, "rename", rename)
        staging = file_set.FileSet(out / "x.gguf", "job", stale=["stale"])
        with staging.building(list(new)):
            for name, data in new.items():
                staging.path_for(name).path.write_bytes(data)

    for failing in range(1, 6):
        with pytest.raises(OSError, match="broken"):
            commit(failing)
        assert snapshot(out) == old
    commit(failing=None)
    assert snapshot(out) == new


def test_an_error_that_only_closing_reports_keeps_the_old_file(out, monkeypatch):
    close = atomic._PartialFile.close

    def failing(file):
        if not file.closed:
            close(file)
            raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(atomic._PartialFile, "close", failing)
    (out / "x.safetensors").write_bytes(b"old")
    assert "quota" in refused("convert", SOURCE, out / "x.safetensors")
    assert snapshot(out) == {"x.safetensors": b"old"}


def test_macos_is_asked_to_flush_the_drives_cache(monkeypatch):
    fcntl, asked = pytest.importorskip("fcntl"), []
    with monkeypatch.context() as patch:
        patch.setattr("sys.platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(fcntl, "fcntl", lambda *arguments: asked.append(arguments))
        atomic.sync(7)
    assert asked == [(7, 51)]
