"""Files as people really save and name them give the same result as tidy ones."""

import json
import os

import numpy as np
import pytest

from tests.support.helpers import SAMPLES, assert_same, read_safetensors, run
from tests.support.small_checkpoints import INDEX, fp8_model, snapshot

VALUES = np.random.default_rng(0).normal(size=(5, 7, 40)).astype(np.float32)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_from_windows(tmp_path, encoding):
    model, rules = tmp_path / "model", tmp_path / "rules.json"
    fp8_model(model)
    rules.write_text('{"*.0.*": {"type": "uint4"}}')
    run("quantize", model, tmp_path / "tidy", "--layout", "qtool", "--rules", rules)
    for path in (model / "config.json", model / INDEX, rules):
        text = json.dumps(json.loads(path.read_text()), indent="\t") + "\n"
        path.write_text(text, encoding, newline="\r\n")
    run("quantize", model, tmp_path / "saved", "--layout", "qtool", "--rules", rules)
    assert snapshot(tmp_path / "saved") == snapshot(tmp_path / "tidy")


def test_rules_whose_keys_were_sorted_are_not_ignored_in_silence(tmp_path):
    fp8_model(tmp_path)
    rules = {"*.0.*": {"type": "int16"}, "*": {"type": "int8"}}
    assert run("quantize", tmp_path, os.devnull, "--rules", rules).err == ""
    warning = run("quantize", tmp_path, os.devnull, "--rules", dict(sorted(rules.items()))).err
    assert "'*.0.*' never applies" in warning


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
@pytest.mark.parametrize("order", "CF")
def test_every_way_that_numpy_saves(tmp_path, save, dtype, order, small_pieces):
    with open(tmp_path / "arr_0", "wb") as file:
        save(file, np.asarray(VALUES, dtype, order))
    run("convert", tmp_path / "arr_0", tmp_path / "x.safetensors")
    assert_same(read_safetensors(tmp_path / "x.safetensors")["arr_0"], VALUES)


@pytest.mark.parametrize("version", [(2, 0), (3, 0)])
def test_later_versions_of_npy(tmp_path, version):
    with open(tmp_path / "w.npy", "wb") as file:
        np.lib.format.write_array(file, VALUES, version)
    run("convert", tmp_path / "w.npy", tmp_path / "w.raw")
    assert (tmp_path / "w.raw").read_bytes() == VALUES.tobytes()


@pytest.mark.parametrize("name", ["my model [v2] *", "модель", "a::b", "caf\udce9"])
def test_awkward_paths(tmp_path, name):
    folder = tmp_path / name
    try:
        real = fp8_model(folder / name)
    except OSError:
        pytest.skip("this file system does not allow the name")
    run("dequantize", folder / name, folder / f"{name} 2", "--json")
    run("convert", folder / f"{name} 2", folder / f"{name}.npz")
    run("convert", f"{folder / name}.npz::norm.weight", folder / f"{name}.npy")
    run("convert", folder / f"{name}.npy", folder / f"{name}.safetensors")
    assert_same(*read_safetensors(folder / f"{name}.safetensors").values(), real["norm.weight"])


def test_suffixes_in_capitals(tmp_path):
    (tmp_path / "model").mkdir()
    run("convert", SAMPLES / "int8.safetensors", tmp_path / "model" / "W.SAFETENSORS")
    run("dequantize", tmp_path / "model", tmp_path / "X.NPZ", "--dtype", "float32")
    run("compare", SAMPLES / "int8.safetensors", tmp_path / "X.NPZ", "--exact")
    assert (tmp_path / "X.NPZ").read_bytes().startswith(b"PK")


def test_litter_from_a_mac_is_not_a_shard(tmp_path):
    real = fp8_model(tmp_path / "model", index=False)
    for name in ("._model.safetensors", f"._{INDEX}", ".DS_Store"):
        (tmp_path / "model" / name).write_bytes(b"\0\5\26\7")
    assert run("dequantize", tmp_path / "model", tmp_path / "out").err == ""
    assert read_safetensors(tmp_path / "out").keys() == real.keys()
    assert run("inspect", next((tmp_path / "model").glob("model-*"))).err == ""
