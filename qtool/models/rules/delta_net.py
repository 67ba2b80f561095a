"""Keys and tensors of the gated delta net, the linear attention of Qwen3-Next and its successors.

GGUF gives its parts the names of a state-space model's.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from qtool.jsontext import Json
from qtool.models.rules.architecture import Rules
from qtool.models.rules.config import FULL, ModelConfig, periodic_layer_types
from qtool.models.rules.decoder import Layer
from qtool.models.rules.drafts import draft_count
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import Key, KeyRule, Setting
from qtool.models.rules.steps import Exp, Negate, Permute, Reshape, Split, Step
from qtool.models.rules.tensors import TensorRule

LINEAR = "linear_attention"
_INTERVAL, _RECURRENT = "full_attention_interval", "attention.recurrent_layers"
_USUAL_INTERVAL = 4
#: transformers always normalizes queries and keys with 1e-6, and llama.cpp with `rms_norm_eps`.
#: Up to this, the difference is below the rounding of 16-bit weights.
_LARGEST_EPSILON = 1e-5


def with_linear_layers(config: ModelConfig, attention: tuple[str, ...]) -> ModelConfig:
    """The config with each layer's type. `attention` has other spellings of full attention."""
    if "layer_types" in config:
        spelled = config.items("layer_types", config.layers)
        types = [FULL if t in attention else LINEAR if t == "mamba" else t for t in spelled]
        if any(kind not in (FULL, LINEAR) for kind in types):
            raise config.wrong("layer_types", f"a list of {LINEAR!r} and {FULL!r}")
    else:
        types = periodic_layer_types(
            config.layers, config.count(_INTERVAL, _USUAL_INTERVAL), LINEAR
        )
    return config | {"layer_types": types}


class _LinearLayers(KeyRule):
    """Which layers have linear attention. Older releases of llama.cpp read only the interval."""

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        types = config.layer_types
        header.put(_RECURRENT, [kind == LINEAR for kind in types] + [False] * draft_count(config))
        if len(set(types)) == 1:
            header.refuse(
                f"every layer in config.json has {types[0]}, but llama.cpp aborts on this "
                "architecture unless it has layers of both kinds"
            )
        interval = types.index(FULL) + 1 if FULL in types else config.layers + 1
        if types == periodic_layer_types(config.layers, interval, LINEAR):
            header.put(_INTERVAL, interval)
        else:
            header.note_habit("full attention comes at uneven intervals, which b9222 cannot load")

    def read(self, header: HeaderReader, config: Json) -> None:
        layers, flags = ModelConfig(config).layers, header.get(_RECURRENT)
        interval = ModelConfig({_INTERVAL: header.get(_INTERVAL, _USUAL_INTERVAL)}).count(_INTERVAL)
        config["layer_types"] = periodic_layer_types(layers, interval, LINEAR)
        if isinstance(flags, list) and len(flags) == header.get("block_count"):
            config["layer_types"] = [LINEAR if flag else FULL for flag in flags[:layers]]
        elif flags is not None:
            header.reject(f"{header.full_name(_RECURRENT)} must have an item for each layer")

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        yield Setting("layer_types", config.layer_types)


class _ValueHeads(KeyRule):
    """llama.cpp takes the size of a key head for that of a value head too."""

    _KEY = "ssm.inner_size"

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        net = DeltaNet.of(config)
        header.put(self._KEY, net.values)
        if net.value_size != net.key_size:
            header.refuse(
                f"linear_value_head_dim in config.json is {net.value_size}, but llama.cpp needs "
                f"it to equal linear_key_head_dim, which is {net.key_size}"
            )

    def read(self, header: HeaderReader, config: Json) -> None:
        config["linear_value_head_dim"] = config["linear_key_head_dim"]
        if header.get(self._KEY) != (values := DeltaNet.of(ModelConfig(config)).values):
            header.reject(f"{header.full_name(self._KEY)} must be {values}")


class _QueryKeyEpsilon(KeyRule):
    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        if (epsilon := config.number("rms_norm_eps")) > _LARGEST_EPSILON:
            header.refuse(
                f"rms_norm_eps in config.json is {epsilon:g}, which llama.cpp would also use for "
                "the queries and keys of linear attention, where transformers has 1e-06"
            )


DELTA_NET = (
    Key("ssm.conv_kernel", "linear_conv_kernel_dim"),
    Key("ssm.state_size", "linear_key_head_dim"),
    Key("ssm.group_count", "linear_num_key_heads"),
    Key("ssm.time_step_rank", "linear_num_value_heads"),
    _ValueHeads(),
    _LinearLayers(),
    _QueryKeyEpsilon(),
)


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    """The sizes of a layer's `linear_attn`. Each key head serves a group of value heads."""

    width: int
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    kernel: int

    @classmethod
    def of(cls, config: ModelConfig) -> "DeltaNet":
        most = 1 << 12
        net = cls(
            width=config.width,
            key_heads=config.count("linear_num_key_heads", most=most),
            key_size=config.count("linear_key_head_dim", most=most),
            value_heads=config.count("linear_num_value_heads", most=most),
            value_size=config.count("linear_value_head_dim", most=most),
            kernel=config.count("linear_conv_kernel_dim"),
        )
        if net.value_heads % net.key_heads:
            raise config.wrong("linear_num_value_heads", "a multiple of linear_num_key_heads")
        return net

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_size

    @property
    def values(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """Queries, keys and values, which all go through the convolution."""
        return 2 * self.keys + self.values

    def grouped_rules(self, layer: Layer) -> Rules:
        """Qwen3-Next's layer, whose projections are fused, with their rows grouped by key head."""
        module, shape = "linear_attn.in_proj_qkvz", (self.channels + self.values, self.width)
        if layer.model.gguf_stores(layer.target("ssm_in.weight")):  # as early converters wrote it
            yield layer.weight(module, "ssm_in", shape)
        else:
            of_group = self.values // self.key_heads
            by_part = Permute(self.key_heads, (self.key_size, self.key_size, of_group, of_group))
            targets = ("attn_qkv.weight", "attn_gate.weight")
            apart = Split((self.channels, self.values))
            yield layer.rule({f"{module}.weight": shape}, targets, by_part, apart)
        yield layer.weight("linear_attn.in_proj_ba", "ssm_ba", (2 * self.value_heads, self.width))
        yield from self._recurrence_rules(layer, is_tiled=False)

    def tiled_rules(self, layer: Layer, *, fuses: bool = False) -> Rules:
        """Qwen3.5's layer. llama.cpp has the first value head of every group, then the second.

        Projections of the same input may be fused in a GGUF file, which b9222 cannot load.
        """

        def projection(part: str, target: str, rows: int, steps: tuple[Step, ...]) -> TensorRule:
            return layer.weight(f"linear_attn.in_proj_{part}", target, (rows, self.width), *steps)

        after_keys = self._tiling(self.value_size, start=2 * self.keys)
        yield from layer.side_by_side(
            "attn_qkv_gate",
            projection("qkv", "attn_qkv", self.channels, after_keys),
            projection("z", "attn_gate", self.values, self._tiling(self.value_size)),
            by_default=fuses,
        )
        yield from layer.side_by_side(
            "ssm_beta_alpha",
            projection("b", "ssm_beta", self.value_heads, self._tiling(1)),
            projection("a", "ssm_alpha", self.value_heads, self._tiling(1)),
            by_default=fuses,
        )
        yield from self._recurrence_rules(layer, is_tiled=True)

    def _recurrence_rules(self, layer: Layer, *, is_tiled: bool) -> Rules:
        by_head = self._tiling(1) if is_tiled else ()
        by_channel = self._tiling(self.value_size, start=2 * self.keys) if is_tiled else ()
        by_column = self._tiling(self.value_size, axis=1) if is_tiled else ()
        heads, filters = (self.value_heads,), (self.channels, 1, self.kernel)
        flatten = Reshape(filters, (self.channels, self.kernel))
        yield layer.weight("linear_attn.conv1d", "ssm_conv1d", filters, flatten, *by_channel)
        yield layer.tensor("linear_attn.dt_bias", "ssm_dt.bias", heads, *by_head)
        yield layer.tensor("linear_attn.A_log", "ssm_a", heads, *by_head, Exp(), Negate())
        # Unlike the model's other norms, this one does not add 1 to its weight.
        yield layer.weight("linear_attn.norm", "ssm_norm", (self.value_size,))
        yield layer.weight("linear_attn.out_proj", "ssm_out", (self.width, self.values), *by_column)

    def _tiling(self, length: int, *, axis: int = 0, start: int = 0) -> tuple[Step, ...]:
        """Reorder value heads that are `length` long."""
        in_group = self.value_heads // self.key_heads
        if in_group == 1 or self.key_heads == 1:
            return ()
        return (Permute(self.key_heads, (length,) * in_group, axis, start),)
