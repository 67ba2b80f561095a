"""Tracing TFLite models, and pairing a trace with a device's dumps."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import qtool
from tests.support.helpers import (
    QTOOL,
    SAMPLES,
    assert_same,
    corpus_cases,
    read_metadata,
    read_safetensors,
    refused,
    run,
)

pytest.importorskip("tflite")
litert = pytest.importorskip("ai_edge_litert.interpreter")

from samples.tflite_builder import Operator, Subgraph, Tensor, build  # noqa: E402

DEVICE = SAMPLES / "device"
MODEL, INPUT = DEVICE / "model.tflite", DEVICE / "input.npy"
LAYERS = ["conv1", "conv2", "conv3", "conv4"]


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    path = tmp_path_factory.mktemp("trace") / "golden.safetensors"
    qtool.files.trace(MODEL, INPUT, path)
    return path


def dumped(golden, folder, names=LAYERS, **changes):
    """A device that is right, except for the functions of codes given by layer."""
    folder.mkdir(exist_ok=True)
    codes = read_safetensors(golden)
    for layer, name in zip(LAYERS, names, strict=False):
        changes.get(layer, np.array)(codes[layer]).tofile(folder / f"{name}.raw")
    return folder


def on_reference_kernels(path):
    return litert.Interpreter(
        str(path),
        experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )


CORPUS = [case for case in corpus_cases("containers") if not case.id.startswith(("gg", "on"))]


@pytest.mark.peers
@pytest.mark.parametrize("case", CORPUS)
def test_every_tensor_is_that_of_the_reference_kernels(case, tmp_path):
    model, out = case["root"] / case["input"], tmp_path / "trace.safetensors"
    try:
        interpreter = on_reference_kernels(model)
    except ValueError:
        np.save(tmp_path / "x.npy", np.zeros((1, 96, 96, 1), np.int8))
        message = refused("trace", model, tmp_path / "x.npy", out)
        assert message.count("cannot run it") == message.count("quantized_dimension") == 1
        return
    interpreter.allocate_tensors()
    details = {each["index"]: each for each in interpreter.get_tensor_details()}
    names = {index: each["name"] or f"tensor_{index}" for index, each in details.items()}
    inputs = {}
    for port in interpreter.get_input_details():
        values = np.random.default_rng(0).uniform(0, 100, port["shape"]).astype(port["dtype"])
        if values.dtype == np.int32:  # the shape that a transposed convolution is to give
            values[:] = interpreter.get_output_details()[0]["shape"]
        interpreter.set_tensor(port["index"], values)
        inputs[names[port["index"]]] = values
    interpreter.invoke()
    np.savez(tmp_path / "x.npz", **inputs)
    run("trace", model, tmp_path / "x.npz", out)

    made = [index for op in interpreter._get_ops_details() for index in op["outputs"]]
    indices = [port["index"] for port in interpreter.get_input_details()] + made
    listed = run("inspect", out, "--json").json["tensors"]
    assert [tensor["name"] for tensor in listed] == [names[index] for index in indices]
    stored = read_safetensors(out)
    for index in indices:
        assert_same(stored[names[index]], interpreter.get_tensor(index))
        if (expected := details[index]["quantization"])[0]:
            actual = (stored[f"{names[index]}_{role}"].item() for role in ("scale", "zero_point"))
            assert tuple(actual) == expected


def test_the_sample_has_the_codes_that_its_script_computed(golden, tmp_path):
    stored = read_safetensors(golden)
    for name in LAYERS[:2]:
        assert stored[name].tobytes() == (DEVICE / "dumps" / f"{name}.raw").read_bytes()
    for activation in run("inspect", MODEL, "--json").json["activations"]:
        for role in ("scale", "zero_point"):
            assert stored[f"{activation['name']}_{role}"].item() == activation[role]
    assert json.loads(read_metadata(golden)["qtool.trace"])["runtime"].startswith("LiteRT 2")
    run("quantize", INPUT, tmp_path / "input.raw", "--like", f"{MODEL}::input")
    assert stored["input"].tobytes() == (tmp_path / "input.raw").read_bytes()


def test_codes_are_an_input_in_any_container(golden, tmp_path):
    codes = read_safetensors(golden)["input"]
    codes.tofile(tmp_path / "x.raw")
    np.save(tmp_path / "x.npy", np.asfortranarray(codes.astype(np.int64)))
    for source in (tmp_path / "x.raw", tmp_path / "x.npy"):
        run("trace", MODEL, source, tmp_path / "last.raw", "--include", "conv4")
        assert (tmp_path / "last.raw").read_bytes() == read_safetensors(golden)["conv4"].tobytes()


def test_a_name_after_the_model_chooses_a_computed_tensor(golden, tmp_path):
    out = tmp_path / "out.npy"
    assert "SRC::NAME" in refused("trace", MODEL, INPUT, out)
    assert "computes no tensor" in refused("trace", f"{MODEL}::conv2/weight", INPUT, out)
    run("trace", f"{MODEL}::conv2", INPUT, out)
    assert_same(np.load(out), read_safetensors(golden)["conv2"])


EXPECTED = "'input' (int8 [1, 12, 12, 3])"
BAD_INPUTS = {
    "`permute`": {"x": np.zeros((1, 3, 12, 12))},
    "its shape is [2, 12, 12, 3]": {"x": np.zeros((2, 12, 12, 3))},
    "no input 'other'": {"input": np.zeros((1, 12, 12, 3)), "other": np.zeros(1)},
    "it lacks 'input'": {},
    "it holds 200": {"x": np.full((1, 12, 12, 3), 200, np.uint8)},
}


@pytest.mark.parametrize(("words", "arrays"), BAD_INPUTS.items(), ids=BAD_INPUTS)
def test_a_bad_input_is_told_what_the_model_expects(tmp_path, words, arrays):
    np.savez(tmp_path / "x.npz", **arrays)
    message = refused("trace", MODEL, tmp_path / "x.npz", tmp_path / "out.npz")
    assert words in message and EXPECTED in message
    assert not (tmp_path / "out.npz").exists()


def one_operator(tmp_path, op, shape=(1, 2), **more):
    tensors = [Tensor("serving_default_x:0", "FLOAT32", shape, more=more)]
    tensors += [Tensor("b", "FLOAT32", (1,)), Tensor("y", "FLOAT32", shape)]
    graph = Subgraph(tensors, [Operator(op, [0, 1], [2], ("AddOptions", {}))], [0, 1], [2])
    (tmp_path / "model.tflite").write_bytes(build(graph))
    return tmp_path / "model.tflite"


def test_inputs_answer_to_their_signature_and_may_vary_in_length(tmp_path):
    model = one_operator(tmp_path, "ADD", ShapeSignature=lambda builder: builder.numbers([-1, 2]))
    np.savez(tmp_path / "x.npz", b=[0.5], x=np.ones((3, 2)))
    run("trace", model, tmp_path / "x.npz", tmp_path / "out.npz")
    assert_same(np.load(tmp_path / "out.npz")["y"], np.full((3, 2), 1.5, np.float32))


def test_a_lacking_operator_is_named_and_the_runtime_prints_nothing(tmp_path):
    np.savez(tmp_path / "x.npz", b=[0.5], x=np.ones((1, 2)))
    command = [*QTOOL, "trace", one_operator(tmp_path, "Acme"), tmp_path / "x.npz", "-"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "needs the operator 'Acme'" in done.stderr


@pytest.mark.parametrize("package", ["tflite", "ai_edge_litert"])
def test_a_missing_package_names_the_one_extra(tmp_path, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    assert "pip install '.[trace]'" in refused("trace", MODEL, INPUT, tmp_path / "out.npz")


@pytest.mark.parametrize("names", [LAYERS, ["0", "01", "002", "output"]], ids=["names", "numbers"])
def test_dumps_need_no_parameters(golden, tmp_path, names):
    sides = golden, dumped(golden, tmp_path, names)
    for a, b in (sides, sides[::-1]):
        result = run("compare", a, b, "--max-steps", 0, "--json").json
        assert [(t["name"], t["type_b"]) for t in result["tensors"]] == [
            (n, "int8") for n in LAYERS
        ]
        assert result["summary"]["first_difference"] is None


def off_by(count):
    def change(codes):
        changed = codes.copy()
        changed.flat[5] -= count if changed.flat[5] > 0 else -count
        return changed

    return change


def test_one_code_is_a_difference_and_more_is_a_jump(golden, tmp_path):
    dumps = dumped(golden, tmp_path, conv1=off_by(1), conv3=off_by(9))
    summary = qtool.files.compare(golden, dumps).summary
    assert (summary.first_difference.name, summary.first_jump.name) == ("conv1", "conv3")
    assert "first jump: conv3 (operator 2 CONV_2D)" in run("compare", golden, dumps).out


def test_the_faulty_device_is_found_against_the_trace_and_against_floats(golden):
    result = qtool.files.compare(golden, DEVICE / "dumps")
    assert [tensor.ok for tensor in result.tensors] == [True, True, False, False]
    assert result.summary.first_jump.name == result.summary.losses[0].name == "conv3"
    order = {"*": {"permute": [0, 2, 3, 1]}}
    healthy = qtool.files.compare(DEVICE / "reference", golden, params_a=order)
    assert healthy.ok and healthy.summary.first_jump is None


def test_a_dump_may_be_alone_in_npy_or_in_another_order(golden, tmp_path):
    codes = read_safetensors(golden)["conv2"]
    np.save(tmp_path / "1.npy", codes.ravel())
    run("compare", golden, tmp_path / "1.npy", "--exact")
    codes.transpose(0, 3, 1, 2).tofile(tmp_path / "nchw.raw")
    order = ("--params-b", {"nchw": {"permute": [0, 2, 3, 1]}})
    run("compare", f"{golden}::conv2", tmp_path / "nchw.raw", "--exact", *order)


def test_short_stray_missing_and_double_dumps_do_not_pass(golden, tmp_path):
    dumped(golden, tmp_path, ["0", "1", "99"], conv2=lambda codes: codes.ravel()[:-1])
    result = qtool.files.compare(golden, tmp_path)
    faults = {t.name: t.findings[0].code for t in result.tensors if not t.ok}
    assert faults == {"conv2": "shape", "99": "extra", "conv3": "missing", "conv4": "missing"}
    shutil.copy(tmp_path / "0.raw", tmp_path / "conv1.raw")
    assert "would both pair with 'conv1'" in refused("compare", golden, tmp_path)


@pytest.mark.parametrize("command", ["convert", "dequantize"])
def test_like_gives_a_dump_the_shape_of_any_tensor(golden, tmp_path, command):
    run(command, golden, tmp_path / "like.npz")
    np.load(tmp_path / "like.npz")["conv2"].tofile(tmp_path / "x.raw")
    params = ("--params-b", {"x": {"like": f"{tmp_path / 'like.npz'}::conv2"}})
    run("compare", f"{golden}::conv2", tmp_path / "x.raw", "--exact", *params)


def test_like_leaves_an_array_its_own_shape(golden, tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((8, 64), np.int8))
    params = {"x": {"like": f"{golden}::conv2"}}
    assert qtool.files.inspect(tmp_path / "x.npy", params=params).tensors[0].shape == [8, 64]
