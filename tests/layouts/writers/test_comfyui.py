import json

import ml_dtypes
import numpy as np
import pytest

import qtool
from tests.helpers import (
    assert_same,
    corpus_cases,
    read_safetensors,
    refused,
    run,
    write_safetensors,
)
from tests.layouts.writers.models import model_folder, random_tensors

LAYOUT = ("--layout", "comfyui")


def case_named(name):
    return [case for case in corpus_cases("layouts") if case.id in (name, "no-corpus")]


@pytest.fixture
def source(tmp_path):
    shapes = {"blocks.0.qkv.weight": (144, 80), "blocks.0.odd.weight": (20, 16)}
    shapes |= {"conv_in.weight": (16, 4, 3, 3), "token_embedding.weight": (32, 16)}
    return write_safetensors(tmp_path / "in.safetensors", random_tensors(shapes))


def test_the_layout_implies_fp8_with_one_scale(source, tmp_path):
    run("quantize", source, out := tmp_path / "out.safetensors", *LAYOUT)
    original, arrays = read_safetensors(source), read_safetensors(out)
    weight = original["blocks.0.qkv.weight"].astype(np.float32)
    scale = np.abs(weight).max() / np.float32(448)
    assert_same(arrays["blocks.0.qkv.weight_scale"], scale)
    assert_same(arrays["blocks.0.qkv.weight"], (weight / scale).astype(ml_dtypes.float8_e4m3fn))
    assert json.loads(arrays["blocks.0.qkv.comfy_quant"].tobytes()) == {"format": "float8_e4m3fn"}
    for name in ("conv_in.weight", "token_embedding.weight"):
        assert_same(arrays[name], original[name])


def test_nvfp4_has_high_nibbles_first_and_tiled_scales(source, tmp_path, small_pieces):
    out = tmp_path / "out.safetensors"
    assert "multiples of 16" in run("quantize", source, out, *LAYOUT, "--type", "nvfp4").err
    expected = qtool.quantize(read_safetensors(source)["blocks.0.qkv.weight"], "nvfp4")
    arrays = {n.removeprefix("blocks.0.qkv."): a for n, a in read_safetensors(out).items()}
    assert_same(arrays["weight"], expected.codes[:, ::2] << 4 | expected.codes[:, 1::2])
    assert arrays["weight_scale"].shape == (256, 8)
    r, c = np.indices((144, 5))
    flat = (r // 128 * 2 + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    scale = arrays["weight_scale"].astype(np.float32).ravel()[flat] * arrays["weight_scale_2"]
    assert_same(scale, expected.scale)


@pytest.mark.parametrize("case", case_named("comfy-quant-fp8"))
def test_quantize_gives_the_fields_of_a_real_file(case, tmp_path):
    run("quantize", case["root"] / case["expected"], out := tmp_path / "o.safetensors", *LAYOUT)
    real, ours = read_safetensors(case["root"] / case["input"]), read_safetensors(out)
    assert ours.keys() == {name for name in real if not name.endswith("input_scale")}
    for name, array in ours.items():
        if name.endswith("weight_scale"):  # fitted to weights that were since rounded to bfloat16
            assert (array.dtype, array.shape) == (real[name].dtype, real[name].shape)
            assert array == pytest.approx(real[name], rel=2**-7)
        else:
            assert_same(array, real[name])


@pytest.mark.parametrize("case", case_named("comfy-metadata-nvfp4"))
def test_a_real_file_comes_back_from_qtools_layout(case, tmp_path):
    source, own, out = case["root"] / case["input"], tmp_path / "q.npz", tmp_path / "o.safetensors"
    run("convert", source, own, "--layout", "qtool")
    run("convert", own, out, *LAYOUT)
    real, ours = read_safetensors(source), read_safetensors(out)
    assert real.keys() == {name for name in ours if not name.endswith("comfy_quant")}
    for name, array in real.items():
        assert_same(ours[name], array)
    assert ours["blocks.0.attn.qkv.comfy_quant"].tobytes() == b'{"format": "nvfp4"}'


@pytest.mark.parametrize(
    ("options", "destination", "reason"),
    [
        ("--type int8", "out.safetensors", "not int8"),
        ("--axis 0", "out.safetensors", "one scale"),
        ("", "out", "single file"),
    ],
)
def test_refusals(tmp_path, options, destination, reason):
    source = model_folder(tmp_path / "in")
    assert reason in refused("quantize", source, tmp_path / destination, *LAYOUT, *options.split())
