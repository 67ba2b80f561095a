import ml_dtypes
import numpy as np
import pytest

from tests.support.float_models import LLAMA, UP, config_of, decoder, model_folder
from tests.support.helpers import assert_same, read_safetensors, refused, run

LAYOUT = ("--layout", "block-fp8")


def test_the_layout_implies_type_and_tiles(tmp_path):
    run("quantize", model_folder(tmp_path / "in"), tmp_path / "out", *LAYOUT)
    tiles = read_safetensors(tmp_path / "in")[f"{UP}.weight"].astype("f4").reshape(2, 128, 128)
    scale = np.abs(tiles).max(axis=(1, 2), keepdims=True) / np.float32(448)
    arrays = read_safetensors(tmp_path / "out")
    assert_same(arrays[f"{UP}.weight_scale_inv"], scale.reshape(2, 1))
    codes = (tiles / scale).astype(ml_dtypes.float8_e4m3fn)
    assert_same(arrays[f"{UP}.weight"], codes.reshape(256, 128))
    assert config_of(tmp_path / "out")["quantization_config"] == {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["model.embed_tokens", "model.norm", "lm_head"],
    }


def test_float_layers_are_listed(tmp_path):
    shapes = {"a.ragged.weight": (128, 192), "a.experts.0.up_proj.weight": (128, 128)}
    source = model_folder(tmp_path / "in", LLAMA | shapes)
    excluded = ("--exclude", f"{UP}.*", "--exclude", "*.experts.*")
    assert "whole tiles" in run("quantize", source, tmp_path / "out", *LAYOUT, *excluded).err
    skipped = config_of(tmp_path / "out")["quantization_config"]["modules_to_not_convert"]
    assert {"a.ragged", "a.experts", UP} <= set(skipped)
    assert read_safetensors(tmp_path / "out")["a.ragged.weight"].dtype == ml_dtypes.bfloat16


@pytest.mark.parametrize(
    ("options", "destination", "reason"),
    [
        ("--type int8", "out", "not int8"),
        ("--per-tensor", "out", "--block-shape"),
        ("--scale-dtype bfloat16", "out", "as float32"),
        ('--rules {"*.up_proj.*":{"block_shape":[64,64]}}', "out", "one block shape"),
        ("--block-shape 96,96", "out", "whole tiles of 96 x 96"),
        ("--exclude *.experts.1.*", "out", "all experts"),
        ("--block-shape 64,64", "out.safetensors", "config.json"),
        ("", "out.npz", "for safetensors"),
    ],
)
def test_refusals(tmp_path, options, destination, reason):
    experts = {f"a.experts.{n}.w1.weight": (128, 128) for n in range(2)}
    source = model_folder(tmp_path / "in", LLAMA | experts)
    assert reason in refused("quantize", source, tmp_path / destination, *LAYOUT, *options.split())
    assert not (tmp_path / destination).exists()


@pytest.mark.parametrize(("blocks", "tile"), [("--per-tensor", 128), ("--block-shape 64,64", 64)])
def test_convert_finds_the_tiles(tmp_path, blocks, tile):
    source, fp8, out = model_folder(tmp_path / "in"), tmp_path / "fp8", tmp_path / "out"
    options = ("--layout", "qtool", "--type", "fp8", "--include", "*_proj.weight")
    run("quantize", source, fp8, *options, *blocks.split())
    run("convert", fp8, out, *LAYOUT)
    assert config_of(out)["quantization_config"]["weight_block_size"] == [tile, tile]
    assert read_safetensors(out)[f"{UP}.weight_scale_inv"].shape == (256 // tile, 128 // tile)
    run("compare", fp8, out, "--exact")


def test_a_layer_that_is_fused_with_a_ragged_one_stays_float_too(tmp_path):
    source = model_folder(tmp_path / "in", decoder(q_a_proj=128, kv_a_proj_with_mqa=576))
    assert "vLLM fuses" in run("quantize", source, tmp_path / "out", *LAYOUT).err
    skipped = config_of(tmp_path / "out")["quantization_config"]["modules_to_not_convert"]
    attention = {name.rpartition(".")[2] for name in skipped if ".self_attn." in name}
    assert attention == {"q_a_proj", "kv_a_proj_with_mqa"}


def test_partial_tiles_are_refused_unless_the_source_has_them_so(tmp_path):
    source = model_folder(tmp_path / "in", {"fc.weight": (192, 128)})
    fp8, out = tmp_path / "fp8", tmp_path / "out"
    run("quantize", source, fp8, "--layout", "qtool", "--type", "fp8", "--block-shape", "128,128")
    assert "partial tile" in refused("convert", fp8, out, *LAYOUT)
    run("convert", fp8, out, *LAYOUT, "--allow", "tensors")
    assert "partial tile" in run("convert", out, tmp_path / "copy", *LAYOUT).err
