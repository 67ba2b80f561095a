"""What several of mlx-lm's models have in common."""

from collections.abc import Callable

from qtool.jsontext import Json
from qtool.models.rules.config import FULL, ModelConfig, periodic_layer_types

_Modules = Callable[[ModelConfig], dict[str, str]]

NO_BIAS = {"attention_bias": False}
USUAL_HEADS = {"head_dim": lambda config: config.width // config.heads}


def experts_in(module: str) -> _Modules:
    parts = ("gate", "up", "down")
    return lambda config: {f"ffn_{part}_exps": f"{module}.{part}_proj" for part in parts}


EXPERTS = experts_in("mlp.switch_mlp")
SPARSE_EXPERTS = experts_in("block_sparse_moe.switch_mlp")


def period_of(config: ModelConfig) -> int:
    """The distance between the layers with full attention, if they are evenly spaced."""
    return [*config.layer_types, FULL].index(FULL) + 1


def uneven_layers(config: ModelConfig) -> str | None:
    kinds = config.layer_types
    if FULL in kinds and kinds == periodic_layer_types(config.layers, period_of(config), kinds[0]):
        return None
    return "layer_types must have full attention at even intervals"


def no_full_layer(config: ModelConfig) -> str | None:
    return None if FULL in config.layer_types else "layer_types must have full attention somewhere"


def unmixed_layers(config: ModelConfig) -> str | None:
    is_mixed = {FULL} < set(config.layer_types)
    return None if is_mixed else "layer_types must have both full attention and another kind"


def router_entries(config: ModelConfig) -> Json:
    usual = {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}
    return {key: config.get(key, value) for key, value in usual.items()}


def router_obstacle(config: ModelConfig) -> str | None:
    if config.experts and config.get("num_experts_per_tok") == 1 and config.get("norm_topk_prob"):
        return "num_experts_per_tok must be above 1, or the weights are not normalized"
    return "n_shared_experts must be above 0" if config.get("n_shared_experts") == 0 else None
