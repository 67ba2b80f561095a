"""`hf://`, against a stand-in for the hub that has two commits, and against the hub itself."""

import hashlib
import json
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

import pytest

import qtool
from qtool.storage.opening import locate, open_data_file
from tests.support.helpers import refused, run
from tests.support.model_folders import byte_level_tokenizer
from tests.support.small_checkpoints import float_model, fp8_model, shard_name, snapshot
from tests.support.web_server import Server

constants = pytest.importorskip("huggingface_hub.constants")
TOKEN = "hf_SECRET"
PAGE = 2


class Hub:
    """It pages its listings, wants a token, and sends downloads on to another host."""

    def __init__(self, served, cdn):
        self.served, self.cdn = served, cdn
        self.revisions = {"main": "aaa", "refs/pr/1": "bbb", "aaa": "aaa", "v2": "bbb"}
        self.digests = {}

    def __call__(self, handler):
        if handler.headers["Authorization"] != f"Bearer {TOKEN}":
            return handler.answer(401, X_Error_Code="GatedRepo")
        verb, _, rest = handler.name.partition("org/name/")[2].partition("/")
        if verb == "revision" and rest in self.revisions:
            return handler.answer(200, json.dumps({"sha": self.revisions[rest]}).encode())
        if verb == "resolve":
            signature = f"signature=SECRET&range={handler.headers.get('Range', 'any')}"
            return handler.answer(302, Location=f"{self.cdn.url}/{rest}?{signature}")
        if verb != "tree" or not (self.served / rest).is_dir():
            return handler.answer(404)
        root, start = self.served / rest.partition("/")[0], int(handler.query or 0)
        items = [
            {"path": path.relative_to(root).as_posix(), "size": path.stat().st_size}
            | {"type": "file" if path.is_file() else "directory"}
            | ({"lfs": {"oid": self.digests[path]}} if path in self.digests else {})
            for path in sorted((self.served / rest).iterdir())
        ]
        following = f"<{handler.server.url}{handler.path.partition('?')[0]}?{start + PAGE}>"
        more = {"Link": f'{following}; rel="next"'} if start + PAGE < len(items) else {}
        return handler.answer(200, json.dumps(items[start : start + PAGE]).encode(), **more)

    def publish_digests(self):
        for path in filter(lambda path: path.is_file(), self.served.rglob("*")):
            self.digests[path] = hashlib.sha256(path.read_bytes()).hexdigest()


def refuse_other_ranges(handler):
    signed = handler.query.partition("range=")[2]
    return signed not in ("any", handler.headers["Range"]) and handler.answer(403)


@pytest.fixture
def hub(server, served, monkeypatch):
    fp8_model(served / "aaa")
    float_model(served / "bbb" / "a b")
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with Server(served) as cdn:
        cdn.intercept = refuse_other_ranges
        server.intercept = Hub(served, cdn)
        yield server.intercept


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("hf://org/name", "aaa"),
        ("hf://org/name@aaa/", "aaa"),
        (f"hf://org/name/{shard_name(1, 3)}::norm.weight", f"aaa/{shard_name(1, 3)}::norm.weight"),
        ("hf://org/name@refs/pr/1/a b", "bbb/a b"),
        ("hf://org/name@refs%2Fpr%2F1/a b/", "bbb/a b"),
        ("https://huggingface.co/org/name", "aaa"),
        ("https://huggingface.co/org/name?library=transformers", "aaa"),
        ("https://hf.co/org/name/tree/main", "aaa"),
        ("https://huggingface.co/org/name/tree/refs%2Fpr%2F1/a%20b", "bbb/a b"),
        (f"https://huggingface.co/org/name/blob/v2/a%20b/{shard_name(2, 3)}", "bbb/a b/SHARD"),
        (
            f"https://huggingface.co/org/name/resolve/v2/a%20b/{shard_name(2, 3)}?download=true",
            "bbb/a b/SHARD",
        ),
    ],
)
def test_each_spelling_reads_its_revision(hub, served, url, path):
    local = f"{served}/{path.replace('SHARD', shard_name(2, 3))}"
    remote = run("inspect", url, "--stats", "--json").json
    assert remote == run("inspect", local, "--stats", "--json").json


def test_a_run_keeps_its_commit_and_the_token_stays_at_the_hub(hub, server, served, out):
    def moving(handler):
        answered = hub(handler)
        hub.revisions["main"] = "bbb"
        return answered

    server.intercept = moving
    run("dequantize", "hf://org/name", out / "remote")
    run("dequantize", served / "aaa", out / "local")
    assert snapshot(out / "remote") == snapshot(out / "local")
    assert hub.cdn.requests and not any("SECRET" in str(heads) for _, heads in hub.cdn.requests)


def test_a_pickle_has_the_commit_and_no_credentials(hub):
    file = open_data_file(locate("hf://org/name/tokenizer.json"))
    assert file.read(0, 9) == b"{}"
    description = pickle.dumps(file)
    hub.revisions["main"] = "bbb"
    assert b"SECRET" not in description and pickle.loads(description).read(0, 9) == b"{}"


def test_refusals_say_what_to_do(hub, server, monkeypatch):
    assert "no such repository or revision" in refused("inspect", "hf://org/other")
    assert "no such repository or revision" in refused("check", "hf://org/name@v9")
    assert "no such file or folder" in refused("inspect", "hf://org/name/x/y.gguf")
    assert "hf://ORG/NAME" in refused("inspect", "hf://")
    server.intercept = lambda h: h.answer(403) if "/resolve/" in unquote(h.path) else hub(h)
    assert "accept its terms" in refused("check", "hf://org/name")
    monkeypatch.setenv("HF_TOKEN", "hf_WRONG")
    message = refused("inspect", "hf://org/name")
    assert "401 GatedRepo" in message and "hf auth login" in message and "WRONG" not in message


def test_several_gguf_files_are_listed_to_choose_from(hub, served):
    names = [f"m-Q{bits}_K.gguf" for bits in range(2, 7)]
    for name in names:
        (served / "bbb" / name).write_bytes(b"GGUF")
    message = refused("inspect", "hf://org/name@v2")
    assert all(name in message for name in names) and not hub.cdn.requests


@pytest.mark.usefixtures("small_spans")
@pytest.mark.parametrize("knows_head", [True, False])
def test_a_file_is_resolved_once_and_without_a_range(hub, server, served, out, knows_head):
    """Given a range, the hub signs its redirect for that range alone."""
    model = float_model(served / "bbb" / "large", 2, (512, 512))
    server.intercept = lambda h: h.answer(501) if h.command == "HEAD" and not knows_head else hub(h)
    run("convert", "hf://org/name@v2/large", out / "remote")
    run("convert", model, out / "local")
    assert snapshot(out / "remote") == snapshot(out / "local")
    resolved = [headers for path, headers in server.requests if path.endswith(".safetensors")]
    assert len(resolved) == (2 if knows_head else 4) and len(hub.cdn.requests) > 16
    assert not any("Range" in headers for headers in resolved)


def test_the_rate_limit_header_is_obeyed(hub, server):
    times = []

    def limited(handler, seconds=1):
        times.append(time.monotonic())
        quotas = f'"pages";r=90;t=999, "api";r=0;t={seconds}'
        return handler.answer(429, RateLimit=quotas) if len(times) == 1 else hub(handler)

    server.intercept = limited
    run("inspect", "hf://org/name")
    assert times[1] - times[0] > 0.99
    times.clear()
    server.intercept = lambda handler: limited(handler, 3600)
    assert "asks for a wait of 3600 s" in refused("inspect", "hf://org/name")


@pytest.mark.parametrize("entry", ["machine 127.0.0.1", "default"])
def test_a_token_wins_over_netrc(hub, tmp_path, monkeypatch, entry):
    (tmp_path / "netrc").write_text(f"{entry} login me password pw")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    run("check", "hf://org/name")
    if entry == "default":  # which is not for a host that a redirect leads to
        assert not any("Authorization" in headers for _, headers in hub.cdn.requests)


@pytest.mark.usefixtures("small_spans")
@pytest.mark.parametrize("name", [shard_name(2, 2), "tokenizer.json"])
def test_check_holds_files_to_their_sha256_and_fetches_them_once(hub, served, name):
    model, url = float_model(served / "bbb" / "large", 2, (1024, 512)), "hf://org/name@v2/large"
    (model / "tokenizer.json").write_text(json.dumps(byte_level_tokenizer())[:-1] + ', "a":    1}')
    hub.publish_digests()
    assert run("check", url, "--threads", 2, "--json").json["findings"] == []
    assert hub.cdn.bytes_sent < 1.1 * sum(path.stat().st_size for path in model.iterdir())

    data = (model / name).read_bytes()
    (model / name).write_bytes(data[:-5] + b"   2" + data[-1:])
    run("check", model)  # the damage shows in nothing else
    report = run("check", url, "--json", status=1).json
    (finding,) = report["findings"]
    assert finding["code"] == "damaged" and name in finding["message"]
    assert hashlib.sha256((model / name).read_bytes()).hexdigest() in finding["message"]
    with ThreadPoolExecutor(2) as workers:
        assert qtool.files.check(url, cluster=workers) == report
    run("check", url, "--include", "w0")  # which reads only that


@pytest.mark.peers
def test_the_real_hub_gives_what_a_download_does():
    from huggingface_hub import hf_hub_download

    repo, name = "HuggingFaceTB/SmolLM2-135M-Instruct", "model.layers.7.mlp.up_proj.weight"
    local = hf_hub_download(repo, "model.safetensors")
    assert run("inspect", f"hf://{repo}", "--json").json["summary"]["tensors"] == 272
    run("compare", f"hf://{repo}::{name}", f"{local}::{name}", "--exact")
