"""Muse Glimmer, which only the newer llama.cpp runs."""

from collections.abc import Iterator

import numpy as np

from qtool.jsontext import Json
from qtool.models.rules.architecture import Rules, Variant
from qtool.models.rules.attention import HeadSize, ListedWindow
from qtool.models.rules.config import FULL, SLIDING, ModelConfig
from qtool.models.rules.decoder import CAUSAL, DECODER, Decoder, Layer
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import FixedSetting, Key, KeyRule, Setting, shortest
from qtool.models.rules.rope import USUAL_BASE, Rope, rope_setting
from qtool.models.rules.steps import Add
from qtool.models.towers.muse_glimmer import MuseGlimmerTower

_DEFAULTS: Json = {
    "vocab_size": 202048,
    "hidden_size": 6656,
    "intermediate_size": 19968,
    "num_hidden_layers": 52,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "hidden_activation": "silu",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "post_norm_eps": 1e-8,
    "rope_theta": 1e4,
    "sliding_window": 2048,
    "final_logit_softcapping": 20.0,
    "qk_scale_factor": 3.87,
    "output_multiplier": 26**-0.5,
}
_PERIOD = 4


def _usual_layer_types(layers: int) -> list[str]:
    """Full attention in the last layer, and in every fourth before it."""
    return [SLIDING if (layers - 1 - layer) % _PERIOD else FULL for layer in range(layers)]


class _RopeOfSlidingLayers(KeyRule):
    """llama.cpp gives a rope to just the sliding layers, and does not scale it."""

    _LAYERS = "layer_rope_theta"  # transformers only asks whether each is 0

    def _layers_with_rope(self, config: ModelConfig) -> list[int]:
        return [n for n, base in enumerate(config.items(self._LAYERS, config.layers)) if base]

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        rotary = Rope().rotary(config)
        header.put("rope.freq_base", rotary.base)
        if rotary.kind not in ("default", "dynamic"):
            header.refuse(
                f"the rope in config.json has rope_type {rotary.kind!r:.30}, which llama.cpp "
                "cannot do for this architecture"
            )
        sliding = [n for n, kind in enumerate(config.layer_types) if kind == SLIDING]
        if self._layers_with_rope(config) != sliding:
            header.refuse(
                f"{self._LAYERS} in config.json must be 0 in just the layers with full attention, "
                "as llama.cpp cannot do otherwise"
            )

    def read(self, header: HeaderReader, config: Json) -> None:
        base = shortest(header.get("rope.freq_base_swa", header.get("rope.freq_base", USUAL_BASE)))
        config["rope_parameters"] = {"rope_type": "default", "rope_theta": base}
        types = ModelConfig(config).layer_types
        config[self._LAYERS] = [base if kind == SLIDING else 0 for kind in types]

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        yield rope_setting("rope", Rope().rotary(config))
        yield Setting("the layers with a rope", self._layers_with_rope(config))


class _QueryFactor(KeyRule):
    """The norms of queries and keys have no weights. llama.cpp's have, and carry the factor."""

    _SETTING = "qk_scale_factor"

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        for layer in range(config.layers):
            for part, value in (("q", config.number(self._SETTING)), ("k", 1.0)):
                weight = np.full(config.head_dim, value, np.float32)
                header.tables[f"blk.{layer}.attn_{part}_norm.weight"] = weight

    def read(self, header: HeaderReader, config: Json) -> None:
        sizes = ModelConfig(config)
        values: dict[str, set[float]] = {"q": set(), "k": set()}
        for name, part in (
            (f"blk.{layer}.attn_{part}_norm.weight", part)
            for layer in range(sizes.layers)
            for part in values
        ):
            if (weight := header.table(name, sizes.head_dim)) is None:
                header.reject(f"the tensor {name} is missing")
                return
            values[part].update(weight.tolist())
        config[self._SETTING] = shortest(max(values["q"]) * max(values["k"]))
        if any(len(each) > 1 for each in values.values()):
            header.refuse("the norms of queries and keys have weights, which transformers lacks")

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        yield Setting(self._SETTING, config.number(self._SETTING))


class MuseGlimmer(Decoder):
    name = "muse-glimmer"
    variants = (
        Variant(
            "muse_glimmer",
            ("MuseGlimmerForConditionalGeneration",),
            _DEFAULTS,
            text_model_type="muse_glimmer_text",
            tower=MuseGlimmerTower,
        ),
    )
    key_rules = (
        *DECODER,
        HeadSize(),
        CAUSAL,
        ListedWindow(period=_PERIOD),
        _RopeOfSlidingLayers(),
        _QueryFactor(),
        Key("logit_scale", "output_multiplier", float),
        Key("final_logit_softcapping", "final_logit_softcapping", float, default=30.0),
        FixedSetting("post_norm_eps", 1e-8),
        FixedSetting("hidden_activation", "silu", "swish"),
        FixedSetting("attention_bias", None, False),
    )
    gguf_needs_head = True
    needs_newer_llama_cpp = True

    def complete(self, config: ModelConfig) -> ModelConfig:
        usual = _usual_layer_types(config.layers)
        implied = {"layer_types": usual, "layer_rope_theta": [kind == SLIDING for kind in usual]}
        return super().complete(config | {k: config.get(k, v) for k, v in implied.items()})

    def saved_name(self, name: str) -> str:
        return name.replace("model.", "model.language_model.", 1)

    def layer_rules(self, layer: Layer) -> Rules:
        config = self.config
        for module, target in (
            ("input_layernorm", "attn_norm"),
            ("post_attention_layernorm", "post_attention_norm"),
            ("pre_feedforward_layernorm", "ffn_norm"),
            ("post_feedforward_layernorm", "post_ffw_norm"),
        ):
            # The model adds 1 to these weights as it runs, but not to that of its last norm.
            yield layer.norm(module, target, config.width, Add(1))
        yield from layer.attention(interleaves=True)
        shape = (config.heads * config.head_dim, config.width)
        yield layer.weight("self_attn.gate_proj", "attn_gate", shape)
        yield from layer.feed_forward(config.count("intermediate_size"))
