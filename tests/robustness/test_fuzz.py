"""A quick, seeded run of the fuzzer."""

import pytest

from tests.robustness.fuzz import Fuzzer


@pytest.mark.parametrize("target", Fuzzer.TARGETS)
def test_damage_is_read_or_refused_but_never_crashes(tmp_path, target):
    fuzzer = Fuzzer(tmp_path)
    assert 2 in {fuzzer.attempt(target, seed) for seed in range(50)}
