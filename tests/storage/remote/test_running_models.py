"""`calibrate` and `evaluate` on a model at a URL."""

import pytest

import qtool
from tests.support import torch_models

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]


def test_weights_are_fetched_once_however_often_they_run(
    server, served, tmp_path, small_spans, monkeypatch
):
    pytest.importorskip("transformers")
    monkeypatch.setattr("qtool.runtimes.tasks.base.BATCH_TOKENS", 64)
    model, url = torch_models.make(served / "model", hidden_size=256), f"{server.url}/model/"
    size = (model / "model.safetensors").stat().st_size
    (text := tmp_path / "text").write_text(torch_models.PASSAGE)
    options = {"text": text, "tokens": 256, "threads": 1}

    assert qtool.files.evaluate(url, model, **options).candidates[0].kl == 0
    assert size <= server.bytes_sent < 1.5 * size
    server.sent.clear()
    paths = [tmp_path / f"{name}.safetensors" for name in ("remote", "local")]
    for source, path in zip((url, model), paths, strict=True):
        qtool.files.calibrate(source, path, **options)
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert size <= server.bytes_sent < 1.5 * size
