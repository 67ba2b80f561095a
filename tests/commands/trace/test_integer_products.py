"""Products of 8-bit codes are exact on every processor, and the runtime reports to nobody.

The codes are so large that a sum of two products overflows 16 bits, which onnxruntime's kernels
for mixed signs allow on x86 without VNNI.
"""

import os
from unittest.mock import Mock

import numpy as np
import pytest

import qtool
from tests.support.container_files import integers, node, onnx_graph, write_onnx
from tests.support.helpers import read_safetensors

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

LARGE = {np.uint8: (200, 255), np.int8: (100, 127)}
OUTPUT_SCALE = 2.0**16


def traced(tmp_path, nodes, constants, inputs):
    model = write_onnx(tmp_path / "model.onnx", nodes, constants, inputs, nodes[-1].output)
    np.savez(tmp_path / "x.npz", **inputs)
    qtool.files.trace(model, tmp_path / "x.npz", tmp_path / "out.safetensors")
    return read_safetensors(tmp_path / "out.safetensors")


@pytest.mark.parametrize("input_type", LARGE)
@pytest.mark.parametrize("weight_type", LARGE)
def test_each_operator_equals_integer_arithmetic(input_type, weight_type, tmp_path):
    x = integers(*LARGE[input_type], (8, 64), input_type)
    weight = integers(*LARGE[weight_type], (64, 32), weight_type)
    constants = {
        "w": weight,
        "kernel": weight.T.reshape(32, 64, 1, 1).copy(),
        "one": np.float32(1),
        "ys": np.float32(OUTPUT_SCALE),
        "xz": input_type(3),
        "wz": weight_type(2),
        "yz": input_type(5),
        "yes": np.array(True),
    }
    branch = onnx_graph([node("MatMulInteger", "x,w", "inner")], {}, outputs=["inner"])
    nodes = [
        node("MatMulInteger", "x,w", "bare"),
        node("If", "yes", "nested", then_branch=branch, else_branch=branch),
        node("MatMulInteger", "x,w,xz,wz", "matmul"),
        node("ConvInteger", "image,kernel,xz,wz", "conv"),
        node("ms:MatMulIntegerToFloat", "x,w,one,one,xz,wz", "floats"),
        node("ms:QGemm", "x,one,xz,w,one,wz", "gemm"),
        node("ms:QGemm", "x,one,xz,w,one,wz,,ys,yz", "gemm_codes"),
        node("QLinearMatMul", "x,one,xz,w,one,wz,ys,yz", "matmul_codes"),
        node("QLinearConv", "image,one,xz,kernel,one,wz,ys,yz", "conv_codes"),
    ]
    found = traced(tmp_path, nodes, constants, {"x": x, "image": x.reshape(8, 64, 1, 1)})

    sums = (x.astype(int) - 3) @ (weight.astype(int) - 2)
    expected = {
        **dict.fromkeys(("bare", "nested"), x.astype(int) @ weight),
        **dict.fromkeys(("matmul", "conv", "floats", "gemm"), sums),
    }
    for name in ("gemm_codes", "matmul_codes", "conv_codes"):
        assert found[name].dtype == input_type
        expected[name] = np.rint(sums / OUTPUT_SCALE) + 5
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name].reshape(8, 32), values, name)


def test_operators_that_quantize_their_own_input(tmp_path):
    """Signed weights give what the same weights give as unsigned codes."""
    x = integers(200, 255, (1, 8, 64), np.uint8)
    constants = {"one": np.float32(1), "small": np.float32([2e-7]), "bias": np.zeros(96, "f4")}
    constants["tiny"], nodes = np.float32(1e-3), []
    for kind, zero in (("signed", np.int8(0)), ("unsigned", np.uint8(128))):
        for name, shape in (("w", (64, 96)), ("lstm_w", (1, 64, 32)), ("lstm_r", (1, 8, 32))):
            codes = integers(100, 127, shape, np.int8).astype(int) + zero
            constants[f"{name}_{kind}"] = codes.astype(zero.dtype)
        constants |= {f"z_{kind}": zero, f"zs_{kind}": zero[None]}
        lstm = f"floats,lstm_w_{kind},lstm_r_{kind},,,,,,small,zs_{kind},small,zs_{kind}"
        attention = f"x,w_{kind},bias,tiny,tiny,,,z_{kind}"
        matmul = f"floats,w_{kind},one,z_{kind}"
        nodes += [
            node("ms:DynamicQuantizeLSTM", lstm, f"lstm_{kind}", hidden_size=8),
            node("ms:QAttention", attention, f"attention_{kind}", num_heads=2),
            node("ms:DynamicQuantizeMatMul", matmul, f"matmul_{kind}"),
        ]
    found = traced(tmp_path, nodes, constants, {"x": x, "floats": x.astype("f4")})
    for name in ("lstm", "attention", "matmul"):
        np.testing.assert_array_equal(found[f"{name}_signed"], found[f"{name}_unsigned"], name)


def test_telemetry_is_off_before_the_runtime_starts(monkeypatch):
    from qtool.runtimes import onnxruntime

    package, settings = Mock(__version__="1.0"), []
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    monkeypatch.setattr(
        onnxruntime.importlib,
        "import_module",
        lambda name: settings.append(os.environ["ORT_DISABLE_TELEMETRY"]) or package,
    )
    assert onnxruntime.version() == "onnxruntime 1.0"
    assert settings == ["1"] and package.disable_telemetry_events.called
