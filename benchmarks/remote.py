"""The rows of the benchmark that read from a URL, on a local server that delays each request."""

import atexit
import os
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec

from benchmarks.on_disk import ours, process
from tests.support.helpers import QTOOL, ROOT

DELAY = 0.05


def serve(folder):
    command = [sys.executable, "-m", "tests.support.web_server", folder, str(DELAY)]
    server = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    atexit.register(server.kill)
    return server.stdout.readline().strip()


def quantize(options, data):
    """The target is for the ratio to the local job."""
    if not (shutil.which("curl") and find_spec("fsspec")):
        return None
    source, out = data.floats(), data.out / "q.safetensors"
    url = f"{serve(source.parent)}/{source.name}"
    curl = "curl", "-sSf", "--noproxy", "*", url, "-o"
    job = *QTOOL, "quantize", source, out, *options, "--threads", data.threads, "--quiet"
    # What the bytes cost to send and receive on these cores, with nothing waiting for them.
    beside = f'{shlex.join([*curl, os.devnull])} & "$@" && wait $!'
    peers = {
        "a download by curl": process(data, *curl, data.out / "copy"),
        "the local job": process(data, *job),
        "the local job beside curl": process(data, "sh", "-c", beside, "sh", *job),
    }
    return ours(data, "quantize", url, out, *options) | peers


ROWS = {
    "quantize int8 from a URL": (2, lambda data: quantize([], data)),
    "quantize int4 from a URL": (2, lambda data: quantize(["--type", "int4"], data)),
}
