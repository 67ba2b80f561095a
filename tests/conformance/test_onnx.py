"""Results of ONNX's QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear."""

import numpy as np
import pytest

import qtool
from tests.support.helpers import assert_same, corpus_cases


@pytest.mark.parametrize("case", corpus_cases("onnx"))
def test_case(case, backend, tmp_path):
    params = case["params"]
    with np.load(case["root"] / case["file"]) as file:
        arrays = dict(file)
    given = {role: arrays[key] for role, key in case["inputs"].items()}
    x, expected = given.pop("x"), arrays[case["expected"]]
    if case["op"] == "DynamicQuantizeLinear":
        q = qtool.quantize(x, "uint8", per_tensor=True)
        assert_same(q.codes, expected)
        assert_same(q.scale.reshape(()), arrays[case["expected_scale"]])
        assert_same(q.zero_point.reshape(()), arrays[case["expected_zero_point"]])
        return
    if given["scale"].size > 1:
        given |= {"axis": params["axis"], "group_size": params["block_size"] or None}
    if case["op"] == "QuantizeLinear":
        q = qtool.quantize(x, params["type"], saturate=params["saturate"], **given)
    else:
        q = qtool.QTensor(x, params["type"], **given)
    qtool.save(tmp_path / "q.safetensors", {"q": q})
    with qtool.load(tmp_path / "q.safetensors") as loaded:
        for tensor in (q, loaded["q"]):
            if case["op"] == "QuantizeLinear":
                assert_same(tensor.codes, expected)
            else:
                assert_same(qtool.dequantize(tensor, params["output_dtype"]), expected)
