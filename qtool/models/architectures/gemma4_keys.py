"""The key rules of Gemma 4, whose layers differ from each other in their sizes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from qtool.jsontext import Json
from qtool.models.rules.config import FULL, SLIDING, ModelConfig
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import Key, KeyRule, Setting, are_alike, one_for_all, shortest
from qtool.models.rules.rope import FREQUENCY_TABLE, Rope
from qtool.models.rules.rotary import NO_ROTATION, ROPE_TYPES, Rotary

#: The settings of the layers with full attention, with the names that they have in the others.
OF_FULL_LAYERS = {
    "global_head_dim": "head_dim",
    "num_global_key_value_heads": "num_key_value_heads",
}
PER_LAYER_WIDTH = "hidden_size_per_layer_input"
_SHARED_LAYERS = Key(
    "attention.shared_kv_layers", "num_kv_shared_layers", default=0, may_be_zero=True
)


def first_shared_layer(config: ModelConfig) -> int:
    """From here on, layers use the keys and values of an earlier one."""
    return config.layers - config.count(_SHARED_LAYERS.setting, 0, least=0, most=config.layers)


def head_size(config: ModelConfig, layer_type: str) -> int:
    return config.count("global_head_dim", most=1 << 16) if layer_type == FULL else config.head_dim


def kv_heads(config: ModelConfig, layer_type: str) -> int:
    name = "num_global_key_value_heads" if layer_type == FULL else "num_key_value_heads"
    return config.count(name, config.kv_heads)


def feed_forward_width(config: ModelConfig, layer: int) -> int:
    is_double = config.get("use_double_wide_mlp") and layer >= first_shared_layer(config)
    return config.count("intermediate_size") * (2 if is_double else 1)


def layer_overrides(config: ModelConfig) -> list[Json]:
    """What `per_layer_config` changes in each layer. Its keys are numbers, perhaps padded."""
    listed = {key.lstrip("0") or "0": each for key, each in config.part("per_layer_config").items()}
    if not all(isinstance(each, dict) for each in listed.values()):
        raise config.wrong("per_layer_config", "an object with an object for each layer")
    stated = (listed.get(str(number), {}) for number in range(config.layers))
    return [{k: v for k, v in each.items() if v != config.get(k)} for each in stated]


def _each_layer(value: Any, layers: int) -> list[Any]:
    return value if isinstance(value, list) else [value] * layers


class Heads(KeyRule):
    """The layers with full attention have larger heads, and may use their keys as values."""

    _SIZES = {
        FULL: ("attention.key_length", "attention.value_length", "rope.dimension_count"),
        SLIDING: (
            "attention.key_length_swa",
            "attention.value_length_swa",
            "rope.dimension_count_swa",
        ),
    }

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        types = config.layer_types
        header.put("attention.head_count_kv", one_for_all([kv_heads(config, t) for t in types]))
        for layer_type, keys in self._SIZES.items():
            for key in keys:
                header.put(key, head_size(config, layer_type))
        overrides = layer_overrides(config)
        regular = {FULL: overrides[-1], SLIDING: {}}
        is_regular = overrides == [regular.get(layer_type) for layer_type in types]
        if not is_regular or overrides[-1].keys() - OF_FULL_LAYERS.values():
            header.refuse(
                "per_layer_config in config.json changes more than the heads of all the layers "
                "with full attention, which llama.cpp cannot do"
            )

    def read(self, header: HeaderReader, config: Json) -> None:
        sizes = ModelConfig(config)
        types = sizes.layer_types
        for layer_type, name in ((FULL, "global_head_dim"), (SLIDING, "head_dim")):
            first, *others = self._SIZES[layer_type]
            Key(first, name).read(header, config)
            if wrong := [key for key in others if header.get(key, config[name]) != config[name]]:
                header.reject(f"{header.full_name(wrong[0])} must be {config[name]}")
        counts = _each_layer(header.get("attention.head_count_kv", sizes.heads), sizes.layers)
        by_type = dict(zip(types, counts, strict=False))
        if counts != [by_type.get(layer_type) for layer_type in types]:
            header.refuse("layers with one type of attention differ in their key-value heads")
        of_full = by_type.get(FULL, sizes.heads)
        config["num_key_value_heads"] = by_type.get(SLIDING, of_full)
        first_full = types.index(FULL) if FULL in types else 0
        values = (f"blk.{first_full}.attn_{part}.weight" for part in ("v", "qkv"))
        config["attention_k_eq_v"] = not any(name in header.tensors for name in values)
        if config["attention_k_eq_v"]:
            config["num_global_key_value_heads"] = of_full
        elif of_full != config["num_key_value_heads"]:  # transformers would ignore that setting
            full = {"head_dim": config["global_head_dim"], "num_key_value_heads": of_full}
            config["per_layer_config"] = {str(n): full for n, t in enumerate(types) if t == FULL}

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        for name, size in (("head_dim", head_size), ("num_key_value_heads", kv_heads)):
            yield Setting(name, one_for_all([size(config, t) for t in config.layer_types]))
        yield Setting("attention_k_eq_v", bool(config.get("attention_k_eq_v")))


class SharedLayers(KeyRule):
    """The last layers use the keys and values of the last earlier layer of their type.

    llama.cpp takes those to be the two layers just before them: a sliding one, then a full one.
    """

    def _problem(self, config: ModelConfig) -> str | None:
        first, types = first_shared_layer(config), config.layer_types
        if first < 2:
            return "llama.cpp needs at least two layers with keys and values of their own"
        donors = {SLIDING: types[first - 2], FULL: types[first - 1]}
        if any(donors.get(layer_type) != layer_type for layer_type in types[first:]):
            return (
                "llama.cpp shares keys and values only from a sliding layer and a full one, in "
                "that order, just before the layers that use them"
            )
        return None

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        _SHARED_LAYERS.write(config, header)
        if problem := self._problem(config):
            header.refuse(f"with num_kv_shared_layers and layer_types in config.json, {problem}")

    def read(self, header: HeaderReader, config: Json) -> None:
        _SHARED_LAYERS.read(header, config)
        if problem := self._problem(ModelConfig(config)):
            header.refuse(problem)
        if ModelConfig(config).layer_types[-1] != FULL:
            header.refuse("the last layer has a sliding window, which transformers cannot do")

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        return _SHARED_LAYERS.settings(config, context)


class FeedForwardWidths(KeyRule):
    """The layers that share keys and values may be twice as wide. It comes after `SharedLayers`."""

    _KEY = "feed_forward_length"

    def _widths(self, config: ModelConfig) -> list[int]:
        return [feed_forward_width(config, layer) for layer in range(config.layers)]

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        header.put(self._KEY, one_for_all(self._widths(config)))

    def read(self, header: HeaderReader, config: Json) -> None:
        widths = _each_layer(header.get(self._KEY) or None, ModelConfig(config).layers)
        config |= {"intermediate_size": widths[0], "use_double_wide_mlp": widths[-1] != widths[0]}
        if widths != self._widths(ModelConfig(config)):
            header.refuse(f"{header.full_name(self._KEY)} varies in a way that no config can state")


class Mixture(KeyRule):
    """Each layer may have experts beside its dense feed-forward network."""

    _KEYS = (
        Key("expert_count", "num_experts"),
        Key("expert_used_count", "top_k_experts"),
        Key("expert_feed_forward_length", "moe_intermediate_size", is_cosmetic=True),
    )

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        for key in self._KEYS if config.get("enable_moe_block") else ():
            key.write(config, header)

    def read(self, header: HeaderReader, config: Json) -> None:
        config["enable_moe_block"] = "blk.0.ffn_gate_inp.weight" in header.tensors
        header.ignore(*(key.key for key in self._KEYS))
        for key in self._KEYS if config["enable_moe_block"] else ():
            key.read(header, config)

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        for key in self._KEYS if config.get("enable_moe_block") else ():
            yield from key.settings(config, context)


class PerLayerEmbeddings(KeyRule):
    """Each layer may look every token up in an embedding of its own."""

    _KEY = Key("embedding_length_per_layer_input", PER_LAYER_WIDTH, may_be_zero=True)
    _ROWS = "vocab_size_per_layer_input"

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        self._KEY.write(config, header)
        if config.get(PER_LAYER_WIDTH) and config.count(self._ROWS) != config.vocabulary:
            header.refuse(
                f"{self._ROWS} in config.json is {config.count(self._ROWS):,}, but llama.cpp needs "
                f"a row for each of the {config.vocabulary:,} tokens"
            )

    def read(self, header: HeaderReader, config: Json) -> None:
        self._KEY.read(header, config)
        config[self._ROWS] = config.get("vocab_size")


class LogitCap(KeyRule):
    """llama.cpp assumes a cap of 30 without the key, and takes 0 for none."""

    _NAME = "final_logit_softcapping"

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        header.put(self._NAME, config.number(self._NAME) if self._NAME in config else 0.0)

    def read(self, header: HeaderReader, config: Json) -> None:
        config[self._NAME] = shortest(header.get(self._NAME, 30.0)) or None

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        yield Setting(self._NAME, config.get(self._NAME))


class TabledRope(Rope):
    """llama.cpp insists on a table of divisors, in which a huge one stops a pair from turning."""

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        rotary = self.rotary(config)
        header.put("rope.freq_base", rotary.base)
        header.tables[FREQUENCY_TABLE] = rotary.divisors().astype(np.float32)
        is_fixed = rotary.kind in ROPE_TYPES and are_alike(
            rotary.divisors(), rotary.divisors(long=True)
        )
        if not is_fixed or not are_alike(rotary.magnitude, 1.0):
            header.refuse(
                f"the rope in config.json has rope_type {rotary.kind!r:.30}, which llama.cpp "
                "cannot confine to the layers with full attention"
            )

    def read_scaling(self, header: HeaderReader, plain: Rotary) -> Rotary:
        general = super().read_scaling(header, plain)
        if FREQUENCY_TABLE not in header.tensors:
            header.reject(f"the tensor {FREQUENCY_TABLE} is missing")
        divisors = general.divisors(long=True)
        turning = int(np.count_nonzero(divisors < NO_ROTATION / 1e3))
        proportional = plain.but(rope_type="proportional", partial_rotary_factor=1.0)
        # Half a pair more keeps the count right when transformers rounds the product down.
        for share in (turning / len(divisors), (turning + 0.5) / len(divisors)) if turning else ():
            proportional = proportional.but(partial_rotary_factor=share)
            if divisors[0] != 1:
                proportional = proportional.but(factor=shortest(float(divisors[0])))
            is_same = are_alike(proportional.frequencies(), general.frequencies())
            if is_same and are_alike(general.magnitude, 1.0):
                return proportional
        return general
