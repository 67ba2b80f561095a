import pytest

from tests.support import calibrated_models as models


@pytest.fixture
def weights(tmp_path, monkeypatch):
    """Those of `model`, beside `stats.safetensors` in the working folder."""
    monkeypatch.chdir(tmp_path)
    weights = models.llama(tmp_path / "model")
    models.write_statistics("stats.safetensors", weights)
    return weights
