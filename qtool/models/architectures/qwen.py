"""Qwen2, Qwen2.5 and Qwen3, with and without experts."""

from typing import ClassVar

from qtool.jsontext import Json
from qtool.models.quantizer_rules import QuantizerRules
from qtool.models.rules.architecture import KeyRules, Rules, Variant, Variants
from qtool.models.rules.attention import HeadSize, IgnoredWindow
from qtool.models.rules.config import FULL, SLIDING, ModelConfig
from qtool.models.rules.decoder import (
    CAUSAL,
    DECODER,
    EXPERT_WIDTH,
    EXPERTS,
    SILU,
    Decoder,
    Layer,
    Pooling,
)
from qtool.models.rules.keys import FixedSetting, IgnoredKeys, TensorSwitch
from qtool.models.rules.rope import Rope

QWEN_DEFAULTS: Json = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_MIXTURE = QWEN_DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": False,
}

#: llama.cpp makes the chosen experts' shares sum to 1, and expects experts in every layer.
MIXTURE_ROUTING = (
    FixedSetting("norm_topk_prob", True),
    FixedSetting("decoder_sparse_step", None, 1),
    FixedSetting("mlp_only_layers", None, []),
)
#: The setting that marks a Qwen3 as the language model of a Qwen3-VL.
DEEPSTACK_LAYERS = "num_deepstack_layers"
_BIASED = TensorSwitch("attention_bias", "blk.0.attn_q.bias", "blk.0.attn_qkv.bias")
_LAST = (CAUSAL, Rope(), IgnoredWindow(), SILU, Pooling())


class Qwen2(Decoder):
    name = "qwen2"
    variants: ClassVar[Variants] = (
        Variant("qwen2", ("Qwen2ForCausalLM", "Qwen2Model"), QWEN_DEFAULTS),
    )
    key_rules: KeyRules = (*DECODER, HeadSize(must_fill_width=True), *_LAST)
    quantizer_rules = QuantizerRules(layers_of_70b=80)

    def complete(self, config: ModelConfig) -> ModelConfig:
        if not config.get("use_sliding_window"):
            config |= {"sliding_window": None}
        elif "layer_types" not in config:
            first = config.count("max_window_layers", 0, least=0)
            config |= {
                "layer_types": [SLIDING if n >= first else FULL for n in range(config.layers)]
            }
        return super().complete(config)

    def layer_rules(self, layer: Layer) -> Rules:
        yield layer.norm("input_layernorm", "attn_norm")
        yield from layer.attention(bias=True)
        yield layer.norm("post_attention_layernorm", "ffn_norm")
        yield from self.feed_forward_rules(layer)

    def feed_forward_rules(self, layer: Layer) -> Rules:
        return layer.feed_forward(self.config.count("intermediate_size"))


class Qwen3(Qwen2):
    name = "qwen3"
    variants: ClassVar[Variants] = (
        Variant("qwen3", ("Qwen3ForCausalLM", "Qwen3Model"), QWEN_DEFAULTS | {"head_dim": 128}),
    )
    key_rules: KeyRules = (*DECODER, HeadSize(), *_LAST, _BIASED)
    quantizer_rules = QuantizerRules()

    @classmethod
    def accepts(cls, config: ModelConfig) -> bool:
        return DEEPSTACK_LAYERS not in config

    def layer_rules(self, layer: Layer) -> Rules:
        yield layer.norm("input_layernorm", "attn_norm")
        yield from layer.attention(bias=self.config.get("attention_bias"))
        yield layer.norm("post_attention_layernorm", "ffn_norm")
        yield from layer.head_norms()
        yield from self.feed_forward_rules(layer)


class Qwen3Moe(Qwen3):
    name = "qwen3moe"
    variants: ClassVar[Variants] = (
        Variant(
            "qwen3_moe", ("Qwen3MoeForCausalLM",), _MIXTURE, {"num_local_experts": "num_experts"}
        ),
    )
    key_rules: KeyRules = (
        *DECODER,
        HeadSize(),
        *EXPERTS,
        *_LAST,
        EXPERT_WIDTH,
        IgnoredKeys("expert_shared_feed_forward_length"),
        *MIXTURE_ROUTING,
        _BIASED,
    )

    def complete(self, config: ModelConfig) -> ModelConfig:
        """A window, if there is one, applies to every layer."""
        return super().complete(config | {"layer_types": None, "max_window_layers": 0})

    def feed_forward_rules(self, layer: Layer) -> Rules:
        config = self.config
        is_between = (layer.number + 1) % config.count("decoder_sparse_step", 1)
        if is_between or layer.number in config.items("mlp_only_layers"):
            yield from super().feed_forward_rules(layer)
        else:
            yield layer.router()
            yield from layer.experts(config.count("moe_intermediate_size"))
