"""NVFP4 with its activations, from calibrating to running."""

import pytest

from qtool import files
from tests.support.helpers import read_safetensors

ATTENTION = "model.layers.0.self_attn"


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore")
def test_evaluate_rounds_activations_as_transformers_does(specimens, tmp_path):
    """Tuned, so that the fused layers must keep one global scale through that too."""
    torch = pytest.importorskip("torch")
    specimen = specimens("qwen3")
    options = {"layout": "compressed-tensors", "tune": True, "text": specimen.text, "tokens": 1024}
    files.quantize(specimen.folder, both := tmp_path / "both", activations="nvfp4", **options)
    files.dequantize(both, weights := tmp_path / "weights")
    stored = read_safetensors(both)
    assert len({stored[f"{ATTENTION}.{p}_proj.weight_global_scale"].item() for p in "qkv"}) == 1

    scores = files.evaluate(specimen.folder, both, weights, text=specimen.text, tokens=256)
    ids = specimen.reference.tokenizer.encode(specimen.text.read_text())[:256]
    expected = torch.tensor(specimen.reference.logits(ids)).log_softmax(-1)
    model = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(both)
    with torch.no_grad():
        actual = model(torch.tensor([ids])).logits[0].float().log_softmax(-1)
    kl = (expected.exp() * (expected - actual)).sum(-1).mean().item()
    assert scores.candidates[0].kl == pytest.approx(kl, rel=0.15)
    assert scores.candidates[1].kl < 0.7 * kl
