"""Keys and tensors of Qwen's n-gram embedding, which one layer adds to the hidden state.

The last few tokens are hashed. Each head takes the hash modulo a prime of its own, and looks that
row up in its range of one large table. A checkpoint has the constants of the hash as tensors, and
a GGUF file has them as keys. Configs and keys call this a per-layer embedding (PLE).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, count, islice, takewhile
from math import gcd, isqrt

import numpy as np

from qtool.arrays import whole
from qtool.errors import QtoolError
from qtool.jsontext import Json
from qtool.kernels.operands import Data
from qtool.models.rules.architecture import Architecture, Rules
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.decoder import Layer
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import Key, KeyRule, Setting
from qtool.models.rules.steps import Join, Reshape
from qtool.models.rules.tensors import TensorRule

LAYER_IDS = "ple_layer_ids"  # which count from 1
_TABLE = "per_layer_token_embd.weight"
_MODULE = "ple.ple_embedding"
#: The constants of the hash by their names in a checkpoint, each with its key.
_CONSTANTS = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}
_SIZES = (
    Key("ple.ngram_size", "ngram_size"),
    Key("ple.heads_per_ngram", "heads_per_ngram"),
    Key("ple.conv_kernel", "ple_conv_kernel_size"),
)
_ROW_LENGTH, _ROW_MULTIPLE = (
    "embedding_length_per_layer_input",
    "make_ngram_vocab_size_divisible_by",
)
#: llama.cpp's limits.
_LONGEST_NGRAM, _MOST_HEADS, _MOST_ROWS = 8, 64, (1 << 31) - 1
#: Published models round the table's rows up to a multiple of this, and have as many shards.
_SHARDS = 128


def ngram_layers(config: ModelConfig) -> list[int]:
    """The numbers of the layers that have the embedding, counting from 0."""
    ids = config.items(LAYER_IDS)
    if any(type(n) is not int or not 1 <= n <= config.layers for n in ids):
        raise config.wrong(LAYER_IDS, f"a list of numbers from 1 to {config.layers}")
    return sorted({n - 1 for n in ids})


@dataclass(frozen=True)
class _Table:
    config: ModelConfig

    @property
    def ngram(self) -> int:
        return self.config.count("ngram_size", least=2, most=_LONGEST_NGRAM)

    @property
    def heads(self) -> int:
        """Each length of n-gram from 2 upwards has heads of its own."""
        lengths = self.ngram - 1
        return lengths * self.config.count("heads_per_ngram", most=_MOST_HEADS // lengths)

    @property
    def width(self) -> int:
        """The length of all the heads' rows together."""
        return self.config.count("ple_embed_dim", self.config.width)

    @property
    def primes(self) -> list[int]:
        """The number of rows of each head."""
        base = self.config.count("ngram_vocab_size_base", most=_MOST_ROWS // self.heads)
        candidates = count(max(base, 2))
        primes = (n for n in candidates if np.all(n % np.arange(2, isqrt(n) + 1)))
        return list(islice(primes, self.heads))

    @property
    def shape(self) -> tuple[int, int]:
        rows = sum(self.primes)
        return rows + -rows % self.config.count(_ROW_MULTIPLE), self.width // self.heads

    @property
    def separator(self) -> int:
        """The token across which no n-gram reaches."""
        ids = self.config.get("eos_token_id")
        first = ids[0] if isinstance(ids, list) and ids else ids
        return ModelConfig({"eos_token_id": first}).count("eos_token_id", least=0)

    def seeded_constants(self) -> Json:
        """What transformers starts from, and keeps if the checkpoint has no others."""
        odd_numbers = max(((1 << 63) - 1) // self.config.vocabulary // 2, 1)
        draws = islice(_splitmix64(self.config.count("seed", least=0)), self.ngram)
        multipliers, primes = [draw % odd_numbers * 2 + 1 for draw in draws], self.primes
        offsets = [0, *accumulate(primes[:-1])]
        return dict(zip(_CONSTANTS, (multipliers, offsets, primes), strict=True))


def _splitmix64(state: int) -> Iterator[int]:
    """The random number generator of that name."""
    while True:
        number = state = (state + 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            number = (number ^ number >> shift) * factor % 2**64
        yield number


def with_hash_constants(model: Architecture, config: ModelConfig) -> ModelConfig:
    """The config with the constants as settings. Those that the checkpoint stores come first."""
    for number in ngram_layers(config)[:1]:
        for name, seeded in _Table(config).seeded_constants().items():
            tensor = model.stored_tensor(_constant_name(number, name))
            if tensor and (tensor.shape != (len(seeded),) or tensor.type != "int64"):
                message = f"it must be {len(seeded)} constants of a hash, as int64"
                raise QtoolError("damaged", message, tensor.place)
            stored = tensor.data.read(whole(tensor.shape)).tolist() if tensor else None
            config |= {name: stored or config.get(name, seeded)}
    return config


def hash_constants(config: ModelConfig) -> dict[str, Data]:
    """The constants as tensors, by their standard names."""
    return {
        _constant_name(number, name): np.array(config.items(name), np.int64)
        for number in ngram_layers(config)[:1]
        for name in _CONSTANTS
    }


def _constant_name(layer: int, name: str) -> str:
    return f"model.layers.{layer}.{_MODULE}.{name}"


class NgramKeys(KeyRule):
    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        if not (layers := ngram_layers(config)):
            return
        table = _Table(config)
        if len(layers) > 1:
            header.refuse(f"{LAYER_IDS} in config.json lists several layers; llama.cpp takes one")
        if table.width != config.width:
            header.refuse("llama.cpp needs ple_embed_dim in config.json to equal hidden_size")
        header.put("ple.layers", layers[:1])
        for rule in _SIZES:
            rule.write(config, header)
        header.put("ple.eos_token_id", table.separator)
        if "image_token_id" in config:
            header.put("ple.image_token_id", config.count("image_token_id", least=0))
        header.put(_ROW_LENGTH, table.shape[1])
        for name, key in _CONSTANTS.items():
            header.put(key, config.items(name), "uint64[]")

    def read(self, header: HeaderReader, config: Json) -> None:
        if not (layers := header.get("ple.layers")):
            return
        if not _are_whole_numbers(layers, length=1):
            header.reject(f"{header.full_name('ple.layers')} must list one layer")
            return
        for rule in _SIZES:
            rule.read(header, config)
        table = _Table(ModelConfig(config))
        for name, key in _CONSTANTS.items():
            length = table.ngram if name == "layer_multipliers" else table.heads
            if not _are_whole_numbers(constants := header.get(key), length):
                header.reject(f"{header.full_name(key)} must list {length} whole numbers")
                return
            config[name] = constants
        if header.get(_ROW_LENGTH) != table.width / table.heads:
            header.reject(f"{header.full_name(_ROW_LENGTH)} must be {table.width // table.heads}")
        Key("ple.eos_token_id", "eos_token_id").read(header, config)
        config["image_token_id"] = header.get("ple.image_token_id")
        config["ngram_vocab_size_base"] = config["ngram_heads_vocab_sizes"][0]
        config |= {LAYER_IDS: [layers[0] + 1], _ROW_MULTIPLE: _SHARDS}
        if (stored := header.tensors.get(_TABLE)) and stored.shape:
            rows = stored.shape[0]
            if table.shape[0] != rows > sum(table.primes) - 1:
                config[_ROW_MULTIPLE] = rows
            config["split_ngram_parts"] = gcd(rows, _SHARDS)

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        yield Setting(LAYER_IDS, [number + 1 for number in ngram_layers(config)])
        if ngram_layers(config):
            yield Setting("the token that ends n-grams", _Table(config).separator)
            yield from (Setting(name, config.items(name)) for name in _CONSTANTS)


def _are_whole_numbers(items: object, length: int) -> bool:
    if not isinstance(items, list) or len(items) != length:
        return False
    return all(type(item) is int and 0 <= item < 1 << 63 for item in items)


def ngram_rules(layer: Layer, streams: int) -> Rules:
    """The table, and what adds its rows to a hidden state of so many streams."""
    config = layer.model.config
    width, inputs = streams * config.width, _Table(config).width
    yield _table_rule(layer)
    yield layer.weight("ple.key_proj", "ple_key", (width, inputs))
    yield layer.weight("ple.value_proj", "ple_value", (config.width, inputs))
    for part in ("key", "query", "conv"):
        yield layer.norm(f"ple.norm_{part}", f"ple_norm_{part}", width)
    filters = (width, 1, config.count("ple_conv_kernel_size"))
    yield layer.weight("ple.conv1d", "ple_conv1d", filters, Reshape(filters, filters[::2]))


def _table_rule(layer: Layer) -> TensorRule:
    """A checkpoint usually has the table in shards, as it can be of 100 GB."""
    model, module = layer.model, layer.source(f"{_MODULE}.ngram_embedding")
    rows, length = _Table(model.config).shape
    if model.stores(f"{module}.weight"):
        return TensorRule({f"{module}.weight": (rows, length)}, (_TABLE,))
    shapes = takewhile(bool, (model.stored_shape(f"{module}.shard_{n}.weight") for n in count()))
    parts = [shape[0] for shape in shapes if shape]
    if sum(parts) != rows:
        step = -(-rows // model.config.count("split_ngram_parts", most=1 << 16))
        parts = [min(step, rows - start) for start in range(0, rows, step)]
    shards = {f"{module}.shard_{n}.weight": (part, length) for n, part in enumerate(parts)}
    return TensorRule(dict(shards), (_TABLE,), (Join(tuple(parts)),))
