"""A diffusers pipeline is several models, whose tensors' names may repeat."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest

import qtool
from tests.support.helpers import assert_same, read_safetensors, refused, run, write_safetensors
from tests.support.small_checkpoints import snapshot, write_json

WEIGHTS = "diffusion_pytorch_model.safetensors"
CODES = np.arange(-32, 32).reshape(2, 32).astype(ml_dtypes.float8_e4m3fn)
FLOATS = np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32)


@pytest.fixture
def pipeline(tmp_path):
    folder = tmp_path / "my pipeline"
    index = {
        "_class_name": "ToyPipeline",
        "unet": ["diffusers", "UNet"],
        "vae": ["diffusers", "AutoencoderKL"],
        "scheduler": ["diffusers", "DDIMScheduler"],
        "safety_checker": [None, None],
        "requires_safety_checker": False,
    }
    write_json(folder / "model_index.json", index)
    write_json(folder / "scheduler" / "scheduler_config.json", {"steps": 3})
    write_json(folder / "unet" / "config.json", {"quantization_config": {"quant_method": "fp8"}})
    write_json(folder / "vae" / "config.json", {"depth": 1})
    scaled = {"fc.weight": CODES, "fc.weight_scale": np.float32(0.5)}
    write_safetensors(folder / "unet" / WEIGHTS, scaled)
    write_safetensors(folder / "vae" / WEIGHTS, {"fc.weight": FLOATS})
    return folder


def test_each_component_is_written_to_its_own_folder(pipeline, tmp_path):
    out = tmp_path / "out"
    result = run("dequantize", pipeline, out, "--dtype", "float32", "--json").json
    assert [t["name"] for t in result["tensors"]] == ["unet/fc.weight", "vae/fc.weight"]
    assert snapshot(out).keys() == snapshot(pipeline).keys() and not result["notes"]
    assert_same(read_safetensors(out / "unet")["fc.weight"], CODES.astype(np.float32) / 2)
    assert_same(read_safetensors(out / "vae")["fc.weight"], FLOATS)
    assert json.loads((out / "unet" / "config.json").read_text()) == {"dtype": "float32"}
    assert result["summary"]["total_bytes"] == sum(map(len, filter(None, snapshot(out).values())))
    run("compare", pipeline, out, "--exact")


def test_globs_may_name_a_component(pipeline, tmp_path):
    options = {"layout": "qtool", "rules": {"vae/*": {"type": "int4"}, "fc.*": {"type": "uint8"}}}
    result = qtool.files.quantize(pipeline, tmp_path / "q", **options)
    assert [t.type for t in result.tensors] == ["uint8", "int4"]
    assert [t.type for t in qtool.files.inspect(tmp_path / "q").tensors] == ["uint8", "int4"]


def test_one_tensor_can_be_taken_out(pipeline, tmp_path):
    run("dequantize", f"{pipeline}::unet/fc.weight", tmp_path / "w.npy", "--dtype", "float32")
    assert_same(np.load(tmp_path / "w.npy"), CODES.astype(np.float32) / 2)
    assert "written to a folder" in refused("dequantize", pipeline, tmp_path / "x.safetensors")


def test_parameters_go_to_the_component_that_they_name(pipeline):
    write_safetensors(pipeline / "vae" / WEIGHTS, {"q": np.ones((2, 2), np.int8)})
    with qtool.load(pipeline, params={"vae/q": {"scale": 3}}) as tensors:
        assert qtool.dequantize(tensors["vae/q"]).tolist() == [[3, 3], [3, 3]]
    assert "matches no tensor" in refused("inspect", pipeline, "--params", {"z": {"scale": 3}})


@pytest.mark.parametrize("fault", ["absent", "cut short", "nan", "stale config"])
def test_a_finding_says_which_component(pipeline, fault):
    run("check", pipeline)
    if fault == "absent":
        shutil.rmtree(pipeline / "vae")
    elif fault == "cut short":
        (pipeline / "vae" / WEIGHTS).write_bytes((pipeline / "vae" / WEIGHTS).read_bytes()[:-9])
    elif fault == "nan":
        write_safetensors(pipeline / "vae" / WEIGHTS, {"fc.weight": FLOATS * np.nan})
    else:
        shutil.copy(pipeline / "unet" / "config.json", pipeline / "vae")
    report = run("check", pipeline, status=1).out
    assert "vae" in report and "unet" not in report


def test_a_component_cannot_lie_outside(pipeline):
    write_json(pipeline / "model_index.json", {"../x": ["diffusers", "UNet"]})
    assert "no folder within" in refused("inspect", pipeline)
