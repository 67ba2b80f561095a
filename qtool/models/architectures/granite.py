"""IBM's Granite: Llama with four multipliers, and its hybrid with Mamba-2 layers and experts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from qtool.jsontext import Json
from qtool.models.rules.architecture import KeyRules, Rules, Variant, Variants
from qtool.models.rules.attention import HeadSize
from qtool.models.rules.config import FULL, ModelConfig
from qtool.models.rules.decoder import (
    CAUSAL,
    DECODER,
    RMS_EPSILON,
    SILU,
    SIZES,
    Decoder,
    Layer,
    Pooling,
)
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import (
    ComputedKey,
    FixedSetting,
    IgnoredKeys,
    KeyRule,
    Setting,
    TensorSwitch,
    shortest,
)
from qtool.models.rules.recurrent import (
    MAMBA,
    MAMBA2,
    OLDER_LAYER_TYPES,
    ONLY_CAUSAL,
    RecurrentLayers,
    checked_layer_types,
    mamba2_rules,
)
from qtool.models.rules.rope import Rope
from qtool.models.rules.steps import Split

_DENSE: Json = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
}
_AS_DENSE = Variant("granite", ("GraniteForCausalLM", "GraniteModel"), _DENSE)
_AS_HYBRID = Variant(
    "granitemoehybrid",
    ("GraniteMoeHybridForCausalLM",),
    _DENSE
    | {
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "shared_intermediate_size": 1024,
        "mamba_num_heads": 128,
        "n_groups": 1,
        "ssm_state_size": 256,
        "conv_kernel": 4,
        "mamba_expand": 2,
        "use_conv_bias": True,
    },
    spellings={
        "mamba_num_heads": "mamba_n_heads",
        "mamba_head_dim": "mamba_d_head",
        "n_groups": "mamba_n_groups",
        "ssm_state_size": "mamba_d_state",
        "conv_kernel": "mamba_d_conv",
        "use_conv_bias": "mamba_conv_bias",
    },
)

_HAS_ROPE = "rope.scaling.finetuned"
_SHARED_WIDTH = "expert_shared_feed_forward_length"
_SHARED_INPUT = "shared_mlp.input_linear.weight"
#: The names under which checkpoints are published, and those that transformers gives them.
_PUBLISHED_NAMES = {
    "block_sparse_moe.input_linear.weight": "block_sparse_moe.experts.gate_up_proj",
    "block_sparse_moe.output_linear.weight": "block_sparse_moe.experts.down_proj",
    "block_sparse_moe.router.layer.weight": "block_sparse_moe.router.weight",
}


@dataclass(frozen=True)
class _Multiplier(KeyRule):
    key: str
    setting: str
    #: What llama.cpp does if the key is absent or 0.
    assumed: Callable[[ModelConfig], float] = lambda config: 1.0
    is_required: bool = False

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        header.put(self.key, config.number(self.setting, 1))

    def read(self, header: HeaderReader, config: Json) -> None:
        if self.is_required and self.key not in header:
            header.reject(f"the key {header.full_name(self.key)} is missing")
        config[self.setting] = shortest(header.get(self.key)) or self.assumed(ModelConfig(config))

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        yield Setting(self.setting, config.number(self.setting, 1))


class _OptionalRope(KeyRule):
    """For Granite, llama.cpp takes the key `rope.scaling.finetuned` to say that there is a rope."""

    _ROPE = Rope(reads_table=True)

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        if _has_hybrid_class(config):
            header.put(_HAS_ROPE, _has_rope(config))
        if _has_rope(config):
            self._ROPE.write(config, header)
        else:
            header.put("rope.freq_base", self._ROPE.rotary(config).base)

    def read(self, header: HeaderReader, config: Json) -> None:
        config["position_embedding_type"] = "rope" if header.get(_HAS_ROPE, True) else "nope"
        self._ROPE.read(header, config)

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        if _has_rope(config):
            yield from self._ROPE.settings(config, context)
        else:
            yield Setting("rope", None, "none")


class _OptionalExperts(KeyRule):
    """Without experts, the shared network is an ordinary one, of `feed_forward_length`."""

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        if _has_hybrid_class(config):
            header.put("expert_count", config.experts)
            header.put("expert_used_count", config.experts and config.count("num_experts_per_tok"))
            header.put(_SHARED_WIDTH, config.count("shared_intermediate_size"))

    def read(self, header: HeaderReader, config: Json) -> None:
        experts, shared = header.get("expert_count", 0), header.get(_SHARED_WIDTH)
        config["num_local_experts"] = experts
        config["num_experts_per_tok"] = header.get("expert_used_count", 0)
        config["shared_intermediate_size"] = shared if experts else config["intermediate_size"]

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        yield Setting("num_local_experts", config.experts)
        if config.experts:
            yield Setting("num_experts_per_tok", config.count("num_experts_per_tok"))


class _SimplestClass(KeyRule):
    """With no Mamba layers, only experts or the lack of a rope need the hybrid's class."""

    def read(self, header: HeaderReader, config: Json) -> None:
        if config["num_local_experts"] or config["position_embedding_type"] != "rope":
            config["layer_types"] = [OLDER_LAYER_TYPES[FULL]] * ModelConfig(config).layers
            config["mamba_num_heads"] = 1  # It must divide the width, though no layer uses it.
            return
        del config["num_local_experts"], config["num_experts_per_tok"]
        del config["shared_intermediate_size"], config["position_embedding_type"]


def _has_hybrid_class(config: ModelConfig) -> bool:
    return bool(config.get("model_type") == _AS_HYBRID.model_type)


def _has_rope(config: ModelConfig) -> bool:
    return not _has_hybrid_class(config) or config.get("position_embedding_type") == "rope"


def _layer_types(config: ModelConfig) -> list[str]:
    if not _has_hybrid_class(config):
        return [FULL] * config.layers
    kinds = config.get("layers_block_type", config.get("layer_types", [MAMBA] * config.layers))
    return checked_layer_types(config | {"layer_types": kinds}, MAMBA, FULL)


_COMMON = (
    HeadSize(writes_usual=False),
    ComputedKey("vocab_size", lambda config: config.vocabulary),
    ComputedKey("rope.dimension_count", lambda config: config.head_dim),
    _Multiplier("attention.scale", "attention_multiplier", lambda config: config.head_dim**-0.5),
    _Multiplier("embedding_scale", "embedding_multiplier"),
    _Multiplier("residual_scale", "residual_multiplier"),
    _OptionalRope(),
    _OptionalExperts(),
    SILU,
    TensorSwitch("attention_bias", "blk.*.attn_q.bias", "blk.*.attn_qkv.bias"),
)


class Granite(Decoder):
    """Also the models of the hybrid's class that have no Mamba layer, such as Granite 4.0 Micro."""

    name = "granite"
    variants: ClassVar[Variants] = (_AS_DENSE, _AS_HYBRID)
    key_rules: KeyRules = (
        *DECODER,
        *_COMMON,
        _Multiplier("logit_scale", "logits_scaling", is_required=True),
        _SimplestClass(),
        CAUSAL,
        # The converter writes these for the hybrid's class, even if no layer has a use for them.
        IgnoredKeys("ssm.conv_kernel", "ssm.state_size", "ssm.group_count"),
        IgnoredKeys("ssm.inner_size", "ssm.time_step_rank"),
        TensorSwitch("mlp_bias", "blk.0.ffn_up.bias"),
        Pooling(),
    )
    synonyms = _PUBLISHED_NAMES

    @classmethod
    def accepts(cls, config: ModelConfig) -> bool:
        return MAMBA not in _layer_types(config)

    @classmethod
    def variant_for(cls, config: ModelConfig) -> Variant:
        return _AS_HYBRID if "layer_types" in config else _AS_DENSE

    def complete(self, config: ModelConfig) -> ModelConfig:
        config |= {"layer_types": _layer_types(config)}
        if not _has_hybrid_class(config):
            config |= {"num_local_experts": None}
        elif not config.experts:
            config |= {"intermediate_size": config.count("shared_intermediate_size")}
        return super().complete(config)

    def saved_name(self, name: str) -> str:
        for published, standard in _PUBLISHED_NAMES.items():
            name = name.replace(standard, published)
        return name

    def layer_rules(self, layer: Layer) -> Rules:
        config, bias = self.config, self.config.get("attention_bias")
        inner = config.count("intermediate_size")
        yield layer.norm("input_layernorm", "attn_norm")
        if config.layer_types[layer.number] == MAMBA:
            yield from mamba2_rules(layer, "mamba")
        else:
            yield from layer.attention(interleaves=True, bias=bias, output_bias=bias)
        yield layer.norm("post_attention_layernorm", "ffn_norm")
        if config.experts:
            yield from self._expert_rules(layer, inner)
            yield from self._shared_rules(layer, config.count("shared_intermediate_size"), "_shexp")
        elif _has_hybrid_class(config) or self.stores(layer.source(_SHARED_INPUT)):
            yield from self._shared_rules(layer, inner)
        else:
            yield from layer.feed_forward(inner, bias=config.get("mlp_bias"))

    def _expert_rules(self, layer: Layer, inner: int) -> Rules:
        """transformers loads Granite's experts only if they are stacked."""
        count, width, module = self.config.experts, self.config.width, "block_sparse_moe.experts"
        yield layer.router("block_sparse_moe.router")
        fused = {f"{module}.gate_up_proj": (count, 2 * inner, width)}
        targets = ("ffn_gate_exps.weight", "ffn_up_exps.weight")
        yield layer.rule(fused, targets, Split((inner, inner), axis=1))
        yield layer.tensor(f"{module}.down_proj", "ffn_down_exps.weight", (count, width, inner))

    def _shared_rules(self, layer: Layer, inner: int, suffix: str = "") -> Rules:
        """The hybrid's `shared_mlp`, which has its gate rows and its up rows in one matrix."""
        width, targets = self.config.width, (f"ffn_gate{suffix}.weight", f"ffn_up{suffix}.weight")
        yield layer.rule({_SHARED_INPUT: (2 * inner, width)}, targets, Split((inner, inner)))
        yield layer.weight("shared_mlp.output_linear", f"ffn_down{suffix}", (width, inner))


class GraniteHybrid(Granite):
    name = "granitehybrid"
    variants = (_AS_HYBRID,)
    key_rules: KeyRules = (
        *SIZES,
        RecurrentLayers(MAMBA, restored_names=OLDER_LAYER_TYPES),
        RMS_EPSILON,
        *_COMMON,
        _Multiplier("logit_scale", "logits_scaling"),
        *MAMBA2,
        FixedSetting("mamba_proj_bias", False, None),
        FixedSetting("mamba_expand", 2),
        ComputedKey("ssm.inner_size", lambda config: 2 * config.width, written=False),
        ONLY_CAUSAL,
    )

    @classmethod
    def accepts(cls, config: ModelConfig) -> bool:
        return MAMBA in _layer_types(config)

    @classmethod
    def covers(cls, header: HeaderReader) -> bool:
        """Bamba is written as `granitehybrid` too. It has none of the multipliers."""
        return any(key in header for key in ("attention.scale", "embedding_scale", "logit_scale"))

    def complete(self, config: ModelConfig) -> ModelConfig:
        if config.get("mamba_head_dim", "auto") == "auto":
            inner = config.count("mamba_expand") * config.width
            config |= {"mamba_head_dim": inner // config.count("mamba_num_heads")}
        return super().complete(config)
