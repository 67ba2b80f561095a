"""What a model's `config.json` says about quantization and dtype, at any depth."""

import copy
from collections.abc import Iterator

from qtool.errors import QtoolError
from qtool.jsontext import Json
from qtool.schemes.types import float_name

_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
_TELLING_KEYS = ("quant_method", "quant_algo", "bits", "w_bit", "qformat_weight")
_DTYPE_KEYS = ("dtype", "torch_dtype")
_MAX_DEPTH = 4
#: transformers skips a `quant_method` that it does not know, and makes up the weights that it then
#: misses. But it stops if this entry names no safetensors file, and shows the text.
STOP_FOR_TRANSFORMERS = {"transformers_weights": "layout qtool; run `qtool dequantize` first"}


def _sections(config: Json, depth: int = 0) -> Iterator[Json]:
    """The config, then the configs of its parts, such as a multimodal model's `text_config`."""
    yield config
    for key, value in list(config.items()):
        nested = key.endswith("_config") and key not in _QUANTIZATION_KEYS
        if nested and isinstance(value, dict) and depth < _MAX_DEPTH:
            yield from _sections(value, depth + 1)


def quantization_of(config: Json) -> Json:
    """The outermost description of quantization; empty if there is none."""
    for section in _sections(config):
        for key in _QUANTIZATION_KEYS:
            value = section.get(key)
            if value and isinstance(value, dict):
                return value
            if value and key == "quantization_config":
                raise QtoolError(
                    "damaged", f"{key} in config.json must be an object: {value!r:.60}"
                )
    return {}


def nested_quantization(document: Json) -> Json:
    """The description within a file that may be about anything; empty if it has none."""
    sections = (document.get(key) for key in _QUANTIZATION_KEYS)
    return next((s for s in sections if isinstance(s, dict) and s.keys() & _TELLING_KEYS), {})


def side_quantization(document: Json) -> Json:
    """The description in a quantizer's own file; empty if the file is about something else."""
    return nested_quantization(document) or (document if document.keys() & _TELLING_KEYS else {})


def dtype_of(config: Json) -> str | None:
    """The float dtype in which the model is meant to be loaded."""
    names = (section.get(key) for section in _sections(config) for key in _DTYPE_KEYS)
    return next(filter(None, map(float_name, names)), None)


def values_of(config: Json, key: str) -> list[object]:
    """What the config, and the config of each part of the model, says under `key`."""
    return [section[key] for section in _sections(config) if key in section]


def with_values(config: Json, key: str, value: object) -> Json:
    """A copy in which the model, and its language model if that is a part, have a new value."""
    config = copy.deepcopy(config)
    text = config.get("text_config")
    if isinstance(text, dict):
        text[key] = value
    if key in config or not isinstance(text, dict) or key == "tie_word_embeddings":
        config[key] = value
    return config


def rewritten(config: Json, quantization: Json | None, dtype: str | None = None) -> Json:
    """A copy with `quantization` in place of the old description, and a new dtype if given."""
    config = copy.deepcopy(config)
    for section in _sections(config):
        for key in _QUANTIZATION_KEYS:
            if isinstance(section.get(key), dict | None):
                section.pop(key, None)
        if section.get("expert_dtype") in ("fp4", "fp8"):
            del section["expert_dtype"]
        if dtype:
            section.update({key: dtype for key in _DTYPE_KEYS if key in section})
    for key, _ in [entry for entry in STOP_FOR_TRANSFORMERS.items() if entry in config.items()]:
        del config[key]
    if dtype and not any(key in config for key in _DTYPE_KEYS):
        config["dtype"] = dtype
    if quantization:
        config["quantization_config"] = quantization
    return config
