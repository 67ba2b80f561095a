"""The rows of the benchmark that write GGUF files."""

import shutil
import sys
from importlib.util import find_spec

import qtool
from benchmarks.on_disk import LLAMA, ours, process
from tests.support import llama_cpp
from tests.support.adapters import lora_factors, write_adapter
from tests.support.helpers import QTOOL
from tests.support.hub import download

REAL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def from_gguf(mix, data):
    if not (shutil.which(LLAMA) and find_spec("gguf")):
        return None
    source, out = data.gguf(), data.out / "q.gguf"
    theirs = process(data, LLAMA, source, out, mix, str(data.threads))
    return ours(data, "quantize", source, out, "--type", mix) | {LLAMA: theirs}


def from_folder(mix, data):
    """A real model, whatever `--size` is. It is downloaded: 3.4 GB."""
    if not (shutil.which(LLAMA) and llama_cpp.converter() and find_spec("torch")):
        return None
    folder, floats, out = download(REAL), data.out / "f.gguf", data.out / "q.gguf"
    steps = '"$0" "$1" "$2" --outtype bf16 --outfile "$3"'
    steps += f' && {LLAMA} "$3" "$4" {mix} {data.threads}'
    command = "sh", "-c", steps, sys.executable, llama_cpp.converter(), folder, floats, out
    theirs = {f"the converter, then {LLAMA}": process(data, *command)}
    return ours(data, "quantize", folder, out, "--type", mix) | theirs


def with_adapter(base, data):
    """CPU time, with a LoRA on every linear layer and without it."""
    if not find_spec("gguf"):
        return None
    shapes = {tensor.name: tensor.shape for tensor in qtool.files.inspect(base).tensors}
    factors = lora_factors(shapes, rank=16, endings="_proj.weight", size=0.01)
    lora = write_adapter(data.folder / "lora", factors, r=16)
    command = *QTOOL, "quantize", "--type", "Q4_K_M", "--threads", data.threads, "--quiet"
    out = data.out / "q.gguf"
    return {
        "qtool": process(data, *command, lora, out, "--base", base, cpu_time=True),
        "its base alone": process(data, *command, base, out, cpu_time=True),
    }


ROWS = {
    "GGUF to Q4_K_M": (0.33, lambda data: from_gguf("Q4_K_M", data)),
    "GGUF to Q8_0": (0.4, lambda data: from_gguf("Q8_0", data)),
    "SmolLM2-1.7B folder to Q4_K_M": (None, lambda data: from_folder("Q4_K_M", data)),
    "adapter on SmolLM2-1.7B": (1.3, lambda data: with_adapter(download(REAL), data)),
    "adapter on SmolLM2-135M": (1.3, lambda data: with_adapter(download(SMALL), data)),
}
