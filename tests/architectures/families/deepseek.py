"""DeepSeek-V2 and V3, and the models that are built like them."""

import ml_dtypes
import numpy as np

from tests.architectures.case import ABSENT, TINY, Case, Converter, Release
from tests.architectures.settings import ROPES, USUAL, old_rope
from tests.support.llama_cpp import NEWER
from tests.support.mixtures import add_draft_layer
from tests.support.model_folders import edit_json, edit_tensors

ATTENTION = TINY | {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "rms_norm_eps": 1e-6,
}
EXPERTS = {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.7,
}
GROUPS = {"n_group": 4, "topk_group": 2}
SIGMOID = {"norm_topk_prob": True, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def yarn(mscale):
    betas = {"beta_fast": 32, "beta_slow": 1}
    return old_rope(YARN | betas | {"mscale": mscale, "mscale_all_dim": mscale})


V3 = ATTENTION | EXPERTS | GROUPS | SIGMOID | yarn(1.0) | {"num_nextn_predict_layers": 1}
V2_LITE = ATTENTION | EXPERTS | yarn(0.707) | {"q_lora_rank": None, "n_group": 1, "topk_group": 1}
V2_LITE |= {"scoring_func": "softmax", "topk_method": "greedy", "norm_topk_prob": False}
GLM = ATTENTION | EXPERTS | {"rope_theta": 1e6, "n_group": 1, "topk_group": 1}
GLM |= {"rms_norm_eps": 1e-5, "norm_topk_prob": True, "num_nextn_predict_layers": 1}


#: With many heads, the indexer's scores are never 0 for several keys, so its choice is clear.
V4 = {
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-3,
    "head_dim": 32,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 48,
    "sliding_window": 24,
    "compress_ratios": [0, 4, 128],
    "compress_rope_theta": 9000.0,
    "index_n_heads": 32,
    "index_head_dim": 64,
    "index_topk": 16,
    "moe_intermediate_size": 32,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "num_hash_layers": 1,
    "routed_scaling_factor": 1.7,
    "swiglu_limit": 1.5,
    "hc_sinkhorn_iters": 3,
    "hc_eps": 1e-3,
} | old_rope(YARN | {"beta_fast": 32, "beta_slow": 1})


def with_random_expert_table(model):
    import torch

    table = model.model.layers[0].mlp.gate.tid2eid
    table.copy_(torch.rand(len(table), V4["n_routed_experts"]).argsort()[:, : table.shape[1]])


def as_v4_is_published(folder):
    """transformers saves a few tensors under other names. The experts are MXFP4."""
    random = np.random.default_rng(0)
    names = {"model.": "", "embed_tokens": "embed", "hc_head.hc": "hc_head"}
    names |= {"attn.norm": "attn.kv_norm"}

    def published(saved):
        tensors = {}
        for name, tensor in saved.items():
            for theirs, usual in names.items():
                name = name.replace(theirs, usual)
            tensors[name] = tensor
            if ".experts." in name:
                rows, columns = tensor.shape
                tensors[name] = random.integers(-128, 128, (rows, columns // 2), np.int8)
                scales = random.integers(122, 124, (rows, columns // 32), np.uint8)
                tensors[name.replace(".weight", ".scale")] = scales.view(ml_dtypes.float8_e8m0fnu)
        return tensors

    edit_tensors(folder, published)
    quantization = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    edit_json(folder / "config.json", expert_dtype="fp4", quantization_config=quantization)


CASES = [
    Case(
        name="deepseek-v3",
        architecture="deepseek2",
        model_class="DeepseekV3ForCausalLM",
        config=V3,
        verbatim=True,
        tokenizer="deepseek",
        publish=add_draft_layer,
        draws={
            "rope": [
                *ROPES[1:3],
                *ROPES[4:7],
                old_rope({"type": "linear", "factor": 3.0, "mscale_all_dim": 2.0}),
                old_rope(YARN | {"mscale_all_dim": 1.0}),
            ],
            "attention": [
                {"rope_interleave": False},
                {"q_lora_rank": None, "rope_interleave": False},
                {"attention_bias": True},
            ],
            "experts": [
                {"norm_topk_prob": False},
                {"n_group": 2, "topk_group": 2},
                {"first_k_dense_replace": ABSENT},
                {"n_shared_experts": 0},
                {"routed_scaling_factor": ABSENT},
            ],
            **{topic: USUAL[topic] for topic in ("tying", "epsilon")},
        },
    ),
    Case(
        name="deepseek-v2-lite",
        architecture="deepseek2",
        model_class="DeepseekV2ForCausalLM",
        config=V2_LITE,
        verbatim=True,
        tokenizer="deepseek",
        converter=Converter(
            prepare=lambda folder: edit_json(folder / "config.json", q_lora_rank=0),
        ),
        draws={
            "experts": [
                {"norm_topk_prob": True},
                GROUPS,
                GROUPS | {"topk_method": "group_limited_greedy"},
                {"mlp_bias": True},
            ],
            "attention": [{"rope_interleave": False}, {"q_lora_rank": 32}],
        },
    ),
    Case(
        name="glm-4.7-flash",
        architecture="deepseek2",
        model_class="Glm4MoeLiteForCausalLM",
        config=GLM,
        verbatim=True,
        tokenizer="glm",
        publish=add_draft_layer,
        converter=Converter(
            options=["--no-mtp"],
            prepare=lambda folder: edit_json(folder / "config.json", scoring_func="sigmoid"),
            differs={"*.unknown_token_id": "the converter names one, though no text needs it"},
        ),
        draws={
            "experts": [
                {"first_k_dense_replace": 0},
                {"mlp_layer_types": ["sparse", "sparse"]},
                {"mlp_layer_types": ["sparse", "dense"]},
            ]
        },
    ),
    Case(
        name="deepseek-v4",
        architecture="deepseek4",
        model_class="DeepseekV4ForCausalLM",
        config=V4,
        verbatim=True,
        tokenizer="deepseek",
        adjust=with_random_expert_table,
        publish=as_v4_is_published,
        builds=[NEWER],
        converter=Converter(differs={"*.ffn_gate_inp.*": "here alone it leaves routers narrow"}),
        warnings={"already quantized": "a budget may give the experts another type"},
        draws={
            "rope": [
                old_rope(ABSENT, theta=ABSENT),
                old_rope({"type": "linear", "factor": 3.0}),
                old_rope(YARN | {"attention_factor": 1.4}),
                {"qk_rope_head_dim": ABSENT},
            ],
            "attention": [
                {"compress_ratios": ABSENT},
                {"compress_rate_csa": 8},
                {"index_head_dim": 32},
                {"hc_mult": 2},
            ],
            "experts": [{"norm_topk_prob": False}, {"scoring_func": "sigmoid"}],
            "tying": USUAL["tying"][:1],
        },
    ),
]


def published_yarn(factor, mscale, beta_fast=32):
    scaling = {"type": "yarn", "factor": factor, "original_max_position_embeddings": 4096}
    scaling |= {"beta_fast": beta_fast, "beta_slow": 1, "mscale": mscale, "mscale_all_dim": mscale}
    return {"rope_scaling": scaling, "max_position_embeddings": 4096 * factor}


LITE = published_yarn(40, 0.707) | {"first_k_dense_replace": 1, "num_experts_per_tok": 6}
LARGE = LITE | {"hidden_size": 5120, "intermediate_size": 12288, "moe_intermediate_size": 1536}
LARGE |= {"num_hidden_layers": 60, "num_attention_heads": 128, "n_routed_experts": 160}
LARGE |= {"topk_method": "group_limited_greedy", "n_group": 8, "topk_group": 3}
LARGE |= {"routed_scaling_factor": 16.0}
LITE |= {"hidden_size": 2048, "intermediate_size": 10944, "moe_intermediate_size": 1408}
LITE |= {"num_hidden_layers": 27, "num_attention_heads": 16, "q_lora_rank": None}
KIMI = published_yarn(32, 1.0, beta_fast=1.0) | {"architectures": ["DeepseekV3ForCausalLM"]}
KIMI |= {"vocab_size": 163840, "num_attention_heads": 64, "num_key_value_heads": 64}
KIMI |= {"n_routed_experts": 384, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
KIMI |= {"rope_theta": 50000.0, "routed_scaling_factor": 2.827}
FLASH = {"compress_ratios": [0, 0] + [4, 128] * 20 + [4, 0], "qk_rope_head_dim": 64}
FLASH |= {"rope_scaling": YARN | {"factor": 16, "original_max_position_embeddings": 65536}}
RELEASES = [
    Release("DeepSeek-V2-Lite", "deepseek2", "deepseek_v2", 15_706_484_224, LITE),
    Release("DeepSeek-V2", "deepseek2", "deepseek_v2", 235_741_434_880, LARGE),
    Release("DeepSeek-V3", "deepseek2", "deepseek_v3", 671_026_419_200, published_yarn(40, 1.0)),
    Release("Kimi-K2", "deepseek2", "kimi_k2", 1_026_408_232_448, KIMI),
    Release("GLM-4.7-Flash", "deepseek2", "glm4_moe_lite", 29_943_393_920, {"rope_theta": 1e6}),
    Release("DeepSeek-V4-Flash", "deepseek4", "deepseek_v4", 284_334_567_511, FLASH),
]
