import json

import ml_dtypes
import numpy as np
import pytest

import qtool
from tests.support.float_models import model_folder, random_tensors
from tests.support.helpers import (
    assert_same,
    corpus_cases,
    read_safetensors,
    refused,
    run,
    write_safetensors,
)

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


def quantized_layers(tmp_path, layers, *options, others=None):
    """Those of the layers that get codes; or the refusal, if none does."""
    shapes = {f"{layer}.weight": (32, 32) for layer in layers} | (others or {})
    source = write_safetensors(tmp_path / "in.safetensors", random_tensors(shapes))
    out = tmp_path / "out.safetensors"
    outcome = run("quantize", source, out, *LAYOUT, *options, status=None)
    if outcome.status:
        return outcome.err
    return [layer for layer in layers if f"{layer}.comfy_quant" in read_safetensors(out)]


@pytest.mark.parametrize(
    ("layers", "others", "reason"),
    [
        (["text_model.encoder.layers.0.mlp.fc1"], {}, "CLIP"),
        (["transformer.resblocks.0.mlp.c_fc"], {}, "CLIP"),
        (["x_embedder", "transformer_blocks.0.attn.to_q"], {}, "diffusers"),
        (["down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_q"], {}, "diffusers"),
        (
            ["layers.0.attention.to_q"],
            {"noise_refiner.0.attention.norm_k.weight": (8,)},
            "diffusers",
        ),
        (["encoder.block.0.layer.0.q"], {"encoder.final_layer_norm.weight": (768,)}, "T5"),
    ],
)
def test_models_whose_scales_comfyui_ignores_are_refused(tmp_path, layers, others, reason):
    assert reason in quantized_layers(tmp_path, layers, others=others)
    source, own = tmp_path / "in.safetensors", tmp_path / "own.safetensors"
    run("quantize", source, own, "--type", "fp8", "--per-tensor")
    assert reason in refused("convert", own, tmp_path / "out.safetensors", *LAYOUT)


def test_clip_and_vae_stay_float_in_a_whole_checkpoint(tmp_path):
    taken = [
        "model.diffusion_model.input_blocks.4.1.transformer_blocks.0.attn2.to_k",
        "text_encoders.t5xxl.transformer.encoder.block.0.layer.1.DenseReluDense.wo",
    ]
    left = [
        "cond_stage_model.transformer.text_model.encoder.layers.0.mlp.fc1",
        "conditioner.embedders.1.model.transformer.resblocks.0.mlp.c_proj",
        "text_encoders.clip_g.transformer.text_projection",
        "vae.decoder.mid_block.attentions.0.to_q",
    ]
    norm = {"text_encoders.t5xxl.transformer.encoder.final_layer_norm.weight": (4096,)}
    assert quantized_layers(tmp_path, taken + left, others=norm) == taken


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_nvfp4_leaves_the_layers_that_comfyui_measures(tmp_path, prefix):
    taken = ["double_blocks.0.img_attn.qkv", "transformer_blocks.1.attn2.to_k", "blocks.0.proj_in"]
    measured = ["img_in", "vector_in.in_layer", "label_emb.0.0.linear", "input_proj"]
    layers = [prefix + layer for layer in (*taken, *measured, "transformer_blocks.0.attn2.to_k")]
    assert quantized_layers(tmp_path, layers, "--type", "nvfp4") == layers[:3]
    assert quantized_layers(tmp_path, layers) == layers
