"""DeepSeek-V2 and V3, and the models built like them: Kimi K2, GLM-4.7-Flash and Youtu."""

from collections.abc import Iterator
from dataclasses import replace

from qtool.jsontext import Json
from qtool.models.rules import mixtures
from qtool.models.rules.architecture import Rules, Spare, Variant
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.decoder import (
    CONTEXT,
    EXPERT_WIDTH,
    FEED_FORWARD,
    HEADS,
    RMS_EPSILON,
    SILU,
    WIDTH,
    Layer,
    Pooling,
    VocabularyAndHead,
)
from qtool.models.rules.drafts import LAYERS_AND_DRAFTS, DraftingDecoder
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import ComputedKey, FixedSetting, FoldedSetting, KeyRule, Setting
from qtool.models.rules.latent_attention import (
    QUERY_RANK,
    CachedHeads,
    LatentEpsilon,
    LatentHeads,
    latent_attention,
    scale_for_epsilon,
)
from qtool.models.rules.latent_rope import LatentRope
from qtool.models.rules.mixtures import GATING, GATINGS, ROUTED_EXPERTS, SELECTION_BIAS

_ATTENTION: Json = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
    "rope_theta": 1e4,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
}
_V2_DEFAULTS = _ATTENTION | {
    "vocab_size": 102400,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "moe_intermediate_size": 1407,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "num_local_experts": 64,
    "n_shared_experts": 2,
    "topk_method": "greedy",
}
_V3_DEFAULTS = _ATTENTION | {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "first_k_dense_replace": 3,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
_GLM_DEFAULTS = _V3_DEFAULTS | {
    "vocab_size": 154880,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "moe_intermediate_size": 1536,
    "num_hidden_layers": 47,
    "num_attention_heads": 20,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "num_local_experts": 64,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
}
_YOUTU_DEFAULTS = _ATTENTION | {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}

_V2 = Variant(
    "deepseek_v2", ("DeepseekV2ForCausalLM", "DeepseekV2Model"), _V2_DEFAULTS, ROUTED_EXPERTS
)
_V3 = Variant(
    "deepseek_v3", ("DeepseekV3ForCausalLM", "DeepseekV3Model"), _V3_DEFAULTS, ROUTED_EXPERTS
)
_GLM = Variant("glm4_moe_lite", ("Glm4MoeLiteForCausalLM",), _GLM_DEFAULTS, ROUTED_EXPERTS)
_YOUTU = Variant("youtu", ("YoutuForCausalLM", "YoutuModel"), _YOUTU_DEFAULTS)
_KIMI_K25 = replace(
    _V3,
    model_type="kimi_k25",
    classes=("Kimi_K25ForConditionalGeneration", "KimiK25ForConditionalGeneration"),
    defaults=_V3_DEFAULTS | {"tie_word_embeddings": True},
)


class _QueryRank(KeyRule):
    """llama.cpp knows some models that lack a latent query by their sizes, and skips the key."""

    @staticmethod
    def _is_taken_for_lite(config: ModelConfig) -> bool:
        return config.layers in (26, 27) or (config.layers, config.vocabulary) == (48, 128256)

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        rank = config.count("q_lora_rank", 0, least=0)
        if rank and self._is_taken_for_lite(config):
            header.refuse(
                f"llama.cpp takes a model of this architecture with {config.layers} layers to "
                f"have no q_lora_rank, but config.json has {rank}, so the file would not load"
            )
        if rank or not self._is_taken_for_lite(config):
            header.put(QUERY_RANK, rank)

    def read(self, header: HeaderReader, config: Json) -> None:
        rank = header.get(QUERY_RANK)
        if self._is_taken_for_lite(ModelConfig({"vocab_size": 1} | config)):
            rank = None
        elif rank is None:
            header.reject(f"the key {header.full_name(QUERY_RANK)} is missing")
        config["q_lora_rank"] = rank or None


def _is_v2(config: ModelConfig) -> bool:
    return bool(config.get("model_type") == _V2.model_type)


def _scoring(config: ModelConfig) -> str:
    return "softmax" if _is_v2(config) else "sigmoid"


class _Mixture(KeyRule):
    """The experts, if there are any. How they are scored tells V2 from V3."""

    _GROUPS_BY_SUM = (
        "llama.cpp ranks the groups of experts by their two best scores, and transformers by the "
        "best alone"
    )

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        if not config.experts:
            header.put(mixtures.LEADING_DENSE_LAYERS.key, config.layers)
            header.put(EXPERT_WIDTH.key, config.count("intermediate_size"))
            header.put(mixtures.SHARED_EXPERTS.key, 0)
            return
        for rule in mixtures.KEYS:
            rule.write(config, header)
        header.put(GATING, GATINGS[_scoring(config)])
        # Where these say otherwise, the model's own code and transformers compute different things.
        FixedSetting("scoring_func", None, _scoring(config)).write(config, header)
        if _is_v2(config):
            self._write_v2(config, header)

    def _write_v2(self, config: ModelConfig, header: HeaderWriter) -> None:
        FixedSetting("topk_method", "greedy", "group_limited_greedy").write(config, header)
        if config.get("norm_topk_prob"):
            header.refuse(
                "norm_topk_prob in config.json is true, which the model's own code follows but "
                "transformers ignores, so what the model computes is in doubt"
            )
        if (groups := mixtures.expert_groups(config)) == (8, 3):  # as in the published models
            header.note_habit(self._GROUPS_BY_SUM)
        elif groups != (1, 1):
            header.refuse(
                f"topk_method in config.json is 'group_limited_greedy', but {self._GROUPS_BY_SUM}"
            )

    def read(self, header: HeaderReader, config: Json) -> None:
        if not header.get("expert_count"):
            header.ignore(GATING, "expert_used_count", "expert_weights_scale", EXPERT_WIDTH.key)
            header.ignore(mixtures.SHARED_EXPERTS.key, mixtures.NORMALIZED_WEIGHTS.key)
            if header.get(mixtures.LEADING_DENSE_LAYERS.key) != config["num_hidden_layers"]:
                header.reject(f"the key {header.full_name('expert_count')} is missing")
            config["model_type"] = _YOUTU.model_type
            return
        for rule in mixtures.KEYS:
            rule.read(header, config)
        is_glm = config.get("vocab_size") == _GLM_DEFAULTS["vocab_size"]
        assumed = "sigmoid" if is_glm and config["num_hidden_layers"] in (47, 48) else "softmax"
        number = header.get(GATING) or GATINGS[assumed]
        if number == GATINGS["softmax"]:
            self._read_v2(header, config)
            return
        if number != GATINGS["sigmoid"]:
            header.refuse(f"{header.full_name(GATING)} is {number!r:.20}, which no config can say")
        config |= {"model_type": _V3.model_type, "scoring_func": "sigmoid"}
        config["topk_method"] = "noaux_tc"
        if is_glm:
            config["model_type"] = _GLM.model_type
            config["mlp_layer_types"] = mixtures.mlp_layer_types(ModelConfig(config))

    def _read_v2(self, header: HeaderReader, config: Json) -> None:
        has_groups = config["n_group"] > 1
        config |= {"model_type": _V2.model_type, "scoring_func": "softmax"}
        config["topk_method"] = "group_limited_greedy" if has_groups else "greedy"
        if has_groups:
            header.note_habit(self._GROUPS_BY_SUM)
        if config["norm_topk_prob"] or any(n.endswith(SELECTION_BIAS) for n in header.tensors):
            header.refuse(
                "the experts are scored by a softmax, with which transformers neither normalizes "
                "their weights nor adds a bias, as this file does"
            )

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        if config.experts:
            yield Setting("scoring_func", _scoring(config))
            for rule in mixtures.KEYS:
                yield from rule.settings(config, context)


class DeepSeek2(DraftingDecoder):
    name = "deepseek2"
    variants = (
        _V3,
        _V2,
        _GLM,
        _YOUTU,
        replace(_KIMI_K25, text_model_type="deepseek_v3"),
        replace(_KIMI_K25, text_model_type="kimi_k2"),
    )
    key_rules = (
        *(VocabularyAndHead(), LAYERS_AND_DRAFTS, CONTEXT, WIDTH, FEED_FORWARD, HEADS),
        CachedHeads(),
        RMS_EPSILON,
        LatentEpsilon(),
        ComputedKey("vocab_size", lambda config: config.vocabulary),
        _QueryRank(),
        LatentHeads(),
        LatentRope(
            head_size=lambda config: config.count("qk_rope_head_dim", most=1 << 16),
            published={"beta_fast": 1.0},
            habit="llama.cpp does not read this model's beta_fast; give it --yarn-beta-fast 1",
        ),
        FoldedSetting("rope_interleave", lambda config: True),
        _Mixture(),
        SILU,
        FixedSetting("attention_bias", None, False),
        FixedSetting("mlp_bias", None, False),
        FixedSetting("is_causal", None, True),
        Pooling(),
    )
    most_drafts = 0
    synonyms = {"blocks": "layers"}  # as transformers saves Kimi K2.5

    @classmethod
    def covers(cls, header: HeaderReader) -> bool:
        """Mistral Large 3 has this name too, but scales its queries by their position."""
        return "attention.temperature_scale" not in header

    @classmethod
    def variant_for(cls, config: ModelConfig) -> Variant:
        return next(each for each in cls.variants if each.model_type == config.get("model_type"))

    def complete(self, config: ModelConfig) -> ModelConfig:
        """Each variant ignores the settings that only the others have."""
        kind = config.get("model_type")
        if kind == _V2.model_type:
            config |= {"rope_interleave": True}
            if config.get("topk_method") == "greedy":
                config |= {"n_group": 1, "topk_group": 1}
            if "auto_map" not in config:
                config |= {"norm_topk_prob": False}
        else:
            config |= {"mlp_bias": None, "rope_interleave": bool(config.get("rope_interleave"))}
        if kind == _YOUTU.model_type:
            config |= {"num_local_experts": None, "first_k_dense_replace": config.layers}
        if kind == _GLM.model_type:
            config = mixtures.with_leading_dense_layers(config, usual=1)
        else:
            config |= {"mlp_layer_types": None}
        return super().complete(config | {"sliding_window": None, "layer_types": None})

    def spare(self, name: str) -> Spare | None:
        return "tower" if name.startswith("model.mm_projector.") else super().spare(name)

    def layer_rules(self, layer: Layer) -> Rules:
        config = self.config
        yield layer.norm("input_layernorm", "attn_norm")
        yield from latent_attention(
            layer,
            interleaves=not config.get("rope_interleave"),
            latent_scale=scale_for_epsilon(config),
        )
        yield layer.norm("post_attention_layernorm", "ffn_norm")
        has_bias = not _is_v2(config) or self.gguf_stores(layer.target(SELECTION_BIAS))
        yield from mixtures.dense_or_mixture(layer, has_selection_bias=has_bias)
