"""Statistics and imatrices reach the right tensors under any name, and no other model's."""

import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

import qtool
from qtool.calibration.loading import Calibration
from qtool.commands.run import Run
from tests.support import calibrated_models as models
from tests.support.calibrated_models import EMBEDDING, FIXTURE, weight
from tests.support.helpers import read_safetensors, refused, run
from tests.support.model_folders import edit_json

DOWN, QUERY = weight(0, "mlp.down_proj"), weight(0, "self_attn.q_proj")
ARGUMENTS = "quantize", "model", "out.safetensors", "--type=int4", "--calibration=stats.safetensors"


def moments_of(source, path):
    with Run() as job:
        checkpoint = job.open(source)
        return Calibration(job.sources, job.notes, path, checkpoint, checkpoint.tensors).moments


def decoded(name, path="out.safetensors"):
    return qtool.dequantize(qtool.load(path)[name], "float32")


def test_calibrated_errors_cost_less(weights):
    means = {"blk.0.ffn_down.weight": models.second_moments(288).diagonal().astype("f4")}
    costs = []
    for calibration in (
        None,
        models.write_legacy_imatrix(Path("a.dat"), means),
        "stats.safetensors",
    ):
        qtool.files.quantize("model", "out.safetensors", type="int4", calibration=calibration)
        costs.append(models.cost(weights[DOWN], decoded(DOWN)))
    assert costs[0] > 1.05 * costs[1] > 1.5 * costs[2]


def test_triangles_are_read_as_the_manual_says(weights):
    own = moments_of("model", "stats.safetensors")[DOWN]
    assert len(pickle.dumps(own)) < 3000
    roots, spans = np.sqrt(own.diagonal.load()), own.correlation.load()
    expected = models.second_moments(288) / np.outer(roots, roots)
    np.testing.assert_allclose(spans[0], expected[:256, :256], atol=1e-3)
    np.testing.assert_allclose(spans[1, :32, :32], expected[256:, 256:], atol=1e-3)


def test_version_1_keeps_its_meaning():
    """Two programs measured the same model on the same text."""
    pytest.importorskip("gguf")
    ours = moments_of(FIXTURE / "model", FIXTURE / "stats.safetensors")
    assert len(ours) == 8 and ours[DOWN].correlation.shape == (2, 256, 256)
    assert np.linalg.eigvalsh(ours[DOWN].correlation.load()).min() > -0.01
    for name in ("imatrix.gguf", "imatrix.dat"):
        theirs = moments_of(FIXTURE / "model", FIXTURE / name)
        assert theirs.keys() == ours.keys() - {EMBEDDING}
        for key, moments in theirs.items():
            np.testing.assert_allclose(moments.diagonal.load(), ours[key].diagonal.load(), 0.03)


@pytest.mark.parametrize("name", ["stats.safetensors", "imatrix.gguf"])
def test_a_gguf_source_is_calibrated_as_its_folder_is(name, tmp_path):
    pytest.importorskip("gguf")
    run("convert", FIXTURE / "model", tmp_path / "float.gguf")
    options = {"type": "Q4_0", "calibration": FIXTURE / name}
    qtool.files.quantize(FIXTURE / "model", tmp_path / "a.gguf", **options)
    qtool.files.quantize(tmp_path / "float.gguf", tmp_path / "b.gguf", **options)
    qtool.files.quantize(tmp_path / "float.gguf", tmp_path / "plain.gguf", type="Q4_0")
    a, b, plain = (
        qtool.load(tmp_path / f"{n}.gguf")["blk.0.attn_q.weight"] for n in ("a", "b", "plain")
    )
    assert np.array_equal(a, b) and not np.array_equal(a, plain)


def test_sensitivities_follow_llama_cpps_order_of_rows(tmp_path):
    pytest.importorskip("gguf")
    run("convert", FIXTURE / "model", tmp_path / "float.gguf")
    moved = moments_of(tmp_path / "float.gguf", FIXTURE / "stats.safetensors")
    stored = read_safetensors(FIXTURE / "stats.safetensors")[f"{QUERY}.sensitivity"]
    expected = stored.reshape(2, 2, -1).swapaxes(1, 2).ravel()
    np.testing.assert_array_equal(moved["blk.0.attn_q.weight"].sensitivity.load(), expected)


def test_an_imatrix_is_cut_into_experts(tmp_path):
    modules = {f"block_sparse_moe.experts.{n}.w1": (32, 64) for n in range(3)}
    models.llama(tmp_path, layers=1, modules=modules)
    mixtral = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
    sizes = {"num_local_experts": 3, "intermediate_size": 32, "hidden_size": 64}
    edit_json(tmp_path / "config.json", **mixtral, **sizes)
    means = {"blk.0.ffn_gate_exps.weight": np.repeat(np.float32([1, 0, 3]), 64)}
    found = moments_of(tmp_path, models.write_legacy_imatrix(tmp_path / "a.dat", means))
    assert {name: own.diagonal.load().mean() for name, own in found.items()} == {
        weight(0, "block_sparse_moe.experts.0.w1"): 1,
        weight(0, "block_sparse_moe.experts.2.w1"): 3,
    }


@pytest.mark.parametrize(
    ("other", "complaint"),
    [
        ({"seed": 1}, "the weights are not"),
        ({"layers": 3}, "has nothing like 'model.layers.2"),
        ({"modules": {"mlp.down_proj": (64, 256)}}, "[256] do not fit shape [64, 288]"),
    ],
)
def test_another_models_statistics_are_refused(other, complaint, weights):
    models.write_statistics("stats.safetensors", models.llama(Path("other"), **other))
    assert complaint in refused(*ARGUMENTS) and not Path("out.safetensors").exists()


def test_a_fine_tuned_or_quantized_model_is_the_same_model(weights):
    run("quantize", "model", "int3.safetensors", "--type=int3")
    run("quantize", "int3.safetensors", *ARGUMENTS[2:])
    run("quantize", f"model::{DOWN}", *ARGUMENTS[2:])


@pytest.mark.parametrize("part", ["moments", "sensitivity", "correlations"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -2])
def test_impossible_values_are_refused(part, value, weights):
    key = f"{DOWN}.{part}"
    spoiled = read_safetensors("stats.safetensors")[key].copy()
    spoiled[-1] = value
    models.write_statistics("stats.safetensors", weights, arrays={key: spoiled})
    assert "calibrate again" in refused(*ARGUMENTS) and not Path("out.safetensors").exists()


@pytest.mark.parametrize("value", [1, -1])
def test_singular_correlations_do_no_harm(value, weights):
    arrays = {f"{QUERY}.correlations": np.full(64 * 63 // 2, value, "f2")}
    models.write_statistics("stats.safetensors", weights, arrays=arrays)
    run(*ARGUMENTS)
    assert np.std(decoded(QUERY) - weights[QUERY]) < 0.2 * weights[QUERY].std()


def test_a_tensor_without_statistics_is_quantized_plainly(weights):
    known = {name: own for name, own in weights.items() if name != DOWN}
    arrays = {f"{QUERY}.moments": np.zeros(64, "f4")}
    models.write_statistics("stats.safetensors", known, arrays=arrays)
    assert f"plainly: '{QUERY}', '{DOWN}'" in run(*ARGUMENTS).err
    run("quantize", "model", "plain.safetensors", "--type=int4")
    for name in (QUERY, DOWN):
        np.testing.assert_array_equal(decoded(name), decoded(name, "plain.safetensors"))


@pytest.mark.parametrize(
    ("header", "complaint"),
    [
        ({"version": 2}, "upgrade qtool"),
        ({"tensors": []}, "must list `tensors`"),
        ({"tensors": {"absent": {}}}, "lack the float array"),
        ({"tensors": {DOWN: {"correlations": f"{QUERY}.correlations"}}}, "disagree"),
        ({"tensors": {DOWN: {"sample": ["text"]}}}, "list of numbers"),
    ],
)
def test_damaged_headers(header, complaint, weights):
    models.write_statistics("stats.safetensors", weights, **header)
    assert complaint in refused(*ARGUMENTS)


def test_files_that_are_something_else(weights):
    Path("text.txt").write_text("Some text to calibrate on.")
    Path("cut.dat").write_bytes((FIXTURE / "imatrix.dat").read_bytes()[:700])
    complaints = {"text.txt": "neither", "model/model.safetensors": "neither", "model": "folder"}
    for path, complaint in (complaints | {"cut.dat": "download it again"}).items():
        assert complaint in refused(*ARGUMENTS[:-1], "--calibration", path)
    assert "source" in refused("quantize", "model", "stats.safetensors", *ARGUMENTS[3:])


@pytest.mark.parametrize(
    "command", [("evaluate", "model", "model"), ("calibrate", "model", "new.safetensors")]
)
def test_what_running_a_model_needs(command, weights, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    complaints = {b"": "empty", b"caf\xe9 au lait": "not UTF-8 text", b"words": "'.[models]'"}
    for data, complaint in complaints.items():
        Path("text.txt").write_bytes(data)
        assert complaint in refused(*command, "--text=text.txt")
