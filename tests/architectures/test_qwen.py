"""What the Qwen families need beyond the tests of every architecture."""

import json
import re
import shutil
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from qtool import files
from tests.architectures.families import CASES
from tests.architectures.specimen import Specimen, projector_of
from tests.support import judging, llama_cpp
from tests.support.helpers import read_safetensors
from tests.support.model_folders import edit_json, edit_tensors

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]

BY_NAME = {case.name: case for case in CASES}


@pytest.mark.parametrize("name", ["qwen3vl", "qwen3vlmoe", "qwen35moe", "qwen4exp"])
def test_without_its_projector_the_text_model_comes_back(specimens, name, tmp_path):
    specimen = specimens(name)
    (path := tmp_path / "model.gguf").write_bytes(specimen.exact.read_bytes())
    files.dequantize(path, f"{tmp_path}/back/")
    back, ids = judging.Reference(tmp_path / "back"), list(range(100, 164))
    assert not back.loading_faults
    judging.assert_same_predictions(specimen.reference.logits(ids), back.logits(ids))


def test_a_projector_of_the_other_family_does_not_fit(specimens, tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(specimens("qwen35moe").exact.read_bytes())
    projector_of(path).write_bytes(projector_of(specimens("qwen3vl").exact).read_bytes())
    files.dequantize(path, f"{tmp_path}/back/")
    assert "vision_config" not in json.loads((tmp_path / "back" / "config.json").read_text())


def test_experts_as_transformers_saves_them(specimens, tmp_path):
    """The converter takes every stack to be transposed, as published ones are."""
    saved = Specimen(replace(BY_NAME["qwen3vlmoe"], publish=None), tmp_path)
    assert files.compare(specimens("qwen3vlmoe").exact, saved.exact, min_sqnr=100)


def test_a_file_from_llama_quantize_is_read(specimens, tmp_path):
    """It stores the gate of the shared expert as a vector."""
    specimen, path = specimens("qwen35moe"), tmp_path / "model.gguf"
    llama_cpp.program("llama-quantize", specimen.converted, path, "Q8_0", 1)
    assert files.check(path)
    assert files.compare(specimen.folder, path, min_sqnr=35)


def test_a_release_in_fp8(specimens, tmp_path):
    """The shards of the n-gram table share one scale, and the indexer is never quantized."""
    scaled = shutil.copytree(specimens("qwen4exp").folder, tmp_path / "scaled")
    plain = shutil.copytree(scaled, tmp_path / "plain")
    codes = {
        name: tensor.astype(ml_dtypes.float8_e4m3fn)
        for name, tensor in read_safetensors(scaled / "model.safetensors").items()
        if ".shard_" in name or "index_qk_proj" in name
    }
    modules = {re.sub(r"(shard_\d+\.)?weight$", "", name) for name in codes}
    scales = {f"{module}weight_scale": np.array([3], np.float32) for module in modules}
    edit_tensors(scaled, lambda tensors: tensors | codes | scales)
    edit_json(scaled / "config.json", quantization_config={"quant_method": "fp8"})
    edit_tensors(plain, lambda tensors: tensors | {n: 3 * np.float32(c) for n, c in codes.items()})
    files.quantize(scaled, path := tmp_path / "model.gguf", type="F32")
    assert files.compare(plain, path, min_sqnr=100)


@pytest.mark.parametrize("name", ["qwen35", "qwen3vlmoe"])
def test_statistics_serve_the_converters_file(specimens, name, tmp_path):
    """It has projections fused that the folder has apart, or experts the other way round."""
    specimen = specimens(name)
    options = {"type": "Q4_0", "pure": True, "calibration": specimen.statistics}
    specimen.assert_quiet(files.quantize(specimen.theirs, tmp_path / "model.gguf", **options))


def test_a_restored_folder_prepares_images_as_the_original_does(specimens, tmp_path):
    from transformers import Qwen2VLImageProcessorPil

    specimen = specimens("qwen3vl")
    files.dequantize(specimen.exact, f"{tmp_path}/back/")
    image = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)
    original, back = (
        Qwen2VLImageProcessorPil.from_pretrained(folder)(images=image)["pixel_values"]
        for folder in (specimen.folder, tmp_path / "back")
    )
    np.testing.assert_allclose(back, original, atol=1e-6)
