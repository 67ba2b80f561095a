"""What a destination's name stands for, and what is said of the result."""

import os

import pytest

from tests.support.helpers import refused, run
from tests.support.small_checkpoints import float_model, write_json


@pytest.mark.parametrize(
    "name", ["x.pth", "pytorch_model.bin", "X.PT", "x.ckpt", "x.zip", "x.onnx"]
)
def test_a_name_like_a_files_never_becomes_a_folder(tmp_path, name):
    model = float_model(tmp_path / "model")
    assert "does not write" in refused("convert", model, tmp_path / name)
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize("name", ["llama.gguf/", "x.pth/", "Qwen2.5-0.5B", "model.int4"])
def test_other_names_are_folders(tmp_path, name):
    run("convert", float_model(tmp_path / "model"), f"{tmp_path}/{name}")
    assert (tmp_path / name / "model.safetensors.index.json").is_file()


@pytest.mark.parametrize("dry_run", [[], ["--dry-run"]])
def test_the_total_size_has_the_side_files(tmp_path, dry_run):
    model = float_model(tmp_path / "model")
    write_json(model / "tokenizer.json", {"words": "x" * 5000})
    summary = run("convert", model, tmp_path / "a", "--json", *dry_run).json["summary"]
    run("convert", model, out := tmp_path / "b")
    assert summary["total_bytes"] == sum(path.stat().st_size for path in out.iterdir())
    assert summary["bytes"] == sum(path.stat().st_size for path in out.glob("*.safetensors"))


def test_quiet_does_not_hide_what_is_left_behind(tmp_path):
    model = float_model(tmp_path / "model")
    (model / "adapter.gguf").write_bytes(b"GGUF")
    assert "adapter.gguf" in run("convert", model, tmp_path / "out", "-q").err


def test_a_flag_of_another_layout_is_refused(tmp_path):
    model = float_model(tmp_path / "model")
    assert "--pure does not apply" in refused("quantize", model, tmp_path / "q", "--pure")
