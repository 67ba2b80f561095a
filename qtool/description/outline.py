"""The few settings that nearly every model states, whether or not qtool knows its architecture."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from qtool.jsontext import Json


class Outline(NamedTuple):
    """Each number is None if it is not stated, or not as one number."""

    architecture: str | None  # a config's `model_type`, or a file's `general.architecture`
    layers: int | None
    width: int | None
    heads: int | None
    experts: int | None
    context: int | None
    vocabulary: int | None


#: For each number: GGUF's key, after the architecture's name, and then the names in configs.
_SPELLINGS = {
    "layers": ("block_count", "num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "width": ("embedding_length", "hidden_size", "n_embd", "d_model", "dim"),
    "heads": ("attention.head_count", "num_attention_heads", "n_head", "n_heads", "num_heads"),
    "experts": ("expert_count", "num_local_experts", "num_experts", "n_routed_experts"),
    "context": ("context_length", "max_position_embeddings", "n_positions", "max_seq_len"),
    "vocabulary": ("vocab_size", "vocab_size"),
}


def outline_of_config(config: Json) -> Outline:
    text = text_config(config)
    numbers = {
        field: _first_count(text.get(name) for name in names)
        for field, (_, *names) in _SPELLINGS.items()
    }
    return Outline(_text(config.get("model_type")), **numbers)


def outline_of_keys(values: Mapping[str, Any]) -> Outline:
    architecture = _text(values.get("general.architecture"))
    numbers = {
        field: _first_count([values.get(f"{architecture}.{key}")])
        for field, (key, *_) in _SPELLINGS.items()
    }
    return Outline(architecture, **numbers)


def text_config(config: Json) -> Json:
    """The settings of the language model, which a multimodal config holds in a part."""
    part = config.get("text_config")
    return part if isinstance(part, dict) else config


def _first_count(values: Iterable[object]) -> int | None:
    return next((value for value in values if type(value) is int and value > 0), None)


def _text(value: object) -> str | None:
    return value if isinstance(value, str) else None
