"""Draft layers go into a GGUF file as far as the weights hold them."""

import json

import numpy as np
import pytest

from qtool import QtoolError, files
from tests.architectures.building import write_implied_model
from tests.architectures.families import CASES
from tests.architectures.specimen import findings_in
from tests.support.model_folders import edit_tensors


def messages(result):
    return [(finding["severity"], finding["message"]) for finding in findings_in(result)]


def without(pattern):
    return lambda tensors: {name: t for name, t in tensors.items() if pattern not in name}


@pytest.fixture
def drafting(tmp_path):
    """A Qwen3.5 of three layers and a draft layer."""
    write_implied_model(next(case for case in CASES if case.name == "qwen35"), tmp_path / "model")
    return tmp_path / "model"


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
