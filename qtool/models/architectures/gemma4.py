"""Gemma 4: with per-layer embeddings, shared keys and values, or a mixture of experts."""

import re
from dataclasses import replace

from qtool.jsontext import Json
from qtool.models.architectures import gemma4_keys as keys
from qtool.models.rules import tensors
from qtool.models.rules.architecture import Rules, Spare, Variant
from qtool.models.rules.attention import ListedWindow
from qtool.models.rules.config import FULL, SLIDING, ModelConfig, periodic_layer_types
from qtool.models.rules.decoder import (
    CAUSAL,
    CONTEXT,
    GELUS,
    HEADS,
    LAYERS,
    RMS_EPSILON,
    WIDTH,
    Decoder,
    Layer,
    VocabularyAndHead,
)
from qtool.models.rules.keys import FixedSetting
from qtool.models.rules.rope import SlidingRope
from qtool.models.rules.steps import Join
from qtool.models.rules.tensors import TensorRule
from qtool.models.towers.gemma4 import Gemma4Tower, Gemma4UnifiedTower

_DEFAULTS: Json = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262144,
    keys.PER_LAYER_WIDTH: 256,
}
#: The "unified" models have no vision encoder, and give the language model embedded patches.
_UNIFIED = _DEFAULTS | {"max_position_embeddings": 262144, "sliding_window": 1024}
_USUAL_ROPES = {
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
}
_KEYS_AND_VALUES = re.compile(r"model\.layers\.(\d{1,9})\.self_attn\.[kv]_(proj|norm)\.weight")


class Gemma4(Decoder):
    name = "gemma4"
    variants = (
        Variant("gemma4_text", ("Gemma4ForCausalLM",), _DEFAULTS),
        Variant(
            "gemma4",
            ("Gemma4ForConditionalGeneration",),
            _DEFAULTS,
            text_model_type="gemma4_text",
            tower=Gemma4Tower,
        ),
        Variant("gemma4_unified_text", ("Gemma4UnifiedForCausalLM",), _UNIFIED),
        Variant(
            "gemma4_unified",
            ("Gemma4UnifiedForConditionalGeneration",),
            _UNIFIED,
            text_model_type="gemma4_unified_text",
            tower=Gemma4UnifiedTower,
        ),
    )
    key_rules = (
        *(VocabularyAndHead(), LAYERS, CONTEXT, WIDTH, HEADS, RMS_EPSILON),
        ListedWindow(),
        keys.Heads(),
        keys.SharedLayers(),
        keys.FeedForwardWidths(),
        keys.Mixture(),
        keys.PerLayerEmbeddings(),
        keys.TabledRope(
            by_layer_type=True,
            head_size=lambda config: keys.head_size(config, FULL),
            reads_table=True,
        ),
        SlidingRope(),
        keys.LogitCap(),
        CAUSAL,
        FixedSetting("use_bidirectional_attention", None, "vision"),
        FixedSetting("hidden_activation", *GELUS),
        FixedSetting("attention_bias", None, False),
    )
    stacks_experts = fuses_experts = True
    synonyms = {
        "embed_vision.multimodal_embedder": "embed_vision",
        "vision_embedder": "embed_vision",
    }

    def complete(self, config: ModelConfig) -> ModelConfig:
        listed = "layer_types" in config
        types = config.layer_types if listed else periodic_layer_types(config.layers, 6)
        config |= {"layer_types": [*types[:-1], FULL]}
        if "per_layer_config" in config.entries:  # It wins over the older spelling.
            stated = config | keys.layer_overrides(config)[-1]
            config |= {name: stated.get(usual) for name, usual in keys.OF_FULL_LAYERS.items()}
        elif not config.get("attention_k_eq_v"):
            config |= {"num_global_key_value_heads": None}
        if config.get("model_type") == "gemma4_unified_text":
            config |= {keys.PER_LAYER_WIDTH: 0, "enable_moe_block": False}
        experts = config.get("num_experts") if config.get("enable_moe_block") else None
        config |= {
            "num_local_experts": experts,
            keys.PER_LAYER_WIDTH: config.get(keys.PER_LAYER_WIDTH, 0),
            "rope_parameters": config.get("rope_parameters", _USUAL_ROPES),
        }
        return super().complete(config)

    def spare(self, name: str) -> Spare | None:
        """Google's releases have projections for keys and values in layers that never use them."""
        found = _KEYS_AND_VALUES.fullmatch(name)
        if found and keys.first_shared_layer(self.config) <= int(found[1]) < self.config.layers:
            return "buffer"
        return super().spare(name)

    def tensor_rules(self) -> Rules:
        yield from super().tensor_rules()
        config = self.config
        if size := config.count(keys.PER_LAYER_WIDTH, least=0):
            rows, of_all = config.count("vocab_size_per_layer_input"), config.layers * size
            for module, target, shape in (
                ("embed_tokens_per_layer", "per_layer_token_embd", (rows, of_all)),
                ("per_layer_model_projection", "per_layer_model_proj", (of_all, config.width)),
                ("per_layer_projection_norm", "per_layer_proj_norm", (size,)),
            ):
                yield tensors.weight(f"model.{module}", target, shape)

    def layer_rules(self, layer: Layer) -> Rules:
        config = self.config
        yield layer.norm("input_layernorm", "attn_norm")
        yield from self._attention(layer)
        yield layer.norm("post_attention_layernorm", "post_attention_norm")
        yield layer.norm("pre_feedforward_layernorm", "ffn_norm")
        yield from layer.feed_forward(keys.feed_forward_width(config, layer.number))
        yield layer.norm("post_feedforward_layernorm", "post_ffw_norm")
        if config.get("enable_moe_block"):
            yield from self._mixture(layer)
        if size := config.count(keys.PER_LAYER_WIDTH, least=0):
            yield layer.weight("per_layer_input_gate", "inp_gate", (size, config.width))
            yield layer.weight("per_layer_projection", "proj", (config.width, size))
            yield layer.norm("post_per_layer_input_norm", "post_norm")
        yield _factor(layer.tensor("layer_scalar", "layer_output_scale.weight", (1,)))

    def _attention(self, layer: Layer) -> Rules:
        config = self.config
        layer_type = config.layer_types[layer.number]
        size = keys.head_size(config, layer_type)
        rows = dict.fromkeys("kv", keys.kv_heads(config, layer_type) * size)
        rows = {"q": config.heads * size} | rows
        shapes = {f"self_attn.{part}_proj.weight": (n, config.width) for part, n in rows.items()}
        if self.gguf_stores(layer.target("attn_qkv.weight")):
            projections = [layer.rule(shapes, ("attn_qkv.weight",), Join(tuple(rows.values())))]
        else:
            has_values = layer_type != FULL or not config.get("attention_k_eq_v")
            projections = [
                layer.tensor(name, f"attn_{part}.weight", shape)
                for part, (name, shape) in zip(rows, shapes.items(), strict=True)
                if has_values or part != "v"
            ]
        yield projections[0]
        yield layer.norm("self_attn.q_norm", "attn_q_norm", size)
        for rule in (*projections[1:], layer.norm("self_attn.k_norm", "attn_k_norm", size)):
            if layer.number < keys.first_shared_layer(config):
                yield rule
            elif self.gguf_stores(rule.targets[0]):  # llama.cpp's converter keeps what is unused
                yield replace(rule, draft=True)
        yield layer.weight("self_attn.o_proj", "attn_output", (config.width, rows["q"]))

    def _mixture(self, layer: Layer) -> Rules:
        config = self.config
        yield layer.norm("post_feedforward_layernorm_1", "post_ffw_norm_1")
        yield layer.norm("pre_feedforward_layernorm_2", "pre_ffw_norm_2")
        yield layer.tensor("router.scale", "ffn_gate_inp.scale", (config.width,))
        yield layer.router("router.proj")
        yield from layer.experts(config.count("moe_intermediate_size"), "experts")
        scales = layer.tensor("router.per_expert_scale", "ffn_down_exps.scale", (config.experts,))
        yield _factor(scales)
        yield layer.norm("post_feedforward_layernorm_2", "post_ffw_norm_2")


def _factor(rule: TensorRule) -> TensorRule:
    """Both programs take a factor that is absent for 1."""
    return replace(rule, optional=True, absent_value=1.0)
