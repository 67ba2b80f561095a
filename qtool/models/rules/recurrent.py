"""Keys and tensors of hybrid models, in which some layers are recurrent and have no attention."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from qtool.jsontext import Json
from qtool.models.rules.architecture import Rules
from qtool.models.rules.config import FULL, SLIDING, ModelConfig
from qtool.models.rules.decoder import Layer
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import FixedSetting, Key, KeyRule, Setting
from qtool.models.rules.steps import Exp, Negate, Reshape
from qtool.models.rules.tensors import TensorRule, ZeroTensor

KEY_VALUE_HEADS = "attention.head_count_kv"
#: The type of a Mamba layer in `layer_types`.
MAMBA = "linear_attention"
#: Those that published configs have instead of today's.
OLDER_LAYER_TYPES = {MAMBA: "mamba", FULL: "attention"}

#: No key makes a recurrent layer look ahead as transformers would.
ONLY_CAUSAL = FixedSetting("is_causal", None, True)


def checked_layer_types(config: ModelConfig, *known: str) -> list[str]:
    """`layer_types` in today's spelling. Each must be one of those that the architecture knows."""
    spellings = {older: kind for kind, older in OLDER_LAYER_TYPES.items()}
    listed = config.items("layer_types", config.layers)
    kinds = [spellings.get(str(kind), str(kind)) for kind in listed]
    if not set(kinds) <= set(known):
        raise config.wrong("layer_types", f"a list of {', '.join(known)}")
    return kinds


def layers_of_type(config: ModelConfig, kind: str) -> Setting:
    numbers = [number for number, each in enumerate(config.layer_types) if each == kind]
    return Setting(f"the layers of type {kind}", numbers)


def counts_by_layer(header: HeaderReader, key: str, default: Any) -> list[int]:
    """A key that has one count for all blocks, or a list with a count for each."""
    value, blocks = header.get(key, default), header.get("block_count")
    blocks = ModelConfig({"num_hidden_layers": blocks or 1}).layers
    counts = value if isinstance(value, list) else [value] * blocks
    if len(counts) != blocks or not all(type(count) is int and count >= 0 for count in counts):
        header.reject(f"{header.full_name(key)} must be a count, or a list of {blocks} counts")
        return [0] * blocks
    return counts


def shared_count(header: HeaderReader, key: str, counts: list[int]) -> int | None:
    """The count of all the layers that have one. A config cannot state several."""
    if len(distinct := set(counts) - {0}) > 1:
        header.refuse(f"{header.full_name(key)} differs between layers, which no config can state")
    return max(distinct, default=None)


@dataclass(frozen=True)
class RecurrentLayers(KeyRule):
    """llama.cpp knows a recurrent layer by its having no heads for keys and values."""

    #: The type of those layers in `layer_types`.
    kind: str
    #: The names that a restored config gives the types of layers, if not the standard ones.
    restored_names: Mapping[str, str] = field(default_factory=dict)

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        heads = [config.kv_heads if kind in (FULL, SLIDING) else 0 for kind in config.layer_types]
        header.put(KEY_VALUE_HEADS, heads)
        if self.kind not in config.layer_types or not any(heads):
            header.refuse(
                f"llama.cpp runs this architecture only with layers of both attention and "
                f"{self.kind}, but config.json has just one of the two"
            )

    def read(self, header: HeaderReader, config: Json) -> None:
        heads = counts_by_layer(header, KEY_VALUE_HEADS, config.get("num_attention_heads"))
        kinds = [FULL if count else self.kind for count in heads]
        config["layer_types"] = [self.restored_names.get(kind, kind) for kind in kinds]
        config["num_key_value_heads"] = (
            shared_count(header, KEY_VALUE_HEADS, heads) or config["num_attention_heads"]
        )

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        yield layers_of_type(config, self.kind)
        if {FULL, SLIDING} & set(config.layer_types):
            yield Setting("num_key_value_heads", config.kv_heads)


def depthwise_convolution(
    layer: Layer, module: str, target: str, channels: int, kernel: int
) -> TensorRule:
    """GGUF does without the axis for the one input that each channel has."""
    shape = (channels, 1, kernel)
    return layer.weight(module, target, shape, Reshape(shape, (channels, kernel)))


class _MambaHeadSize(KeyRule):
    """GGUF states the width of all the heads together."""

    _KEY = "ssm.inner_size"

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        header.put(self._KEY, mamba_width(config))

    def read(self, header: HeaderReader, config: Json) -> None:
        heads, width = ModelConfig(config).count("mamba_num_heads"), header.get(self._KEY)
        if type(width) is not int or width <= 0 or width % heads:
            header.reject(f"{header.full_name(self._KEY)} must be a multiple of the {heads} heads")
        else:
            config["mamba_head_dim"] = width // heads


class _UnlimitedTimeStep(KeyRule):
    """transformers clamps the time step, which is positive. llama.cpp leaves it as it is."""

    @staticmethod
    def _limits(config: ModelConfig) -> list[Any] | None:
        limits = config.items("time_step_limit")
        infinities = (math.inf, {"__float__": "Infinity"})  # as older and newer versions save it
        is_open = len(limits) == 2 and limits[0] == 0 and limits[1] in infinities
        return None if is_open or not limits else limits

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        if limits := self._limits(config):
            header.refuse(
                f"time_step_limit in config.json is {limits!r:.60}, but llama.cpp cannot limit "
                "the time step, so the file would load and be wrong"
            )

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        yield Setting("time_step_limit", self._limits(config))


#: The keys of Mamba-2 layers. Their settings go by the names that Nemotron-H's config has.
MAMBA2 = (
    Key("ssm.conv_kernel", "conv_kernel"),
    Key("ssm.state_size", "ssm_state_size"),
    Key("ssm.group_count", "n_groups"),
    Key("ssm.time_step_rank", "mamba_num_heads"),
    _MambaHeadSize(),
    _UnlimitedTimeStep(),
)


def mamba_width(config: ModelConfig) -> int:
    return config.count("mamba_num_heads") * config.count("mamba_head_dim")


def mamba2_rules(layer: Layer, module: str) -> Rules:
    """A Mamba-2 mixer. Its input projection gives the gate, x, B, C and the time steps."""
    config = layer.model.config
    heads, groups, inner = (
        config.count("mamba_num_heads"),
        config.count("n_groups"),
        mamba_width(config),
    )
    if heads % groups:
        raise config.wrong("n_groups", f"a divisor of the {heads} heads of a Mamba layer")
    channels = inner + 2 * groups * config.count("ssm_state_size")
    convolution, as_column = f"{module}.conv1d", Reshape((heads,), (heads, 1))
    yield layer.weight(f"{module}.in_proj", "ssm_in", (inner + channels + heads, config.width))
    kernel = config.count("conv_kernel")
    yield depthwise_convolution(layer, convolution, "ssm_conv1d", channels, kernel)
    if config.get("use_conv_bias"):
        yield layer.bias(convolution, "ssm_conv1d", channels, optional=False)
    else:  # llama.cpp would load the file without a bias, but then crash.
        yield ZeroTensor(layer.target("ssm_conv1d.bias"), (channels,))
    yield layer.tensor(f"{module}.dt_bias", "ssm_dt.bias", (heads,))
    yield layer.tensor(f"{module}.A_log", "ssm_a", (heads,), Exp(), Negate(), as_column)
    yield layer.tensor(f"{module}.D", "ssm_d", (heads,), as_column)
    by_group = Reshape((inner,), (groups, inner // groups))
    yield layer.norm(f"{module}.norm", "ssm_norm", inner, by_group)
    yield layer.weight(f"{module}.out_proj", "ssm_out", (config.width, inner))
