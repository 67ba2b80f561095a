"""What is written as compressed-tensors, read here as its loaders read it."""

import re

import numpy as np
import pytest

import qtool
from tests.support.float_models import LLAMA, UP, config_of, model_folder
from tests.support.helpers import assert_same, read_safetensors, refused, run

LAYOUT = ("--layout", "compressed-tensors")
EXPERTS = {f"model.layers.0.mlp.experts.{n}.up_proj.weight": (32, 128) for n in range(3)}


def written(tmp_path, *options, **model):
    source = model_folder(tmp_path / "in", **model)
    outcome = run("quantize", source, tmp_path / "out", *LAYOUT, *options)
    config = config_of(tmp_path / "out")["quantization_config"]
    return read_safetensors(tmp_path / "out"), config, outcome.err


def group_of(config, layer):
    """The group of a linear module, or None: ignored, else by name or pattern, else by class."""

    def matches(targets):
        return any(re.match(t[3:], layer) if t[:3] == "re:" else t == layer for t in targets)

    groups = config["config_groups"].values()
    found = [g for g in groups if matches(g["targets"])]
    found = found or [g for g in groups if "Linear" in g["targets"]]
    assert len(found) == 1
    return None if matches(config["ignore"]) else found[0]


def fields(words, bits, count):
    stream = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), axis=1, bitorder="little")
    digits = stream[:, : count * bits].reshape(len(words), count, bits)
    return digits @ (1 << np.arange(bits)) - (1 << bits - 1)


def decoded(arrays, group, layer):
    weights, scale = group["weights"], arrays[f"{layer}.weight_scale"].astype(np.float32)
    zero = np.zeros(scale.shape) if weights["symmetric"] else arrays[f"{layer}.weight_zero_point"]
    if group["format"] == "pack-quantized":
        bits, (rows, columns) = weights["num_bits"], arrays[f"{layer}.weight_shape"]
        codes = fields(arrays[f"{layer}.weight_packed"], bits, columns)
        zero = fields(zero.T, bits, rows).T if zero.dtype == np.int32 else zero
    else:
        codes = arrays[f"{layer}.weight"]
    rows, columns = codes.shape
    down, across = {
        "tensor": (rows, columns),
        "channel": (1, columns),
        "group": (1, weights.get("group_size")),
        "block": weights.get("block_structure"),
    }[weights["strategy"]]
    block = np.ix_(np.arange(rows) // down, np.arange(columns) // across)
    scale, zero = np.atleast_2d(scale, zero.astype(np.float32))
    return (codes.astype(np.float32) - zero[block]) * scale[block]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(
    ("options", "format", "strategy"),
    [
        ({"type": "int8"}, "pack-quantized", "channel"),
        ({"type": "uint8"}, "pack-quantized", "channel"),
        ({"type": "qasymm8"}, "int-quantized", "tensor"),
        ({"type": "int8", "group_size": 128}, "pack-quantized", "group"),
        ({"type": "int4"}, "pack-quantized", "group"),
        ({"type": "int4", "asymmetric": True, "group_size": 128}, "pack-quantized", "group"),
        ({"type": "uint4", "symmetric": True}, "pack-quantized", "group"),
        ({"type": "uint4", "per_tensor": True}, "pack-quantized", "tensor"),
        ({"type": "uint3", "axis": 0}, "pack-quantized", "channel"),
        ({"type": "fp8"}, "float-quantized", "channel"),
        ({"type": "fp8", "per_tensor": True}, "float-quantized", "tensor"),
        ({"type": "fp8", "block_shape": [128, 128]}, "float-quantized", "block"),
    ],
    ids=str,
)
def test_values_are_those_of_scales_in_the_models_dtype(tmp_path, dtype, options, format, strategy):
    arrays, config, _ = written(tmp_path, "--rules", {"*": options}, dtype=dtype)
    (group,) = config["config_groups"].values()
    assert (config["format"], group["format"]) == (format, format)
    assert group["weights"]["strategy"] == strategy
    assert (f"{UP}.weight_zero_point" in arrays) != group["weights"]["symmetric"]
    assert arrays[f"{UP}.weight_scale"].dtype.name == dtype
    weight = read_safetensors(tmp_path / "in")[f"{UP}.weight"]
    expected = qtool.dequantize(qtool.quantize(weight, **options, scale_dtype=dtype), "float32")
    assert_same(decoded(arrays, group, UP), expected)
    with qtool.load(tmp_path / "out") as tensors:
        assert_same(qtool.dequantize(tensors[f"{UP}.weight"], "float32"), expected)


def test_config_is_complete(tmp_path):
    _, config, _ = written(tmp_path, "--type", "int4", "--group-size", 128)
    assert {"lm_head", "model.embed_tokens", "model.norm"} <= set(config.pop("ignore"))
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "dynamic": False}
    weights |= {"strategy": "group", "group_size": 128}
    group = {"targets": ["Linear"], "format": "pack-quantized", "weights": weights}
    assert config == {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
    }


@pytest.mark.parametrize("prefix", ["model.", "", "model.language_model.", "base_model.model."])
def test_mixed_groups_survive_a_change_of_prefix(tmp_path, prefix):
    rules = {"*.1.mlp.down_proj.*": {"type": "int8"}, "*": {"type": "int4"}}
    _, config, _ = written(tmp_path, "--rules", rules, "--exclude", "*.0.self_attn.*")
    assert config["format"] == "pack-quantized"
    layers = ("0.self_attn.o_proj", "1.self_attn.o_proj", "0.mlp.down_proj", "1.mlp.down_proj")
    groups = [group_of(config, f"{prefix}layers.{layer}") for layer in layers]
    assert [group and group["weights"]["num_bits"] for group in groups] == [None, 4, 4, 8]


def test_what_loaders_cannot_take_stays_float(tmp_path):
    floats = {
        "lm_head.weight": (40, 128),
        "transformer.w.weight": (40, 128),
        "model.layers.0.mlp.gate.weight": (4, 128),
        "model.layers.0.conv.weight": (32, 32, 32),
        "model.layers.0.mlp.experts.gate_up_proj": (2, 32, 128),
        "model.layers.0.ragged.weight": (32, 48),
    }
    arrays, config, notes = written(
        tmp_path, "--type", "int4", shapes=LLAMA | floats, vocab_size=40
    )
    original = read_safetensors(tmp_path / "in")
    for name in [*floats, "model.embed_tokens.weight"]:
        assert_same(arrays[name], original[name])
        assert name in notes
        assert name.rpartition(".")[0] in config["ignore"]
    assert group_of(config, UP)


def test_odd_widths_say_how_they_are_packed(tmp_path):
    # 40 codes of 3 bits take four words, in the older packing as in the newer.
    _, config, _ = written(tmp_path, "--type", "int3", "--axis", 0, shapes={"fc.weight": (8, 40)})
    assert config["version"] == "0.18.0"
    run("compare", tmp_path / "in", tmp_path / "out", "--min-sqnr", 12)


@pytest.mark.parametrize(
    ("options", "model", "reason"),
    [
        ("--type nf4", {}, "not nf4"),
        ("--type int16", {}, "not int16"),
        ("--type float8_e5m2", {}, "not float8_e5m2"),
        ("--axis 1", {}, "--axis"),
        ("--group-size 32 --axis 0", {}, "--axis"),
        ("--scale-dtype float32", {}, "as bfloat16"),
        ("--scale 0.001", {}, "would round"),
        ("--group-size 48", {}, "whole groups of 48"),
        ("", {"shapes": {"h.0.c_fc.weight": (32, 128), "h.0.c_fc.bias": (128,)}}, "Conv1D"),
        ("", {"model_type": "nomic_bert"}, "rearranges"),
        ("--type int8 --activations fp8", {}, "goes with float8_e4m3fn"),
        ("--type int4 --activations int8", {}, "goes with int8"),
        ("--activations int4", {}, "fp8, int8"),
        ('--rules {"*.up_proj.*":{"type":"fp8"}}', {"is_encoder_decoder": True}, "one scheme"),
        ("--exclude *.0.mlp.*", {"vision_config": {"model_type": "vit"}}, "renames"),
        ("--type uint4", {"shapes": LLAMA | EXPERTS}, "symmetric"),
        ("--type fp8 --block-shape 16,16", {"shapes": LLAMA | EXPERTS}, "per tensor or channel"),
        ("--exclude *.experts.*", {"shapes": LLAMA | EXPERTS}, "every expert"),
        ('--rules {"*.experts.0.*":{"type":"int4"}}', {"shapes": LLAMA | EXPERTS}, "same type"),
    ],
)
def test_refusals_come_before_any_data(tmp_path, options, model, reason):
    source = model_folder(tmp_path / "in", **model)
    arguments = ("quantize", source, tmp_path / "out", *LAYOUT, *options.split(), "--dry-run")
    assert reason in refused(*arguments)


@pytest.mark.parametrize(
    ("options", "is_evident"),
    [
        ("--type int8", True),
        ("--type uint8 --per-tensor", True),
        ("--type uint4", True),
        ("--type int3 --group-size 64", True),
        ("--type fp8 --block-shape 64,64", True),
        ("--type mxfp4", True),
        ("--type fp8 --block-shape 96,96", False),
        ("--type int4 --block-shape 32,32", False),
    ],
)
def test_a_file_with_no_config_reads_back_or_is_refused(tmp_path, options, is_evident):
    written(tmp_path, *options.split())
    file = tmp_path / "out.safetensors"
    outcome = run("quantize", tmp_path / "in", file, *LAYOUT, *options.split(), status=None)
    assert "config.json" in outcome.err
    assert file.exists() == is_evident
    if is_evident:
        run("compare", tmp_path / "out", file, "--exact")


@pytest.mark.parametrize("type", ["uint3", "uint8", "int4", "mxfp4"])
def test_bytes_do_not_depend_on_the_pieces(tmp_path, request, type):
    shapes = {"fc.weight": (37, 160)}
    whole, _, _ = written(tmp_path / "a", "--type", type, shapes=shapes)
    request.getfixturevalue("small_pieces")
    cut, _, _ = written(tmp_path / "b", "--type", type, "--threads", 3, shapes=shapes)
    assert cut.keys() == whole.keys()
    for name, array in whole.items():
        assert_same(cut[name], array)


@pytest.mark.parametrize(
    ("activations", "type", "format"),
    [("fp8", "float", "float-quantized"), ("int8", "int", "int-quantized")],
)
def test_activations_are_dynamic_and_per_token(tmp_path, activations, type, format):
    arrays, config, _ = written(tmp_path, "--activations", activations)
    (group,) = config["config_groups"].values()
    assert (group["format"], group["weights"]["type"]) == (format, type)
    assert group["input_activations"] == {
        "num_bits": 8,
        "type": type,
        "symmetric": True,
        "strategy": "token",
        "dynamic": True,
    }
    with qtool.load(tmp_path / "out") as tensors:
        assert_same(
            qtool.dequantize(tensors[f"{UP}.weight"], "float32"), decoded(arrays, group, UP)
        )
    file = tmp_path / "out.safetensors"
    assert "folder" in refused("quantize", tmp_path / "in", file, *LAYOUT, "--activations", "fp8")


def test_activations_go_only_where_the_weights_suit(tmp_path):
    rules = {"*.o_proj.*": {"type": "int4"}}
    _, config, notes = written(tmp_path, "--activations", "fp8", "--rules", rules)
    assert config["format"] == "mixed-precision" and "only the weights of" in notes
    assert "input_activations" in group_of(config, UP)
    assert "input_activations" not in group_of(config, "model.layers.0.self_attn.o_proj")


def test_convert_adds_activations_to_a_model(tmp_path):
    written(tmp_path)
    run("convert", tmp_path / "out", tmp_path / "w8a8", *LAYOUT, "--activations", "int8")
    assert "input_activations" in group_of(config_of(tmp_path / "w8a8")["quantization_config"], UP)
    run("compare", tmp_path / "out", tmp_path / "w8a8", "--exact")


@pytest.mark.parametrize(
    ("type", "model", "format", "at_load"),
    [
        ("int8", {"model_type": "falcon"}, "pack-quantized", True),
        ("int4", {"model_type": "falcon"}, "pack-quantized", True),
        ("fp8", {"is_encoder_decoder": True}, "float-quantized", True),
        ("int8", {"vision_config": {}}, "pack-quantized", True),
    ],
)
def test_transformers_is_told_to_decode_at_once_where_it_must(
    tmp_path, type, model, format, at_load
):
    _, config, _ = written(tmp_path, "--type", type, **model)
    assert (config["format"], config.get("dequantize")) == (format, at_load)
    run("compare", tmp_path / "in", tmp_path / "out", "--min-sqnr", 18)


@pytest.mark.parametrize(
    ("model", "words"),
    [({"model_type": "falcon"}, "may stop at packed"), ({"vision_config": {}}, "from images")],
)
def test_a_mix_that_transformers_cannot_decode_at_once_is_refused(tmp_path, model, words):
    shapes, rules = LLAMA | {"vision_tower.fc.weight": (32, 32)}, {"*.fc.*": {"type": "int4"}}
    source = model_folder(tmp_path / "source", shapes=shapes, **model)
    assert words in refused("quantize", source, tmp_path / "out", *LAYOUT, "--rules", rules)
    options = "--rules", rules, "--allow", "settings"
    _, config, notes = written(tmp_path, *options, shapes=shapes, **model)
    assert words in notes and "dequantize" not in config
