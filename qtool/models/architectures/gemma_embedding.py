"""EmbeddingGemma: Gemma 3 with attention in both directions, and dense layers after its pooling."""

from qtool.models.architectures.gemma import GEMMA3_DEFAULTS, Gemma3
from qtool.models.rules.architecture import Rules, Variant
from qtool.models.rules.attention import HeadSize, PeriodicWindow
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.decoder import DECODER, GELUS, Pooling
from qtool.models.rules.dense_layers import DenseLayers
from qtool.models.rules.encoder import BIDIRECTIONAL
from qtool.models.rules.keys import FixedSetting, FoldedSetting
from qtool.models.rules.rope import Rope, SlidingRope
from qtool.models.rules.tensors import tensor


class GemmaEmbedding(Gemma3):
    name = "gemma-embedding"
    variants = (Variant("gemma3_text", ("Gemma3TextModel",), GEMMA3_DEFAULTS),)
    layers_of_27b = 0  # Here llama.cpp always scales the queries by the size of a head.
    key_rules = (
        *DECODER,
        HeadSize(),
        Rope(by_layer_type=True),
        PeriodicWindow(period=6, window=512),
        SlidingRope(),
        FoldedSetting("query_pre_attn_scalar", lambda config: config.head_dim),
        FixedSetting("attn_logit_softcapping", None),
        FixedSetting("use_bidirectional_attention", True),
        FixedSetting("hidden_activation", *GELUS),
        FixedSetting("attention_bias", None, False),
        BIDIRECTIONAL,
        Pooling(),
        DenseLayers(),
    )

    @classmethod
    def accepts(cls, config: ModelConfig) -> bool:
        return bool(config.get("use_bidirectional_attention"))

    def saved_name(self, name: str) -> str:
        return name.removeprefix(f"{self.root}.")

    def tensor_rules(self) -> Rules:
        yield from super().tensor_rules()
        for layer in self.config.items("dense_layers"):
            shape = (layer.outputs, layer.inputs)
            yield tensor(self.standard_name(layer.weight), layer.weight, shape)
