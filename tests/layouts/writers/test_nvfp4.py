"""NVFP4 in compressed-tensors: the global scales, and what the config says of them."""

import ml_dtypes
import numpy as np
import pytest

from tests.support.calibrated_models import write_statistics
from tests.support.float_models import config_of, decoder, model_folder, random_tensors
from tests.support.helpers import read_safetensors, refused, run, write_safetensors

NVFP4 = "--layout", "compressed-tensors", "--type", "nvfp4"
LEVELS = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
ATTENTION, MLP = "model.layers.0.self_attn", "model.layers.0.mlp"


@pytest.fixture
def source(tmp_path):
    """Its layers differ in size, so each would get a global scale of its own."""
    folder, tensors = model_folder(tmp_path / "in", decoder()), random_tensors(decoder(), "float32")
    tensors[f"{ATTENTION}.k_proj.weight"] *= 9
    tensors[f"{MLP}.up_proj.weight"] *= 5
    write_safetensors(folder / "model.safetensors", tensors)
    return folder


def decoded(stored, layer):
    packed = stored[f"{layer}.weight_packed"]
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1)
    scales = stored[f"{layer}.weight_scale"].view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    return LEVELS[codes] * (scales / stored[f"{layer}.weight_global_scale"]).repeat(16, 1)


def statistics(source, path, peaks):
    weights = read_safetensors(source)
    entries = {name: {"input_peak": peaks(name)} if peaks(name) else {} for name in weights}
    return write_statistics(path, weights, tensors=entries)


def test_fused_layers_share_a_global_scale(source, tmp_path):
    result = run("quantize", source, out := tmp_path / "out", *NVFP4, "--json").json
    stored, original = read_safetensors(out), read_safetensors(source)

    def scales(module, *parts):
        return {stored[f"{module}.{part}_proj.weight_global_scale"].item() for part in parts}

    assert len(scales(ATTENTION, "q", "k", "v")) == len(scales(MLP, "gate", "up")) == 1
    assert scales(ATTENTION, "o") != scales(ATTENTION, "q")
    for row in result["tensors"]:
        if row["type"] == "nvfp4":
            exact = original[row["name"]].astype(np.float64)
            noise = np.square(decoded(stored, row["name"].removesuffix(".weight")) - exact).sum()
            sqnr = 10 * np.log10(np.square(exact).sum() / noise)
            assert sqnr > 19
            assert row["sqnr_db"] == pytest.approx(sqnr, abs=0.01)


def test_codes_are_kept_exactly_or_not_at_all(source, tmp_path):
    run("quantize", source, out := tmp_path / "out", *NVFP4)
    run("convert", out, again := tmp_path / "again", "--layout", "compressed-tensors")
    run("compare", out, again, "--exact")
    run("quantize", source, own := tmp_path / "own", "--layout", "qtool", "--type", "nvfp4")
    assert "quantize it anew" in refused("convert", own, tmp_path / "no", *NVFP4[:2])


def test_input_scales_come_from_the_statistics(source, tmp_path):
    file = statistics(source, tmp_path / "s.safetensors", lambda n: 84.0 if "down" in n else 2.0)
    options = "--layout", "compressed-tensors", "--activations", "nvfp4", "--calibration", file
    run("quantize", source, out := tmp_path / "out", *options)
    stored = read_safetensors(out)
    assert stored[f"{MLP}.down_proj.input_global_scale"].tolist() == [448 * 6 / 84]
    assert stored[f"{MLP}.up_proj.input_global_scale"] == pytest.approx([448 * 6 / 2])
    [group] = config_of(out)["quantization_config"]["config_groups"].values()
    assert group["input_activations"]["dynamic"] == "local"
    assert "input" not in run("check", out, "--json").out.replace("input_", "")


def test_activations_need_measured_inputs(source, tmp_path):
    command = "quantize", source, tmp_path / "out", *NVFP4, "--activations", "nvfp4"
    assert "--calibration" in refused(*command)
    older = statistics(source, tmp_path / "s.safetensors", lambda name: None)
    assert "qtool calibrate" in refused(*command, "--calibration", older)
