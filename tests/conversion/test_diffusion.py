"""Diffusion models to GGUF and back. `test_diffusers.py` runs a model of each family."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from qtool.models.diffusion.families import FAMILIES
from tests.support.container_files import ggml_blocks, write_gguf
from tests.support.diffusion_models import (
    FLUX,
    OTHER_MODELS,
    PREFIX,
    SDXL,
    WAN,
    as_comfyui_loads,
    random_weights,
)
from tests.support.helpers import (
    ROOT,
    peak_megabytes,
    read_metadata,
    read_safetensors,
    refused,
    run,
    write_safetensors,
)
from tests.support.small_checkpoints import write_json, write_sparse

gguf = pytest.importorskip("gguf")
pytestmark = pytest.mark.usefixtures("in_a_scratch_folder")

QKV, PROJECTION = "double_blocks.0.img_attn.qkv.weight", "double_blocks.0.img_attn.proj.weight"
DIFFUSERS_FLUX = {
    "x_embedder.weight": (256, 64),
    "transformer_blocks.0.attn.norm_added_k.weight": (128,),
}
QWEN_IMAGE = {"transformer_blocks.0.img_mod.1.weight": (16, 256), "txt_norm.weight": (256,)}


def quantized(weights, *options, metadata=None):
    """The result of writing `out.gguf` from `in.safetensors`."""
    write_safetensors("in.safetensors", weights, metadata)
    return run("quantize", "in.safetensors", "out.gguf", *options, "--json").json


def types_in(path="out.gguf"):
    return {name: type for name, (type, _) in as_comfyui_loads(path)[1].items()}


def codes_of(result):
    return [note["code"] for note in result["notes"]]


def decoded(path="out.gguf"):
    tensors = gguf.GGUFReader(path).tensors
    return {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in tensors}


def assert_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        values = values.astype(np.float32)
        assert actual[name].shape == values.shape
        error = np.linalg.norm(actual[name].astype(np.float32) - values)
        assert error <= tolerance * np.linalg.norm(values), name


def assert_quiet(path):
    for command in ("check", "inspect"):
        result = run(command, path, "--json").json
        assert not result["notes"] and not result.get("findings"), result
        assert not any(tensor["findings"] for tensor in result["tensors"])


def test_every_family_is_one_that_comfyui_gguf_takes_and_the_manual_lists():
    loaded = "flux sd1 sdxl sd3 aura hidream cosmos ltxv hyvid wan lumina2 qwen_image"
    assert {family.architecture for family in FAMILIES} == set(loaded.split())
    manual = (ROOT / "docs" / "diffusion.md").read_text(encoding="utf-8")
    for family in FAMILIES:
        assert f"| {family.title} | `{family.architecture}` |" in manual
        assert family.release or not family.diffusers_marks


@pytest.mark.parametrize("prefix", ["", PREFIX, "model.model.", "net."])
def test_flux_keeps_its_names_and_shapes_and_only_its_blocks_are_quantized(prefix):
    result = quantized(random_weights(FLUX, prefix=prefix), "--type", "Q4_K_M")
    architecture, tensors = as_comfyui_loads("out.gguf")
    assert architecture == "flux"
    assert {name: shape for name, (_, shape) in tensors.items()} == FLUX
    assert {name: type for name, type in types_in().items() if type != "F32"} == {
        "img_in.weight": "BF16",
        "time_in.in_layer.weight": "BF16",
        QKV: "Q5_K",
        PROJECTION: "Q4_K",
        "single_blocks.0.linear2.weight": "Q5_0",
        "final_layer.linear.weight": "BF16",
    }
    assert codes_of(result) == ["fallback"]
    assert_close(decoded(), random_weights(FLUX), 0.08)
    assert gguf.GGUFReader("out.gguf").get_field("general.file_type").contents() == 15
    assert_quiet("out.gguf")


def test_a_video_model_keeps_five_axes_and_its_tables_are_f32():
    quantized(random_weights(WAN), "--type", "Q4_K_S")
    tensors = as_comfyui_loads("out.gguf")[1]
    assert tensors["patch_embedding.weight"] == ("F32", (256, 4, 1, 2, 2))
    assert tensors["blocks.0.modulation"] == ("F32", (1, 6, 256))
    values = [tensors[f"blocks.{n}.self_attn.v.weight"][0] for n in (0, 1, 2, 3, 10)]
    assert values == ["Q5_K"] * 4 + ["Q4_K"]
    assert [tensors[f"blocks.0.ffn.{n}.weight"][0] for n in (0, 2)] == ["Q4_K", "Q5_K"]
    assert_quiet("out.gguf")
    run("quantize", "in.safetensors", "pure.gguf", "--type", "Q4_K_S", "--pure")
    assert set(types_in("pure.gguf").values()) == {"Q4_K", "BF16", "F32"}


def test_a_unet_gets_the_prefix_that_diffusers_needs_and_float_convolutions():
    quantized(random_weights(SDXL, np.float32))
    assert decoded().keys() == {PREFIX + name for name in SDXL}
    assert list(types_in().values()) == ["F32", "F32", "F32", "F16", "Q8_0", "F32"]


@pytest.mark.parametrize(("shapes", "prefix"), [(FLUX, PREFIX), (WAN, ""), (SDXL, PREFIX)])
def test_a_full_checkpoint_gives_its_diffusion_model_and_compares_with_it(shapes, prefix):
    weights = random_weights(OTHER_MODELS) | random_weights(shapes, prefix=prefix)
    note = quantized(weights)["notes"][0]
    assert note["code"] == "left_behind" and "'vae', 'text_encoders'" in note["message"]
    assert types_in().keys() == shapes.keys()
    for sides in (("in.safetensors", "out.gguf"), ("out.gguf", "in.safetensors")):
        result = run("compare", *sides, "--min-sqnr", 35, "--json").json
        assert len(result["tensors"]) == len(shapes) and codes_of(result) == ["renamed"]


def test_compare_still_finds_what_is_lost():
    weights = random_weights(FLUX, prefix=PREFIX)
    write_safetensors("full.safetensors", weights | random_weights(OTHER_MODELS))
    write_safetensors("no-vae.safetensors", weights)
    run("compare", "full.safetensors", "no-vae.safetensors", status=1)
    del weights[PREFIX + "final_layer.linear.weight"]
    quantized(weights)
    assert (
        "final_layer.linear.weight" in run("compare", "full.safetensors", "out.gguf", status=1).out
    )


def test_convert_changes_no_value_and_dequantize_restores_shapes_and_settings():
    weights, settings = random_weights(WAN, prefix=PREFIX), json.dumps({"transformer": {"a": 1}})
    quantized(weights, metadata={"config": settings, "workflow": "private"})
    keys = gguf.GGUFReader("out.gguf").fields
    assert keys["config"].contents() == settings and "workflow" not in keys
    run("dequantize", "out.gguf", "back.safetensors")
    assert read_metadata("back.safetensors")["config"] == settings
    assert_close(read_safetensors("back.safetensors"), random_weights(WAN), 0.01)
    run("compare", "in.safetensors", "back.safetensors", "--min-sqnr", 35)
    run("convert", "in.safetensors", "exact.gguf")
    assert_close(decoded("exact.gguf"), random_weights(WAN), 0)


def test_plain_fp8_is_widened_exactly():
    weights = random_weights(FLUX, ml_dtypes.float8_e4m3fn)
    assert "requantized" in codes_of(quantized(weights))
    assert set(types_in().values()) == {"Q8_0", "F16", "F32"}
    assert_close(decoded(), weights, 0.01)
    run("convert", "in.safetensors", "exact.gguf")
    assert_close(decoded("exact.gguf"), weights, 0)


@pytest.mark.parametrize("form", ["older", "newer"])
@pytest.mark.parametrize(
    ("options", "tolerance"), [((), 0.01), (("--type", "F16"), 0.001), (("--max-bits", 24.8), 0.3)]
)
def test_scaled_fp8_gets_its_scales(form, options, tolerance):
    original = random_weights(FLUX, np.float32)
    weights = {PREFIX + name: values for name, values in original.items()}
    for layer in ("img_in", "double_blocks.0.img_attn.qkv"):
        codes = (original[f"{layer}.weight"] * 512).astype(ml_dtypes.float8_e4m3fn)
        original[f"{layer}.weight"] = codes.astype(np.float32) / 512
        parts = {"weight": codes}
        if form == "older":
            parts |= {"scale_weight": np.float32(1 / 512), "scale_input": np.float32(1)}
            weights[f"{PREFIX}scaled_fp8"] = np.zeros(2, codes.dtype)
        else:
            marker = np.frombuffer(b'{"format": "float8_e4m3fn"}', np.uint8)
            parts |= {"weight_scale": np.float32(1 / 512), "input_scale": np.float32(1)}
            parts["comfy_quant"] = marker
        weights |= {f"{PREFIX}{layer}.{part}": values for part, values in parts.items()}
    quantized(weights, *options)
    assert_close(decoded(), original, tolerance)
    assert types_in()["img_in.weight"] == "F16"
    assert "qtool quantize" in refused("convert", "in.safetensors", "exact.gguf")


def test_diffusers_names_are_refused_with_what_to_start_from():
    weights = random_weights(DIFFUSERS_FLUX)
    write_safetensors("pipeline/transformer/diffusion_pytorch_model.safetensors", weights)
    write_json(Path("pipeline/transformer/config.json"), {"_class_name": "FluxTransformer2DModel"})
    write_json(Path("pipeline/model_index.json"), {"transformer": ["diffusers", "Flux"]})
    write_safetensors("alone.safetensors", weights)
    for source in ("pipeline", "pipeline/transformer", "alone.safetensors"):
        assert "such as flux1-dev.safetensors" in refused("quantize", source, "out.gguf")


def test_a_folder_serves_where_diffusers_names_are_those_of_the_release():
    folder, config = Path("pipeline/transformer"), {"_class_name": "Qwen", "num_layers": 1}
    write_safetensors(folder / "diffusion_pytorch_model.safetensors", random_weights(QWEN_IMAGE))
    write_json(folder / "config.json", config)
    write_json(Path("pipeline/model_index.json"), {"transformer": ["diffusers", "Qwen"]})
    assert f"as the source: {folder}" in refused("quantize", "pipeline", "out.gguf")
    assert not run("quantize", folder, "out.gguf").err
    assert as_comfyui_loads("out.gguf")[0] == "qwen_image"
    assert not run("compare", folder, "out.gguf", "--min-sqnr", 35).err

    write_json(folder / "config.json", config | {"zero_cond_t": True})
    assert "single-file release" in refused("quantize", folder, "out.gguf")
    # That release says the same by an empty tensor.
    quantized(random_weights(QWEN_IMAGE | {"__index_timestep_zero__": (0,)}))
    assert as_comfyui_loads("out.gguf")[1]["__index_timestep_zero__"] == ("F32", (0,))


def test_a_folder_with_sizes_in_its_config_is_not_held_to_a_language_models_rules():
    write_safetensors("wan/diffusion_pytorch_model.safetensors", random_weights(WAN))
    write_json(Path("wan/config.json"), {"model_type": "t2v", "dim": 256, "num_layers": 40})
    assert_quiet("wan")
    assert not run("quantize", "wan", "out.gguf").err


def test_other_models_are_refused_with_the_families():
    controlnet = FLUX | {"controlnet_blocks.0.weight": (8, 256)}
    for shapes in (OTHER_MODELS, controlnet):
        write_safetensors("in.safetensors", random_weights(shapes))
        assert "FLUX.1" in refused("quantize", "in.safetensors", "out.gguf")
    write_safetensors("vae/model.safetensors", random_weights(OTHER_MODELS))
    write_json(Path("vae/config.json"), {"_class_name": "AutoencoderKL"})
    message = refused("quantize", "vae", "out.gguf")
    assert "FLUX.1" in message and "llama" not in message


def test_what_the_loaders_would_get_wrong_is_refused():
    weights = random_weights(SDXL, prefix=PREFIX)
    write_safetensors("v.safetensors", weights | {"v_pred": np.zeros(0, np.float32)})
    assert "'v_pred'" in refused("quantize", "v.safetensors", "out.gguf")
    run("quantize", "v.safetensors", "out.gguf", "--allow", "settings")
    write_safetensors("int.safetensors", weights | {f"{PREFIX}steps": np.arange(3)})
    assert "--allow tensors" in refused("quantize", "int.safetensors", "out.gguf")

    command = "quantize", write_safetensors("in.safetensors", weights), "out.gguf"
    assert "cannot load IQ3_S" in refused(*command, "--type", "IQ3_M")
    assert "cannot load MXFP4" in refused(*command, "--rules", {"*.to_k.*": {"type": "MXFP4"}})
    assert "one file" in refused(*command, "--max-shard-size", "1kB")


def test_hunyuan_video_under_comfyuis_names_is_not_taken_for_flux():
    shapes = {QKV: (48, 256), PROJECTION: (16, 256), "img_in.proj.weight": (256, 4, 1, 2, 2)}
    (note,) = quantized(random_weights(shapes, prefix="model.model."))["notes"]
    assert as_comfyui_loads("out.gguf")[0] == "hyvid" and "diffusers does not" in note["message"]


def test_what_training_left_in_a_checkpoint_is_dropped():
    shapes = {"blocks.0.mlp.layer1.weight": (16, 256)}
    shapes["blocks.0.adaln_modulation_cross_attn.1.weight"] = (16, 256)
    left = {"net.accum_iteration": np.int64(7), "net.norm._extra_state": np.zeros(4, np.uint8)}
    quantized(random_weights(shapes, prefix="net.") | left)
    assert types_in().keys() == shapes.keys()
    run("compare", "in.safetensors", "out.gguf")


def test_rules_and_budgets_keep_to_what_the_loaders_decode():
    rules = {"text_embedding.2.weight": {"type": "Q8_0"}, "*.modulation": {"type": "Q8_0"}}
    result = quantized(random_weights(WAN), "--rules", rules | {"patch_*": {"type": "BF16"}})
    types = types_in()
    assert types["text_embedding.2.weight"] == "Q8_0" and codes_of(result) == ["left_float"]
    assert types["blocks.0.modulation"] == types["patch_embedding.weight"] == "F32"

    limit = Path("out.gguf").stat().st_size + 52_000
    quantized(random_weights(WAN), "--max-size", limit)
    assert Path("out.gguf").stat().st_size <= limit
    assert types_in()["text_embedding.2.weight"] == "BF16"
    assert set(types_in().values()) & {"Q2_K", "Q3_K", "Q4_K", "IQ4_XS"}


def other_makers_file(architecture, prefix):
    """With keys that llama.cpp would find lacking, five axes, and a tensor stored as rows."""
    tensors = random_weights(WAN, np.float16, prefix)
    name = f"{prefix}blocks.0.ffn.0.weight"
    tensors[name] = ggml_blocks(tensors[name].astype(np.float32), "Q8_0")[0]

    def prepare(writer):
        writer.add_block_count(40)
        writer.add_embedding_length(256)
        writer.add_array(f"comfy.gguf.orig_shape.{name}", [32, 128])
        if not architecture:
            writer.kv_data[0].pop("general.architecture", None)

    return write_gguf(Path("theirs.gguf"), tensors, prepare, architecture)[0]


@pytest.mark.parametrize(("architecture", "prefix"), [("wan", ""), ("pig", PREFIX), ("", PREFIX)])
def test_other_makers_files_are_quiet_and_can_be_quantized(architecture, prefix):
    path = other_makers_file(architecture, prefix)
    assert_quiet(path)
    assert not run("convert", path, "named.gguf", "--set", "general.architecture=string:wan").err
    result = run("quantize", "named.gguf", "out.gguf", "--type", "Q4_0", "--json").json
    assert codes_of(result) == ["requantized"]
    tensors = as_comfyui_loads("out.gguf")[1]
    assert tensors["patch_embedding.weight"] == ("F16", (256, 4, 1, 2, 2))
    assert tensors["text_embedding.2.weight"] == ("F16", (256, 256))
    assert tensors["blocks.0.ffn.0.weight"] == ("Q4_0", (32, 128))
    assert not run("compare", "named.gguf", "out.gguf", "--min-sqnr", 18).err


def test_a_folder_is_refused_for_a_single_file():
    message = refused("dequantize", other_makers_file("wan", ""), "folder/")
    assert "name a .safetensors file" in message and "llama" not in message


@pytest.mark.slow
def test_layers_of_real_size_stream():
    shapes = {
        "img_in.weight": (3072, 64),
        "double_blocks.0.img_mod.lin.weight": (18432, 3072),
        PROJECTION: (3072, 3072),
        "single_blocks.0.linear1.weight": (21504, 3072),
        "single_blocks.0.linear2.weight": (3072, 15360),
        "final_layer.adaLN_modulation.1.weight": (6144, 3072),
    }
    entries = {PREFIX + name: ("BF16", shape) for name, shape in shapes.items()}
    source, output = write_sparse(Path("in.safetensors").absolute(), entries), Path("out.gguf")
    assert peak_megabytes("quantize", source, output.absolute(), "--type", "Q4_K_S") < 256
    assert peak_megabytes("compare", source, output.absolute()) < 256
