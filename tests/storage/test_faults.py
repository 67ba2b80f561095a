"""Bad days: signals, full disks, permissions, sources that change, and runs that collide."""

import itertools
import os
import select
import shutil
import signal
import subprocess
import sys
import weakref

import numpy as np
import pytest

from tests.support.helpers import (
    SAMPLES,
    needs_posix,
    read_safetensors,
    refused,
    run,
    write_safetensors,
)
from tests.support.processes import (
    PATIENCE,
    call,
    finish,
    forked,
    limited,
    start,
    wait_until,
    without_privilege,
)
from tests.support.small_checkpoints import float_model, shard_name, snapshot, write_sparse

SOURCE = SAMPLES / "int8.safetensors"
SIGHUP, SIGKILL = 1, 9  # which Windows has no names for
SIGNALS = [signal.SIGINT, signal.SIGTERM, SIGKILL]
FILE_EVENTS = ("open", "os.", "shutil.", "fcntl.")


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def signal_at(point, number):
    events = itertools.count()

    def on_event(name, arguments):
        if name.startswith(FILE_EVENTS) and name != "os.kill" and next(events) == point:
            os.kill(os.getpid(), number)

    return on_event


def on_rename(name, action):
    """Act just before a file of this name gets it."""
    return lambda event, paths: event == "os.rename" and str(paths[1]).endswith(name) and action()


def stop_before(shard, arguments, log, number=SIGKILL):
    hook = on_rename(shard, lambda: os.kill(os.getpid(), number))
    assert forked(arguments, hook, log) == -number


def endless(tmp_path):
    """A source that takes far longer to quantize than a test takes to strike."""
    return write_sparse(tmp_path / "zeros.safetensors", {"w": ("BF16", [1 << 16, 1 << 15])})


def writing_in(folder):
    return lambda: any(path.stat().st_size > 1 << 20 for path in folder.glob(".*.partial"))


@pytest.mark.parametrize("suffix", ["safetensors", "npz"])
@pytest.mark.parametrize("number", SIGNALS)
def test_a_file_is_old_or_new_wherever_a_signal_lands(tmp_path, out, number, suffix):
    target, log = out / f"x.{suffix}", tmp_path / "log"
    run("dequantize", SOURCE, target)
    new = target.read_bytes()
    for point in itertools.count():
        target.write_bytes(b"old")
        status = forked(["dequantize", SOURCE, target, "-q"], signal_at(point, number), log)
        assert target.read_bytes() in (b"old", new) and log.read_text() == ""
        if status == 0:
            break
        assert status == -number
        assert number == SIGKILL or os.listdir(out) == [target.name]
    assert point > 5 and snapshot(out) == {target.name: new}


@pytest.mark.parametrize("number", [signal.SIGINT, SIGKILL])
def test_a_folder_resumes_to_the_same_bytes_wherever_a_signal_lands(tmp_path, out, number):
    arguments = ["quantize", float_model(tmp_path / "model", 2), out / "q", "--json"]
    whole, expected, resumed = run(*arguments).json, snapshot(out / "q"), 0
    for point in itertools.count():
        shutil.rmtree(out)
        out.mkdir()
        status = forked(arguments, signal_at(point, number), tmp_path / "log")
        assert status in (0, -number)
        if not (out / "q").exists():
            litter = os.listdir(out)
            again = run(*arguments).json
            assert again | {"notes": []} == whole and os.listdir(out) == ["q"]
            assert number == SIGKILL or bool(litter) == bool(again["notes"])
            resumed += bool(again["notes"])
        assert snapshot(out / "q") == expected
        assert number == SIGKILL or os.listdir(out) == ["q"]
        if status == 0:
            break
    assert resumed > 5


def test_an_interrupt_says_where_the_finished_shards_are(tmp_path, out):
    arguments = ["quantize", float_model(tmp_path / "model"), out / "q"]
    stop_before(shard_name(3, 3), arguments, tmp_path / "log", signal.SIGINT)
    assert ".q.partial keeps 2 finished shards; repeat" in (tmp_path / "log").read_text()
    kept = out / ".q.partial" / "files" / shard_name(1, 3)
    before = kept.stat()
    assert "resumed, keeping 2 finished shards" in run(*arguments).err
    assert os.path.samestat(before, (out / "q" / kept.name).stat())


def test_an_interrupt_while_filling_the_working_directory_takes_it_all_back(
    tmp_path, out, monkeypatch
):
    monkeypatch.chdir(out)
    arguments = ["quantize", float_model(tmp_path / "model"), "."]
    stop_before("out/model.safetensors.index.json", arguments, tmp_path / "log", signal.SIGTERM)
    assert os.listdir(out) == [".out.partial"]
    assert "keeping 3" in run(*arguments).err


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["quantize"], ["quantize", "--rounding", "to_zero"]),
        (["quantize", "--scale", "0.1"], ["quantize", "--scale", "0.2"]),
        (["quantize"], ["quantize", "--rules", '{"w0": {"method": "mse"}}']),
        (["elementwise", "add", "1"], ["elementwise", "add", "2"]),
        (["elementwise", "add", "1"], ["elementwise", "mul", "1"]),
        (
            ["dequantize", "--cast", "floats", "--dtype", "f16"],
            ["dequantize", "--cast", "floats", "--dtype", "f16", "--overflow", "saturate"],
        ),
    ],
)
def test_other_options_are_not_resumed(tmp_path, out, first, second):
    source = float_model(tmp_path / "model")
    stop_before(shard_name(3, 3), [*first, source, out / "q"], tmp_path / "log")
    assert "resumed" not in run(*second, source, out / "q").err
    run(*second, source, tmp_path / "fresh")
    assert snapshot(out / "q") == snapshot(tmp_path / "fresh") and os.listdir(out) == ["q"]


@pytest.mark.parametrize("change", ["source", "version", "kept shard", "kept data", "other file"])
def test_only_what_is_still_true_is_resumed(tmp_path, out, change, monkeypatch):
    source = float_model(tmp_path / "model")
    stop_before(shard_name(2, 3), ["quantize", source, out / "q"], tmp_path / "log")
    if change == "source":
        write_safetensors(source / shard_name(1, 3), {"w0": np.ones((8, 32), np.float32)})
    elif change == "version":
        monkeypatch.setattr("qtool.checkpoints.writing.fingerprint.VERSION", "next")
    elif change == "kept shard":
        os.truncate(out / ".q.partial" / "files" / shard_name(1, 3), 100)
    elif change == "kept data":  # as a power cut leaves it, with its size and time
        kept = out / ".q.partial" / "files" / shard_name(1, 3)
        before = kept.stat()
        kept.write_bytes(kept.read_bytes()[:-64] + bytes(64))
        os.utime(kept, ns=(before.st_atime_ns, before.st_mtime_ns))
    else:
        (source / "report.json").write_text("{}")
    assert ("resumed" in run("quantize", source, out / "q").err) == (change == "other file")
    run("quantize", source, tmp_path / "fresh")
    assert snapshot(out / "q") == snapshot(tmp_path / "fresh")


def test_long_names_with_one_beginning_are_staged_apart(tmp_path, out):
    source, stem = float_model(tmp_path / "model"), "m" * 240
    stop_before(shard_name(3, 3), ["quantize", source, out / f"{stem}a"], tmp_path / "log")
    run("convert", source, out / f"{stem}b")
    assert "resumed" in run("quantize", source, out / f"{stem}a").err


@pytest.mark.parametrize("number", [*SIGNALS, SIGHUP])
def test_a_signal_stops_the_threads_in_mid_tensor(tmp_path, out, number):
    needs_posix("signals")
    target = out / "x.safetensors"
    target.write_bytes(b"old")
    process = start("quantize", endless(tmp_path), target, "--threads", 4)
    wait_until(writing_in(out))
    process.send_signal(number)
    assert finish(process) == (-number, b"", "")
    assert target.read_bytes() == b"old"
    if number == SIGKILL:
        run("dequantize", SOURCE, target)  # which clears away what was abandoned
    assert os.listdir(out) == [target.name]


@pytest.mark.parametrize("module", ["click", "numpy", "qtool.storage"])
def test_ctrl_c_amid_the_imports_prints_nothing(module):
    needs_posix("signals")
    script = (
        "import os, runpy, sys\n"
        f"sys.addaudithook(lambda e, a: e == 'import' and a[0] == {module!r} "
        "and os.kill(os.getpid(), 2))\n"
        "runpy.run_module('qtool', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, "inspect", SOURCE]
    done = subprocess.run(command, capture_output=True, cwd=SAMPLES.parent)
    assert (done.returncode, done.stderr) == (-signal.SIGINT, b"")


def test_a_signal_that_lands_in_a_finalizer_is_not_lost(tmp_path, out):
    def on_event(name, arguments):
        if name == "fcntl.flock":
            weakref.finalize(set(), signal.raise_signal, signal.SIGINT)

    arguments = ["quantize", endless(tmp_path), out / "x.safetensors"]
    assert forked(arguments, on_event, tmp_path / "log") == -signal.SIGINT
    assert (tmp_path / "log").read_text() == "" and not os.listdir(out)


def test_ctrl_c_ends_a_run_that_waits_on_a_full_pipe(tmp_path):
    needs_posix("signals")
    with start("quantize", endless(tmp_path), "-", "--threads", 4) as process:
        process.stdout.read(3 << 20)
        assert select.select([process.stdout], [], [], PATIENCE)[0]
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == -signal.SIGINT
        assert process.stderr.read() == b""


def test_ctrl_c_ends_a_run_that_waits_on_an_empty_pipe(tmp_path, out):
    os.mkfifo(tmp_path / "pipe")
    process = start("dequantize", tmp_path / "pipe", out / "x.npz")
    with open(tmp_path / "pipe", "wb"):
        process.send_signal(signal.SIGINT)
        assert finish(process) == (-signal.SIGINT, b"", "")
    assert not os.listdir(out)


@pytest.mark.parametrize("name", ["x.safetensors", "x.npz", "folder/"])
def test_a_disk_that_fills_up_leaves_the_old_file_and_nothing_else(out, name):
    if "." in name:
        (out / name).write_bytes(b"old")
    before = snapshot(out)
    status, _, err = call("dequantize", SOURCE, f"{out}/{name}", preexec_fn=limited("FSIZE", 9000))
    assert status == 2 and f"{out}/{name}" in err and "too large" in err
    assert snapshot(out) == before


def test_a_disk_that_fills_up_keeps_finished_shards_and_says_so(tmp_path, out):
    source = float_model(tmp_path / "model")
    write_safetensors(source / shard_name(3, 3), {"w2": np.ones((800, 32), np.float32)})
    status, _, err = call("quantize", source, out / "q", preexec_fn=limited("FSIZE", 9000))
    assert status == 2 and "too large" in err and "keeps 2 finished shards" in err
    assert "keeping 2" in run("quantize", source, out / "q").err


def test_a_full_scratch_folder_is_named(out):
    options = {"input": SOURCE.read_bytes(), "preexec_fn": limited("FSIZE", 9000)}
    status, _, err = call("inspect", "-", env={"TMPDIR": str(out)}, **options)
    assert status == 2 and f"{out} (set by TMPDIR)" in err and not os.listdir(out)


@pytest.fixture
def free_bytes(monkeypatch):
    usage = shutil.disk_usage(".")
    return lambda count: monkeypatch.setattr(
        "shutil.disk_usage", lambda _: usage._replace(free=count)
    )


@pytest.mark.parametrize("name", ["x.safetensors", "x.npz", "folder/"])
def test_lack_of_space_is_found_before_writing(out, name, free_bytes):
    free_bytes(5000)
    for dry_run in ([], ["--dry-run"]):
        assert "5,000 are free" in refused("dequantize", SOURCE, f"{out}/{name}", *dry_run)
    assert not os.listdir(out)


@pytest.mark.parametrize("name", [SOURCE.name, "folder/"])
def test_space_that_a_killed_run_holds_counts_as_free(tmp_path, out, name, free_bytes):
    arguments = ["dequantize", SOURCE, f"{out}/{name}"]
    stop_before(SOURCE.name, arguments, tmp_path / "log")
    free_bytes(5000)
    run(*arguments)
    assert os.listdir(out) == [name.rstrip("/")]


@pytest.mark.parametrize("name", ["x.safetensors", "folder/", ""])
def test_a_read_only_folder_is_refused(out, name):
    out.chmod(0o555)
    status, _, err = call("dequantize", SOURCE, f"{out}/{name}", preexec_fn=without_privilege)
    assert status == 2 and "read-only" in err and not os.listdir(out)


def test_an_empty_folder_is_filled_though_its_parent_is_read_only(out):
    (out / "inner").mkdir()
    out.chmod(0o555)
    assert call("dequantize", SOURCE, out / "inner", preexec_fn=without_privilege)[0] == 0
    assert os.listdir(out / "inner") == [SOURCE.name]


@pytest.mark.parametrize("name", ["x.safetensors", "folder/"])
@pytest.mark.parametrize("fault", ["shrinks", "is rewritten", "vanishes"])
def test_a_source_that_changes_in_mid_run_gives_no_result(tmp_path, out, name, fault):
    source = write_safetensors(tmp_path / "s.safetensors", {"w": np.ones((99, 99), np.float32)})
    os.utime(source, (0, 0))

    def on_event(event, arguments):
        if event == "fcntl.flock" and source.exists():
            if fault == "vanishes":
                source.unlink()
            else:
                os.truncate(source, 500 if fault == "shrinks" else source.stat().st_size)
                os.utime(source)

    assert forked(["quantize", source, f"{out}/{name}"], on_event, tmp_path / "log") == 2
    message = (tmp_path / "log").read_text()
    assert str(source) in message and ("changed" in message or fault == "vanishes")
    assert not os.listdir(out)


def test_two_runs_at_one_file_leave_one_whole_result(tmp_path, out):
    target = out / "x.safetensors"
    run("quantize", SOURCE, tmp_path / "alone.safetensors")
    rival = on_rename(
        target.name, lambda: os._exit(9) if call("dequantize", SOURCE, target)[0] else 0
    )
    assert forked(["quantize", SOURCE, target], rival, tmp_path / "log") == 0
    assert snapshot(out) == {target.name: (tmp_path / "alone.safetensors").read_bytes()}


def test_a_second_run_at_one_folder_is_refused_and_does_no_harm(tmp_path, out):
    source = float_model(tmp_path / "model")
    run("quantize", source, tmp_path / "alone")
    rival = on_rename(shard_name(2, 3), lambda: print(call("convert", source, out / "q")))
    assert forked(["quantize", source, out / "q"], rival, tmp_path / "log") == 0
    assert "another qtool is writing" in (tmp_path / "log").read_text()
    assert snapshot(out / "q") == snapshot(tmp_path / "alone") and os.listdir(out) == ["q"]


@pytest.mark.parametrize("link", ["symlink", "link", None])
def test_a_source_is_never_the_destination(tmp_path, link):
    model = float_model(tmp_path / "model")
    source = target = model / shard_name(2, 3)
    if link:
        getattr(os, link)(source, target := tmp_path / "alias.safetensors")
    before = snapshot(tmp_path)
    for arguments in (
        ["quantize", source],
        ["convert", model],
        ["dequantize", f"{source}::w1"],
        ["elementwise", "add", 1, source],
    ):
        assert "same file" in refused(*arguments, target)
    assert "not empty" in refused("quantize", model, model)
    assert snapshot(tmp_path) == before


def test_a_redirection_does_not_hide_that_the_source_is_the_destination(tmp_path):
    path = shutil.copy(SOURCE, tmp_path)
    with open(path, "rb") as stdin, open(path, "ab") as stdout:
        assert "same file" in call("dequantize", "-", path, stdin=stdin)[2]
        assert "same file" in call("dequantize", path, "-", stdout=stdout)[2]
    assert snapshot(tmp_path) == {SOURCE.name: SOURCE.read_bytes()}


def test_a_link_is_written_through(tmp_path, out):
    (tmp_path / "link.safetensors").symlink_to(out / "real.safetensors")
    run("convert", SOURCE, tmp_path / "link.safetensors")
    assert (tmp_path / "link.safetensors").is_symlink()
    assert read_safetensors(out / "real.safetensors").keys() == read_safetensors(SOURCE).keys()


def test_the_umask_is_honoured(tmp_path, out):
    needs_posix("a umask")
    source = float_model(tmp_path / "model")
    (source / "vocab.txt").touch(0o400)
    before = os.umask(0o027)
    try:
        run("quantize", source, out / "x.npz")
        run("quantize", source, out / "folder")
    finally:
        os.umask(before)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in out.rglob("*")}
    assert modes == {(True, 0o750), (False, 0o640)}
