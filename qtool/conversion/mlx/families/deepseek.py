"""The mixtures that are routed as DeepSeek's are."""

from dataclasses import replace

from qtool.conversion.mlx.families.shared import (
    EXPERTS,
    SPARSE_EXPERTS,
    router_entries,
    router_obstacle,
)
from qtool.conversion.mlx.family import UNSCALED, Family
from qtool.jsontext import Json
from qtool.models.rules.config import ModelConfig


def _deepseek_entries(config: ModelConfig) -> Json:
    dense = config.get("first_k_dense_replace", 0)
    return router_entries(config) | {"moe_layer_freq": 1, "first_k_dense_replace": dense}


def _sigmoid_entries(config: ModelConfig) -> Json:
    return _deepseek_entries(config) | {"topk_method": "noaux_tc"}


def _deepseek2_entries(config: ModelConfig) -> Json:
    """mlx-lm insists on YaRN, which does nothing with a factor of 1."""
    if config.get("rope_parameters.rope_type") == "yarn":
        return _deepseek_entries(config)
    return _deepseek_entries(config) | {"rope_scaling": {"type": "yarn", "factor": 1.0}}


def _glm_entries(config: ModelConfig) -> Json:
    switches = {key: bool(config.get(key)) for key in ("use_qk_norm", "attention_bias")}
    return _sigmoid_entries(config) | switches


def _deepseek3_obstacle(config: ModelConfig) -> str | None:
    return "it must have at most 61 layers" if config.layers > 61 else router_obstacle(config)


def _latent_modules(config: ModelConfig) -> dict[str, str]:
    absorbed = {"attn_k_b": "self_attn.embed_q", "attn_v_b": "self_attn.unembed_out"}
    return EXPERTS(config) | absorbed


def _latent_epsilon_habit(config: ModelConfig) -> str | None:
    if (epsilon := config.number("rms_norm_eps")) == 1e-6:
        return None
    return f"mlx-lm gives the norms inside the attention an epsilon of {epsilon:g}, not of 1e-06"


def _latent_epsilon_obstacle(config: ModelConfig) -> str | None:
    """Up to the epsilon of the published models, that is only a habit."""
    is_large = config.number("rms_norm_eps") > 1e-5
    return _latent_epsilon_habit(config) if is_large else router_obstacle(config)


_DEEPSEEK3 = Family(
    entries=_sigmoid_entries,
    assumes={"rope_interleave": True},
    obstacle=_deepseek3_obstacle,
    ropes=(*UNSCALED, "yarn"),
    head="own",
    as_in_gguf=_latent_modules,
)
_GLM4 = Family(
    entries=_glm_entries,
    obstacle=router_obstacle,
    ropes=UNSCALED,
    head="own",
    as_in_gguf=EXPERTS,
)


def _minimax_entries(config: ModelConfig) -> Json:
    share = config.number("rope_parameters.partial_rotary_factor", 1)
    rotated = int(config.head_dim * share)
    return {"rotary_dim": rotated, "shared_intermediate_size": 0, "use_qk_norm": True}


FAMILIES = {
    "deepseek_v2": replace(
        _DEEPSEEK3,
        entries=_deepseek2_entries,
        assumes={"norm_topk_prob": False},
        obstacle=router_obstacle,
        as_in_gguf=EXPERTS,
    ),
    "deepseek_v3": _DEEPSEEK3,
    "kimi_k2": _DEEPSEEK3,
    "glm4_moe_lite": replace(
        _DEEPSEEK3, obstacle=_latent_epsilon_obstacle, habit=_latent_epsilon_habit
    ),
    "youtu": Family(
        model_type="youtu_llm",
        entries=lambda config: {"rope_traditional": config.get("rope_interleave")},
        obstacle=_latent_epsilon_obstacle,
        habit=_latent_epsilon_habit,
        ropes=UNSCALED,
    ),
    "glm4_moe": _GLM4,
    "solar_open": _GLM4,
    "minimax_m2": Family(entries=_minimax_entries, ropes=UNSCALED, as_in_gguf=SPARSE_EXPERTS),
}
