"""From each architecture's Hugging Face config to what llama.cpp reads in its place."""

import math

from qtool.models.hyperparameters.base import Config, Hyperparameters
from qtool.models.hyperparameters.rope import add_rope, llama3_factors, omit_usual_base, rope_of

_SILUS = ("silu", "swish")
_GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")


def llama(config: Config) -> Hyperparameters:
    if config.get("model_type") != "mixtral":
        config = Config({"head_dim": _head_length(config), **config.entries})
    found = _modern(config, "hidden_act", _SILUS, "llama3")
    found.keys["vocab_size"] = config.count("vocab_size")
    found.keys["rope.dimension_count"] = length = _head_length(config)
    if (rope := rope_of(config)).get("rope_type") == "llama3":
        found.tables["rope_freqs.weight"] = llama3_factors(rope, length)
    _ignore_window(found, config)
    return found


def qwen(config: Config) -> Hyperparameters:
    found = _modern(config, "hidden_act", _SILUS)
    if config.get("use_sliding_window"):
        _ignore_window(found, config)
    return found


def qwen_experts(config: Config) -> Hyperparameters:
    found = qwen(config)
    found.keys["expert_feed_forward_length"] = config.count("moe_intermediate_size")
    if not config.get("norm_topk_prob"):
        found.ignored.append(
            "norm_topk_prob is false, but it always makes experts' shares sum to 1"
        )
    return found


def gemma2(config: Config) -> Hyperparameters:
    found = _gemma(config, period=2, largest=46)
    found.keys["attn_logit_softcapping"] = config.number("attn_logit_softcapping")
    found.keys["final_logit_softcapping"] = config.number("final_logit_softcapping")
    omit_usual_base(found)
    return found


def gemma3(config: Config) -> Hyperparameters:
    is_global = config.get("sliding_window_pattern") == 1
    found = _gemma(config, period=1 if is_global else 6, largest=62)
    if is_global:
        del found.keys["attention.sliding_window"]
    local = Config(Config(config.part("rope_parameters")).part("sliding_attention"))
    found.keys["rope.freq_base_swa"] = local.number(
        "rope_theta", config.number("rope_local_base_freq")
    )
    if "final_logit_softcapping" in config:
        found.keys["final_logit_softcapping"] = config.number("final_logit_softcapping")
    return found


def phi3(config: Config) -> Hyperparameters:
    rope = rope_of(config)
    is_long = "long_factor" in rope
    found = _modern(config, "hidden_act", _SILUS, is_long and rope.get("rope_type"))
    if _head_length(config) * config.count("num_attention_heads") == config.count("hidden_size"):
        found.keys.pop("attention.key_length", None)
        found.keys.pop("attention.value_length", None)
    key = "original_max_position_embeddings"
    trained = config.count(key, rope.count(key, 4096))
    length = int(_head_length(config) * rope.number("partial_rotary_factor", 1))
    found.keys |= {
        "rope.scaling.original_context_length": trained,
        "rope.dimension_count": length,
        "attention.sliding_window": _window(config),
    }
    if is_long:
        stretch = rope.number("factor", config.count("max_position_embeddings") / trained)
        usual = math.sqrt(1 + math.log(stretch, max(trained, 2))) if stretch > 1 else 1
        found.keys["rope.scaling.attn_factor"] = rope.number("attention_factor", usual)
        for kind in ("long", "short"):
            found.tables[f"rope_factors_{kind}.weight"] = rope.numbers(
                f"{kind}_factor", length // 2
            )
    return found


def gpt2(config: Config) -> Hyperparameters:
    config.require("activation_function", *_GELUS)
    config.require("scale_attn_weights", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    width = config.count("n_embd")
    return Hyperparameters(
        {
            "block_count": config.count("n_layer"),
            "context_length": config.count("n_positions"),
            "embedding_length": width,
            "feed_forward_length": config.count("n_inner", 4 * width),
            "attention.head_count": config.count("n_head"),
            "attention.layer_norm_epsilon": config.number("layer_norm_epsilon"),
        }
    )


def gpt_neox(config: Config) -> Hyperparameters:
    config.require("hidden_act", *_GELUS)
    older = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
    config = Config({new: config.number(old) for new, old in older.items()} | config.entries)
    found = _sizes(config)
    rotated = _head_length(config) * rope_of(config).number("partial_rotary_factor")
    found.keys |= {
        "rope.dimension_count": int(rotated),
        "use_parallel_residual": bool(config.get("use_parallel_residual", True)),
        "attention.layer_norm_epsilon": config.number("layer_norm_eps"),
    }
    add_rope(found, config)
    omit_usual_base(found)
    return found


def _sizes(config: Config) -> Hyperparameters:
    return Hyperparameters(
        {
            "block_count": config.count("num_hidden_layers"),
            "context_length": config.count("max_position_embeddings"),
            "embedding_length": config.count("hidden_size"),
            "feed_forward_length": config.count("intermediate_size"),
            "attention.head_count": config.count("num_attention_heads"),
        }
    )


def _modern(
    config: Config, activation: str, functions: tuple[str, ...], own_rope: object = None
) -> Hyperparameters:
    """What Llama's descendants share. The caller sees to the kind of rotation `own_rope`."""
    config.require(activation, *functions)
    found, heads = _sizes(config), config.count("num_attention_heads")
    keys = found.keys
    keys["attention.head_count_kv"] = config.count("num_key_value_heads", heads)
    keys["attention.layer_norm_rms_epsilon"] = config.number("rms_norm_eps")
    if "head_dim" in config:
        keys["attention.key_length"] = keys["attention.value_length"] = config.count("head_dim")
    if experts := [key for key in ("num_local_experts", "num_experts") if key in config]:
        keys["expert_count"] = config.count(experts[0])
        keys["expert_used_count"] = config.count("num_experts_per_tok")
    if config.get("is_causal") is False or config.get("use_bidirectional_attention"):
        keys["attention.causal"] = False
    add_rope(found, config, own_rope)
    return found


def _gemma(config: Config, period: int, largest: int) -> Hyperparameters:
    """Every `period`th layer is global. The model of `largest` layers has its own query scale."""
    found = _modern(config, "hidden_activation", _GELUS)
    found.keys["attention.sliding_window"] = config.count("sliding_window")
    layers, scalar = config.count("num_hidden_layers"), config.number("query_pre_attn_scalar")
    per_head = config.count("hidden_size") // config.count("num_attention_heads")
    if scalar != (assumed := per_head if layers == largest else _head_length(config)):
        found.ignored.append(f"query_pre_attn_scalar is {scalar:g}, but it uses {assumed}")
    kinds = config.get("layer_types")
    if isinstance(kinds, list):
        usual = all((k == "full_attention") == (n % period == 0) for n, k in enumerate(kinds, 1))
    else:
        usual = config.get("sliding_window_pattern", period) == period
    if not usual:
        found.ignored.append(f"it gives full attention to one layer in {period}, unlike the config")
    return found


def _head_length(config: Config) -> int:
    return config.count(
        "head_dim", config.count("hidden_size") // config.count("num_attention_heads")
    )


def _window(config: Config) -> int:
    return config.count("sliding_window") if config.get("sliding_window") else 0


def _ignore_window(found: Hyperparameters, config: Config) -> None:
    if 0 < (window := _window(config)) < config.count("max_position_embeddings"):
        found.ignored.append(f"it has no sliding window, which matters past {window:,} tokens")
