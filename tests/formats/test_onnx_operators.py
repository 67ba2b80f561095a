"""How ONNX's nodes tie a weight to its parameters, and what is refused."""

import ml_dtypes
import numpy as np
import pytest

from tests.support.container_files import (
    decoded,
    integers,
    listed,
    node,
    normal,
    packed,
    write_onnx,
)
from tests.support.helpers import assert_same, refused

onnx = pytest.importorskip("onnx")

W = integers(-100, 100, (4, 4), np.int8)
S, Z = np.float32([0.5, 0.1, 0.03, 2]), np.int8([0, 1, -2, 3])
BIAS = np.int32([1000, -7, 0, 12])
CONSTANTS = {"w": W, "s": S, "z": Z, "one": np.float32(0.3), "zero": np.int8(5)}
COLUMNS = (W - np.float32(Z)) * S
ROWS = (W - np.float32(Z)[:, None]) * S[:, None]
WHOLE = (W - np.float32(5)) * np.float32(0.3)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def integer_product(op, scale, zero_point):
    return [
        node("DynamicQuantizeLinear", "x", "q,qs,qz"),
        node(op, f"q,w,qz,{zero_point}", "sums"),
        node("Cast", "sums", "floats", to=1),
        node("Mul", f"qs,{scale}", "both"),
        node("Mul", "floats,both", "y"),
    ]


def dequantize(inputs, **attributes):
    return node("DequantizeLinear", inputs, "y", **attributes)


READ = {
    "default axis": ([dequantize("w,s,z")], COLUMNS),
    "negative axis": ([dequantize("w,s,z", axis=-2)], ROWS),
    "transposed first": ([node("Transpose", "w", "t"), dequantize("t,s,z")], ROWS),
    "embedding": ([node("Gather", "w,ids", "g"), dequantize("g,one,zero")], WHOLE),
    "embedding by column": ([node("Gather", "w,ids", "g"), dequantize("g,s,z", axis=-1)], COLUMNS),
    "twice alike": ([dequantize("w,s,z"), *integer_product("MatMulInteger", "s", "z")], COLUMNS),
    "MatMulInteger": (integer_product("MatMulInteger", "s", "z"), COLUMNS),
    "ConvInteger": (integer_product("ConvInteger", "one", "zero"), WHOLE),
    "QLinearMatMul": ([node("QLinearMatMul", "x,one,zero,w,s,z,one,zero", "y")], COLUMNS),
    "QLinearAdd": ([node("ms:QLinearAdd", "w,one,zero,x,one,zero,one,zero", "y")], WHOLE),
    "QLinearConcat": ([node("ms:QLinearConcat", "one,zero,x,one,zero,w,one,zero", "y")], WHOLE),
    "QGemm": ([node("ms:QGemm", "x,one,zero,w,s,z", "y")], COLUMNS),
    "fused dynamic": ([node("ms:DynamicQuantizeMatMul", "x,w,s,z", "y")], COLUMNS),
    "fused to float": ([node("ms:MatMulIntegerToFloat", "x,w,xs,s,xz,z", "y")], COLUMNS),
    "QAttention": ([node("ms:QAttention", "x,w,b,xs,s,,xz,z", "y")], COLUMNS),
}


@pytest.mark.parametrize(("nodes", "expected"), READ.values(), ids=READ)
def test_the_reading_node_gives_the_parameters(path, nodes, expected):
    assert_same(decoded(write_onnx(path, nodes, CONSTANTS))["w"], expected)


@pytest.mark.parametrize(
    "reader",
    [
        node("QLinearConv", "x,one,zero,w,s,z,one,zero,bias", "y"),
        node("ms:QGemm", "x,one,zero,w,s,z,bias", "y", transB=1),
    ],
    ids=["QLinearConv", "QGemm"],
)
def test_a_bias_has_the_product_of_two_scales(path, reader):
    actual = decoded(write_onnx(path, [reader], CONSTANTS | {"bias": BIAS}))
    assert sorted(actual) == ["bias", "w"]
    assert_same(actual["w"], ROWS)
    assert_same(actual["bias"], np.float32(BIAS) * (S * np.float32(0.3)))


def test_blocks_may_end_short(path, backend, small_pieces):
    codes, zeros = integers(0, 15, (70, 5), np.int8), integers(0, 15, (3, 5), np.int8)
    constants = {"w": codes.astype(ml_dtypes.uint4), "z": zeros.astype(ml_dtypes.uint4)}
    reader = dequantize("w,s,z", axis=0, block_size=32)
    write_onnx(path, [reader], constants | {"s": normal(3, 5)})
    block = np.arange(70) // 32
    assert_same(decoded(path)["w"], np.float32(codes - zeros[block]) * normal(3, 5)[block])


def nbits_model(path, op, bits, zero_point):
    """A model that returns its own weight, and what that should be."""
    count = 40 if op == "MatMulNBits" else 48
    codes, zeros = (integers(0, 2**bits - 1, (6, n), np.uint8) for n in (48, 3))
    constants = {"w": packed(codes, bits), "s": normal(6, 3)}
    if zero_point:
        constants["z"] = packed(zeros, bits) if zero_point == "packed" else np.float32(zeros)
    else:
        zeros[...] = 2 ** (bits - 1)
    block = np.arange(count) // 16
    expected = (np.float32(codes[:, :count]) - zeros[:, block]) * normal(6, 3)[:, block]
    parameters, options = "s,z" if zero_point else "s", {"bits": bits, "block_size": 16}
    if op == "MatMulNBits":
        constants["w"], expected = constants["w"].reshape(6, 3, -1), expected.T
        reader = node(f"ms:{op}", f"x,w,{parameters}", "y", K=count, N=6, **options)
        inputs = {"x": np.eye(count, dtype=np.float32)}
    else:
        reader, inputs = node(f"ms:{op}", f"w,x,{parameters}", "y", **options), {"x": np.arange(6)}
    write_onnx(path, [reader], constants, inputs, ["y"])
    return inputs, expected


NBITS = [
    (op, bits, zero_point)
    for op in ("MatMulNBits", "GatherBlockQuantized")
    for bits in (2, 4, 8)
    for zero_point in (None, "packed")
] + [("MatMulNBits", 4, "float")]


@pytest.mark.parametrize(("op", "bits", "zero_point"), NBITS)
def test_packed_rows(path, small_pieces, op, bits, zero_point):
    _, expected = nbits_model(path, op, bits, zero_point)
    assert_same(decoded(path)["w"], expected)


def as_onnxruntime_runs(path, inputs):
    return pytest.importorskip("onnxruntime").InferenceSession(path).run(None, inputs)[0]


@pytest.mark.peers
@pytest.mark.parametrize(("op", "bits", "zero_point"), NBITS)
def test_packed_rows_agree_with_onnxruntime(path, op, bits, zero_point):
    inputs, _ = nbits_model(path, op, bits, zero_point)
    np.testing.assert_allclose(decoded(path)["w"], as_onnxruntime_runs(path, inputs), 1e-6, 1e-5)


@pytest.mark.peers
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_4_bit_embeddings_agree_with_onnxruntime(path, dtype):
    constants = {"w": integers(0, 15, (6, 48), np.int8).astype(dtype), "s": normal(6, 3)}
    reader, inputs = (
        node("ms:GatherBlockQuantized", "w,x,s", "y", block_size=16),
        {"x": np.arange(6)},
    )
    write_onnx(path, [reader], constants, inputs, ["y"])
    np.testing.assert_array_equal(decoded(path)["w"], as_onnxruntime_runs(path, inputs))


NBITS_SHAPE = {"K": 16, "N": 2, "block_size": 16}
REFUSED = {
    "MatMulBnb4": [node("ms:MatMulBnb4", "x,w,s", "y")],
    "operator MatMulPacked": [node("ms:MatMulPacked", "x,w,s", "y")],
    "operator QLinearNovel": [node("QLinearNovel", "x,w,s", "y")],
    "operator DequantizeLinear": [node("Concat", "w,w", "c", axis=0), dequantize("c,one")],
    "weights_prepacked=-1": [node("ms:QMoE", "x,r,w,s", "y")],
    "quant_type 'fp4'": [node("ms:QMoE", "x,r,w,s", "y", weights_prepacked=0, quant_type="fp4")],
    "acme.DequantizeLinear": [node("acme:DequantizeLinear", "w,s", "y")],
    "operator Cast": [node("Transpose", "w", "t"), node("Cast", "t", "y", to=1)],
    "g_idx": [node("ms:MatMulNBits", "x,w,s,,order", "y", **NBITS_SHAPE)],
    "bits=3": [node("ms:MatMulNBits", "x,w,s", "y", bits=3, **NBITS_SHAPE)],
    "16 bytes of uint8": [node("ms:MatMulNBits", "x,w,s", "y", **NBITS_SHAPE)],
    "scale cannot be found": [node("MatMulInteger", "x,w", "y")],
    "'computed' is not a constant": [dequantize("w,computed")],
    "different parameters": [dequantize("w,s,z"), dequantize("w,s,z", axis=0)],
    "the scales are 's', 'twice'": [dequantize("w,s"), dequantize("w,twice")],
    "through Gather": [node("Gather", "w,ids", "g"), dequantize("g,s", axis=0)],
    "through Reshape": [node("Reshape", "w,shape", "r"), dequantize("r,s")],
    "no known axis": [node("ms:QLinearAdd", "w,s,z,x,one,zero,one,zero", "y")],
    "axis 2": [dequantize("w,s", axis=2)],
    "needs [4, 2]": [dequantize("w,s", block_size=2)],
    "not a float": [dequantize("w,z")],
}


@pytest.mark.parametrize(("words", "nodes"), REFUSED.items(), ids=REFUSED)
def test_codes_are_never_passed_off_as_integers(path, words, nodes):
    write_onnx(path, nodes, CONSTANTS | {"twice": 2 * S})
    assert words in listed(path)["w"]["findings"][0]["message"]
    assert words in refused("dequantize", path, path.with_suffix(".npz"), "--cast", "all")


def test_an_integer_bias_with_no_scale_is_refused(path):
    nodes = [node("MatMulInteger", "x,other", "sums"), node("Add", "sums,bias", "y")]
    write_onnx(path, nodes, {"bias": BIAS})
    assert "tensor 'bias'" in refused("dequantize", path, path.with_suffix(".npz"))


def test_fp8_under_an_unknown_operator_is_not_taken_for_plain_floats(path):
    constants = {"w": normal(2, 2).astype(ml_dtypes.float8_e4m3fn), "s": np.float32(2)}
    write_onnx(path, [node("ms:GemmFloat8", "x,w,,s,s", "y")], constants)
    assert "GemmFloat8" in refused("dequantize", path, path.with_suffix(".npz"))


def test_masks_and_indices_are_not_tensors(path):
    nodes = [node("Slice", "mask,ids,ids", "part"), node("Cast", "part", "y", to=9)]
    constants = {"mask": np.ones((4, 4), np.uint8), "ids": np.int32([0, 1]), "gain": normal(2)}
    assert list(listed(write_onnx(path, nodes, constants))) == ["gain"]
