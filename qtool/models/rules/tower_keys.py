"""The key rules that vision towers share. Keys go by their names after `clip.`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from qtool.errors import QtoolError
from qtool.jsontext import Json
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.decoder import GELUS
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import Key, KeyRule, Setting, set_setting, shortest
from qtool.models.rules.tower import IMAGE_PROCESSOR, TEXT, VISION

CHANNELS = 3
_NEUTRAL = {"image_mean": 0.0, "image_std": 1.0}
EPSILON_KEY = "vision.attention.layer_norm_epsilon"

TEXT_WIDTH = Key("vision.projection_dim", f"{TEXT}.hidden_size")
IMAGE_SIZE = Key("vision.image_size", f"{VISION}.image_size")
PATCH_SIZE = Key("vision.patch_size", f"{VISION}.patch_size")
#: The sizes of an encoder whose config has the standard names.
ENCODER = (
    Key("vision.embedding_length", f"{VISION}.hidden_size"),
    Key("vision.feed_forward_length", f"{VISION}.intermediate_size", is_cosmetic=True),
    Key("vision.block_count", f"{VISION}.num_hidden_layers"),
    Key("vision.attention.head_count", f"{VISION}.num_attention_heads"),
)


@dataclass(frozen=True)
class TowerActivation(KeyRule):
    """The activation of the encoder's feed-forward networks. llama.cpp has three."""

    setting: str = f"{VISION}.hidden_act"

    def _chosen(self, config: ModelConfig) -> str:
        name = str(config.get(self.setting))
        return GELUS[0] if name in GELUS else "silu" if name == "swish" else name

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        if (name := self._chosen(config)) in (GELUS[0], "silu"):
            header.put("use_silu" if name == "silu" else "use_gelu", True)
        elif name != "quick_gelu":
            header.refuse(f"{self.setting} in config.json is {name!r:.60}, which llama.cpp lacks")

    def read(self, header: HeaderReader, config: Json) -> None:
        is_gelu, is_silu = header.get("use_gelu"), header.get("use_silu")
        if is_gelu and is_silu:
            header.reject("only one of clip.use_gelu and clip.use_silu can be true")
        name = GELUS[0] if is_gelu else "silu" if is_silu else "quick_gelu"
        set_setting(config, self.setting, name)

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        yield Setting(self.setting, self._chosen(config))


class PixelScaling(KeyRule):
    """llama.cpp computes `(byte / 255 - mean) / std`, into which any other factor is folded."""

    def _effective(self, config: ModelConfig) -> dict[str, list[float]]:
        given = ModelConfig(config.part(IMAGE_PROCESSOR))
        factor = given.get("rescale_factor", 1 / 255) if given.get("do_rescale", True) else 1
        (factor, *_) = _per_channel("rescale_factor", factor)
        effective = {}
        for name, neutral in _NEUTRAL.items():
            stated = given.get(name, neutral) if given.get("do_normalize", True) else neutral
            effective[name] = [shortest(v / (255 * factor)) for v in _per_channel(name, stated)]
        return effective

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        for name, values in self._effective(config).items():
            header.put(f"vision.{name}", values)

    def read(self, header: HeaderReader, config: Json) -> None:
        stated = {}
        for name, neutral in _NEUTRAL.items():
            values = header.get(f"vision.{name}")
            if not isinstance(values, list) or len(values) < CHANNELS:
                header.reject(f"the key clip.vision.{name} must list {CHANNELS} numbers")
                values = [neutral] * CHANNELS
            stated[name] = [shortest(value) for value in values[:CHANNELS]]
        changes = any(stated[name] != [value] * CHANNELS for name, value in _NEUTRAL.items())
        switches = {"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": changes}
        config.setdefault(IMAGE_PROCESSOR, {}).update(switches | stated)

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        return (Setting(name, values) for name, values in self._effective(config).items())


def _per_channel(name: str, value: object) -> list[float]:
    """The image processor takes one number for all channels, or one for each."""
    values: list[Any] = value if isinstance(value, list) else [value] * CHANNELS
    least = -1e30 if name == "image_mean" else 1e-30
    are_numbers = all(type(each) in (int, float) and least <= each < 1e30 for each in values)
    if len(values) != CHANNELS or not are_numbers:
        wanted = "number" if name == "image_mean" else "positive number"
        message = f"the image processor's {name} is {value!r:.60}; it must be a {wanted}"
        raise QtoolError("damaged", f"{message}, or one for each of {CHANNELS} channels")
    return [float(each) for each in values]


@dataclass(frozen=True)
class FixedRope(KeyRule):
    """The encoder's rope, for whose base llama.cpp has no key."""

    base: float

    def _stated(self, config: ModelConfig) -> float:
        older = config.number(f"{VISION}.rope_theta", self.base)
        return config.number(f"{VISION}.rope_parameters.rope_theta", older)

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        if (base := self._stated(config)) != self.base:
            header.refuse(
                f"rope_theta of {VISION} in config.json is {base:g}, but llama.cpp always uses "
                f"{self.base:g} for this tower"
            )

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        yield Setting(f"{VISION}.rope_theta", self._stated(config))


@dataclass(frozen=True)
class FixedEpsilon(KeyRule):
    """transformers has this epsilon built into the encoder's layers, and llama.cpp has one key."""

    value: float
    #: The setting for the tower's other norms, which get that key too.
    elsewhere: str
    #: A difference up to this is lost in the rounding of 16-bit weights.
    _TOLERANCE = 1e-4

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        header.put(EPSILON_KEY, self.value)
        stated = config.number(self.elsewhere, self.value)
        if abs(stated - self.value) > self._TOLERANCE:
            header.refuse(
                f"{self.elsewhere} in config.json is {stated:g}, but llama.cpp would use "
                f"{self.value:g} throughout the vision tower"
            )

    def read(self, header: HeaderReader, config: Json) -> None:
        stated = header.get(EPSILON_KEY)
        if not isinstance(stated, float):
            header.reject(f"the key {header.full_name(EPSILON_KEY)} is missing")
        elif abs(stated - self.value) > self._TOLERANCE:
            header.refuse(f"{header.full_name(EPSILON_KEY)} is {stated:g}, not {self.value:g}")


@dataclass(frozen=True)
class FixedKeys(KeyRule):
    """Keys that always have the same values for a tower, and that no setting comes from."""

    values: Mapping[str, object]

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        for key, value in self.values.items():
            header.put(key, value)

    def read(self, header: HeaderReader, config: Json) -> None:
        header.ignore(*self.values)


@dataclass(frozen=True)
class TensorLength(KeyRule):
    """A size for which llama.cpp has no key, as it takes that from an axis of a tensor."""

    setting: str
    tensor: str
    axis: int

    def read(self, header: HeaderReader, config: Json) -> None:
        if (tensor := header.tensors.get(self.tensor)) and len(tensor.shape) > self.axis:
            set_setting(config, self.setting, tensor.shape[self.axis])
