"""Published conventions that are easy to misread, each with its right outcome."""

import pytest

from tests.support.corpus_commands import assert_outcome
from tests.support.helpers import corpus_cases


@pytest.mark.parametrize("case", corpus_cases("conventions"))
def test_outcome(case, backend, tmp_path):
    assert_outcome(case, tmp_path)
