"""The rules that llama-quantize has for single architectures, besides those for all."""

import re
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class QuantizerRules:
    #: A regular expression found in the names of matrices that are never quantized.
    never_quantized: str | None = None
    #: The same for those that get Q8_0 in every quantized mix.
    eight_bits: str | None = None
    #: The same for those that the converter stores as F32, since kernels need that or they are
    #: delicate. They must be among those that are never quantized.
    float32: str | None = None
    #: The number of layers by which llama.cpp knows the 70B model, whose values get more bits.
    layers_of_70b: int | None = None
    #: Whether a model with that many layers, but no grouped attention, is a 65B instead.
    has_65b: bool = False
    #: Whether the head gets more bits than usual, and attention's output and `ffn_down` fewer.
    like_falcon: bool = False

    def spares(self, name: str) -> bool:
        return bool(self.never_quantized and re.search(self.never_quantized, name))

    def keeps_float32(self, name: str) -> bool:
        return bool(self.float32 and re.search(self.float32, name))

    def keeps_eight_bits(self, name: str) -> bool:
        return bool(self.eight_bits and re.search(self.eight_bits, name))


_INKLING = QuantizerRules(never_quantized=r"(_conv|_clip|_res_query|attn_rel_bias)\.weight|\.loop_")

#: For architectures that qtool does not convert, but whose GGUF files it quantizes.
OTHER_ARCHITECTURES = {
    "deci": QuantizerRules(layers_of_70b=80),
    "falcon": QuantizerRules(like_falcon=True),
    "inkling2": _INKLING,
    "inkling2_loop": _INKLING,
    "jais2": QuantizerRules(layers_of_70b=68),
    "kimi-k31": QuantizerRules(never_quantized=r"indexer\.(attn_q_b|attn_k|proj)"),
    "limite": QuantizerRules(never_quantized=r"attn_(ve_)?gate\.weight|mudd_"),
    "metis16": QuantizerRules(
        never_quantized=r"^(depth_mem|cont)_|stream_embd|attn_pass_lora|ffn_exp_embd|hc_"
    ),
    "muse-spark": QuantizerRules(eight_bits=r"ffn_latent|attn_gate\.weight"),
    "olmo": QuantizerRules(layers_of_70b=80),
    "vllm-decision2": QuantizerRules(never_quantized=r"^decision\."),
    "xing4_0": QuantizerRules(never_quantized="hc_"),
    "zaya1": QuantizerRules(never_quantized="ffn_router_|cca_conv_grp"),
}
