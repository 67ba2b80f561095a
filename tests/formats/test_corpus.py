"""Whole files from the real producers, against their own decoders."""

import numpy as np
import pytest

from tests.support.helpers import corpus_cases, read_safetensors, run

CASES = corpus_cases("containers")


def check(case, tmp_path):
    pytest.importorskip(case["input"].rpartition(".")[2])
    out = tmp_path / "out.safetensors"
    run("dequantize", case["root"] / case["input"], out, "--dtype", "float32", "--cast", "floats")
    actual, expected = read_safetensors(out), read_safetensors(case["root"] / case["expected"])
    assert sorted(actual) == sorted(expected)
    for name, values in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (np.float32, values.shape), name
        np.testing.assert_array_max_ulp(actual[name], values, case["max_ulp"])


@pytest.mark.parametrize("case", CASES)
def test_values(case, backend, tmp_path):
    check(case, tmp_path)


@pytest.mark.parametrize("case", CASES)
def test_values_in_small_pieces(case, small_pieces, tmp_path):
    check(case, tmp_path)


@pytest.mark.parametrize("case", [case for case in CASES if not case.id.startswith(("gg", "tf"))])
def test_onnx_models_pair_with_their_original(case):
    pytest.importorskip("onnx")
    original = case["root"] / "onnx_float" / "model.onnx"
    result = run("compare", original, case["root"] / case["input"], "--json").json
    assert len(result["tensors"]) == 8
    assert min(tensor["sqnr_db"] for tensor in result["tensors"]) > 15
