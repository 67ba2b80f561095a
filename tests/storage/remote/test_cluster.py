"""A real Dask cluster whose workers read and write a real S3 server."""

import pytest

from tests.support.calibrated_models import write_statistics
from tests.support.dask_cluster import Cluster
from tests.support.helpers import run
from tests.support.model_folders import config_of, tensors_of, write_model
from tests.support.object_stores import files_of

pytest.importorskip("distributed")
pytest.importorskip("gguf")
pytestmark = pytest.mark.slow


def test_bytes_and_reports_on_s3_are_those_of_a_local_run(weed, tmp_path, out):
    """The workers are started after `weed`, and so have its endpoint and credentials."""
    config = config_of("llama", width=256)
    weights = tensors_of(config)
    write_model(tmp_path / "in" / "model", config, weights)
    write_statistics(tmp_path / "in" / "stats.safetensors", weights)
    bucket = weed.upload(tmp_path / "in", "in")
    here, there = {"i": tmp_path / "in", "o": out}, {"i": bucket, "o": f"{weed.url}/out"}
    (out / "split").mkdir()
    budget = "--calibration {i}/stats.safetensors --max-size 900kB"
    jobs = [
        "quantize {i}/model {o}/plain/ --layout qtool --max-shard-size 400kB",
        "quantize {i}/model {o}/budget/ --layout qtool --max-shard-size 300kB " + budget,
        "quantize {i}/model {o}/split/plain.gguf --type Q4_K_M --max-shard-size 300kB",
        "quantize {i}/model {o}/split/budget.gguf --max-shard-size 300kB " + budget,
        "dequantize {o}/budget {o}/decoded/",
        "convert {o}/plain {o}/converted/ --max-shard-size 500kB",
        "compare {i}/model {o}/budget",
        "check {o}/plain",
    ]
    with Cluster(tmp_path / "cluster") as cluster:
        cluster.add_workers(2)
        for job in jobs:
            local = run(*(word.format(**here) for word in job.split()), "--json")
            words = [word.format(**there) for word in job.split()]
            spread = run(*words, "--json", "--cluster", cluster.address)
            report = spread.out.replace(there["i"], str(here["i"])).replace(there["o"], str(out))
            assert report == local.out, job
    written = files_of(out)
    assert weed.under("out") == written
    for start in ("plain/model-", "budget/model-", "split/plain-", "split/budget-"):
        assert sum(name.startswith(start) for name in written) > 2
