"""Odd options and models get the right file or a message with the cause, and never a traceback."""

import json
import struct

import ml_dtypes
import numpy as np
import pytest

from tests.support.helpers import assert_same, read_safetensors, refused, run, write_safetensors
from tests.support.model_folders import File, config_of, tensors_of, write_model

pytest.importorskip("gguf")

CONFIG = config_of("llama", eos_token_id=260)


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model", CONFIG)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


def gguf_with_one_key(path, key, value):
    path.write_bytes(b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, len(key)) + key + value + bytes(32))
    return path


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("--set", "general.name=@~nouser/x", "~nouser/x"),
        ("--set", "k\udcff=1", "UTF-8"),
        ("--set", "general.name=\udcff", "UTF-8"),
        ("--set", "general.tags=" + "[" * 5000 + "]" * 5000, "cannot be stored"),
        ("--set", "general.alignment=1", "alignment"),
        ("--set", "general.alignment=48", "alignment"),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_a_bad_option_is_named(model, out, option, value, cause):
    assert cause in refused("quantize", model, out, option, value)
    assert not out.exists()


def test_a_budget_beyond_any_size_is_met(model, out):
    run("quantize", model, out, "--max-bits", "1e308")
    run("compare", model, out, "--exact")


def test_a_key_that_is_not_utf_8_is_written_with_an_escape(tmp_path, model, out):
    run("convert", model, odd := tmp_path / "odd.gguf", "--set", "odd.key_=uint32:1")
    odd.write_bytes(odd.read_bytes().replace(b"odd.key_", b"odd.key\xff"))
    run("inspect", odd, "--all")
    run("inspect", odd, "--json")
    run("quantize", odd, out)
    assert File(out).keys["odd.key\\xff"] == 1


@pytest.mark.parametrize("command", ["inspect", "convert"])
def test_an_array_nested_5000_deep_is_refused(tmp_path, out, command):
    nested = struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000 + struct.pack("<IQ", 0, 0)
    deep = gguf_with_one_key(tmp_path / "deep.gguf", b"k", nested)
    assert "nested" in refused(command, deep, *[out][: command == "convert"])


def test_a_card_in_lower_case_with_a_mapping_in_its_tags_gives_its_licence(model, out):
    (model / "readme.md").write_text("---\nlicense: mit\ntags:\n- chat\n- a: b\n---\n")
    run("convert", model, out)
    assert File(out).keys["general.license"] == "mit"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_encoding_of_a_tokenizer_changes_nothing(tmp_path, model, out, encoding):
    run("convert", model, plain := tmp_path / "plain.gguf")
    for path in model.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding)
    run("check", model)
    run("convert", model, out)
    assert out.read_bytes() == plain.read_bytes()


def test_check_finds_a_tokenizer_that_is_cut_off(model):
    path = model / "tokenizer.json"
    path.write_bytes(path.read_bytes()[:-200])
    assert "cut off" in run("check", model, status=1).out


def test_two_fp8_tensors_of_one_shape_may_share_a_module(tmp_path):
    values = np.arange(32, dtype=np.float32).reshape(4, 8).astype(ml_dtypes.float8_e4m3fn)
    tensors = {"block.first": values, "block.weight": values[::-1].copy()}
    source = write_safetensors(tmp_path / "a.safetensors", tensors)
    run("convert", source, copy := tmp_path / "b.safetensors")
    for name, array in tensors.items():
        assert_same(read_safetensors(copy)[name], array)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("model.norm.weight", ["quantize"]),
        ("model.layers.0.self_attn.q_proj.bias", ["quantize"]),
        ("model.layers.0.mlp.up_proj.weight", ["quantize", "--type", "F16"]),
        ("model.layers.0.mlp.up_proj.weight", ["convert"]),
    ],
)
def test_a_value_that_is_not_finite_goes_into_no_gguf_file(tmp_path, out, name, command, value):
    config = config_of("qwen2", eos_token_id=260)
    tensors = tensors_of(config)
    tensors[name].flat[3] = value
    message = refused(*command, write_model(tmp_path / "model", config, tensors), out)
    assert "NaN or infinity" in message and not out.exists()


@pytest.mark.parametrize("kind", ["mxfp4", "mxfp8", "nvfp4"])
def test_the_largest_floats_stay_finite(tmp_path, kind):
    source = write_safetensors(tmp_path / "a.safetensors", {"w": np.full((2, 32), 3e38, "f4")})
    run("quantize", source, small := tmp_path / "b.safetensors", "--type", kind)
    run("dequantize", small, back := tmp_path / "c.safetensors")
    assert np.allclose(read_safetensors(back)["w"], 3e38, rtol=0.2)


def test_the_rules_of_a_budget_give_its_file_again(tmp_path):
    random = np.random.default_rng(0)
    sizes = {"w[0]": 100, "w0": 0.01, "w*": 1, "left_out": 1}
    tensors = {n: random.standard_normal((16, 256), np.float32) * s for n, s in sizes.items()}
    source = write_safetensors(tmp_path / "a.safetensors", tensors)
    first, second = tmp_path / "first.safetensors", tmp_path / "second.safetensors"
    result = run("quantize", source, first, "--max-bits", 12, "--exclude", "left*", "--json").json
    run("quantize", source, second, "--rules", json.dumps(result["rules"]))
    assert second.read_bytes() == first.read_bytes()
