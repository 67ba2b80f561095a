import copy
import json
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import qtool
from qtool import QTensor, QtoolError
from tests.support import scalar_arithmetic
from tests.support.helpers import ROOT, SAMPLES, assert_same, read_safetensors, run
from tests.support.scalar_arithmetic import F

pytestmark = pytest.mark.usefixtures("in_a_scratch_folder")

X = np.random.default_rng(0).normal(size=(6, 64)).astype(F)


def test_a_tensor_from_its_parts():
    q = QTensor(np.array([[0, 128], [255, 129]], np.uint8), "qasymm8", scale=0.05, zero_point=128)
    assert (q.shape, q.block_shape, q.scale.shape, q.zero_point.item()) == (
        (2, 2),
        (2, 2),
        (1, 1),
        128,
    )
    assert_same(qtool.dequantize(q), F([[-128, 0], [127, 1]]) * F(0.05))
    assert repr(q) == "QTensor(qasymm8, shape=(2, 2), scale=0.0500000007, zero_point=128)"


@pytest.mark.parametrize("name", scalar_arithmetic.ALL_TYPES)
def test_parts_rebuild_a_tensor_that_can_be_saved(name):
    q = qtool.quantize(X, name)
    rebuilt = QTensor(q.codes, q.type, q.scale, q.zero_point, block_shape=q.block_shape)
    qtool.save("q.npz", {"q": rebuilt})
    with qtool.load("q.npz") as tensors:
        for other in (rebuilt, tensors["q"], copy.deepcopy(q), pickle.loads(pickle.dumps(q))):
            assert_same(qtool.dequantize(other), qtool.dequantize(q))
    assert_same(qtool.quantize(X, like=q).codes, q.codes)


@pytest.mark.parametrize(
    "array",
    [
        X.T,
        X[::2, ::-3],
        X.astype(">f4"),
        X.astype(np.float64),
        X.astype(ml_dtypes.bfloat16),
        X.tolist(),
    ],
)
def test_any_array_gives_what_its_float32_copy_gives(array):
    expected = qtool.quantize(np.array(array).astype(F, order="C"), "int4")
    assert_same(qtool.quantize(array, "int4").codes, expected.codes)


def test_dtypes_of_results():
    q = qtool.quantize(X.astype(ml_dtypes.bfloat16))
    assert qtool.dequantize(q).dtype == ml_dtypes.bfloat16
    assert_same(qtool.dequantize(q, np.float16), (q.codes * q.scale).astype(np.float16))
    assert_same(qtool.dequantize(X, "bf16"), X.astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize(
    "call",
    [
        lambda: QTensor([300], "uint8", 1.0),
        lambda: QTensor([8], "int4", 1.0),
        lambda: QTensor(np.uint8([16]), "nf4", 1.0),
        lambda: QTensor([0.5], "int8", 1.0),
        lambda: QTensor([1], "int8"),
        lambda: QTensor([1], "float32", 1.0),
        lambda: QTensor([1], "uint8", 1.0, -1),
        lambda: QTensor(np.ones((2, 2), int), "int8", [1, 2]),
        lambda: qtool.quantize(X, groupsize=32),
        lambda: qtool.quantize(X, "float16"),
        lambda: qtool.quantize("text"),
        lambda: qtool.quantize([[1], [2, 3]]),
        lambda: qtool.quantize(X * 1j),
        lambda: qtool.quantize([np.nan], scale=1),
        lambda: qtool.dequantize(F([1e9]), "float16"),
        lambda: qtool.dequantize(X, "int8"),
        lambda: qtool.elementwise("add", X, X.T),
        lambda: qtool.load("absent.safetensors"),
        lambda: qtool.load(SAMPLES / "int8.safetensors")["embed"],
        lambda: qtool.save("no/such/folder.npz", {"x": X}),
        lambda: qtool.save("x.safetensors", {1: X}),
        lambda: qtool.save("x.safetensors", X),
        lambda: qtool.save("x.npy", {"x": qtool.quantize(X)}),
        lambda: qtool.files.dequantize(None, "x.npy"),
    ],
)
def test_expected_failures_are_qtool_errors(call):
    with pytest.raises(QtoolError) as raised:
        call()
    assert str(pickle.loads(pickle.dumps(raised.value))) == raised.value.message != ""


def test_load_is_a_lazy_mapping():
    stored = read_safetensors(SAMPLES / "int8.safetensors")
    with qtool.load(SAMPLES / "int8.safetensors") as tensors:
        assert len(tensors) == 9 and "embed.weight" in tensors and tensors.get("absent") is None
        q, norm = tensors["embed.weight"], tensors["layers.0.norm.weight"]
        qtool.save("copy.safetensors", tensors)
    assert_same(q.codes, stored["embed.weight"])
    assert_same(q.scale, stored["embed.weight_scale"])
    assert_same(norm, stored["layers.0.norm.weight"])
    assert qtool.compare("copy.safetensors", SAMPLES / "int8.safetensors", exact=True)


def test_compare_takes_paths_mappings_and_tensors():
    q = qtool.quantize(X)
    qtool.save("x.npz", {"w": X})
    for reference, actual in ((X, q), ({"w": X}, {"w": q}), ("x.npz", {"w": q}), ("x.npz::w", q)):
        result = qtool.compare(reference, actual, min_sqnr=30)
        assert result and result.summary.sqnr_db == pytest.approx(
            scalar_arithmetic.sqnr(X, q.codes * q.scale)
        )
    failed = qtool.compare(X, q, min_sqnr=90)
    assert not failed and "FAILED" in repr(failed)


def test_results_are_what_json_prints():
    arguments = SAMPLES / "float.safetensors", "q.safetensors"
    result = qtool.files.quantize(*arguments, type="int4", include=["*.mlp.*"])
    printed = run("quantize", *arguments, "--type", "int4", "--include", "*.mlp.*", "--json").json
    assert json.loads(json.dumps(result)) == printed == result


def test_commands_import_nothing_slow(tmp_path):
    script = (
        "import sys, numpy; numpys = set(sys.modules)\n"  # NumPy 1 itself imports hashlib
        "from qtool.cli.app import invoke\n"
        "invoke(['quantize', 'samples/float.safetensors', sys.argv[1], '--type', 'fp8'])\n"
        "invoke(['compare', 'samples/float.safetensors', sys.argv[1]])\n"
        "invoke(['dequantize', 'samples/int8.safetensors', sys.argv[1]])\n"
        "print(sorted((sys.modules.keys() - numpys) & set(sys.argv[2:])))"
    )
    slow = ["ml_dtypes", "rich", "jinja2", "torch", "gguf", "hashlib"]
    slow += ["qtool.models.architectures", "qtool.conversion", "qtool.formats.gguf"]
    command = [sys.executable, "-c", script, tmp_path / "q.safetensors", *slow]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "[]" and done.stderr == ""


@pytest.mark.peers
def test_torch_tensors():
    import safetensors.torch
    import torch

    t = torch.from_numpy(X).to(torch.bfloat16).requires_grad_()
    q = qtool.quantize(t.T, "fp8", scale=torch.tensor(0.5, dtype=torch.bfloat16))
    expected = (t.detach().T.float() * 2).to(torch.float8_e4m3fn)
    assert_same(q.codes, expected.view(torch.uint8).numpy())
    qtool.save(
        "t.safetensors",
        {"t": t, "q": QTensor(expected, "fp8", 0.5), "m": qtool.quantize(t, "mxfp4")},
    )
    loaded = safetensors.torch.load_file("t.safetensors")
    assert torch.equal(loaded["t"], t) and torch.equal(loaded["q"].float(), expected.float())


def test_params_are_refused_for_tensors_in_memory():
    codes = {"w": np.ones(3, np.int8)}
    with pytest.raises(qtool.QtoolError, match="--params-b describes files"):
        qtool.compare(codes, codes, params_b={"w": {"scale": 2}})
