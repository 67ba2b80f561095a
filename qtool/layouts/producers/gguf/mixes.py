"""What llama-quantize means by a type: which tensors it takes, and which get more bits.

A mix such as Q4_K_M has one type for most tensors, and rules that give other types to some. The
rules here are those of `src/llama-quant.cpp` in llama.cpp.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from math import prod
from typing import Any, NamedTuple

from qtool.errors import QtoolError, suggest
from qtool.kernels.ggml import BLOCKS
from qtool.kernels.operands import Shape
from qtool.models.gguf_names import EMBEDDING, HEAD
from qtool.models.identify import quantizer_rules_of
from qtool.schemes.types import float_name


class Mix(NamedTuple):
    name: str
    type: str  # of most tensors
    number: int  # `general.file_type`


#: The first with each type is the one that the type's own name stands for.
_TABLE = (
    Mix("F32", "float32", 0),
    Mix("F16", "float16", 1),
    Mix("BF16", "bfloat16", 32),
    Mix("Q4_0", "Q4_0", 2),
    Mix("Q4_1", "Q4_1", 3),
    Mix("Q5_0", "Q5_0", 8),
    Mix("Q5_1", "Q5_1", 9),
    Mix("Q8_0", "Q8_0", 7),
    Mix("Q2_K", "Q2_K", 10),
    Mix("Q2_K_S", "Q2_K", 21),
    Mix("Q3_K_M", "Q3_K", 12),
    Mix("Q3_K_S", "Q3_K", 11),
    Mix("Q3_K_L", "Q3_K", 13),
    Mix("Q4_K_M", "Q4_K", 15),
    Mix("Q4_K_S", "Q4_K", 14),
    Mix("Q5_K_M", "Q5_K", 17),
    Mix("Q5_K_S", "Q5_K", 16),
    Mix("Q6_K", "Q6_K", 18),
    Mix("IQ4_NL", "IQ4_NL", 25),
    Mix("IQ4_XS", "IQ4_XS", 30),
    Mix("MXFP4", "MXFP4", 38),
    Mix("MXFP4_MOE", "MXFP4", 38),
)
BY_TYPE = {mix.type: mix for mix in reversed(_TABLE)}
MIXES = {mix.name: mix for mix in _TABLE} | BY_TYPE

#: For rows that are not whole blocks of 256.
_FALLBACKS = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    "IQ4_XS": "IQ4_NL",
}

#: Matrices that are small or delicate, or that no matrix product reads, in any architecture.
_NEVER_QUANTIZED = re.compile(
    r"""
      ^(position_embd|token_types)\.weight$ | _norm\.weight | attn_rel_b\.weight
    | (ffn_gate_inp|ffn_gate_tid2eid|engram_gate)\.weight               # routers and gates
    | ssm_conv1d | conv_dw | (shortconv\.conv|conv2d_spatial)\.weight   # convolutions
    | indexer\.[kq]_proj\.weight                                        # sparse attention
    | altup | laurel | per_layer_model_proj                             # Gemma 3n and 4
    | time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight  # RWKV
    | \.(position_embd|rel_pos|patch_embd|patch_merger) | sam\.(pos_embd|neck\.|net_)  # vision
    | ^a\.(conv1d|gen\.wav\.quant)\. | a\.rvq\.codebook | mm\.a\.code_embd             # audio
    """,
    re.VERBOSE,
)
_LAYER = re.compile(r"blk\.(\d{1,9})\.")
_EXPERTS = re.compile(r"_(ch)?exps\.")


class _Use(Enum):
    """The uses of a matrix that the rules tell apart."""

    HEAD = auto()
    EMBEDDING = auto()
    VALUES = auto()  # alone, or fused with keys and queries
    KEYS = auto()
    ATTENTION_OUTPUT = auto()
    DOWN = auto()
    OTHER = auto()


def _use_of(name: str) -> _Use:
    if name == HEAD:
        return _Use.HEAD
    if name in (EMBEDDING, f"per_layer_{EMBEDDING}"):
        return _Use.EMBEDDING
    if re.search(r"attn_(v|qkv|qkv_gate|kv_b)\.weight", name):
        return _Use.VALUES
    if "attn_k.weight" in name:
        return _Use.KEYS
    if "attn_output.weight" in name:
        return _Use.ATTENTION_OUTPUT
    if "ffn_down" in name:
        return _Use.DOWN
    return _Use.OTHER


def mix_named(name: str) -> Mix:
    text = float_name(name) or str(name).strip().upper()
    if text in MIXES:
        return MIXES[text]
    if re.match(r"IQ[123]_|TQ[12]_|Q[12]_0", text):
        raise QtoolError(
            "unsupported",
            f"qtool reads {text} but does not write it; write a float GGUF file with `qtool "
            f"convert`, then run: llama-quantize --imatrix IMATRIX FLOAT.gguf OUT.gguf {text}",
        )
    names = [mix.name for mix in _TABLE]
    message = f"a GGUF file's type cannot be '{name}'{suggest(text, names)}"
    raise QtoolError("usage", f"{message}; choose from {', '.join(names)}")


def is_quantized_by_llama(name: str, shape: Shape) -> bool:
    """Whether llama-quantize takes a tensor, unless its architecture's own rules spare it."""
    return prod(shape[:-1]) > 1 and name.endswith("weight") and not _NEVER_QUANTIZED.search(name)


def fills_blocks(type: str, shape: Shape) -> bool:
    return type not in BLOCKS or (shape[-1] if shape else 1) % BLOCKS[type].values == 0


def fitted(type: str, shape: Shape) -> str:
    """The type, or what stands in for it where the rows do not fill its blocks."""
    choices = (type, _FALLBACKS.get(type, type), "float16")
    return next(choice for choice in choices if fills_blocks(choice, shape))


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
        match use:
            case _Use.VALUES | _Use.KEYS if self.has_eight_experts:
                return "Q8_0"
            case _Use.VALUES:
                type = self._for_values(position)
                return "Q5_K" if self.is_70b and type in ("Q3_K", "Q4_K") else type
            case _Use.ATTENTION_OUTPUT:
                return self._for_attention_output()
            case _Use.DOWN:
                # A mixture can have several of these in a layer, so there the name tells the layer.
                return self._for_down(_layer(name) if self.experts > 1 else position)
        return self.mix.type

    def _for_head(self, shape: Shape) -> str:
        if self.mix.name in ("Q8_0", "MXFP4_MOE") or self.rules.like_falcon:
            return "Q8_0"
        return "Q6_K" if fills_blocks(self.mix.type, shape) else "Q8_0"

    def _for_values(self, position: int) -> str:
        match self.mix.name:
            case "Q2_K" | "Q2_K_S" if self.shares_values:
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
            raised = dict.fromkeys(names, "Q5_K")
        else:
            raised = {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}
        return raised.get(self.mix.name, self.mix.type)

    def _for_down(self, layer: int) -> str:
        in_first_eighth, in_first_sixteenth = layer < self.layers // 8, layer < self.layers // 16
        is_favoured, like_falcon = _is_favoured(layer, self.layers), self.rules.like_falcon
        match self.mix.name:
            case "Q2_K":
                return "Q3_K"
            case "Q2_K_S" if in_first_eighth:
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
