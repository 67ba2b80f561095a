"""The rows of the benchmark that time whole processes on files."""

import os
import shutil
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from tests.support.helpers import QTOOL, SAMPLES, measured

SCRIPT = [sys.executable, "-m", "benchmarks.scripts"]
LLAMA = "llama-quantize"


def process(data, *command, cpu_time=False):
    inputs = [p for p in command if isinstance(p, Path) and not p.is_relative_to(data.out)]
    files = [file for path in inputs for file in (path.iterdir() if path.is_dir() else [path])]

    def measure():
        subprocess.run(["cat", os.devnull, *files], stdout=subprocess.DEVNULL, check=True)
        data.clear()
        return measured(command, cpu_time=cpu_time)

    return measure


def ours(data, *arguments):
    return {"qtool": process(data, *QTOOL, *arguments, "--threads", data.threads, "--quiet")}


def cp(data, source=None):
    source = source or data.floats()
    return {"cp": process(data, "cp", "--reflink=never", source, data.out / "copy")}


def script(data, package, layout, source):
    command = [*SCRIPT, layout, source, data.out, data.threads]
    return {f"a {package} script": process(data, *command)} if find_spec(package) else {}


def llama_command(data, destination, kind):
    return [LLAMA, "--pure", data.gguf(), destination, kind, str(data.threads)]


def dequantize(layout, data):
    source = data.quantized("int8") if layout == "int8" else data.published(layout)
    out = data.out / ("model" if source.is_dir() else "model.safetensors")
    return ours(data, "dequantize", source, out) | cp(data) | script(data, "torch", layout, source)


def dequantize_gguf(data):
    if not (shutil.which(LLAMA) and find_spec("gguf")):
        return None
    quantize = partial(subprocess.run, check=True, capture_output=True)
    source = data.made("q4_k.gguf", lambda path: quantize(llama_command(data, path, "Q4_K")))
    job = ours(data, "dequantize", source, data.out / "model.safetensors", "--dtype", "float16")
    return job | cp(data) | script(data, "gguf", "gguf", source)


def quantize(options, data, kind=None, source="floats"):
    path = getattr(data, source)()
    job = ours(data, "quantize", path, data.out / "q.safetensors", *options.split())
    if kind is None:
        return job | cp(data, path)
    if not (shutil.which(LLAMA) and find_spec("gguf")):
        return None
    return job | {f"{LLAMA} {kind}": process(data, *llama_command(data, data.out / "q.gguf", kind))}


def quantize_mlx(data):
    return ours(data, "quantize", data.floats(), f"{data.out}/mlx/", "--layout", "mlx") | cp(data)


def dequantize_own(name, source, options, data):
    floats = getattr(data, source)()
    quantized = data.quantized(name, floats, **options)
    return ours(data, "dequantize", quantized, data.out / "f.safetensors") | cp(data, floats)


def compare(data):
    return ours(data, "compare", data.floats(), data.quantized("int8")) | cp(data)


def broadcast(data):
    row = data.made("row.npy", lambda path: np.save(path, np.ones(16, np.float32)))
    source = data.quantized("narrow-tensor", data.narrow(), per_tensor=True)
    job = ours(data, "elementwise", "add", source, row, data.out / "r.safetensors", "--scale", 0.01)
    return job | cp(data, data.narrow())


def tiny_job(data):
    job = ours(data, "dequantize", SAMPLES / "int8.safetensors", data.out / "f.safetensors")
    return job | {"`import numpy`": process(data, sys.executable, "-c", "import numpy")}


#: Each row's target, and a function from the data to its contenders.
ROWS = {
    "dequantize int8": (1.25, partial(dequantize, "int8")),
    "dequantize block FP8": (1.25, partial(dequantize, "block-fp8")),
    "dequantize packed int4": (1.25, partial(dequantize, "compressed-tensors")),
    "dequantize NF4": (1.25, partial(dequantize, "bitsandbytes")),
    "dequantize MXFP4": (1.25, partial(dequantize, "gpt-oss")),
    "dequantize GPTQ": (2, partial(dequantize, "gptq")),
    "dequantize GPTQ, act-order": (2, partial(dequantize, "gptq-act-order")),
    "dequantize AWQ": (2, partial(dequantize, "awq")),
    "dequantize GGUF Q4_K": (2, dequantize_gguf),
    "quantize to int8": (1.25, partial(quantize, "--type int8")),
    "quantize to FP8": (1.25, partial(quantize, "--type fp8")),
    "quantize to 4-bit MLX": (1.5, quantize_mlx),
    "compare with int8": (1.25, compare),
    "quantize to int8, groups of 32": (0.5, partial(quantize, "--group-size 32", kind="Q8_0")),
    "quantize to int4, minmax": (
        0.5,
        partial(quantize, "--type int4 --method minmax", kind="Q4_0"),
    ),
    "quantize to int4, mse": (0.2, partial(quantize, "--type int4", kind="Q4_K")),
    "a tiny job": (2, tiny_job),
    "quantize, scales along the last axis": (None, partial(quantize, "--axis -1")),
    "dequantize, scales along the last axis": (
        None,
        partial(dequantize_own, "columns", "floats", {"axis": -1}),
    ),
    "quantize, groups of 8": (None, partial(quantize, "--group-size 8")),
    "quantize, rows of 16": (None, partial(quantize, "", source="narrow")),
    "dequantize, rows of 16": (None, partial(dequantize_own, "narrow-rows", "narrow", {})),
    "add a row of 16 to int8": (None, broadcast),
}
