"""GLM-5.3-Flash, with its draft layer and a vision tower that is left out."""

from tests.architectures.case import ABSENT, TINY, Case, Converter, Release
from tests.architectures.families.glm import UNKNOWN_TOKEN
from tests.support.llama_cpp import NEWER
from tests.support.mixtures import add_draft_layer

LINEAR, SPARSE = "linear_attention", "deepseek_sparse_attention"
KDA = {"num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 3, "gate_lower_bound": -3.0}
#: With many heads, the indexer's scores are never 0 for several keys, so its choice is clear.
GLM5 = TINY | {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "layer_types": [LINEAR, SPARSE, SPARSE],
    "indexer_types": ["full", "full", "shared"],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "first_k_dense_replace": 1,
    "linear_attn_config": KDA,
    "mla_use_nope": True,
    "q_lora_rank": 96,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "v_head_dim": 24,
    "index_n_heads": 32,
    "index_head_dim": 64,
    "index_topk": 64,
    "index_kpool": 4,
    "moe_intermediate_size": 32,
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "scoring_func": "sigmoid",
    "routed_scaling_factor": 1.7,
    "swiglu_limit": 1.5,
    "hc_sinkhorn_iters": 3,
    "hc_eps": 1e-3,
    "num_nextn_predict_layers": 1,
}
TOWER = {"depth": 1, "num_heads": 2, "hidden_size": 16, "intermediate_size": 16, "patch_size": 2}
TOWER |= {"out_hidden_size": 64, "projection_intermediate_size": 16}

CASES = [
    Case(
        name="glm5-next",
        architecture="glm5-next",
        model_class="Glm5NextForConditionalGeneration",
        config={"text_config": GLM5, "vision_config": TOWER},
        verbatim=True,
        tokenizer="glm",
        publish=add_draft_layer,
        builds=[NEWER],
        seed=1,
        unloaded=r"layers\.3\.",
        converter=Converter(differs=UNKNOWN_TOKEN),
        warnings={"only the text model": "llama.cpp's vision for this family is not converted"},
        draws={
            "linear": [
                {"linear_attn_config": KDA | {"gate_lower_bound": None, "safe_gate": False}},
                {"linear_attn_config": KDA | {"gate_lower_bound": None}},
                {"linear_attn_config": KDA | {"num_heads": 2}},
            ],
            "indexer": [
                {"indexer_types": ABSENT, "index_kpool_always_select_tail": False},
                {"indexer_types": ABSENT, "index_topk_pattern": "FFS"},
                {"index_head_dim": 32},
            ],
            "experts": [{"n_group": 3, "topk_group": 2}, {"norm_topk_prob": False}],
        },
    ),
]

FLASH = {
    "head_dim": 0,
    "index_kpool": 4,
    "layer_types": [LINEAR, LINEAR, LINEAR, SPARSE] * 11 + [LINEAR],
    "linear_attn_config": {"num_heads": 64, "head_dim": 128, "gate_lower_bound": -5.0},
}
RELEASES = [
    Release("GLM-5.3-Flash", "glm5-next", "glm5_next", 313_326_811_966, {"text_config": FLASH}),
]
