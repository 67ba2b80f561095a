"""Object stores as sources and destinations. S3 needs SeaweedFS's `weed` on the PATH."""

import gzip

import numpy as np
import pytest

import qtool
from qtool.checkpoints.writing.shard import Shard
from qtool.storage.opening import locate
from tests.support.helpers import SAMPLES, refused, run, write_safetensors
from tests.support.object_stores import KEY, files_of
from tests.support.small_checkpoints import INDEX, float_model, fp8_model, shard_name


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


def test_a_large_upload_is_whole_or_absent(place, large, out):
    url = f"{place.url}/x.safetensors"
    place.put("x.safetensors", b"old")
    refused("convert", large, url, "--dtype", "float16")
    assert place.contents() == {"x.safetensors": b"old"}
    assert not place.billed_uploads()
    run("convert", large, url)
    run("convert", large, out / "x.safetensors")
    assert place.contents() == files_of(out)


def failing_at(name, error):
    def save(shard, *arguments, save=Shard.save):
        if shard.label.endswith(name):
            raise error
        return save(shard, *arguments)

    return save


@pytest.mark.parametrize("code", ["io", "cluster", "overflow"])
def test_a_failed_folder_looks_unfinished_and_is_resumed(place, tmp_path, out, monkeypatch, code):
    model, url = float_model(tmp_path / "model"), f"{place.url}/q/"
    with monkeypatch.context() as patch:
        patch.setattr(Shard, "save", failing_at(shard_name(3, 3), qtool.QtoolError(code, "no")))
        assert ("keeps 2 finished shards" in refused("quantize", model, url)) == (
            code != "overflow"
        )
    assert all(name.endswith((".partial", ".receipt")) for name in place.contents())
    assert bool(place.contents()) == (code != "overflow")
    resumed = run("quantize", model, url, "--json").json
    assert resumed["tensors"] == run("quantize", model, out, "--json").json["tensors"]
    assert bool(resumed["notes"]) == (code != "overflow") and place.under("q") == files_of(out)


def test_the_index_and_config_come_last_and_a_failure_takes_all_back(place, tmp_path, monkeypatch):
    fp8_model(model := tmp_path / "model")
    kind = type(locate(place.url).store)
    order = []

    async def copy(store, origin, key, size, copy=kind.copy):
        order.append(key.rpartition("/")[2])
        if order[-1] == "config.json":
            raise qtool.QtoolError("io", "no")
        await copy(store, origin, key, size)

    monkeypatch.setattr(kind, "copy", copy)
    refused("dequantize", model, f"{place.url}/out")
    assert order[4:] == [INDEX, "config.json"]
    assert all(name.startswith(".qtool.partial/") for name in place.under("out"))


def test_gzip_encoded_objects_are_read_whole(place, tmp_path, out):
    """Listings and ranges count their compressed bytes. `gcloud storage cp -Z` makes them."""
    model = float_model(tmp_path / "model", 1, (128, 128))
    (model / "merges.txt").write_text("".join(f"{n} {n + 1}\n" for n in range(20_000)))
    for name, data in files_of(model).items():
        place.put(f"m/{name}", gzip.compress(data), Content_Encoding="gzip")
    run("convert", f"{place.url}/m", out / "remote")
    run("convert", model, out / "local")
    assert files_of(out / "remote") == files_of(out / "local")


def test_an_object_that_is_replaced_is_noticed(place, tmp_path):
    url = place.upload(float_model(tmp_path / "a", 1, (256, 256)), "m")
    other = write_safetensors(tmp_path / "b", {"w0": np.ones((256, 256), np.float32)})
    with qtool.load(url) as tensors, pytest.raises(qtool.QtoolError, match="changed"):
        place.put(f"m/{shard_name(1, 1)}", other.read_bytes())
        tensors["w0"]


@pytest.mark.slow
def test_wrong_credentials_are_explained_and_a_public_bucket_needs_none(weed, monkeypatch):
    source = SAMPLES / "int8.safetensors"
    run("convert", source, "s3://public/x.safetensors")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "WRONG")
    for arguments in (["check", f"{weed.url}/m"], ["convert", source, f"{weed.url}/x.safetensors"]):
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
