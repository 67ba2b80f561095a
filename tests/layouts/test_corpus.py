"""Checkpoints that the real producers wrote, against what those libraries decode from them."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from tests.support.helpers import assert_same, corpus_cases, read_safetensors, run

PUBLISHED = Path(__file__).parent / "published"
SAMPLES = json.loads((PUBLISHED / "samples.json").read_text())

each_case = pytest.mark.parametrize("case", corpus_cases("layouts"))


def digest(tensors):
    """Of the names, dtypes, shapes and values, with -0 as +0."""
    hashed = hashlib.sha256()
    for name, array in sorted(tensors.items()):
        hashed.update(f"{name} {array.dtype} {array.shape}".encode())
        hashed.update((array.astype("<f4") + np.float32(0)).tobytes())
    return hashed.hexdigest()


def steps(array):
    """Floats as integers that count the representable values from zero."""
    bits = array.view(f"i{array.itemsize}").astype(np.int64)
    return np.where(bits < 0, -(bits & ((1 << 8 * array.itemsize - 1) - 1)), bits)


def assert_conforms(case, tmp_path):
    source = case["root"] / case["input"]
    out = tmp_path / ("out" if source.is_dir() else "out.safetensors")
    if case["name"] == "mlx-moe":  # a folder would get transformers' names
        out = tmp_path / "out.safetensors"
    assert "warning" not in run("dequantize", source, out, "--dtype", case["dtype"]).err
    listed = run("inspect", source, "--json").json["tensors"]
    actual, expected = read_safetensors(out), read_safetensors(case["root"] / case["expected"])
    assert actual.keys() == expected.keys()
    assert {t["name"]: tuple(t["shape"]) for t in listed} == {n: a.shape for n, a in actual.items()}
    for name, layout in ((tensor["name"], tensor["layout"]) for tensor in listed):
        ours, theirs = actual[name], expected[name]
        if layout is None:
            assert_same(ours, theirs)
            continue
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert np.abs(steps(ours) - steps(theirs)).max() <= case["max_ulp"], name
        assert np.abs(np.float64(ours) - np.float64(theirs)).max() <= case.get("max_abs", 0), name
    if "expected_single_rounding" in case:
        exact = read_safetensors(case["root"] / case["expected_single_rounding"])
        assert digest(actual) == digest(exact)


@each_case
def test_dequantize(case, backend, tmp_path):
    assert_conforms(case, tmp_path)


@pytest.mark.slow
@each_case
def test_dequantize_in_small_pieces(case, small_pieces, tmp_path):
    assert_conforms(case, tmp_path)


@each_case
def test_other_commands_read_it_directly(case):
    source, expected = (case["root"] / case[key] for key in ("input", "expected"))
    assert len(run("inspect", source).out.splitlines()) <= 40
    gate = ["--atol", case["max_abs"]] if case["max_ulp"] else ["--exact"]
    run("compare", expected, source, "--round-to", case["dtype"], *gate)
    run("check", source)


@pytest.mark.parametrize("name", SAMPLES)
def test_the_samples_kept_here(name, backend, tmp_path):
    run("dequantize", PUBLISHED / name, tmp_path / "out", "--dtype", SAMPLES[name]["dtype"])
    assert digest(read_safetensors(tmp_path / "out")) == SAMPLES[name]["digest"]


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SAMPLES)
def test_transformers_loads_the_dequantized_folder(name, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    run("dequantize", PUBLISHED / name, tmp_path / "out")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(report.values()), report
    assert model(torch.tensor([[1, 2, 3]])).logits.isfinite().all()


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", [each for each in corpus_cases("layouts") if "mlx-" in each.id])
def test_transformers_loads_a_dequantized_mlx_folder(case, tmp_path):
    run("dequantize", case["root"] / case["input"], tmp_path / "out")
    loader = pytest.importorskip("transformers").AutoModelForCausalLM
    _, report = loader.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values()), report
