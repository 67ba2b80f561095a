"""Llama, and Mistral and Mixtral, which llama.cpp runs as Llama."""

from qtool.jsontext import Json
from qtool.models.quantizer_rules import QuantizerRules
from qtool.models.rules.architecture import Rules, Variant
from qtool.models.rules.attention import HeadSize, IgnoredWindow
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.decoder import CAUSAL, DECODER, SILU, Decoder, Layer, Pooling
from qtool.models.rules.keys import ComputedKey, Key, TensorSwitch
from qtool.models.rules.rope import Rope

_LLAMA: Json = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
}
MISTRAL_DEFAULTS = _LLAMA | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_MIXTRAL = MISTRAL_DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}

_AS_LLAMA = Variant("llama", ("LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"), _LLAMA)
AS_MISTRAL = Variant("mistral", ("MistralForCausalLM", "MistralModel"), MISTRAL_DEFAULTS)
_AS_MIXTRAL = Variant("mixtral", ("MixtralForCausalLM",), _MIXTRAL)


class Llama(Decoder):
    name = "llama"
    variants = (
        _AS_LLAMA,
        AS_MISTRAL,
        Variant("ministral", ("MinistralForCausalLM",), MISTRAL_DEFAULTS),
        _AS_MIXTRAL,
    )
    key_rules = (
        *DECODER,
        HeadSize(),
        Key("expert_count", "num_local_experts", default=None),
        Key("expert_used_count", "num_experts_per_tok", default=None),
        CAUSAL,
        Rope(reads_table=True),
        ComputedKey("vocab_size", lambda config: config.vocabulary),
        ComputedKey("rope.dimension_count", lambda config: config.head_dim),
        IgnoredWindow(),
        SILU,
        TensorSwitch("attention_bias", "blk.0.attn_q.bias", "blk.0.attn_qkv.bias"),
        TensorSwitch("mlp_bias", "blk.0.ffn_up.bias"),
        Pooling(),
    )
    quantizer_rules = QuantizerRules(layers_of_70b=80, has_65b=True)
    synonyms = {"mlp.gate": "block_sparse_moe.gate", "mlp.experts": "block_sparse_moe.experts"}

    @classmethod
    def variant_for(cls, config: ModelConfig) -> Variant:
        if config.experts:
            return _AS_MIXTRAL
        # The config of Llama insists that the heads divide the width.
        return AS_MISTRAL if config.width % config.heads else _AS_LLAMA

    def complete(self, config: ModelConfig) -> ModelConfig:
        """Each variant ignores the settings that only the others have."""
        kind = config.get("model_type")
        ignored = ["sliding_window"] if kind == "llama" else ["attention_bias", "mlp_bias"]
        if kind in ("llama", "mixtral"):
            ignored += ["layer_types"]
        if kind != "mixtral":
            ignored += ["num_local_experts", "num_experts_per_tok"]
            config |= {"head_dim": config.head_dim}
        return super().complete(config | dict.fromkeys(ignored))

    def layer_rules(self, layer: Layer) -> Rules:
        config = self.config
        bias, inner = config.get("attention_bias"), config.count("intermediate_size")
        yield layer.norm("input_layernorm", "attn_norm")
        yield from layer.attention(interleaves=True, bias=bias, output_bias=bias)
        yield layer.norm("post_attention_layernorm", "ffn_norm")
        if config.experts:
            parts = {"gate": "w1", "down": "w2", "up": "w3"}
            yield layer.router("block_sparse_moe.gate")
            yield from layer.experts(inner, "block_sparse_moe.experts", parts)
        else:
            yield from layer.feed_forward(inner, bias=config.get("mlp_bias"))
