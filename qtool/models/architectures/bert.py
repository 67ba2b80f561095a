"""BERT as an embedder, and the RoBERTas, which differ only in how they number positions."""

import re

from qtool.jsontext import Json
from qtool.kernels.operands import Shape
from qtool.models.rules.architecture import Rules, Variant
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.decoder import GELUS, SIZES, UNGROUPED_HEADS, Layer, Pooling
from qtool.models.rules.encoder import BIDIRECTIONAL, TextEncoder
from qtool.models.rules.header import HeaderReader
from qtool.models.rules.keys import FixedSetting, IgnoredKeys, Key, KeyRule
from qtool.models.rules.steps import DropRows
from qtool.models.rules.tensors import bias, weight

_BERT: Json = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu",
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
    "tie_word_embeddings": True,
}
_ROBERTA = _BERT | {"pad_token_id": 1}


class _TokenTypes(KeyRule):
    """Their number is a key of the tokenizer's."""

    def read(self, header: HeaderReader, config: Json) -> None:
        if count := header.keys.get("tokenizer.ggml.token_type_count"):
            config["type_vocab_size"] = count.plain
        else:
            header.reject("the key tokenizer.ggml.token_type_count is missing")


class Bert(TextEncoder):
    name = "bert"
    variants = (
        Variant("bert", ("BertModel", "BertForMaskedLM", "BertForPreTraining"), _BERT),
        Variant("xlm-roberta", ("XLMRobertaModel", "XLMRobertaForMaskedLM"), _ROBERTA),
        Variant("camembert", ("CamembertModel", "CamembertForMaskedLM"), _ROBERTA),
        Variant("roberta", ("RobertaModel", "RobertaForMaskedLM"), _ROBERTA),
    )
    key_rules = (
        *SIZES,
        Key("attention.layer_norm_epsilon", "layer_norm_eps", float),
        UNGROUPED_HEADS,
        BIDIRECTIONAL,
        _TokenTypes(),
        FixedSetting("hidden_act", "gelu", *GELUS),
        FixedSetting("is_decoder", None, False),
        FixedSetting("position_embedding_type", None, "absolute"),
        IgnoredKeys("rope.freq_base"),
        Pooling(),
    )
    root = "bert"
    embedding_module = "bert.embeddings.word_embeddings"
    synonyms = {"gamma": "weight", "beta": "bias"}
    training_heads = re.compile(r"lm_head\.|bert\.(cls|pooler)\.")

    @classmethod
    def standard_name(cls, name: str) -> str:
        return super().standard_name(name).replace("bert.roberta.", "bert.", 1)

    def complete(self, config: ModelConfig) -> ModelConfig:
        """RoBERTa's first position is the one after the number of its padding token."""
        if "unused_positions" in config:
            return config
        is_bert = config.get("model_type") == "bert"
        unused = 0 if is_bert else config.count("pad_token_id", least=0) + 1
        context = config.count("max_position_embeddings", least=unused + 1) - unused
        derived = {"unused_positions": unused, "max_position_embeddings": context}
        return config | derived | {"head_dim": None}

    def tensor_rules(self) -> Rules:
        config, width = self.config, self.config.width
        unused = config.get("unused_positions")
        yield self.embedding_rule()
        yield weight(
            "bert.embeddings.position_embeddings",
            "position_embd",
            (unused + config.context, width),
            *([DropRows(unused)] if unused else []),
        )
        types = config.count("type_vocab_size")
        yield weight("bert.embeddings.token_type_embeddings", "token_types", (types, width))
        yield weight("bert.embeddings.LayerNorm", "token_embd_norm", (width,))
        yield bias("bert.embeddings.LayerNorm", "token_embd_norm", width, optional=False)
        for number in range(config.layers):
            yield from self.layer_rules(Layer(self, number, f"bert.encoder.layer.{number}"))

    def layer_rules(self, layer: Layer) -> Rules:
        width, inner = self.config.width, self.config.count("intermediate_size")

        def norm(module: str, target: str) -> Rules:
            yield layer.norm(module, target)
            yield layer.bias(module, target, width, optional=False)

        for part in ("query", "key", "value"):
            module, target = f"attention.self.{part}", f"attn_{part[0]}"
            yield from layer.linear(module, target, (width, width), bias=True)
        yield from layer.linear("attention.output.dense", "attn_output", (width, width), bias=True)
        yield from norm("attention.output.LayerNorm", "attn_output_norm")
        yield from layer.linear("intermediate.dense", "ffn_up", (inner, width), bias=True)
        yield from layer.linear("output.dense", "ffn_down", (width, inner), bias=True)
        yield from norm("output.LayerNorm", "layer_output_norm")

    def fillers(self) -> dict[str, Shape]:
        width = self.config.width
        return {"bert.pooler.dense.weight": (width, width), "bert.pooler.dense.bias": (width,)}
