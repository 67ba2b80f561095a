"""What `--layout mlx` stores and refuses. test_mlx.py runs each model."""

import json

import numpy as np
import pytest

import qtool
from tests.architectures.building import write_implied_model
from tests.architectures.families import CASES
from tests.support import mlx_lm
from tests.support.calibrated_models import cost, write_statistics
from tests.support.float_models import config_of, model_folder
from tests.support.helpers import read_safetensors, refused, run, write_safetensors
from tests.support.judging import Reference
from tests.support.model_folders import edit_json

MLX = "--layout", "mlx"
UP = "model.layers.0.mlp.up_proj"


def tiny(name, folder, **changes):
    write_implied_model(next(case for case in CASES if case.name == name), folder)
    edit_json(folder / "config.json", **changes)
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny("llama3", tmp_path_factory.mktemp("llama"), dtype="bfloat16")


def decoded(stored, module, bits):
    """As MLX's manual has it: a bit stream for each row, and `code * scale + bias`."""
    words, scales = stored[f"{module}.weight"], stored[f"{module}.scales"].astype(np.float64)
    stream = np.unpackbits(words.view(np.uint8), -1, bitorder="little")
    codes = stream.reshape(*scales.shape, -1, bits) @ (1 << np.arange(bits))
    values = codes * scales[..., None] + stored[f"{module}.biases"].astype(np.float64)[..., None]
    return values.reshape(*words.shape[:-1], -1)


@pytest.mark.parametrize("type", mlx_lm.TYPES[:7])
def test_the_stored_values_have_the_reported_error(llama, tmp_path, type):
    result = run("quantize", llama, out := tmp_path / "out", *MLX, "--type", type, "--json").json
    exact = read_safetensors(llama)[f"{UP}.weight"].astype(np.float64)
    errors = decoded(read_safetensors(out), UP, bits := int(type[-1])) - exact
    sqnr = 10 * np.log10(np.square(exact).sum() / np.square(errors).sum())
    reported = next(row for row in result["tensors"] if row["name"] == f"{UP}.weight")
    assert reported["sqnr_db"] == pytest.approx(sqnr, abs=0.2)  # but for the rounding of offsets
    assert sqnr > 6 * bits - 5


def test_by_default_zero_and_each_groups_largest_weight_are_exact(tmp_path):
    rows = np.random.default_rng(0).normal(size=(6, 64)).astype(np.float32)
    rows[1], rows[2], rows[3] = 0, np.abs(rows[2]), -np.abs(rows[3])
    rows[:, 0] = 0
    write_safetensors(source := tmp_path / "in.safetensors", {"up.weight": rows})
    run("quantize", source, f"{tmp_path}/out/", *MLX)
    values = decoded(read_safetensors(tmp_path / "out"), "up", bits=4)
    for columns in (0, np.abs(rows).argmax(1)):
        np.testing.assert_allclose(values[range(6), columns], rows[range(6), columns], atol=1e-6)


def test_the_config_is_spelt_as_mlx_lm_reads_it(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 123456.0}
    source = tiny("qwen3moe", tmp_path / "in", rope_parameters=rope, num_local_experts=4)
    config = config_of(source)
    del config["rope_theta"], config["num_experts"]
    (source / "config.json").write_text(json.dumps(config))
    run("quantize", source, out := tmp_path / "out", *MLX)
    config, stored = config_of(out), read_safetensors(out)
    assert (config["rope_theta"], config["num_experts"]) == (123456.0, 4)
    assert config["quantization"] == config["quantization_config"]
    narrow = {"group_size": 32, "bits": 4, "mode": "affine"}  # its rows are too short for 64
    assert config["quantization"] == narrow | {"group_size": 64} | {
        f"model.layers.{n}.mlp.switch_mlp.down_proj": narrow for n in (0, 1)
    }
    assert stored["model.layers.0.mlp.switch_mlp.up_proj.weight"].shape == (4, 32, 8)
    assert stored["model.embed_tokens.weight"].dtype == np.uint32
    assert stored["model.layers.0.mlp.gate.weight"].dtype == np.float32


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3moe", {"rope_scaling": {"type": "yarn", "factor": 4.0}}, "rope_type 'yarn'"),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0}, "win"),
        ("qwen3", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3", {"num_hidden_layers": 3}, "--allow tensors"),
        ("qwen3", {"model_type": "other", "architectures": ["Other"]}, "mlx_lm.convert"),
    ],
)
def test_what_mlx_lm_would_get_wrong_is_refused(tmp_path, name, changes, message):
    source = tiny(name, tmp_path / "in", **changes)
    assert message in refused("quantize", source, tmp_path / "out", *MLX)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "options", ["--type fp8", "--type uint7", "--group-size 16", "--per-tensor"]
)
def test_what_mlx_cannot_hold_is_refused(llama, tmp_path, options):
    assert "layout mlx" in refused("quantize", llama, tmp_path / "out", *MLX, *options.split())


def test_statistics_follow_experts_into_their_stacks(tmp_path):
    source = tiny("qwen3moe", tmp_path / "in")
    weights = read_safetensors(source)
    statistics = write_statistics(tmp_path / "s.safetensors", weights)
    run("quantize", source, tmp_path / "plain", *MLX)
    run("quantize", source, tmp_path / "fitted", *MLX, "--calibration", statistics)
    original = weights["model.layers.1.mlp.experts.2.up_proj.weight"]
    plain, fitted = (
        decoded(read_safetensors(tmp_path / name), "model.layers.1.mlp.switch_mlp.up_proj", 4)[2]
        for name in ("plain", "fitted")
    )
    assert cost(original, fitted) < 0.5 * cost(original, plain)


def test_a_budget_fits_and_its_rules_give_the_same_folder(llama, tmp_path):
    out = tmp_path / "out"
    result = qtool.files.quantize(llama, out, layout="mlx", max_size=90_000)
    assert 85_000 < (out / "model.safetensors").stat().st_size <= 90_000
    qtool.files.quantize(llama, tmp_path / "again", layout="mlx", rules=result.rules)
    run("compare", out, tmp_path / "again", "--exact")


def test_the_files_are_named_as_mlx_lm_expects(tmp_path):
    source = tiny("qwen3", tmp_path / "in")
    (source / "model.safetensors").rename(source / "weights-00001-of-00001.safetensors")
    index = dict.fromkeys(read_safetensors(source), "weights-00001-of-00001.safetensors")
    edit_json(source / "model.safetensors.index.json", weight_map=index)
    run("quantize", source, out := tmp_path / "out", *MLX)
    assert [path.name for path in out.glob("*.safetensors")] == ["model.safetensors"]


def test_a_gguf_file_and_an_mlx_folder_are_made_from_each_other(llama, tmp_path):
    run("convert", llama, file := tmp_path / "model.gguf")
    run("quantize", file, f"{tmp_path}/out/", *MLX, "--type", "uint8")
    run("quantize", tmp_path / "out", again := tmp_path / "again.gguf", "--type", "Q8_0")
    for made in (tmp_path / "out", again):
        run("compare", file, made, "--min-sqnr", 35)


def test_quantized_experts_keep_their_codes(tmp_path):
    source = tiny("qwen3moe", tmp_path / "in")
    theirs = "--layout", "compressed-tensors", "--type", "mxfp4"
    run("quantize", source, packed := tmp_path / "packed", *theirs)
    run("convert", packed, out := tmp_path / "out", *MLX)
    assert config_of(out)["quantization"]["mode"] == "mxfp4"
    run("compare", packed, out, "--exact")


def test_experts_of_an_unknown_architecture_are_unstacked(tmp_path):
    run("quantize", tiny("qwen3moe", tmp_path / "in"), out := tmp_path / "out", *MLX)
    edit_json(out / "config.json", model_type="other", architectures=["Other"])
    back = tmp_path / "back"
    assert "MLX's names" in run("dequantize", out, back).err
    stack = decoded(read_safetensors(out), "model.layers.0.mlp.switch_mlp.gate_proj", 4)
    expert = read_safetensors(back)["model.layers.0.mlp.experts.3.gate_proj.weight"]
    np.testing.assert_allclose(expert, stack[3], atol=1e-6)


def test_a_folder_in_layout_qtool_comes_back_without_its_marks(tmp_path):
    run("quantize", source := model_folder(tmp_path / "in"), tmp_path / "out", "--layout", "qtool")
    run("dequantize", tmp_path / "out", tmp_path / "back")
    assert config_of(tmp_path / "back") == config_of(source)


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("type", mlx_lm.TYPES)
def test_mlx_lm_generates_from_each_type(tmp_path, type):
    source = tiny("qwen3moe", tmp_path / "in", dtype="bfloat16")
    run("quantize", source, out := tmp_path / "out", *MLX, "--type", type)
    run("dequantize", out, back := tmp_path / "back", "--dtype", "float32")
    ids = list(range(10, 22))
    expected = Reference(back).logits(ids)
    assert np.abs(mlx_lm.logits(out, ids) - expected).max() < 2e-3 * expected.std()
    assert mlx_lm.generated(out, "Hello", tokens=3)


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("layout", "message"), [("qtool", "qtool dequantize"), ("mlx", "quant")])
def test_transformers_stops_at_a_layout_that_it_cannot_read(llama, tmp_path, layout, message):
    run("quantize", llama, tmp_path / "out", "--layout", layout)
    with pytest.raises(ValueError, match=message):
        pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(tmp_path / "out")
