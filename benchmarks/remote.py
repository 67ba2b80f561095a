"""The rows of the benchmark that read from a URL, on a local server that delays each request."""

import atexit
import shutil
import subprocess
import sys
from importlib.util import find_spec

from benchmarks.on_disk import ours, process
from tests.support.helpers import ROOT

DELAY = 0.05


def serve(folder):
    command = [sys.executable, "-m", "tests.support.web_server", folder, str(DELAY)]
    server = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    atexit.register(server.kill)
    return server.stdout.readline().strip()


def quantize(options, data):
    """The target is for the ratio to the local job."""
    if not (shutil.which("curl") and find_spec("aiohttp")):
        return None
    source, out = data.floats(), data.out / "q.safetensors"
    url = f"{serve(source.parent)}/{source.name}"
    download = process(data, "curl", "-sSf", "--noproxy", "*", "-o", data.out / "copy", url)
    local = ours(data, "quantize", source, out, *options)["qtool"]
    peers = {"a download by curl": download, "the local job": local}
    return ours(data, "quantize", url, out, *options) | peers


ROWS = {
    "quantize int8 from a URL": (2, lambda data: quantize([], data)),
    "quantize int4 from a URL": (2, lambda data: quantize(["--type", "int4"], data)),
}
