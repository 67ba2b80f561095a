"""The extension stays within its buffers and the C standard, whatever it is given."""

import os
import subprocess
import sys
import sysconfig

import pytest

from tests.support.toolchain import ROOT, SOURCES, build_flags, require


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="preloads the sanitizer as Linux does")
def test_fuzzing_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    compiler, library = require("gcc"), tmp_path / "_native.so"
    flags = [*build_flags(), "-Og", "-g1", "-fPIC", f"-I{sysconfig.get_path('include')}"]
    flags += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    builds = [
        subprocess.Popen([compiler, *flags, "-c", file], cwd=tmp_path)
        for file in SOURCES.glob("*.c")
    ]
    assert {build.wait() for build in builds} == {0}
    subprocess.run(
        [compiler, *flags, "-shared", *tmp_path.glob("*.o"), "-lm", "-o", library], check=True
    )
    runtime = subprocess.check_output([compiler, "-print-file-name=libasan.so"], text=True).strip()
    settings = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    seeds = os.environ.get("QTOOL_FUZZ_SEEDS", "150")
    command = [sys.executable, "-m", "tests.kernels.fuzz", library, seeds]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
