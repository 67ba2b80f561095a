"""How far LiteRT's kernels are from other arithmetic: the grounds of the gates in the manual."""

import numpy as np
import pytest

import qtool
from tests.support.helpers import read_safetensors

pytest.importorskip("tflite")
pytest.importorskip("ai_edge_litert")

from samples.tflite_builder import Operator, Subgraph, Tensor, build

CODES = np.arange(-128, 128, dtype=np.int8)
SETS = 20


def traced(tmp_path, tensors, operators, inputs):
    indices = {tensor.name: index for index, tensor in enumerate(tensors)}
    outputs = [operator.outputs[0] for operator in operators]
    graph = Subgraph(tensors, operators, [indices[name] for name in inputs], outputs)
    (tmp_path / "model.tflite").write_bytes(build(graph))
    np.savez(tmp_path / "x.npz", **inputs)
    qtool.files.trace(tmp_path / "model.tflite", tmp_path / "x.npz", tmp_path / "out.safetensors")
    return read_safetensors(tmp_path / "out.safetensors")


def test_a_multiplier_and_a_shift_are_within_a_code_of_the_float_formulas(tmp_path):
    """All pairs of codes, with results that about fit. `pytest -s` prints how many differ."""
    random = np.random.default_rng(0)
    tensors, operators, inputs, expected = [], [], {}, {"add": {}, "sub": {}, "mul": {}}
    for number in range(SETS):
        operands, indices = [], [len(tensors), len(tensors) + 1]
        for name, codes in ((f"a{number}", CODES[:, None]), (f"b{number}", CODES[None])):
            scale, zero_point = np.float32(10 ** random.uniform(-2.5, -1)), random.integers(-99, 99)
            tensors.append(Tensor(name, "INT8", codes.shape, b"", scale, zero_point))
            operands.append(qtool.QTensor(codes, "qasymm8_signed", scale, zero_point))
            inputs[name] = codes
        for op, results in expected.items():
            fit = qtool.elementwise(op, *operands)
            scale = np.float32(fit.scale.item() * random.uniform(0.8, 1.25))
            result = qtool.elementwise(op, *operands, scale=scale, zero_point=fit.zero_point.item())
            results[name := f"{op}{number}"] = result.codes
            options = f"{op.title()}Options", {}
            operators.append(Operator(op.upper(), indices, [len(tensors)], options))
            tensors.append(Tensor(name, "INT8", (256, 256), b"", result.scale, result.zero_point))
    actual = traced(tmp_path, tensors, operators, inputs)
    for op, results in expected.items():
        steps = np.abs([np.int32(actual[name]) - codes for name, codes in results.items()])
        shares = steps.mean((1, 2))
        print(f"{op}: {shares.mean():.4%} on average, {shares.max():.4%} at worst")
        assert steps.max() <= 1 and shares.max() < 0.015


def rounded_twice(sums, factor):
    """As TFLite Micro and CMSIS-NN scale a sum: by a 31-bit multiplier, and then by a shift."""
    fraction, exponent = np.frexp(factor)
    high = (sums * round(fraction * 2**31) + 2**30) >> 31
    return np.sign(high) * ((abs(high) + (1 << -exponent - 1)) >> -exponent)


def test_litert_rounds_a_convolution_twice_and_a_fully_connected_layer_once(tmp_path):
    weights, scales = np.int8([[3], [-5], [7], [11]]), np.float32([0.5, 0.1, 0.713])
    tensors = [Tensor("x", "INT8", (1, 256, 1, 1), b"", scales[0], 0)]
    tensors.append(Tensor("bias", "INT32", (4,), bytes(16), scales[0] * scales[1], 0))
    for name, shape in (("connected", (4, 1)), ("convolved", (4, 1, 1, 1))):
        tensors.append(Tensor(f"{name}/weight", "INT8", shape, weights.tobytes(), scales[1], 0))
        tensors.append(Tensor(name, "INT8", (1, 256, 1, 4), b"", scales[2], 0))
    operators = [
        Operator("FULLY_CONNECTED", [0, 2, 1], [3], ("FullyConnectedOptions", {})),
        Operator("CONV_2D", [0, 4, 1], [5], ("Conv2DOptions", {"StrideW": 1, "StrideH": 1})),
    ]
    actual = traced(tmp_path, tensors, operators, {"x": CODES.reshape(1, 256, 1, 1)})
    sums = np.outer(CODES.astype(np.int64), weights)
    factor = float(scales[0]) * float(scales[1]) / float(scales[2])
    once, twice = np.rint(sums * factor), rounded_twice(sums, factor)
    assert np.abs(once - twice).max() == 1
    np.testing.assert_array_equal(actual["connected"].reshape(256, 4), once)
    np.testing.assert_array_equal(actual["convolved"].reshape(256, 4), twice)
