"""Llama and its close relatives."""

from dataclasses import replace

from qtool.conversion.mlx.families.shared import (
    SPARSE_EXPERTS,
    USUAL_HEADS,
    no_full_layer,
    unmixed_layers,
)
from qtool.conversion.mlx.family import UNSCALED, Family
from qtool.jsontext import Json
from qtool.models.rules.config import FULL, SLIDING, ModelConfig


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


def _olmo3_obstacle(config: ModelConfig) -> str | None:
    bases = {config.get(f"rope_parameters.{kind}.rope_theta") for kind in (FULL, SLIDING)}
    return unmixed_layers(config) or (None if len(bases) == 1 else "its ropes must have one base")


def _long_rope_habit(config: ModelConfig) -> str | None:
    if config.get("rope_parameters.rope_type") != "longrope":
        return None
    return "mlx-lm gives short texts the rope's long factors too"


_LLAMA = Family(entries=_llama_entries)
_MISTRAL = replace(_LLAMA, window="mixed")


FAMILIES = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "ministral": replace(_MISTRAL, model_type="mistral"),
    "ministral3": replace(_MISTRAL, entries=_ministral3_entries),
    "mixtral": Family(assumes=USUAL_HEADS, ropes=UNSCALED, as_in_gguf=SPARSE_EXPERTS),
    "smollm3": Family(entries=_smollm3_entries, window="mixed", obstacle=no_full_layer),
    "olmo2": Family(),
    "olmo3": Family(window="listed", obstacle=_olmo3_obstacle),
    "phi3": Family(
        assumes=USUAL_HEADS,
        habit=_long_rope_habit,
        rope_of_habit="longrope",
        ropes=("default", "longrope"),
        window="ignored",
    ),
}
