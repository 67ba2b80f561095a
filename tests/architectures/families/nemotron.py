"""Nemotron-H, and Nemotron 3's mixture of experts."""

from tests.architectures.case import ABSENT, TINY, Case, Converter, Release, changed
from tests.support.model_folders import edit_json

NEMOTRON = changed(TINY, {"rms_norm_eps": ABSENT}) | {
    "num_hidden_layers": 3,
    "head_dim": 32,
    "layer_norm_epsilon": 1e-3,
    "mamba_num_heads": 12,
    "mamba_head_dim": 16,
    "n_groups": 3,
    "ssm_state_size": 16,
    "conv_kernel": 3,
    "chunk_size": 32,
    "time_step_limit": [0.0, float("inf")],
}
EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 96,
    "moe_latent_size": 32,
    "routed_scaling_factor": 2.5,
}
DIFFERS = {
    "*.layer_norm_rms_epsilon": "the converter may leave it out, but b9222 needs it",
    "*.rope.*": "there is no rope",
}


def hide_from_transformers(folder):
    """Or its defaults for experts make the converter take a dense model for a mixture."""
    edit_json(folder / "config.json", model_type="unknown")


CASES = [
    Case(
        name="nemotron-h",
        architecture="nemotron_h",
        model_class="NemotronHForCausalLM",
        config=NEMOTRON | {"hybrid_override_pattern": "M*-"},
        verbatim=True,
        converter=Converter(prepare=hide_from_transformers, differs=DIFFERS),
        tokenizer="nemotron",
        draws={
            "layers": [
                {"layers_block_type": ["mlp", "attention", "mamba"]},
                {"hybrid_override_pattern": ABSENT} | EXPERTS,
            ],
            "biases": [{"mlp_bias": True}, {"use_bias": True}, {"mamba_conv_bias": False}],
            "mamba": [{"mamba_n_groups": 2}, {"mamba_dt_limit": [0.0, 0.5]}],
            "activation": [{"mlp_hidden_act": "silu"}],
            "tying": [{"tie_word_embeddings": True}],
        },
    ),
    Case(
        name="nemotron-moe",
        architecture="nemotron_h_moe",
        model_class="NemotronHForCausalLM",
        config=NEMOTRON | EXPERTS | {"hybrid_override_pattern": "M*E"},
        converter=Converter(differs=DIFFERS),
        tokenizer="nemotron",
        draws={
            "latent": [{"moe_latent_size": ABSENT}],
            "routing": [{"norm_topk_prob": False}, {"n_group": 2, "topk_group": 1}],
            "biases": [{"mlp_bias": True}],
            "drafts": [{"num_nextn_predict_layers": 1}],
        },
    ),
]

RELEASES = [
    Release(
        "Nemotron-Nano-9B-v2",
        "nemotron_h",
        "nemotron_h",
        8_888_227_328,
        {
            "hybrid_override_pattern": "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-",
            "hidden_size": 4480,
            "intermediate_size": 15680,
            "num_attention_heads": 40,
            "mamba_head_dim": 80,
            "time_step_limit": [0.0, float("inf")],
        },
    ),
    Release(
        "Nemotron-3-Nano-30B-A3B",
        "nemotron_h_moe",
        "nemotron_h",
        31_577_940_288,
        {
            "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
            "hidden_size": 2688,
            "num_key_value_heads": 2,
            "mamba_num_heads": 64,
            "n_routed_experts": 128,
            "num_experts_per_tok": 6,
            "moe_intermediate_size": 1856,
            "moe_shared_expert_intermediate_size": 3712,
            "routed_scaling_factor": 2.5,
        },
    ),
]
