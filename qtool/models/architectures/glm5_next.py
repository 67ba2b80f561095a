"""GLM-5.3-Flash: Kimi's delta attention (KDA) in most layers, and sparse latent attention."""

from collections.abc import Iterator

from qtool.jsontext import Json
from qtool.kernels.operands import Shape
from qtool.models.quantizer_rules import QuantizerRules
from qtool.models.rules import hyper_connections, mixtures
from qtool.models.rules.architecture import Rules, Variant
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.decoder import (
    CONTEXT,
    FEED_FORWARD,
    HEADS,
    RMS_EPSILON,
    SILU,
    WIDTH,
    Layer,
    Pooling,
    VocabularyAndHead,
)
from qtool.models.rules.drafts import LAYERS_AND_DRAFTS, DraftingDecoder, draft_count
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.kda import KdaHeads, kda_rules, with_kda_settings
from qtool.models.rules.keys import ComputedKey, FixedSetting, Key, KeyRule, Setting
from qtool.models.rules.latent_attention import INDEXER, QUERY_RANK, LatentHeads, latent_attention

_DEFAULTS: Json = {
    "vocab_size": 154880,
    "pad_token_id": 154820,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 45,
    "num_attention_heads": 64,
    "max_position_embeddings": 1048576,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
    "index_kpool": 16,
    "index_kpool_always_select_tail": True,
    "linear_head_dim": 128,
    "linear_num_heads": 64,
    "linear_conv_kernel_dim": 4,
    "linear_lower_bound": -5.0,
    "num_local_experts": 288,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "hidden_act": "silu",
    "swiglu_limit": 10.0,
    "rms_norm_eps": 1e-5,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
}
_LINEAR, _INDEXED = "linear_attention", "indexed_attention"
_STUB_WIDTH = 8


class _WithoutTower(Variant):
    def config_json(self, settings: Json) -> Json:
        """Only the class with a vision tower has a head, so that tower is left without layers."""
        widths = ("hidden", "intermediate", "out_hidden", "projection_intermediate")
        tower = {"depth": 0, "num_heads": 1} | {f"{name}_size": _STUB_WIDTH for name in widths}
        return super().config_json(settings | {"pad_token_id": None}) | {"vision_config": tower}


class _LayerTypes(KeyRule):
    """A linear layer has no cached head. A `shared` indexer is that of the layer before."""

    _HEADS, _INDEXERS = "attention.head_count_kv", "attention.indexer.types"

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        heads = [int(kind != _LINEAR) for kind in config.layer_types]
        header.put(self._HEADS, heads + [1] * draft_count(config))
        header.put(self._INDEXERS, [kind != "shared" for kind in _indexer_types(config)])
        if len(set(heads)) == 1:
            header.refuse(
                "layer_types in config.json has only one kind of attention, and llama.cpp runs "
                "this architecture only with both"
            )

    def read(self, header: HeaderReader, config: Json) -> None:
        layers = ModelConfig(config).layers

        def of_each_layer(key: str) -> list[object]:
            value = header.get(key, 1)
            return value[:layers] if isinstance(value, list) else [value] * layers

        if self._HEADS not in header or max(of_each_layer(self._HEADS), key=repr) not in (0, 1):
            header.reject(f"{header.full_name(self._HEADS)} must be 0 or 1 for each layer")
        config["layer_types"] = [_INDEXED if n else _LINEAR for n in of_each_layer(self._HEADS)]
        config["indexer_types"] = ["full" if n else "shared" for n in of_each_layer(self._INDEXERS)]
        config["mlp_layer_types"] = mixtures.mlp_layer_types(ModelConfig(config))
        config["mla_use_nope"] = True

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        pairs = zip(config.layer_types, _indexer_types(config), strict=True)
        yield Setting("layer_types", [kind if kind == _LINEAR else own for kind, own in pairs])


def _indexer_types(config: ModelConfig) -> list[str]:
    if "indexer_types" in config:
        return config.items("indexer_types", config.layers)
    if isinstance(pattern := config.get("index_topk_pattern"), str):
        config |= {"index_topk_pattern": ["full" if c == "F" else "shared" for c in pattern]}
    if pattern is not None:
        return config.items("index_topk_pattern", config.layers)
    period = config.count("index_topk_freq", 1, least=0) or 1
    offset = config.count("index_skip_topk_offset", 2, least=0)
    return ["shared" if max(n - offset + 1, 0) % period else "full" for n in range(config.layers)]


class _PooledKeys(Key):
    """The indexer picks whole pools of tokens."""

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        super().write(config, header)
        if self.value(config) == 1 or config.count("index_topk") % self.value(config):
            header.refuse(
                f"index_kpool in config.json is {self.value(config)}, but llama.cpp needs it to "
                "be above 1 and to divide index_topk"
            )


class Glm5Next(DraftingDecoder):
    name = "glm5-next"
    needs_newer_llama_cpp = True
    variants = (
        _WithoutTower(
            "glm5_next",
            ("Glm5NextForConditionalGeneration",),
            _DEFAULTS,
            mixtures.ROUTED_EXPERTS,
            text_model_type="glm5_next_text",
        ),
    )
    key_rules = (
        *(VocabularyAndHead(), LAYERS_AND_DRAFTS, CONTEXT, WIDTH, FEED_FORWARD, HEADS, RMS_EPSILON),
        ComputedKey("vocab_size", lambda config: config.vocabulary),
        *mixtures.KEYS,
        mixtures.Gating("sigmoid", is_assumed=True),
        mixtures.SwigluLimit(),
        _LayerTypes(),
        KdaHeads(),
        Key(QUERY_RANK, "q_lora_rank"),
        FixedSetting("qk_rope_head_dim", 0),
        LatentHeads(),
        *INDEXER,
        _PooledKeys("attention.indexer.kpool", "index_kpool"),
        ComputedKey("attention.indexer.kpool_select_tail", lambda config: True),
        FixedSetting("index_kpool_always_select_tail", True),  # or early tokens attend to nothing
        ComputedKey("attention.layer_norm_epsilon", lambda config: 1e-6),  # of the indexer's keys
        *hyper_connections.KEYS,
        SILU,
        FixedSetting("attention_bias", None, False),
        FixedSetting("is_causal", None, True),
        Pooling(),
    )
    quantizer_rules = QuantizerRules(
        never_quantized=(
            r"hc_|indexer\.(attn_q_b|attn_k|proj)|indexer_compressor_(gate|ape)"
            r"|(ssm_[fg]_[ab]|ssm_beta|attn_kv_a_mqa|attn_[kv]_b)\.weight"
        ),
        float32=r"hc_|indexer\.proj|indexer_compressor_",
        eight_bits=r"attn_q_[ab]|nextn\.eh_proj",
    )
    gguf_needs_head = True
    synonyms = {"self_attn.forget_gate": "self_attn", **hyper_connections.SYNONYMS}

    def complete(self, config: ModelConfig) -> ModelConfig:
        usual = [_INDEXED if number % 4 == 3 else _LINEAR for number in range(config.layers)]
        config |= {"layer_types": config.get("layer_types", usual), "sliding_window": None}
        return with_kda_settings(mixtures.with_leading_dense_layers(config, usual=3))

    def saved_name(self, name: str) -> str:
        is_of_tower = name.startswith("model.visual.")
        return name if is_of_tower else name.replace("model.", "model.language_model.", 1)

    def fillers(self) -> dict[str, Shape]:
        """What a tower without layers still has."""
        size = _STUB_WIDTH
        biased = {
            "patch_embed.proj": (size, 3, 2, 14, 14),
            "downsample": (size, size, 2, 2),
            "merger.post_projection_norm": (size,),
        }
        merger = {f"merger.{part}proj": (size, size) for part in ("", "gate_", "up_", "down_")}
        weights = biased | merger | {"post_layernorm": (size,)}
        shapes = {f"model.visual.{module}.weight": shape for module, shape in weights.items()}
        return shapes | {f"model.visual.{module}.bias": (size,) for module in biased}

    def layer_rules(self, layer: Layer) -> Rules:
        if not layer.draft:
            yield from hyper_connections.layer_rules(layer)
        yield layer.norm("input_layernorm", "attn_norm")
        if not layer.draft and self.config.layer_types[layer.number] == _LINEAR:
            yield from kda_rules(layer)
        else:
            yield from latent_attention(layer)
            if layer.draft or _indexer_types(self.config)[layer.number] != "shared":
                yield from self._indexer_rules(layer)
        yield layer.norm("post_attention_layernorm", "ffn_norm")
        yield from mixtures.dense_or_mixture(layer)

    def _indexer_rules(self, layer: Layer) -> Rules:
        config, module = self.config, "self_attn.indexer"
        heads, size = config.count("index_n_heads"), config.count("index_head_dim")
        rank, pool = config.count("q_lora_rank"), config.count("index_kpool")
        yield layer.weight(f"{module}.wq_b", "indexer.attn_q_b", (heads * size, rank))
        yield layer.weight(f"{module}.wk", "indexer.attn_k", (size, config.width))
        yield layer.norm(f"{module}.k_norm", "indexer.k_norm", size)
        yield layer.bias(f"{module}.k_norm", "indexer.k_norm", size, optional=False)
        yield layer.weight(f"{module}.weights_proj", "indexer.proj", (heads, config.width))
        for part, shape in (("gate", (size, config.width)), ("ape", (pool, size))):
            source = f"{module}.index_kpool_compress_{part}"
            yield layer.tensor(source, f"indexer_compressor_{part}.weight", shape)
