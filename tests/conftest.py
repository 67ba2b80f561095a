import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

os.environ["QTOOL_TRACEBACK"] = "1"  # a bug must not pass for a refusal

OPT_IN = ("peers", "slow")


def pytest_addoption(parser):
    for marker in OPT_IN:
        parser.addoption(f"--{marker}", action="store_true", help=f"run tests marked {marker}")


def pytest_collection_modifyitems(config, items):
    for marker in OPT_IN:
        for item in items:
            if item.get_closest_marker(marker) and not config.getoption(marker):
                item.add_marker(pytest.mark.skip(reason=f"needs --{marker}"))


@pytest.fixture(params=["numpy", "native"])
def backend(request):
    """Run the test once on each backend."""
    from qtool import kernels

    if request.param not in kernels.available():
        pytest.skip("the C extension is not built")
    with kernels.using(request.param):
        yield request.param


@pytest.fixture
def small_pieces(monkeypatch):
    """Cut even tiny tensors into many pieces, rows included."""
    monkeypatch.setattr("qtool.arrays.boxes.PIECE", 96)


@pytest.fixture(autouse=True)
def deliverable_signals():
    """A test run in the background or under nohup ignores signals, and children inherit that."""
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGHUP") if hasattr(signal, name)]
    ignored = [number for number in numbers if signal.getsignal(number) == signal.SIG_IGN]
    for number in ignored:
        signal.signal(number, signal.SIG_DFL)
    yield
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)


@pytest.fixture(autouse=sys.platform == "win32")
def skipping_at_posix_calls(monkeypatch):
    """Windows lacks these, or for a symbolic link asks for a privilege."""
    from tests.support.helpers import needs_posix

    for name in ("mkfifo", "openpty", "symlink"):
        monkeypatch.setattr(os, name, lambda *_, name=name, **__: needs_posix(name), raising=False)


@pytest.fixture
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def weights(tmp_path, monkeypatch):
    """The weights of a small Llama. The working folder has it as `model`, and its statistics."""
    from tests.support.calibrated_models import llama, write_statistics

    monkeypatch.chdir(tmp_path)
    weights = llama(tmp_path / "model")
    write_statistics("stats.safetensors", weights)
    return weights
