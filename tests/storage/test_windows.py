"""What Windows does in its own way. `test_faults` has the same for POSIX, by means of forks."""

import os
import subprocess
import sys
import threading

import pytest

from qtool.errors import QtoolError
from qtool.storage.atomic import replacing
from qtool.storage.staging import Staging
from tests.support.helpers import ROOT, SAMPLES, refused, run
from tests.support.processes import call, finish
from tests.support.small_checkpoints import float_model, shard_name, snapshot

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")

SOURCE = SAMPLES / "int8.safetensors"
STATUS_CONTROL_C_EXIT = 0xC000013A


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def start_until(name, statement, *arguments):
    """The program, which runs a statement just before a file of this name gets it."""
    script = (
        "import os, runpy, signal, sys\n"
        "def hook(event, paths):\n"
        f"    if event == 'os.rename' and paths[0] != paths[1] and paths[1].endswith({name!r}):\n"
        f"        {statement}\n"
        "sys.addaudithook(hook)\n"
        "runpy.run_module('qtool', run_name='__main__')"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", script, *map(str, arguments)], cwd=ROOT, **pipes)


@pytest.mark.parametrize("name", ["SIGINT", "SIGBREAK"])
def test_ctrl_c_leaves_the_old_file_and_gives_its_usual_status(out, name):
    (target := out / "x.npz").write_bytes(b"old")
    process = start_until("x.npz", f"signal.raise_signal(signal.{name})", "convert", SOURCE, target)
    assert finish(process) == (STATUS_CONTROL_C_EXIT, b"", "")
    assert snapshot(out) == {"x.npz": b"old"}


def test_what_a_killed_run_left_is_cleared_away(out):
    assert finish(start_until("x.npz", "os._exit(9)", "convert", SOURCE, out / "x.npz"))[0] == 9
    assert [path.suffix for path in out.iterdir()] == [".partial"]
    run("convert", SOURCE, out / "x.npz")
    assert os.listdir(out) == ["x.npz"]


def test_a_folder_is_busy_until_its_run_is_killed_and_is_then_resumed(tmp_path, out):
    arguments = ["quantize", float_model(tmp_path / "model")]
    process = start_until(shard_name(3, 3), "input('waiting\\n')", *arguments, out / "q")
    try:
        assert process.stdout.readline().strip() == b"waiting"
        assert "another qtool is writing" in refused(*arguments, out / "q")
    finally:
        process.kill()
        finish(process)
    assert "keeping 2 finished shards" in run(*arguments, out / "q").err
    run(*arguments, tmp_path / "alone")
    assert snapshot(out / "q") == snapshot(tmp_path / "alone") and os.listdir(out) == ["q"]


def test_two_runs_at_one_file_both_succeed(out):
    with replacing(out / "x.npz") as stream:
        stream.write(b"later")
        run("convert", SOURCE, out / "x.npz")
    assert snapshot(out) == {"x.npz": b"later"}


def test_a_destination_that_is_open_or_read_only_is_refused_before_the_work(out):
    (target := out / "x.npz").write_bytes(b"old")
    with target.open("rb"):
        assert "in use; close the program" in refused("convert", SOURCE, target)
    target.chmod(0o444)
    assert "read-only" in refused("convert", SOURCE, target)
    assert snapshot(out) == {"x.npz": b"old"}


def test_a_short_look_by_another_program_is_waited_out(out):
    with replacing(out / "x") as stream:
        stream.write(b"new")
        (partial,) = out.iterdir()
        threading.Timer(0.2, partial.open("rb").close).start()
    assert snapshot(out) == {"x": b"new"}


def test_nul_is_no_terminal():
    assert call("dequantize", SOURCE, "-", stdout=subprocess.DEVNULL)[0] == 0
    assert "empty" in call("inspect", "-", stdin=subprocess.DEVNULL)[2]


@pytest.mark.parametrize("name", ["a\\..\\..\\..\\x.py", "C:x.py", "\\x.py"])
def test_a_remote_name_cannot_lead_out_of_the_folder(out, name):
    with pytest.raises(QtoolError, match="lies outside"):
        Staging(out / "q", "").path_for(name)
