"""Running the command line, and making and reading safetensors files without qtool."""

import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest import SkipTest

import ml_dtypes
import numpy as np
import pytest
import safetensors

from qtool.cli.app import invoke

ROOT = Path(__file__).resolve().parents[2]
SAMPLES = ROOT / "samples"
QTOOL = [sys.executable, "-m", "qtool"]

DTYPES = {
    "BOOL": np.bool_,
    **{
        f"{s[:1].upper() or 'I'}{n}": np.dtype(f"{s}int{n}")
        for s in ("", "u")
        for n in (8, 16, 32, 64)
    },
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
SPELLINGS = {np.dtype(dtype): spelling for spelling, dtype in DTYPES.items()}


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


def run(*arguments, status=0):
    """The command line, in this process. Fails unless it ends with `status` (None: any)."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        code = invoke([json.dumps(a) if isinstance(a, dict) else str(a) for a in arguments])
    assert status is None or code == status, out.getvalue()[-2000:] + err.getvalue()
    return Outcome(code, out.getvalue(), err.getvalue())


def refused(*arguments):
    """The message of a command line that must end with status 2."""
    return run(*arguments, status=2).err


def needs_posix(what):
    """On Windows, skip the rest of the test. `tmp_path` shrugs this off when it tries a link."""
    if sys.platform == "win32":
        raise SkipTest(f"needs POSIX: {what}")


def measured(command, status=0, cpu_time=False):
    """A command's seconds, by the clock or of `cpu_time`, and its peak resident megabytes.

    It is started by a small process, since a child's peak begins at its parent's size.
    """
    needs_posix("getrusage")
    probe = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode;"
        "usage = resource.getrusage(resource.RUSAGE_CHILDREN);"
        "cpu = usage.ru_utime + usage.ru_stime;"
        "print(status, time.perf_counter() - start, cpu, usage.ru_maxrss)"
    )
    command = [sys.executable, "-S", "-c", probe, *map(str, command)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=ROOT)
    code, elapsed, cpu, peak = map(float, done.stdout.split())
    assert code == status, done.stderr
    return cpu if cpu_time else elapsed, peak * (1 if sys.platform == "darwin" else 1024) / 1e6


def peak_megabytes(*arguments, status=0):
    """The peak resident memory of the command line, in a process of its own."""
    return measured([*QTOOL, *arguments], status)[1]


def write_safetensors(path, tensors, metadata=None):
    """Write arrays of any dtype, in the order given."""
    header, offset = {"__metadata__": metadata} if metadata else {}, 0
    tensors = {name: np.asarray(array) for name, array in tensors.items()}
    for name, array in tensors.items():
        span = [offset, offset := offset + array.nbytes]
        header[name] = {"dtype": SPELLINGS[array.dtype], "shape": array.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    data = b"".join(array.tobytes() for array in tensors.values())
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def read_safetensors(path):
    """The arrays of a file or a folder, as the safetensors library reads them."""
    paths = sorted(Path(path).glob("*.safetensors")) if Path(path).is_dir() else [Path(path)]
    return {
        name: np.frombuffer(entry["data"], DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for file in paths
        for name, entry in safetensors.deserialize(file.read_bytes())
    }


def read_metadata(path):
    with safetensors.safe_open(path, framework="numpy") as file:
        return file.metadata()


def assert_same(actual, expected):
    """Equal in dtype, shape and bits, except that any NaN equals any NaN."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = f"u{actual.itemsize}"
    with np.errstate(invalid="ignore"):
        differs = (actual.view(bits) != expected.view(bits)) & (
            (actual == actual) | (expected == expected)
        )
    assert not differs.any(), (
        f"{differs.sum()} of {differs.size} differ, first at {np.argwhere(differs)[0]}: "
        f"{actual[differs][:4]} instead of {expected[differs][:4]}"
    )


def corpus_cases(name):
    """The cases of one conformance set as pytest parameters, with their folder under `root`.

    The corpus lies beside the checkout, or where QTOOL_CORPUS says. If absent, one case skips.
    """
    root = Path(os.environ.get("QTOOL_CORPUS") or ROOT.parent / "shared" / "conformance") / name
    if not (root / "cases.json").is_file():
        reason = f"the conformance set '{name}' is absent; set QTOOL_CORPUS"
        return [pytest.param(None, marks=pytest.mark.skip(reason=reason), id="no-corpus")]
    cases = json.loads((root / "cases.json").read_text())
    cases = cases["cases"] if isinstance(cases, dict) else cases
    return [pytest.param({**case, "root": root}, id=case["name"]) for case in cases]
