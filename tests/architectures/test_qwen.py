"""What the Qwen families need beyond the tests of every architecture."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from qtool import QtoolError, files
from tests.architectures.families import CASES
from tests.architectures.specimen import Specimen, findings_in, projector_of
from tests.support import judging, llama_cpp
from tests.support.model_folders import edit_tensors

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]

BY_NAME = {case.name: case for case in CASES}


def messages(result):
    return [(finding["severity"], finding["message"]) for finding in findings_in(result)]


def without(pattern):
    return lambda tensors: {name: t for name, t in tensors.items() if pattern not in name}


@pytest.fixture
def drafting(specimens, tmp_path):
    """A Qwen3.5 of three layers and a draft layer."""
    return shutil.copytree(specimens("qwen35").folder, tmp_path / "model")


def test_a_draft_layer_is_kept_and_comes_back(drafting, tmp_path):
    files.convert(drafting, path := tmp_path / "model.gguf")
    keys = files.inspect(path).metadata
    assert (keys["qwen35.block_count"], keys["qwen35.nextn_predict_layers"]) == (4, 1)
    files.dequantize(path, f"{tmp_path}/back/")
    config = json.loads((tmp_path / "back" / "config.json").read_text())
    assert (config["num_hidden_layers"], config["mtp_num_hidden_layers"]) == (3, 1)
    assert "mtp.fc.weight" in [tensor.name for tensor in files.inspect(tmp_path / "back").tensors]


@pytest.mark.parametrize("absent", ["mtp.", "mtp.fc."])
def test_a_draft_layer_that_the_weights_lack_is_a_note(drafting, absent, tmp_path):
    files.convert(drafting, whole := tmp_path / "whole.gguf")
    edit_tensors(drafting, without(absent))
    found = messages(files.convert(drafting, path := tmp_path / "model.gguf"))
    assert {severity for severity, _ in found} == {"note"}
    assert any("declares 1 draft layer" in message for _, message in found)
    keys = files.inspect(path).metadata
    assert keys["qwen35.block_count"] == 3 and "qwen35.nextn_predict_layers" not in keys
    assert files.check(drafting) and files.check(path)
    assert files.compare(drafting, path, min_sqnr=100)
    assert files.compare(drafting, whole, min_sqnr=100)


def test_a_layer_beyond_the_config_is_not_taken_for_a_draft(drafting, tmp_path):
    extra = {"model.layers.3.input_layernorm.weight": np.ones(64, np.float32)}
    edit_tensors(drafting, lambda tensors: tensors | extra)
    with pytest.raises(QtoolError, match=r"layers\.3.*has no place"):
        files.convert(drafting, tmp_path / "model.gguf")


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
