"""Jobs on a real Dask cluster, on good days and bad."""

import os
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from qtool import files
from tests.support.cluster_jobs import assert_calibrated_as_local, calibrated_jobs
from tests.support.dask_cluster import Cluster
from tests.support.helpers import ROOT, refused, run
from tests.support.processes import call, finish, start, wait_until
from tests.support.small_checkpoints import float_model, snapshot, write_sparse

pytest.importorskip("distributed")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster.add_workers(2)


@pytest.fixture
def empty(tmp_path):
    with Cluster(tmp_path / "cluster") as cluster:
        yield cluster


def long_job(tmp_path, rows=1 << 10):
    """Six shards, each of which takes long enough to be struck."""
    shapes = {f"w{n}": ("BF16", [rows, 1 << 14]) for n in range(6)}
    source = write_sparse(tmp_path / "zeros.safetensors", shapes)
    return ["quantize", source, f"{tmp_path}/q/", "--type", "int2", "--max-shard-size", "1", "-q"]


def being_written(tmp_path):
    return list((tmp_path / ".q.partial").rglob(".*.partial"))


def assert_as_local(arguments, tmp_path):
    run(*arguments[:2], f"{tmp_path}/local/", *arguments[3:])
    assert snapshot(tmp_path / "q") == snapshot(tmp_path / "local")
    assert not list(tmp_path.glob(".*"))


def test_bytes_and_reports_are_those_of_a_local_run(shared, tmp_path, monkeypatch):
    float_model(tmp_path / "model", 5)
    monkeypatch.chdir(tmp_path)  # which is not the workers' directory
    for step, source in (("quantize", "model"), ("dequantize", "quantize"), ("convert", "model")):
        local = run(step, source, f"local-{step}", "--json").json
        assert run(step, source, step, "--json", "--cluster", shared.address).json == local
        assert snapshot(tmp_path / step) == snapshot(tmp_path / f"local-{step}")
    report = run("check", "quantize", "--json").json
    assert run("check", "quantize", "--json", "--cluster", shared.file).json == report
    with shared.client() as client:
        assert files.check("quantize", cluster=client) == report
        assert client.status == "running"


@calibrated_jobs
def test_calibration_and_budgets(shared, tmp_path, name, options):
    assert_calibrated_as_local(shared.address, tmp_path, name, options)


def test_a_killed_worker_leaves_the_right_output(empty, tmp_path):
    arguments = long_job(tmp_path)
    process = start(*arguments, "--cluster", empty.add_workers(2).address)
    wait_until(lambda: len(being_written(tmp_path)) == 2)
    empty.workers[0].kill()
    assert finish(process) == (0, b"", "")
    assert_as_local(arguments, tmp_path)


def test_the_same_command_resumes_after_the_client_is_killed(shared, tmp_path):
    arguments = long_job(tmp_path)
    process = start(*arguments, "--cluster", shared.address)
    wait_until(lambda: len(list((tmp_path / ".q.partial").glob("*.json"))) >= 2)
    process.kill()
    finish(process)
    assert not (tmp_path / "q").exists()
    assert "resumed, keeping" in run(*arguments[:-1], "--cluster", shared.address).err
    assert_as_local(arguments, tmp_path)


def test_ctrl_c_cancels_the_work(shared, tmp_path):
    process = start(*long_job(tmp_path, rows=1 << 17), "--cluster", shared.address)
    wait_until(lambda: len(being_written(tmp_path)) == 2)
    process.send_signal(signal.SIGINT)
    assert finish(process) == (-signal.SIGINT, b"", "")
    with shared.client() as client:
        busy = lambda dask_worker: len(dask_worker.active_keys)  # noqa: E731
        wait_until(lambda: not any(client.run(busy).values()))
    assert os.listdir(tmp_path) == ["zeros.safetensors"]


def test_a_scheduler_that_dies_ends_the_run(empty, tmp_path):
    process = start(*long_job(tmp_path, rows=1 << 17), "--cluster", empty.add_workers().address)
    wait_until(lambda: being_written(tmp_path))
    empty.scheduler.kill()
    status, _, message = finish(process)
    assert status == 2 and "scheduler" in message and not (tmp_path / "q").exists()


@pytest.mark.parametrize("victim", ["scheduler", "worker"])
def test_finished_shards_outlive_the_cluster(empty, shared, tmp_path, monkeypatch, victim):
    monkeypatch.setattr("qtool.cluster.dask.NO_WORKERS_SECONDS", 1)
    arguments = long_job(tmp_path)

    def kill():
        wait_until(lambda: list((tmp_path / ".q.partial").glob("*.json")))
        (empty.scheduler if victim == "scheduler" else empty.workers[0]).kill()

    empty.add_workers()
    with ThreadPoolExecutor(1) as killer:
        killer.submit(kill)
        assert "finished shard" in refused(*arguments, "--cluster", empty.address)
    assert "resumed, keeping" in run(*arguments[:-1], "--cluster", shared.address).err
    assert_as_local(arguments, tmp_path)


def test_no_scheduler_and_no_workers(empty, tmp_path, monkeypatch):
    monkeypatch.setattr("qtool.cluster.dask.CONNECTING_SECONDS", 1)
    monkeypatch.setattr("qtool.cluster.dask.NO_WORKERS_SECONDS", 1)
    job = ["quantize", float_model(tmp_path / "model"), tmp_path / "q", "--cluster"]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
    assert "no Dask scheduler answered" in refused(*job, address)
    assert "No such file" in refused(*job, tmp_path / "absent.json")
    assert "no workers" in refused(*job, empty.address)
    assert not (tmp_path / "q").exists()


@pytest.mark.parametrize("fault", ["another version", "too old"])
def test_a_worker_with_another_qtool(empty, tmp_path, fault):
    other = shutil.copytree(ROOT / "qtool", tmp_path / "other" / "qtool")
    if fault == "too old":
        (other / "cluster" / "worker.py").write_text("raise ImportError(name='qtool.cluster')")
    else:
        (other / "version.py").write_text('VERSION = "9.9"')
    empty.add_workers(path=other.parent)
    message = refused("check", float_model(tmp_path / "model"), "--cluster", empty.address)
    assert ("older version" if fault == "too old" else "has qtool 9.9") in message


def test_a_worker_that_cannot_see_the_files(empty, tmp_path):
    (private := tmp_path / "private").mkdir()
    hiding = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', private]
    if subprocess.run([*hiding, "true"], capture_output=True).returncode:
        pytest.skip("needs mount namespaces")
    empty.add_workers(wrapper=hiding)
    for source, dst, what in ((private, tmp_path, "source"), (tmp_path, private, "destination")):
        job = ["quantize", float_model(source / "model"), dst / "q", "--cluster", empty.address]
        status, _, message = call(*job)
        assert status == 2 and f"cannot see the {what}" in message and not (dst / "q").exists()
