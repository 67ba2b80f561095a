"""Each test that takes `specimen` runs for every case, and with `build` for each of its builds."""

from functools import cache

import pytest

from tests.architectures.families import CASES
from tests.architectures.specimen import Specimen


def pytest_generate_tests(metafunc):
    if "specimen" not in metafunc.fixturenames:
        return
    cases = list(filter(getattr(metafunc.function, "applies_to", None), CASES))
    if "build" in metafunc.fixturenames:
        pairs = [(case.name, build) for case in cases for build in case.builds]
        metafunc.parametrize(("specimen", "build"), pairs, indirect=["specimen"])
    else:
        metafunc.parametrize("specimen", [case.name for case in cases], indirect=True)


@pytest.fixture(scope="session")
def specimens(tmp_path_factory):
    """A function from a case's name to its specimen."""
    pytest.importorskip("transformers")
    cases = {case.name: case for case in CASES}
    return cache(lambda name: Specimen(cases[name], tmp_path_factory.mktemp(name, numbered=False)))


@pytest.fixture
def specimen(request, specimens):
    return specimens(request.param)
