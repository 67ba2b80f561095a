"""Sources on a web server: the results of a local job, for few requests and bytes."""

import itertools
import json
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qtool
from qtool.storage.opening import locate, open_data_file
from tests.support.helpers import (
    SAMPLES,
    assert_same,
    corpus_cases,
    measured,
    peak_megabytes,
    refused,
    run,
    write_safetensors,
)
from tests.support.model_folders import config_of, write_model
from tests.support.small_checkpoints import (
    INDEX,
    float_model,
    fp8_model,
    shard_name,
    snapshot,
    write_folder,
    write_json,
    write_sparse,
)
from tests.support.web_server import Server

RNG = np.random.default_rng(0)


def gptq_model(folder, layers, size):
    arrays = {}
    for layer in range(layers):
        arrays |= {
            f"l{layer}.g_idx": RNG.permutation(np.arange(size, dtype=np.int32) // 32),
            f"l{layer}.qweight": RNG.integers(0, 2**31, (size // 8, size), np.int32),
            f"l{layer}.qzeros": np.full((size // 32, size // 8), 0x77777777, np.int32),
            f"l{layer}.scales": RNG.uniform(0.5, 1, (size // 32, size)).astype(np.float16),
        }
    method = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    write_json(folder / "config.json", {"quantization_config": method})
    return write_safetensors(folder / "model.safetensors", arrays)


@pytest.mark.parametrize("lists", [True, False])
@pytest.mark.parametrize("name", ["a model", "a model/", f"a%20model/{INDEX}"])
def test_a_folder_gives_the_local_result(server, served, out, lists, name):
    fp8_model(served / "a model")
    server.lists = lists
    run("dequantize", f"{server.url}/{name}", out / "remote")
    run("dequantize", served / "a model", out / "local")
    assert snapshot(out / "remote") == snapshot(out / "local")


@pytest.mark.parametrize("lists", [True, False])
def test_a_lone_shard_borrows_from_its_neighbours(server, served, lists):
    real, name = fp8_model(served), "layers.0.mlp.weight"
    server.lists = lists
    with qtool.load(f"{server.url}/{shard_name(1, 3)}") as tensors:
        assert_same(qtool.dequantize(tensors[name]), real[name])


@pytest.mark.parametrize("name", sorted(p.name for p in SAMPLES.iterdir() if p.suffix != ".md"))
def test_every_sample_reads_as_it_does_locally(name):
    with Server(SAMPLES) as server:
        remote, local = (
            run("inspect", source, "--stats", "--json", status=None)
            for source in (f"{server.url}/{name}", SAMPLES / name)
        )
    assert (remote.status, remote.json.get("tensors")) == (local.status, local.json.get("tensors"))


@pytest.mark.slow
@pytest.mark.parametrize("case", [*corpus_cases("layouts"), *corpus_cases("containers")])
def test_the_corpus_reads_as_it_does_locally(case):
    with Server(case["root"]) as server:
        for options in ([], ["--stats"]):
            remote, local = (
                run("inspect", f"{root}/{case['input']}", "--json", *options, status=None)
                for root in (server.url, case["root"])
            )
            assert remote.status == local.status
            assert remote.json.get("tensors") == local.json.get("tensors")


def test_inspect_reads_no_data(server, served):
    path = gptq_model(served, 50, 256)
    listed = run("inspect", server.url, "--json").json
    assert listed == run("inspect", served, "--json").json
    assert [sent.start for sent in server.sent if sent.name == path.name] == [0]


def test_headers_are_fetched_side_by_side(server, served):
    float_model(served, count=4)
    together = threading.Barrier(4, timeout=10)
    server.intercept = lambda h: h.name.endswith(".safetensors") and together.wait() is None
    assert run("inspect", server.url, "--json").json["summary"]["files"] == 4


@pytest.mark.usefixtures("small_spans")
def test_one_tensor_costs_its_bytes_though_it_is_read_twice(server, served):
    path = gptq_model(served, 3, 2048)
    shown = run("show", f"{server.url}::l1.weight", "--json").json
    assert shown == run("show", f"{served}::l1.weight", "--json").json
    assert server.bytes_sent < 1.1 * path.stat().st_size / 3


@pytest.mark.usefixtures("small_spans", "either_window")
@pytest.mark.parametrize("kind", ["floats", "columns"])
@pytest.mark.parametrize("command", ["dequantize", "quantize", "check", "compare"])
def test_a_job_reads_each_byte_once_in_large_requests(server, served, out, kind, command):
    if kind == "columns":
        size = gptq_model(served, 2, 2048).stat().st_size
    else:
        shapes = {"big": (1024, 512)} | {f"w{n}": (32, 256) for n in range(60)}
        arrays = {name: RNG.normal(size=shapes[name]).astype("f4") for name in sorted(shapes)}
        size = write_safetensors(served / "model.safetensors", arrays).stat().st_size
    more = {"check": [], "compare": [served]}.get(command, [out / "x.safetensors"])
    run(command, server.url, *more, "--threads", 2)
    assert 0.99 < server.bytes_sent / size < 1.1, server.sent
    assert len(server.sent) < size / (64 << 10)


@pytest.mark.usefixtures("small_spans", "either_window")
def test_a_sample_of_a_large_tensor_is_fetched_by_itself(server, served, out):
    pytest.importorskip("gguf")
    config = config_of("llama", width=256, layers=1, vocabulary=8192)
    size = (write_model(served, config) / "model.safetensors").stat().st_size
    run("quantize", server.url, out / "x.gguf", "--type", "Q4_K", "--pure", "--threads", 2)
    assert 0.99 < server.bytes_sent / size < 1.1, server.sent


@pytest.mark.usefixtures("either_window")
@settings(max_examples=25)
@given(st.data())
def test_any_reads_under_any_plan_give_the_files_bytes(tmp_path_factory, monkeypatch, data):
    from qtool.storage.remote import ranges
    from qtool.storage.remote.file import FileRange, prefetch_ranges

    monkeypatch.setattr(ranges, "SPAN_BYTES", 5000)
    content = np.random.default_rng(0).bytes(size := 200_000)
    (folder := tmp_path_factory.mktemp("served")).joinpath("x.raw").write_bytes(content)
    spans = st.tuples(st.integers(0, size), st.integers(0, size)).map(sorted)
    with Server(folder) as server:
        file = open_data_file(locate(f"{server.url}/x.raw"))
        groups = data.draw(st.lists(st.lists(spans, max_size=3), max_size=4))
        plan = [[FileRange(file, *span) for span in group] for group in groups]
        prefetch_ranges(plan, data.draw(st.booleans()))

        def compare(starts, length):
            out = np.empty((len(starts), length), np.uint8)
            file.read_runs(starts, out)
            assert out.tobytes() == b"".join(content[at : at + length] for at in starts)
            lent = file.borrow(starts[0], length // 8 + 1)
            assert lent is None or lent.tobytes() == content[starts[0] :][: length // 8 + 1]

        starts = st.lists(st.integers(0, size - 20_000), min_size=1, max_size=3)
        reads = data.draw(st.lists(st.tuples(starts, st.integers(0, 20_000)), max_size=6))
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda read: compare(*read), reads))
        file.close()


def test_a_pickled_file_is_held_to_the_version_first_seen(server, served):
    (served / "x.raw").write_bytes(b"first")
    description = pickle.dumps(open_data_file(locate(f"{server.url}/x.raw")))
    assert pickle.loads(description).read(1, 9) == b"irst"
    (served / "x.raw").write_bytes(b"second")
    with pytest.raises(qtool.QtoolError, match="changed"):
        pickle.loads(description).read(1, 9)


@pytest.mark.parametrize("shard", ["../x.safetensors", "URL", "%2e%2e/x.safetensors", "//x"])
def test_an_index_cannot_lead_out_of_its_folder(server, served, shard):
    write_safetensors(served / "x.safetensors", {"w": np.ones(2)})
    shard = shard.replace("URL", f"{server.url}/x.safetensors")
    write_json(served / "model" / INDEX, {"weight_map": {"w": shard}})
    refused("inspect", f"{server.url}/model/")
    assert all(path.startswith("/model/") for path, _ in server.requests)
    assert [sent.name for sent in server.sent if sent.name != INDEX] == []


def test_a_local_index_cannot_name_a_url(server, served, tmp_path):
    write_safetensors(served / "x.safetensors", {"w": np.ones(2)})
    write_json(tmp_path / "model" / INDEX, {"weight_map": {"w": f"{server.url}/x.safetensors"}})
    assert "missing" in refused("inspect", tmp_path / "model") and not server.requests


def test_a_pipeline_and_params_may_be_urls(server, served, out):
    write_json(served / "p" / "model_index.json", {"unet": ["diffusers", "UNet"]})
    write_folder(served / "p" / "unet", [{"w": np.ones((4, 4), np.int8)}], {"a": 1})
    write_json(served / "p" / "scheduler" / "scheduler_config.json", {})
    (served / "params.json").write_text(json.dumps({"w": {"scale": 2}}))
    run("dequantize", f"{server.url}/p", out / "remote", "--params", f"{server.url}/params.json")
    run("dequantize", served / "p", out / "local", "--params", served / "params.json")
    assert snapshot(out / "remote") == snapshot(out / "local")


def test_a_web_server_is_no_destination(server):
    message = refused("convert", SAMPLES / "int8.safetensors", f"{server.url}/x.safetensors")
    assert "only s3:// and gs://" in message and not server.requests


def test_a_local_job_imports_nothing_remote_and_a_url_names_the_extra(out):
    job = ["dequantize", str(SAMPLES / "int8.safetensors"), f"{out}/x/"]
    script = (
        "import sys; sys.modules.update(fsspec=None, urllib3=None);"
        f"from qtool.cli.app import invoke; assert not invoke({job});"
        "assert not [name for name in sys.modules if 'remote' in name or name == 'asyncio'];"
        "sys.exit(invoke(['inspect', 'http://127.0.0.1:9/x.gguf']))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 2 and "qtool[remote]" in done.stderr
    assert done.stderr.count("\n") == 1


@pytest.mark.slow
def test_memory_stays_bounded(server, served, out):
    write_sparse(served / "m.safetensors", {f"w{n}": ("BF16", [8192, 8192]) for n in range(4)})
    arguments = ["quantize", f"{server.url}/m.safetensors", out / "q.safetensors", "--threads", 16]
    assert peak_megabytes(*arguments) < 256


@pytest.mark.slow
def test_memory_stays_bounded_in_a_program_and_on_a_bad_day(server, served, out):
    """A program's threads have a heap each, and a failure must not keep what it had received."""
    write_sparse(served / "m.safetensors", {f"w{n}": ("BF16", [8192, 8192]) for n in range(8)})
    turns = itertools.count()
    server.intercept = lambda h: (
        h.span
        and h.span[1] - h.span[0] > 6 << 20
        and next(turns) % 2
        and h.send_path(served / h.name, cut=5 << 20)
    )
    job = f"qtool.files.quantize({server.url + '/m.safetensors'!r}, {str(out / 'q.safetensors')!r})"
    program = f"import gc, qtool; gc.disable(); {job}"
    assert measured([sys.executable, "-c", program])[1] < 256
