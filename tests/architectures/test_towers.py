"""Vision towers on their way to a projector and back, in tests that need no torch."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest

from qtool import files
from qtool.models.architectures import ARCHITECTURES
from tests.architectures.building import write_implied_model
from tests.architectures.families import CASES
from tests.support.helpers import read_safetensors, refused, run, write_safetensors
from tests.support.model_folders import File, edit_json

BY_NAME = {case.name: case for case in CASES}
TOWER_OF_CLASS = {
    variant.classes[0]: variant.tower
    for architecture in ARCHITECTURES.values()
    for variant in architecture.variants
    if variant.tower
}
CASE_OF_TOWER = {TOWER_OF_CLASS[case.model_class]: case.name for case in CASES if case.vision}
FC1 = "vision_tower.vision_model.encoder.layers.0.mlp.fc1.weight"


class Written:
    """A model with its tower, and the places of the files that are made from it."""

    def __init__(self, root, name="gemma3-vision"):
        self.folder, self.back = root / "model", root / "back"
        self.path, self.projector = root / "x.gguf", root / "mmproj-x.gguf"
        self.tensors = write_implied_model(BY_NAME[name], self.folder, with_tower=True)

    def store(self, tensors):
        write_safetensors(self.folder / "model.safetensors", tensors)

    def convert(self, *options):
        return run("convert", self.folder, self.path, *options).err

    def restore(self, *options):
        run("dequantize", self.path, f"{self.back}/", *options)
        return json.loads((self.back / "config.json").read_text())

    def set_vision(self, **settings):
        config = json.loads((self.folder / "config.json").read_text())
        edit_json(self.folder / "config.json", vision_config=config["vision_config"] | settings)


@pytest.fixture
def model(tmp_path):
    return Written(tmp_path)


def test_every_tower_has_a_case():
    assert set(CASE_OF_TOWER) == set(TOWER_OF_CLASS.values())


@pytest.mark.parametrize("name", CASE_OF_TOWER.values())
def test_there_and_back(name, tmp_path):
    model = Written(tmp_path, name)
    model.convert()
    assert "vision_config" in model.restore()
    assert files.check(model.path)
    assert files.compare(model.folder, model.path, min_sqnr=60)
    assert read_safetensors(model.back / "model.safetensors").keys() >= model.tensors.keys()

    last = list(model.tensors)[-1]
    model.store(model.tensors | {last: model.tensors[last] + 1})
    assert not files.compare(model.folder, model.path, min_sqnr=60)


def test_no_vision_leaves_the_tower_out_in_both_directions(model):
    assert "warning" not in model.convert("--no-vision")
    assert not model.projector.exists()
    assert "only A has a vision tower" in str(run("compare", model.folder, model.path))
    model.convert()
    assert model.restore("--no-vision")["model_type"] == "gemma3_text"
    run("compare", model.folder, model.back, "--min-sqnr", 100)


def test_a_tower_that_llama_cpp_cannot_run_stops_both_files(model):
    model.set_vision(hidden_act="relu")
    message = refused("convert", model.folder, model.path)
    assert "relu" in message and "--no-vision" in message
    assert not model.path.exists() and not model.projector.exists()


def test_a_part_of_a_tower_is_a_fault_but_no_tower_is_none(model):
    model.store({name: values for name, values in model.tensors.items() if name != FC1})
    assert "mlp.fc1.weight" in refused("convert", model.folder, model.path)
    assert not files.check(model.folder)
    model.store({name: values for name, values in model.tensors.items() if "language" in name})
    assert files.check(model.folder)
    model.convert()
    assert not model.projector.exists()


@pytest.mark.parametrize(
    ("settings", "mean", "std"),
    [
        ({"image_mean": 0.25, "image_std": [1, 2, 4]}, [0.25] * 3, [1, 2, 4]),
        ({"do_normalize": False, "image_mean": 0.25}, [0] * 3, [1] * 3),
        ({"do_rescale": False, "image_mean": 51, "image_std": 102}, [0.2] * 3, [0.4] * 3),
    ],
)
def test_the_scaling_of_pixels_goes_by_its_effect(model, settings, mean, std):
    edit_json(model.folder / "processor_config.json", image_processor=settings)
    model.convert()
    keys = File(model.projector).keys
    assert keys["clip.vision.image_mean"] == pytest.approx(mean)
    assert keys["clip.vision.image_std"] == pytest.approx(std)

    (model.folder / "processor_config.json").unlink()
    assert "image_mean is" in str(run("compare", model.folder, model.path, status=1))


def test_a_projector_of_another_name_will_do_if_it_fits(model, tmp_path):
    model.convert()
    model.projector.rename(tmp_path / "mmproj-F16.gguf")
    other = Written(tmp_path / "other", "ministral3")
    other.convert()
    shutil.copy(other.projector, model.projector)
    assert model.restore()["model_type"] == "gemma3"


def test_a_projector_is_checked_alone_and_beside_its_model(model, tmp_path):
    model.convert()
    edit = "clip.vision.block_count=3"
    run(
        "convert",
        model.projector,
        wrong := tmp_path / "w.gguf",
        "--set",
        edit,
        "--allow",
        "tensors",
    )
    wrong.replace(model.projector)
    for path in (model.projector, model.path):
        assert "v.blk.2." in str(run("check", path, status=1))
    assert "v.blk.2." in refused("dequantize", model.path, f"{model.back}/")


def test_a_square_feed_forward_is_named_as_llama_cpp_will_take_it(model):
    """llama.cpp then swaps the two matrices, as it must for early files."""
    model.set_vision(intermediate_size=32)
    tensors = {
        name: np.ascontiguousarray(values[(slice(32),) * values.ndim]) if ".fc" in name else values
        for name, values in model.tensors.items()
    }
    model.store(tensors)
    model.convert()
    written = File(model.projector).values("v.blk.0.ffn_down.weight")
    np.testing.assert_array_equal(written, tensors[FC1].astype(np.float16))


def test_gemma4s_open_clamps_stay_open(tmp_path):
    model = Written(tmp_path, "gemma4-small")
    name = "model.vision_tower.encoder.layers.0.mlp.up_proj.input_min"
    model.store(model.tensors | {name: np.float32(-np.inf)})
    model.convert()
    assert File(model.projector).values("v.blk.0.ffn_up.input_min") == np.finfo(np.float32).min
    model.restore()
    assert read_safetensors(model.back / "model.safetensors")[name] == -np.inf


def test_mistrals_fp8_release(tmp_path):
    """It has one scale for each matrix of the language model, and one for the matrix's inputs."""
    model = Written(tmp_path, "ministral3")
    stored = dict(model.tensors)
    for name in [name for name in stored if "language" in name and "_proj" in name]:
        stored[name] = (stored[name] * 64).astype(ml_dtypes.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = np.array(1 / 64, ml_dtypes.bfloat16)
        stored[name.replace(".weight", ".activation_scale")] = np.array(0.1, ml_dtypes.bfloat16)
    model.store(stored)
    quantization = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    edit_json(model.folder / "config.json", quantization_config=quantization)
    run("quantize", model.folder, model.path, "--type", "F32")
    expected = stored["language_model.model.layers.1.mlp.up_proj.weight"].astype(np.float32) / 64
    np.testing.assert_array_equal(File(model.path).values("blk.1.ffn_up.weight"), expected)
    assert files.compare(model.folder, model.path, min_sqnr=60)
