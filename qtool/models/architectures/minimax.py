"""MiniMax-M2 and its successors up to M2.7."""

from qtool.jsontext import Json
from qtool.models.rules.architecture import Rules, Variant
from qtool.models.rules.attention import HeadSize
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.decoder import CAUSAL, DECODER, EXPERTS, SILU, Decoder, Layer, Pooling
from qtool.models.rules.header import HeaderReader
from qtool.models.rules.keys import ComputedKey
from qtool.models.rules.mixtures import Gating, selection_bias
from qtool.models.rules.rope import Rope

_DEFAULTS: Json = {
    "vocab_size": 200064,
    "hidden_size": 3072,
    "intermediate_size": 1536,
    "num_hidden_layers": 62,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "hidden_act": "silu",
    "max_position_embeddings": 196608,
    "rms_norm_eps": 1e-6,
    "rope_theta": 5e6,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
}
_MIXTURE = "block_sparse_moe"


class _Rope(Rope):
    def read(self, header: HeaderReader, config: Json) -> None:
        """Programs other than transformers go by `rotary_dim`."""
        super().read(header, config)
        config["rotary_dim"] = self.rotary(ModelConfig(config)).dims


_ROPE = _Rope(is_partial=True)


class MiniMaxM2(Decoder):
    name = "minimax-m2"
    variants = (Variant("minimax_m2", ("MiniMaxM2ForCausalLM", "MiniMaxM2Model"), _DEFAULTS),)
    key_rules = (
        *DECODER,
        HeadSize(),
        CAUSAL,
        _ROPE,
        ComputedKey("rope.dimension_count", lambda config: _ROPE.rotary(config).dims),
        *EXPERTS,
        Gating("sigmoid"),
        ComputedKey("expert_feed_forward_length", lambda config: config.count("intermediate_size")),
        SILU,
        Pooling(),
    )
    gguf_needs_head = True
    synonyms = {"mlp": _MIXTURE}

    def complete(self, config: ModelConfig) -> ModelConfig:
        config |= {"num_local_experts": config.get("num_experts", config.get("num_local_experts"))}
        if "rotary_dim" in config and "partial_rotary_factor" not in config:
            config |= {"partial_rotary_factor": config.count("rotary_dim") / config.head_dim}
        return super().complete(config)

    def layer_rules(self, layer: Layer) -> Rules:
        config = self.config
        yield layer.norm("input_layernorm", "attn_norm")
        yield from layer.attention()
        # Each of these norms spans all the heads.
        yield layer.norm("self_attn.q_norm", "attn_q_norm", config.heads * config.head_dim)
        yield layer.norm("self_attn.k_norm", "attn_k_norm", config.kv_heads * config.head_dim)
        yield layer.norm("post_attention_layernorm", "ffn_norm")
        yield layer.router(f"{_MIXTURE}.gate")
        yield selection_bias(layer, f"{_MIXTURE}.e_score_correction_bias")
        parts = {"gate": "w1", "down": "w2", "up": "w3"}
        yield from layer.experts(config.count("intermediate_size"), f"{_MIXTURE}.experts", parts)
