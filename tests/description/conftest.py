import pytest

from tests.support.described_models import chat_model, converted


@pytest.fixture
def folder(tmp_path):
    return chat_model(tmp_path / "model")


@pytest.fixture
def file(folder):
    return converted(folder)
