import numpy as np
import pytest

from tests.support.helpers import read_safetensors


@pytest.mark.peers
def test_int4_beats_q4_0_on_a_real_model():
    pytest.importorskip("gguf")
    hub = pytest.importorskip("huggingface_hub")
    from benchmarks.quality import MODEL, ROWS, encoded

    tensors = read_safetensors(hub.hf_hub_download(MODEL, "model.safetensors"))
    weights = {n: t.astype(np.float32) for n, t in tensors.items() if n.endswith("_proj.weight")}
    ours, theirs = (encoded(weights, ROWS[row])[1:] for row in ("int4 mse", "Q4_0"))
    assert ours[1] == theirs[1] == 4.5
    assert ours[0] >= theirs[0] + 0.4
