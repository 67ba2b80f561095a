"""Codes beside a tensor that nothing explains are refused; ordinary models are not."""

import json
import re

import numpy as np
import pytest

from tests.support import layout_samples, layout_variations
from tests.support.helpers import assert_same, read_safetensors, refused, run, write_safetensors
from tests.support.layout_outcomes import assert_reads, dequantize, refusal, suggested_params
from tests.support.layout_samples import BF16, E8M0, LAYER, WEIGHT, fp8, integers, scales
from tests.support.layout_variations import MODELS

#: A layer that decodes, so that `dequantize` has other work to do.
SOUND = {"head.weight": fp8(4, 8), "head.weight_scale": np.float32(2)}
FP8 = fp8(24, 64)
BYTES = np.uint8(integers(0, 256, 24, 32))
WORDS = np.int32(integers(-(2**31), 2**31, 24, 8))
INDICES = np.int32(integers(0, 49, 16, 16))
MASK = np.tril(np.ones((16, 16), np.uint8))


def floats(*shape):
    return scales(np.float32, *shape) if shape else np.float32(0.5)


def written(tmp_path, parts, layers=1):
    named = {f"net.{n}.fc.{part}": array for n in range(layers) for part, array in parts.items()}
    return write_safetensors(tmp_path / "in.safetensors", SOUND | named)


def every_suggestion(message):
    return [json.loads(text) for text in re.findall(r"--params '(\{.*?\})'", message)]


SUSPECT = {
    **{
        f"fp8 and {shape}": {"weight": FP8, "gain": floats(*shape)}
        for shape in [(), (1,), (24,), (64,), (24, 1), (24, 2), (2, 24), (1, 1), (3, 4), (48,)]
    },
    "ragged tiles": {"weight": fp8(300, 130), "gain": floats(3, 2)},
    "exponents": {"weight": FP8, "powers": floats(24, 2).astype(E8M0)},
    "a scale beneath the weight": {"weight": FP8, "weight.step": floats(24, 1)},
    "a quantizer's own module": {"weight": FP8, "weight_quantizer.step": floats()},
    "fp8 of another name": {"w8": FP8, "gain": floats(24)},
    "a stack among layers": {"up": fp8(2, 8, 8), "up_gain": floats(2), "gate.weight": floats(2, 8)},
    "bytes": {"picks": BYTES, "palette": floats(24, 16)},
    "signed bytes": {"weight": BYTES.view(np.int8), "alpha": floats(), "bias": floats(24)},
    "indices into a codebook": {"indices": BYTES, "book": floats(256, 8)},
    "flattened bytes": {"weight": BYTES.reshape(-1, 1), "peaks": floats(12)},
    "words": {"bits": WORDS, "steps": floats(24, 2)},
    "unsigned words among layers": {
        "bits": WORDS.view(np.uint32),
        "steps": floats(24, 2),
        "inner.weight": floats(2, 2),
    },
    "halfwords": {"path": WORDS.view(np.int16), "signs": floats(24)},
    "words with a scale": {"weight": WORDS, "weight_scale": floats(24, 1)},
}


@pytest.mark.parametrize("parts", SUSPECT.values(), ids=SUSPECT)
def test_it_is_refused_by_name_and_the_advice_works(parts, tmp_path):
    source, out = written(tmp_path, parts), tmp_path / "out.safetensors"
    for command in ("convert", "quantize", "dequantize"):
        message = refused(command, source, out, "-q")
        assert "net.0.fc" in message and not out.exists()
    assert "net.0.fc" in run("check", source, status=1).out
    assert run("inspect", source, "--json").json["tensors"]
    run("dequantize", source, out, "--dtype", "float32", "--params", every_suggestion(message)[0])
    (part, codes), *_ = parts.items()
    scale = parts.get("weight_scale", 1)
    found = read_safetensors(out)[f"net.0.fc.{part}"]
    np.testing.assert_array_equal(np.float32(found), np.float32(codes) * scale)


def test_one_suggestion_applies_the_scale_of_every_layer(tmp_path):
    source = written(tmp_path, {"weight": FP8, "gain": floats(24, 1)}, layers=3)
    out = tmp_path / "out.safetensors"
    params = every_suggestion(refused("dequantize", source, out))[1]
    outcome = run("dequantize", source, out, "--dtype", "float32", "--params", params)
    assert "warning" not in outcome.err
    expected = {f"net.{n}.fc.weight": np.float32(FP8) * floats(24, 1) for n in range(3)}
    expected["head.weight"] = np.float32(SOUND["head.weight"]) * 2
    np.testing.assert_equal(read_safetensors(out), expected)


def test_naming_a_scale_explains_nothing_else(tmp_path):
    source = written(tmp_path, {"weight": FP8, "gain": floats(24, 1), "shift": floats(24)})
    out, params = tmp_path / "out.safetensors", {"*.weight": {"scale": "gain"}}
    assert "'shift'" in refused("dequantize", source, out, "--params", params)


def test_params_about_other_tensors_do_not_explain_it(tmp_path):
    source = written(tmp_path, SUSPECT["fp8 and (24, 1)"])
    out, params = tmp_path / "out.safetensors", {"*": {"group_size": 64}}
    assert "'gain'" in refused("dequantize", source, out, "--params", params)


@pytest.mark.parametrize("name", ["ct-4-bits", "awq", "fp8", "mlx-4-bits", "ollama-int4"])
def test_a_weight_that_decodes_is_refused_too(name, tmp_path):
    model = MODELS[name]()
    model.parts["smoothing"] = floats(model.values.shape[-1])
    message = refusal(model, tmp_path)
    assert f"'{LAYER}' also holds 'smoothing'" in message
    root = dequantize(model, tmp_path, "--params", suggested_params(message))[1]
    tensors = read_safetensors(root / "out")
    assert_same(tensors[WEIGHT], model.values)
    assert_same(tensors[f"{LAYER}.smoothing"], model.parts["smoothing"])


HEALTHY = {
    "a bias": {"weight": FP8, "bias": floats(24)},
    "a router's bias": {"weight": FP8, "e_score_correction_bias": floats(24)},
    "a norm": {"weight": fp8(24), "running_mean": floats(24), "scale_by": floats(24)},
    "a norm beneath": {"weight": FP8, "norm.scale": floats(24)},
    "gamma on the parent": {"inner.weight": FP8, "gamma": floats(24)},
    "weight normalization": {"weight_v": FP8, "weight_g": floats(24, 1)},
    "nothing like a scale": {"weight": FP8, "offsets": floats(7), "twin": floats(24, 64)},
    "a block's own matrix": {"table": FP8, "gamma": floats(64), "inner.weight": FP8},
    "stacks of experts": {"gate_up_proj": fp8(2, 8, 16), "down_proj": fp8(2, 8, 8), "x": fp8(2)},
    "one matrix among others": {"a": FP8, "b": floats(24, 64), "temperature": floats()},
    "fused attention": {"in_proj_weight": FP8, "in_proj_bias": floats(24)},
    "positions": {"position_ids": INDICES, "class_embedding": floats(16)},
    "relative positions": {"relative_position_index": INDICES, "logit_scale": floats(2, 1, 1)},
    "a routing table": {"tid2eid": INDICES, "weight": floats(8, 16), "temperature": floats()},
    "a table of bytes": {"bucket_map": BYTES, "weight": floats(8, 16), "decay": floats(8)},
    "sparse indices": {"indices": INDICES, "values": floats(16, 16)},
    "wide indices": {"lookup": np.int64(INDICES), "values": floats(16)},
    "a counter": {"steps": np.int32([5, 6]), "average": floats(2)},
    "a mask by name": {"causal_mask": 255 * MASK, "sinks": floats(16)},
    "a mask by value": {"allowed": MASK, "sinks": floats(16)},
    "integers alone": {"picks": BYTES},
    "an activation's range": {"weight": FP8, "weight_scale": floats(), "input_amax": floats()},
}


@pytest.mark.parametrize("parts", HEALTHY.values(), ids=HEALTHY)
def test_ordinary_tensors_pass(parts, tmp_path):
    source, out = written(tmp_path, parts), tmp_path / "out.safetensors"
    # With no scale in the file, FP8 is a plain cast.
    arrays = {name: array for name, array in read_safetensors(source).items() if name not in SOUND}
    write_safetensors(source, arrays | {"head.weight": SOUND["head.weight"]})
    run("check", source)
    run("dequantize", source, out, "--dtype", "float32")
    tensors = read_safetensors(out)
    for name, array in arrays.items():
        if not name.endswith("weight_scale"):
            scale = arrays.get(f"{name}_scale", 1)
            np.testing.assert_array_equal(np.float32(tensors[name]), np.float32(array) * scale)


def test_a_float_models_mask_is_no_cause_for_alarm(tmp_path):
    arrays = {"h.0.attn.bias": MASK[None, None], "h.0.attn.masked_bias": floats()}
    source, out = write_safetensors(tmp_path / "in", arrays), tmp_path / "out.safetensors"
    assert "warning" not in run("dequantize", source, out).err
    np.testing.assert_equal(read_safetensors(out), arrays)


def test_loose_arrays_share_no_module(tmp_path):
    np.savez(
        tmp_path / "data.npz", images=BYTES, mean=floats(32), **{"a.0/out": WORDS, "a.0/x": 1.0}
    )
    run("convert", tmp_path / "data.npz", tmp_path / "out.safetensors")
    assert_same(read_safetensors(tmp_path / "out.safetensors")["images"], BYTES)


@pytest.mark.parametrize(
    ("layout", "parts"),
    [
        ("EXL2", {"q_weight": WORDS, "q_scale": WORDS[:2], "q_scale_max": floats(2)}),
        ("EXL3", {"trellis": np.int16(integers(0, 999, 2, 2, 48)), "suh": floats(32)}),
        ("Nunchaku", {"qweight": BYTES.view(np.int8), "wscales": floats(1, 24).astype(BF16)}),
    ],
)
def test_layouts_that_are_known_but_not_read(layout, parts, tmp_path):
    message = refused("dequantize", written(tmp_path, parts), tmp_path / "out.safetensors")
    assert layout in message and "net.0.fc" in message


def test_an_activations_scales_with_no_known_layer_after_them(tmp_path):
    model = layout_variations.awq_scaled(follower="fc2")
    message = refusal(model, tmp_path)
    assert "h.0.mlp.act.scales" in message
    dequantize(model, tmp_path, "--params", suggested_params(message))


@pytest.mark.parametrize("follower", ["dense_4h_to_h", "fc_out", "c_proj", "down_proj"])
@pytest.mark.parametrize("converted", [True, False])
def test_an_activations_scales_go_into_the_next_layer(follower, converted, tmp_path):
    assert_reads(layout_variations.awq_scaled("act", follower, converted), tmp_path)


def misspelt_mlx():
    model = layout_samples.mlx_affine(4, 64)
    model.config = {"bits": 4, "group_size": 64, "decoder.up": {"bits": 8, "group_size": 32}}
    return model


def misspelt_quark():
    model = MODELS["quark-uint4"]()
    signed = {"weight": model.config["global_quant_config"]["weight"] | {"dtype": "int4"}}
    return layout_variations.configured(model, layer_quant_config={"decoder.up": signed})


@pytest.mark.parametrize("make", [misspelt_mlx, misspelt_quark])
def test_a_setting_that_matches_no_module_is_refused(make, tmp_path):
    message = refusal(make(), tmp_path)
    assert "'decoder.up', which matches no module" in message and LAYER in message
    assert_reads(make(), tmp_path, "--params", suggested_params(message))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("mlx-4-bits", {"decoder.up": {"bits": 2, "group_size": 128}}),
        ("modelopt-nvfp4", {"quantized_layers": {"decoder.up": {"quant_algo": "FP8"}}}),
        ("quark-fp8", {"layer_quant_config": {"decoder.up": {"weight": {"dtype": "fp4"}}}}),
        ("auto-round-plain", {"extra_config": {"decoder.up": {"bits": 8}}}),
    ],
)
def test_one_that_can_change_no_value_is_a_warning(name, change, tmp_path):
    model = layout_variations.configured(MODELS[name](), **change)
    assert "'decoder.up', which matches no module" in assert_reads(model, tmp_path)


@pytest.mark.parametrize("name", ["comfy-mxfp8", "comfy-int8"])
def test_a_comfyui_entry_that_matches_no_module(name, tmp_path):
    model = MODELS[name]()
    model.parts.pop("comfy_quant", None)
    model.metadata = layout_variations.comfy_header("decoder.up", format="mxfp8")
    assert "'decoder.up', which matches no module" in refusal(model, tmp_path)


def test_a_comfyui_entry_without_the_prefix_misses_its_scale(tmp_path):
    model = MODELS["comfy-mxfp8"]()
    del model.parts["weight_scale"]
    model.metadata = layout_variations.comfy_header(LAYER.removeprefix("model."), format="mxfp8")
    assert "weight_scale" in refusal(model, tmp_path)


def test_mxfp8_that_could_be_comfyuis_gets_a_warning(tmp_path):
    model = MODELS["comfy-mxfp8"]()
    model.metadata = {}
    assert "ComfyUI" in dequantize(model, tmp_path)[0].err
