"""What cannot be read exactly is refused by name, and can still be listed."""

import copy
import json

import numpy as np
import pytest

from qtool.errors import QtoolError
from tests.support import layout_samples
from tests.support.helpers import read_safetensors, refused, run, write_safetensors
from tests.support.layout_outcomes import assert_reads, refusal, suggested_params
from tests.support.layout_samples import LAYER, WEIGHT, text
from tests.support.layout_variations import MODELS
from tests.support.sources import open_source

ONE = np.float32([1])
ROTATED = {"format": "int8_tensorwise", "params": {"convrot": True}}


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("ct-int8", {"format": "marlin-24"}, "marlin-24"),
        ("ct-int8", {"format": "mxfp6-pack-quantized"}, "mxfp6-pack-quantized"),
        ("ct-int8", {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        ("ct-int8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("ct-int8", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("ct-int8", {"ignore": ["re:(unclosed"]}, "(unclosed"),
        ("ct-int8", {"ignore": ["re:(.*)*!"]}, "(.*)*!"),
        ("ct-int8", {"quant_method": "hqq"}, "hqq"),
        ("ct-int8", {"quant_method": "aqlm"}, "aqlm"),
        ("awq-marlin", {"version": "marlin"}, "marlin"),
        ("quark-int4", {"export": {"pack_method": "tiled"}}, "tiled"),
        ("quark-int4", {"global_quant_config": {"weight": {"dtype": "fp6_e2m3"}}}, "fp6_e2m3"),
        ("quark-int4", {"global_quant_config": {"weight": [{}, {}]}}, "one stage"),
        ("quark-mxfp4", {"algo_config": [{"online_r1_rotation": True}]}, "rotates"),
        ("modelopt-nvfp4", {"quantized_layers": {LAYER: {"quant_algo": "MXFP8"}}}, "as NVFP4"),
        ("modelopt-nvfp4", {"quantized_layers": {LAYER: {"quant_algo": "INT4_AWQ"}}}, "INT4_AWQ"),
        ("block-fp8", {"weight_block_size": [64, 64]}, "weight_block_size [64, 64]"),
        ("gptq-v2", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq-v2", {"checkpoint_format": "bitblas"}, "bitblas"),
        ("gptq-v2", {"format": "gptq_p"}, "gptq_p"),
        ("gptq-v2", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq-v2", {"pack_dtype": "int16"}, "int16"),
        ("gptq-v2", {"bits": 5}, "bits 5"),
        ("gptq-v2", {"bits": 8}, "bits 8"),
        ("gptq-v2", {"group_size": -1}, "group_size -1"),
        ("auto-round", {"extra_config": {}}, "bits 4"),
        ("auto-round", {"packing_format": "auto_round:marlin"}, "packing_format"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("awq", {"version": "marlin"}, "marlin"),
        ("awq", {"zero_point": False}, "zero_point"),
        ("awq", {"group_size": 16}, "group_size 16"),
        ("awq", {"quant_method": "gptq", "version": None}, "scales"),
        ("bnb-nf4", {"bnb_4bit_quant_type": "fp4"}, "stored as nf4"),
        ("modelopt-nvfp4", {"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ("modelopt-nvfp4", {"quant_algo": "FP8"}, "stored as NVFP4"),
        ("modelopt-nvfp4", {"group_size": 32}, "group_size 32"),
        ("mlx-4-bits", {LAYER: {"bits": 4, "group_size": 32}}, "group_size 32"),
        ("mlx-4-bits", {LAYER: {"mode": "ternary"}}, "ternary"),
        ("mlx-nvfp4", {"mode": "mxfp4"}, "stored as nvfp4"),
        ("mlx-nvfp4", {LAYER: {"mode": "nvfp4", "global_scale": True}}, "global_scale"),
    ],
)
def test_configs(name, change, named, tmp_path):
    model = MODELS[name]()
    model.config |= change
    assert named in refusal(model, tmp_path)


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("ct-4-bits", {"num_bits": 8}, "num_bits 8"),
        ("ct-4-bits", {"group_size": 16}, "group_size 16"),
        ("ct-4-bits", {"strategy": "channel"}, "strategy channel"),
        ("ct-4-bits", {"type": "float"}, "type float"),
        ("ct-4-bits", {"symmetric": False}, "weight_zero_point"),
        ("ct-4-bits", {"actorder": "group"}, "weight_g_idx"),
        ("ct-asymmetric", {"symmetric": True}, "zero points other than 0"),
        ("ct-int8", {"num_bits": 4}, "outside int4's range"),
        ("ct-fp8-block", {"block_structure": [4, 4]}, "block_structure [4, 4]"),
        ("ct-nvfp4", {"group_size": 32}, "stored as nvfp4"),
    ],
)
def test_compressed_tensors_groups(name, change, named, tmp_path):
    model = MODELS[name]()
    model.weights.update(change)
    assert named in refusal(model, tmp_path)


@pytest.mark.parametrize(
    ("name", "parts", "named"),
    [
        ("ct-int8", {"weight_scale": None, "weight_zero_point": None}, "scale is missing"),
        ("ct-4-bits", {"weight_scale": None}, "weight_scale"),
        ("ct-4-bits", {"weight_packed": None}, "weight_packed"),
        ("ct-nvfp4", {"weight_global_scale": None}, "weight_global_scale"),
        ("block-fp8", {"weight_scale_inv": None}, "no scale"),
        ("comfy-older", {"scale_weight": None}, "scaled_fp8"),
        ("comfy-older", {"weight": np.ones((2, 2), np.float16)}, "float16"),
        ("comfy-bytes", {"comfy_quant": text({"format": "svdquant_w4a4"})}, "svdquant_w4a4"),
        ("comfy-bytes", {"comfy_quant": text({"format": "nvfp4", "convrot": True})}, "convrot"),
        ("comfy-bytes", {"comfy_quant": np.uint8([255, 0, 1])}, "not valid JSON"),
        ("comfy-int8", {"comfy_quant": text(ROTATED)}, "rotated"),
        ("comfy-described", {"comfy_quant": text({"format": "mxfp8"})}, "both 'mxfp8' and"),
        ("comfy-nvfp4", {"comfy_quant": text({"orig_shape": [128, 80]})}, "not padded"),
        ("comfy-nvfp4", {"comfy_quant": text({"group_size": 32})}, "group_size 32"),
        ("hqq-2-axis-1", {"quant_zero": np.uint8(1)}, "quant_zero"),
        ("hqq-2-axis-1", {"nbits": np.int32(4)}, "nbits 4"),
        ("mistral", {"qscale_weight": None}, "params.json"),
        ("mistral-block", {"qscale_weight": ONE}, "blocks of 8 by 32"),
        ("ollama-nvfp4", {"weight.global_scale": ONE}, "global_scale"),
        ("awq-scaled", {"act.scales": np.zeros(96, np.float16)}, "0 or not finite"),
        ("awq-scaled", {"act.scales": np.ones(24, np.float16)}, "shape [96]"),
        ("gptq-v2", {"g_idx": np.full(96, 3, np.int32)}, "g_idx"),
        ("gptq-v2", {"qzeros": np.zeros((3, 6), np.int32)}, "6 bits"),
        ("gptq-act-order", {"g_idx": None}, "g_idx"),
        ("bnb-int8", {"weight_format": np.uint8(2)}, "weight_format is 2"),
        ("bnb-int8", {"SCB": None}, "scale is missing"),
        ("modelopt-nvfp4", {"pre_quant_scale": np.ones(64, np.float32)}, "pre_quant_scale"),
        ("modelopt-fp8", {"pre_quant_scale": np.ones(30, np.float32)}, "pre_quant_scale"),
        ("mlx-nvfp4", {"global_scale": ONE}, "global_scale"),
        ("mlx-4-bits", {"scales": None, "biases": None}, "scale is missing"),
        ("quanto-fp8", {"weight._data": np.zeros((9, 40), np.int8)}, "qfloat8"),
    ],
)
def test_tensors(name, parts, named, tmp_path):
    model = MODELS[name]()
    model.parts = {part: a for part, a in (model.parts | parts).items() if a is not None}
    assert named in refusal(model, tmp_path)


@pytest.mark.parametrize(
    ("old", "new"),
    [("IntxUnpackedToInt8Tensor", "Int4TilePackedTo4dTensor"), ("zero_point", "act_pre_scale")],
)
def test_torchao_types_for_particular_kernels(old, new, tmp_path):
    model = layout_samples.torchao()
    model.metadata[WEIGHT] = model.metadata[WEIGHT].replace(old, new)
    assert new in refusal(model, tmp_path)


def test_an_unmarked_layer_in_a_comfyui_file_is_not_taken_for_modelopt(tmp_path):
    model = layout_samples.comfy_nvfp4(128, 64)
    model.metadata = {key: text.replace(LAYER, "other") for key, text in model.metadata.items()}
    assert "ComfyUI" in refusal(model, tmp_path)


@pytest.mark.parametrize(
    ("shape", "has_config", "doubted"),
    [((128, 64), False, True), ((128, 64), True, False), ((64, 64), False, False)],
)
def test_nvfp4_that_could_be_comfyuis_gets_a_warning(shape, has_config, doubted, tmp_path):
    model = layout_samples.modelopt_nvfp4(*shape)
    model.config = model.config if has_config else None
    assert ("ComfyUI" in assert_reads(model, tmp_path)) == doubted


def test_like_refuses_blocks_that_qtool_cannot_write(tmp_path):
    model = layout_samples.gpt_oss()
    source = f"{model.write(tmp_path)}::{model.name}"
    message = refused("quantize", source, tmp_path / "out.npz", "--like", source)
    assert "[1, 32, 1]" in message and "--type mxfp4" in message


@pytest.mark.parametrize(
    ("model", "truth"),
    [
        (layout_samples.mlx_affine(), {}),
        (layout_samples.mlx_affine(8, 32), {"group_size": 32}),
        (layout_samples.quanto_narrow(), {"shape": [7, 96]}),
        (layout_samples.gptq(), {}),
        (layout_samples.gptq(version="gptq_v2"), {"zero_point": "gptq_v2"}),
        (layout_samples.awq(192, 128), {}),
        (layout_samples.ct_packed(4, shape=(4, 8), size=8), {}),
        (layout_samples.ct_packed(shape=(4, 160), size=64), {}),
    ],
)
def test_the_error_shows_the_params_that_supply_a_lacking_fact(model, truth, tmp_path):
    model.config, model.architecture = None, {}
    ((glob, example),) = suggested_params(refusal(model, tmp_path)).items()
    assert truth.keys() <= example.keys()
    assert_reads(model, tmp_path, "--params", {glob: example | truth})


@pytest.mark.parametrize("name", ["ct-asymmetric", "block-fp8", "gptq-v2", "awq", "mlx-4-bits"])
def test_a_lone_shard_names_the_shard_with_its_other_parts(name, tmp_path):
    model = MODELS[name]()
    arrays = read_safetensors(model.write(tmp_path))
    codes = model.prefix + next(iter(model.parts))
    shard = write_safetensors(tmp_path / "a.safetensors", {codes: arrays[codes]})
    index = {"weight_map": dict.fromkeys(arrays, "b.safetensors") | {codes: "a.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "b.safetensors" in refused("dequantize", shard, tmp_path / "out.safetensors")
    assert run("inspect", shard, "--json").json["tensors"]


def test_a_shard_with_no_index_or_config_gives_a_warning(tmp_path):
    arrays = read_safetensors(layout_samples.ct_packed().write(tmp_path / "model"))
    shard = write_safetensors(tmp_path / "model-00001-of-00002.safetensors", arrays)
    assert "one shard of several" in run("dequantize", shard, tmp_path / "out.safetensors").err


NONSENSE = (None, True, 0, -1, 10**30, 1.5, "re:[", [0, 0], [[]], {"a": []})


def mutations(document):
    """Copies in which one value, at any depth, is nonsense."""
    for key, value in enumerate(document) if isinstance(document, list) else document.items():
        inner = mutations(value) if isinstance(value, dict | list) else ()
        for other in (*NONSENSE, *inner):
            changed = copy.copy(document)
            changed[key] = other
            yield changed


def decoded(model, folder):
    """Its values, or None if it is refused. It must open, and raise nothing but QtoolError."""
    checkpoint = open_source(model.write(folder))
    try:
        tensor = checkpoint.tensors.get(model.name)
        return None if checkpoint.problems or tensor is None else tensor.data.load()
    except QtoolError:
        return None
    finally:
        checkpoint.close()


@pytest.mark.parametrize(
    "name",
    [
        *("ct-act-order", "ct-fp8-block", "block-fp8", "modelopt-nvfp4", "gptq-symmetric"),
        *("auto-round", "awq", "bnb-nested", "mlx-4-bits", "mlx-nvfp4", "quark-fp8", "quark-uint4"),
    ],
)
def test_nonsense_in_a_config_gives_the_right_values_or_a_refusal(name, tmp_path):
    model = MODELS[name]()
    for config in list(mutations(model.config)):
        model.config = config
        values = decoded(model, tmp_path)
        # With its own settings gone, a layer of MLX has others that fit the same shapes.
        if values is not None and name != "mlx-4-bits":
            np.testing.assert_array_equal(values, model.values, str(model.config))


@pytest.mark.parametrize("name", ["comfy-bytes", "comfy-described", "bnb-nested", "torchao"])
def test_nonsense_in_a_marker_raises_no_other_exception(name, tmp_path):
    model, outcomes = MODELS[name](), []
    for key, original in list(model.metadata.items()):
        for document in mutations(json.loads(original)):
            model.metadata[key] = json.dumps(document)
            outcomes.append(decoded(model, tmp_path))
        model.metadata[key] = original
    for part in [part for part in model.parts if part.endswith(("_quant", "__fp4"))]:
        for document in mutations(json.loads(model.parts[part].tobytes())):
            model.parts[part] = text(document)
            outcomes.append(decoded(model, tmp_path))
    assert any(values is None for values in outcomes)


@pytest.mark.parametrize("name", MODELS)
def test_parts_of_the_wrong_rank_or_dtype_raise_no_other_exception(name, tmp_path):
    model, outcomes = MODELS[name](), []
    for part, original in list(model.parts.items()):
        flat = np.ravel(original)
        wrong = (flat, flat[None, None], flat[:0], np.zeros((), flat.dtype), np.ones(3, bool))
        for model.parts[part] in wrong:
            outcomes.append(decoded(model, tmp_path))
        model.parts[part] = original
    assert any(values is None for values in outcomes)
