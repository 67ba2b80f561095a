"""Liquid's LFM3: LFM2 with sliding windows, gated attention, and norms after each part."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qtool.errors import Finding
from qtool.jsontext import Json
from qtool.models.architectures.lfm2 import (
    CONVOLUTION,
    LFM_DEFAULTS,
    LFM_KEYS,
    LfmDecoder,
    with_factor,
)
from qtool.models.rules.architecture import KeyRules, Rules, Variant
from qtool.models.rules.attention import WINDOW, WINDOW_PATTERN, HeadSize, window_settings
from qtool.models.rules.config import FULL, SLIDING, ModelConfig
from qtool.models.rules.decoder import Layer
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import (
    ComputedKey,
    FixedSetting,
    FoldedSetting,
    Key,
    KeyRule,
    Setting,
    TensorSwitch,
    are_alike,
)
from qtool.models.rules.recurrent import (
    checked_layer_types,
)
from qtool.models.rules.rope import FREQUENCY_TABLE, Rope, SlidingRope
from qtool.models.rules.rotary import Rotary
from qtool.models.rules.tensors import ZeroTensor

_LFM3 = LFM_DEFAULTS | {
    "vocab_size": 128000,
    "intermediate_size": 7680,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "conv_L_cache": 7,
    "sliding_window": 256,
    "use_sandwich_norm": True,
    "use_attention_gate": True,
}
_LFM3_ROPES = {
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
}


class _ListedWindow(KeyRule):
    """A list says which layers have the sliding window. llama.cpp insists that some do."""

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        header.put(WINDOW_PATTERN, [kind == SLIDING for kind in config.layer_types])
        header.put(WINDOW, config.count("sliding_window", config.context))
        if SLIDING not in config.layer_types:
            header.refuse(f"layer_types in config.json has no {SLIDING}, which llama.cpp needs")

    def read(self, header: HeaderReader, config: Json) -> None:
        kinds, pattern = config["layer_types"], header.get(WINDOW_PATTERN)
        Key(WINDOW, "sliding_window").read(header, config)
        if not isinstance(pattern, list) or not any(pattern):
            header.reject(f"{header.full_name(WINDOW_PATTERN)} must list some sliding layers")
            return
        for number, slides in enumerate(pattern[: len(kinds)]):
            if slides and kinds[number] == FULL:
                kinds[number] = SLIDING

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        return window_settings(config, context)


@dataclass(frozen=True)
class _TabledRope(Rope):
    """llama.cpp insists on a table of frequencies, if any layer has full attention."""

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        if FULL in config.layer_types:
            super().write(config, header)
            header.tables.setdefault(FREQUENCY_TABLE, np.ones(config.head_dim // 2, np.float32))

    def read_scaling(self, header: HeaderReader, plain: Rotary) -> Rotary:
        """Name the rope as the published models do, if the table only stops some pairs."""
        rotary = super().read_scaling(header, plain)
        share = 2 * int(np.sum(rotary.divisors() == 1)) / plain.dims
        stopped = plain.but(rope_type="proportional", partial_rotary_factor=share)
        is_same = share and are_alike(stopped.frequencies(), rotary.frequencies())
        return stopped if is_same and rotary.magnitude == 1 else rotary

    def verify(self, header: HeaderReader, config: ModelConfig) -> None:
        if FULL in config.layer_types and FREQUENCY_TABLE not in header.tensors:
            header.reject(f"the tensor '{FREQUENCY_TABLE}' is missing")


class Lfm3(LfmDecoder):
    name = "lfm3"
    needs_newer_llama_cpp = True
    variants = (
        Variant("lfm3", ("Lfm3ForCausalLM",), _LFM3),
        Variant("lfm3_vl", ("Lfm3VlForConditionalGeneration",), _LFM3, text_model_type="lfm3"),
    )
    key_rules: KeyRules = (
        *LFM_KEYS,
        HeadSize(),
        _ListedWindow(),
        _TabledRope(by_layer_type=True, reads_table=True),
        SlidingRope(),
        ComputedKey("rope.dimension_count", lambda config: config.head_dim),
        FixedSetting("attention_bias", False, None),
        TensorSwitch("use_sandwich_norm", "blk.0.post_attention_norm.weight"),
        FoldedSetting("use_attention_gate", lambda config: True),
    )
    final_norm = ("embedding_norm", "output_norm")
    synonyms = {"self_attn.gate_proj": "self_attn.g_proj"}

    def complete(self, config: ModelConfig) -> ModelConfig:
        if "layer_types" not in config:
            period = (SLIDING, CONVOLUTION, FULL, CONVOLUTION)
            kinds = [period[number % 4] for number in range(1, config.layers)]
            config |= {"layer_types": [CONVOLUTION, *kinds]}
        config |= {
            "layer_types": checked_layer_types(config, CONVOLUTION, FULL, SLIDING),
            "rope_parameters": config.get("rope_parameters", _LFM3_ROPES),
            "norm_eps": config.get("rms_norm_eps", config.get("norm_eps")),
        }
        return self._with_first_releases_rope(super().complete(config))

    def _with_first_releases_rope(self, config: ModelConfig) -> ModelConfig:
        """The first releases have code of their own, and call the proportional rope default."""
        ropes, full = config.part("rope_parameters"), config.part(f"rope_parameters.{FULL}")
        is_partial = full.get("partial_rotary_factor") not in (None, 1)
        if "auto_map" not in config or full.get("rope_type") != "default" or not is_partial:
            return config
        message = (
            "the rope follows partial_rotary_factor, as the published model does; transformers' "
            "own LFM3 does so only if rope_type in config.json is 'proportional'"
        )
        self.findings.append(Finding("settings", "note", message))
        return config | {"rope_parameters": ropes | {FULL: full | {"rope_type": "proportional"}}}

    def saved_name(self, name: str) -> str:
        return name.replace(".self_attn.g_proj.", ".self_attn.gate_proj.")

    def layer_rules(self, layer: Layer) -> Rules:
        yield from super().layer_rules(layer)
        if self.config.get("use_sandwich_norm"):
            yield layer.norm("post_operator_norm", "post_attention_norm")
            yield layer.norm("post_ffn_norm", "post_ffw_norm")

    def attention_rules(self, layer: Layer) -> Rules:
        shape = (self.config.heads, self.config.width)
        if self.config.get("use_attention_gate"):
            yield from layer.attention()
            yield layer.weight("self_attn.g_proj", "attn_gate", shape)
        else:  # llama.cpp always has the gate. One of zeros halves the output, so that is doubled.
            yield from with_factor(layer.attention(), layer.target("attn_output.weight"), 2)
            yield ZeroTensor(layer.target("attn_gate.weight"), shape)
        yield from layer.head_norms()
