"""DeepSeek-V4. Its tensors go by their published names, which transformers changes as it loads."""

import re
from collections.abc import Iterator

from qtool.jsontext import Json
from qtool.models.rules import hyper_connections, mixtures
from qtool.models.rules.architecture import Rules, Spare, Variant
from qtool.models.rules.attention import WINDOW, HeadSize
from qtool.models.rules.compressed_attention import (
    CompressionRatios,
    TwoRopes,
    compressed_attention,
    with_layer_types,
    with_two_ropes,
)
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.decoder import (
    CONTEXT,
    EXPERT_WIDTH,
    EXPERTS,
    HEADS,
    LAYERS,
    RMS_EPSILON,
    SILU,
    WIDTH,
    Decoder,
    Layer,
    Pooling,
    VocabularyAndHead,
)
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import ComputedKey, FixedSetting, IgnoredKeys, Key, Setting
from qtool.models.rules.latent_attention import INDEXER, QUERY_RANK
from qtool.models.rules.steps import Indices
from qtool.models.rules.tensors import tensor

_DEFAULTS: Json = {
    "vocab_size": 129280,
    "hidden_size": 4096,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 43,
    "num_attention_heads": 64,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "max_position_embeddings": 1048576,
    "rope_theta": 1e4,
    "compress_rope_theta": 160000.0,
    "num_local_experts": 256,
    "num_experts_per_tok": 6,
    "num_hash_layers": 3,
    "scoring_func": "sqrtsoftplus",
    "routed_scaling_factor": 1.5,
    "hidden_act": "silu",
    "swiglu_limit": 10.0,
    "rms_norm_eps": 1e-6,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
}
_EXPERT_PARTS = {"gate": "w1", "down": "w2", "up": "w3"}
_TOWER = re.compile(r"model\.(vision\.|aligner\.|image_).*")
_HASHED = "hash_moe"


def _mlp_layer_types(config: ModelConfig) -> list[str]:
    hashed = config.count("num_hash_layers", least=0)
    return [_HASHED if number < hashed else "moe" for number in range(config.layers)]


class _HashedLayers(Key):
    """In the first layers, a table gives each token its experts."""

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        super().write(config, header)
        if config.items("mlp_layer_types") != _mlp_layer_types(config):
            header.refuse(
                f"mlp_layer_types in config.json has {_HASHED} after another kind of layer, which "
                "llama.cpp cannot do"
            )

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        yield Setting("mlp_layer_types", config.items("mlp_layer_types"))


class _OutputGroups(Key):
    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        super().write(config, header)
        if config.heads % self.value(config):
            header.refuse("o_groups in config.json must divide the heads for llama.cpp")


class _OnlyValue(ComputedKey):
    """A key that llama.cpp insists on, and for which transformers knows only one value."""

    def read(self, header: HeaderReader, config: Json) -> None:
        if self.key not in header:
            header.reject(f"the key {header.full_name(self.key)} is missing")


class DeepSeek4(Decoder):
    name = "deepseek4"
    needs_newer_llama_cpp = True
    variants = (
        Variant("deepseek_v4", ("DeepseekV4ForCausalLM",), _DEFAULTS, mixtures.ROUTED_EXPERTS),
    )
    key_rules = (
        *(VocabularyAndHead(), LAYERS, CONTEXT, WIDTH, HEADS, RMS_EPSILON),
        IgnoredKeys("feed_forward_length"),
        _OnlyValue("attention.head_count_kv", lambda config: 1),
        HeadSize(),
        TwoRopes(),
        Key(QUERY_RANK, "q_lora_rank"),
        Key(WINDOW, "sliding_window"),
        *INDEXER,
        _OutputGroups("attention.output_group_count", "o_groups"),
        Key("attention.output_lora_rank", "o_lora_rank"),
        CompressionRatios(),
        *hyper_connections.KEYS,
        ComputedKey("embedding_length_out", lambda config: config.width * config.count("hc_mult")),
        *EXPERTS,
        EXPERT_WIDTH,
        _OnlyValue("expert_shared_count", lambda config: 1),
        _OnlyValue("expert_weights_norm", lambda config: True),
        mixtures.Gating("sqrtsoftplus"),
        FixedSetting("scoring_func", "sqrtsoftplus"),
        mixtures.ExpertScale(),
        mixtures.SwigluLimit(),
        _HashedLayers("hash_layer_count", "num_hash_layers", may_be_zero=True),
        SILU,
        FixedSetting("mlp_bias", None, False),
        FixedSetting("is_causal", None, True),
        Pooling(),
    )
    embedding_module = "model.embed"
    head_module = "head"
    gguf_needs_head = True
    # They are applied in this order. Some are what transformers saves, and no name of its own.
    synonyms = {
        "lm_head": "head",
        "embed_tokens": "embed",
        **{f"hc_head.hc_{part}": f"hc_head_{part}" for part in ("fn", "base", "scale")},
        **hyper_connections.SYNONYMS,
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn": "attn",
        "sinks": "attn_sink",
        "q_a_proj": "wq_a",
        "q_a_norm": "q_norm",
        "q_b_proj": "wq_b",
        "kv_proj": "wkv",
        "o_a_proj": "wo_a",
        "o_b_proj": "wo_b",
        "attn.norm": "attn.kv_norm",
        "compressor.indexer.scorer.weights_proj": "indexer.weights_proj",
        "compressor.indexer.wq_b": "indexer.wq_b",
        "compressor.indexer": "indexer.compressor",
        "compressor.gate_proj": "compressor.wgate",
        "compressor.kv_norm": "compressor.norm",
        "position_bias": "ape",
        "mlp": "ffn",
        "e_score_correction_bias": "bias",
        **{f"shared_experts.{p}_proj": f"shared_experts.{w}" for p, w in _EXPERT_PARTS.items()},
    }

    def complete(self, config: ModelConfig) -> ModelConfig:
        inner = config.get("intermediate_size", config.get("moe_intermediate_size"))
        types = config.items("mlp_layer_types")[: config.layers] or _mlp_layer_types(config)
        if "mlp_layer_types" in config:
            config |= {"num_hash_layers": types.count(_HASHED)}
        config |= {"moe_intermediate_size": inner, "mlp_layer_types": types}
        return with_two_ropes(with_layer_types(config))

    def saved_name(self, name: str) -> str:
        return name.removeprefix("model.")

    def spare(self, name: str) -> Spare | None:
        """The draft layer has a last hyper-connection of its own, for which a file has no place."""
        if name.startswith("model.mtp."):
            return "draft"
        if name.endswith(".ffn.gate.bias"):  # of a layer whose experts a table chooses
            return "buffer"
        return "tower" if _TOWER.fullmatch(name) else super().spare(name)

    def tensor_rules(self) -> Rules:
        yield from super().tensor_rules()
        streams = self.config.count("hc_mult")
        shapes = {"fn": (streams, streams * self.config.width), "base": (streams,), "scale": (1,)}
        for part, shape in shapes.items():
            yield tensor(f"model.hc_head_{part}", f"output_hc_{part}.weight", shape)

    def layer_rules(self, layer: Layer) -> Rules:
        config, inner = self.config, self.config.count("moe_intermediate_size")
        yield from hyper_connections.layer_rules(layer)
        yield layer.norm("attn_norm", "attn_norm")
        yield from compressed_attention(layer)
        yield layer.norm("ffn_norm", "ffn_norm")
        yield layer.router("ffn.gate")
        if config.items("mlp_layer_types", config.layers)[layer.number] == _HASHED:
            shape = (config.vocabulary, config.count("num_experts_per_tok"))
            experts = Indices(limit=config.experts)
            yield layer.tensor("ffn.gate.tid2eid", "ffn_gate_tid2eid.weight", shape, experts)
        else:
            yield mixtures.selection_bias(layer, "ffn.gate.bias")
        # A model with a vision tower has a second bias, for the tokens of images.
        for_images = layer.tensor("ffn.gate.bias_vl", "exp_probs_b_vl.bias", (config.experts,))
        if self.stores(*for_images.sources) or self.gguf_stores(*for_images.targets):
            yield for_images
        yield from layer.experts(inner, "ffn.experts", _EXPERT_PARTS)
        yield from layer.feed_forward(inner, "ffn.shared_experts", "_shexp", parts=_EXPERT_PARTS)
