"""Qwen's experimental fourth generation."""

import json

import numpy as np

from tests.architectures.case import ABSENT, Case, Converter, Release, Token, changed
from tests.architectures.families.qwen3vl import IMAGE_TOKENS, VISION, with_tower
from tests.architectures.families.qwen35 import (
    EXPERTS,
    FULL,
    LINEAR,
    PUBLISHED,
    QWEN35,
    UNKNOWN_TOKEN,
    WITH_DRAFT,
)
from tests.support.llama_cpp import NEWER
from tests.support.model_folders import edit_json, edit_tensors

TEXT = changed(QWEN35 | EXPERTS | WITH_DRAFT, {"intermediate_size": ABSENT}) | {
    "layer_types": [LINEAR, LINEAR, FULL],
    "output_gate_type": "sigmoid",
    "hc_count": 3,
    "hc_lowrank": 32,
    # With few heads, many blocks would tie at a score of 0.
    "indexer_n_heads": 12,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "ple_conv_kernel_size": 3,
    "heads_per_ngram": 1,
    "ngram_vocab_size_base": 90,
    "make_ngram_vocab_size_divisible_by": 4,
    "split_ngram_parts": 8,
    "seed": 7,
    # As published, the token that ends n-grams is not the one that ends a turn.
    "eos_token_id": Token("<|endoftext|>"),
}


def as_published(folder):
    """Add a draft layer, and constants of the hash that do not follow from the config's seed."""

    def with_draft(tensors):
        random, draft = np.random.default_rng(0), {}
        for name, tensor in tensors.items():
            inner = name.removeprefix("model.language_model.")
            if inner.startswith(("layers.2.", "hyper_connection_mixer.")):
                draft[f"mtp.{inner.replace('layers.2.', 'layers.0.')}"] = random.permuted(tensor)
        norm = draft["mtp.hyper_connection_mixer.hc_norm.weight"]
        draft["mtp.pre_fc_norm_hidden.weight"] = random.permuted(norm)
        draft["mtp.pre_fc_norm_embedding.weight"] = norm[:64]
        for part in ("embedding", "hidden"):
            draft[f"mtp.fc_{part}.weight"] = random.normal(0, 0.1, (64, 64)).astype(norm.dtype)
        return tensors | draft

    edit_tensors(folder, with_draft)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | {"seed": 8})


CASES = [
    Case(
        name="qwen4exp",
        architecture="qwen4exp",
        model_class="Qwen4ExpForConditionalGeneration",
        config=with_tower(TEXT),
        verbatim=True,
        tokenizer="qwen35",
        special_tokens=tuple(IMAGE_TOKENS.values()),
        publish=as_published,
        builds=[NEWER],
        vision=VISION,
        converter=Converter(
            differs=UNKNOWN_TOKEN
            | {
                "*.compress_ratios": "the converter looks for an older name of the layers' type",
                "*.indexer.?_proj.weight": "qtool widens what llama-quantize never narrows",
            },
            wrong="its file skips the indexer",
        ),
        draws={
            "n-grams": [{"ple_layer_ids": []}, {"ple_layer_ids": [1, 2]}],
            "gates": [{"output_gate_type": ABSENT}],
        },
    )
]

_FLASH_NEXT = PUBLISHED | {
    "hidden_size": 2560,
    "num_hidden_layers": 48,
    "num_attention_heads": 24,
    "partial_rotary_factor": 0.25,
    "linear_num_value_heads": 48,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "output_gate_type": "sigmoid",
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "split_ngram_parts": 128,
    "eos_token_id": 248044,
}

RELEASES = [
    Release(
        "Qwen3.8-Flash-Next", "qwen4exp", "qwen4_exp", 176_943_899_520, {"text_config": _FLASH_NEXT}
    )
]
