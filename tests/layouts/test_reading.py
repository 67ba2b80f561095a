"""Every layout against values worked out with plain NumPy."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

from qtool.layouts import LAYOUTS
from tests.support import layout_samples
from tests.support.helpers import (
    ROOT,
    peak_megabytes,
    read_metadata,
    read_safetensors,
    refused,
    run,
    write_safetensors,
)
from tests.support.layout_generators import GENERATORS
from tests.support.layout_outcomes import assert_reads, assert_values, dequantize
from tests.support.layout_samples import LAYER, PLAIN, WEIGHT
from tests.support.layout_variations import MODELS
from tests.support.sources import open_source

each_model = pytest.mark.parametrize("name", MODELS)


def test_every_published_layout_has_a_model():
    read = {make().layout.replace("-", "_") for make in MODELS.values()}
    assert {layout.module for layout in LAYOUTS if layout.endings} <= read


@each_model
def test_values_and_what_is_left_behind(name, backend, tmp_path):
    model = MODELS[name]()
    outcome, root = dequantize(model, tmp_path)
    assert "warning" not in outcome.err
    assert_values(model, root / "out")
    assert read_metadata(root / "out" / "model.safetensors") == {"format": "pt"}
    written = {path.name for path in (root / "out").iterdir()}
    assert written <= {"model.safetensors", "config.json", "params.json"}
    for config in (root / "out").glob("*.json"):
        assert "quant" not in config.read_text()


@each_model
def test_any_box_can_be_read(name, small_pieces, tmp_path):
    model, random = MODELS[name](), np.random.default_rng(0)
    checkpoint = open_source(model.write(tmp_path))
    tensor = checkpoint.tensors[model.name]
    assert (tensor.layout, tensor.type) == (model.layout, model.type)
    data = pickle.loads(pickle.dumps(tensor.data))  # as a worker gets it
    for _ in range(8):
        box = tuple(slice(*sorted(random.choice(n + 1, 2, False).tolist())) for n in tensor.shape)
        np.testing.assert_array_equal(data.values(box), model.values[box])
    checkpoint.close()


@each_model
def test_with_no_config_it_is_right_or_refused(name, tmp_path):
    model = MODELS[name]()
    model.config, model.files, model.architecture = None, {}, {}
    outcome, root = dequantize(model, tmp_path, status=None)
    if outcome.status:
        assert "--params" in outcome.err
    else:
        assert_values(model, root / "out")


@each_model
def test_a_lost_part_is_never_overlooked(name, tmp_path):
    # Bytes with a scale and no marker are sound uint8 codes, and nothing can tell otherwise.
    # Nor do all of AWQ's producers scale the activation.
    optional = {"comfy_quant", "act.scales", "gelu_impl.scales"}
    for part in sorted(MODELS[name]().parts.keys() - optional):
        model = MODELS[name]()
        del model.parts[part]
        outcome, root = dequantize(model, tmp_path, status=None)
        written = {} if outcome.status else read_safetensors(root / "out")
        if model.name in written:
            assert_values(model, root / "out")


@each_model
def test_parts_in_different_shards(name, tmp_path):
    model = MODELS[name]()
    source = model.write(tmp_path / "in")
    arrays = read_safetensors(source)
    (source / "model.safetensors").unlink()
    shards = {n: f"model-{i:05}-of-{len(arrays):05}.safetensors" for i, n in enumerate(arrays, 1)}
    for part, shard in shards.items():
        write_safetensors(source / shard, {part: arrays[part]}, model.metadata)
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    run("dequantize", source, tmp_path / "out", "--dtype", "float32")
    assert_values(model, tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "side_file"),
    [
        ("gptq-v2", "quantize_config.json"),
        ("auto-round", "quantization_config.json"),
        ("ct-fp8-block", "quantization_config.json"),
    ],
)
def test_a_side_file_stands_in_for_the_config(name, side_file, tmp_path):
    model = MODELS[name]()
    model.files, model.config = {side_file: model.config}, None
    assert_reads(model, tmp_path)


def test_early_awq_names_its_settings_differently(tmp_path):
    model = layout_samples.awq(size=48)
    settings = {"w_bit": 4, "q_group_size": 48, "zero_point": True, "version": "GEMM"}
    model.files, model.config = {"quant_config.json": settings}, None
    assert_reads(model, tmp_path)


def test_the_gptq_version_may_be_only_in_the_side_file(tmp_path):
    model = MODELS["gptq-v2"]()
    model.files["quantize_config.json"] = {"format": model.config.pop("checkpoint_format")}
    assert_reads(model, tmp_path)


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_symmetric_zero_points_tell_the_gptq_version(version, tmp_path):
    model = layout_samples.gptq(symmetric=True, version=version)
    model.config = None
    assert_reads(model, tmp_path)


@pytest.mark.parametrize(("stored", "declared"), [("gptq", "gptq_v2"), ("gptq_v2", "gptq")])
def test_zero_points_that_contradict_the_gptq_version_give_a_warning(stored, declared, tmp_path):
    model = layout_samples.gptq(symmetric=True, version=stored)
    model.config["checkpoint_format"] = declared
    warning = dequantize(model, tmp_path)[0].err
    assert "warning" in warning.lower()
    assert f"stored as in '{stored}'" in warning


@pytest.mark.parametrize(("name", "blocks"), [("gptq-v2", (1, 32)), ("gptq-act-order", (1, 1))])
def test_only_a_shuffled_g_idx_costs_a_gather(name, blocks, tmp_path):
    checkpoint = open_source(MODELS[name]().write(tmp_path))
    tensor = checkpoint.tensors[WEIGHT]
    assert (tensor.block_shape, tensor.scaled.block_shape) == ((1, 32), blocks)
    checkpoint.close()


def test_groups_of_unequal_size_follow_the_g_idx(tmp_path):
    model = layout_samples.gptq(symmetric=True)
    scale = np.float32(model.parts["scales"])
    codes = np.rint(model.values / scale[model.parts["g_idx"]].T)
    model.parts["g_idx"] = index = np.int32(layout_samples.integers(0, 3, 96))
    model.values = codes * scale[index].T
    assert_reads(model, tmp_path)


def test_a_g_idx_of_minus_one_means_plain_groups(tmp_path):
    model = layout_samples.ct_packed()
    model.parts["weight_g_idx"] = np.full(96, -1, np.int32)
    assert_reads(model, tmp_path)


@pytest.mark.parametrize(("version", "padded"), [("0.17.1", True), ("0.18.0", False)])
def test_the_version_tells_the_packing_where_the_word_count_cannot(version, padded, tmp_path):
    model = layout_samples.ct_packed(3, padded=padded, shape=(4, 20), size=20)
    assert "version" in dequantize(model, tmp_path, status=2)[0].err
    model.config["version"] = version
    assert_reads(model, tmp_path)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [(LAYER, "re:.*up_proj"), ("re:.*up_proj", "Linear"), ("Linear", "re:up_proj")],
)
def test_a_name_beats_a_pattern_which_beats_a_class(right, wrong, tmp_path):
    model = layout_samples.ct_packed(shape=(4, 192), size=128)
    groups = model.config["config_groups"]
    other = {"targets": [wrong], "weights": model.weights | {"group_size": 96}}
    model.config["config_groups"] = {"a": other, "g": groups["g"] | {"targets": [right]}}
    assert_reads(model, tmp_path)


def test_an_ignored_layer_that_is_quantized_is_read_with_a_warning(tmp_path):
    model = layout_samples.ct_packed()
    model.config["ignore"] = ["re:.*up_proj$"]
    assert f"ignores '{LAYER}'" in assert_reads(model, tmp_path)


def test_symmetric_weights_may_have_zero_points_of_0(tmp_path):
    model = layout_samples.ct_packed()
    model.parts["weight_zero_point"] = np.zeros((21, 3), np.int8)
    assert_reads(model, tmp_path)


def test_comfyui_padding_is_cut_by_a_bias_or_by_params(tmp_path):
    model = layout_samples.comfy_nvfp4()
    model.parts["bias"] = np.zeros(140, np.float32)
    root = dequantize(model, tmp_path)[1]
    np.testing.assert_array_equal(read_safetensors(root / "out")[WEIGHT], model.values[:140])
    del model.parts["bias"]
    model.values = model.values[:130, :70]
    assert_reads(model, tmp_path, "--params", {WEIGHT: {"shape": [130, 70]}})


def test_cache_scales_go_when_the_config_declares_them(tmp_path):
    model = layout_samples.ct_packed()
    model.config["kv_cache_scheme"] = {"num_bits": 8}
    source = model.write(tmp_path / "in")
    cache = {"model.layers.1.self_attn.k_scale": np.ones((2, 1, 1), np.float32)}
    write_safetensors(source / "model.safetensors", read_safetensors(source) | cache)
    run("dequantize", source, tmp_path / "out", "--dtype", "float32")
    assert_values(model, tmp_path / "out")


def test_a_scale_that_is_beside_no_quantized_weight_is_kept(tmp_path):
    arrays = {"w": np.int8([1]), "w_scale": np.float32(2), "k_scale": np.float32(3)}
    run("dequantize", write_safetensors(tmp_path / "in", arrays), tmp_path / "out.safetensors")
    np.testing.assert_equal(read_safetensors(tmp_path / "out.safetensors"), {"w": 2, "k_scale": 3})


@pytest.mark.parametrize(
    "type", ["int4", "uint4", "int8", "int32", "fp8", "nf4", "mxfp4", "mxfp8", "nvfp4"]
)
@pytest.mark.parametrize("columns", [16, 31, 64])
def test_our_own_files_with_no_header_are_right_or_refused(type, columns, tmp_path):
    floats = write_safetensors(
        tmp_path / "f", {WEIGHT: layout_samples.scales(np.float32, 4, columns)}
    )
    ours, right, out = (tmp_path / f"{name}.safetensors" for name in ("ours", "right", "out"))
    run("quantize", floats, ours, "--type", type)
    run("dequantize", ours, right)
    bare = write_safetensors(tmp_path / "bare", read_safetensors(ours))
    if type in ("int8", "fp8", "mxfp8"):  # one code in each byte, so the arrays say everything
        run("dequantize", bare, out, "--dtype", "float32")
        np.testing.assert_equal(read_safetensors(out), read_safetensors(right))
    else:
        assert WEIGHT in refused("dequantize", bare, out)
        assert not out.exists()


def test_a_plain_file_imports_no_published_layout(tmp_path):
    path = write_safetensors(tmp_path / "plain.safetensors", {WEIGHT: PLAIN["model.norm.scale"]})
    probe = (
        "import sys; from tests.support.sources import open_source;"
        "open_source(sys.argv[1]); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", probe, path], cwd=ROOT, text=True)
    published = {f"qtool.layouts.producers.{layout.module}" for layout in LAYOUTS if layout.endings}
    assert published.isdisjoint(modules.split())


@pytest.mark.parametrize("name", GENERATORS)
def test_the_benchmarks_checkpoints_are_sound(name, tmp_path):
    shape = (2, 64, 128) if name == "gpt-oss" else (64, 256)
    source = GENERATORS[name](tmp_path / "in", 3 * 2 * 64 * 256, shape, shard_bytes=20_000)
    run("dequantize", source, tmp_path / "out")
    tensors = read_safetensors(tmp_path / "out")
    assert [array.size for array in tensors.values()] == [64 * 256] * 3
    assert all(np.isfinite(np.float32(array)).all() for array in tensors.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", GENERATORS)
def test_a_weight_larger_than_the_memory_limit(name, tmp_path):
    shape = (2, 8192, 8192) if name == "gpt-oss" else (16384, 8192)
    source = GENERATORS[name](tmp_path / "in", 1, shape)
    assert peak_megabytes("dequantize", source, "/dev/null") < 256
