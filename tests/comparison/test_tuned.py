"""A tuned matrix may be a little larger or smaller than its source. Its file says so."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import qtool
from tests.support.model_folders import config_of, write_model

WEIGHT = np.random.default_rng(0).standard_normal((128, 256)).astype(np.float32)
TUNED = {"quantize.tuned": "true"}


def causes(folder, values, metadata, through=()):
    """Of B against `WEIGHT`, once B has been quantized to each file of `through` in turn."""
    path = folder / "b.safetensors"
    save_file({"w": values}, path, metadata)
    for name in through:
        qtool.files.quantize(path, path := folder / name)
    (entry,) = qtool.compare({"w": WEIGHT}, path).tensors
    return [finding.code for finding in entry.findings]


@pytest.mark.parametrize("factor", [0.85, 1.08])
@pytest.mark.parametrize("through", [(), ("int8.safetensors",)])
def test_a_slight_factor_is_a_fault_only_without_tuning(factor, through, tmp_path):
    values = WEIGHT * np.float32(factor)
    assert causes(tmp_path, values, None, through) == ["wrong_scale"]
    assert causes(tmp_path, values, TUNED, through) == []


def test_other_faults_are_still_found(tmp_path):
    assert causes(tmp_path, WEIGHT * 1.5, TUNED) == ["wrong_scale"]
    damaged = WEIGHT.copy()
    damaged[8:12] = np.random.default_rng(1).standard_normal((4, 256))
    assert causes(tmp_path, damaged, TUNED) == ["wrong_values"]


def test_the_mark_goes_into_gguf_and_comes_back(tmp_path):
    pytest.importorskip("gguf")
    folder = write_model(tmp_path / "model", config_of("llama", 256, 1))
    first, second, back = (tmp_path / name for name in ("a.gguf", "b.gguf", "back"))
    qtool.files.quantize(folder, first, set="quantize.tuned=string:true")
    qtool.files.dequantize(first, second)
    qtool.files.dequantize(second, f"{back}/")
    qtool.files.convert(back, first)
    for path in (second, back, first):
        assert qtool.files.inspect(path).metadata["quantize.tuned"] == "true"
