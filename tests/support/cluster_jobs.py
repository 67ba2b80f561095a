"""Calibrated jobs, which any cluster must do as a local run does."""

import pytest

from qtool import files
from tests.support.calibrated_models import write_statistics
from tests.support.model_folders import config_of, tensors_of, write_model
from tests.support.small_checkpoints import snapshot

calibrated_jobs = pytest.mark.parametrize(
    ("name", "options"),
    [
        ("m.gguf", {"type": "Q4_K_M"}),
        ("m.gguf", {"max_bits": 5}),
        ("m", {"layout": "compressed-tensors", "type": "int4"}),
        ("m", {"layout": "qtool", "max_size": "600kB"}),
    ],
    ids=["a mix", "a GGUF budget", "int4", "a budget"],
)


def assert_calibrated_as_local(cluster, folder, name, options):
    pytest.importorskip("gguf")
    config = config_of("llama", 256, 2)
    weights = tensors_of(config)
    model = write_model(folder / "model", config, weights)
    statistics = write_statistics(folder / "stats.safetensors", weights)
    options = options | {"calibration": statistics, "max_shard_size": "200kB"}
    results = []
    for place, workers in ((folder / "local", None), (folder / "spread", cluster)):
        place.mkdir()
        results.append(files.quantize(model, place / name, cluster=workers, **options))
    assert results[0] == results[1] and results[0].summary.files > 2
    assert snapshot(folder / "spread") == snapshot(folder / "local")
