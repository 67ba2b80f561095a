"""Qwen3-VL, with and without experts. Its language model is Qwen3 with a multimodal rope.

transformers has no class for that language model alone. Without its tower a file is therefore
restored as Qwen3, which computes the same on text, with `num_deepstack_layers` to mark it.
"""

from dataclasses import replace

from qtool.jsontext import Json
from qtool.models.architectures.qwen import DEEPSTACK_LAYERS, QWEN_DEFAULTS, Qwen3, Qwen3Moe
from qtool.models.rules.architecture import Rules, Variant
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.decoder import Layer
from qtool.models.rules.keys import Key
from qtool.models.rules.rope import Rope
from qtool.models.rules.rope_sections import RopeSections
from qtool.models.rules.steps import Transpose
from qtool.models.rules.tensors import TensorRule
from qtool.models.towers.qwen3vl import (
    DEEPSTACK,
    DEEPSTACK_COUNT_KEY,
    USUAL_DEEPSTACK,
    Qwen3VlTower,
)

_SHARED = QWEN_DEFAULTS | {"max_position_embeddings": 128000, "rope_theta": 5e5}
_MIXTURE = _SHARED | {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "moe_intermediate_size": 1408,
    "num_local_experts": 60,
    "num_experts_per_tok": 4,
}
_MULTIMODAL = (
    RopeSections(Rope(), default=(24, 20, 20)),
    Key(DEEPSTACK_COUNT_KEY, DEEPSTACK_LAYERS, default=0, may_be_zero=True, is_cosmetic=True),
)


def _with_tower(text: Variant, model_type: str, prefix: str, defaults: Json) -> Variant:
    classes = (f"{prefix}ForConditionalGeneration", f"{prefix}Model")
    return Variant(
        model_type, classes, defaults, text.spellings, f"{model_type}_text", Qwen3VlTower
    )


def _is_multimodal(config: ModelConfig) -> bool:
    return str(config.get("model_type")).startswith("qwen3_vl")


def _as_qwen3(config: ModelConfig) -> ModelConfig:
    """The multimodal classes ignore some of Qwen3's settings."""
    if not _is_multimodal(config):
        return config
    blocks = config.items(DEEPSTACK) if DEEPSTACK in config else USUAL_DEEPSTACK
    fixed = {"use_sliding_window": False, "layer_types": None, "norm_topk_prob": True}
    return config | fixed | {DEEPSTACK_LAYERS: len(blocks)}


class Qwen3Vl(Qwen3):
    name = "qwen3vl"
    variants = (
        Qwen3.variants[0],
        _with_tower(Qwen3.variants[0], "qwen3_vl", "Qwen3VL", _SHARED | {"head_dim": 128}),
    )
    key_rules = (*Qwen3.key_rules, *_MULTIMODAL)

    @classmethod
    def accepts(cls, config: ModelConfig) -> bool:
        return _is_multimodal(config) or DEEPSTACK_LAYERS in config

    def complete(self, config: ModelConfig) -> ModelConfig:
        return super().complete(_as_qwen3(config))


class Qwen3VlMoe(Qwen3Vl, Qwen3Moe):
    name = "qwen3vlmoe"
    variants = (
        Qwen3Moe.variants[0],
        _with_tower(Qwen3Moe.variants[0], "qwen3_vl_moe", "Qwen3VLMoe", _MIXTURE),
    )
    key_rules = (*Qwen3Moe.key_rules, *_MULTIMODAL)
    stacks_experts = True

    def feed_forward_rules(self, layer: Layer) -> Rules:
        for rule in super().feed_forward_rules(layer):
            yield self._as_stored(rule) if isinstance(rule, TensorRule) else rule

    def _as_stored(self, rule: TensorRule) -> TensorRule:
        """Published stacks of experts are `[experts, inputs, outputs]`.

        transformers saves them the other way round, and tells the two apart by their shapes.
        """
        name, shape = next(iter(rule.sources.items()))
        if len(shape) != 3 or shape[1] == shape[2]:
            return rule
        transposed = (shape[0], shape[2], shape[1])
        if self.stored_shape(name) != transposed:
            return rule
        return replace(rule, sources={name: transposed}, steps=(Transpose(), *rule.steps))
