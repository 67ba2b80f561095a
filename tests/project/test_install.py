"""The package works outside the checkout, however it is installed, with a compiler or without."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.helpers import ROOT, SAMPLES

pytestmark = pytest.mark.slow


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


def check_install(requirement, folder, backend, **environment):
    site = folder / "site"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-cache-dir", "--target", site]
    call(*pip, requirement, env=os.environ | environment)
    isolated = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = call(sys.executable, "-c", "import qtool; print(qtool.__file__)", **isolated)
    assert where.startswith(str(site)) and (site / "qtool" / "py.typed").exists()
    program = site / "bin" / "qtool"
    assert f"backend {backend}" in call(program, "--version", **isolated)
    call(program, "dequantize", SAMPLES / "int8.safetensors", "f.npz", **isolated)
    gate = ["--min-sqnr", "40", "--html", "report.html"]
    call(program, "compare", SAMPLES / "float.safetensors", "f.npz", *gate, **isolated)


def test_a_wheel_built_from_the_sdist(tmp_path):
    source, ignored = (
        tmp_path / "source",
        shutil.ignore_patterns(".*", "*.so", "build", "*.egg-info"),
    )
    shutil.copytree(ROOT, source, ignore=ignored)
    call(sys.executable, "-m", "build", "--outdir", tmp_path, source)
    (wheel,) = tmp_path.glob("*-abi3-*.whl")
    check_install(wheel, tmp_path, "native")


def test_a_git_url_with_no_compiler(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    check_install(f"git+{ROOT.as_uri()}", tmp_path, "numpy", CC="no-such-compiler")


def test_a_wheel_built_by_zig_runs_the_same_instructions(tmp_path):
    pytest.importorskip("ziglang")
    if sysconfig.get_platform() != "linux-x86_64":
        pytest.skip("needs x86-64 Linux")
    command = [sys.executable, "-m", "building.wheels", "manylinux_2_17_x86_64"]
    call(*command, "--output", tmp_path, cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    has_avx2 = "avx2" in Path("/proc/cpuinfo").read_text()
    check_install(wheel, tmp_path, "native (AVX2)" if has_avx2 else "native")
