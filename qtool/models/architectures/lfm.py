"""Liquid's LFM2, its mixture of experts, and LFM3: attention between short convolutions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from qtool.jsontext import Json
from qtool.models.rules.architecture import KeyRules, Rules, Variant
from qtool.models.rules.attention import WINDOW, WINDOW_PATTERN, HeadSize, window_settings
from qtool.models.rules.config import FULL, SLIDING, ModelConfig
from qtool.models.rules.decoder import EXPERT_WIDTH, EXPERTS, SIZES, Decoder, Layer
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import (
    ComputedKey,
    FixedSetting,
    FoldedSetting,
    Key,
    KeyRule,
    Setting,
    TensorSwitch,
    are_alike,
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
from qtool.models.rules.rope import FREQUENCY_TABLE, Rope, SlidingRope
from qtool.models.rules.rotary import Rotary
from qtool.models.rules.steps import folded
from qtool.models.rules.tensors import TensorRule, ZeroTensor

_CONVOLUTION = "conv"
_PARTS = {"gate": "w1", "up": "w3", "down": "w2"}

_SHARED: Json = {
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
_LFM2 = _SHARED | {
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
}
_MIXTURE = _SHARED | {
    "intermediate_size": 7168,
    "moe_intermediate_size": 1792,
    "first_k_dense_replace": 2,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "use_expert_bias": True,
    "norm_topk_prob": True,
}
_LFM3 = _SHARED | {
    "vocab_size": 128000,
    "intermediate_size": 7680,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "conv_L_cache": 7,
    "sliding_window": 256,
    "use_sandwich_norm": True,
    "use_attention_gate": True,
}
_LFM3_ROPES = {
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
}


class _KernelSize(Key):
    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        super().write(config, header)
        if self.value(config) < 2:
            header.refuse(f"{self.setting} in config.json is 1, but llama.cpp needs at least 2")


_FIRST = (
    *SIZES,
    RecurrentLayers(_CONVOLUTION),
    Key("attention.layer_norm_rms_epsilon", "norm_eps", float),
    _KernelSize("shortconv.l_cache", "conv_L_cache"),
    FixedSetting("conv_bias", False, None),
    ONLY_CAUSAL,
)
_OF_LFM2 = (
    *_FIRST,
    HeadSize(must_fill_width=True),
    Rope(),
    ComputedKey("vocab_size", lambda config: config.vocabulary),
)


class _Lfm(Decoder):
    final_norm = ("embedding_norm", "token_embd_norm")

    def layer_rules(self, layer: Layer) -> Rules:
        config, width = self.config, self.config.width
        yield layer.norm("operator_norm", "attn_norm")
        if config.layer_types[layer.number] == _CONVOLUTION:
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
        "layer_types": checked_layer_types(config, _CONVOLUTION, FULL),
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


def _with_factor(rules: Rules, target: str, factor: float) -> Rules:
    """The same rules, with a factor folded into one of their tensors."""
    for rule in rules:
        if isinstance(rule, TensorRule) and rule.targets == (target,):
            yield replace(rule, steps=(*rule.steps, *folded(factor)))
        else:
            yield rule


class Lfm2(_Lfm):
    name = "lfm2"
    variants = (
        Variant("lfm2", ("Lfm2ForCausalLM", "LFM2ForCausalLM"), _LFM2),
        Variant("lfm2_vl", ("Lfm2VlForConditionalGeneration",), _LFM2, text_model_type="lfm2"),
    )
    key_rules: KeyRules = (*_OF_LFM2, FixedSetting("block_auto_adjust_ff_dim", False))

    def complete(self, config: ModelConfig) -> ModelConfig:
        if "layer_types" not in config:
            numbers = range(config.layers)
            attending = config.items("full_attn_idxs") if "full_attn_idxs" in config else numbers
            config |= {"layer_types": [FULL if n in attending else _CONVOLUTION for n in numbers]}
        config |= {
            "intermediate_size": _feed_forward_width(config),
            "block_ff_dim": None,
            "block_auto_adjust_ff_dim": False,
        }
        return super().complete(_complete_lfm2(config))


class Lfm2Moe(_Lfm):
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
        yield from _with_factor(experts, layer.target("ffn_down_exps.weight"), scale)


class _ListedWindow(KeyRule):
    """A list says which layers have the sliding window. llama.cpp insists that some do."""

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        header.put(WINDOW_PATTERN, [kind == SLIDING for kind in config.layer_types])
        header.put(WINDOW, config.count("sliding_window", config.context))
        if SLIDING not in config.layer_types:
            header.refuse(f"layer_types in config.json has no {SLIDING}, which llama.cpp needs")

    def read(self, header: HeaderReader, config: Json) -> None:
        kinds, pattern = config["layer_types"], header.get(WINDOW_PATTERN)
        Key(WINDOW, "sliding_window").read(header, config)
        if not isinstance(pattern, list) or not any(pattern):
            header.reject(f"{header.full_name(WINDOW_PATTERN)} must list some sliding layers")
            return
        for number, slides in enumerate(pattern[: len(kinds)]):
            if slides and kinds[number] == FULL:
                kinds[number] = SLIDING

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        return window_settings(config, context)


@dataclass(frozen=True)
class _TabledRope(Rope):
    """llama.cpp insists on a table of frequencies, if any layer has full attention."""

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        if FULL in config.layer_types:
            super().write(config, header)
            header.tables.setdefault(FREQUENCY_TABLE, np.ones(config.head_dim // 2, np.float32))

    def read_scaling(self, header: HeaderReader, plain: Rotary) -> Rotary:
        """Name the rope as the published models do, if the table only stops some pairs."""
        rotary = super().read_scaling(header, plain)
        share = 2 * int(np.sum(rotary.divisors() == 1)) / plain.dims
        stopped = plain.but(rope_type="proportional", partial_rotary_factor=share)
        is_same = share and are_alike(stopped.frequencies(), rotary.frequencies())
        return stopped if is_same and rotary.magnitude == 1 else rotary

    def verify(self, header: HeaderReader, config: ModelConfig) -> None:
        if FULL in config.layer_types and FREQUENCY_TABLE not in header.tensors:
            header.reject(f"the tensor '{FREQUENCY_TABLE}' is missing")


class Lfm3(_Lfm):
    name = "lfm3"
    variants = (
        Variant("lfm3", ("Lfm3ForCausalLM",), _LFM3),
        Variant("lfm3_vl", ("Lfm3VlForConditionalGeneration",), _LFM3, text_model_type="lfm3"),
    )
    key_rules: KeyRules = (
        *_FIRST,
        HeadSize(),
        _ListedWindow(),
        _TabledRope(by_layer_type=True, reads_table=True),
        SlidingRope(),
        ComputedKey("rope.dimension_count", lambda config: config.head_dim),
        FixedSetting("attention_bias", False, None),
        TensorSwitch("use_sandwich_norm", "blk.0.post_attention_norm.weight"),
        FoldedSetting("use_attention_gate", lambda config: True),
    )
    final_norm = ("embedding_norm", "output_norm")
    synonyms = {"self_attn.gate_proj": "self_attn.g_proj"}

    def complete(self, config: ModelConfig) -> ModelConfig:
        if "layer_types" not in config:
            period = (SLIDING, _CONVOLUTION, FULL, _CONVOLUTION)
            kinds = [period[number % 4] for number in range(1, config.layers)]
            config |= {"layer_types": [_CONVOLUTION, *kinds]}
        config |= {
            "layer_types": checked_layer_types(config, _CONVOLUTION, FULL, SLIDING),
            "rope_parameters": config.get("rope_parameters", _LFM3_ROPES),
            "norm_eps": config.get("rms_norm_eps", config.get("norm_eps")),
        }
        return super().complete(config)

    def saved_name(self, name: str) -> str:
        return name.replace(".self_attn.g_proj.", ".self_attn.gate_proj.")

    def layer_rules(self, layer: Layer) -> Rules:
        yield from super().layer_rules(layer)
        if self.config.get("use_sandwich_norm"):
            yield layer.norm("post_operator_norm", "post_attention_norm")
            yield layer.norm("post_ffn_norm", "post_ffw_norm")

    def attention_rules(self, layer: Layer) -> Rules:
        shape = (self.config.heads, self.config.width)
        if self.config.get("use_attention_gate"):
            yield from layer.attention()
            yield layer.weight("self_attn.g_proj", "attn_gate", shape)
        else:  # llama.cpp always has the gate. One of zeros halves the output, so that is doubled.
            yield from _with_factor(layer.attention(), layer.target("attn_output.weight"), 2)
            yield ZeroTensor(layer.target("attn_gate.weight"), shape)
        yield from layer.head_norms()
