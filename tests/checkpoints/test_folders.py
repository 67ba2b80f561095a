"""Model folders as sources and as destinations."""

import json
import os
import shutil

import numpy as np
import pytest

from tests.support.container_files import write_gguf
from tests.support.helpers import (
    ROOT,
    assert_same,
    read_metadata,
    read_safetensors,
    refused,
    run,
    write_safetensors,
)
from tests.support.pytorch_files import save, state_dict
from tests.support.small_checkpoints import (
    FP8_CONFIG,
    INDEX,
    float_model,
    fp8_model,
    shard_name,
    snapshot,
    write_folder,
    write_json,
)

SHARDS = [shard_name(number, 3) for number in (1, 2, 3)]
FIRST = "layers.0.mlp.weight"


@pytest.fixture
def model(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def real(model):
    return fp8_model(model)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def assert_holds(path, expected):
    actual = read_safetensors(path)
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert_same(actual[name], array)


def assert_true_index(folder):
    index = json.loads((folder / INDEX).read_text())
    stored = {p.name: read_safetensors(p) for p in folder.glob("*.safetensors")}
    assert index["weight_map"] == {n: shard for shard, arrays in stored.items() for n in arrays}
    sizes = (array.nbytes for arrays in stored.values() for array in arrays.values())
    assert index["metadata"]["total_size"] == sum(sizes)


def edit_map(model, changes):
    index = json.loads((model / INDEX).read_text())
    index["weight_map"] = {
        k: v for k, v in (index["weight_map"] | changes).items() if v is not None
    }
    write_json(model / INDEX, index)


def finding_codes(source):
    return {
        finding["code"] for finding in run("check", source, "--json", status=1).json["findings"]
    }


@pytest.mark.parametrize("inside", ["", INDEX])
def test_scales_are_found_in_other_shards(model, real, out, inside):
    assert run("dequantize", model / inside, out).err == ""
    assert_holds(out, real)
    assert_true_index(out)
    assert set(os.listdir(out)) == {*SHARDS, INDEX, "config.json", "tokenizer.json"}
    config = json.loads((out / "config.json").read_text())
    assert config == {"model_type": "toy", "torch_dtype": "float32"}
    run("check", out)


def test_a_hub_cache_of_links_gives_real_files(tmp_path, model, real, out):
    run("dequantize", model, tmp_path / "plain")
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(list(model.iterdir())):
        path.rename(tmp_path / "blobs" / str(number))
        path.symlink_to(f"../blobs/{number}")
    run("dequantize", model, out)
    assert snapshot(out) == snapshot(tmp_path / "plain")
    assert not any(path.is_symlink() for path in out.iterdir())
    run("dequantize", model / SHARDS[1], tmp_path / "one.safetensors")
    assert_holds(tmp_path / "one.safetensors", {"layers.1.mlp.weight": real["layers.1.mlp.weight"]})


@pytest.mark.parametrize("name", [SHARDS[1], "config.json", INDEX])
def test_a_link_to_a_missing_blob_is_named(model, real, out, name):
    (model / name).unlink()
    (model / name).symlink_to("../blobs/gone")
    assert name in refused("dequantize", model, out)
    assert not out.exists()


def test_nested_configs_are_rewritten(model, real, out):
    text = {"dtype": "float32", "quantization_config": FP8_CONFIG, "name": "é"}
    write_json(model / "config.json", {"text_config": text, "vision_config": {"depth": 2}})
    run("dequantize", model, out, "--dtype", "float16")
    assert json.loads((out / "config.json").read_text()) == {
        "text_config": {"dtype": "float16", "name": "é"},
        "vision_config": {"depth": 2},
        "dtype": "float16",
    }


def test_side_files_come_along_and_other_weights_do_not(model, real, out):
    wanted = ["README.md", "modeling_toy.py", "tokenizer.model", "1_Pooling/config.json"]
    noted = ["pytorch_model.bin", "model.safetensors.bak", "onnx/model.onnx", "onnx/config.json"]
    hidden = [".gitattributes", ".git/config", "__pycache__/m.pyc", "quantize_config.json"]
    for name in wanted + noted + hidden:
        write_json(model / name, {"name": name})
    notes = run("dequantize", model, out).err
    copies = {n: data for n, data in snapshot(out).items() if data and b'{"name"' in data}
    assert copies == {name: (model / name).read_bytes() for name in wanted}
    assert "'model.safetensors.bak', 'pytorch_model.bin', 'onnx/'" in notes


def test_a_lone_file_takes_only_the_models_own_side_files(model, real, out):
    (model / "holiday.jpg").touch()
    run("dequantize", model / SHARDS[0], f"{out}/")
    assert set(os.listdir(out)) == {"model.safetensors", "config.json", "tokenizer.json"}


def test_convert_keeps_the_layout_and_its_config(model, real, out):
    run("convert", model, out, "--max-shard-size", "1GB")
    assert_holds(out, read_safetensors(model))
    assert (out / "config.json").read_bytes() == (model / "config.json").read_bytes()
    assert_true_index(out)


@pytest.mark.parametrize(("size", "count"), [("1", 6), ("2.5kB", 3), ("4KiB", 2), ("5GB", 1)])
def test_max_shard_size(model, out, size, count):
    float_model(model, 6)
    run("convert", model, out, "--max-shard-size", size)
    names = [shard_name(n + 1, count) for n in range(count)] if count > 1 else ["model.safetensors"]
    assert sorted(path.name for path in out.glob("*.safetensors")) == names
    assert_holds(out, read_safetensors(model))
    assert_true_index(out)


@pytest.mark.parametrize("layout", [[], ["--type", "uint4"]])
def test_no_shard_is_over_the_size_and_each_stands_alone(model, out, layout):
    run("quantize", float_model(model, 40), out, "--max-shard-size", "3000", *layout)
    for path in out.glob("*.safetensors"):
        assert path.stat().st_size <= 3000
        described = json.loads(read_metadata(path)["qtool"])["tensors"].values()
        assert {entry["scale"] for entry in described} <= read_safetensors(path).keys()


@pytest.mark.parametrize("size", ["0", "-1", "big", "5 parsecs", ""])
def test_a_bad_shard_size_is_refused(model, out, size):
    assert "5GB" in refused("convert", float_model(model), out, "--max-shard-size", size)


def test_a_shard_of_nothing_but_scales_leaves_a_folder_that_opens(model, out):
    codes, scale = np.ones((2, 2), np.int8), np.float32(2)
    write_folder(model, [{"w": codes}, {"w_scale": scale}], index=False)
    run("dequantize", model, out)
    assert_true_index(out)
    run("compare", model, out, "--exact")


@pytest.mark.parametrize("index", [True, False])
def test_a_missing_shard_is_named(model, out, index):
    fp8_model(model, index)
    (model / SHARDS[2]).unlink()
    assert f"{SHARDS[2]}: this shard is missing" in refused("dequantize", model, out)
    assert "missing_shard" in finding_codes(model)


@pytest.mark.parametrize("home", [None, SHARDS[0]])
def test_an_index_that_omits_or_misplaces_a_scale_is_overruled(model, real, out, home):
    edit_map(model, {f"{FIRST}_scale_inv": home})
    assert f"'{FIRST}_scale_inv'" in run("dequantize", model, out).err
    assert_holds(out, real)
    assert "index" in finding_codes(model)


def test_an_index_that_omits_a_whole_shard_is_overruled(model, real, out):
    edit_map(model, dict.fromkeys(read_safetensors(model / SHARDS[2])))
    assert "omits" in run("dequantize", model, out).err
    assert_holds(out, real)


def test_weights_outside_the_index_are_mentioned(model, real):
    write_safetensors(model / "extra.safetensors", {"head": np.ones(2)})
    assert "'extra.safetensors'" in run("dequantize", model, os.devnull).err


def test_an_index_that_lists_an_absent_tensor_is_refused(model, real, out):
    edit_map(model, {"ghost": SHARDS[0]})
    assert "'ghost', which no shard holds" in refused("dequantize", model, out)
    assert "index" in finding_codes(model)


@pytest.mark.parametrize("path", ["../x.safetensors", "a/../../x.safetensors", "ABSOLUTE", "..\\x"])
def test_an_index_cannot_leave_the_folder(tmp_path, model, real, out, path):
    outside = write_safetensors(tmp_path / "x.safetensors", {"x": np.ones(2)})
    edit_map(model, {"x": path.replace("ABSOLUTE", str(outside))})
    assert "outside the model's folder" in refused("dequantize", model, out)
    assert "outside_folder" in finding_codes(model)


def test_shards_in_a_subfolder(model, real, out):
    (model / "parts").mkdir()
    (model / SHARDS[0]).rename(model / "parts" / SHARDS[0])
    edit_map(model, dict.fromkeys(read_safetensors(model / "parts"), f"./parts/{SHARDS[0]}"))
    assert run("dequantize", model, out).err == ""
    run("compare", model, out, "--exact")


@pytest.mark.parametrize("beside", [[], [INDEX], [INDEX, "config.json"]])
def test_a_lone_shard_borrows_its_scales(tmp_path, model, real, beside):
    for name in beside:
        (model / name).unlink()
    if "config.json" in beside:  # which alone gives the size of the blocks
        write_json(model / "config.json", {"quantization_config": FP8_CONFIG})
    run("dequantize", model / SHARDS[0], tmp_path / "x.safetensors")
    assert_holds(tmp_path / "x.safetensors", {n: real[n] for n in (FIRST, "norm.weight")})


def test_a_lone_shard_whose_scales_are_not_there_is_refused(model, real):
    (model / SHARDS[1]).unlink()
    message = refused("dequantize", model / SHARDS[0], os.devnull)
    assert FIRST in message and "scale" in message


@pytest.mark.parametrize("name", ["config.json", INDEX])
def test_a_broken_neighbour_stops_only_a_file_that_it_may_describe(model, real, name):
    (model / name).write_text("// not JSON")
    plain = write_safetensors(model / "plain.safetensors", {"x": np.ones((2, 2), np.float32)})
    assert "it is ignored" in run("quantize", plain, os.devnull).err
    assert f"{name} is not valid JSON" in refused("dequantize", model / SHARDS[0], os.devnull)


def test_a_folder_of_dumps(model, out):
    model.mkdir()
    codes = np.arange(6, dtype=np.uint8)
    for name in ("layer10.raw", "layer2.BIN"):
        codes.tofile(model / name)
    np.save(model / "layer1.npy", codes.reshape(2, 3))
    assert "--params" in refused("dequantize", model, out)
    params = {"*": {"type": "qasymm8", "shape": [2, 3], "scale": 0.5, "zero_point": 2}}
    result = run("dequantize", model, out, "--params", params, "--json").json
    assert [entry["name"] for entry in result["tensors"]] == ["layer1", "layer2", "layer10"]
    real = (codes.reshape(2, 3).astype(np.float32) - 2) / 2
    assert_holds(out, dict.fromkeys(["layer1", "layer2", "layer10"], real))
    assert os.listdir(out) == ["model.safetensors"]


def test_folders_that_hold_no_one_model(model):
    model.mkdir()
    assert "no tensor files" in refused("inspect", model)
    float_model(model / "unet")
    assert "'unet'" in refused("inspect", model)
    for name in ("a", "b"):
        write_safetensors(model / f"{name}.safetensors", {"w": np.ones(2)})
    assert "stored both" in refused("convert", model, os.devnull)


@pytest.mark.parametrize("place", ["empty", "inside", "link", "working"])
def test_where_a_folder_can_go(tmp_path, model, real, out, place, monkeypatch):
    run("dequantize", model, tmp_path / "usual")
    out = dst = model / "float" if place == "inside" else out
    out.mkdir()
    if place == "link":
        (dst := tmp_path / "link").symlink_to(out)
    if place == "working":
        monkeypatch.chdir(out)
        dst = "."
    run("dequantize", model, dst)
    assert snapshot(out) == snapshot(tmp_path / "usual")
    assert sorted(os.listdir(dst)) == sorted(os.listdir(out))
    assert not list(tmp_path.rglob(".*"))


def test_where_a_folder_cannot_go(tmp_path, model, real, out):
    write_json(out / ".hidden", {})
    before = snapshot(tmp_path)
    assert "is not empty" in refused("dequantize", model, out)
    assert "is a file" in refused("dequantize", model, out / ".hidden")
    assert "does not exist" in refused("dequantize", model, out / "no" / "parent")
    assert "needs a folder" in refused("convert", model, out / "x.npz", "--max-shard-size", "1GB")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["out", "out.safetensors", "out.npz"])
def test_a_dry_run_creates_nothing_and_knows_the_size(tmp_path, model, real, name):
    before = snapshot(tmp_path)
    summary = run("dequantize", model, tmp_path / name, "--dry-run", "--json").json["summary"]
    assert snapshot(tmp_path) == before
    run("dequantize", model, tmp_path / name)
    written = [*tmp_path.glob("out.*"), *tmp_path.glob("out/*.safetensors")]
    assert summary["bytes"] == sum(path.stat().st_size for path in written)


def test_bad_values_in_a_late_shard_leave_nothing(tmp_path, model, out):
    float_model(model)
    write_safetensors(model / SHARDS[2], {"w2": np.full((2, 2), np.nan, np.float32)})
    assert "NaN" in refused("quantize", model, out)
    assert os.listdir(tmp_path) == ["model"]


def lay_other_outputs(folder, source):
    """What qtool, llama.cpp and trainers leave in a model's folder."""
    fixtures = ROOT / "tests" / "fixtures" / "statistics-1"
    for name in ("stats.safetensors", "imatrix.gguf", "imatrix.dat"):
        shutil.copy(fixtures / name, folder)
    shutil.copy(fixtures / "imatrix.gguf", folder / "importance.gguf")
    ones = np.ones((2, 2), np.float32)
    write_safetensors(folder / "a-trace.safetensors", {"x": ones}, {"qtool.trace": "{}"})
    write_safetensors(folder / "adam.safetensors", {"w.exp_avg": ones, "w.exp_avg_sq": ones})
    write_safetensors(folder / "optimizer.safetensors", {"state.0": ones})
    write_safetensors(folder / "lora.safetensors", {"base_model.model.w.lora_A.weight": ones})
    shutil.copy(source, folder / "mmproj-model-f16.gguf")


@pytest.mark.parametrize(
    "name",
    ["pytorch_model.bin", "weights.pt", "model.safetensors", "w.safetensors", "w.gguf", INDEX],
)
def test_a_folder_is_its_model_whatever_else_lies_there(tmp_path, model, out, name):
    pytest.importorskip("gguf")
    weights = {"layer.weight": np.arange(64, dtype=np.float32).reshape(2, 32)}
    plain = write_safetensors(tmp_path / "plain.safetensors", weights)
    write_json(model / "config.json", {"model_type": "toy"})
    (gguf,) = write_gguf(tmp_path / "plain.gguf", weights)
    if name == INDEX:
        write_folder(model, [weights])
    elif name.endswith((".bin", ".pt")):
        save(model / name, state_dict(weights))
    else:
        shutil.copy(gguf if name.endswith(".gguf") else plain, model / name)
    lay_other_outputs(model, gguf)
    if not name.startswith("w."):
        run("quantize", gguf, model / "q.gguf", "--type", "Q8_0")
    if not name.startswith("w"):
        run("quantize", plain, model / "q.safetensors")
        write_safetensors(model / "back.safetensors", {"blk.0.ffn_up.weight": np.ones(2)})
    run("dequantize", model, f"{out}.safetensors")
    assert_holds(f"{out}.safetensors", weights)


def test_statistics_alone_are_no_model(model):
    write_json(model / "config.json", {"model_type": "toy"})
    shutil.copy(ROOT / "tests" / "fixtures" / "statistics-1" / "stats.safetensors", model)
    assert "lacks the weights" in refused("inspect", model)


def test_a_file_is_not_compared_with_itself_in_place_of_its_folder(model):
    model.mkdir()
    np.save(model / "w.npy", np.linspace(0, 1, 64, dtype=np.float32).reshape(2, 32))
    run("quantize", model, model / "q.safetensors", "--type", "int4")
    assert "'w.npy'" in refused("compare", model, model / "q.safetensors")
