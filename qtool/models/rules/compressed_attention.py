"""DeepSeek-V4's attention: a sliding window, and in most layers compressed keys of all the text.

A compressor pools every 4 or every 128 tokens into one key. Where it pools 4, an indexer picks the
keys to attend to. Layers with a compressor have a rope of their own.
"""

from collections.abc import Iterator

from qtool.jsontext import Json
from qtool.models.rules.architecture import Rules
from qtool.models.rules.config import SLIDING, ModelConfig
from qtool.models.rules.decoder import Layer
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import FixedSetting, KeyRule, Setting, are_alike, shortest
from qtool.models.rules.rope import UNREAD_KEYS, USUAL_BASE, rope_setting
from qtool.models.rules.rotary import ORIGINAL_CONTEXT, Rotary, yarn_magnitude
from qtool.models.rules.yarn import RopeWithYarnHabit

_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
#: How many tokens make one compressed key, by the type of layer. llama.cpp knows no other ratios.
_RATIOS = {SLIDING: 0, _SPARSE: 4, _HEAVY: 128}
_RATES = {kind: _RATIOS[kind] for kind in (_SPARSE, _HEAVY)}
_RATIOS_KEY, _BASE_KEY = "attention.compress_ratios", "attention.compress_rope_freq_base"
_DIMS_KEY = "rope.dimension_count"
#: llama.cpp multiplies the indexer's keys by a Hadamard matrix of at least this size.
_HADAMARD_SIZE = 64


def with_layer_types(config: ModelConfig) -> ModelConfig:
    """Published configs have `compress_ratios`, and transformers saves `layer_types`."""
    types = config.items("layer_types")
    if not types and "compress_ratios" in config:
        ratios = config.items("compress_ratios")
        types = [next((k for k, n in _RATIOS.items() if n == each), None) for each in ratios]
    types = types or [_SPARSE if n > 2 and n % 2 else _HEAVY for n in range(config.layers)]
    if len(types) < config.layers or any(kind not in tuple(_RATIOS) for kind in types):
        name = "layer_types" if "layer_types" in config else "compress_ratios"
        raise config.wrong(name, "a list that gives each layer a compression of 0, 4 or 128")
    older = {_SPARSE: config.get("compress_rate_csa"), _HEAVY: config.get("compress_rate_hca")}
    rates = (config.part("compress_rates") or _RATES) | {k: n for k, n in older.items() if n}
    return config | {"layer_types": types[: config.layers], "compress_rates": rates}


def with_two_ropes(config: ModelConfig) -> ModelConfig:
    """Any scaling in a published config belongs to the rope of the layers with a compressor."""
    given = config.part("rope_scaling") or config.part("rope_parameters")
    ropes = {name: ModelConfig(given).part(name) for name in ("main", "compress")}
    if not all(ropes.values()):
        share = 1 / 8
        if "qk_rope_head_dim" in config:
            share = config.count("qk_rope_head_dim") / config.head_dim
        share = config.number("partial_rotary_factor", share)
        kind = given.get("rope_type") or given.get("type") or "default"
        scaling = {"attention_factor": 1.0} | given if kind == "yarn" else given
        ropes = {
            "main": {"rope_theta": config.get("rope_theta")},
            "compress": scaling
            | {"rope_type": kind, "rope_theta": config.get("compress_rope_theta")},
        }
        ropes = {name: rope | {"partial_rotary_factor": share} for name, rope in ropes.items()}
    return config | {"rope_parameters": ropes, "rope_scaling": None}


class CompressionRatios(KeyRule):
    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        header.put(_RATIOS_KEY, [_RATIOS[kind] for kind in config.layer_types])
        FixedSetting("compress_rates", _RATES).write(config, header)
        if _SPARSE not in config.layer_types:
            header.refuse(
                "no layer in config.json has a compression of 4, and llama.cpp does not run such "
                "a model"
            )
        elif config.count("index_head_dim") % _HADAMARD_SIZE:
            header.refuse(
                f"index_head_dim in config.json is {config.count('index_head_dim')}, but "
                f"llama.cpp needs a multiple of {_HADAMARD_SIZE}"
            )

    def read(self, header: HeaderReader, config: Json) -> None:
        if _RATIOS_KEY not in header:
            header.reject(f"the key {header.full_name(_RATIOS_KEY)} is missing")
        config["compress_ratios"] = header.get(_RATIOS_KEY)

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        rates = config.part("compress_rates")
        yield Setting("compress_ratios", [rates.get(kind, 0) for kind in config.layer_types])


class TwoRopes(KeyRule):
    """llama.cpp scales only the compressed layers' frequencies, and never the rotated values."""

    _SCALING = RopeWithYarnHabit()

    def _rotary(self, config: ModelConfig, name: str) -> Rotary:
        parameters = ModelConfig(config.part(f"rope_parameters.{name}"))
        dims = int(config.head_dim * min(parameters.number("partial_rotary_factor", 1), 1))
        return Rotary(parameters, dims, config.context)

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        main, compressed = self._rotary(config, "main"), self._rotary(config, "compress")
        header.put("rope.freq_base", main.base)
        header.put(_BASE_KEY, compressed.base)
        header.put(_DIMS_KEY, main.dims)
        is_possible = compressed.kind in ("default", "dynamic", "linear")
        if compressed.kind == "linear":
            header.put("rope.scaling.type", "linear")
            header.put("rope.scaling.factor", compressed.factor)
        elif compressed.kind == "yarn":
            # This magnitude needs no key. llama.cpp would ignore one, and always takes 1.
            usual = compressed.but(attention_factor=yarn_magnitude(compressed.factor))
            self._SCALING.write_yarn(usual, header)
            is_possible = self._SCALING.has_yarn_keys_for(compressed)
        is_plain = main.kind == "default" and main.dims == compressed.dims
        if not (is_plain and is_possible and are_alike(compressed.magnitude, 1.0)):
            header.refuse(
                f"the ropes in config.json ({main}; and {compressed}) are ones that llama.cpp "
                "cannot do for this architecture, so the file would load and be wrong"
            )

    def read(self, header: HeaderReader, config: Json) -> None:
        sizes = ModelConfig(config)
        if _BASE_KEY not in header:
            header.reject(f"the key {header.full_name(_BASE_KEY)} is missing")
        config["rope_theta"] = shortest(header.get("rope.freq_base", USUAL_BASE))
        config["compress_rope_theta"] = shortest(header.get(_BASE_KEY, USUAL_BASE))
        config["qk_rope_head_dim"] = header.get(_DIMS_KEY, sizes.head_dim)
        header.ignore("rope.scaling.attn_factor", *UNREAD_KEYS)
        kind = header.get("rope.scaling.type", "linear")
        factor = shortest(header.get("rope.scaling.factor") or 1.0)
        original = header.get("rope.scaling.original_context_length", sizes.context)
        if kind not in ("none", "linear", "yarn"):
            header.refuse(f"{header.full_name('rope.scaling.type')} {kind!r:.30} is not known")
        elif kind != "none" and factor != 1:
            config["rope_scaling"] = {"type": kind, "factor": factor}
            if kind == "yarn":
                config["rope_scaling"][ORIGINAL_CONTEXT] = original

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        yield rope_setting("rope", self._rotary(config, "main"))
        yield rope_setting("the compressed layers' rope", self._rotary(config, "compress"))


def compressed_attention(layer: Layer) -> Rules:
    """The tensors of `attn`. All heads share one key, which is also their value."""
    config = layer.model.config
    width, heads, size = config.width, config.heads, config.head_dim
    rank, groups = config.count("q_lora_rank"), config.count("o_groups")
    outputs = groups * config.count("o_lora_rank")
    yield layer.tensor("attn.attn_sink", "attn_sinks.weight", (heads,))
    yield layer.weight("attn.wq_a", "attn_q_a", (rank, width))
    yield layer.norm("attn.q_norm", "attn_q_a_norm", rank)
    yield layer.weight("attn.wq_b", "attn_q_b", (heads * size, rank))
    yield layer.weight("attn.wkv", "attn_kv", (size, width))
    yield layer.norm("attn.kv_norm", "attn_kv_a_norm", size)
    yield layer.weight("attn.wo_a", "attn_output_a", (outputs, heads * size // groups))
    yield layer.weight("attn.wo_b", "attn_output_b", (width, outputs))
    kind = config.layer_types[layer.number]
    if kind != SLIDING:
        yield from _compressor(layer, "attn.compressor", "attn_compressor", size)
    if kind == _SPARSE:
        heads, size = config.count("index_n_heads"), config.count("index_head_dim")
        yield layer.weight("attn.indexer.weights_proj", "indexer.proj", (heads, width))
        yield layer.weight("attn.indexer.wq_b", "indexer.attn_q_b", (heads * size, rank))
        yield from _compressor(layer, "attn.indexer.compressor", "indexer_compressor", size)


def _compressor(layer: Layer, module: str, target: str, size: int) -> Rules:
    """In a sparse layer each token is part of two compressed keys."""
    config = layer.model.config
    kind = config.layer_types[layer.number]
    rows, tokens = size * (2 if kind == _SPARSE else 1), config.count(f"compress_rates.{kind}")
    yield layer.weight(f"{module}.wkv", f"{target}_kv", (rows, config.width))
    yield layer.weight(f"{module}.wgate", f"{target}_gate", (rows, config.width))
    yield layer.tensor(f"{module}.ape", f"{target}_ape.weight", (tokens, rows))
    yield layer.norm(f"{module}.norm", f"{target}_norm", size)
