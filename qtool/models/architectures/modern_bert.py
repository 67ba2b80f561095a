"""ModernBERT as an embedder."""

import re
from collections.abc import Iterator

from qtool.jsontext import Json
from qtool.models.rules.architecture import Rules, Variant
from qtool.models.rules.attention import PeriodicWindow
from qtool.models.rules.config import FULL, SLIDING, ModelConfig, periodic_layer_types
from qtool.models.rules.decoder import GELUS, SIZES, UNGROUPED_HEADS, Layer, Pooling
from qtool.models.rules.encoder import BIDIRECTIONAL, TextEncoder
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import FixedSetting, IgnoredKeys, Key, KeyRule, Setting
from qtool.models.rules.rope import Rope, SlidingRope
from qtool.models.rules.rotary import with_rope_parameters
from qtool.models.rules.tensors import weight

_DEFAULTS: Json = {
    "vocab_size": 50368,
    "hidden_size": 768,
    "intermediate_size": 1152,
    "num_hidden_layers": 22,
    "num_attention_heads": 12,
    "hidden_activation": "gelu",
    "max_position_embeddings": 8192,
    "norm_eps": 1e-5,
    "local_attention": 128,
    "global_rope_theta": 160000.0,
    "local_rope_theta": 10000.0,
    "tie_word_embeddings": True,
}
_ACTIVATION = "hidden_activation"  # both the key and the setting
_SILUS = ("silu", "swish")


class _Activation(KeyRule):
    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        if (name := config.get(_ACTIVATION)) not in (*GELUS, *_SILUS):
            header.refuse(f"llama.cpp lacks the {_ACTIVATION} {name!r:.40} for this architecture")
            return
        header.put(_ACTIVATION, name)
        if name in _SILUS:
            header.note_habit("llama.cpp b9222 runs every ModernBERT with GELU; use a newer one")

    def read(self, header: HeaderReader, config: Json) -> None:
        config[_ACTIVATION] = header.get(_ACTIVATION, "gelu")
        if config[_ACTIVATION] not in (*GELUS, *_SILUS):
            header.refuse(f"the activation {config[_ACTIVATION]!r:.40} is not known")

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        name = config.get(_ACTIVATION)
        yield Setting(_ACTIVATION, "gelu" if name in GELUS else "silu" if name in _SILUS else name)


class ModernBert(TextEncoder):
    name = "modern-bert"
    variants = (
        Variant(
            "modernbert",
            ("ModernBertModel", "ModernBertForMaskedLM"),
            _DEFAULTS,
            spellings={"sliding_window": "local_attention"},
        ),
    )
    key_rules = (
        *SIZES,
        Key("attention.layer_norm_epsilon", "norm_eps", float),
        UNGROUPED_HEADS,
        BIDIRECTIONAL,
        Rope(by_layer_type=True),
        PeriodicWindow(period=3, full_first=True),
        SlidingRope(),
        _Activation(),
        *(FixedSetting(name, None, False) for name in ("norm_bias", "attention_bias", "mlp_bias")),
        IgnoredKeys(
            "attention.layer_norm_rms_epsilon", "classifier.pooling_type", "classifier.activation"
        ),
        Pooling(),
    )
    embedding_module = "model.embeddings.tok_embeddings"
    training_heads = re.compile(r"model\.(head|decoder)\.")

    def complete(self, config: ModelConfig) -> ModelConfig:
        if "layer_types" not in config:
            period = config.count("global_attn_every_n_layers", 3)
            types = periodic_layer_types(config.layers, period, full_first=True)
            config |= {"layer_types": types}
        bases = {FULL: "global_rope_theta", SLIDING: "local_rope_theta"}
        ropes = {
            kind: {"rope_theta": config.get(base)}
            | config.part(f"rope_parameters.{kind}")
            | config.part("rope_scaling")
            for kind, base in bases.items()
        }
        derived = {"sliding_window": config.get("local_attention"), "head_dim": None}
        return with_rope_parameters(
            config | derived | {"rope_parameters": ropes, "rope_scaling": None}
        )

    def tensor_rules(self) -> Rules:
        width = (self.config.width,)
        yield self.embedding_rule()
        yield weight("model.embeddings.norm", "token_embd_norm", width)
        for number in range(self.config.layers):
            yield from self.layer_rules(Layer(self, number, f"model.layers.{number}"))
        yield weight("model.final_norm", "output_norm", width)

    def layer_rules(self, layer: Layer) -> Rules:
        width, inner = self.config.width, self.config.count("intermediate_size")
        if layer.number:  # The embedding's norm serves the first layer.
            yield layer.norm("attn_norm", "attn_norm")
        yield layer.weight("attn.Wqkv", "attn_qkv", (3 * width, width))
        yield layer.weight("attn.Wo", "attn_output", (width, width))
        yield layer.norm("mlp_norm", "ffn_norm")
        yield layer.weight("mlp.Wi", "ffn_up", (2 * inner, width))
        yield layer.weight("mlp.Wo", "ffn_down", (width, inner))
