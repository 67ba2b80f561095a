"""What goes in and what comes out: a checked config, and llama.cpp's keys and tables."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qtool.errors import QtoolError
from qtool.jsontext import Json
from qtool.kernels.operands import Data


class Config:
    """A config, or a part of one, whose values are checked as they are asked for."""

    def __init__(self, entries: Json) -> None:
        self.entries = {key: value for key, value in entries.items() if value is not None}

    def get(self, key: str, default: object = None) -> Any:
        return self.entries.get(key, default)

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 1 << 32 or value % 1:
            raise self.wrong(key, "a positive whole number")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 1e38:
            raise self.wrong(key, "a positive number")
        return float(value)

    def numbers(self, key: str, length: int) -> Data:
        value = self.get(key)
        if not isinstance(value, list) or len(value) != length:
            raise self.wrong(key, f"a list of {length} numbers")
        return np.array([Config({key: item}).number(key) for item in value], np.float32)

    def part(self, key: str) -> Json:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.wrong(key, "an object")
        return value

    def require(self, key: str, *allowed: object) -> None:
        if self.get(key, allowed[0]) not in allowed:
            raise QtoolError(
                "unsupported",
                f"{key} in config.json is {self.get(key)!r:.60}, which llama.cpp cannot do for "
                "this architecture, so the file would load and be wrong",
            )

    def wrong(self, key: str, wanted: str) -> QtoolError:
        found = f"is {self.get(key)!r:.60}" if key in self else "is missing"
        return QtoolError("damaged", f"{key} in config.json {found}; it must be {wanted}")


@dataclass
class Hyperparameters:
    #: By their names after the architecture's. An int is stored as uint32, a float as float32.
    keys: dict[str, bool | int | float | str] = field(default_factory=dict)
    #: Tensors that follow from the config.
    tables: dict[str, Data] = field(default_factory=dict)
    #: Settings that llama.cpp has no key for, so that it runs the model a little differently.
    ignored: list[str] = field(default_factory=list)
