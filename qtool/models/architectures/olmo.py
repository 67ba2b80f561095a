"""OLMo 2, and Olmo 3, which adds sliding windows and which llama.cpp runs as OLMo 2."""

from collections.abc import Iterator
from dataclasses import dataclass

from qtool.jsontext import Json
from qtool.models.rules.architecture import Rules, Variant
from qtool.models.rules.attention import WINDOW_PATTERN, HeadSize, PeriodicWindow
from qtool.models.rules.config import FULL, SLIDING, ModelConfig, periodic_layer_types
from qtool.models.rules.decoder import CAUSAL, DECODER, SILU, Decoder, Layer, Pooling
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import FixedSetting, KeyRule, Setting, are_alike, set_setting
from qtool.models.rules.rope import Rope, SlidingRope

_PERIOD = 4
_OLMO3_BASE = 5e5
#: Marks an Olmo 3 config with an unusual rope that is not stated for each type of layer.
_HAS_ONE_ROPE = "has_one_unusual_rope"

_OLMO2: Json = {
    "vocab_size": 50304,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
}
_AS_OLMO2 = Variant("olmo2", ("Olmo2ForCausalLM", "Olmo2Model"), _OLMO2)
_AS_OLMO3 = Variant(
    "olmo3",
    ("Olmo3ForCausalLM", "Olmo3Model"),
    _OLMO2 | {"rope_theta": _OLMO3_BASE, "sliding_window": 4096},
)


@dataclass(frozen=True)
class _Window(PeriodicWindow):
    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        super().write(config, header)
        if config.window and config.layer_types == periodic_layer_types(config.layers, self.period):
            # As the converter states it. An older llama.cpp reads no list, and assumes this one.
            header.put(WINDOW_PATTERN, [kind == SLIDING for kind in config.layer_types])


class _Ropes(KeyRule):
    """llama.cpp gives the sliding layers the others' base, with no scaling."""

    _FULL, _SLIDING = Rope(by_layer_type=True), SlidingRope()

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        self._FULL.write(config, header)
        if config.get(_HAS_ONE_ROPE):
            header.refuse(
                "rope_parameters in config.json has one rope for all layers, which releases of "
                f"transformers read in different ways; state one for {FULL} and one for {SLIDING}"
            )
        if SLIDING not in config.layer_types:
            return
        base, sliding = self._FULL.rotary(config).base, self._SLIDING.rotary(config)
        header.put("rope.freq_base_swa", base)
        if not are_alike(sliding.base, base) or sliding.kind not in ("default", "dynamic"):
            header.refuse(
                f"by config.json, transformers gives the sliding layers a rope with {sliding}, "
                f"but llama.cpp gives them the other layers' base of {base:.10g}, with no scaling"
            )

    def read(self, header: HeaderReader, config: Json) -> None:
        header.ignore("rope.freq_base_swa")
        if SLIDING not in config["layer_types"]:
            Rope().read(header, config)
            del config["layer_types"]
            return
        self._FULL.read(header, config)
        base = ModelConfig(config).get(f"{self._FULL.path}.rope_theta")
        plain = {"rope_type": "default", "rope_theta": base}
        set_setting(config, f"rope_parameters.{SLIDING}", plain)

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        yield from self._FULL.settings(config, context)
        yield from self._SLIDING.settings(config, context)


class Olmo2(Decoder):
    name = "olmo2"
    variants = (_AS_OLMO2, _AS_OLMO3)
    key_rules = (
        *DECODER,
        HeadSize(must_fill_width=True),
        CAUSAL,
        _Window(period=_PERIOD),
        _Ropes(),
        SILU,
        FixedSetting("attention_bias", False, None),
        Pooling(),
    )
    gguf_needs_head = True

    @classmethod
    def variant_for(cls, config: ModelConfig) -> Variant:
        return _AS_OLMO3 if "layer_types" in config else _AS_OLMO2

    def complete(self, config: ModelConfig) -> ModelConfig:
        """Both variants get a rope for each type of layer."""
        if config.get("model_type") == "olmo3":
            return super().complete(self._complete_olmo3(config))
        config = super().complete(config | {"layer_types": None, "sliding_window": None})
        rope = config.part("rope_parameters")
        return config | {"rope_parameters": rope if FULL in rope else {FULL: rope}}

    @staticmethod
    def _complete_olmo3(config: ModelConfig) -> ModelConfig:
        """In transformers, `rope_theta` and `rope_scaling` reach only the full attention."""
        if "layer_types" not in config:
            config |= {"layer_types": periodic_layer_types(config.layers, _PERIOD)}
        given = ModelConfig(config.part("rope_parameters"))
        stated = given.get("rope_type", "default"), given.get("rope_theta", _OLMO3_BASE)
        if FULL not in given and stated != ("default", _OLMO3_BASE):
            config |= {_HAS_ONE_ROPE: True}
        full = config.part(f"rope_parameters.{FULL}") | config.part("rope_scaling")
        sliding = {"rope_theta": _OLMO3_BASE} | config.part(f"rope_parameters.{SLIDING}")
        return config | {"rope_parameters": {FULL: full, SLIDING: sliding}, "rope_scaling": None}

    def layer_rules(self, layer: Layer) -> Rules:
        """The norms follow attention and the feed-forward network, and span all the heads."""
        config = self.config
        yield from layer.attention()
        yield layer.norm("self_attn.q_norm", "attn_q_norm", config.heads * config.head_dim)
        yield layer.norm("self_attn.k_norm", "attn_k_norm", config.kv_heads * config.head_dim)
        yield layer.norm("post_attention_layernorm", "post_attention_norm")
        yield from layer.feed_forward(config.count("intermediate_size"))
        yield layer.norm("post_feedforward_layernorm", "post_ffw_norm")
