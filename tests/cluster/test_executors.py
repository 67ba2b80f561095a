"""`cluster=` with the standard library's executors, and what is refused before any connection."""

import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import qtool
from qtool import files
from tests.support.cluster_jobs import assert_calibrated_as_local, calibrated_jobs
from tests.support.helpers import ROOT, SAMPLES, corpus_cases, refused, write_safetensors
from tests.support.small_checkpoints import float_model, shard_name, snapshot


class Recording(ThreadPoolExecutor):
    """Notes the size of all that is sent and returned, and does each job `times` at once."""

    def __init__(self, times=1):
        super().__init__(2)
        self.times, self.sizes = times, []

    def submit(self, function, *arguments):
        def work():
            with ThreadPoolExecutor() as rivals:
                results = [rivals.submit(function, *arguments) for _ in range(self.times)]
            self.sizes.append(len(pickle.dumps((arguments, results[0].result()))))
            return results[-1].result()

        return super().submit(work)


def test_a_process_pool_gives_what_a_local_run_does(tmp_path):
    model = float_model(tmp_path / "model", 4)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for step, source in (("quantize", model), ("convert", tmp_path / "quantize")):
            local = getattr(files, step)(source, tmp_path / f"local-{step}")
            assert getattr(files, step)(source, tmp_path / step, cluster=pool) == local
            assert snapshot(tmp_path / step) == snapshot(tmp_path / f"local-{step}")
        assert files.check(model, cluster=pool) == files.check(model)
        assert pool.submit(abs, -1).result() == 1  # it is the caller's, so stays open


@pytest.mark.parametrize("times", [1, 3])
def test_only_descriptions_travel_and_a_shard_may_be_written_twice_at_once(tmp_path, times):
    weights = {f"w{n}": np.random.default_rng(n).normal(size=(256, 1024)) for n in range(6)}
    source = write_safetensors(tmp_path / "s.safetensors", weights)
    options = {"type": "int4", "max_shard_size": "300kB"}
    local = files.quantize(source, f"{tmp_path}/local/", **options)
    with Recording(times) as workers:
        assert files.quantize(source, f"{tmp_path}/q/", cluster=workers, **options) == local
        assert files.check(tmp_path / "q", cluster=workers) == files.check(tmp_path / "q")
    assert snapshot(tmp_path / "q") == snapshot(tmp_path / "local")
    assert len(workers.sizes) > 3 and max(workers.sizes) < 5000


@calibrated_jobs
def test_statistics_stay_in_their_file(tmp_path, name, options):
    with Recording() as workers:
        assert_calibrated_as_local(workers, tmp_path, name, options)
    assert max(workers.sizes) < 30_000


def test_a_description_does_not_grow_with_the_model(tmp_path):
    def largest(shards):
        with Recording() as workers:
            model = float_model(tmp_path / f"m{shards:02}", shards)
            files.quantize(model, tmp_path / f"q{shards:02}", cluster=workers)
        return max(workers.sizes)

    assert largest(40) < largest(2) + 50


@pytest.mark.parametrize("case", [*corpus_cases("layouts"), *corpus_cases("containers")])
def test_every_layout_can_be_checked_elsewhere(case):
    source = case["root"] / case["input"]
    with ThreadPoolExecutor(1) as workers:
        assert files.check(source, cluster=workers) == files.check(source)


def test_the_first_error_reads_as_it_would_locally_and_leaves_nothing(tmp_path):
    model = float_model(tmp_path / "model", 5)
    for number in (2, 4):
        nans = {f"w{number - 1}": np.full((2, 2), np.nan, np.float32)}
        write_safetensors(model / shard_name(number, 5), nans)
    errors = []
    for cluster in (None, workers := ThreadPoolExecutor(4)):
        with pytest.raises(qtool.QtoolError) as caught:
            files.quantize(model, tmp_path / "q", cluster=cluster)
        errors.append((caught.value.code, str(caught.value)))
    workers.shutdown()
    assert errors[0] == errors[1] and errors[0][0] == "nonfinite"
    assert not (tmp_path / "q").exists()


def test_one_file_or_a_pipe_is_refused_with_advice(tmp_path):
    source, cluster = SAMPLES / "float.safetensors", ("--cluster", "tcp://127.0.0.1:9")
    for dst in (tmp_path / "x.safetensors", "/dev/null"):
        assert "name a folder" in refused("quantize", source, dst, *cluster)
    assert "cannot read a pipe" in refused("quantize", "-", f"{tmp_path}/q/", *cluster)
    assert "cannot read a pipe" in refused("check", "-", *cluster)
    with pytest.raises(qtool.QtoolError, match="takes a Dask scheduler"):
        files.check(source, cluster=4)


def test_a_local_run_imports_no_dask(tmp_path):
    script = (
        "import sys, qtool.files; qtool.files.quantize(*sys.argv[1:]);"
        "assert not {'dask', 'distributed', 'qtool.cluster'} & set(sys.modules)"
    )
    arguments = [SAMPLES / "float.safetensors", f"{tmp_path}/q/"]
    subprocess.run([sys.executable, "-c", script, *arguments], cwd=ROOT, check=True)
