"""Embedders are judged by the cosines that sentence-transformers gives, and are calibrated."""

import numpy as np
import pytest

import qtool
from tests.support import torch_models
from tests.support.helpers import refused, run
from tests.support.torch_models import PASSAGE

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]

PARAGRAPHS = [PASSAGE[60 * n : 60 * n + 20 + n % 40].strip() for n in range(100)]


@pytest.fixture
def paragraphs(text, tmp_path):
    (path := tmp_path / "paragraphs.txt").write_text("\n\n".join(PARAGRAPHS), encoding="utf-8")
    return path


def embedder(folder, pooling="mean", dense=False):
    library = pytest.importorskip("sentence_transformers")
    import torch
    import transformers
    from sentence_transformers import models

    torch.manual_seed(0)
    config = transformers.BertConfig(**torch_models.SIZES | {"pad_token_id": 256})
    transformers.BertModel(config).save_pretrained(bare := folder.with_name("bare"))
    torch_models.save_tokenizer(bare, adds_bos=True, pad_token="<s>")
    modules = [models.Transformer(str(bare)), models.Pooling(64, pooling)]
    modules += [models.Dense(64, 32)] if dense else []
    library.SentenceTransformer(modules=modules, device="cpu").save(
        str(folder), create_model_card=False
    )
    return folder


@pytest.mark.parametrize(
    ("pooling", "dense"), [("mean", True), ("cls", False), ("lasttoken", False)]
)
def test_cosines_are_those_of_sentence_transformers(pooling, dense, paragraphs, tmp_path):
    model, coarse = embedder(tmp_path / "model", pooling, dense), tmp_path / "int3"
    from sentence_transformers import SentenceTransformer

    qtool.files.quantize(model, coarse, layout="qtool", type="int3")
    qtool.files.dequantize(coarse, tmp_path / "decoded")
    ours, theirs = (
        SentenceTransformer(str(folder), device="cpu").encode(PARAGRAPHS, normalize_embeddings=True)
        for folder in (model, tmp_path / "decoded")
    )
    losses = 1 - np.sum(ours * theirs, 1)
    result = qtool.files.evaluate(model, coarse, text=paragraphs, threads=1)
    (entry,) = result.candidates
    assert result.summary.paragraphs == 100 and "kl" not in entry
    assert [1 - entry.cosine, 1 - entry.cosine_min] == pytest.approx(
        [losses.mean(), losses.max()], rel=0.01
    )


def test_the_gate_and_calibration(paragraphs, tmp_path):
    model, stats = embedder(tmp_path / "model"), tmp_path / "stats.safetensors"
    assert qtool.files.calibrate(model, stats, tokens=4096, threads=1).summary.bundled_text
    files = [tmp_path / f"{name}.safetensors" for name in ("plain", "calibrated", "tuned")]
    qtool.files.quantize(model, files[0], type="int3")
    qtool.files.quantize(model, files[1], type="int3", calibration=stats)
    qtool.files.quantize(model, files[2], type="int3", tune=True, text=paragraphs, tokens=2048)
    plain, calibrated, tuned = qtool.files.evaluate(model, files, text=paragraphs).candidates
    assert tuned.cosine > calibrated.cosine
    assert 1 - calibrated.cosine < 0.85 * (1 - plain.cosine)
    arguments = "evaluate", model, *files[:2], "--text", paragraphs, "--tokens=1000"
    gate = f"--min-cosine={(plain.cosine + calibrated.cosine) / 2}"
    assert "FAILED: 1 of 2 within --min-cosine" in run(*arguments, gate, status=1).out
    assert "its gate is --min-cosine" in refused(*arguments, "--max-kl=1")
