"""A run in an object store deletes only what it wrote, or what its whole output replaces."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import qtool
from qtool import files
from tests.support.helpers import needs_posix, refused, run
from tests.support.model_folders import config_of, tensors_of, write_model
from tests.support.object_stores import Answer, files_of
from tests.support.small_checkpoints import float_model

SPLIT = {"max_shard_size": "100kB"}


@pytest.fixture(autouse=True)
def quick_locks(monkeypatch):
    monkeypatch.setattr("qtool.storage.remote.lease.RENEWAL_SECONDS", 0.1)


def lapse_at_once(monkeypatch):
    monkeypatch.setattr("qtool.storage.remote.lease.RENEWAL_SECONDS", 60)
    monkeypatch.setattr("qtool.storage.remote.lease.LAPSE_SECONDS", 0)


class Versions:
    """A GGUF file to convert, and the parts of an old and of the new split file, of equal sizes."""

    def __init__(self, folder):
        config = config_of("llama")
        self.parts = {}
        for factor, name in enumerate(("old", "new"), 1):
            weights = {name: values * factor for name, values in tensors_of(config).items()}
            self.source = folder / f"{name}.gguf"
            files.convert(write_model(folder / name, config, weights), self.source)
            (folder / f"{name}-parts").mkdir()
            files.convert(self.source, folder / f"{name}-parts" / "x.gguf", **SPLIT)
            self.parts[name] = files_of(folder / f"{name}-parts")
        self.old, self.new = self.parts["old"], self.parts["new"]
        assert self.old.keys() == self.new.keys() and 2 < len(self.new) < 6

    def put_old(self, place):
        for name, data in self.old.items():
            place.put(name, data)

    def write_new(self, place):
        return files.convert(self.source, f"{place.url}/x.gguf", **SPLIT)


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    pytest.importorskip("gguf")
    return Versions(tmp_path_factory.mktemp("versions"))


def visible(place):
    return {name: data for name, data in place.contents().items() if ".partial/" not in name}


def changes_what_is_visible(request):
    return request.operation in ("copy", "delete") and not request.is_staged


def at_change(number, act):
    """A fault that acts on each request from that change to a visible name onwards."""
    changes = []

    def fault(request):
        if changes_what_is_visible(request):
            changes.append(request)
        return act(request, changes[number] is request) if len(changes) > number else None

    return fault


@pytest.mark.parametrize(
    "change", ["the first part leaves", "another arrives", "the first arrives"]
)
def test_ctrl_c_leaves_the_old_file_or_the_new(place, versions, change):
    needs_posix("a signal to a thread")
    number = {"the first part leaves": 0, "another arrives": 1}.get(change, len(versions.new))

    def interrupt(request, is_first):
        if is_first:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            time.sleep(0.1)  # the request is still carried out, after the interrupt

    versions.put_old(place)
    place.gate.fault = at_change(number, interrupt)
    usual = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            versions.write_new(place)
    finally:
        signal.signal(signal.SIGUSR1, usual)
    assert visible(place) == (versions.new if change == "the first arrives" else versions.old)


@pytest.mark.parametrize("failing", ["every copy", "one part", "the new first part"])
def test_a_lasting_503_leaves_the_old_file(place, versions, failing):
    first, *_, last = sorted(versions.new)

    def fault(request):
        is_new = request.origin.endswith(".partial")
        is_struck = {
            "every copy": True,
            "one part": request.key.endswith(last),
            "the new first part": request.key.endswith(first) and is_new,
        }[failing]
        return request.operation == "copy" and is_struck and Answer(503)

    versions.put_old(place)
    place.gate.fault = fault
    with pytest.raises(qtool.QtoolError, match=f"503.*keeps {len(versions.new)} finished shards"):
        versions.write_new(place)
    assert visible(place) == versions.old
    place.gate.fault = lambda request: None
    assert "resumed" in [note.code for note in versions.write_new(place).notes]
    assert place.contents() == versions.new


def test_a_run_that_is_cut_off_leaves_no_mixture_that_loads(place, versions, monkeypatch):
    lapse_at_once(monkeypatch)
    versions.put_old(place)
    place.gate.fault = at_change(2, lambda request, is_first: Answer(403))
    with pytest.raises(qtool.QtoolError, match="repeat the command to finish"):
        versions.write_new(place)
    assert min(versions.new) not in visible(place)

    # The next run puts the old file back before anything else, here a failure of its own.
    place.gate.fault = lambda request: request.origin.endswith(".partial") and Answer(403)
    with pytest.raises(qtool.QtoolError, match="403"):
        versions.write_new(place)
    assert visible(place) == versions.old
    place.gate.fault = lambda request: None
    versions.write_new(place)
    assert place.contents() == versions.new


def test_stale_files_go_only_once_the_new_ones_are_whole(place, versions):
    whole = versions.source.read_bytes()
    stale = {"x.gguf": whole, "x-00001-of-00009.gguf": min(versions.old.items())[1]}
    for name, data in (stale | {"y.gguf": whole}).items():
        place.put(name, data)
    place.gate.fault = lambda r: r.operation == "copy" and "-00001-" in r.key and Answer(403)
    with pytest.raises(qtool.QtoolError, match="403"):
        versions.write_new(place)
    assert visible(place) == stale | {"y.gguf": whole}
    place.gate.fault = lambda request: None
    versions.write_new(place)
    assert place.contents() == versions.new | {"y.gguf": whole}


def test_a_folder_that_was_cut_off_while_being_placed_is_finished(
    place, tmp_path, out, monkeypatch
):
    lapse_at_once(monkeypatch)
    model, url = float_model(tmp_path / "model"), f"{place.url}/q/"
    place.gate.fault = at_change(2, lambda request, is_first: Answer(403))
    refused("quantize", model, url)
    assert visible(place)
    place.gate.fault = lambda request: None
    assert "keeping 3 finished shards" in run("quantize", model, url).err
    run("quantize", model, out)
    assert place.under("q") == files_of(out)


def test_a_finished_folder_is_not_taken_for_an_unfinished_one(place, tmp_path, monkeypatch):
    lapse_at_once(monkeypatch)
    model, url = float_model(tmp_path / "model"), f"{place.url}/q/"
    place.gate.fault = lambda request: request.operation == "delete" and Answer(403)
    assert "the output is complete" in refused("quantize", model, url)
    result = visible(place)
    place.gate.fault = lambda request: None
    assert "is not empty" in refused("quantize", model, url)
    assert visible(place) == result


class Pause:
    """A fault that holds the first run's first upload until it is let go."""

    def __init__(self):
        self.has_begun, self.may_go_on = threading.Event(), threading.Event()

    def __call__(self, request):
        is_upload = request.operation in ("put", "complete") and request.key.endswith(".partial")
        if is_upload and not self.has_begun.is_set():
            self.has_begun.set()
            self.may_go_on.wait(60)


def overlapping(place, first, second):
    """The outcome of the first run, during which the second runs from start to end."""
    pause = place.gate.fault = Pause()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(first)
        try:
            assert pause.has_begun.wait(60)
            second()
        finally:
            pause.may_go_on.set()
    return running


def test_a_second_run_is_refused_while_the_first_is_alive(place, tmp_path, out):
    model, url = float_model(tmp_path / "model"), f"{place.url}/q/"

    def second():
        with pytest.raises(qtool.QtoolError) as caught:
            files.convert(model, url)
        assert caught.value.code == "busy"

    overlapping(place, lambda: files.quantize(model, url), second).result()
    files.quantize(model, out)
    assert place.under("q") == files_of(out)


def test_a_run_whose_lock_lapsed_leaves_the_next_ones_result(place, versions, monkeypatch):
    lapse_at_once(monkeypatch)
    older = versions.source.with_name("old.gguf")
    first = overlapping(
        place,
        lambda: files.convert(older, f"{place.url}/x.gguf", **SPLIT),
        lambda: versions.write_new(place),
    )
    assert first.exception().code == "busy" and visible(place) == versions.new


def test_of_two_runs_that_find_no_lock_only_one_gets_it(place, tmp_path):
    def overtake(request):
        if request.operation == "put" and request.key.endswith("/lock"):
            place.put("q/.qtool.partial/lock", b"another run's")

    place.gate.fault = overtake
    assert "another qtool" in refused("convert", float_model(tmp_path / "m"), f"{place.url}/q/")
    assert place.contents() == {"q/.qtool.partial/lock": b"another run's"}


@pytest.mark.parametrize("kind", ["s3", "gs"])
def test_a_lock_that_is_a_minute_old_has_lapsed(request, kind, tmp_path, monkeypatch):
    place = request.getfixturevalue(kind)
    monkeypatch.setattr("qtool.storage.remote.lease.RENEWAL_SECONDS", 60)
    place.put("q/.qtool.partial/lock", b"a killed run's").written -= 60
    run("convert", float_model(tmp_path / "m"), f"{place.url}/q/")
    assert [each.operation for each in place.gate.requests if "lock" in each.key][:2] == [
        "read",
        "put",
    ]
    assert place.contents() == visible(place)


def test_a_server_without_conditional_writes_can_be_written(s3, tmp_path):
    conditions = {"If-Match", "If-None-Match"}
    s3.gate.fault = lambda request: conditions & set(request.handler.headers) and Answer(501)
    run("convert", float_model(tmp_path / "m"), f"{s3.url}/q/")
    assert visible(s3) and s3.contents() == visible(s3)
