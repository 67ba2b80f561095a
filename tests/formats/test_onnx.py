"""ONNX's ways of storing constants. Its operators are in test_onnx_operators.py."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from tests.support.container_files import (
    decoded,
    integers,
    listed,
    node,
    normal,
    onnx_graph,
    write_onnx,
)
from tests.support.helpers import QTOOL, ROOT, assert_same, peak_megabytes, refused, run

onnx = pytest.importorskip("onnx")

CODES = integers(-128, 127, (64, 80), np.int8)
CONSTANTS = {"w": CODES, "s": np.float32(0.25)}
EXPECTED = CODES / np.float32(4)
EXTERNAL = {"save_as_external_data": True, "location": "weights.data"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model" / "model.onnx"


def write(path, **saving):
    return write_onnx(path, [node("DequantizeLinear", "w,s", "y")], CONSTANTS, **saving)


def edit(path, change):
    model = onnx.load(path, load_external_data=False)
    change(model.graph.initializer[0])
    path.write_bytes(model.SerializeToString())
    return path


def note(path, key, value):
    def change(tensor):
        next(entry for entry in tensor.external_data if entry.key == key).value = value

    return edit(path, change)


@pytest.mark.parametrize("raw", [True, False], ids=["raw_data", "typed_fields"])
def test_every_element_type(path, backend, raw):
    small = np.array([[0, 1, 3], [2, 6, 4], [1, 0, 2]])
    narrow = ("float8_e4m3fn", "float8_e5m2fnuz", "float4_e2m1fn", "int4", "uint4")
    dtypes = [np.int8, np.uint8, np.int16, np.uint16, np.int32]
    dtypes += [getattr(ml_dtypes, name) for name in narrow]
    floats = [np.float32, np.float16, ml_dtypes.bfloat16, np.float64]
    constants, nodes, expected = {"s": np.float32(0.5)}, [], {}
    for dtype in (*dtypes, *floats):
        name = np.dtype(dtype).name
        values = small if name.startswith("u") else -small
        kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        typed = onnx.helper.make_tensor(name, kind, (3, 3), values.astype(dtype).ravel())
        assert not typed.raw_data
        constants[name] = values.astype(dtype) if raw else typed
        expected[name] = values * (1 if dtype in floats else 0.5)
        if dtype in dtypes:
            nodes.append(node("DequantizeLinear", f"{name},s", f"{name}_real"))
    actual = decoded(write_onnx(path, nodes, constants))
    assert sorted(actual) == sorted(expected)
    for name, values in expected.items():
        np.testing.assert_array_equal(actual[name], values, name)
    assert listed(path)["int4"]["bytes"] == 5 + 4


def test_constant_nodes_hold_weights_but_their_scalars_are_not_tensors(path):
    tensor = onnx.numpy_helper.from_array
    nodes = [
        node("Constant", "", "w", value=tensor(CODES)),
        node("Constant", "", "s", value_float=0.25),
        node("Identity", "s", "same"),
        node("Cast", "w", "cast", to=onnx.TensorProto.INT8),
        node("DequantizeLinear", "cast,same", "y"),
        node("Constant", "", "bias", value_floats=[1.0, 2.0]),
        node("Constant", "", "epsilon", value=tensor(np.array(1e-5, np.float32))),
        node("Constant", "", "shape", value=tensor(np.int64([1, -1]))),
    ]
    actual = decoded(write_onnx(path, nodes, {}))
    assert sorted(actual) == ["bias", "w"]
    assert_same(actual["w"], EXPECTED)
    assert_same(actual["bias"], np.float32([1, 2]))


def test_subgraphs_use_outer_weights_and_may_repeat_names(path):
    def branch(scale):
        nodes = [node("DequantizeLinear", "w,s", "y"), node("DequantizeLinear", "own,t", "z")]
        return onnx_graph(nodes, {"own": CODES, "t": np.float32(scale)}, outputs=["y"])

    choice = node("If", "flag", "result", else_branch=branch(2), then_branch=branch(3))
    actual = decoded(write_onnx(path, [choice], CONSTANTS, {"flag": np.array(True)}))
    assert sorted(actual) == ["own", "own#2", "w"]
    for name, scale in (("w", 0.25), ("own", 2), ("own#2", 3)):
        assert_same(actual[name], CODES * np.float32(scale))


def test_sparse_tensors_are_refused_by_name(path):
    values, indices = map(onnx.numpy_helper.from_array, (np.float32([1]), np.int64([3])))
    sparse = onnx.helper.make_sparse_tensor(values, indices, (2, 2))
    write_onnx(path, [node("Constant", "", "w", sparse_value=sparse)], {})
    assert "sparse" in refused("dequantize", path, path.with_suffix(".npz"))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensor: tensor.dims.append(2), "takes 10240 bytes, but it has 5120"),
        (lambda tensor: tensor.dims.append(-1), "not a shape"),
        (lambda tensor: setattr(tensor, "name", "s"), "'s' twice"),
    ],
    ids=["size", "shape", "name"],
)
def test_an_inconsistent_model_is_refused(path, change, words):
    assert words in refused("inspect", edit(write(path), change))


def test_external_data(path):
    write(path, **EXTERNAL)
    assert path.stat().st_size < CODES.size
    assert_same(decoded(path)["w"], EXPECTED)
    data = path.with_name("weights.data")
    data.write_bytes(data.read_bytes()[:100])
    assert "at least 5120 bytes, but it has 100" in refused("inspect", path)
    data.unlink()
    assert "'weights.data' is missing" in refused("inspect", path)


def test_external_data_may_not_lie_outside_the_folder(path, tmp_path):
    write(path, **EXTERNAL)
    moved = path.with_name("weights.data").rename(tmp_path / "weights.data")
    path.with_name("link").symlink_to(moved)
    path.with_name("up").symlink_to(tmp_path)
    for location in ("../weights.data", str(moved), "link", "up/weights.data"):
        assert "outside the model's folder" in refused("inspect", note(path, "location", location))


def test_a_hub_cache_of_links_is_one_folder(path, tmp_path):
    write(path, **EXTERNAL)
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(sorted(path.parent.iterdir())):
        file.symlink_to(file.rename(tmp_path / "blobs" / str(number)))
    assert_same(decoded(path)["w"], EXPECTED)


@pytest.mark.parametrize(("key", "value"), [("offset", "-1"), ("length", "12"), ("location", "")])
def test_wrong_notes_about_external_data_are_refused(path, key, value):
    assert "tensor 'w'" in refused("inspect", note(write(path, **EXTERNAL), key, value))


def test_a_pipe_does_not_bring_external_data(path):
    model = write(path, **EXTERNAL).read_bytes()
    done = subprocess.run([*QTOOL, "inspect", "-"], input=model, capture_output=True, cwd=ROOT)
    assert done.returncode == 2
    assert b"name the model's file" in done.stderr


def test_a_dump_that_starts_like_a_model_is_a_dump(tmp_path):
    (tmp_path / "x.raw").write_bytes(b"\x08\x07\x12\x01")
    facts = {"x": {"type": "uint8", "shape": [4], "scale": 1}}
    assert decoded(tmp_path / "x.raw", "--params", facts)["x"].tolist() == [8, 7, 18, 1]


def test_activations_are_named_after_their_float_values(path):
    nodes = [
        node("QuantizeLinear", "hidden,t,z", "hidden_codes"),
        node("DequantizeLinear", "hidden_codes,t,z", "y"),
        node("QuantizeLinear", "x,s", "x_codes"),
        node("DequantizeLinear", "x_codes,s", "hidden"),
        node("QuantizeLinear", "w,s", "w_codes"),
    ]
    constants = {"s": np.float32(0.5), "t": np.float32(2), "z": np.int8(-3), "w": normal(2, 2)}
    write_onnx(path, nodes, constants, {"x": normal(1, 4)}, ["y"])
    assert list(listed(path)) == ["w"]
    assert list(listed(path, "activations").values()) == [
        {"name": "x", "type": "uint8", "shape": [1, 4], "scale": 0.5, "zero_point": 0},
        {"name": "y", "type": "int8", "shape": None, "scale": 2.0, "zero_point": -3},
    ]
    np.save(values := path.with_name("x.npy"), np.float32([[0.25, 0.75, 1.25, -1]]))
    run("quantize", values, out := path.with_name("x.raw"), "--like", f"{path}::input")
    assert list(out.read_bytes()) == [0, 2, 2, 0]  # ties to even


def test_a_missing_package_gives_the_install_command(path, monkeypatch):
    write(path)
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "pip install" in refused("inspect", path)


@pytest.mark.slow
def test_inline_weights_are_not_loaded(path):
    write_onnx(path, [], {f"w{n}": np.zeros((4096, 4096), np.float32) for n in range(5)})
    assert peak_megabytes("dequantize", path, "-") < 200
