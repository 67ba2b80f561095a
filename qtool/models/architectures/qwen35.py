"""Qwen3-Next and Qwen3.5, in which most layers have linear attention."""

from abc import abstractmethod

from qtool.jsontext import Json
from qtool.models.architectures.qwen import MIXTURE_ROUTING
from qtool.models.rules.architecture import KeyRules, Rules, Variant
from qtool.models.rules.attention import HeadSize
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.decoder import (
    CAUSAL,
    EXPERT_WIDTH,
    EXPERTS,
    FEED_FORWARD,
    SILU,
    Layer,
    Pooling,
)
from qtool.models.rules.delta_net import DELTA_NET, LINEAR, DeltaNet, with_linear_layers
from qtool.models.rules.drafts import DECLARED_DRAFTS, DRAFTING_DECODER, DraftingDecoder
from qtool.models.rules.keys import ComputedKey, FixedSetting, IgnoredKeys, Key
from qtool.models.rules.rope import Rope
from qtool.models.rules.rope_sections import RopeSections
from qtool.models.rules.steps import Add, Reshape
from qtool.models.towers.qwen3vl import Qwen3VlTower

_SHARED: Json = {
    "vocab_size": 248320,
    "num_attention_heads": 16,
    "head_dim": 256,
    "hidden_act": "silu",
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_DENSE = _SHARED | {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_key_value_heads": 4,
}
MIXTURE_DEFAULTS = _SHARED | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
}
_NEXT = MIXTURE_DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_local_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
}
_SPELLINGS = {DECLARED_DRAFTS: "mtp_num_hidden_layers", "num_local_experts": "num_experts"}

_ROPE = Rope(is_partial=True)
SECTIONS = RopeSections(_ROPE, default=(11, 11, 10))
_HYBRID = (
    *DRAFTING_DECODER,
    HeadSize(),
    CAUSAL,
    _ROPE,
    ComputedKey("rope.dimension_count", lambda config: _ROPE.rotary(config).dims),
    *DELTA_NET,
    SILU,
    FixedSetting("attention_bias", False, None),
    Pooling(),
)
_EXPERTS = (
    *EXPERTS,
    EXPERT_WIDTH,
    Key("expert_shared_feed_forward_length", "shared_expert_intermediate_size", is_cosmetic=True),
)
#: For a mixture whose config has no `intermediate_size`.
MIXTURE = (
    *(rule for rule in _HYBRID if rule is not FEED_FORWARD),
    IgnoredKeys(FEED_FORWARD.key),
    *_EXPERTS,
)


def text_and_multimodal(model_type: str, prefix: str, defaults: Json) -> tuple[Variant, Variant]:
    """The language model alone, and with its vision tower. `prefix` begins the classes' names."""
    text_type, text_classes = f"{model_type}_text", (f"{prefix}ForCausalLM", f"{prefix}TextModel")
    whole_classes = (f"{prefix}ForConditionalGeneration", f"{prefix}Model")
    return (
        Variant(text_type, text_classes, defaults, _SPELLINGS),
        Variant(model_type, whole_classes, defaults, _SPELLINGS, text_type, Qwen3VlTower),
    )


class QwenHybrid(DraftingDecoder):
    """Each layer has linear or gated full attention. The draft layer is in the module `mtp`."""

    norm_steps = (Add(1),)  # The model adds 1 to each norm's weight as it runs; llama.cpp does not.
    most_drafts = 1
    #: What else `layer_types` may call full attention.
    attention_types: tuple[str, ...] = ("attention",)

    def complete(self, config: ModelConfig) -> ModelConfig:
        return super().complete(with_linear_layers(config, self.attention_types))

    @abstractmethod
    def feed_forward_rules(self, layer: Layer) -> Rules: ...

    def layer_rules(self, layer: Layer) -> Rules:
        yield layer.norm("input_layernorm", "attn_norm")
        yield from self.attention_rules(layer)
        yield layer.norm("post_attention_layernorm", "post_attention_norm")
        yield from self.feed_forward_rules(layer)

    def attention_rules(self, layer: Layer) -> Rules:
        if not layer.draft and self.config.layer_types[layer.number] == LINEAR:
            return self.linear_attention_rules(layer)
        return self.full_attention_rules(layer)

    def linear_attention_rules(self, layer: Layer) -> Rules:
        return DeltaNet.of(self.config).tiled_rules(layer)

    def full_attention_rules(self, layer: Layer) -> Rules:
        yield from layer.attention(gated=True)
        yield from layer.head_norms()

    def mixture_rules(self, layer: Layer) -> Rules:
        """The routed experts, and a shared one with a gate of its own."""
        config, row = self.config, (1, self.config.width)
        yield layer.router()
        yield from layer.experts(config.count("moe_intermediate_size"))
        shared_width = config.count("shared_expert_intermediate_size")
        yield from layer.feed_forward(shared_width, "mlp.shared_expert", "_shexp")
        # The converter writes one row, and llama-quantize makes a vector of it.
        is_vector = self.gguf_shape(layer.target("ffn_gate_inp_shexp.weight")) == row[1:]
        steps = [Reshape(row, row[1:])] if is_vector else []
        yield layer.weight("mlp.shared_expert_gate", "ffn_gate_inp_shexp", row, *steps)

    def draft_module(self, index: int) -> str:
        return f"model.mtp.layers.{index}"

    def draft_rules(self, layer: Layer) -> Rules:
        width, outer = self.config.width, Layer(self, layer.number, "model.mtp")
        yield from self.layer_rules(layer)
        yield outer.weight("fc", "nextn.eh_proj", (width, 2 * width))
        yield outer.norm("pre_fc_norm_embedding", "nextn.enorm")
        yield outer.norm("pre_fc_norm_hidden", "nextn.hnorm")
        yield outer.norm("norm", "nextn.shared_head_norm")

    def saved_name(self, name: str) -> str:
        if name.startswith("model.mtp."):
            return name.removeprefix("model.")
        return super().saved_name(name)


class Qwen3Next(QwenHybrid):
    name = "qwen3next"
    variants = (Variant("qwen3_next", ("Qwen3NextForCausalLM",), _NEXT, _SPELLINGS),)
    key_rules = (*_HYBRID, *_EXPERTS, *MIXTURE_ROUTING)
    most_drafts = 0

    def linear_attention_rules(self, layer: Layer) -> Rules:
        return DeltaNet.of(self.config).grouped_rules(layer)

    def feed_forward_rules(self, layer: Layer) -> Rules:
        return self.mixture_rules(layer)


class Qwen35(QwenHybrid):
    name = "qwen35"
    variants = text_and_multimodal("qwen3_5", "Qwen3_5", _DENSE)
    key_rules = (*_HYBRID, SECTIONS)

    def feed_forward_rules(self, layer: Layer) -> Rules:
        return layer.feed_forward(self.config.count("intermediate_size"))


class Qwen35Moe(QwenHybrid):
    name = "qwen35moe"
    variants = text_and_multimodal("qwen3_5_moe", "Qwen3_5Moe", MIXTURE_DEFAULTS)
    key_rules: KeyRules = (*MIXTURE, SECTIONS)
    stacks_experts = True

    def feed_forward_rules(self, layer: Layer) -> Rules:
        return self.mixture_rules(layer)
