"""`calibrate` and `evaluate` with the model, its tokenizer and the text all at URLs."""

import pytest

from tests.support import torch_models
from tests.support.helpers import run

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]


def test_a_model_runs_from_a_url_as_it_does_locally(server, served, out):
    pytest.importorskip("transformers")
    run("quantize", torch_models.make(served / "model"), served / "q.safetensors")
    (served / "text.txt").write_text(torch_models.PASSAGE, encoding="utf-8")

    def outcome(root):
        options = "--text", f"{root}/text.txt", "--tokens", 256, "--threads", 1, "--json"
        run("calibrate", f"{root}/model", out / "stats.safetensors", *options)
        report = run("evaluate", f"{root}/model", f"{root}/q.safetensors", *options)
        return (out / "stats.safetensors").read_bytes(), report.out.replace(str(root), "")

    assert outcome(server.url) == outcome(served)
