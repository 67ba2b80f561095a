"""Qwen2 and Qwen3, with Qwen3's mixture of experts and its embedder."""

from tests.architectures.case import ABSENT, TINY, Case, Converter, Embedder
from tests.architectures.settings import ROPES, USUAL, WINDOWS, layer_types

QWEN3 = TINY | {"rope_theta": 1e6, "head_dim": 32}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
DRAWS = USUAL | {"window": WINDOWS + layer_types(2)}

CASES = [
    Case(
        name="qwen2",
        architecture="qwen2",
        model_class="Qwen2ForCausalLM",
        config=TINY | {"rope_theta": 1e6, "rope_scaling": YARN, "tie_word_embeddings": True},
        converter=Converter(differs={"*.unknown_token_id": "it overlooks the class's default"}),
        draws=DRAWS,
    ),
    Case(
        name="qwen3",
        architecture="qwen3",
        model_class="Qwen3ForCausalLM",
        config=QWEN3,
        draws=DRAWS,
    ),
    Case(
        name="qwen3-embedding",
        architecture="qwen3",
        model_class="Qwen3Model",
        config=QWEN3 | {"tie_word_embeddings": True},
        embedder=Embedder(pooling="lasttoken"),
    ),
    Case(
        name="qwen3moe",
        architecture="qwen3moe",
        model_class="Qwen3MoeForCausalLM",
        config=QWEN3 | EXPERTS | {"norm_topk_prob": True},
        draws={
            "rope": ROPES[::2],
            "window": WINDOWS,
            "biases": USUAL["biases"],
            "tying": USUAL["tying"],
            "experts": [
                {"norm_topk_prob": False},
                {"norm_topk_prob": ABSENT},
                {"mlp_only_layers": [0]},
                {"decoder_sparse_step": 2},
                {"num_experts": ABSENT, "num_local_experts": 3},
            ],
        },
    ),
]
