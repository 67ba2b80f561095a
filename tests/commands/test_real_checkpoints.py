"""Healthy checkpoints of every kind must be quiet, and every tensor of them must show."""

import numpy as np
import pytest

from qtool.schemes.types import SCALED_TYPES
from tests.support.checking import checked, found
from tests.support.helpers import (
    corpus_cases,
    peak_megabytes,
    read_safetensors,
    run,
    write_safetensors,
)
from tests.support.terminal import on_screen

CASES = [*corpus_cases("layouts"), *corpus_cases("containers")]


@pytest.mark.parametrize("case", CASES)
def test_published_layouts_and_containers(case):
    source = case["root"] / case["input"]
    if source.suffix in (".gguf", ".onnx", ".tflite"):
        pytest.importorskip(source.suffix[1:])
    result = checked(source)
    # One model's made-up biases really do exceed float16.
    assert {code for codes in found(result).values() for code in codes} <= (
        {"warning float16_overflow"} if case["name"] == "tflite_unnamed_int16" else set()
    )
    screen = on_screen("inspect", source)
    assert len(screen) < 60 and max(map(len, screen)) <= 80

    tensor = max(result["tensors"], key=lambda t: (t["layout"] is not None, np.prod(t["shape"])))
    place, corner = f"{source}::{tensor['name']}", (slice(-2, None),) * len(tensor["shape"])
    arguments = "show", place, "--slice", ",".join(["-2:"] * len(corner))
    [entry] = run(*arguments, "--json").json["tensors"]
    expected = read_safetensors(case["root"] / case["expected"])[tensor["name"]].astype(float)
    close = {"abs": np.abs(expected).max() / 64}  # the references are often bfloat16
    assert np.array(entry["values"]) == pytest.approx(expected[corner], **close)
    assert (entry["min"], entry["max"]) == pytest.approx((expected.min(), expected.max()), **close)
    assert "values" in run(*arguments).out


@pytest.mark.parametrize("type", SCALED_TYPES)
def test_honest_quantization_is_quiet(tmp_path, type):
    rng, shape = np.random.default_rng(5), (32, 256)
    tensors = {
        "normal": rng.normal(0, 0.05, shape),
        "uniform": rng.uniform(-1, 1, shape),
        "outliers": rng.standard_t(2, shape),
        "positive": np.maximum(rng.normal(0, 1, shape), 0),
        "narrow": rng.normal(0, 1, (512, 4)),
        "norm": rng.normal(1, 0.02, 512),
    }
    source = write_safetensors(tmp_path / "float.safetensors", tensors)
    run("quantize", source, tmp_path / "q.safetensors", "--type", type, "--min-rank", 0)
    assert found(checked(tmp_path / "q.safetensors")) == {}


@pytest.mark.peers
@pytest.mark.parametrize("type", [None, "int8", "uint4", "fp8", "mxfp4"])
def test_a_real_model_is_quiet(tmp_path, type):
    hub = pytest.importorskip("huggingface_hub")
    model = hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    if type:
        run("quantize", model, model := tmp_path / "q.safetensors", "--type", type)
    assert found(checked(model)) == {}


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1 << 13, 1 << 13), (1 << 26,)])
def test_memory_ignores_the_size_of_a_tensor(tmp_path, shape):
    codes = np.resize(np.arange(-127, 128, dtype=np.int8), shape)
    path = write_safetensors(tmp_path / "t.safetensors", {"w": codes, "w_scale": np.float32(1)})
    nudged = "--params-b", '{"w": {"scale": 1.0000002}}', "--min-sqnr", 0
    for arguments in (
        ["check", path],
        ["show", path, "--slice", ",".join(f"::{n // 200}" for n in shape)],
        ["compare", path, path, *nudged, "--html", tmp_path / "report.html"],
    ):
        assert peak_megabytes(*arguments, "--threads", 16) < 256
    path.unlink()
