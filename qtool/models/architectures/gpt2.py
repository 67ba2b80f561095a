"""GPT-2, which stores its layers' matrices as `[inputs, outputs]`."""

import math

from qtool.jsontext import Json
from qtool.models.rules.architecture import Rules, Variant
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.decoder import GELUS, SIZES, UNGROUPED_HEADS, Decoder, Layer, Pooling
from qtool.models.rules.keys import FixedSetting, FoldedSetting, Key
from qtool.models.rules.steps import Join, PerPart, Split, Step, Transpose, folded
from qtool.models.rules.tensors import bias, weight

_DEFAULTS: Json = {
    "vocab_size": 50257,
    "max_position_embeddings": 1024,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
_SPELLINGS = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "intermediate_size": "n_inner",
}


class Gpt2(Decoder):
    name = "gpt2"
    variants = (Variant("gpt2", ("GPT2LMHeadModel", "GPT2Model"), _DEFAULTS, _SPELLINGS),)
    key_rules = (
        *SIZES,
        Key("attention.layer_norm_epsilon", "layer_norm_epsilon", float),
        UNGROUPED_HEADS,
        FixedSetting("activation_function", "gelu_new", *GELUS),
        FoldedSetting("scale_attn_weights", lambda config: True),
        FoldedSetting("scale_attn_by_inverse_layer_idx", lambda config: False),
        Pooling(),
    )
    root = "transformer"
    embedding_module = "transformer.wte"

    def complete(self, config: ModelConfig) -> ModelConfig:
        inner = config.count("intermediate_size", 4 * config.width)
        return config | {"intermediate_size": inner, "head_dim": None}

    def tensor_rules(self) -> Rules:
        config = self.config
        yield self.embedding_rule()
        yield weight("transformer.wpe", "position_embd", (config.context, config.width))
        for number in range(config.layers):
            yield from self.layer_rules(Layer(self, number, f"transformer.h.{number}"))
        yield weight("transformer.ln_f", "output_norm", (config.width,))
        yield bias("transformer.ln_f", "output_norm", config.width, optional=False)
        yield from self.head_rules()

    def layer_rules(self, layer: Layer) -> Rules:
        width, inner = self.config.width, self.config.count("intermediate_size")

        def norm(module: str, target: str) -> Rules:
            yield layer.norm(module, target)
            yield layer.bias(module, target, width, optional=False)

        def linear(module: str, target: str, inputs: int, outputs: int, *steps: Step) -> Rules:
            yield layer.weight(module, target, (inputs, outputs), Transpose(), *steps)
            yield layer.bias(module, target, outputs, *steps, optional=False)

        yield from norm("ln_1", "attn_norm")
        yield from linear("attn.c_attn", "attn_qkv", width, 3 * width, *self._query_steps(layer))
        yield from linear("attn.c_proj", "attn_output", width, width)
        yield from norm("ln_2", "ffn_norm")
        yield from linear("mlp.c_fc", "ffn_up", width, inner)
        yield from linear("mlp.c_proj", "ffn_down", inner, width)

    def _query_steps(self, layer: Layer) -> tuple[Step, ...]:
        """llama.cpp always divides by the root of the head's size. The queries' rows make up."""
        config = self.config
        factor = 1.0 if config.get("scale_attn_weights") else math.sqrt(config.head_dim)
        if config.get("scale_attn_by_inverse_layer_idx"):
            factor /= layer.number + 1
        lengths, steps = (config.width, 2 * config.width), folded(factor)
        return (Split(lengths), PerPart(steps, ()), Join(lengths)) if steps else ()
