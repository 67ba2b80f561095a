"""Gemma, and Muse, which is built like it."""

from dataclasses import replace

from qtool.conversion.mlx.families.shared import NO_BIAS, experts_in, period_of, uneven_layers
from qtool.conversion.mlx.family import UNSCALED, Family
from qtool.jsontext import Json
from qtool.models.rules.config import SLIDING, ModelConfig


def _gemma2_entries(config: ModelConfig) -> Json:
    """mlx-lm always caps the logits. A cap far above them all does nothing."""
    caps = ("attn_logit_softcapping", "final_logit_softcapping")
    return {cap: config.number(cap, 2.0**20) for cap in caps}


def _gemma3_entries(config: ModelConfig) -> Json:
    base = config.number(f"rope_parameters.{SLIDING}.rope_theta")
    return {"sliding_window_pattern": period_of(config), "rope_local_base_freq": base}


def _gemma4_entries(config: ModelConfig) -> Json:
    """mlx-lm's defaults are those of one release, and not those of transformers."""
    return {
        "num_kv_shared_layers": config.get("num_kv_shared_layers", 0),
        "use_double_wide_mlp": config.get("use_double_wide_mlp", False),
        "final_logit_softcapping": config.get("final_logit_softcapping"),
    }


def _gemma4_obstacle(config: ModelConfig) -> str | None:
    heads = config.get("num_global_key_value_heads", config.kv_heads)
    if heads != config.kv_heads and not config.get("attention_k_eq_v"):
        return "all its layers must have as many key and value heads, unless attention_k_eq_v"
    return None


_GEMMA4 = Family(
    entries=_gemma4_entries,
    obstacle=_gemma4_obstacle,
    has_rope_per_layer_type=True,
    window="listed",
    as_in_gguf=experts_in("experts.switch_glu"),
)


def _muse_entries(config: ModelConfig) -> Json:
    """Both programs only ask whether each layer's base is 0."""
    base = config.number("rope_parameters.rope_theta")
    return {"layer_rope_theta": [base if own else 0 for own in config.items("layer_rope_theta")]}


FAMILIES = {
    "gemma2": Family(
        entries=_gemma2_entries, assumes=NO_BIAS, ropes=UNSCALED, window="ignored", head="tied"
    ),
    "gemma3_text": Family(
        entries=_gemma3_entries,
        assumes=NO_BIAS | {"final_logit_softcapping": None},
        obstacle=uneven_layers,
        window="listed",
    ),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": replace(_GEMMA4, wrapper="gemma4_unified"),
    "muse_glimmer_text": Family(entries=_muse_entries, ropes=UNSCALED, window="listed", prefix=""),
}
