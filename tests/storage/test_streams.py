"""Pipes, devices and terminals as sources and destinations."""

import json
import os
import shlex
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.support.helpers import (
    QTOOL,
    ROOT,
    SAMPLES,
    assert_same,
    needs_posix,
    read_safetensors,
    refused,
    run,
)
from tests.support.processes import call, finish, start
from tests.support.small_checkpoints import npy_bytes, write_sparse, zip_bytes

SOURCE = SAMPLES / "int8.safetensors"
needs_full = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    path = tmp_path_factory.mktemp("streams") / "float.safetensors"
    run("dequantize", SOURCE, path)
    return path.read_bytes()


@pytest.fixture
def terminal():
    ends = os.openpty()
    yield ends
    for end in ends:
        os.close(end)


@pytest.mark.parametrize(("src", "dst"), [("-", "-"), ("/dev/stdin", "/dev/stdout")])
def test_stdout_carries_only_the_data(expected, src, dst):
    if src != "-":
        needs_posix(src)
    status, out, err = call("dequantize", src, dst, input=SOURCE.read_bytes())
    assert (status, out) == (0, expected) and "Wrote stdout" in err


def test_json_goes_to_stderr_when_stdout_carries_data(expected):
    status, out, err = call("dequantize", SOURCE, "-", "--json")
    assert (status, out, json.loads(err)["ok"]) == (0, expected, True)
    status, out, err = call("dequantize", "-", "-", "--json", input=SOURCE.read_bytes()[:-1])
    assert (status, out, json.loads(err)["error"]["code"]) == (2, b"", "truncated")


def test_fifos_at_both_ends(tmp_path, expected):
    for name in ("in", "out.npz"):
        os.mkfifo(tmp_path / name)
    process = start("dequantize", tmp_path / "in", tmp_path / "out.npz")
    (tmp_path / "in").write_bytes(SOURCE.read_bytes())
    assert (tmp_path / "out.npz").read_bytes() == expected
    assert finish(process)[0] == 0 and (tmp_path / "out.npz").is_fifo()


def test_process_substitution():
    needs_posix("/dev/fd")
    qtool, source = shlex.join(QTOOL), shlex.quote(str(SOURCE))
    script = (
        f"{qtool} compare <(cat {source}) <({qtool} dequantize {source} - -q --dtype f32) --exact "
        "--params-a <(echo '{}')"
    )
    done = subprocess.run(["bash", "-c", script], capture_output=True, cwd=ROOT)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("container", ["npy", "npz", "dump"])
def test_content_decides_what_a_pipe_holds(tmp_path, container):
    codes = np.arange(6, dtype=np.int8).reshape(2, 3)
    data = {"npy": npy_bytes(codes), "npz": zip_bytes({"stdin.npy": npy_bytes(codes)}, 8)}
    params = json.dumps({"*": {"type": "int8", "scale": 0.5, "shape": [2, 3]}})
    target = tmp_path / "x.safetensors"
    given = data.get(container, codes.tobytes())
    assert call("dequantize", "-", target, "--params", params, input=given)[0] == 0
    assert_same(read_safetensors(target)["stdin"], codes * np.float32(0.5))


def test_devices():
    assert "Wrote" in run("quantize", SOURCE, os.devnull).out
    assert "empty" in refused("inspect", os.devnull)
    needs_posix("/dev/zero")
    assert "only zeros" in refused("inspect", "/dev/zero")
    assert "over the limit" in refused("inspect", SOURCE, "--params", "/dev/zero")


def test_stdin_is_read_once():
    status, _, err = call("compare", "-", "-", input=SOURCE.read_bytes())
    assert status == 2 and "only one source" in err


def test_a_terminal_neither_gives_nor_takes_tensors(terminal):
    for dst, options in (("-", {"stdout": terminal[1]}), (os.ttyname(terminal[1]), {})):
        status, _, err = call("dequantize", SOURCE, dst, **options)
        assert status == 2 and "terminal" in err
    status, _, err = call("inspect", "-", stdin=terminal[1])
    assert status == 2 and "terminal" in err


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["inspect", SOURCE], 0),
        (["compare", SAMPLES / "float.safetensors", SOURCE, "--exact", "--json"], 1),
        (["dequantize", SOURCE, "-"], 2),
    ],
)
def test_a_closed_pipe_ends_the_run_quietly(arguments, status):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as stdout:
        assert call(*arguments, stdout=stdout) == (status, None, "")


def test_closed_standard_streams(tmp_path, expected):
    def close_all():
        os.closerange(0, 3)

    target = tmp_path / "x.safetensors"
    assert call("dequantize", SOURCE, target, preexec_fn=close_all)[0] == 0
    assert target.read_bytes() == expected
    for descriptor, arguments in ((0, ["-", target]), (1, [SOURCE, "-"])):
        status, _, err = call("dequantize", *arguments, preexec_fn=lambda n=descriptor: os.close(n))
        assert status == 2 and "is closed" in err


@needs_full
@pytest.mark.parametrize(
    "arguments",
    [
        ["dequantize", SOURCE, "-"],
        ["inspect", SOURCE],
        ["inspect", SOURCE, "--json"],
        ["inspect", "absent", "--json"],
    ],
)
def test_a_full_stdout_is_a_failure(arguments):
    with open("/dev/full", "wb") as stdout:
        status, _, err = call(*arguments, stdout=stdout)
    assert status == 2 and err.count("\n") == 1
    assert ("absent" if "absent" in arguments else "stdout: No space left") in err


@needs_full
def test_a_full_device_is_named():
    assert "/dev/full: No space left" in refused("dequantize", SOURCE, "/dev/full")


def test_progress_shows_on_a_terminal_and_ctrl_c_gives_the_cursor_back(tmp_path):
    source = write_sparse(tmp_path / "z.safetensors", {"w": ("BF16", [1 << 21, 1 << 15])})
    screen, line = os.openpty()
    process = start("quantize", source, os.devnull, stderr=line, env={"TERM": "xterm"})
    os.close(line)
    shown = b""
    with open(screen, "rb", buffering=0) as reader:
        while b"B/s" not in shown:
            shown += reader.read(4096)
        process.send_signal(signal.SIGINT)
        while b"\x1b[?25h" not in shown:
            shown += reader.read(4096)
        assert finish(process)[:2] == (-signal.SIGINT, b"")
    assert b"%" in shown and b"Traceback" not in shown


def test_one_tensor_of_standard_input():
    status, out, _ = call("inspect", "--json", "-::embed.weight", input=SOURCE.read_bytes())
    assert (status, [t["name"] for t in json.loads(out)["tensors"]]) == (0, ["embed.weight"])
    assert "'-::w' matches no tensor" in refused("inspect", SOURCE, "--include", "-::w")
