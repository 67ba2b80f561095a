"""The kernels, cross-compiled for AArch64 and run under QEMU, give NumPy's bytes."""

import re
import struct
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tests.support import kernel_cases
from tests.support.toolchain import SOURCES, build_flags, require

native = pytest.importorskip("qtool.kernels.native", exc_type=ImportError)
pytestmark = pytest.mark.slow

RECORD = struct.Struct("<4qd")
NONE, INTEGER, REAL, TEXT, TUPLE, BUFFER = range(6)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("arm") / "driver"
    files = Path(__file__).with_name("driver.c"), SOURCES / "baseline.c"
    flags = *build_flags(), "-g", "-Wall", "-Wextra", "-Werror", "-static", f"-I{SOURCES}"
    subprocess.run(
        [require("aarch64-linux-gnu-gcc"), *flags, *files, "-lm", "-o", path], check=True
    )
    return path


def flattened(values):
    for value in values:
        yield value
        if isinstance(value, tuple):
            yield from flattened(value)


def is_output(value):
    return isinstance(value, np.ndarray) and value.flags.writeable and value.flags.c_contiguous


def record(value):
    if isinstance(value, np.ndarray):
        return RECORD.pack(BUFFER, is_output(value), 0, value.nbytes, 0) + value.tobytes()
    if isinstance(value, str):
        return RECORD.pack(TEXT, 0, 0, len(value), 0) + value.encode()
    if isinstance(value, tuple):
        return RECORD.pack(TUPLE, 0, len(value), 0, 0)
    if isinstance(value, float):
        return RECORD.pack(REAL, 0, 0, 0, value)
    return RECORD.pack(NONE if value is None else INTEGER, 0, value or 0, 0, 0)


def run_remotely(process, *arguments):
    values = list(flattened(arguments))
    process.stdin.write(struct.pack("<q", len(values)) + b"".join(map(record, values)))
    process.stdin.flush()
    for array in filter(is_output, values):
        array.reshape(-1).view(np.uint8)[:] = np.frombuffer(process.stdout.read(array.nbytes), "u1")
    results = RECORD.iter_unpack(process.stdout.read(RECORD.size * process.stdout.read(1)[0]))
    return tuple(real if kind == REAL else integer for kind, _, integer, _, real in results)


@pytest.mark.parametrize("kernel", [*kernel_cases.KERNELS, kernel_cases.every_float16])
def test_the_bytes_are_numpys(program, kernel, monkeypatch):
    command = [require("qemu-aarch64"), program]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        monkeypatch.setattr(native, "_run", partial(run_remotely, process))
        kernel_cases.assert_backends_agree(
            kernel, range(1 if kernel is kernel_cases.every_float16 else 300)
        )


#: For each source file, vector instructions that its loops must have become.
HOT_LOOPS = {
    "piece.h": [r"fmul\tv.*4s", r"shl\tv.*8h"],
    "decode.h": [r"cmgt\tv.*8h"],
    "source.h": [r"fadd\tv.*4s", r"fdiv\tv.*4s"],
    "encode.h": [r"fdiv\tv.*4s"],
    "fused.h": [r"fdiv\tv.*4s", r"fmul\tv.*4s"],
    "linear.h": [r"m(ul|la)\tv.*4s"],
    "groups.h": [r"fmul\tv.*4s", r"frintn\tv.*4s"],
    "feedback.h": [r"fmul\tv.*4s", r"fadd\tv.*4s"],
    "sums.h": [r"fmul\tv.*2d", r"fadd\tv.*2d"],
    "search.h": [r"fmul\tv.*4s", r"fadd\tv.*4s"],
    "ggml_linear.h": [r"fmul\tv.*4s"],
    "ggml_tables.h": [r"fmul\tv.*4s", r"tbl\tv.*16b"],
    "bits.h": [r"(st2|zip1)\t.*16b"],
    "transpose.h": [r"zip1\tv.*16b", r"zip1\tv.*4s"],
    "ranges.h": [r"fcmgt\tv.*4s", r"fmaxv\t.*4s"],
}


def test_the_hot_loops_are_vectorized_and_never_fused(program):
    command = [require("aarch64-linux-gnu-objdump"), "-dl", "--inlines", program]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = dict.fromkeys(HOT_LOOPS, "")
    # Each run of instructions follows its source line and the lines that it was inlined into.
    for places, lines in re.findall(r"((?:^\S.*\n)+)((?: .*\n)+)", listing, re.M):
        for file in set(re.findall(r"/csrc/(\w+\.h):", places)):
            code[file] = code.get(file, "") + lines
    missing = [
        (file, op) for file in HOT_LOOPS for op in HOT_LOOPS[file] if not re.search(op, code[file])
    ]
    assert not missing
    assert not re.search(r"\t(fml[as]|fn?madd|fn?msub)\t", "".join(code.values()))
