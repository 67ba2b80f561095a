"""llama.cpp as a peer: the programs of two builds, and the converter.

The build `B9222` is on PATH, and the build `NEWER` is in the folder QTOOL_NEWER_LLAMA_CPP. The
converter is in the newer one's source, at QTOOL_LLAMA_CPP. A test skips if what it needs is absent.
"""

import importlib
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

B9222, NEWER = "b9222", "newer"
BUILDS = (B9222, NEWER)

#: One thread, and nothing rounded that need not be.
EXACT = ("-t", 1, "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--fit", "off")


def program(name, *arguments, build=B9222):
    """Run one of llama.cpp's programs, which must succeed."""
    folder = os.environ.get("QTOOL_NEWER_LLAMA_CPP", "") if build == NEWER else None
    if not (path := shutil.which(name, path=folder)):
        where = "in QTOOL_NEWER_LLAMA_CPP" if build == NEWER else "on PATH"
        pytest.skip(f"{name} is not {where}")
    command = [path, *map(str, arguments)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=300)
    # Decoded here, since subprocess would change the line endings in the text of tokens.
    done.stdout, done.stderr = (out.decode(errors="replace") for out in (done.stdout, done.stderr))
    assert done.returncode == 0, f"{name} ({build}) failed:\n{done.stderr[-1500:]}"
    return done


def output_with(ending, name, *arguments, build=B9222):
    """Run a program until its output has `ending`. It can exit before its log is all written."""
    for _ in range(20):
        done = program(name, *arguments, build=build)
        if ending in done.stdout + done.stderr:
            return done
    pytest.fail(f"{name} ({build}) never printed {ending!r}:\n{done.stderr[-1500:]}")


@contextmanager
def _text_file(text):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "text.txt")).write_bytes(text.encode())
        yield path


def tokenize(model, text, build=B9222):
    with _text_file(text) as path:
        options = "-f", path, "--ids", "--no-escape"
        return json.loads(program("llama-tokenize", "-m", model, *options, build=build).stdout)


def printed(model, text, build=B9222):
    """The text that llama.cpp prints for the tokens of `text`, with no BOS put before them."""
    with _text_file(text) as path:
        options = "-f", path, "--no-bos", "--no-escape"
        listing = program("llama-tokenize", "-m", model, *options, build=build).stdout
    return "".join(re.findall(r" *\d+ -> '(.*?)'\n(?= *\d+ -> '|\Z)", listing, re.DOTALL))


def stop_tokens(model, build=B9222):
    """The ids at which llama.cpp stops generating."""
    verbose = ["-v"] if build == NEWER else []
    arguments = "llama-tokenize", "-m", model, "-p", "a", *verbose
    log = output_with("max token length", *arguments, build=build).stderr
    return {int(number) for number in re.findall(r"EOG token += (\d+)", log)}


class Predictions(NamedTuple):
    ids: list[int]
    logits: np.ndarray  # [tokens, vocabulary]


def predictions(model, text, build=B9222, context=256):
    """The logits at each token of a text, which must fit in the context."""
    gguf = pytest.importorskip("gguf")
    with _text_file(text) as path:
        results = path.with_name("results.gguf")
        options = "-f", path, "-o", results, "-c", context, "-b", context, *EXACT
        program("llama-results", "-m", model, *options, build=build)
        arrays = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(results).tensors}
    return Predictions(
        arrays["tokens"].tolist(), arrays["logits"].reshape(len(arrays["tokens"]), -1)
    )


def embedding(model, text, build=B9222):
    """The text's embedding, of length one."""
    options = "-p", text, "--no-escape", "-c", 256, "--embd-output-format", "array", *EXACT
    output = output_with("]]\n", "llama-embedding", "-m", model, *options, build=build).stdout
    (vector,) = json.loads(output)
    return np.array(vector)


def complete(model, prompt, count, build=B9222):
    options = "--temp", 0, "-no-cnv", "--no-warmup", "-t", 1, "-c", 64, "--fit", "off"
    arguments = "-m", model, "-p", prompt, "-n", count, *options
    return program("llama-completion", *arguments, build=build).stdout


def planned_types(model, mix, *options):
    """What the newer `llama-quantize --dry-run` gives each tensor, by the gguf package's names."""
    log = program("llama-quantize", "--dry-run", *options, model, mix, build=NEWER).stderr
    rows = re.findall(r"^\[ *\d+/ *\d+\] (\S+) .*?type = +(\w+), size(?:.*\((\w+)\))?", log, re.M)
    return {name: (new or old).upper() for name, old, new in rows}


def converter():
    """The script, in a checkout of llama.cpp or in llama-cpp-python's `vendor/llama.cpp`."""
    script = Path(os.environ.get("QTOOL_LLAMA_CPP", "")) / "convert_hf_to_gguf.py"
    return script.resolve() if script.is_file() else None


def convert(folder, file, type, *options, pre_tokenizer=None):
    """Run the converter, in this process since importing torch is most of its time.

    It knows only published tokenizers, by a hash. `pre_tokenizer` is the name to give any other.
    """
    if not (script := converter()):
        pytest.skip("needs llama.cpp's source; set QTOOL_LLAMA_CPP")
    arguments = [str(word) for word in (script, folder, "--outfile", file, "--outtype", type)]
    with _converters_packages(script.parent), mock.patch("sys.argv", [*arguments, *options]):
        if pre_tokenizer:
            text_model = importlib.import_module("conversion.base").TextModel
            text_model.get_vocab_base_pre = lambda *_: pre_tokenizer
        runpy.run_path(str(script), run_name="__main__")
    return file


@contextmanager
def _converters_packages(source):
    """Import the converter's own `gguf` in place of the installed one, and forget it afterwards.

    Each conversion starts afresh, since the converter keeps its options in its classes.
    """

    def unload():
        names = [name for name in sys.modules if name.split(".")[0] in ("gguf", "conversion")]
        return {name: sys.modules.pop(name) for name in names}

    installed = unload()
    try:
        with mock.patch("sys.path", [str(source), str(source / "gguf-py"), *sys.path]):
            yield
    finally:
        unload()
        sys.modules.update(installed)
