"""GLM-4.5 to 4.7, and Solar Open: ordinary attention, and experts routed as DeepSeek-V3's."""

from qtool.jsontext import Json
from qtool.models.rules import mixtures
from qtool.models.rules.architecture import Rules, Variant
from qtool.models.rules.attention import HeadSize
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.decoder import CAUSAL, SILU, Layer, Pooling
from qtool.models.rules.drafts import DRAFTING_DECODER, DraftingDecoder
from qtool.models.rules.header import HeaderReader
from qtool.models.rules.keys import ComputedKey, TensorSwitch
from qtool.models.rules.mixtures import ROUTED_EXPERTS
from qtool.models.rules.rope import Rope

_GLM: Json = {
    "vocab_size": 151552,
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "hidden_act": "silu",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
}
_SOLAR = _GLM | {
    "vocab_size": 196608,
    "moe_intermediate_size": 1280,
    "num_hidden_layers": 48,
    "num_attention_heads": 64,
    "head_dim": 128,
    "rope_theta": 1e6,
    "partial_rotary_factor": 1.0,
}
_ROPE = Rope(is_partial=True)


class Glm4Moe(DraftingDecoder):
    name = "glm4moe"
    variants = (
        Variant("glm4_moe", ("Glm4MoeForCausalLM", "Glm4MoeModel"), _GLM, ROUTED_EXPERTS),
        Variant("solar_open", ("SolarOpenForCausalLM",), _SOLAR, ROUTED_EXPERTS),
    )
    key_rules = (
        *DRAFTING_DECODER,
        HeadSize(),
        CAUSAL,
        _ROPE,
        ComputedKey("rope.dimension_count", lambda config: _ROPE.rotary(config).dims),
        *mixtures.KEYS,
        mixtures.Gating("sigmoid", is_assumed=True),
        SILU,
        TensorSwitch("attention_bias", "blk.0.attn_q.bias", "blk.0.attn_qkv.bias"),
        TensorSwitch("use_qk_norm", "blk.0.attn_q_norm.weight"),
        Pooling(),
    )

    @classmethod
    def covers(cls, header: HeaderReader) -> bool:
        """GLM-4.5V has this name too, but shares its rope among time, height and width."""
        return "rope.dimension_sections" not in header

    def complete(self, config: ModelConfig) -> ModelConfig:
        if config.get("model_type") == "solar_open":
            config |= {"first_k_dense_replace": 0, "use_qk_norm": False}
        return super().complete(config | {"head_dim": config.head_dim, "mlp_layer_types": None})

    def layer_rules(self, layer: Layer) -> Rules:
        yield layer.norm("input_layernorm", "attn_norm")
        yield from layer.attention(bias=self.config.get("attention_bias"))
        if self.config.get("use_qk_norm"):
            yield from layer.head_norms()
        yield layer.norm("post_attention_layernorm", "post_attention_norm")
        yield from mixtures.dense_or_mixture(layer)
