"""Merging stays within the bound on memory at the sizes of a 30B mixture."""

import numpy as np
import pytest

from tests.support.adapters import write_adapter
from tests.support.helpers import peak_megabytes
from tests.support.small_checkpoints import write_json, write_sparse

pytestmark = pytest.mark.slow

EXPERTS, WIDTH, INNER, TOKENS, RANK = 128, 2048, 768, 151_936, 16
LAYER = "model.layers.0.mlp.experts"


def ones(*shape):
    return np.full(shape, 0.01, np.float32)


@pytest.mark.parametrize("case", ["fused experts", "dora on the embedding"])
def test_a_large_tensor_is_merged_in_pieces(tmp_path, case):
    if case == "fused experts":
        module, name, shape = LAYER, f"{LAYER}.gate_up_proj", [EXPERTS, 2 * INNER, WIDTH]
        own = {
            "lora_A.weight": (EXPERTS * RANK, WIDTH),
            "lora_B.weight": (2 * INNER, EXPERTS * RANK),
        }
        options = {"target_parameters": ["experts.gate_up_proj"]}
    else:
        module, name, shape = "model.embed_tokens", "model.embed_tokens.weight", [TOKENS, WIDTH]
        own = {"lora_embedding_A": (RANK, TOKENS), "lora_embedding_B": (WIDTH, RANK)}
        own["lora_magnitude_vector"], options = (WIDTH,), {"use_dora": True}
    base = tmp_path / "base"
    write_json(base / "config.json", {"architectures": ["Qwen3MoeModel"]})
    write_sparse(base / "model.safetensors", {name: ("BF16", shape)})
    factors = {f"{module}.{part}": ones(*size) for part, size in own.items()}
    lora = write_adapter(tmp_path / "lora", factors, r=RANK, **options)
    out = tmp_path / "out.safetensors"
    options = "--base", base, "--type", "int4", "--method", "minmax", "--threads", 8
    assert peak_megabytes("quantize", lora, out, *options) < 256
