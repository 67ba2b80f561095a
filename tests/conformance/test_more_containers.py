"""GGUF, ONNX, TFLite and PyTorch files with features that the first set of containers lacks."""

import pytest

from tests.support.corpus_commands import assert_outcome
from tests.support.helpers import corpus_cases


@pytest.mark.parametrize("case", corpus_cases("more-containers"))
def test_outcome(case, tmp_path):
    if (container := case["name"].partition("-")[0]) != "torch":
        pytest.importorskip(container)
    assert_outcome(case, tmp_path)
