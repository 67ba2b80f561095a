"""The models that both qtool and mlx-lm know, by the `model_type` of the language model.

Every row is run in mlx-lm by tests/architectures/test_mlx.py.
"""

from collections.abc import Callable
from dataclasses import replace

from qtool.conversion.mlx.family import SCALED, UNSCALED, Family
from qtool.jsontext import Json
from qtool.models.rules.config import FULL, SLIDING, ModelConfig, periodic_layer_types

_Modules = Callable[[ModelConfig], dict[str, str]]

_NO_BIAS = {"attention_bias": False}
_USUAL_HEADS = {"head_dim": lambda config: config.width // config.heads}
#: transformers' way of writing infinity in JSON, which mlx-lm reads too.
_UNLIMITED = [0.0, {"__float__": "Infinity"}]


def _experts(module: str) -> _Modules:
    parts = ("gate", "up", "down")
    return lambda config: {f"ffn_{part}_exps": f"{module}.{part}_proj" for part in parts}


_EXPERTS = _experts("mlp.switch_mlp")
_SPARSE_EXPERTS = _experts("block_sparse_moe.switch_mlp")


def _period(config: ModelConfig) -> int:
    """The distance between the layers with full attention, if they are evenly spaced."""
    return [*config.layer_types, FULL].index(FULL) + 1


def _uneven_layers(config: ModelConfig) -> str | None:
    kinds = config.layer_types
    if FULL in kinds and kinds == periodic_layer_types(config.layers, _period(config), kinds[0]):
        return None
    return "layer_types must have full attention at even intervals"


def _no_full_layer(config: ModelConfig) -> str | None:
    return None if FULL in config.layer_types else "layer_types must have full attention somewhere"


# Llama and its close relatives.


def _llama_entries(config: ModelConfig) -> Json:
    """mlx-lm stops at a list that has no layer with full attention."""
    is_mixed = config.window and FULL in config.layer_types
    return {"layer_types": config.layer_types if is_mixed else None}


def _ministral3_entries(config: ModelConfig) -> Json:
    usual = {"llama_4_scaling_beta": 0, "original_max_position_embeddings": config.context}
    return _llama_entries(config) | {"rope_parameters": usual}


def _smollm3_entries(config: ModelConfig) -> Json:
    entries: Json = {"layer_types": config.layer_types if config.window else [FULL] * config.layers}
    rotating = config.items("no_rope_layers")[: config.layers]
    return entries | ({"no_rope_layers": rotating} if rotating else {})


def _muse_entries(config: ModelConfig) -> Json:
    """Both programs only ask whether each layer's base is 0."""
    base = config.number("rope_parameters.rope_theta")
    return {"layer_rope_theta": [base if own else 0 for own in config.items("layer_rope_theta")]}


def _olmo3_obstacle(config: ModelConfig) -> str | None:
    bases = {config.get(f"rope_parameters.{kind}.rope_theta") for kind in (FULL, SLIDING)}
    return _unmixed_layers(config) or (None if len(bases) == 1 else "its ropes must have one base")


def _unmixed_layers(config: ModelConfig) -> str | None:
    is_mixed = {FULL} < set(config.layer_types)
    return None if is_mixed else "layer_types must have both full attention and another kind"


def _long_rope_habit(config: ModelConfig) -> str | None:
    if config.get("rope_parameters.rope_type") != "longrope":
        return None
    return "mlx-lm gives short texts the rope's long factors too"


def _gpt_oss_habit(config: ModelConfig) -> str | None:
    is_whole = config.get("rope_parameters.truncate") is False
    return "mlx-lm truncates YaRN's range to whole numbers" if is_whole else None


_LLAMA = Family(entries=_llama_entries)
_MISTRAL = replace(_LLAMA, window="mixed")


# Qwen.


def _qwen_moe_entries(config: ModelConfig) -> Json:
    return {"decoder_sparse_step": 1, "mlp_only_layers": []}


def _qwen_hybrid_entries(config: ModelConfig) -> Json:
    return {"full_attention_interval": _period(config)}


_QWEN3 = Family(assumes=_NO_BIAS)
_QWEN3_MOE = replace(_QWEN3, entries=_qwen_moe_entries, ropes=UNSCALED, as_in_gguf=_EXPERTS)
_QWEN_HYBRID = Family(
    entries=_qwen_hybrid_entries,
    obstacle=_uneven_layers,
    as_in_gguf=_EXPERTS,
    shifted_norms=("_layernorm.weight", "model.norm.weight", ".q_norm.weight", ".k_norm.weight"),
)


# Gemma.


def _gemma2_entries(config: ModelConfig) -> Json:
    """mlx-lm always caps the logits. A cap far above them all does nothing."""
    caps = ("attn_logit_softcapping", "final_logit_softcapping")
    return {cap: config.number(cap, 2.0**20) for cap in caps}


def _gemma3_entries(config: ModelConfig) -> Json:
    base = config.number(f"rope_parameters.{SLIDING}.rope_theta")
    return {"sliding_window_pattern": _period(config), "rope_local_base_freq": base}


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
    as_in_gguf=_experts("experts.switch_glu"),
)


# Mixtures that are routed as DeepSeek's are.


def _router_entries(config: ModelConfig) -> Json:
    usual = {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}
    return {key: config.get(key, value) for key, value in usual.items()}


def _deepseek_entries(config: ModelConfig) -> Json:
    dense = config.get("first_k_dense_replace", 0)
    return _router_entries(config) | {"moe_layer_freq": 1, "first_k_dense_replace": dense}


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


def _router_obstacle(config: ModelConfig) -> str | None:
    if config.experts and config.get("num_experts_per_tok") == 1 and config.get("norm_topk_prob"):
        return "num_experts_per_tok must be above 1, or the weights are not normalized"
    return "n_shared_experts must be above 0" if config.get("n_shared_experts") == 0 else None


def _deepseek3_obstacle(config: ModelConfig) -> str | None:
    return "it must have at most 61 layers" if config.layers > 61 else _router_obstacle(config)


def _latent_modules(config: ModelConfig) -> dict[str, str]:
    absorbed = {"attn_k_b": "self_attn.embed_q", "attn_v_b": "self_attn.unembed_out"}
    return _EXPERTS(config) | absorbed


def _latent_epsilon_habit(config: ModelConfig) -> str | None:
    if (epsilon := config.number("rms_norm_eps")) == 1e-6:
        return None
    return f"mlx-lm gives the norms inside the attention an epsilon of {epsilon:g}, not of 1e-06"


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
    obstacle=_router_obstacle,
    ropes=UNSCALED,
    head="own",
    as_in_gguf=_EXPERTS,
)


def _minimax_entries(config: ModelConfig) -> Json:
    share = config.number("rope_parameters.partial_rotary_factor", 1)
    rotated = int(config.head_dim * share)
    return {"rotary_dim": rotated, "shared_intermediate_size": 0, "use_qk_norm": True}


# Granite, LFM and Nemotron.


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
    return _SPARSE_EXPERTS(config) if config.experts else dense


def _lfm2_entries(config: ModelConfig) -> Json:
    attending = [number for number, kind in enumerate(config.layer_types) if kind == FULL]
    return {"full_attn_idxs": attending, "conv_bias": False, "block_dim": config.width}


def _nemotron_entries(config: ModelConfig) -> Json:
    biases = {"attention_bias": False, "mamba_proj_bias": False, "use_bias": False}
    entries = biases | {"mlp_bias": bool(config.get("mlp_bias")), "hybrid_override_pattern": None}
    return entries | (_router_entries(config) | {"n_shared_experts": 1} if config.experts else {})


_LFM2 = Family(
    is_never_wrapped=True,
    entries=_lfm2_entries,
    assumes=_USUAL_HEADS,
    obstacle=_unmixed_layers,
    ropes=UNSCALED,
    head="tied",
)


# The table.

FAMILIES = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "ministral": replace(_MISTRAL, model_type="mistral"),
    "ministral3": replace(_MISTRAL, entries=_ministral3_entries),
    "mixtral": Family(assumes=_USUAL_HEADS, ropes=UNSCALED, as_in_gguf=_SPARSE_EXPERTS),
    "smollm3": Family(entries=_smollm3_entries, window="mixed", obstacle=_no_full_layer),
    "olmo2": Family(),
    "olmo3": Family(window="listed", obstacle=_olmo3_obstacle),
    "phi3": Family(
        assumes=_USUAL_HEADS,
        habit=_long_rope_habit,
        ropes=("default", "longrope"),
        window="ignored",
    ),
    "qwen2": Family(assumes=_USUAL_HEADS),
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
    "gemma2": Family(
        entries=_gemma2_entries, assumes=_NO_BIAS, ropes=UNSCALED, window="ignored", head="tied"
    ),
    "gemma3_text": Family(
        entries=_gemma3_entries,
        assumes=_NO_BIAS | {"final_logit_softcapping": None},
        obstacle=_uneven_layers,
        window="listed",
    ),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": replace(_GEMMA4, wrapper="gemma4_unified"),
    "muse_glimmer_text": Family(entries=_muse_entries, ropes=UNSCALED, window="listed", prefix=""),
    "gpt2": Family(
        entries=lambda config: {"n_ctx": config.context},
        assumes={
            "intermediate_size": lambda config: 4 * config.width,
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
        },
        head="tied",
        as_in_gguf=lambda config: {
            "attn_qkv": "attn.c_attn",
            "attn_output": "attn.c_proj",
            "ffn_up": "mlp.c_fc",
            "ffn_down": "mlp.c_proj",
        },
        renames={"transformer.": "model."},
    ),
    "gpt_neox": Family(
        entries=lambda config: {
            "rotary_emb_base": config.number("rope_parameters.rope_theta"),
            "rotary_pct": config.number("rope_parameters.partial_rotary_factor"),
        },
        assumes={"intermediate_size": lambda config: 4 * config.width, "attention_bias": True},
        ropes=UNSCALED,
        head="own",
        renames={"gpt_neox.layers": "model.h", "gpt_neox": "model", "embed_out": "model.embed_out"},
    ),
    "gpt_oss": Family(
        assumes={"attention_bias": True},
        obstacle=_unmixed_layers,
        habit=_gpt_oss_habit,
        rounds_yarn_range=True,
        ropes=[kind for kind in SCALED if kind != "dynamic"],
        window="listed",
        head="own",
        as_in_gguf=_experts("mlp.experts"),
    ),
    "deepseek_v2": replace(
        _DEEPSEEK3,
        entries=_deepseek2_entries,
        assumes={"norm_topk_prob": False},
        obstacle=_router_obstacle,
        as_in_gguf=_EXPERTS,
    ),
    "deepseek_v3": _DEEPSEEK3,
    "kimi_k2": _DEEPSEEK3,
    "glm4_moe_lite": replace(_DEEPSEEK3, obstacle=_router_obstacle, habit=_latent_epsilon_habit),
    "youtu": Family(
        model_type="youtu_llm",
        entries=lambda config: {"rope_traditional": config.get("rope_interleave")},
        habit=_latent_epsilon_habit,
        ropes=UNSCALED,
    ),
    "glm4_moe": _GLM4,
    "solar_open": _GLM4,
    "minimax_m2": Family(entries=_minimax_entries, ropes=UNSCALED, as_in_gguf=_SPARSE_EXPERTS),
    "granite": Family(entries=_granite_entries, assumes=_USUAL_HEADS),
    "granitemoehybrid": Family(
        entries=_granite_hybrid_entries,
        assumes=_USUAL_HEADS,
        ropes=UNSCALED,
        obstacle=_granite_hybrid_obstacle,
        as_in_gguf=_granite_hybrid_modules,
        renames={".router.weight": ".router.layer.weight"},
    ),
    "lfm2": _LFM2,
    "lfm2_moe": replace(
        _LFM2,
        as_in_gguf=_experts("feed_forward.switch_mlp"),
        renames={".w1.": ".gate_proj.", ".w2.": ".down_proj.", ".w3.": ".up_proj."},
    ),
    "nemotron_h": Family(
        entries=_nemotron_entries,
        obstacle=_router_obstacle,
        head="own",
        as_in_gguf=lambda config: {
            "ffn_up_exps": "mixer.switch_mlp.fc1",
            "ffn_down_exps": "mixer.switch_mlp.fc2",
        },
        renames={"model.": "backbone."},
    ),
}
