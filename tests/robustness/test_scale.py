"""Large inputs: past 32-bit counts and offsets, past the limit on open files, in bounded memory."""

import os
import shutil
import zipfile

import numpy as np
import pytest

from tests.support.helpers import assert_same, peak_megabytes, read_safetensors
from tests.support.processes import call, limited, start
from tests.support.small_checkpoints import float_model, write_sparse

LIMIT_MB = 256
MANY_THREADS = ("--threads", 64)
slow = pytest.mark.slow


@pytest.fixture
def scratch(tmp_path):
    """A folder that is deleted at once, unlike pytest's own."""
    yield tmp_path
    shutil.rmtree(tmp_path)


def size_and_tail(*arguments):
    """The length and the last bytes of what a command writes to stdout, none of it kept."""
    size, tail, buffer = 0, b"", memoryview(bytearray(1 << 20))
    with start(*arguments, "-", "-q", bufsize=0) as process:
        while count := process.stdout.readinto(buffer):
            size, tail = size + count, (tail + buffer[max(0, count - 64) : count])[-64:]
        assert process.wait() == 0, process.stderr.read()
    return size, tail


def test_more_shards_than_open_files(tmp_path):
    model, few = float_model(tmp_path / "model", 100), limited("NOFILE", 32)
    assert call("convert", model, tmp_path / "out", preexec_fn=few)[0] == 0
    assert call("compare", model, tmp_path / "out", "--exact", preexec_fn=few)[0] == 0
    assert_same(read_safetensors(tmp_path / "out")["w99"], read_safetensors(model)["w99"])


@slow
@pytest.mark.parametrize("rows", [1, 32769])
def test_a_tensor_of_more_than_2_to_the_31_values(scratch, rows):
    count = 32769 << 16
    entries = {"w": ("I8", [rows, count // rows]), "w_scale": ("F32", [rows, 1])}
    patches = [(count - 2, b"\x05\xf6"), (count, np.full(rows, 0.5, np.float32).tobytes())]
    source = write_sparse(scratch / "x.safetensors", entries, patches)
    if rows == 1:
        size, tail = size_and_tail(
            "quantize", source, "--type", "int4", "--method", "minmax", "--axis", 0
        )
        # The scale is 5/7 rounded up, so 2.5 and -5 are the codes 3 and -7.
        assert count // 2 < size < count // 2 + 1000 and tail[-4:-2] == b"\x00\x93"
    else:
        size, tail = size_and_tail("dequantize", source, "--dtype", "float16")
        assert 2 * count < size < 2 * count + 1000
        assert np.frombuffer(tail, np.float16)[-3:].tolist() == [0, 2.5, -5]


@slow
def test_an_npz_over_4_gib(scratch):
    count, last = (1 << 30) + 1000, np.float32([1, 2, 3])
    entries = {"large": ("F32", [count]), "after": ("F32", [3])}
    source = write_sparse(
        scratch / "x.safetensors", entries, [(4 * count - 12, last.tobytes() * 2)]
    )
    assert peak_megabytes("convert", source, scratch / "x.npz") < LIMIT_MB
    with np.load(scratch / "x.npz") as archive:
        assert_same(archive["after"], last)
    with zipfile.ZipFile(scratch / "x.npz") as archive:
        assert archive.getinfo("large.npy").file_size == 128 + 4 * count
    size, tail = size_and_tail("convert", scratch / "x.npz")
    assert size > 4 * count and tail[-28:] == bytes(4) + last.tobytes() * 2


@slow
def test_100000_tensors(scratch):
    names = [f"model.layers.{n // 100}.experts.{n % 100}.weight" for n in range(100_000)]
    source = write_sparse(scratch / "x.safetensors", dict.fromkeys(names, ("BF16", [4, 32])))
    codes, out = scratch / "q.safetensors", scratch / "y.safetensors"
    commands = [
        ["quantize", source, codes, "--json"],
        ["inspect", codes],
        ["check", codes],
        ["compare", source, codes, "--html", scratch / "r.html"],
        ["dequantize", codes, out],
        ["elementwise", "add", source, source, out],
        ["convert", source, out],
    ]
    peaks = {" ".join(map(str, command)): peak_megabytes(*command) for command in commands}
    assert max(peaks.values()) < LIMIT_MB, peaks
    assert read_safetensors(out).keys() == set(names)


@slow
@pytest.mark.parametrize(
    "command",
    [
        "quantize floats --per-tensor",
        "quantize floats --axis 1",
        "quantize floats --type uint8 --group-size 1",
        "quantize floats --type fp8 --block-shape 128,128",
        "quantize floats --type nvfp4",
        "quantize row --type uint8 --group-size 32",
        "quantize fortran --type int4 --method minmax",
        "dequantize codes",
        "elementwise add codes column",
        "convert fortran",
    ],
)
def test_memory_is_bounded_with_many_threads(scratch, backend, command, monkeypatch):
    monkeypatch.setenv("QTOOL_BACKEND", backend)
    side = 8192 if backend == "native" else 4096  # NumPy's temporaries are what would show
    layouts = {
        "floats": {"w": ("F32", [side, side])},
        "row": {"w": ("F32", [1, side * side])},
        "column": {"w": ("F32", [side, 1])},
        "codes": {"w": ("I8", [side, side]), "w_scale": ("F32", [side, side // 32])},
    }
    paths = {name: write_sparse(scratch / name, entries) for name, entries in layouts.items()}
    paths["fortran"] = scratch / "w.npy"
    np.lib.format.open_memmap(paths["fortran"], "w+", np.float32, (side, side), True)
    arguments = [paths.get(word, word) for word in command.split()]
    assert peak_megabytes(*arguments, os.devnull, *MANY_THREADS) < LIMIT_MB


@slow
@pytest.mark.parametrize("type", ["uint4", "nf4"])
def test_memory_is_bounded_in_the_search_for_scales(scratch, backend, type, monkeypatch):
    monkeypatch.setenv("QTOOL_BACKEND", backend)
    shape = [4096 if backend == "native" else 1024, 4096]  # enough to occupy every thread
    source = write_sparse(scratch / "x.safetensors", {"w": ("F32", shape)})
    options = ["--type", type, "--method", "mse", *MANY_THREADS]
    assert peak_megabytes("quantize", source, os.devnull, *options) < LIMIT_MB


@slow
def test_scales_are_freed_as_they_are_written(scratch):
    peaks = []
    for count in (6, 60):  # each tensor's scales take 4 MB
        entries = {f"w{n}": ("BF16", [2048, 2048]) for n in range(count)}
        source = write_sparse(scratch / "x.safetensors", entries)
        peaks.append(peak_megabytes("quantize", source, os.devnull, "--group-size", 4))
    assert peaks[1] < peaks[0] + 30


@slow
def test_a_large_deflated_member_is_not_inflated_in_memory(scratch):
    with (
        zipfile.ZipFile(scratch / "x.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("w.npy", "w") as member,
    ):
        np.lib.format.write_array(member, np.zeros((8192, 8192), np.float32))
    assert peak_megabytes("convert", scratch / "x.npz", os.devnull) < LIMIT_MB
