"""GPT-NeoX and Pythia."""

from qtool.jsontext import Json
from qtool.models.rules.architecture import Rules, Variant
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.decoder import GELUS, SIZES, UNGROUPED_HEADS, Decoder, Layer, Pooling
from qtool.models.rules.keys import ComputedKey, FixedSetting, Key
from qtool.models.rules.rope import Rope
from qtool.models.rules.steps import Permute, Step
from qtool.models.rules.tensors import ZeroTensor, bias, weight

_DEFAULTS: Json = {
    "vocab_size": 50432,
    "hidden_size": 6144,
    "num_hidden_layers": 44,
    "num_attention_heads": 64,
    "intermediate_size": 24576,
    "hidden_act": "gelu",
    "max_position_embeddings": 2048,
    "layer_norm_eps": 1e-5,
    "use_parallel_residual": True,
    "attention_bias": True,
    "rotary_emb_base": 1e4,
    "rotary_pct": 0.25,
}
_ROPE = Rope(is_partial=True, omits_usual_base=True)


class GptNeoX(Decoder):
    name = "gptneox"
    variants = (Variant("gpt_neox", ("GPTNeoXForCausalLM",), _DEFAULTS),)
    key_rules = (
        *SIZES,
        ComputedKey("rope.dimension_count", lambda config: _ROPE.rotary(config).dims),
        Key("use_parallel_residual", "use_parallel_residual", bool),
        Key("attention.layer_norm_epsilon", "layer_norm_eps", float),
        _ROPE,
        UNGROUPED_HEADS,
        FixedSetting("hidden_act", "gelu", *GELUS),
        Pooling(),
    )
    root = "gpt_neox"
    embedding_module = "gpt_neox.embed_in"
    head_module = "embed_out"
    gguf_needs_head = True
    synonyms = {"lm_head": "embed_out"}

    def complete(self, config: ModelConfig) -> ModelConfig:
        """Outside `rope_parameters`, transformers takes only the older names."""
        older = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
        renamed = {name: config.get(old) for name, old in older.items()}
        return super().complete(config | renamed | {"head_dim": None})

    def tensor_rules(self) -> Rules:
        config = self.config
        yield self.embedding_rule()
        for number in range(config.layers):
            yield from self.layer_rules(Layer(self, number, f"gpt_neox.layers.{number}"))
        yield weight("gpt_neox.final_layer_norm", "output_norm", (config.width,))
        yield bias("gpt_neox.final_layer_norm", "output_norm", config.width, optional=False)
        yield from self.head_rules()

    def layer_rules(self, layer: Layer) -> Rules:
        config = self.config
        width, inner = config.width, config.count("intermediate_size")

        def with_bias(module: str, target: str, shape: tuple[int, ...], *steps: Step) -> Rules:
            yield layer.weight(module, target, shape, *steps)
            if module.startswith("attention.") and not config.get("attention_bias"):
                yield ZeroTensor(layer.target(f"{target}.bias"), shape[:1])
            else:
                yield layer.bias(module, target, shape[0], *steps, optional=False)

        # The checkpoint has each head's query, key and value rows together.
        by_part = Permute(groups=config.heads, parts=(config.head_dim,) * 3)
        yield from with_bias("input_layernorm", "attn_norm", (width,))
        yield from with_bias("attention.query_key_value", "attn_qkv", (3 * width, width), by_part)
        yield from with_bias("attention.dense", "attn_output", (width, width))
        yield from with_bias("post_attention_layernorm", "ffn_norm", (width,))
        yield from with_bias("mlp.dense_h_to_4h", "ffn_up", (inner, width))
        yield from with_bias("mlp.dense_4h_to_h", "ffn_down", (width, inner))
