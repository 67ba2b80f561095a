"""OpenAI's gpt-oss: attention with sinks, and experts with biases and a clamped SwiGLU."""

from collections.abc import Iterator

from qtool.jsontext import Json
from qtool.models.rules.architecture import Rules, Variant
from qtool.models.rules.attention import WINDOW, HeadSize, PeriodicWindow
from qtool.models.rules.config import ModelConfig, periodic_layer_types
from qtool.models.rules.decoder import DECODER, EXPERTS, Decoder, Layer, Pooling
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import ComputedKey, FixedSetting, Key, KeyRule
from qtool.models.rules.rotary import ORIGINAL_CONTEXT, Rotary
from qtool.models.rules.steps import Permute, Split, Transpose
from qtool.models.rules.tensors import TensorRule, ZeroTensor
from qtool.models.rules.yarn import RopeWithYarnHabit

_DEFAULTS: Json = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "attention_bias": True,
}
#: The published models have this rope, and so does any config that states none.
_YARN: Json = {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL_CONTEXT: 4096}


class _Rope(RopeWithYarnHabit):
    def assumed(self, rotary: Rotary, name: str) -> object:
        """The first GGUF files of the published models were written without the key."""
        published = (_YARN["factor"], _YARN[ORIGINAL_CONTEXT])
        return _YARN[name] if (rotary.factor, rotary.original_context) == published else None

    def write_stated(self, rotary: Rotary, header: HeaderWriter) -> None:
        if self.assumed(rotary, "truncate") is False and "truncate" not in rotary.parameters:
            rotary = rotary.but(truncate=True)
        super().write_stated(rotary, header)


class _Window(PeriodicWindow):
    def read(self, header: HeaderReader, config: Json) -> None:
        if WINDOW not in header:
            header.reject(f"the key {header.full_name(WINDOW)} is missing")
        super().read(header, config)


class _AttentionBiases(KeyRule):
    """Every file has the bias of the output, so the others come back as zeros if it lacks them."""

    def read(self, header: HeaderReader, config: Json) -> None:
        config["attention_bias"] = True


_ROPE = _Rope(
    published={"truncate": False},
    habit="llama.cpp rounds the ends of YaRN's range to whole frequencies; transformers does not",
)


class GptOss(Decoder):
    name = "gpt-oss"
    variants = (Variant("gpt_oss", ("GptOssForCausalLM", "GptOssModel"), _DEFAULTS),)
    key_rules = (
        *DECODER,
        HeadSize(),
        *EXPERTS,
        _ROPE,
        ComputedKey("rope.freq_base_swa", lambda config: _ROPE.rotary(config).base, written=False),
        _Window(period=2, window=128),
        Key("expert_feed_forward_length", "intermediate_size", is_cosmetic=True),
        FixedSetting("swiglu_alpha", 1.702),
        FixedSetting("swiglu_limit", 7.0),
        FixedSetting("is_causal", None, True),
        _AttentionBiases(),
        Pooling(),
    )
    gguf_needs_head = True

    def complete(self, config: ModelConfig) -> ModelConfig:
        config |= {"num_local_experts": config.get("num_experts", config.get("num_local_experts"))}
        if "layer_types" not in config:
            config |= {"layer_types": periodic_layer_types(config.layers, 2)}
        if "rope_parameters" not in config:
            config |= {"rope_parameters": _YARN}
        return super().complete(config)

    def layer_rules(self, layer: Layer) -> Rules:
        config = self.config
        yield layer.norm("input_layernorm", "attn_norm")
        yield from layer.attention(bias=config.get("attention_bias"))
        if config.get("attention_bias"):
            yield layer.bias("self_attn.o_proj", "attn_output", config.width, optional=False)
        else:
            yield ZeroTensor(layer.target("attn_output.bias"), (config.width,))
        yield layer.tensor("self_attn.sinks", "attn_sinks.weight", (config.heads,))
        yield layer.norm("post_attention_layernorm", "post_attention_norm")
        yield layer.router("mlp.router")
        yield layer.bias("mlp.router", "ffn_gate_inp", config.experts, optional=False)
        yield from self._expert_rules(layer)

    def _expert_rules(self, layer: Layer) -> Iterator[TensorRule]:
        """The checkpoint's matrices are `[inputs, outputs]`, with gate and up outputs in turn."""
        count, width = self.config.experts, self.config.width
        inner = self.config.count("intermediate_size")
        apart = Permute(groups=inner, parts=(1, 1), axis=1), Split((inner, inner), axis=1)
        yield layer.rule(
            {"mlp.experts.gate_up_proj": (count, width, 2 * inner)},
            ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
            Transpose(),
            *apart,
        )
        yield layer.rule(
            {"mlp.experts.gate_up_proj_bias": (count, 2 * inner)},
            ("ffn_gate_exps.bias", "ffn_up_exps.bias"),
            *apart,
        )
        down = "mlp.experts.down_proj"
        yield layer.tensor(down, "ffn_down_exps.weight", (count, inner, width), Transpose())
        yield layer.tensor(f"{down}_bias", "ffn_down_exps.bias", (count, width))
