"""SmolLM3: Llama, but with no rope in every fourth layer."""

from collections.abc import Iterator

from qtool.jsontext import Json
from qtool.models.rules.architecture import Rules, Variant
from qtool.models.rules.attention import HeadSize, IgnoredWindow
from qtool.models.rules.config import FULL, SLIDING, ModelConfig
from qtool.models.rules.decoder import CAUSAL, DECODER, SILU, Decoder, Layer, Pooling
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import ComputedKey, FixedSetting, KeyRule, Setting
from qtool.models.rules.rope import Rope

#: llama.cpp leaves out the rope in the last layer of every so many, whatever the file says.
_PERIOD = 4

_DEFAULTS: Json = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "hidden_act": "silu",
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 2e6,
    "no_rope_layer_interval": _PERIOD,
    "tie_word_embeddings": True,
}


def _rotates(config: ModelConfig) -> list[bool]:
    """Whether each layer has the rope. Despite its name, `no_rope_layers` has 1 for those."""
    if "no_rope_layers" not in config:
        period = config.count("no_rope_layer_interval", _PERIOD)
        return [(number + 1) % period != 0 for number in range(config.layers)]
    flags = config.items("no_rope_layers")
    if len(flags) < config.layers:
        raise config.wrong("no_rope_layers", f"a list of {config.layers} items")
    return [bool(flag) for flag in flags[: config.layers]]


class _LayersWithoutRope(KeyRule):
    _KEY = "attention.rope_pattern"

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        header.put(self._KEY, _rotates(config))
        if _rotates(config) != _rotates(ModelConfig({"num_hidden_layers": config.layers})):
            header.refuse(
                "no_rope_layers or no_rope_layer_interval in config.json is unusual, but "
                "llama.cpp leaves out the rope in every fourth layer, and in no other"
            )

    def read(self, header: HeaderReader, config: Json) -> None:
        header.ignore(self._KEY)
        config["no_rope_layers"] = [int(flag) for flag in _rotates(ModelConfig(config))]

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        without = [number for number, rotates in enumerate(_rotates(config)) if not rotates]
        yield Setting("the layers without a rope", without)


class SmolLm3(Decoder):
    name = "smollm3"
    variants = (Variant("smollm3", ("SmolLM3ForCausalLM", "SmolLM3Model"), _DEFAULTS),)
    key_rules = (
        *DECODER,
        HeadSize(),
        CAUSAL,
        Rope(),
        _LayersWithoutRope(),
        ComputedKey("vocab_size", lambda config: config.vocabulary),
        ComputedKey("rope.dimension_count", lambda config: config.head_dim),
        IgnoredWindow(),
        SILU,
        FixedSetting("attention_bias", False, None),
        FixedSetting("mlp_bias", False, None),
        Pooling(),
    )

    def complete(self, config: ModelConfig) -> ModelConfig:
        """Unless the layers' types are listed, a window applies to those without a rope."""
        if "layer_types" not in config:
            kind = SLIDING if config.get("use_sliding_window") else FULL
            config |= {"layer_types": [FULL if rotates else kind for rotates in _rotates(config)]}
        return super().complete(config)

    def layer_rules(self, layer: Layer) -> Rules:
        yield layer.norm("input_layernorm", "attn_norm")
        yield from layer.attention(interleaves=True)
        yield layer.norm("post_attention_layernorm", "ffn_norm")
        yield from layer.feed_forward(self.config.count("intermediate_size"))
