"""onnxruntime's weight-only operators, against their formulas and against its kernels."""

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
from tests.support.helpers import assert_same, refused, run

pytest.importorskip("onnx")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def as_run(path, **inputs):
    return pytest.importorskip("onnxruntime").InferenceSession(path).run(None, inputs)


@pytest.mark.parametrize("count", [48, 40], ids=["whole blocks", "padded"])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_tied_embedding_is_one_tensor(path, count, bits):
    codes, zeros = (integers(0, 2**bits - 1, (6, n), np.uint8) for n in (48, 3))
    constants = {"w": packed(codes, bits).reshape(6, 3, -1), "z": packed(zeros, bits)}
    options = {"bits": bits, "block_size": 16}
    nodes = [
        node("Constant", "", "shape", value_ints=[6, -1]),
        node("Reshape", "w,shape", "table"),
        node("ms:GatherBlockQuantized", "table,ids,s,z", "rows", **options),
        node("ms:MatMulNBits", "x,w,s,z", "y", K=count, N=6, **options),
    ]
    block = np.arange(count) // 16
    expected = (np.float32(codes[:, :count]) - zeros[:, block]) * normal(6, 3)[:, block]
    actual = decoded(write_onnx(path, nodes, constants | {"s": normal(6, 3)}))
    assert list(actual) == ["w"]
    assert_same(actual["w"], expected.T)

    nodes[2].input[2] = "other"
    write_onnx(path, nodes, constants | {"s": normal(6, 3), "other": normal(6, 3, seed=1)})
    assert "different parameters" in refused("dequantize", path, path.with_suffix(".npz"))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("bits", [2, 4])
def test_zero_points_between_and_beyond_the_codes(path, backend, bits, dtype):
    codes = integers(0, 2**bits - 1, (6, 48), np.uint8)
    scales, zeros = normal(6, 3).astype(dtype), (8 * normal(6, 3, seed=1)).astype(dtype)
    constants = {"w": packed(codes, bits), "s": scales.ravel(), "z": zeros.ravel()}
    reader = node("ms:MatMulNBits", "x,w,s,z", "y", K=48, N=6, bits=bits, block_size=16)
    expected = (codes - np.repeat(np.float64(zeros), 16, 1)) * np.repeat(scales, 16, 1)
    np.testing.assert_allclose(
        decoded(write_onnx(path, [reader], constants))["w"].T, expected, 3e-7
    )


@pytest.mark.parametrize("grid", [(2, 3, 1, 5), (3, 1, 5), (2, 1, 1, 5), (1, 5)])
def test_the_parameters_of_stacked_matrices_broadcast(path, small_pieces, grid):
    codes, zeros = integers(0, 255, (2, 3, 5, 5), np.uint8), integers(0, 255, grid, np.uint8)
    constants = {"w": codes, "s": normal(*grid), "z": zeros}
    write_onnx(path, [node("QLinearMatMul", "x,xs,xz,w,s,z,ys,yz", "y")], constants)
    assert_same(decoded(path)["w"], (np.float32(codes) - zeros) * normal(*grid))


@pytest.mark.parametrize(("kind", "type"), [(0, "fp4"), (1, "nf4")])
@pytest.mark.parametrize("count", [25, 32])
def test_bnb4_agrees_with_onnxruntime(path, small_pieces, kind, type, count):
    constants = {
        "w": integers(0, 255, (-(-count * 21 // 2),), np.uint8),
        "s": normal(-(-count * 21 // 16)),
    }
    reader = node("ms:MatMulBnb4", "x,w,s", "y", K=count, N=21, block_size=16, quant_type=kind)
    identity = np.eye(count, dtype=np.float32)
    write_onnx(path, [reader], constants, {"x": identity}, ["y"])
    assert [(t["type"], t["block_shape"]) for t in listed(path).values()] == [(type, [16, 1])]
    np.testing.assert_array_equal(decoded(path)["w"], as_run(path, x=identity)[0])


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("group", [0, 16])
def test_experts_agree_with_onnxruntime(path, bits, has_zero_points, group):
    constants, reals = {}, {}
    for layer, rows in (("1", 64), ("2", 32)):
        codes = integers(0, 2**bits - 1, (3 * rows, 32), np.uint8)
        grid = (3, rows, 2) if group else (3, rows)
        zeros = integers(0, 2**bits - 1, grid, np.uint8)
        constants[f"w{layer}"] = packed(codes, bits).reshape(3, rows, -1)
        constants[f"s{layer}"] = np.abs(normal(*grid)) / np.float32(2**bits * 4)
        offsets = zeros if has_zero_points else np.full(grid, 2 ** (bits - 1))
        blocks = np.float32(codes.reshape(*grid, -1) - np.int32(offsets)[..., None])
        reals[f"w{layer}"] = (blocks * constants[f"s{layer}"][..., None]).reshape(3, rows, 32)
        if has_zero_points:
            constants[f"z{layer}"] = packed(zeros.reshape(-1, grid[-1]), bits).reshape(
                *grid[:-1], -1
            )
    options = {"k": 1, "activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.0}
    options |= {"expert_weight_bits": bits, "weights_prepacked": 0, "normalize_routing_weights": 1}
    options |= {"block_size": group} if group else {}
    names = "x,router,w1,s1,,w2,s2" + ",,,,,z1,z2" * has_zero_points
    inputs = {"x": normal(3, 32), "router": np.eye(3, dtype=np.float32)}
    write_onnx(path, [node("ms:QMoE", names, "y", **options)], constants, inputs, ["y"])

    weights = decoded(path)
    assert sorted(weights) == ["w1", "w2"]
    for name, values in reals.items():
        assert_same(weights[name], values)
    pytest.importorskip("onnxruntime", minversion="1.32")
    both = np.einsum("enk,ek->en", weights["w1"], inputs["x"])
    hidden = both[:, ::2] / (1 + np.exp(-both[:, ::2])) * both[:, 1::2]
    expected = np.einsum("enk,ek->en", weights["w2"], hidden)
    share = 0.1 if (bits, group) == (8, 16) else 1e-4  # that kernel is only good to a few percent
    np.testing.assert_allclose(as_run(path, **inputs)[0], expected, atol=share * expected.std())


def test_convert_keeps_values_or_refuses(path):
    constants = {"w": integers(0, 255, (64,), np.uint8), "s": normal(8)}
    for kind, status in ((0, 2), (1, 0)):
        options = {"K": 32, "N": 4, "block_size": 16, "quant_type": kind}
        write_onnx(path, [node("ms:MatMulBnb4", "x,w,s", "y", **options)], constants)
        run("convert", path, path.with_suffix(".safetensors"), status=status)
    run("compare", path, path.with_suffix(".safetensors"), "--exact")
