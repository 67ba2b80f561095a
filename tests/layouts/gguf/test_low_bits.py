"""Whole files of the IQ mixes, and the budgets that choose among their types."""

import numpy as np
import pytest

import qtool
from tests.support import llama_cpp
from tests.support.calibrated_models import write_legacy_imatrix, write_statistics
from tests.support.container_files import write_gguf
from tests.support.helpers import refused, run
from tests.support.model_folders import File, config_of, tensors_of, write_model

gguf = pytest.importorskip("gguf")

MIXES = (
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S"),
    *("IQ2_M", "IQ3_XXS", "IQ3_XS", "IQ3_S", "IQ3_M"),
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("model"), config_of("llama", 256, 1)
    weights = {name: values.astype(np.float32) for name, values in tensors_of(config).items()}
    statistics = write_statistics(tmp_path_factory.mktemp("stats") / "stats.safetensors", weights)
    return write_model(folder, config), statistics


def file_type(path):
    field = gguf.GGUFReader(path).fields["general.file_type"]
    return gguf.LlamaFileType(field.contents()).name.removeprefix("MOSTLY_")


@pytest.mark.parametrize(
    "options",
    [
        ["--type", "IQ2_M"],
        ["--type", "IQ3_XS"],
        ["--rules", {"*ffn_up*": {"type": "IQ1_S"}}],
        ["--max-bits", 3, "--choose-from", "IQ2_S,Q4_K"],
    ],
    ids=str,
)
def test_what_needs_an_imatrix_in_llama_cpp_needs_calibration(model, options, tmp_path):
    assert "give --calibration" in refused("quantize", model[0], tmp_path / "out.gguf", *options)


def test_an_imatrix_is_not_blamed_for_lacking_the_head_and_the_embedding(model, tmp_path):
    plan = qtool.files.quantize(model[0], tmp_path / "out.gguf", dry_run=True)
    layers = [t for t in plan.tensors if t.name.startswith("blk.") and len(t.shape) == 2]
    means = {tensor.name: np.ones(tensor.shape[1], np.float32) for tensor in layers}

    def complaints():
        imatrix = write_legacy_imatrix(tmp_path / "imatrix.dat", means)
        result = qtool.files.quantize(model[0], tmp_path / "out.gguf", calibration=imatrix)
        return [note.message for note in result.notes if note.code == "no_statistics"]

    assert not complaints()
    del means["blk.0.ffn_up.weight"]
    assert "1 tensor or expert, quantized plainly: 'blk.0.ffn_up.weight'" in complaints()[0]


def test_without_statistics_a_budget_and_iq3_s_use_only_the_other_types(model, tmp_path):
    for options in (["--type", "IQ3_S"], ["--max-bits", 3]):
        run("quantize", model[0], tmp_path / "out.gguf", *options)
        types = set(File(tmp_path / "out.gguf").types.values())
        assert {type for type in types if type.startswith(("IQ1", "IQ2", "IQ3"))} <= {"IQ3_S"}


def test_a_budget_goes_below_two_bits_and_is_named_after_its_main_type(model, tmp_path):
    folder, statistics = model
    path = tmp_path / "out.gguf"
    result = qtool.files.quantize(folder, path, max_bits=1.9, calibration=statistics)
    types = {tensor.type for tensor in result.tensors}
    main = max(
        types, key=lambda own: sum(np.prod(t.shape) for t in result.tensors if t.type == own)
    )
    assert file_type(path) == main and main.startswith(("IQ1", "IQ2"))


def test_a_dense_model_is_not_called_a_mixture(model, tmp_path):
    rules = {"*ffn_*.weight": {"type": "MXFP4"}}
    run("quantize", model[0], tmp_path / "out.gguf", "--max-bits", 4.5, "--rules", rules)
    assert "MOE" not in file_type(tmp_path / "out.gguf")


@pytest.mark.parametrize("type", ["IQ1_S", "IQ3_XXS"])
@pytest.mark.parametrize("damage", ["none", "zeros", "shifted rows", "random bytes"])
def test_compare_is_quiet_and_still_finds_damage(model, type, damage, tmp_path):
    (folder, statistics), path, name = model, tmp_path / "out.gguf", "blk.0.ffn_up.weight"
    qtool.files.quantize(folder, path, rules={name: {"type": type}}, calibration=statistics)
    rows = next(t.data for t in gguf.GGUFReader(path, "r+").tensors if t.name == name)
    if damage == "zeros":
        rows[40:44] = 0
    elif damage == "shifted rows":
        rows[:] = np.roll(rows, 1, 0)
    elif damage == "random bytes":
        rows[100:116, 2:] = np.random.default_rng(0).integers(256, size=rows[100:116, 2:].shape)
    result = qtool.files.compare(folder, path)
    failed = [tensor.name for tensor in result.tensors if tensor.findings]
    assert len(failed) == (damage != "none") and result.ok == (damage == "none")


def test_compare_is_quiet_on_the_neighbours_of_a_massive_input(tmp_path):
    rng = np.random.default_rng(0)
    weights, means = rng.normal(0, 0.02, (256, 2048)).astype("f4"), np.ones(2048, "f4")
    weights[:, 100] *= 8
    means[100] = 1e6
    name, out = "blk.0.ffn_down.weight", tmp_path / "out.gguf"
    source = write_gguf(tmp_path / "float.gguf", {name: weights})[0]
    imatrix = write_legacy_imatrix(tmp_path / "imatrix.dat", {name: means})
    qtool.files.quantize(source, out, type="IQ2_XS", pure=True, calibration=imatrix)
    errors = np.square(File(out).values(name) - weights).sum(0)
    assert errors[101] > np.square(weights[:, 101]).sum()
    assert qtool.files.compare(source, out).ok


@pytest.mark.peers
@pytest.mark.parametrize("mix", MIXES)
def test_llama_cpp_computes_with_the_values_that_qtool_meant(model, mix, tmp_path):
    (folder, statistics), path, floats = model, tmp_path / "out.gguf", tmp_path / "floats.gguf"
    qtool.files.quantize(folder, path, type=mix, calibration=statistics)
    assert file_type(path) == mix and qtool.files.compare(folder, path).ok
    qtool.files.dequantize(path, floats, dtype="float32")
    ours, meant = (llama_cpp.predictions(each, "the 12 then").logits for each in (path, floats))
    assert np.square(ours - meant).mean() < 0.01 * meant.var()
