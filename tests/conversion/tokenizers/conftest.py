from functools import partial

import pytest

from tests.support.vocabularies import TokenizerFolder


@pytest.fixture
def tokenizer(tmp_path):
    """Makes the folder of a tokenizer, given its kind."""
    return partial(TokenizerFolder, tmp_path / "model")
