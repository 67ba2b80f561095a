"""The device workflow of docs/device.md, on its sample."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.support.helpers import SAMPLES, assert_same, refused, run

pytest.importorskip("tflite")

DEVICE = SAMPLES / "device"
MODEL, PARAMS = DEVICE / "model.tflite", DEVICE / "params.json"
LAYERS = ["conv1", "conv2", "conv3", "conv4"]


def compared(params, *gates):
    sides = DEVICE / "reference", DEVICE / "dumps"
    return run("compare", *sides, "--params-b", params, *gates, "--json", status=1).json["tensors"]


def test_the_script_writes_the_sample(tmp_path):
    subprocess.run([sys.executable, SAMPLES / "make_device.py", tmp_path], check=True)
    assert json.loads((tmp_path / "params.json").read_text()) == json.loads(PARAMS.read_text())
    run("compare", MODEL, tmp_path / "model.tflite", "--exact")
    run("compare", DEVICE / "reference", tmp_path / "reference", "--atol", 1e-6)
    params = ("--params-a", PARAMS, "--params-b", PARAMS)
    run("compare", DEVICE / "dumps", tmp_path / "dumps", *params, "--exact")


def test_the_input_is_encoded_as_the_model_wants(tmp_path):
    run("quantize", DEVICE / "input.npy", tmp_path / "in.raw", "--like", f"{MODEL}::input")
    first = run("inspect", MODEL, "--json").json["activations"][0]
    steps = np.float64(np.load(DEVICE / "input.npy") / np.float32(first["scale"]))
    expected = np.trunc(steps + np.copysign(0.5, steps)) + first["zero_point"]
    assert (tmp_path / "in.raw").read_bytes() == expected.astype(np.int8).tobytes()


def test_an_input_with_its_axes_in_another_order_is_warned_of(tmp_path):
    np.save(tmp_path / "x.npy", np.load(DEVICE / "input.npy").transpose(0, 3, 1, 2))
    like = ("--like", f"{MODEL}::input")
    assert "permute" in run("quantize", tmp_path / "x.npy", tmp_path / "a.raw", *like).err
    params = ("--params", {"x": {"permute": [0, 2, 3, 1]}})
    assert not run("quantize", tmp_path / "x.npy", tmp_path / "b.raw", *like, *params).err
    run("quantize", DEVICE / "input.npy", tmp_path / "c.raw", *like)
    assert (tmp_path / "b.raw").read_bytes() == (tmp_path / "c.raw").read_bytes()


def test_the_first_bad_layer_is_the_faulty_one():
    tensors = compared(PARAMS)
    assert [(t["name"], t["ok"]) for t in tensors[:3]] == [
        ("conv1", True),
        ("conv2", True),
        ("conv3", False),
    ]
    assert [finding["code"] for finding in tensors[2]["findings"]] == ["wrong_scale"]
    assert [t["ok"] for t in compared(PARAMS, "--max-steps", 3)] == [True, True, False, False]


def test_the_model_can_describe_the_dumps():
    params = {name: {"like": f"{MODEL}::{name}", "permute": [0, 3, 1, 2]} for name in LAYERS}
    assert [t["sqnr_db"] for t in compared(params)] == [t["sqnr_db"] for t in compared(PARAMS)]


def test_a_dump_is_decoded_and_reordered(tmp_path):
    facts = json.loads(PARAMS.read_text())["conv4"]
    run("dequantize", DEVICE / "dumps" / "conv4.raw", tmp_path / "x.npy", "--params", PARAMS)
    codes = np.fromfile(DEVICE / "dumps" / "conv4.raw", np.int8).reshape(facts["shape"])
    expected = (codes - np.float32(facts["zero_point"])) * np.float32(facts["scale"])
    assert_same(np.load(tmp_path / "x.npy"), expected.transpose(0, 3, 1, 2))


def test_dumps_are_in_natural_order_and_their_sizes_are_checked(tmp_path):
    for name in ("layer10", "layer9", "layer1"):
        shutil.copy(DEVICE / "dumps" / "conv4.raw", tmp_path / f"{name}.raw")
    params = {"*": {"like": f"{MODEL}::output"}}
    tensors = run("inspect", tmp_path, "--params", params, "--json").json["tensors"]
    assert [tensor["name"] for tensor in tensors] == ["layer1", "layer9", "layer10"]
    (tmp_path / "layer9.raw").write_bytes(bytes(60))
    message = refused("dequantize", tmp_path, tmp_path / "all.npz", "--params", params)
    assert "takes 64 bytes, but it has 60" in message
