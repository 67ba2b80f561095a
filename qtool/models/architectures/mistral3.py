"""Mistral Small 3.1 and 3.2, Ministral 3 and Devstral 2."""

from collections.abc import Iterator

from qtool.jsontext import Json
from qtool.models.architectures.llama import AS_MISTRAL, MISTRAL_DEFAULTS
from qtool.models.rules.architecture import Rules, Variant
from qtool.models.rules.attention import HeadSize, IgnoredWindow
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.decoder import CAUSAL, DECODER, SILU, Decoder, Layer
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import (
    ComputedKey,
    KeyRule,
    Setting,
    are_alike,
    set_setting,
    shortest,
)
from qtool.models.rules.rope import Rope
from qtool.models.rules.rotary import ORIGINAL_CONTEXT, Rotary, yarn_magnitude
from qtool.models.towers.pixtral import PixtralTower

_MINISTRAL3 = MISTRAL_DEFAULTS | {
    "vocab_size": 131072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}
_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    ORIGINAL_CONTEXT: 16384,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
_BETA, _PERIOD = "rope_parameters.llama_4_scaling_beta", f"rope_parameters.{ORIGINAL_CONTEXT}"
_ORIGINAL_KEY = "rope.scaling.original_context_length"


class _WeightedYarn(Rope):
    """llama.cpp reads `mscale_all_dim` for this architecture, and takes `mscale` for 1."""

    _WEIGHT, _MAGNITUDE = "rope.scaling.yarn_log_multiplier", "rope.scaling.attn_factor"

    def write_yarn(self, rotary: Rotary, header: HeaderWriter) -> None:
        given = rotary.parameters
        weight = given.number("mscale_all_dim") if given.get("mscale_all_dim") else 0.0
        undivided = rotary.magnitude * yarn_magnitude(rotary.factor, weight)
        super().write_yarn(rotary.but(attention_factor=undivided), header)
        header.put(self._WEIGHT, weight)

    def read_scaling(self, header: HeaderReader, plain: Rotary) -> Rotary:
        rotary, weight = super().read_scaling(header, plain), shortest(header.get(self._WEIGHT))
        if not weight or header.get("rope.scaling.type") != "yarn":
            return rotary
        weighted = rotary.but(mscale=1.0, mscale_all_dim=weight)
        factor = ModelConfig({"factor": header.get("rope.scaling.factor") or 1}).number("factor")
        divisor = yarn_magnitude(factor, weighted.parameters.number("mscale_all_dim"))
        if are_alike(weighted.magnitude, magnitude := rotary.magnitude / divisor):
            return weighted
        return rotary.but(attention_factor=magnitude)


class _QueryGrowth(KeyRule):
    """Queries grow with the logarithm of how often the original context has been passed."""

    _KEY = "attention.temperature_scale"

    def _stated(self, config: ModelConfig) -> tuple[float, int] | None:
        if config.get("model_type") != "ministral3" or not config.get(_BETA):
            return None
        return config.number(_BETA), config.count(_PERIOD)

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        if stated := self._stated(config):
            header.put(self._KEY, stated[0])
            header.put(_ORIGINAL_KEY, stated[1])

    def read(self, header: HeaderReader, config: Json) -> None:
        if beta := shortest(header.get(self._KEY)):
            set_setting(config, _BETA, beta)
            set_setting(config, _PERIOD, header.get(_ORIGINAL_KEY, ModelConfig(config).context))

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        stated = self._stated(config)
        shown = f"{stated[0]:g} from {stated[1]:,} tokens on" if stated else "none"
        yield Setting("llama_4_scaling_beta", stated, shown)


def _multimodal(text_model_type: str, defaults: Json) -> Variant:
    return Variant(
        "mistral3",
        ("Mistral3ForConditionalGeneration",),
        defaults | {"tie_word_embeddings": True},
        text_model_type=text_model_type,
        tower=PixtralTower,
    )


class Mistral3(Decoder):
    name = "mistral3"
    variants = (
        Variant("ministral3", ("Ministral3ForCausalLM",), _MINISTRAL3),
        _multimodal("mistral", MISTRAL_DEFAULTS),
        _multimodal("ministral3", _MINISTRAL3),
    )
    key_rules = (
        *DECODER,
        HeadSize(),
        CAUSAL,
        _WeightedYarn(reads_table=True, reads_betas=True),
        _QueryGrowth(),
        ComputedKey("vocab_size", lambda config: config.vocabulary),
        ComputedKey("rope.dimension_count", lambda config: config.head_dim),
        IgnoredWindow(),
        SILU,
    )

    @classmethod
    def covers(cls, header: HeaderReader) -> bool:
        """llama.cpp also runs mixtures, and Voxtral's decoder, under this name."""
        return not header.get("expert_count") and not any("_ada_" in n for n in header.tensors)

    @classmethod
    def variant_for(cls, config: ModelConfig) -> Variant:
        return cls.variants[0] if _BETA in config else AS_MISTRAL

    def complete(self, config: ModelConfig) -> ModelConfig:
        has_rope = "rope_parameters" in config or "rope_scaling" in config
        if config.get("model_type") == "ministral3" and not has_rope:
            config |= {"rope_parameters": _MINISTRAL3_ROPE}
        return super().complete(config | {"layer_types": None, "head_dim": config.head_dim})

    def layer_rules(self, layer: Layer) -> Rules:
        yield layer.norm("input_layernorm", "attn_norm")
        yield from layer.attention(interleaves=True)
        yield layer.norm("post_attention_layernorm", "ffn_norm")
        yield from layer.feed_forward(self.config.count("intermediate_size"))
