"""Gemma 2 and Gemma 3."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from qtool.errors import Finding
from qtool.jsontext import Json
from qtool.models.rules.architecture import KeyRules, Rules, Variant, Variants
from qtool.models.rules.attention import HeadSize, PeriodicWindow
from qtool.models.rules.config import FULL, SLIDING, ModelConfig, periodic_layer_types
from qtool.models.rules.decoder import CAUSAL, DECODER, GELUS, Decoder, Layer, Pooling
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import (
    FixedSetting,
    FoldedSetting,
    Key,
    KeyRule,
    Setting,
    TensorSwitch,
    shortest,
)
from qtool.models.rules.rope import Rope, SlidingRope
from qtool.models.rules.rotary import with_rope_parameters
from qtool.models.rules.steps import Add, Step, folded
from qtool.models.towers.gemma3 import Gemma3Tower

_SHARED: Json = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_GEMMA2 = _SHARED | {
    "vocab_size": 256000,
    "max_position_embeddings": 8192,
    "rope_theta": 1e4,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
GEMMA3_DEFAULTS = _SHARED | {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}

_GELU = FixedSetting("hidden_activation", *GELUS)
_BIASED = TensorSwitch("attention_bias", "blk.0.attn_q.bias")


def _assumed_query_scalar(layers_of_27b: int, config: ModelConfig) -> int:
    """llama.cpp has no key for the scalar, and knows the 27B model by its number of layers."""
    return config.width // config.heads if config.layers == layers_of_27b else config.head_dim


def _query_steps(layers_of_27b: int, config: ModelConfig) -> tuple[Step, ...]:
    assumed = _assumed_query_scalar(layers_of_27b, config)
    return folded(math.sqrt(assumed / config.number("query_pre_attn_scalar")))


@dataclass(frozen=True)
class _UnavoidableCap(KeyRule):
    """llama.cpp always caps Gemma 2's logits. A cap far above them all does nothing."""

    setting: str
    assumed: float
    _FAR_ABOVE = 2.0**20

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        header.put(self.setting, config.number(self.setting, self._FAR_ABOVE))

    def read(self, header: HeaderReader, config: Json) -> None:
        cap = shortest(header.get(self.setting, self.assumed))
        config[self.setting] = None if cap == self._FAR_ABOVE else cap

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        yield Setting(self.setting, config.get(self.setting))


class _SameRopeThroughout(KeyRule):
    def read(self, header: HeaderReader, config: Json) -> None:
        base = ModelConfig(config).get("rope_parameters.rope_theta")
        if shortest(header.get("rope.freq_base_swa", base)) != base:
            header.refuse("the sliding layers have a rope of their own, which Gemma 2 cannot have")


class _Gemma(Decoder):
    norm_steps = (Add(1),)  # The model adds 1 to each norm's weight as it runs; llama.cpp does not.

    def _norms(self, layer: Layer) -> Rules:
        yield layer.norm("pre_feedforward_layernorm", "ffn_norm")
        yield layer.norm("post_attention_layernorm", "post_attention_norm")
        yield layer.norm("post_feedforward_layernorm", "post_ffw_norm")


class Gemma2(_Gemma):
    name = "gemma2"
    variants = (Variant("gemma2", ("Gemma2ForCausalLM",), _GEMMA2),)
    layers_of_27b = 46
    key_rules = (
        *DECODER,
        HeadSize(),
        CAUSAL,
        Rope(omits_usual_base=True),
        _SameRopeThroughout(),
        PeriodicWindow(period=2, window=4096),
        _UnavoidableCap("attn_logit_softcapping", 50.0),
        _UnavoidableCap("final_logit_softcapping", 30.0),
        FoldedSetting("query_pre_attn_scalar", partial(_assumed_query_scalar, layers_of_27b)),
        FixedSetting("use_bidirectional_attention", None, False),
        _GELU,
        _BIASED,
        Pooling(),
    )

    def complete(self, config: ModelConfig) -> ModelConfig:
        if "layer_types" not in config:
            config |= {"layer_types": periodic_layer_types(config.layers, 2)}
        return super().complete(config)

    def layer_rules(self, layer: Layer) -> Rules:
        steps = _query_steps(self.layers_of_27b, self.config)
        yield layer.norm("input_layernorm", "attn_norm")
        yield from layer.attention(bias=self.config.get("attention_bias"), query_steps=steps)
        yield from self._norms(layer)
        yield from layer.feed_forward(self.config.count("intermediate_size"))

    def head_rules(self) -> Rules:
        """llama.cpp's Gemma 2 has no place for a head, so a file with one does not load."""
        return iter(()) if self.in_gguf else super().head_rules()

    def obstacles(self) -> list[Finding]:
        message = (
            f"this model has its own output head, '{self.head_module}.weight', but llama.cpp's "
            "Gemma 2 always uses the embedding in its place"
        )
        return [Finding("tensors", "error", message)] if self.has_own_head else []


class Gemma3(_Gemma):
    name = "gemma3"
    variants: ClassVar[Variants] = (
        Variant("gemma3_text", ("Gemma3ForCausalLM", "Gemma3TextModel"), GEMMA3_DEFAULTS),
        Variant(
            "gemma3",
            ("Gemma3ForConditionalGeneration",),
            GEMMA3_DEFAULTS,
            text_model_type="gemma3_text",
            tower=Gemma3Tower,
        ),
    )
    synonyms = {"vision_tower.vision_model": "vision_tower"}
    layers_of_27b = 62
    key_rules: KeyRules = (
        *DECODER,
        HeadSize(),
        CAUSAL,
        Rope(by_layer_type=True),
        PeriodicWindow(period=6),
        SlidingRope(),
        Key("final_logit_softcapping", "final_logit_softcapping", float, default=None),
        FoldedSetting("query_pre_attn_scalar", partial(_assumed_query_scalar, layers_of_27b)),
        FixedSetting("attn_logit_softcapping", None),
        FixedSetting("use_bidirectional_attention", None, False),
        _GELU,
        _BIASED,
        Pooling(),
    )

    def complete(self, config: ModelConfig) -> ModelConfig:
        if "layer_types" not in config:
            period = config.count("sliding_window_pattern", 6)
            config |= {"layer_types": periodic_layer_types(config.layers, period)}
        # The older spelling has the scaling and the base of each rope outside `rope_parameters`.
        full = config.part(f"rope_parameters.{FULL}") | config.part("rope_scaling")
        sliding = {"rope_theta": config.get("rope_local_base_freq")}
        sliding |= config.part(f"rope_parameters.{SLIDING}")
        ropes = {"rope_parameters": {FULL: full, SLIDING: sliding}, "rope_scaling": None}
        return with_rope_parameters(config | ropes)

    def layer_rules(self, layer: Layer) -> Rules:
        config = self.config
        steps = _query_steps(self.layers_of_27b, config)
        yield layer.norm("input_layernorm", "attn_norm")
        yield from layer.attention(bias=config.get("attention_bias"))
        yield from self._norms(layer)
        yield layer.norm("self_attn.q_norm", "attn_q_norm", config.head_dim, *steps)
        yield layer.norm("self_attn.k_norm", "attn_k_norm", config.head_dim)
        yield from layer.feed_forward(config.count("intermediate_size"))
