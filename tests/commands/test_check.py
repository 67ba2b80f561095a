import json

import ml_dtypes
import numpy as np
import pytest

from tests.support.checking import checked, found
from tests.support.helpers import refused, run, write_safetensors
from tests.support.small_checkpoints import safetensors_bytes
from tests.support.terminal import on_screen

WEIGHT = np.random.default_rng(3).normal(0, 0.05, (48, 256)).astype(np.float32)
FP8 = ml_dtypes.float8_e4m3fn


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def int8(factor=1.0, lowest=-128):
    scale = np.abs(WEIGHT).max(1, keepdims=True) / 127 * np.float32(factor)
    return {"w": np.clip(np.rint(WEIGHT / scale), lowest, 127).astype(np.int8), "w_scale": scale}


def fp8(factor):
    scale = np.abs(WEIGHT).max() / 448 * np.float32(factor)
    return {"w": np.clip(WEIGHT / scale, -448, 448).astype(FP8), "w_scale": np.float32(scale)}


def with_scale(value):
    return int8() | {"w_scale": changed(int8()["w_scale"], 40, value)}


FAULTS = {
    "nan": ({"w": changed(WEIGHT, (7, 200), np.nan)}, ["error nan"], "first at [7, 200]"),
    "nan scalar": ({"w": np.float16("nan")}, ["error nan"], "1 of its 1"),
    "nan code": (fp8(1) | {"w": changed(fp8(1)["w"], 3, np.nan)}, ["error nan"], "256 of its"),
    "nan scale": (with_scale(np.nan), ["error bad_scale", "error nan"], "block at [40, 0] is nan"),
    "zero scale": (with_scale(0), ["error zero_scale"], "block at [40, 0] is 0"),
    "scale's shape": (int8() | {"w_scale": np.ones(5, "f4")}, ["error bad_scale"], "shape [5]"),
    "zero point": (int8() | {"w_zp": np.int32(200)}, ["error bad_zero_point"], "200"),
    "infinity": ({"w": changed(WEIGHT, (1, 1), -np.inf)}, ["warning infinite"], "1 of its 12,288"),
    "large": ({"w": changed(WEIGHT, (1, 1), -7e4)}, ["warning float16_overflow"], "-70000"),
    "large float64": ({"w": np.array([1e300])}, ["warning float16_overflow"], "1e+300"),
    "zeros": ({"w": WEIGHT * 0}, ["warning all_zero"], "12,288"),
    "zero codes": (int8(1e6), ["warning all_zero"], "12,288"),
    "clipped": (int8(0.25), ["warning saturated"], "limits of int8"),
    "clipped at -127": (int8(0.4, -127), ["warning saturated"], "limits of int8"),
    "clipped fp8": (fp8(0.2), ["warning saturated"], "limits of float8_e4m3fn"),
    "few codes": (int8(20), ["warning unused_range"], "between -6 and 6"),
    "few fp8 codes": (fp8(1e5), ["warning unused_range"], "float8_e4m3fn"),
    "bare codes": ({"w": int8()["w"]}, ["warning no_parameters"], "--params"),
}


@pytest.mark.parametrize("pieces", ["whole", "small_pieces"])
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_gets_exactly_its_finding(tmp_path, request, backend, fault, pieces):
    if pieces != "whole":
        request.getfixturevalue(pieces)
    tensors, expected, evidence = FAULTS[fault]
    result = checked(write_safetensors(tmp_path / "t.safetensors", tensors | {"fine": WEIGHT[0]}))
    assert found(result) == {"w": expected}
    assert evidence in result["tensors"][0]["findings"][0]["message"]
    assert result["ok"] == result["tensors"][0]["ok"] == expected[0].startswith("warning")


def test_what_only_looks_odd_is_left_alone(tmp_path):
    relu = np.rint(np.maximum(WEIGHT, 0) / WEIGHT.max() * 255).astype(np.uint8)
    tensors = {
        "w": changed(int8()["w"], 40, 0),
        "w_scale": with_scale(0)["w_scale"],
        "relu": relu,
        "relu_scale": np.float32(0.1),
        "ones": np.full(256, 127, np.int8),
        "ones_scale": np.float32(1 / 127),
        "acc": np.arange(256, dtype=np.int32),
        "acc_scale": np.float32(1e-4),
        "arm": np.arange(256, dtype=np.int32),
        "arm_scale": np.float32(0),
        "fc.bias": np.zeros(64, np.float32),
        "norm.scale": np.ones(64, np.float32),
        "logit_scale": np.float32(4.6),
        "mask": np.tri(16, dtype=np.uint8),
        "position_ids": np.arange(100_000),
        "largest_float16": np.float32([65519]),
        "empty.weight": np.zeros((0, 4), np.float32),
    }
    assert found(checked(write_safetensors(tmp_path / "t.safetensors", tensors))) == {}


@pytest.mark.parametrize(
    "name", ["fc.weight_scale", "fc.scales", "fc.input_scale", "gone.weight_scale_inv"]
)
def test_leftover_scales(tmp_path, name):
    path = write_safetensors(tmp_path / "t.safetensors", {"fc.weight": WEIGHT, name: np.ones(1)})
    assert found(checked(path)) == {name: ["warning leftover_scale"]}


def test_a_tensor_that_fails_while_being_read_does_not_hide_the_next(tmp_path, small_pieces):
    tensors = {"a": changed(np.ones((9, 64), np.int8), (8, 0), 99), "b": np.float32([np.nan])}
    path = write_safetensors(tmp_path / "t.safetensors", tensors)
    result = checked(path, "--params", {"a": {"type": "int4", "scale": 1}})
    assert found(result) == {"a": ["error undecodable"], "b": ["error nan"]}
    assert found(checked(path, "--exclude", "[ab]")) == {}


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda data: data[:-100], "truncated"),
        (lambda data: b"", "empty"),
        (lambda data: data.replace(b'"shape"', b'"shap?"'), "damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "lfs_pointer"),
        (lambda data: b"<!DOCTYPE html><title>404</title>", "web_page"),
    ],
)
def test_a_damaged_file_is_a_finding(tmp_path, damage, code):
    path = write_safetensors(tmp_path / "t.safetensors", {"w": WEIGHT})
    path.write_bytes(damage(path.read_bytes()))
    assert found(checked(path, "--include", "w")) == {None: [f"error {code}"]}
    assert str(path) in run("check", path, "--quiet", status=1).out


def test_the_users_own_mistakes_are_not_findings(tmp_path):
    path = write_safetensors(tmp_path / "t.safetensors", {"w": WEIGHT})
    assert "No such file" in refused("check", tmp_path / "absent.safetensors")
    assert "no tensor 'v'" in refused("check", f"{path}::v")
    assert "matches no tensor" in refused("check", path, "--include", "v")
    assert "JSON" in refused("check", path, "--params", "{oops")


def sharded(folder, shards, total_size=None, **listed):
    for number, tensors in enumerate(shards, 1):
        shard = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_safetensors(folder / shard, tensors)
        listed |= dict.fromkeys(tensors, shard)
    total_size = total_size or sum(a.nbytes for tensors in shards for a in tensors.values())
    index = {"metadata": {"total_size": total_size}, "weight_map": listed}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return sorted(folder.glob("*.safetensors"))


def test_every_shard_is_checked_whatever_is_wrong_with_the_others(tmp_path):
    shards = sharded(tmp_path, [{"a": WEIGHT}, {"b": WEIGHT}, {"c": WEIGHT * np.nan}])
    shards[0].unlink()
    shards[1].write_bytes(shards[1].read_bytes()[:1000])
    expected = {None: ["error missing_shard", "error truncated"], "c": ["error nan"]}
    assert found(checked(tmp_path)) == expected


@pytest.mark.parametrize(
    ("lie", "evidence"),
    [({"total_size": 12}, "total_size 12"), ({"z": "model-00001-of-00001.safetensors"}, "'z'")],
)
def test_an_index_that_disagrees(tmp_path, lie, evidence):
    sharded(tmp_path, [{"a": WEIGHT}])
    assert found(checked(tmp_path)) == {}
    sharded(tmp_path, [{"a": WEIGHT}], **lie)
    result = checked(tmp_path)
    assert found(result) == {None: ["error index"]}
    assert evidence in result["findings"][0]["message"]


def test_a_config_that_says_quantized_over_floats(tmp_path):
    write_safetensors(tmp_path / "model.safetensors", {"fc.weight": WEIGHT})
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "qtool"}}')
    assert found(checked(tmp_path)) == {None: ["error config_mismatch"]}


def test_the_scale_of_an_activation_is_no_leftover_but_must_be_finite(tmp_path):
    for scale, expected in ((0.5, {}), (np.nan, {None: ["error bad_scale"]})):
        tensors = {f"fc.weight{name[1:]}": array for name, array in fp8(1).items()}
        path = tmp_path / "model.safetensors"
        write_safetensors(path, tensors | {"fc.input_scale": np.float32(scale)})
        (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
        assert found(checked(tmp_path)) == expected


def test_an_infinite_scale_in_a_gguf_block(tmp_path):
    gguf = pytest.importorskip("gguf")
    blocks = gguf.quantize(WEIGHT, gguf.GGMLQuantizationType.Q8_0)
    blocks[5, :34] = [0x00, 0x7C, *[1] * 32]
    writer = gguf.GGUFWriter(tmp_path / "t.gguf", "llama")
    writer.add_tensor("w", blocks, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert found(checked(tmp_path / "t.gguf")) == {"w": ["error bad_scale"]}


def test_a_terminal_gets_a_screenful_and_a_pipe_gets_everything(tmp_path):
    tensors = {f"layers.{n}.weight": np.float32([np.nan]) for n in range(100)}
    path = write_safetensors(tmp_path / "t.safetensors", tensors | {"last": WEIGHT * 0})
    *lines, verdict = run("check", path, status=1).out.splitlines()
    assert len(lines) == 101
    assert verdict.startswith("FAILED: 100 errors and 1 warning in 101 tensors")
    screen = on_screen("check", path, status=1)
    assert len(screen) < 30 and screen[-1] == verdict
    assert "and 92 more nan errors" in "".join(screen) and "all_zero" in "".join(screen)


def test_quiet_says_nothing_of_a_healthy_file(tmp_path):
    path = write_safetensors(tmp_path / "t.safetensors", int8())
    assert run("check", path).out.startswith("OK: no problems in 1 tensor")
    assert run("check", path, "--quiet").out == ""


@pytest.mark.parametrize("extra", [b'"x": NaN', b'"dtype": "F32"'])
def test_a_header_that_only_the_safetensors_library_refuses(tmp_path, extra):
    header = b'{"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8], %b}}' % extra
    (path := tmp_path / "a.safetensors").write_bytes(safetensors_bytes(header, b"\1" * 8))
    run("inspect", path)
    assert "the safetensors library" in run("check", path, status=1).out
