"""Phi-3, Phi-3.5 and Phi-4."""

from qtool.jsontext import Json
from qtool.models.rules.architecture import Rules, Variant
from qtool.models.rules.attention import WINDOW, HeadSize, IgnoredWindow
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.decoder import CAUSAL, DECODER, SILU, Decoder, Layer, Pooling
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import ComputedKey, KeyRule
from qtool.models.rules.rope import Rope
from qtool.models.rules.rotary import ORIGINAL_CONTEXT

_DEFAULTS: Json = {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 4096,
    ORIGINAL_CONTEXT: 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
}
_ROPE = Rope(is_partial=True, reads_long_tables=True)


class _OriginalContext(KeyRule):
    """The config has it outside the rope's settings, and there it overrides theirs."""

    _KEY = "rope.scaling.original_context_length"

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        header.put(self._KEY, config.count(ORIGINAL_CONTEXT, config.context))

    def read(self, header: HeaderReader, config: Json) -> None:
        config[ORIGINAL_CONTEXT] = header.get(self._KEY, config["max_position_embeddings"])


class _RecordedWindow(IgnoredWindow):
    """The key is there, but llama.cpp has switched Phi-3's sliding window off."""

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        super().write(config, header)
        header.put(WINDOW, config.window or 0)

    def read(self, header: HeaderReader, config: Json) -> None:
        config["sliding_window"] = header.get(WINDOW) or None
        sizes = ModelConfig(config)
        if sizes.window and sizes.window < sizes.context:
            header.note_habit(f"llama.cpp ignores the sliding window of {sizes.window:,} tokens")


class Phi3(Decoder):
    name = "phi3"
    variants = (Variant("phi3", ("Phi3ForCausalLM",), _DEFAULTS),)
    key_rules = (
        *DECODER,
        HeadSize(must_fill_width=True, writes_usual=False),
        CAUSAL,
        _ROPE,
        _OriginalContext(),
        ComputedKey("rope.dimension_count", lambda config: _ROPE.rotary(config).dims),
        _RecordedWindow(),
        SILU,
        Pooling(),
    )

    def complete(self, config: ModelConfig) -> ModelConfig:
        config = super().complete(config | {"layer_types": None})
        if config.get("rope_parameters.rope_type") in ("su", "yarn"):  # its earlier names
            config |= {
                "rope_parameters": config.part("rope_parameters") | {"rope_type": "longrope"}
            }
        return config

    def layer_rules(self, layer: Layer) -> Rules:
        config = self.config
        width, inner = config.width, config.count("intermediate_size")
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        yield layer.norm("input_layernorm", "attn_norm")
        yield layer.weight("self_attn.qkv_proj", "attn_qkv", (queries + 2 * keys, width))
        yield layer.weight("self_attn.o_proj", "attn_output", (width, queries))
        yield layer.norm("post_attention_layernorm", "ffn_norm")
        yield layer.weight("mlp.gate_up_proj", "ffn_up", (2 * inner, width))
        yield layer.weight("mlp.down_proj", "ffn_down", (width, inner))
