"""llama.cpp as a peer: its programs from PATH, and its converter from QTOOL_LLAMA_CPP."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

#: Importing torch is most of the converter's time, so one process converts many models.
_MANY = """
import json, runpy, sys
script, jobs = sys.argv[1], json.loads(sys.argv[2])
sys.path.insert(0, script.rpartition("/")[0])
for arguments in jobs:
    sys.argv = [script, *arguments]
    runpy.run_path(script, run_name="__main__")
"""


def converter():
    """The script, in a checkout of llama.cpp or in llama-cpp-python's `vendor/llama.cpp`."""
    script = Path(os.environ.get("QTOOL_LLAMA_CPP", "")) / "convert_hf_to_gguf.py"
    return script.resolve() if script.is_file() else None


def convert_all(jobs):
    """`jobs` are (folder, file, type)."""
    if not converter():
        pytest.skip("needs llama.cpp's source; set QTOOL_LLAMA_CPP")
    listed = [
        [str(folder), "--outfile", str(file), "--outtype", type] for folder, file, type in jobs
    ]
    _succeeded([sys.executable, "-c", _MANY, converter(), json.dumps(listed)])


def _succeeded(command):
    done = subprocess.run(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert done.returncode == 0, done.stderr[-1000:]
    return done


def program(name, *arguments):
    if not shutil.which(name):
        pytest.skip(f"{name} is not on PATH")
    return _succeeded([name, *arguments])


def tokenize(model, text):
    (prompt := model.with_suffix(".txt")).write_bytes(text.encode())
    done = program("llama-tokenize", "-m", model, "-f", prompt, "--ids", "--no-escape")
    return json.loads(done.stdout)


def complete(model, prompt, count):
    options = "--temp", 0, "-no-cnv", "--no-warmup", "-t", 1, "-c", 64, "--fit", "off"
    return program("llama-completion", "-m", model, "-p", prompt, "-n", count, *options).stdout


def planned_types(model, mix, *options):
    """What `llama-quantize --dry-run` gives each tensor, in the spelling of the gguf package."""
    log = program("llama-quantize", "--dry-run", *options, model, mix).stderr
    rows = re.findall(r"^\[ *\d+/ *\d+\] (\S+) .*?type = +(\w+), size(?:.*\((\w+)\))?", log, re.M)
    return {name: (new or old).upper() for name, old, new in rows}
