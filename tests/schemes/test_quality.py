import numpy as np
import pytest

import qtool
from tests.support.helpers import read_safetensors
from tests.support.hub import download_files


@pytest.mark.peers
def test_int4_beats_q4_0_on_a_real_model():
    gguf = pytest.importorskip("gguf")
    q4_0 = gguf.GGMLQuantizationType.Q4_0
    (path,) = download_files("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    our_noise = their_noise = 0.0
    for name, stored in read_safetensors(path).items():
        if name.endswith("_proj.weight"):
            weight = stored.astype(np.float32)
            ours = qtool.quantize(stored, "int4", scale_dtype="float16")
            assert ours.block_shape == (1, 32)  # so that both take 4.5 bits a value
            theirs = gguf.dequantize(gguf.quantize(weight, q4_0), q4_0)
            our_noise += np.square(qtool.dequantize(ours, "float32") - weight).sum(dtype=float)
            their_noise += np.square(theirs - weight).sum(dtype=float)
    assert 10 * np.log10(their_noise / our_noise) >= 0.4
