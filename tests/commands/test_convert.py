import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from tests.support.float_models import UP, config_of, model_folder, random_tensors
from tests.support.helpers import (
    SAMPLES,
    assert_same,
    read_safetensors,
    refused,
    run,
    write_safetensors,
)

CT = ("--layout", "compressed-tensors")


def assert_returns_from_npz(source, tmp_path):
    run("convert", source, tmp_path / "there.npz")
    run("compare", source, tmp_path / "there.npz", "--exact")
    run("convert", tmp_path / "there.npz", tmp_path / "back.safetensors")
    assert (tmp_path / "back.safetensors").read_bytes() == source.read_bytes()


@pytest.mark.parametrize("type", ["int8", "uint4", "int3", "fp8", "nf4", "mxfp4", "nvfp4", "bf16"])
def test_qtools_files_return_from_npz(tmp_path, type):
    source = tmp_path / "in.safetensors"
    run("quantize", SAMPLES / "float.safetensors", source, "--type", type)
    assert_returns_from_npz(source, tmp_path)


@pytest.mark.parametrize("layout", ["comfyui", "block-fp8", "compressed-tensors"])
def test_published_layouts_return_from_npz(tmp_path, layout):
    source = tmp_path / "in.safetensors"
    run("quantize", model_folder(tmp_path / "model"), source, "--layout", layout)
    assert_returns_from_npz(source, tmp_path)


def test_packed_compressed_tensors_take_qtools_layout_in_npz(tmp_path):
    source, there, back = (tmp_path / n for n in ("in.safetensors", "a.npz", "back.safetensors"))
    run("quantize", model_folder(tmp_path / "model"), source, *CT, "--type", "uint4")
    run("convert", source, there)
    run("compare", source, there, "--exact")
    run("convert", there, back, *CT)
    assert back.read_bytes() == source.read_bytes()


def test_hand_made_files_return_from_npz(tmp_path):
    tensors = {
        "w": np.arange(-6, 6, dtype=np.int8).reshape(3, 4),
        "w_scale": np.array([0.5, 0.25, 3], np.float32),
        "w_zero_point": np.array(2, np.int32),
        "f8": np.linspace(-3, 3, 8).astype(ml_dtypes.float8_e4m3fn),
        "f8.scale": np.array(0.1, np.float16),
        "every_bf16": np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16),
        "empty": np.zeros((0, 3), np.float64),
        "mask": np.array([True, False, True]),
    }
    safetensors.numpy.save_file(tensors, source := tmp_path / "in.safetensors", {"format": "np"})
    assert_returns_from_npz(source, tmp_path)


@pytest.mark.parametrize("layout", ["qtool", "compressed-tensors", "block-fp8"])
def test_shards_split_and_merge(tmp_path, layout):
    one, many, merged = (tmp_path / name for name in ("one", "many", "merged"))
    run("quantize", model_folder(tmp_path / "in"), one, "--layout", layout)
    run("convert", one, many, "--max-shard-size", "60kB")
    shards = {path.name: read_safetensors(path) for path in many.glob("*.safetensors")}
    assert len(shards) > 2
    assert all((many / name).stat().st_size <= 60_000 for name in shards)
    index = json.loads((many / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == {name: shard for shard in shards for name in shards[shard]}
    run("convert", many, merged, "--max-shard-size", "1GB")
    assert config_of(merged) == config_of(one)
    expected, actual = read_safetensors(one), read_safetensors(merged / "model.safetensors")
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert_same(actual[name], array)


def gptq_folder(folder, bits, floats, order=slice(None)):
    """A version 2 checkpoint whose config says bfloat16, and the weight that it stands for."""
    rng = np.random.default_rng(bits)
    codes, zeros = (rng.integers(0, 1 << bits, shape) for shape in ((64, 32), (2, 32)))
    scales = rng.uniform(0.01, 0.02, (2, 32)).astype(np.float16)
    groups = (np.arange(64, dtype=np.int32) // 32)[order]

    def words(rows):
        stream = (rows[..., None] >> np.arange(bits) & 1).reshape(len(rows), -1)
        return np.ascontiguousarray(np.packbits(stream, 1, "little")).view(np.int32)

    parts = {"qweight": words(codes.T).T, "qzeros": words(zeros), "scales": scales, "g_idx": groups}
    tensors = {f"{UP}.{part}": array for part, array in parts.items()}
    tensors |= random_tensors({"model.norm.weight": 64}, floats)
    write_safetensors(folder / "model.safetensors", tensors)
    method = {"quant_method": "gptq", "bits": bits, "group_size": 32, "format": "gptq_v2"}
    config = {"torch_dtype": "bfloat16", "quantization_config": method}
    (folder / "config.json").write_text(json.dumps(config))
    return ((codes - zeros[groups]).astype(np.float32) * scales[groups]).T


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("floats", "dtype"), [("float16", "float16"), ("bfloat16", "float32")])
def test_gptq_gets_a_dtype_that_rounds_nothing(tmp_path, bits, floats, dtype):
    weight, out = gptq_folder(tmp_path / "in", bits, floats), tmp_path / "out"
    assert f"now says {dtype}" in run("convert", tmp_path / "in", out, *CT).err
    assert config_of(out)["torch_dtype"] == dtype
    assert read_safetensors(out)[f"{UP}.weight_scale"].dtype == dtype
    run("dequantize", out, tmp_path / "values", "--dtype", "float32")
    assert_same(read_safetensors(tmp_path / "values")[f"{UP}.weight"], weight)


def test_activation_order_stays_in_its_layout(tmp_path):
    gptq_folder(tmp_path / "in", 4, "float16", np.random.default_rng(0).permutation(64))
    message = refused("convert", tmp_path / "in", tmp_path / "out", *CT)
    assert "activation order" in message
    assert "no --layout" in message
    run("convert", tmp_path / "in", tmp_path / "out")
    run("compare", tmp_path / "in", tmp_path / "out", "--exact")


def test_a_quantized_embedding_is_refused(tmp_path):
    message = refused("convert", SAMPLES / "int8.safetensors", f"{tmp_path}/out/", *CT, "--dry-run")
    assert "'embed.weight'" in message
    assert "embeddings" in message
