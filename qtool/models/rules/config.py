"""A model's `config.json`, with each value checked as it is asked for."""

from typing import Any

import numpy as np

from qtool.errors import QtoolError
from qtool.jsontext import Json
from qtool.kernels.operands import Data

MAX_LAYERS = 4096
MAX_EXPERTS = 65536

FULL, SLIDING = "full_attention", "sliding_attention"


class ModelConfig:
    """A config, or a part of one. A setting that is null counts as absent.

    A name with dots, such as `rope_parameters.rope_theta`, reaches into a nested object.
    """

    def __init__(self, entries: Json) -> None:
        self.entries = entries

    def get(self, name: str, default: object = None) -> Any:
        value: Any = self.entries
        for part in name.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return default if value is None else value

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def __or__(self, changes: Json) -> "ModelConfig":
        return ModelConfig(self.entries | changes)

    def count(
        self, name: str, default: int | None = None, *, least: int = 1, most: int = (1 << 32) - 1
    ) -> int:
        value = self.get(name, default)
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            raise self.wrong(name, f"a whole number from {least} to {most:,}")
        return int(value)

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value < 1e38:
            raise self.wrong(name, "a positive number")
        return float(value)

    def numbers(self, name: str, length: int) -> Data:
        items = self.items(name, length)
        return np.array([ModelConfig({name: item}).number(name) for item in items], np.float32)

    def items(self, name: str, length: int | None = None) -> list[Any]:
        """A list. If no `length` is asked for, an absent one is empty."""
        value = self.get(name, [] if length is None else None)
        if not isinstance(value, list) or length not in (None, len(value)):
            raise self.wrong(name, "a list" if length is None else f"a list of {length} items")
        return value

    def part(self, name: str) -> Json:
        value = self.get(name, {})
        if not isinstance(value, dict):
            raise self.wrong(name, "an object")
        return value

    def wrong(self, name: str, wanted: str) -> QtoolError:
        found = f"is {self.get(name)!r:.60}" if name in self else "is missing"
        return QtoolError("damaged", f"{name} in config.json {found}; it must be {wanted}")

    # The sizes that nearly every model has, under the names that transformers standardises on.

    @property
    def width(self) -> int:
        return self.count("hidden_size")

    @property
    def layers(self) -> int:
        return self.count("num_hidden_layers", most=MAX_LAYERS)

    @property
    def heads(self) -> int:
        return self.count("num_attention_heads")

    @property
    def kv_heads(self) -> int:
        return self.count("num_key_value_heads", self.heads)

    @property
    def head_dim(self) -> int:
        return self.count("head_dim", self.width // self.heads, most=1 << 16)

    @property
    def experts(self) -> int:
        return self.count("num_local_experts", 0, least=0, most=MAX_EXPERTS)

    @property
    def vocabulary(self) -> int:
        return self.count("vocab_size")

    @property
    def context(self) -> int:
        return self.count("max_position_embeddings")

    @property
    def layer_types(self) -> list[str]:
        """Each layer's kind of attention. If none are listed, a window applies to them all."""
        if "layer_types" in self:
            return self.items("layer_types", self.layers)
        return [SLIDING if self.get("sliding_window") else FULL] * self.layers

    @property
    def window(self) -> int | None:
        """The sliding window, if any layer has one."""
        has_window = self.get("sliding_window") and SLIDING in self.layer_types
        return self.count("sliding_window") if has_window else None


def periodic_layer_types(
    layers: int, period: int, others: str = SLIDING, *, full_first: bool = False
) -> list[str]:
    """Full attention in the last layer of each period, or the first, and `others` in the rest."""
    full = 0 if full_first else period - 1
    return [FULL if layer % period == full else others for layer in range(layers)]
