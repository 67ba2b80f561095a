"""Object stores as sources and destinations. S3 needs SeaweedFS's `weed` on the PATH."""

import itertools
import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pytest

import qtool
from qtool.checkpoints.writing.shard import Shard
from tests.helpers import SAMPLES, refused, run, write_safetensors
from tests.layouts.gguf.models import config_of, write_model
from tests.robustness.files import INDEX, float_model, fp8_model, shard_name, snapshot
from tests.storage.remote.stores import KEY, SECRET, Google, seaweed

PREFIXES = (f"case{number}" for number in itertools.count())


class Place(NamedTuple):
    """A prefix in a bucket, and ways to reach it that do not go through qtool."""

    url: str
    put: Any
    contents: Any
    client: Any = None

    def upload(self, folder, name):
        for key, data in files_of(folder).items():
            self.put(f"{name}/{key}", data)
        return f"{self.url}/{name}"

    def under(self, name):
        pairs = self.contents().items()
        return {k.removeprefix(f"{name}/"): v for k, v in pairs if k.startswith(f"{name}/")}


def files_of(folder):
    return {name: data for name, data in snapshot(folder).items() if data is not None}


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    pytest.importorskip("s3fs")
    program = shutil.which("weed") or pytest.skip("SeaweedFS's weed is not installed")
    with seaweed(program, tmp_path_factory.mktemp("seaweed")) as address:
        yield address


@pytest.fixture
def s3(endpoint, monkeypatch):
    import botocore.session

    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    client = botocore.session.get_session().create_client(
        "s3", endpoint_url=endpoint, aws_access_key_id=KEY, aws_secret_access_key=SECRET
    )
    if not client.list_buckets()["Buckets"]:
        client.create_bucket(Bucket="models")
        client.create_bucket(Bucket="public")
    prefix = next(PREFIXES)

    def put(key, data):
        client.put_object(Bucket="models", Key=f"{prefix}/{key}", Body=data)

    def contents():
        items = client.list_objects_v2(Bucket="models", Prefix=f"{prefix}/").get("Contents", [])
        bodies = {i["Key"]: client.get_object(Bucket="models", Key=i["Key"])["Body"] for i in items}
        return {key.partition("/")[2]: body.read() for key, body in bodies.items()}

    yield Place(f"s3://models/{prefix}", put, contents, client)
    client.close()


@pytest.fixture
def gs(server, served, monkeypatch):
    pytest.importorskip("gcsfs")
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
    google = server.intercept = Google(served)
    return Place(
        "gs://models/p",
        lambda key, data: google.put("models", f"p/{key}", data),
        lambda: files_of(served / "models" / "p"),
    )


@pytest.fixture(params=["s3", "gs"])
def place(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def large(tmp_path, monkeypatch):
    """A file of several parts, whose last value overflows float16."""
    monkeypatch.setattr("qtool.storage.remote.s3.PART_BYTES", 5 << 20)
    values = np.random.default_rng(0).random(6 << 20, np.float32)
    values[-1] = 1e9
    return write_safetensors(tmp_path / "large.safetensors", {"w": values})


def test_a_folder_goes_from_bucket_to_bucket(place, tmp_path, out):
    fp8_model(model := tmp_path / "model")
    (model / "more").mkdir()
    (model / "more" / "a b.txt").write_text("")
    run("dequantize", place.upload(model, "in"), f"{place.url}/out")
    run("dequantize", model, out)
    assert place.under("out") == files_of(out)
    assert "is not empty" in refused("dequantize", model, f"{place.url}/out", "--dry-run")
    assert "is a file" in refused("dequantize", model, f"{place.url}/out/config.json/")


@pytest.mark.parametrize("name", ["x.safetensors", "x.npz"])
def test_a_file_is_written_and_read_back(place, out, name):
    source, url = SAMPLES / "int8.safetensors", f"{place.url}/{name}"
    place.put(name, b"old")
    run("dequantize", source, url, "--dry-run")
    assert place.contents() == {name: b"old"}
    run("dequantize", source, url)
    run("dequantize", source, out / name)
    assert place.contents() == files_of(out)
    run("compare", url, out / name, "--exact")
    assert "same file" in refused("dequantize", url, url)
    assert "404" in refused("inspect", f"{place.url}/absent.safetensors")


@pytest.mark.filterwarnings("ignore:Sending a large body:ResourceWarning")  # from gcsfs
def test_a_large_upload_is_whole_or_absent(place, large, out):
    url = f"{place.url}/x.safetensors"
    place.put("x.safetensors", b"old")
    refused("convert", large, url, "--dtype", "float16")
    assert place.contents() == {"x.safetensors": b"old"}
    if place.client:
        assert not place.client.list_multipart_uploads(Bucket="models").get("Uploads")
    run("convert", large, url)
    run("convert", large, out / "x.safetensors")
    assert place.contents() == files_of(out)


def failing_at(name, error):
    def save(shard, *arguments, save=Shard.save):
        if shard.label.endswith(name):
            raise error
        return save(shard, *arguments)

    return save


@pytest.mark.parametrize("code", ["io", "overflow"])
def test_a_failed_folder_looks_unfinished_and_is_resumed(place, tmp_path, out, monkeypatch, code):
    model, url = float_model(tmp_path / "model"), f"{place.url}/q/"
    with monkeypatch.context() as patch:
        patch.setattr(Shard, "save", failing_at(shard_name(3, 3), qtool.QtoolError(code, "no")))
        assert ("keeps 2 finished shards" in refused("quantize", model, url)) == (code == "io")
    assert all(name.endswith((".partial", ".receipt")) for name in place.contents())
    assert bool(place.contents()) == (code == "io")
    resumed = run("quantize", model, url, "--json").json
    assert resumed["tensors"] == run("quantize", model, out, "--json").json["tensors"]
    assert bool(resumed["notes"]) == (code == "io") and place.under("q") == files_of(out)


def test_the_index_and_config_come_last_and_a_failure_takes_all_back(place, tmp_path, monkeypatch):
    fp8_model(model := tmp_path / "model")
    kind = type(qtool.storage.location.locate(place.url).store)
    order = []

    async def copy(store, origin, key, copy=kind.copy):
        order.append(key.rpartition("/")[2])
        if order[-1] == "config.json":
            raise qtool.QtoolError("io", "no")
        await copy(store, origin, key)

    monkeypatch.setattr(kind, "copy", copy)
    refused("dequantize", model, f"{place.url}/out")
    assert order[4:] == [INDEX, "config.json"]
    assert all(name.startswith(".qtool.partial/") for name in place.under("out"))


def test_an_object_that_is_replaced_is_noticed(place, tmp_path):
    url = place.upload(float_model(tmp_path / "a", 1, (256, 256)), "m")
    other = write_safetensors(tmp_path / "b", {"w0": np.ones((256, 256), np.float32)})
    with qtool.load(url) as tensors, pytest.raises(qtool.QtoolError, match="changed"):
        place.put(f"m/{shard_name(1, 1)}", other.read_bytes())
        tensors["w0"]


@pytest.mark.parametrize("name", ["q/", "q.gguf"])
@pytest.mark.parametrize("workers", ["threads", pytest.param("processes", marks=pytest.mark.slow)])
def test_workers_write_a_local_runs_bytes(s3, tmp_path, out, name, workers):
    pytest.importorskip("gguf")
    write_model(model := tmp_path / "model", config_of("llama"))
    options = {"max_shard_size": "60kB"} | ({"layout": "qtool"} if name == "q/" else {})
    spawn = multiprocessing.get_context("spawn")
    with ThreadPoolExecutor(2) if workers == "threads" else ProcessPoolExecutor(2, spawn) as pool:
        source = s3.upload(model, "model")
        qtool.files.quantize(source, f"{s3.url}/out/{name}", cluster=pool, **options)
    qtool.files.quantize(model, f"{out}/{name}", **options)
    assert len(files_of(out)) > 1 and s3.under("out") == files_of(out)


def test_wrong_credentials_are_explained_and_a_public_bucket_needs_none(s3, monkeypatch):
    source = SAMPLES / "int8.safetensors"
    run("convert", source, "s3://public/x.safetensors")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "WRONG")
    for arguments in (["check", f"{s3.url}/m"], ["convert", source, f"{s3.url}/x.safetensors"]):
        message = refused(*arguments)
        assert "403" in message and "AWS_PROFILE" in message
        assert KEY not in message and "WRONG" not in message
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    run("compare", source, "s3://public/x.safetensors", "--exact")


@pytest.mark.parametrize("fault", ["503", "dropped", "short body"])
def test_s3_faults_are_retried_a_bounded_number_of_times(server, served, monkeypatch, fault):
    pytest.importorskip("s3fs")
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    path = served / "models" / "x.npy"
    path.parent.mkdir()
    np.save(path, np.arange(50_000.0))
    strike = {
        "503": lambda handler: handler.answer(503),
        "dropped": lambda handler: handler.hang_up(),
        "short body": lambda handler: handler.send_path(path, cut=10),
    }[fault]
    server.intercept = lambda handler: len(server.requests) in (1, 3) and strike(handler)
    run("compare", "s3://models/x.npy", path, "--exact")
    server.intercept = strike
    assert "gave up after 6 attempts" in refused("inspect", "s3://models/x.npy")
