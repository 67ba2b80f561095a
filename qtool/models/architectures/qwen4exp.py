"""Qwen's experimental fourth generation, which only the newer llama.cpp runs.

It is Qwen3.5's mixture with three additions. The hidden state is several streams, which
hyper-connections mix in place of the norms. Full attention sees only the blocks of tokens that an
indexer picks. And one layer adds an embedding of n-grams.
"""

from collections.abc import Iterator

from qtool.jsontext import Json
from qtool.kernels.operands import Data
from qtool.models.architectures.qwen35 import (
    MIXTURE,
    MIXTURE_DEFAULTS,
    SECTIONS,
    QwenHybrid,
    text_and_multimodal,
)
from qtool.models.rules import tensors
from qtool.models.rules.architecture import Rules, Spare
from qtool.models.rules.config import FULL, ModelConfig
from qtool.models.rules.decoder import Layer
from qtool.models.rules.delta_net import DeltaNet
from qtool.models.rules.drafts import draft_count
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import FixedSetting, Key, KeyRule, Setting
from qtool.models.rules.ngram_embedding import (
    NgramKeys,
    hash_constants,
    ngram_layers,
    ngram_rules,
    with_hash_constants,
)
from qtool.models.rules.steps import Join, Split
from qtool.models.rules.tensors import TensorRule

_DEFAULTS = MIXTURE_DEFAULTS | {
    "partial_rotary_factor": None,
    "num_local_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
    "hc_count": 4,
    "hc_lowrank": 320,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "make_ngram_vocab_size_divisible_by": 128,
    "seed": 1234,
    "split_ngram_parts": 512,
}


class _IndexedBlocks(KeyRule):
    """The number of tokens in a block. The key has it for each layer with full attention."""

    _KEY, _SETTING = "attention.compress_ratios", "indexer_compress_ratio"

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        tokens, types = config.count(self._SETTING), config.layer_types
        types = [*types, *[FULL] * draft_count(config)]
        header.put(self._KEY, [tokens if kind == FULL else 0 for kind in types])
        if tokens == 1 or config.count("indexer_budget") % tokens:
            header.refuse(
                f"{self._SETTING} in config.json is {tokens}, but llama.cpp needs it to be over 1 "
                "and to divide indexer_budget"
            )

    def read(self, header: HeaderReader, config: Json) -> None:
        types, stated = config["layer_types"], header.get(self._KEY, 0)
        stated = stated if isinstance(stated, list) else [stated] * len(types)
        ratios = {ratio for ratio, kind in zip(stated, types, strict=False) if kind == FULL}
        if len(ratios) > 1 or 1 in ratios:
            name = header.full_name(self._KEY)
            header.refuse(f"{name} must have one number above 1 for all layers of full attention")
        config[self._SETTING] = max(ratios, default=0) or 2
        if ratios == {0}:  # llama.cpp then skips the indexer, and attends to every token
            context = ModelConfig(config).context
            config["indexer_budget"] = context + context % 2

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        if FULL in config.layer_types:
            yield Setting(self._SETTING, config.get(self._SETTING))


class Qwen4Exp(QwenHybrid):
    name = "qwen4exp"
    variants = text_and_multimodal("qwen4_exp", "Qwen4Exp", _DEFAULTS)
    key_rules = (
        *MIXTURE,
        SECTIONS,
        Key("hyper_connection.count", "hc_count"),
        Key("hyper_connection.low_rank", "hc_lowrank"),
        Key("attention.indexer.head_count", "indexer_n_heads"),
        Key("attention.indexer.key_length", "indexer_head_dim"),
        Key("attention.indexer.top_k", "indexer_budget"),
        _IndexedBlocks(),
        NgramKeys(),
        FixedSetting("indexer_kv_heads", 1),
        FixedSetting("output_gate_type", "sigmoid"),
        FixedSetting("norm_topk_prob", True),
    )
    attention_types = ("attention", "indexed_attention", "qwen_sparse_attention")
    stacks_experts = True
    needs_newer_llama_cpp = True

    def complete(self, config: ModelConfig) -> ModelConfig:
        return with_hash_constants(self, super().complete(config))

    def constant_tensors(self) -> dict[str, Data]:
        return hash_constants(self.config)

    def spare(self, name: str) -> Spare | None:
        is_constant = ".ple_embedding." in name and name in self.constant_tensors()
        return "buffer" if is_constant else super().spare(name)

    @property
    def _streams(self) -> int:
        return self.config.count("hc_count", least=2)

    def layer_rules(self, layer: Layer) -> Rules:
        if layer.number in ngram_layers(self.config)[:1]:
            yield from ngram_rules(layer, self._streams)
        yield from self._connection_rules(layer, "attn_hyper_connection", "hc_attn")
        yield from self.attention_rules(layer)
        yield from self._connection_rules(layer, "mlp_hyper_connection", "hc_ffn")
        yield from self.feed_forward_rules(layer)

    def linear_attention_rules(self, layer: Layer) -> Rules:
        return DeltaNet.of(self.config).tiled_rules(layer, fuses=True)

    def full_attention_rules(self, layer: Layer) -> Rules:
        yield from super().full_attention_rules(layer)
        size = self.config.count("indexer_head_dim")
        rows = (self.config.count("indexer_n_heads") * size, size)
        source = {"self_attn.indexer.index_qk_proj.weight": (sum(rows), self.config.width)}
        yield layer.rule(source, ("indexer.q_proj.weight", "indexer.k_proj.weight"), Split(rows))
        for part in "qk":
            yield layer.norm(f"self_attn.indexer.{part}_layernorm", f"indexer.{part}_norm", size)

    def feed_forward_rules(self, layer: Layer) -> Rules:
        return self.mixture_rules(layer)

    def final_rules(self) -> Rules:
        yield from self._mixer_rules("model.hyper_connection_mixer", "output_hc")

    def draft_rules(self, layer: Layer) -> Rules:
        width, outer = self.config.width, Layer(self, layer.number, "model.mtp")
        yield from self.layer_rules(layer)
        halves = {f"fc_{part}.weight": (width, width) for part in ("embedding", "hidden")}
        yield outer.rule(halves, ("nextn.eh_proj.weight",), Join((width, width), axis=1))
        yield outer.norm("pre_fc_norm_embedding", "nextn.enorm")
        yield outer.norm("pre_fc_norm_hidden", "nextn.hnorm", self._streams * width)
        mixer = outer.source("hyper_connection_mixer")
        yield from self._mixer_rules(mixer, outer.target("nextn.hc_head"))

    def _mixer_rules(self, module: str, target: str) -> tuple[TensorRule, TensorRule, TensorRule]:
        """What makes one input of the streams: a norm, and a gate of low rank."""
        width, rank = self._streams * self.config.width, self.config.count("hc_lowrank")
        return (
            tensors.weight(f"{module}.hc_norm", f"{target}_norm", (width,), *self.norm_steps),
            tensors.weight(f"{module}.input_mix_weight_down", f"{target}_down", (rank, width)),
            tensors.weight(f"{module}.input_mix_weight_up", f"{target}_up", (width, rank)),
        )

    def _connection_rules(self, layer: Layer, module: str, target: str) -> Rules:
        """A mixer, and the weights with which the output goes back into each stream."""
        norm, down, up = self._mixer_rules(layer.source(module), layer.target(target))
        shape = (self._streams, self._streams * self.config.width)
        inject = layer.weight(f"{module}.block_inject_weight", f"{target}_inject", shape)
        yield norm
        yield from layer.side_by_side(f"{target}_down_inject", down, inject, by_default=True)
        yield up
