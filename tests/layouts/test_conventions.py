"""What else the conventions ask: of `check`, of the files beside an output, and of containers."""

import json

import numpy as np
import pytest

from tests.support import layout_samples, layout_variations
from tests.support.helpers import read_metadata, read_safetensors, refused, run, write_safetensors
from tests.support.layout_outcomes import assert_reads, assert_values, refusal
from tests.support.layout_samples import E2M1, E8M0, LAYER, WEIGHT, integers, stream
from tests.support.layout_variations import MODELS, ONE, configured

VARIATIONS = [name for name in MODELS if name not in layout_samples.MODELS]


def with_groups(model, dynamic, *targets):
    group = model.config.get("config_groups", {}).get("g", {})
    group |= {"targets": [*targets], "input_activations": {"dynamic": dynamic}}
    return configured(model, config_groups={"g": group})


def static_quark():
    model = MODELS["quark-fp8"]()
    model.config["global_quant_config"]["input_tensors"] = {"is_dynamic": False}
    return model


STATIC = {
    "fp8": (lambda: configured(MODELS["fp8"](), activation_scheme="static"), "input_scale"),
    "transformers": (
        lambda: configured(MODELS["block-fp8"](), activation_scheme="static"),
        "activation_scale",
    ),
    "by class": (lambda: with_groups(MODELS["ct-int8"](), False, "Linear"), "input_scale"),
    "by pattern": (lambda: with_groups(MODELS["ct-int8"](), False, "re:.*_proj"), "input_scale"),
    "local": (lambda: with_groups(MODELS["ct-nvfp4"](), "local", "Linear"), "input_global_scale"),
    "modelopt": (lambda: with_groups(MODELS["modelopt-nvfp4"](), False, LAYER), "input_scale"),
    "stack": (lambda: with_groups(MODELS["modelopt-stack"](), False, "Linear"), "_input_scale"),
    "quark": (static_quark, "input_scale"),
    "mistral": (MODELS["mistral"], "qscale_act"),
}


@pytest.mark.parametrize(("make", "part"), STATIC.values(), ids=STATIC)
def test_static_activations_need_a_usable_scale(make, part, tmp_path):
    model = make()
    model.parts.pop("input_scale", None)
    model.parts[part] = ONE
    run("check", model.write(tmp_path / "sound"))
    for scale in (np.float32(0), np.float32([1, -0.0]), np.float32("nan"), np.float32("inf"), None):
        model.parts[part] = scale
        model.parts = {name: array for name, array in model.parts.items() if array is not None}
        findings = run("check", model.write(tmp_path / "bad"), "--json", status=1).json["findings"]
        assert [model.prefix.rstrip(".") in finding["message"] for finding in findings] == [True]
    assert "warning" not in assert_reads(model, tmp_path)


@pytest.mark.parametrize(("dynamic", "target"), [(True, "Linear"), (False, "re:.*q_proj")])
def test_other_layers_need_none(dynamic, target, tmp_path):
    model = with_groups(MODELS["ct-int8"](), dynamic, target)
    run("check", model.write(tmp_path))
    model.parts["input_scale"] = np.float32(0)
    run("check", model.write(tmp_path))


@pytest.mark.parametrize("name", VARIATIONS)
def test_no_output_is_misdescribed(name, tmp_path):
    model = MODELS[name]()
    source = model.write(tmp_path / "in")
    for number, (end, *options) in enumerate([("/",), ("/", "--layout", "qtool"), (".npz",)]):
        copy, back = f"{tmp_path}/copy{number}{end}", tmp_path / f"back{number}"
        if run("convert", source, copy, *options, status=None if number else 0).status == 0:
            run("dequantize", copy, f"{back}/", "--dtype", "float32")
            np.testing.assert_array_equal(read_safetensors(back)[model.name], model.values)
    run("quantize", source, tmp_path / "int8", "--layout", "qtool", "--include", model.name)
    run("dequantize", tmp_path / "int8", tmp_path / "float")
    assert read_metadata(tmp_path / "int8" / "model.safetensors").keys() == {"format", "qtool"}
    for document in (*(tmp_path / "int8").glob("*.json"), *(tmp_path / "float").glob("*.json")):
        assert json.loads(document.read_text()) in (
            {},
            {"dim": 48},
            {"dtype": "float16"},
            {
                "quantization_config": {"quant_method": "qtool"},
                "transformers_weights": "layout qtool; run `qtool dequantize` first",
            },
        )


@pytest.mark.parametrize("name", VARIATIONS)
def test_other_commands_read_it_directly(name, tmp_path):
    model = MODELS[name]()
    source = f"{model.write(tmp_path / 'in')}::{model.name}"
    np.save(tmp_path / "right.npy", model.values)
    run("compare", tmp_path / "right.npy", source, "--exact")
    run("check", tmp_path / "in")
    (shown,) = run("show", source, "--json").json["tensors"]
    assert shown["max"] == pytest.approx(model.values.max())


def test_blobs_of_different_types_can_share_a_file(tmp_path):
    models = {type: layout_variations.ollama(type) for type in ("int4", "int8")}
    for type, model in models.items():
        arrays = {f"{type}.{part}": array for part, array in model.parts.items()}
        write_safetensors(tmp_path / "in" / f"{type}.safetensors", arrays, model.metadata)
    run("convert", tmp_path / "in", tmp_path / "one.safetensors")
    run("dequantize", tmp_path / "one.safetensors", tmp_path / "out.safetensors")
    expected = {f"{type}.weight": model.values for type, model in models.items()}
    np.testing.assert_equal(read_safetensors(tmp_path / "out.safetensors"), expected)


def test_a_params_json_about_something_else_is_left_alone(tmp_path):
    for text in ('{"bits": 8}', "[1, 2]"):
        source = write_safetensors(
            tmp_path / "in" / "model.safetensors", {"w": layout_samples.fp8(2)}
        )
        source.with_name("params.json").write_text(text)
        run("dequantize", source.parent, out := tmp_path / str(len(text)))
        assert (out / "params.json").read_text() == text


def test_a_prefix_that_two_layers_could_have_is_not_guessed(tmp_path):
    model = MODELS["comfy-mxfp8"]()
    model.metadata = layout_variations.comfy_header("up_proj", format="mxfp8")
    model.parts |= {f"inner.up_proj.{part}": array for part, array in model.parts.items()}
    assert "'up_proj', which matches no module" in refusal(model, tmp_path)


def test_hqq_words_that_are_labelled_as_floats(tmp_path):
    model = layout_variations.hqq(4, 1)
    model.parts |= {"W_q": model.parts["W_q"].view(np.float16), "view_as_float": np.uint8(1)}
    assert_reads(model, tmp_path)


def write_f4(path, codes, others):
    """With `codes` as the tensor WEIGHT."""
    write_safetensors(path, {WEIGHT: stream(codes.ravel(), 4, np.uint8)} | others)
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    header[WEIGHT] |= {"dtype": "F4", "shape": codes.shape}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
    return path


@pytest.mark.parametrize("part", ["weight_scale_inv", "scale"])
def test_experts_of_dtype_f4(part, small_pieces, tmp_path):
    codes, scale = integers(0, 16, 6, 64), layout_samples.scales(np.float32, 6, 2).astype(E8M0)
    source = write_f4(tmp_path / "in" / "model.safetensors", codes, {f"{LAYER}.{part}": scale})
    config = {"expert_dtype": "fp4", "quantization_config": MODELS["block-fp8"]().config}
    source.with_name("config.json").write_text(json.dumps(config))
    (listed,) = run("inspect", source, "--json").json["tensors"]
    assert (listed["type"], listed["bytes"]) == ("mxfp4", 6 * 32 + 12)
    run("convert", source.parent, tmp_path / "copy")
    assert b'"F4"' in (tmp_path / "copy" / source.name).read_bytes()
    run("dequantize", tmp_path / "copy", tmp_path / "out", "--dtype", "float32")
    expected = {WEIGHT: E2M1[codes] * np.float32(scale).repeat(32, 1)}
    np.testing.assert_equal(read_safetensors(tmp_path / "out"), expected)
    assert json.loads((tmp_path / "out" / "config.json").read_text()) == {"dtype": "float32"}
    write_f4(source, codes, {})
    assert "FP4 with no scale" in refused("dequantize", source, tmp_path / "lost.safetensors")


@pytest.mark.parametrize("shape", [(4, 6), (2, 3), (8,)])
def test_f4_with_no_scale_stands_for_itself(shape, tmp_path):
    codes = integers(0, 16, *shape)
    source = write_f4(tmp_path / "in.safetensors", codes, {})
    run("convert", source, tmp_path / "copy.npz")
    for path in (source, tmp_path / "copy.npz"):
        run("dequantize", path, tmp_path / "out.npy")
        np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), E2M1[codes], strict=True)
    run("convert", source, tmp_path / "out.raw")
    assert (tmp_path / "out.raw").read_bytes() == stream(codes, 4, np.uint8).tobytes()


@pytest.mark.parametrize("extra", [b"\0" * 7, b"signed by nobody"])
def test_bytes_after_the_last_tensor(extra, tmp_path):
    model = MODELS["comfy-bytes"]()
    source = model.write(tmp_path / "in") / "model.safetensors"
    source.write_bytes(source.read_bytes() + extra)
    warning = run("dequantize", source, tmp_path / "out.safetensors", "--dtype", "float32").err
    assert f"warning: {source}: {len(extra)} trailing bytes" in warning
    assert_values(model, tmp_path / "out.safetensors")
    assert "trailing bytes" in run("check", source, status=1).out
    run("convert", source, tmp_path / "mended.safetensors")
    run("check", tmp_path / "mended.safetensors")


@pytest.mark.parametrize(
    ("text", "cause"), [("", "empty"), ("```json\n{}", "```json"), ('{"a": 1,\n}', "1, }")]
)
def test_a_config_that_is_not_json_is_quoted(text, cause, tmp_path):
    source = MODELS["fp8"]().write(tmp_path / "in")
    (source / "config.json").write_text(text)
    assert cause in refused("dequantize", source, tmp_path / "out")
