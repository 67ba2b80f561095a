"""Granite, LFM and Nemotron."""

from dataclasses import replace

from qtool.conversion.mlx.families.shared import (
    SPARSE_EXPERTS,
    USUAL_HEADS,
    experts_in,
    router_entries,
    router_obstacle,
    unmixed_layers,
)
from qtool.conversion.mlx.family import UNSCALED, Family
from qtool.jsontext import Json
from qtool.models.rules.config import FULL, ModelConfig

#: transformers' way of writing infinity in JSON, which mlx-lm reads too.
_UNLIMITED = [0.0, {"__float__": "Infinity"}]


def _granite_entries(config: ModelConfig) -> Json:
    factors = ("attention_multiplier", "embedding_multiplier", "residual_multiplier")
    entries: Json = {key: config.number(key, 1) for key in (*factors, "logits_scaling")}
    return entries | {key: bool(config.get(key)) for key in ("attention_bias", "mlp_bias")}


def _granite_hybrid_entries(config: ModelConfig) -> Json:
    has_rope = config.get("position_embedding_type") == "rope"
    return _granite_entries(config) | {
        "mlp_bias": False,
        "layer_types": ["attention" if kind == FULL else "mamba" for kind in config.layer_types],
        "position_embedding_type": "rope" if has_rope else "nope",
        "time_step_limit": config.get("time_step_limit", _UNLIMITED),
    }


def _granite_hybrid_obstacle(config: ModelConfig) -> str | None:
    is_grouped = config.get("n_groups") != 1 and set(config.layer_types) != {FULL}
    return "mamba_n_groups must be 1, as its norm spans all groups" if is_grouped else None


def _granite_hybrid_modules(config: ModelConfig) -> dict[str, str]:
    """Without experts, the shared network is an ordinary one."""
    dense = {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}
    return SPARSE_EXPERTS(config) if config.experts else dense


def _lfm2_entries(config: ModelConfig) -> Json:
    attending = [number for number, kind in enumerate(config.layer_types) if kind == FULL]
    return {"full_attn_idxs": attending, "conv_bias": False, "block_dim": config.width}


def _nemotron_entries(config: ModelConfig) -> Json:
    biases = {"attention_bias": False, "mamba_proj_bias": False, "use_bias": False}
    entries = biases | {"mlp_bias": bool(config.get("mlp_bias")), "hybrid_override_pattern": None}
    return entries | (router_entries(config) | {"n_shared_experts": 1} if config.experts else {})


_LFM2 = Family(
    is_never_wrapped=True,
    entries=_lfm2_entries,
    assumes=USUAL_HEADS,
    obstacle=unmixed_layers,
    ropes=UNSCALED,
    head="tied",
)


FAMILIES = {
    "granite": Family(entries=_granite_entries, assumes=USUAL_HEADS),
    "granitemoehybrid": Family(
        entries=_granite_hybrid_entries,
        assumes=USUAL_HEADS,
        ropes=UNSCALED,
        obstacle=_granite_hybrid_obstacle,
        as_in_gguf=_granite_hybrid_modules,
        renames={".router.weight": ".router.layer.weight"},
    ),
    "lfm2": _LFM2,
    "lfm2_moe": replace(
        _LFM2,
        as_in_gguf=experts_in("feed_forward.switch_mlp"),
        renames={".w1.": ".gate_proj.", ".w2.": ".down_proj.", ".w3.": ".up_proj."},
    ),
    "nemotron_h": Family(
        entries=_nemotron_entries,
        obstacle=router_obstacle,
        head="own",
        as_in_gguf=lambda config: {
            "ffn_up_exps": "mixer.switch_mlp.fc1",
            "ffn_down_exps": "mixer.switch_mlp.fc2",
        },
        renames={"model.": "backbone."},
    ),
}
