"""A cluster gives the result and the page that a local run does."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

from qtool import files
from tests.support.calibrated_models import llama, weight, write_statistics
from tests.support.dask_cluster import Cluster
from tests.support.helpers import corpus_cases, run, write_safetensors
from tests.support.plain_quantization import causes, quantized

GATE, UP, KEY, OTHER = (
    weight(0, "mlp.gate_proj"),
    weight(0, "mlp.up_proj"),
    weight(0, "self_attn.k_proj"),
    weight(1, "self_attn.k_proj"),
)


@pytest.fixture
def job(tmp_path):
    """Sides and statistics. B has faults that show only against tensors in other batches."""
    a = {name: w.astype(np.float32) for name, w in llama(tmp_path / "a").items()}
    b = a | {GATE: a[UP], UP: a[GATE], KEY: np.concatenate([a[KEY][:-8], a[OTHER][-8:]])}
    b = {name: quantized(w, 8, (1, 0)).values if w.ndim > 1 else w for name, w in b.items()}
    statistics = write_statistics(tmp_path / "stats.safetensors", a)
    return tmp_path / "a", write_safetensors(tmp_path / "b.safetensors", b), statistics


def test_other_processes(job, tmp_path):
    *sides, statistics = job
    pages = tmp_path / "here.html", tmp_path / "there.html"
    here = files.compare(*sides, calibration=statistics, html=pages[0])
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert files.compare(*sides, calibration=statistics, html=pages[1], cluster=pool) == here
    assert pages[0].read_bytes() == pages[1].read_bytes()
    found = {entry.name: causes(entry) for entry in here.tensors if not entry.ok}
    assert found == {GATE: ["wrong_tensor"], UP: ["wrong_tensor"], KEY: ["wrong_values"]}
    assert OTHER in here.tensors[KEY].findings[0].message and here.summary.predicted_kl > 0


@pytest.mark.slow
def test_dask(job, tmp_path):
    pytest.importorskip("distributed")
    command = ["compare", *job[:2], "--calibration", job[2], "--json", "--html"]
    pages = tmp_path / "here.html", tmp_path / "there.html"
    here = run(*command, pages[0], status=1).json
    with Cluster(tmp_path / "cluster") as cluster:
        address = cluster.add_workers(2).address
        assert run(*command, pages[1], "--cluster", address, status=1).json == here
    assert pages[0].read_bytes() == pages[1].read_bytes()


@pytest.mark.parametrize("case", corpus_cases("layouts")[::4])
def test_published_layouts(case):
    sides = case["root"] / case["expected"], case["root"] / case["input"]
    with ThreadPoolExecutor(1) as workers:
        assert files.compare(*sides, cluster=workers) == files.compare(*sides)
