"""Which tensors get more or fewer bits than most, in each of llama-quantize's mixes.

The rules are those of `src/llama-quant.cpp` in llama.cpp.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from typing import Any

from qtool.kernels.operands import Shape
from qtool.layouts.producers.gguf.mixes import Mix, fills_blocks, is_quantized_by_llama
from qtool.models.gguf_names import EMBEDDING, HEAD
from qtool.models.identify import quantizer_rules_of
from qtool.schemes.types import float_name

#: The mixes that have rules of their own, and the type of the few matrices that get more bits.
_UNDER_THREE_BITS = {
    **dict.fromkeys(("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS"), "Q2_K"),
    **dict.fromkeys(("IQ2_S", "IQ2_M"), "IQ3_S"),
}
_LAYER = re.compile(r"blk\.(\d{1,9})\.")
_EXPERTS = re.compile(r"_(ch)?exps\.")


class _Use(Enum):
    """The uses of a matrix that the rules tell apart."""

    HEAD = auto()
    EMBEDDING = auto()
    VALUES = auto()  # alone, or fused with keys and queries
    KEYS = auto()
    QUERIES = auto()
    ATTENTION_OUTPUT = auto()
    GATE = auto()
    UP = auto()
    DOWN = auto()
    OTHER = auto()


_USES = {
    "attn_k.weight": _Use.KEYS,
    "attn_q.weight": _Use.QUERIES,
    "attn_output.weight": _Use.ATTENTION_OUTPUT,
    "ffn_up": _Use.UP,
    "ffn_gate": _Use.GATE,
    "ffn_down": _Use.DOWN,
}


def _use_of(name: str) -> _Use:
    if name == HEAD:
        return _Use.HEAD
    if name in (EMBEDDING, f"per_layer_{EMBEDDING}"):
        return _Use.EMBEDDING
    if re.search(r"attn_(v|qkv|qkv_gate|kv_b)\.weight", name):
        return _Use.VALUES
    return next((use for part, use in _USES.items() if part in name), _Use.OTHER)


def in_llama_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (_layer(name), name))


def _layer(name: str) -> int:
    found = _LAYER.match(name)
    return int(found[1]) if found else -1


def _is_favoured(position: int, count: int) -> bool:
    """The first eighth of the layers, the last, and every third between."""
    eighth = count // 8
    return position < eighth or position >= 7 * count // 8 or (position - eighth) % 3 == 2


class Mixer:
    """One mix on one model, given its tensors' shapes and its header's values."""

    def __init__(
        self, mix: Mix, shapes: Mapping[str, Shape], values: Mapping[str, Any], calibrated: bool
    ) -> None:
        self.mix, self.shapes, self.calibrated = mix, shapes, calibrated
        architecture = str(values.get("general.architecture"))
        self.rules = quantizer_rules_of(architecture)

        def count(key: str, default: int = 0) -> int:
            """Where a key has a count for each layer, the first layer's decides."""
            value = values.get(f"{architecture}.{key}", default)
            first = value[0] if isinstance(value, list) and value else value
            return first if isinstance(first, int) else default

        heads = count("attention.head_count")
        key_heads = count("attention.head_count_kv", heads)
        self.layers = count("block_count")  # with draft layers
        self.experts = count("expert_count")
        self.value_matrices = sum(_use_of(name) is _Use.VALUES for name in shapes)
        # In each of these three cases attention is a small share of the file, so bits come cheap.
        self.shares_values = key_heads > 0 and heads // key_heads >= 4
        self.has_eight_experts = self.experts == 8
        self.is_70b = self.layers == self.rules.layers_of_70b and (
            heads != key_heads or not self.rules.has_65b
        )

    def types(self) -> dict[str, str]:
        """The type wanted for each tensor that is quantized at all, whatever its rows' length."""
        types, seen = {}, Counter[_Use]()
        for name in in_llama_order(self.shapes):
            if is_quantized_by_llama(name, self.shapes[name]) and not self.rules.spares(name):
                use = _use_of(name)
                types[name] = self._type(name, use, position=seen[use])
                seen[use] += 1
        return types

    def _type(self, name: str, use: _Use, position: int) -> str:
        """`position` counts the matrices of the same use that come before this one."""
        if float_name(self.mix.type):
            return self.mix.type
        if self.rules.keeps_eight_bits(name):
            return "Q8_0"
        if use is _Use.HEAD or (use is _Use.EMBEDDING and HEAD not in self.shapes):
            return self._for_head(self.shapes[name])
        if self.mix.name == "MXFP4_MOE":
            return "MXFP4" if _EXPERTS.search(name) else "Q8_0"
        if self.mix.name in _UNDER_THREE_BITS:
            return self._under_three_bits(use, position)
        # A mixture can have several matrices of one use in a layer, so there the name tells which.
        layer = _layer(name) if self.experts > 1 else position
        match use:
            case _Use.VALUES | _Use.KEYS if self.has_eight_experts:
                return "Q8_0"
            case _Use.VALUES:
                type = self._for_values(position)
                return "Q5_K" if self.is_70b and type in ("Q3_K", "Q4_K") else type
            case _Use.ATTENTION_OUTPUT:
                return self._for_attention_output()
            case _Use.DOWN:
                return self._for_down(layer)
        match self.mix.name, use:
            case "IQ3_XXS", _Use.EMBEDDING:
                return "IQ3_S"
            case "IQ3_XXS", _Use.QUERIES | _Use.KEYS:
                return "IQ2_S"
            case "IQ3_XS", _Use.QUERIES | _Use.KEYS:
                return "IQ3_XXS"
            case "IQ3_XS", _Use.GATE | _Use.UP if self.layers // 8 <= layer < 7 * self.layers // 8:
                return "IQ3_XXS"
        return self.mix.type

    def _under_three_bits(self, use: _Use, position: int) -> str:
        raised = _UNDER_THREE_BITS[self.mix.name]
        match use:
            case _Use.VALUES if self.shares_values or self.experts >= 4:
                return "Q4_K"
            case _Use.EMBEDDING | _Use.VALUES:
                return raised
            case _Use.KEYS if self.has_eight_experts:
                return "Q4_K"
            case _Use.DOWN if position < self.layers // 8:
                return raised
            case _Use.ATTENTION_OUTPUT if self.has_eight_experts:
                return "Q5_K"
            case _Use.ATTENTION_OUTPUT if self.mix.name in ("IQ1_S", "IQ1_M"):
                return "IQ2_XXS"
            case _Use.ATTENTION_OUTPUT if raised == "IQ3_S":
                return raised
        return self.mix.type

    def _for_head(self, shape: Shape) -> str:
        if self.mix.name in ("Q8_0", "MXFP4_MOE") or self.rules.like_falcon:
            return "Q8_0"
        if not fills_blocks(self.mix.type, shape):
            return "Q8_0"
        return "Q5_K" if self.mix.name in (*_UNDER_THREE_BITS, "IQ3_XXS") else "Q6_K"

    def _for_values(self, position: int) -> str:
        match self.mix.name:
            case "Q2_K" | "Q2_K_S" | "IQ3_XXS" | "IQ3_XS" | "IQ3_S" if self.shares_values:
                return "Q4_K"
            case "IQ3_XXS" if not self.calibrated:
                return "IQ3_S"
            case "IQ3_M":
                return "Q4_K"
            case "Q2_K":
                return "Q3_K"
            case "Q3_K_M":
                return "Q5_K" if position < 2 else "Q4_K"
            case "Q3_K_L":
                return "Q5_K"
            case "IQ4_NL" | "IQ4_XS" if self.shares_values:
                return "Q5_K"
            case "Q4_K_S" if position < 4:
                return "Q5_K"
            case "Q4_K_M" | "Q5_K_M" if _is_favoured(position, self.value_matrices):
                return "Q6_K"
        return self.mix.type

    def _for_attention_output(self) -> str:
        if self.rules.like_falcon:
            raised = {"Q3_K_L": "Q4_K"}
        elif self.has_eight_experts:
            names = ("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M", "IQ4_NL", "IQ4_XS")
            raised = dict.fromkeys((*names, "IQ3_XXS", "IQ3_XS", "IQ3_S", "IQ3_M"), "Q5_K")
        else:
            raised = {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}
            raised |= {"IQ3_XXS": "IQ3_S", "IQ3_M": "Q4_K"}
        return raised.get(self.mix.name, self.mix.type)

    def _for_down(self, layer: int) -> str:
        in_first_eighth, in_first_sixteenth = layer < self.layers // 8, layer < self.layers // 16
        is_favoured, like_falcon = _is_favoured(layer, self.layers), self.rules.like_falcon
        match self.mix.name:
            case "Q2_K":
                return "Q3_K"
            case "Q2_K_S" if in_first_eighth:
                return "Q4_K"
            case "IQ3_XXS" if not self.calibrated:
                return "Q4_K" if in_first_eighth else "Q3_K"
            case "IQ3_M" if in_first_eighth or (self.has_eight_experts and is_favoured):
                return "Q4_K"
            case "Q3_K_M" if in_first_sixteenth:
                return "Q5_K"
            case "Q3_K_M" if is_favoured or not like_falcon:
                return "Q4_K"
            case "Q3_K_L":
                return "Q4_K" if like_falcon else "Q5_K"
            case "Q4_K_S" if in_first_eighth and not like_falcon:
                return "Q5_K"
            case "Q4_K_M" if is_favoured:
                return "Q5_K" if like_falcon and not in_first_sixteenth else "Q6_K"
            case "Q5_K_M" if is_favoured:
                return "Q6_K"
            case "IQ4_NL" | "IQ4_XS" if in_first_eighth and not self.calibrated:
                return "Q5_K"
            case "Q4_0" if in_first_eighth and self.calibrated:
                return "Q4_1"
            case "Q5_0" if in_first_eighth and self.calibrated:
                return "Q5_1"
        return self.mix.type
