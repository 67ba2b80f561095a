"""Every published checkpoint, converted in every way: it is refused, or no value changes."""

import os

import numpy as np
import pytest

from qtool.layouts import WRITERS
from tests.support.helpers import corpus_cases, read_safetensors, run

#: What has to succeed, by the start of a case's name: (layout, destination).
EXPECTED = {
    ("gptq-", "awq-", "autoround", "ct-int8", "ct-w", "ct-fp8", "ct-mx", "ct-mixed", "ct-moe"): [
        ("compressed-tensors", "folder/"),
        ("qtool", "file.npz"),
    ],
    ("ct-nvfp4", "bnb-nf4", "mxfp4", "torchao", "onnx_qdq", "tflite_int8"): [("qtool", "file.npz")],
    ("fp8-", "ct-fp8-block", "modelopt-fp8"): [("block-fp8", "folder/")],
    ("comfy-", "fp8-tensor", "modelopt-"): [("comfyui", "file.safetensors")],
    ("ct-", "fp8-", "gptq-", "awq-", "mlx-", "bnb-", "quanto", "torchao"): [(None, "folder/")],
}
#: These are in activation order, which only their own layouts hold.
SCATTERED = ("gptq-4bit-descact-asym", "gptq-3bit", "gptq-autogptq", "ct-w4-actorder-gidx")


def values(path, scratch):
    scratch.unlink(missing_ok=True)
    run("dequantize", path, scratch, "--dtype", "float32", "--cast", "all", "--threads", 1)
    return read_safetensors(scratch)


def assert_converts(source, destination, layout, expected, scratch):
    """Whether it was written. If so, with the expected values."""
    options = ["--layout", layout] if layout else []
    options += ["--allow", "tensors"] if layout == "block-fp8" else []  # for partial tiles
    outcome = run("convert", source, destination, *options, "--threads", 1, status=None)
    if outcome.status:
        assert outcome.status == 2
        assert ";" in outcome.err, f"no advice in: {outcome.err}"
        assert not os.path.exists(destination)
        return False
    actual = values(destination, scratch)
    assert actual.keys() == expected.keys(), (layout, destination)
    for name, array in expected.items():
        assert np.array_equal(actual[name], array, equal_nan=True), (layout, destination, name)
    return True


@pytest.mark.slow
@pytest.mark.parametrize("case", [*corpus_cases("layouts"), *corpus_cases("containers")])
def test_every_conversion_is_exact_or_refused(case, tmp_path):
    name, source, scratch = case["name"], case["root"] / case["input"], tmp_path / "v.safetensors"
    if name == "quanto-int4":
        pytest.skip("its shapes are stored nowhere")
    if name.startswith(("gguf", "onnx", "tflite")):
        pytest.importorskip(name.partition("_")[0])
    expected, written = values(source, scratch), set()
    for layout in (None, *WRITERS):
        (folder := tmp_path / str(layout)).mkdir()
        for target in ("folder/", "file.safetensors", "file.npz"):
            if assert_converts(source, f"{folder}/{target}", layout, expected, scratch):
                written.add((layout, target))
    required = {
        pair for starts, pairs in EXPECTED.items() if name.startswith(starts) for pair in pairs
    }
    assert written >= ({(None, "folder/")} if name in SCATTERED else required)

    if ("qtool", "folder/") in written:
        for layout in {layout for layout, target in required if layout not in (None, "qtool")}:
            back = f"{tmp_path}/{layout}/back" + (".safetensors" if layout == "comfyui" else "/")
            assert assert_converts(tmp_path / "qtool/folder", back, layout, expected, scratch)
