"""NVIDIA's Nemotron-H and its successors, with and without experts.

Each layer is one thing only: Mamba-2, attention with no rope, a feed-forward network, or experts.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from qtool.jsontext import Json
from qtool.models.gguf_names import HEAD
from qtool.models.rules.architecture import KeyRules, Rules, Variant
from qtool.models.rules.attention import HeadSize
from qtool.models.rules.config import FULL, ModelConfig
from qtool.models.rules.decoder import (
    CONTEXT,
    EXPERT_WIDTH,
    EXPERTS,
    HEADS,
    WIDTH,
    Layer,
    VocabularyAndHead,
)
from qtool.models.rules.drafts import LAYERS_AND_DRAFTS, DraftingDecoder
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import (
    ComputedKey,
    FixedSetting,
    IgnoredKeys,
    Key,
    KeyRule,
    Setting,
    TensorSwitch,
)
from qtool.models.rules.mixtures import (
    GATING,
    NORMALIZED_WEIGHTS,
    ROUTED_EXPERTS,
    ExpertGroups,
    ExpertScale,
    selection_bias,
)
from qtool.models.rules.recurrent import (
    MAMBA,
    MAMBA2,
    ONLY_CAUSAL,
    RecurrentLayers,
    checked_layer_types,
    counts_by_layer,
    layers_of_type,
    mamba2_rules,
    shared_count,
)

_DENSE, _MIXTURE = "mlp", "moe"
#: The type of layer for each letter of `hybrid_override_pattern`.
_LETTERS = {"M": MAMBA, "*": FULL, "-": _DENSE, "E": _MIXTURE}
_UNGATED = {"up": "up_proj", "down": "down_proj"}

_DEFAULTS: Json = {
    "vocab_size": 131072,
    "hidden_size": 4096,
    "intermediate_size": 21504,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "layer_norm_epsilon": 1e-5,
    "mlp_hidden_act": "relu2",
    "mamba_hidden_act": "silu",
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
    "use_conv_bias": True,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
    "norm_topk_prob": True,
    "topk_group": 1,
}
#: Older names of settings, which win over the standard ones.
_OLDER_NAMES = {
    "n_groups": "mamba_n_groups",
    "conv_kernel": "mamba_d_conv",
    "time_step_limit": "mamba_dt_limit",
    "use_conv_bias": "mamba_conv_bias",
}


def _layer_types(config: ModelConfig) -> list[str]:
    """The list or pattern decides the number of layers too, whatever `num_hidden_layers` says."""
    if not (kinds := config.items("layer_types")):
        pattern = config.get("hybrid_override_pattern", "ME*-")
        if not isinstance(pattern, str) or not set(pattern) <= set(_LETTERS):
            raise config.wrong("hybrid_override_pattern", f"made of {' '.join(_LETTERS)}")
        kinds = [_LETTERS[letter] for letter in pattern]
    listed = config | {"layer_types": kinds, "num_hidden_layers": len(kinds)}
    return checked_layer_types(listed, *_LETTERS.values())


@dataclass(frozen=True)
class _FeedForwardLayers(KeyRule):
    """The other layers have a `feed_forward_length` of 0. This comes after `RecurrentLayers`."""

    kind: str
    width_setting: str
    _KEY = "feed_forward_length"

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        inner = config.count(self.width_setting)
        header.put(self._KEY, [inner * (kind == self.kind) for kind in config.layer_types])
        if {_DENSE, _MIXTURE} <= set(config.layer_types):
            header.refuse(
                "config.json has both layers of experts and plain feed-forward layers, but "
                "llama.cpp can have only one of the two kinds in this architecture"
            )

    def read(self, header: HeaderReader, config: Json) -> None:
        widths = counts_by_layer(header, self._KEY, 0)[: ModelConfig(config).layers]
        pairs = zip(config["layer_types"], widths, strict=False)  # without the draft layers
        config["layer_types"] = [self.kind if inner else kind for kind, inner in pairs]
        if inner := shared_count(header, self._KEY, widths):
            config[self.width_setting] = inner

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        yield layers_of_type(config, FULL)


class _Epsilon(Key):
    """The newer llama.cpp needs the key for layer norms, and the older that for RMS norms."""

    _OF_RMS = "attention.layer_norm_rms_epsilon"

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        super().write(config, header)
        header.put(self._OF_RMS, self.value(config))

    def read(self, header: HeaderReader, config: Json) -> None:
        header.ignore(self.key)
        key = self._OF_RMS if self._OF_RMS in header else self.key
        Key(key, self.setting, float).read(header, config)


class _OwnHead(KeyRule):
    def verify(self, header: HeaderReader, config: ModelConfig) -> None:
        if HEAD not in header.tensors:
            header.refuse(f"there is no '{HEAD}', and transformers never ties this model's head")


def _key_rules(feed_forward: _FeedForwardLayers) -> KeyRules:
    return (
        *(VocabularyAndHead(), _OwnHead(), LAYERS_AND_DRAFTS, CONTEXT, WIDTH, HEADS),
        RecurrentLayers(MAMBA),
        feed_forward,
        HeadSize(),
        _Epsilon("attention.layer_norm_epsilon", "layer_norm_epsilon", float),
        *MAMBA2,
        FixedSetting("use_bias", False, None),
        ComputedKey("vocab_size", lambda config: config.vocabulary),
        # There is no rope, but the converter writes these keys as for Granite.
        IgnoredKeys("rope.dimension_count", "rope.freq_base", "rope.scaling.finetuned"),
        FixedSetting("mlp_hidden_act", "relu2"),
        FixedSetting("mamba_hidden_act", "silu", "swish"),
        ONLY_CAUSAL,
    )


class NemotronH(DraftingDecoder):
    name = "nemotron_h"
    variants = (
        Variant(
            "nemotron_h",
            ("NemotronHForCausalLM",),
            _DEFAULTS,
            ROUTED_EXPERTS | {"layer_types": "layers_block_type"},
        ),
    )
    key_rules: KeyRules = (
        *_key_rules(_FeedForwardLayers(_DENSE, "intermediate_size")),
        TensorSwitch("mlp_bias", "blk.*.ffn_up.bias"),
    )
    embedding_module = "model.embeddings"
    final_norm = ("norm_f", "output_norm")
    gguf_needs_head = True
    most_drafts = 0

    @classmethod
    def accepts(cls, config: ModelConfig) -> bool:
        return _MIXTURE not in _layer_types(config)

    @classmethod
    def covers(cls, header: HeaderReader) -> bool:
        """Models that were pruned layer by layer have sizes that `NemotronHConfig` cannot state."""
        by_layer = map(header.get, ("feed_forward_length", "expert_used_count"))
        sizes = [{*map(str, each)} - {"0"} for each in by_layer if isinstance(each, list)]
        return all(len(distinct) <= 1 for distinct in sizes)

    @classmethod
    def standard_name(cls, name: str) -> str:
        return super().standard_name(name).replace(".backbone.", ".", 1)

    def saved_name(self, name: str) -> str:
        if name.startswith("model.mtp."):
            return name.removeprefix("model.")
        return name.replace("model.", "backbone.", 1)

    def complete(self, config: ModelConfig) -> ModelConfig:
        kinds = _layer_types(config)
        config |= {name: config.get(old) for name, old in _OLDER_NAMES.items() if old in config}
        if _MIXTURE not in kinds:
            config |= {"num_local_experts": None}
        return config | {"layer_types": kinds, "num_hidden_layers": len(kinds)}

    def head_rules(self) -> Rules:
        """llama.cpp can run a file without a head, but that cannot come back as a folder."""
        return iter(()) if self.in_gguf and not self.gguf_stores(HEAD) else super().head_rules()

    def layer_rules(self, layer: Layer) -> Rules:
        config, kind = self.config, self.config.layer_types[layer.number]
        yield layer.norm("norm", "attn_norm")
        if kind == MAMBA:
            yield from mamba2_rules(layer, "mixer")
        elif kind == FULL:
            yield from self._attention_rules(layer)
        elif kind == _DENSE:
            inner, bias = config.count("intermediate_size"), config.get("mlp_bias")
            yield from layer.feed_forward(inner, "mixer", parts=_UNGATED, bias=bias)
        else:
            yield from self._mixture_rules(layer)

    def draft_module(self, index: int) -> str:
        return f"model.mtp.layers.{2 * index}"

    def draft_rules(self, layer: Layer) -> Rules:
        """GGUF has one block for the draft's two layers: attention, and then experts."""
        width, index = self.config.width, layer.number - self.config.layers
        second = replace(layer, module=f"model.mtp.layers.{2 * index + 1}")
        yield layer.weight("eh_proj", "nextn.eh_proj", (width, 2 * width))
        yield layer.norm("enorm", "nextn.enorm")
        yield layer.norm("hnorm", "nextn.hnorm")
        yield layer.norm("norm", "attn_norm")
        yield from self._attention_rules(layer)
        yield second.norm("norm", "post_attention_norm")
        yield from self._mixture_rules(second)
        yield second.norm("final_layernorm", "nextn.shared_head_norm")

    def _attention_rules(self, layer: Layer) -> Rules:
        """With no rope the order of rows is of no account, but published files interleave them."""
        return layer.attention("mixer", interleaves=True)

    def _mixture_rules(self, layer: Layer) -> Rules:
        """The routed experts may work in a latent space that is narrower than the model."""
        config = self.config
        inner, latent = (
            config.count("moe_intermediate_size"),
            config.count("moe_latent_size", 0, least=0),
        )
        yield layer.router("mixer.gate")
        yield selection_bias(layer, "mixer.gate.e_score_correction_bias")
        if latent:
            yield layer.weight("mixer.fc1_latent_proj", "ffn_latent_down", (latent, config.width))
            yield layer.weight("mixer.fc2_latent_proj", "ffn_latent_up", (config.width, latent))
        yield from layer.experts(inner, "mixer.experts", _UNGATED, width=latent)
        shared = config.count("moe_shared_expert_intermediate_size")
        yield from layer.feed_forward(shared, "mixer.shared_experts", "_shexp", parts=_UNGATED)


class NemotronHMoe(NemotronH):
    name = "nemotron_h_moe"
    key_rules: KeyRules = (
        *_key_rules(_FeedForwardLayers(_MIXTURE, "moe_intermediate_size")),
        *EXPERTS,
        EXPERT_WIDTH,
        Key("expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size"),
        Key(
            "expert_shared_count", "n_shared_experts", default=1, may_be_zero=True, is_cosmetic=True
        ),
        Key("moe_latent_size", "moe_latent_size", default=None),
        NORMALIZED_WEIGHTS,
        ExpertScale(),
        ExpertGroups(),
        IgnoredKeys(GATING),
        FixedSetting("mlp_bias", False, None),
    )

    @classmethod
    def accepts(cls, config: ModelConfig) -> bool:
        return _MIXTURE in _layer_types(config)
