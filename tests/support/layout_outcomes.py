"""What becomes of a `Model` when it is dequantized."""

import json
import re
import tempfile
from pathlib import Path

import numpy as np

from tests.support.helpers import assert_same, read_safetensors, run
from tests.support.layout_samples import PLAIN


def dequantize(model, tmp_path, *options, status=0):
    """The outcome, and the folder that holds `in` and `out`."""
    root = Path(tempfile.mkdtemp(dir=tmp_path))
    source = model.write(root / "in")
    outcome = run("dequantize", source, root / "out", "--dtype", "float32", *options, status=status)
    return outcome, root


def assert_values(model, folder):
    tensors = read_safetensors(folder)
    assert tensors.keys() == {model.name, *PLAIN}
    np.testing.assert_array_equal(tensors[model.name], model.values, strict=True)
    for name, array in PLAIN.items():
        assert_same(tensors[name], array)


def assert_reads(model, tmp_path, *options):
    """Returns what was written to standard error."""
    outcome, root = dequantize(model, tmp_path, *options)
    assert_values(model, root / "out")
    return outcome.err


def refusal(model, tmp_path, *options):
    """The message with which it is refused; `inspect` still lists it, and `check` fails it."""
    outcome, root = dequantize(model, tmp_path, *options, status=2)
    assert not (root / "out").exists()
    assert run("inspect", root / "in", "--json", *options).json["tensors"]
    assert run("check", root / "in", "--json", *options, status=1).json["tensors"]
    return outcome.err


def suggested_params(message):
    return json.loads(re.search(r"--params '(\{.*\})'", message)[1])
