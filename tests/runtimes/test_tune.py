"""`quantize --tune` gives an ordinary file of the same types, which is closer to the model."""

import numpy as np
import pytest

import qtool
from tests.support import torch_models
from tests.support.helpers import refused, run

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]

FEW = {"tokens": 1024, "threads": 1}
Q4_0 = {"type": "Q4_0", "pure": True}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}


def with_and_without(model, name, text, **options):
    """The results of tuning, and of calibrating alone, and then the KL of each."""
    stats, folder = model.with_name("stats.safetensors"), model.parent
    if not stats.exists():
        qtool.files.calibrate(model, stats, text=text, **FEW)
    paths = folder / f"tuned-{name}", folder / f"calibrated-{name}"
    options |= {"calibration": stats}
    tuned = qtool.files.quantize(model, paths[0], tune=True, text=text, **options | FEW)
    calibrated = qtool.files.quantize(model, paths[1], **options)
    assert [(t.name, t.type, t.bytes) for t in tuned.tensors] == [
        (t.name, t.type, t.bytes) for t in calibrated.tensors
    ]
    scores = qtool.files.evaluate(model, paths, text=text, **FEW)
    return tuned, *(each.kl for each in scores.candidates)


@pytest.mark.parametrize(
    ("kind", "name", "options", "matrices"),
    [
        ("llama", "m.gguf", Q4_0, 15),  # rows in another order
        ("llama", "m", {"layout": "compressed-tensors", "type": "int4", "group_size": 32}, 14),
        ("gpt2", "m.gguf", Q4_0, 8),  # transposed, with biases and a tied head
        ("gpt2", "m.safetensors", {"type": "uint3", "group_size": 32}, 8),
        ("gpt_neox", "m.safetensors", {"type": "nvfp4"}, 9),
        ("gemma2", "m.safetensors", {"type": "nf4"}, 14),
        ("mixtral", "m.gguf", Q4_0, 33),  # separate experts, stacked by both sides
        ("gpt_oss", "m.safetensors", {"type": "int4", "group_size": 32}, 27),  # transposed stacks
    ],
)
def test_it_beats_calibration_alone(kind, name, options, matrices, text, tmp_path):
    model = torch_models.make(tmp_path / "model", kind)
    result, tuned, calibrated = with_and_without(model, name, text, **options)
    assert result.summary.tuned == matrices
    assert tuned < 0.95 * calibrated


@pytest.mark.parametrize("name", ["m.gguf", "m.safetensors"])
def test_a_tuned_file_says_so_and_keeps_to_its_budget(name, text, tmp_path):
    model, path = torch_models.make(tmp_path / "model"), tmp_path / name
    options = {"tune": True, "text": text, "max_bits": 5} | FEW
    size = qtool.files.quantize(model, path, **options).summary.bytes
    qtool.files.quantize(model, path, **options | {"max_bits": None, "max_size": size - 1})
    assert path.stat().st_size < size
    assert qtool.files.inspect(path).metadata["quantize.tuned"] == "true"


def test_wide_types_lose_nothing_by_it(text, tmp_path):
    """Any slip in the refit would show against errors as small as these."""
    model = torch_models.make(tmp_path / "model", "gpt2")
    for type in ("int8", "fp8", "int16"):
        _, tuned, calibrated = with_and_without(model, f"{type}.safetensors", text, type=type)
        assert tuned < max(1.1 * calibrated, 1e-7)


@pytest.mark.parametrize("type", ["IQ2_XS", "Q4_K_M"])
def test_an_expert_that_no_token_reaches(type, text, tmp_path):
    options = WIDE | {"num_experts_per_tok": 3, "change": torch_models.idle_expert}
    model = torch_models.make(tmp_path / "model", "mixtral", **options)
    result, tuned, calibrated = with_and_without(model, "m.gguf", text, type=type)
    assert "weight[3]" in result.notes[-1].message and tuned < 1.05 * calibrated
    ours, theirs = (
        np.array(qtool.load(tmp_path / f"{name}-m.gguf")["blk.0.ffn_down_exps.weight"])
        for name in ("tuned", "calibrated")
    )
    assert [np.array_equal(a, b) for a, b in zip(ours, theirs, strict=True)] == [0, 0, 0, 1]


def test_one_command_calibrates_chooses_and_tunes(text, tmp_path):
    model, stats = torch_models.make(tmp_path / "model"), tmp_path / "stats.safetensors"
    inputs = "--text", text, "--tokens=256", "--threads=1"
    run("calibrate", model, stats, *inputs)
    paths = [tmp_path / "one.gguf", tmp_path / "two.gguf"]
    said = run("quantize", model, paths[0], "--max-bits=5", "--tune", *inputs).out
    run("quantize", model, paths[1], "--max-bits=5", "--tune", "--calibration", stats, *inputs)
    assert "and tuned" in said and paths[0].read_bytes() == paths[1].read_bytes()
    assert qtool.files.compare(model, paths[0]).ok
    assert "Hugging Face folder" in refused("quantize", paths[0], tmp_path / "x.gguf", "--tune")
    assert "is for --tune" in refused("quantize", model, tmp_path / "x.gguf", "--text", text)


@pytest.mark.parametrize("options", [["--type=Q4_0"], ["--max-bits=5"]])
def test_a_bad_destination_is_refused_before_the_model_runs(options, text, tmp_path, monkeypatch):
    model = torch_models.make(tmp_path / "model")
    monkeypatch.delattr("qtool.runtimes.measuring.summary.measure")
    (path := tmp_path / "model.gguf").write_bytes((model / "model.safetensors").read_bytes())
    assert "safetensors" in refused("quantize", model, path, "--tune", "--text", text, *options)
    run("quantize", model, tmp_path / "new.gguf", "--tune", "--dry-run")
    assert "--max-size" in refused(
        "quantize", model, tmp_path / "new.gguf", "--tune", "--max-size=1kB"
    )
