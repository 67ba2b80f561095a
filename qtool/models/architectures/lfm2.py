"""Liquid's LFM2 and its mixture of experts: attention between short convolutions."""

from dataclasses import replace

from qtool.jsontext import Json
from qtool.models.rules.architecture import KeyRules, Rules, Variant
from qtool.models.rules.attention import HeadSize
from qtool.models.rules.config import FULL, ModelConfig
from qtool.models.rules.decoder import EXPERT_WIDTH, EXPERTS, SIZES, Decoder, Layer
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import (
    ComputedKey,
    FixedSetting,
    FoldedSetting,
    Key,
)
from qtool.models.rules.mixtures import (
    LEADING_DENSE_LAYERS,
    SELECTION_BIAS,
    Gating,
    is_leading_dense,
    selection_bias,
)
from qtool.models.rules.recurrent import (
    ONLY_CAUSAL,
    RecurrentLayers,
    checked_layer_types,
    depthwise_convolution,
)
from qtool.models.rules.rope import Rope
from qtool.models.rules.steps import folded
from qtool.models.rules.tensors import TensorRule, ZeroTensor

CONVOLUTION = "conv"
_PARTS = {"gate": "w1", "up": "w3", "down": "w2"}

LFM_DEFAULTS: Json = {
    "vocab_size": 65536,
    "hidden_size": 2048,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "conv_L_cache": 3,
    "tie_word_embeddings": True,
}
_LFM2 = LFM_DEFAULTS | {
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
}
_MIXTURE = LFM_DEFAULTS | {
    "intermediate_size": 7168,
    "moe_intermediate_size": 1792,
    "first_k_dense_replace": 2,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "use_expert_bias": True,
    "norm_topk_prob": True,
}


class _KernelSize(Key):
    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        super().write(config, header)
        if self.value(config) < 2:
            header.refuse(f"{self.setting} in config.json is 1, but llama.cpp needs at least 2")


LFM_KEYS = (
    *SIZES,
    RecurrentLayers(CONVOLUTION),
    Key("attention.layer_norm_rms_epsilon", "norm_eps", float),
    _KernelSize("shortconv.l_cache", "conv_L_cache"),
    FixedSetting("conv_bias", False, None),
    ONLY_CAUSAL,
)
_OF_LFM2 = (
    *LFM_KEYS,
    HeadSize(must_fill_width=True),
    Rope(),
    ComputedKey("vocab_size", lambda config: config.vocabulary),
)


class LfmDecoder(Decoder):
    """Each layer has attention or a gated convolution, and then a feed-forward network."""

    final_norm = ("embedding_norm", "token_embd_norm")

    def layer_rules(self, layer: Layer) -> Rules:
        config, width = self.config, self.config.width
        yield layer.norm("operator_norm", "attn_norm")
        if config.layer_types[layer.number] == CONVOLUTION:
            kernel = config.count("conv_L_cache")
            yield layer.weight("conv.in_proj", "shortconv.in_proj", (3 * width, width))
            yield depthwise_convolution(layer, "conv.conv", "shortconv.conv", width, kernel)
            yield layer.weight("conv.out_proj", "shortconv.out_proj", (width, width))
        else:
            yield from self.attention_rules(layer)
        yield layer.norm("ffn_norm", "ffn_norm")
        yield from self.feed_forward_rules(layer)

    def attention_rules(self, layer: Layer) -> Rules:
        yield from layer.attention(output="out_proj")
        for part in "qk":
            module = f"self_attn.{part}_layernorm"
            yield layer.norm(module, f"attn_{part}_norm", self.config.head_dim)

    def feed_forward_rules(self, layer: Layer) -> Rules:
        inner = self.config.count("intermediate_size")
        return layer.feed_forward(inner, "feed_forward", parts=_PARTS)


def _complete_lfm2(config: ModelConfig) -> ModelConfig:
    """The older name `tie_embedding` wins over the usual one."""
    is_tied = config.get("tie_embedding", config.get("tie_word_embeddings"))
    return config | {
        "tie_word_embeddings": is_tied,
        "tie_embedding": None,
        "layer_types": checked_layer_types(config, CONVOLUTION, FULL),
    }


def _feed_forward_width(config: ModelConfig) -> int:
    """LFM2 may state the width of a network with no gate, of which a gated one has two thirds."""
    inner = config.count("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if not config.get("block_auto_adjust_ff_dim"):
        return inner
    inner = 2 * inner // 3
    if "block_ffn_dim_multiplier" not in config:
        return inner
    inner = int(config.number("block_ffn_dim_multiplier") * inner)
    return inner + -inner % config.count("block_multiple_of")


def with_factor(rules: Rules, target: str, factor: float) -> Rules:
    """The same rules, with a factor folded into one of their tensors."""
    for rule in rules:
        if isinstance(rule, TensorRule) and rule.targets == (target,):
            yield replace(rule, steps=(*rule.steps, *folded(factor)))
        else:
            yield rule


class Lfm2(LfmDecoder):
    name = "lfm2"
    variants = (
        Variant("lfm2", ("Lfm2ForCausalLM", "LFM2ForCausalLM"), _LFM2),
        Variant("lfm2_vl", ("Lfm2VlForConditionalGeneration",), _LFM2, text_model_type="lfm2"),
    )
    key_rules: KeyRules = (*_OF_LFM2, FixedSetting("block_auto_adjust_ff_dim", False))

    @classmethod
    def covers(cls, header: HeaderReader) -> bool:
        """Liquid's retrievers and decision models are `lfm2` too, with other heads."""
        return "dense_2.weight" not in header.tensors and "decision.block_count" not in header

    def complete(self, config: ModelConfig) -> ModelConfig:
        if "layer_types" not in config:
            numbers = range(config.layers)
            attending = config.items("full_attn_idxs") if "full_attn_idxs" in config else numbers
            config |= {"layer_types": [FULL if n in attending else CONVOLUTION for n in numbers]}
        config |= {
            "intermediate_size": _feed_forward_width(config),
            "block_ff_dim": None,
            "block_auto_adjust_ff_dim": False,
        }
        return super().complete(_complete_lfm2(config))


class Lfm2Moe(LfmDecoder):
    name = "lfm2moe"
    variants = (
        Variant(
            "lfm2_moe",
            ("Lfm2MoeForCausalLM",),
            _MIXTURE,
            {"num_local_experts": "num_experts", "first_k_dense_replace": "num_dense_layers"},
        ),
    )
    key_rules: KeyRules = (
        *_OF_LFM2,
        *EXPERTS,
        EXPERT_WIDTH,
        LEADING_DENSE_LAYERS,
        Gating("sigmoid"),
        FixedSetting("norm_topk_prob", True),
        FoldedSetting("routed_scaling_factor", lambda config: 1.0),
    )

    def complete(self, config: ModelConfig) -> ModelConfig:
        scale = {"routed_scaling_factor": config.number("routed_scaling_factor", 1)}
        return super().complete(_complete_lfm2(config) | scale)

    def feed_forward_rules(self, layer: Layer) -> Rules:
        config = self.config
        if is_leading_dense(layer):
            yield from super().feed_forward_rules(layer)
            return
        yield layer.router("feed_forward.gate")
        if config.get("use_expert_bias"):
            yield selection_bias(layer, "feed_forward.expert_bias")
        else:
            yield ZeroTensor(layer.target(SELECTION_BIAS), (config.experts,))
        experts = layer.experts(
            config.count("moe_intermediate_size"), "feed_forward.experts", _PARTS
        )
        # llama.cpp reads no key for the experts' scale in this architecture.
        scale = config.number("routed_scaling_factor")
        yield from with_factor(experts, layer.target("ffn_down_exps.weight"), scale)
