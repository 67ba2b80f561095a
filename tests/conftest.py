import os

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
