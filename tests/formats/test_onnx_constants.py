"""What an ONNX graph shows its constants to be: plain integers, codes, states or weights."""

import ml_dtypes
import numpy as np
import pytest

from tests.support.container_files import integers, listed, node, normal, write_onnx
from tests.support.helpers import refused, run

pytest.importorskip("onnx")

MATRIX, MASK = integers(-100, 100, (16, 8), np.int8), np.tri(16, 8, dtype=np.int8)
COLOURS = integers(0, 255, (256, 3), np.uint8)
OTHERS = {"s": np.float32(0.1), "four": np.int8(4), "fc": normal(8, 8)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def chain(*steps):
    """Nodes given as `Op inputs`, in which `_` is the result before, at first the constant."""
    nodes = []
    for number, step in enumerate(steps):
        op, inputs = step.split()
        op, _, to = op.partition(">")
        inputs = inputs.replace("_", f"v{number - 1}" if number else "c")
        nodes.append(node(op, inputs, f"v{number}", **({"to": int(to)} if to else {})))
    return nodes


def findings(path):
    result = run("check", path, "--json").json
    own = [(t["name"], each["code"]) for t in result["tensors"] for each in t["findings"]]
    return own + result["findings"]


PLAIN = {
    "thresholds": (MATRIX, chain("Greater x,_")),
    "float thresholds": (MATRIX, chain("Cast>1 _", "Less x,_")),
    "bit flags": (MATRIX, chain("BitwiseAnd x,_", "Cast>1 _", "Mul _,s", "MatMul _,fc")),
    "signs": (MASK * np.int8(2) - np.int8(1), chain("Cast>1 _", "MatMul x,_")),
    "additive mask": (MASK, chain("Slice _,x,x", "Cast>1 _", "Sub s,_", "Mul _,s", "Add x,_")),
    "indices": (MATRIX, chain("Cast>7 _", "Gather x,_")),
    "positions": (MATRIX, chain("Cast>6 _", "ms:RotaryEmbedding x,_")),
    "joined": (MATRIX, chain("Concat x,_", "Equal _,x")),
    "colours": (COLOURS, chain("Gather _,x")),
    "scaled colours": (COLOURS, chain("Gather _,x", "Cast>1 _", "Div _,s", "Conv _,fc")),
}


@pytest.mark.parametrize(("constant", "nodes"), PLAIN.values(), ids=PLAIN)
def test_integers_at_face_value_are_no_tensors_and_no_faults(path, constant, nodes):
    write_onnx(path, nodes, OTHERS | {"c": constant})
    assert "c" not in listed(path)
    assert not findings(path)


BY_HAND = {
    "scaled": (MATRIX, chain("Cast>1 _", "Sub _,s", "Mul _,s", "MatMul x,_")),
    "scaled afterwards": (MATRIX, chain("Cast>10 _", "MatMul x,_", "Mul _,s")),
    "ternary": (MASK, chain("Cast>1 _", "Mul s,_", "Transpose _", "Gemm x,_")),
    "embedding": (MATRIX, chain("Gather _,x", "Cast>1 _", "Mul _,s", "Add _,x")),
    "unpacked": (MATRIX, chain("BitShift _,four", "Cast>1 _", "Mul _,s", "MatMul x,_")),
    "words": (np.int32(MATRIX), chain("Mod _,four", "Cast>1 _", "Mul _,s", "MatMul x,_")),
    "FP8": (MATRIX.astype(ml_dtypes.float8_e4m3fn), chain("Cast>1 _", "Mul _,s", "MatMul x,_")),
    "a function's": (np.uint32(COLOURS), chain("acme:Linear x,_,s")),
}


@pytest.mark.parametrize(("constant", "nodes"), BY_HAND.values(), ids=BY_HAND)
def test_codes_that_other_operators_decode_are_refused(path, constant, nodes):
    write_onnx(path, nodes, OTHERS | {"c": constant})
    assert "tensor 'c'" in refused("dequantize", path, path.with_suffix(".npz"), "--cast", "all")


def test_a_recurrent_layer_may_start_from_zero_but_not_have_zero_weights(path):
    shapes = {"w": (1, 8, 4), "r": (1, 8, 2), "b": (1, 16), "h": (1, 1, 2), "c": (1, 1, 2)}
    constants = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    nodes = [node("Expand", "h,shape", "wide"), node("LSTM", "x,w,r,b,,wide,c", "y")]
    write_onnx(path, nodes, constants | {"w": normal(1, 8, 4)})
    assert findings(path) == [("r", "all_zero")]


@pytest.mark.parametrize(("code", "scale"), [(255, 1 / 255), (1, 1.0), (255, -40.0)])
def test_a_quantized_mask_is_not_clipped_and_wastes_no_range(path, code, scale):
    constants = {"m": np.uint8(MASK) * np.uint8(code), "s": np.float32(scale)}
    assert not findings(write_onnx(path, [node("DequantizeLinear", "m,s", "y")], constants))


@pytest.mark.parametrize(("code", "clipped"), [(2**31 - 1, True), (-(2**31), True), (2**30, False)])
def test_one_clipped_code_in_a_bias_is_found(path, code, clipped):
    constants = {"b": np.int32([5, code, -9]), "s": np.float32([1e-3, 1e-12, 1e-3])}
    write_onnx(path, [node("DequantizeLinear", "b,s", "y", axis=0)], constants)
    assert findings(path) == [("b", "clipped_bias")] * clipped
