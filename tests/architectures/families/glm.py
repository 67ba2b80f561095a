"""GLM-4.5, with its draft layer."""

from tests.architectures.case import ABSENT, TINY, Case, Converter, Release
from tests.architectures.settings import USUAL
from tests.support.mixtures import add_draft_layer

GLM4 = TINY | {
    "head_dim": 32,
    "rope_theta": 1e6,
    "partial_rotary_factor": 0.5,
    "attention_bias": True,
    "use_qk_norm": True,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}

UNKNOWN_TOKEN = {"*.unknown_token_id": "the converter names one, though no text needs it"}

CASES = [
    Case(
        name="glm4moe",
        architecture="glm4moe",
        model_class="Glm4MoeForCausalLM",
        config=GLM4,
        verbatim=True,
        tokenizer="glm",
        publish=add_draft_layer,
        unloaded=r"layers\.2\.",
        converter=Converter(differs=UNKNOWN_TOKEN),
        draws={
            "rope": USUAL["rope"][1:5],
            **{topic: USUAL[topic] for topic in ("heads", "biases", "tying")},
            "attention": [{"use_qk_norm": False}, {"partial_rotary_factor": ABSENT}],
            "experts": [
                {"n_group": 3, "topk_group": 2},
                {"norm_topk_prob": False},
                {"n_shared_experts": 2},
                {"first_k_dense_replace": 0},
            ],
        },
    ),
]

AIR = {"head_dim": 128, "attention_bias": True, "rope_theta": 1000000, "rope_scaling": None}
LARGE = AIR | {"hidden_size": 5120, "intermediate_size": 12288, "moe_intermediate_size": 1536}
LARGE |= {"num_hidden_layers": 92, "first_k_dense_replace": 3, "n_routed_experts": 160}
LARGE |= {"use_qk_norm": True, "routed_scaling_factor": 2.5}
RELEASES = [
    Release("GLM-4.5-Air", "glm4moe", "glm4_moe", 106_852_251_264, AIR),
    Release("GLM-4.6", "glm4moe", "glm4_moe", 352_797_829_024, LARGE),
]
