"""A folder's statistics serve a GGUF file of an architecture that qtool does not know."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import qtool
from qtool.calibration.loading import Calibration
from qtool.commands.run import Run
from tests.support.helpers import refused

RANDOM = np.random.default_rng(0)
SHAPES = {"q": (64, 32), "k": (32, 32), "v": (32, 32), "fused": (96, 32), "out": (32, 64)}
SHAPES |= {f"experts.{n}.up": (48, 32) for n in range(3)}
WEIGHTS = {name: RANDOM.normal(size=shape).astype("f4") for name, shape in SHAPES.items()}
ROPE_ORDER = np.arange(64).reshape(2, 2, 16).swapaxes(1, 2).ravel()
ROW_CORRELATIONS = np.corrcoef(RANDOM.normal(size=(64, 80)))


def write_statistics(path):
    """Each matrix's moments are its number, and its sensitivities count its rows."""
    arrays, entries = {}, {}
    for number, (name, weight) in enumerate(WEIGHTS.items(), 1):
        if name != "experts.1.up":
            entries[key := f"net.blocks.0.{name}.weight"] = {}
            arrays[f"{key}.moments"] = np.full(weight.shape[1], number, "f4")
            arrays[f"{key}.sensitivity"] = np.arange(len(weight), dtype="f4")
            arrays[f"{key}.column_squares"] = (weight**2).sum(0)
    query = "net.blocks.0.q.weight"
    arrays[f"{query}.row_squares"] = (WEIGHTS["q"] ** 2).sum(1)
    arrays[f"{query}.row_correlations"] = ROW_CORRELATIONS[np.triu_indices(64, 1)].astype("f2")
    save_file(arrays, path, {"qtool.statistics": json.dumps({"version": 1, "tensors": entries})})
    return path


def write_gguf(path, tensors):
    writer = pytest.importorskip("gguf").GGUFWriter(path, "novel")
    for name, values in tensors.items():
        writer.add_tensor(f"blk.0.{name}.weight", values.astype("f2"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_matrices_are_recognised_however_their_rows_were_moved(tmp_path):
    tensors = {
        "attn_q": WEIGHTS["q"][ROPE_ORDER],
        "attn_kv": np.concatenate([WEIGHTS["k"], WEIGHTS["v"]]),
        "ffn_gate": WEIGHTS["fused"][::2],
        "ffn_up": WEIGHTS["fused"][1::2],
        "attn_output": WEIGHTS["out"],
        "ffn_up_exps": np.stack([WEIGHTS[f"experts.{n}.up"] for n in range(3)]),
        "other": WEIGHTS["out"] * 1.01,
    }
    stats = write_statistics(tmp_path / "stats.safetensors")
    with Run() as job:
        source = job.open(write_gguf(tmp_path / "model.gguf", tensors))
        found = Calibration(job.sources, job.notes, stats, source, source.tensors).moments
        numbers = {n.split(".")[2]: m.diagonal.load()[..., 0].tolist() for n, m in found.items()}
        assert numbers == dict(zip(tensors, [1, 2, 4, 4, 5, [6, 0, 8]], strict=False))
        query = found["blk.0.attn_q.weight"]
        np.testing.assert_array_equal(query.sensitivity.load(), ROPE_ORDER)
        expected = ROW_CORRELATIONS[np.ix_(ROPE_ORDER, ROPE_ORDER)]
        np.testing.assert_allclose(query.row_correlation.load()[0, :64, :64], expected, atol=1e-3)
        assert set(found["blk.0.ffn_up.weight"].sensitivity.load()) == {47.5}
    result = qtool.files.quantize(
        tmp_path / "model.gguf", tmp_path / "out.gguf", type="Q4_0", calibration=stats
    )
    assert any(
        "plainly: 'blk.0.ffn_up_exps.weight[1]', 'blk.0.other" in n.message for n in result.notes
    )


def test_another_models_file_is_refused(tmp_path):
    model = write_gguf(tmp_path / "model.gguf", {"attn_q": RANDOM.normal(size=(64, 32))})
    stats = write_statistics(tmp_path / "stats.safetensors")
    said = refused("quantize", model, tmp_path / "out.gguf", "--type=Q4_0", "--calibration", stats)
    assert "has the weights that were measured" in said
