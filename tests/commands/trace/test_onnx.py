"""Tracing ONNX models, and pairing a quantized one's trace with its original's."""

import ml_dtypes
import numpy as np
import pytest

import qtool
from tests.support.container_files import integers, listed, node, normal, write_onnx
from tests.support.helpers import assert_same, read_safetensors, refused, run

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

X = normal(16, 32)
WEIGHTS = {f"onnx::MatMul_{n}": normal(32, 32, seed=n) / 6 for n in (1, 2, 3)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A float model, its input and its trace."""
    folder = tmp_path_factory.mktemp("onnx")
    nodes = [
        node("MatMul", "x,onnx::MatMul_1", "a", name="/first"),
        node("Relu", "a", "b", name="/relu"),
        node("Transpose", "b", "c", name="/across"),
        node("Transpose", "c", "d", name="/back"),
        node("MatMul", "d,onnx::MatMul_2", "e", name="/second"),
        node("MatMul", "e,onnx::MatMul_3", "y", name="/third"),
    ]
    model = onnx.load(write_onnx(folder / "float.onnx", nodes, WEIGHTS, {"x": X}))
    model.graph.output.append(onnx.helper.make_tensor_value_info("y", 1, X.shape))
    onnx.save(model, folder / "float.onnx", save_as_external_data=True, location="model")
    np.save(folder / "x.npy", X)
    qtool.files.trace(folder / "float.onnx", folder / "x.npy", folder / "float.safetensors")
    return folder


def quantized(folder, style):
    tools, path = pytest.importorskip("onnxruntime.quantization"), folder / f"{style}.onnx"
    if style == "dynamic":
        tools.quantize_dynamic(folder / "float.onnx", path)
        return path

    class Reader(tools.CalibrationDataReader):
        batches = iter([{"x": X}])

        def get_next(self):
            return next(self.batches, None)

    options = {"quant_format": tools.QuantFormat[style], "activation_type": tools.QuantType.QInt8}
    tools.quantize_static(folder / "float.onnx", path, Reader(), **options)
    return path


def against_float(folder, model):
    out = model.with_suffix(".safetensors")
    qtool.files.trace(model, folder / "x.npy", out)
    return qtool.files.compare(folder / "float.safetensors", out, allow_missing=True)


def test_a_float_trace_has_every_value_in_order(folder):
    assert list(listed(folder / "float.safetensors")) == ["x", *"abcde", "y"]
    stored = read_safetensors(folder / "float.safetensors")
    np.testing.assert_allclose(stored["c"], np.maximum(X @ WEIGHTS["onnx::MatMul_1"], 0).T, 0, 1e-5)


@pytest.mark.parametrize("style", ["QDQ", "QOperator"])
def test_a_static_model_pairs_with_its_original(folder, style):
    model = quantized(folder, style)
    result = against_float(folder, model)
    sqnr = {tensor.name: tensor.sqnr_db for tensor in result.tensors}
    assert list(sqnr) == ["x", *"abcde", "y"]
    assert sqnr.pop("a") is None  # the codes after it are those of the Relu
    assert result.ok and 25 < min(sqnr.values()) <= max(sqnr.values()) < 60
    assert {loss.op for loss in result.summary.losses} == {None, "MatMul", "MatMul+Relu"}
    stored = read_safetensors(model.with_suffix(".safetensors"))
    for name, activation in listed(model, "activations").items():
        assert stored[name].dtype == np.int8
        for role in ("scale", "zero_point"):
            assert stored[f"{name}_{role}"].item() == activation[role]


def test_the_operator_with_a_coarse_scale_loses_most(folder):
    model = onnx.load(quantized(folder, "QDQ"))
    [scale] = [tensor for tensor in model.graph.initializer if tensor.name == "e_scale"]
    scale.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(scale) * 16, scale.name))
    onnx.save(model, folder / "coarse.onnx")
    summary = against_float(folder, folder / "coarse.onnx").summary
    assert summary.first_jump == summary.losses[0]
    assert (summary.first_jump.node, summary.first_jump.operator) == ("/second", 4)


def test_a_dynamic_model_keeps_the_parameters_that_it_computes(folder):
    result = against_float(folder, quantized(folder, "dynamic"))
    paired = [tensor.name for tensor in result.tensors if tensor.sqnr_db is not None]
    assert paired == ["x", "x_quantized", *"abcd", "d_quantized", "e", "e_quantized", "y"]
    scale = read_safetensors(folder / "dynamic.safetensors")["x_quantized_scale"]
    assert result.ok and scale.item() == pytest.approx(np.ptp(X) / 255)


def test_a_made_up_name_is_shown_with_its_node(folder):
    assert [t["node"] for t in listed(folder / "float.onnx").values()] == [
        "/first",
        "/second",
        "/third",
    ]
    model = quantized(folder, "QDQ")
    assert listed(model)["onnx::MatMul_2_quantized"]["node"] == "/second"
    for command in (("inspect", model), ("compare", folder / "float.onnx", model)):
        [line] = [line for line in run(*command).out.splitlines() if "MatMul_2" in line]
        assert line.startswith("onnx::MatMul_2") and line.endswith("/second")


def traced(tmp_path, nodes, constants, inputs, given=None):
    model = write_onnx(tmp_path / "model.onnx", nodes, constants, inputs, ["y"])
    np.savez(tmp_path / "x.npz", **given or inputs)
    return "trace", model, tmp_path / "x.npz", tmp_path / "out.safetensors"


def test_narrow_codes_and_other_dtypes_come_through(tmp_path):
    nodes = [
        node("Cast", "x", "half", to=onnx.TensorProto.BFLOAT16),
        node("DequantizeLinear", "q,s,z", "y", axis=1),  # before the node that it reads
        node("QuantizeLinear", "x,s,z", "q", axis=1),
        node("SequenceConstruct", "x", "list"),
        node("ArgMax", "x", "layer.0.index"),
    ]
    x, scale = normal(3, 3), np.float32([0.5, 0.25, 0.125])
    constants = {"s": scale, "z": np.int8([0, 1, -1]).astype(ml_dtypes.int4)}
    command = traced(tmp_path, nodes, constants, {"x": x})
    assert "'list'" in run(*command).err
    tensors = qtool.load(command[-1])
    assert tensors["x"].type == "int4"
    expected = (np.clip(np.rint(x / scale) + [0, 1, -1], -8, 7) - [0, 1, -1]) * scale  # noqa: RUF005
    np.testing.assert_array_equal(qtool.dequantize(tensors["x"]), expected)
    assert_same(tensors["half"], x.astype(ml_dtypes.bfloat16))
    assert_same(tensors["layer.0.index"], x.argmax(0)[None])


def test_a_mask_does_not_make_the_softmax_after_it_look_guilty(tmp_path):
    nodes = [node("MatMul", "x,w", "scores"), node("Add", "scores,mask", "masked")]
    traces = []
    for name, noise in (("a", 0), ("b", 0.01)):
        weight = normal(32, 16) / 6 + noise * normal(32, 16, seed=1)
        constants = {"w": weight, "mask": np.float32(np.tri(16) - 1) * 1e4}
        command = traced(
            tmp_path / name, [*nodes, node("Softmax", "masked", "y")], constants, {"x": X}
        )
        traces.append(qtool.files.trace(*command[1:]) and command[-1])
    result = qtool.files.compare(*traces)
    assert result.ok and result.summary.losses[0].name == "scores"


def test_integers_are_the_codes_of_an_input_that_is_quantized_at_once(tmp_path):
    nodes = [node("QuantizeLinear", "x,s,z", "q"), node("DequantizeLinear", "q,s,z", "y")]
    codes, constants = integers(-128, 127, (4, 4), np.int8), {"s": np.float32(0.1), "z": np.int8(3)}
    command = traced(tmp_path, nodes, constants, {"x": normal(4, 4)}, {"any": codes})
    run(*command)
    assert_same(read_safetensors(command[-1])["x"], codes)


FAILURES = {
    "needs the operator 'acme:Novel'": (node("acme:Novel", "x", "y"), {"x": [0]}),
    "out of data bounds": (node("Gather", "table,x", "y"), {"x": [9]}),
    "it holds 0.5, but the model expects 'x' (int64 [1])": (node("Neg", "x", "y"), {"x": [0.5]}),
}


@pytest.mark.parametrize(("words", "case"), FAILURES.items(), ids=FAILURES)
def test_what_cannot_run_gets_one_line(tmp_path, capfd, words, case):
    command = traced(tmp_path, [case[0]], {"table": normal(2)}, {"x": np.int64([0])}, case[1])
    model = onnx.load(command[1])
    model.opset_import.append(onnx.helper.make_opsetid("acme", 1))
    onnx.save(model, command[1])
    message = refused(*command)
    assert words in message and message.count("\n") == 1
    assert capfd.readouterr() == ("", "")


def test_only_a_graph_can_be_run(folder):
    arguments = folder / "float.safetensors", folder / "x.npy", folder / "out.npz"
    assert "only a TFLite or an ONNX model" in refused("trace", *arguments)


@pytest.mark.peers
def test_minilm_pairs_with_its_quantized_form(tmp_path):
    download = pytest.importorskip("huggingface_hub").hf_hub_download
    ids = np.array([[101, 1996, 4248, 2829, 4419, 14523, 2058, 1996, 13971, 3899, 1012, 102]])
    np.savez(tmp_path / "x.npz", input_ids=ids, attention_mask=ids > 0, token_type_ids=0 * ids)
    traces = [tmp_path / f"{name}.safetensors" for name in ("model", "model_quantized")]
    for path in traces:
        model = download("Xenova/all-MiniLM-L6-v2", f"onnx/{path.stem}.onnx")
        qtool.files.trace(model, tmp_path / "x.npz", path)
    result = qtool.files.compare(*traces, allow_missing=True)
    assert result.ok and result.summary.missing == 0
    assert 14 < result.summary.output_sqnr_db < 20
    assert "position_embeddings" in result.summary.losses[0].name
