"""Rules that tie the settings of a config to the keys of a GGUF header, in both directions."""

import fnmatch
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qtool.jsontext import Json
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.header import HeaderReader, HeaderWriter


class Setting(NamedTuple):
    """Something on which a model's output depends, in a form that does not depend on spelling."""

    name: str
    value: Any
    #: How a message shows the value, if not as it is.
    shown: str = ""
    #: Whether it matters only for texts that are longer than a sliding window.
    beyond_window: bool = False
    #: Whether a GGUF file has it folded into its tensors.
    folded: bool = False


class KeyRule:
    """One aspect of a model. Rules are applied in the order in which an architecture lists them."""

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        """Put down the keys from which llama.cpp does what `config` says, or refuse."""

    def read(self, header: HeaderReader, config: Json) -> None:
        """Add to `config` the settings with which transformers does what llama.cpp would."""

    def verify(self, header: HeaderReader, config: ModelConfig) -> None:
        """Once every rule has read its settings, hold further keys against the whole config."""

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        """What two models must share in this aspect to agree on texts of `context` tokens."""
        return iter(())


#: The `default` of a key without which llama.cpp does not load the model.
REQUIRED: Any = object()


@dataclass(frozen=True)
class Key(KeyRule):
    """A key that has the value of one setting. It is left out if the setting is null."""

    key: str
    setting: str
    kind: type = int  # or float, or bool
    #: What llama.cpp assumes without the key.
    default: Any = REQUIRED
    #: Whether the key is left out when it would have the `default` value.
    omits_default: bool = False
    #: Whether the setting can be 0. Numbers are otherwise positive.
    may_be_zero: bool = False
    #: Whether it has no bearing on the output, or only through the shapes of tensors.
    is_cosmetic: bool = False

    def value(self, config: ModelConfig) -> Any:
        if self.setting not in config and self.default is not REQUIRED:
            return self.default
        if self.kind is bool:
            return bool(config.get(self.setting))
        if self.may_be_zero and config.get(self.setting) == 0:
            return self.kind(0)
        return config.count(self.setting) if self.kind is int else config.number(self.setting)

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        value = self.value(config)
        if value is not None and not (self.omits_default and value == self.default):
            header.put(self.key, value)

    def read(self, header: HeaderReader, config: Json) -> None:
        value = header.get(self.key, self.default)
        if value is REQUIRED:
            header.reject(f"the key {header.full_name(self.key)} is missing")
            value = header.fallbacks.get(self.setting)
        value = one_for_all(value)
        if value == 0 and self.default is None and not self.may_be_zero:
            value = None
        set_setting(config, self.setting, shortest(value) if self.kind is float else value)

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        if not self.is_cosmetic:
            yield Setting(self.setting, self.value(config))


@dataclass(frozen=True)
class ComputedKey(KeyRule):
    """A key that follows from settings which other rules read. None leaves it out."""

    key: str
    compute: Callable[[ModelConfig], Any]
    #: False for a key whose value llama.cpp assumes anyway, but that a file may have.
    written: bool = True

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        if self.written and (value := self.compute(config)) is not None:
            header.put(self.key, value)

    def verify(self, header: HeaderReader, config: ModelConfig) -> None:
        found = header.get(self.key)
        if found is None or header.has_refused:  # a missing key may be why they disagree
            return
        if (expected := self.compute(config)) is not None and not are_alike(found, expected):
            name = header.full_name(self.key)
            header.refuse(f"{name} is {found!r:.60}, but the other keys imply {expected!r:.60}")


class FixedSetting(KeyRule):
    """A setting for which llama.cpp has no key, as it knows one way only.

    `values` are the spellings of that way. None among them means that the setting may be absent.
    """

    def __init__(self, setting: str, *values: Any) -> None:
        self.setting = setting
        self.values = values

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        if (value := config.get(self.setting)) not in self.values:
            header.refuse(
                f"{self.setting} in config.json is {value!r:.60}, which llama.cpp cannot do for "
                "this architecture, so the file would load and be wrong"
            )

    def read(self, header: HeaderReader, config: Json) -> None:
        if self.values[0] is not None:
            set_setting(config, self.setting, self.values[0])

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        value = config.get(self.setting)
        yield Setting(self.setting, self.values[0] if value in self.values else value)


@dataclass(frozen=True)
class FoldedSetting(KeyRule):
    """A setting that the tensor rules fold into weights. `assumed` is what llama.cpp then does."""

    setting: str
    assumed: Callable[[ModelConfig], Any]

    def read(self, header: HeaderReader, config: Json) -> None:
        set_setting(config, self.setting, self.assumed(ModelConfig(config)))

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        yield Setting(self.setting, config.get(self.setting), folded=True)


class TensorSwitch(KeyRule):
    """A setting that adds tensors. llama.cpp has no key for it, and looks for any of them.

    In their names, `*` stands for the number of any layer.
    """

    def __init__(self, setting: str, *tensors: str) -> None:
        self.setting = setting
        self.tensors = tensors

    def read(self, header: HeaderReader, config: Json) -> None:
        found = any(fnmatch.filter(header.tensors, pattern) for pattern in self.tensors)
        set_setting(config, self.setting, found)


class IgnoredKeys(KeyRule):
    """Keys that other converters write, and that make no difference to what llama.cpp computes."""

    def __init__(self, *keys: str) -> None:
        self.keys = keys

    def read(self, header: HeaderReader, config: Json) -> None:
        header.ignore(*self.keys)


def set_setting(config: Json, name: str, value: Any) -> None:
    """A name with dots reaches into a nested object, which is made if need be."""
    *parents, last = name.split(".")
    for parent in parents:
        config = config.setdefault(parent, {})
    config[last] = value


def one_for_all(value: Any) -> Any:
    """llama.cpp takes many counts as a list with one for each layer, which may all be the same."""
    is_uniform = isinstance(value, list) and value and value.count(value[0]) == len(value)
    return value[0] if is_uniform else value


def shortest(number: Any) -> Any:
    """A float32 as its shortest decimal, so that 1e-05 does not come back as 9.99999974e-06."""
    if not isinstance(number, float):
        return number
    with np.errstate(over="ignore"):
        return float(str(np.float32(number)))


def are_alike(first: Any, second: Any) -> bool:
    """Whether two values are equal, but for the rounding of numbers to float32."""
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return first.shape == second.shape and np.allclose(first, second, rtol=2e-5, atol=1e-20)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(are_alike, first, second))
    numbers = isinstance(first, int | float) and isinstance(second, int | float)
    if numbers and (isinstance(first, float) or isinstance(second, float)):
        return bool(abs(first - second) <= 1e-6 * abs(first))
    return type(first) is type(second) and bool(first == second)
