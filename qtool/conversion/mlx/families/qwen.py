"""Qwen's models."""

from dataclasses import replace

from qtool.conversion.mlx.families.shared import (
    EXPERTS,
    NO_BIAS,
    USUAL_HEADS,
    period_of,
    uneven_layers,
)
from qtool.conversion.mlx.family import UNSCALED, Family
from qtool.jsontext import Json
from qtool.models.rules.config import ModelConfig


def _qwen_moe_entries(config: ModelConfig) -> Json:
    return {"decoder_sparse_step": 1, "mlp_only_layers": []}


def _qwen_hybrid_entries(config: ModelConfig) -> Json:
    return {"full_attention_interval": period_of(config)}


_QWEN3 = Family(assumes=NO_BIAS)
_QWEN3_MOE = replace(_QWEN3, entries=_qwen_moe_entries, ropes=UNSCALED, as_in_gguf=EXPERTS)
_QWEN_HYBRID = Family(
    entries=_qwen_hybrid_entries,
    obstacle=uneven_layers,
    as_in_gguf=EXPERTS,
    shifted_norms=("_layernorm.weight", "model.norm.weight", ".q_norm.weight", ".k_norm.weight"),
)


FAMILIES = {
    "qwen2": Family(assumes=USUAL_HEADS),
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3_MOE,
    "qwen3_vl_text": _QWEN3,
    "qwen3_vl_moe_text": replace(_QWEN3_MOE, head="own"),
    "qwen3_next": replace(
        _QWEN_HYBRID, entries=lambda c: _qwen_hybrid_entries(c) | _qwen_moe_entries(c)
    ),
    "qwen3_5_text": replace(_QWEN_HYBRID, wrapper="qwen3_5"),
    "qwen3_5_moe_text": replace(
        _QWEN_HYBRID,
        wrapper="qwen3_5_moe",
        entries=lambda config: _qwen_hybrid_entries(config) | {"norm_topk_prob": True},
    ),
}
