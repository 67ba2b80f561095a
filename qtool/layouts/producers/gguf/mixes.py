"""What llama-quantize means by a type: which tensors it takes, and which get more bits."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from math import prod
from typing import Any, NamedTuple

from qtool.errors import QtoolError, suggest
from qtool.kernels.ggml import BLOCKS
from qtool.kernels.operands import Shape
from qtool.models.gguf_names import EMBEDDING, HEAD
from qtool.schemes.types import float_name


class Mix(NamedTuple):
    name: str
    type: str  # of most tensors
    number: int  # `general.file_type`


#: The first with each type is the one that the type's own name stands for.
_TABLE = (
    *(Mix("F32", "float32", 0), Mix("F16", "float16", 1), Mix("BF16", "bfloat16", 32)),
    *(Mix(t, t, n) for t, n in (("Q4_0", 2), ("Q4_1", 3), ("Q5_0", 8), ("Q5_1", 9), ("Q8_0", 7))),
    *(Mix("Q2_K", "Q2_K", 10), Mix("Q2_K_S", "Q2_K", 21)),
    *(Mix("Q3_K_M", "Q3_K", 12), Mix("Q3_K_S", "Q3_K", 11), Mix("Q3_K_L", "Q3_K", 13)),
    *(Mix("Q4_K_M", "Q4_K", 15), Mix("Q4_K_S", "Q4_K", 14)),
    *(Mix("Q5_K_M", "Q5_K", 17), Mix("Q5_K_S", "Q5_K", 16), Mix("Q6_K", "Q6_K", 18)),
    *(Mix("IQ4_NL", "IQ4_NL", 25), Mix("IQ4_XS", "IQ4_XS", 30)),
    *(Mix("MXFP4", "MXFP4", 38), Mix("MXFP4_MOE", "MXFP4", 38)),
)
BY_TYPE = {mix.type: mix for mix in reversed(_TABLE)}
MIXES = {mix.name: mix for mix in _TABLE} | BY_TYPE

#: For rows that are not whole blocks of 256.
_FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_FALLBACKS |= {"IQ4_XS": "IQ4_NL"}

#: Weights that are small or delicate, or that no matrix product reads.
_NEVER = re.compile(
    r"^(position_embd|token_types)\.weight$|^a\.(conv1d|gen\.wav\.quant)\."
    r"|(_norm|ffn_gate_inp|ffn_gate_tid2eid|engram_gate|shortconv\.conv|attn_rel_b)\.weight"
    r"|(conv2d_spatial|indexer\.[kq]_proj)\.weight"
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight"
    r"|altup|laurel|per_layer_model_proj|ssm_conv1d|conv_dw|a\.rvq\.codebook|mm\.a\.code_embd"
    r"|\.(position_embd|rel_pos|patch_embd|patch_merger)|sam\.(pos_embd|neck\.|net_)"
)
_VALUES = re.compile(r"attn_(v|qkv|kv_b)\.weight")
_LAYER = re.compile(r"blk\.(\d{1,9})\.")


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
    return prod(shape[:-1]) > 1 and name.endswith("weight") and not _NEVER.search(name)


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
        architecture = values.get("general.architecture")

        def count(key: str, default: int = 0) -> int:
            value = values.get(f"{architecture}.{key}", default)
            first = value[0] if isinstance(value, list) and value else value
            return first if isinstance(first, int) else default

        heads = count("attention.head_count")
        key_heads = count("attention.head_count_kv", heads)
        self.shares_keys = key_heads > 0 and heads // key_heads >= 4
        self.layers, self.experts = count("block_count"), count("expert_count")
        self.is_falcon = architecture == "falcon"
        self.is_70b = (architecture, self.layers) in (
            *((name, 80) for name in ("qwen2", "deci", "olmo")),
            ("jais2", 68),
        ) or ((architecture, self.layers) == ("llama", 80) and heads != key_heads)
        self.value_count = sum(bool(_VALUES.search(name)) for name in shapes)

    def types(self) -> dict[str, str]:
        """The type wanted for each tensor that is quantized at all, whatever its rows' length."""
        found, seen = {}, Counter[str]()
        for name in in_llama_order(self.shapes):
            if is_quantized_by_llama(name, self.shapes[name]):
                found[name] = self._type(name, seen) or self.mix.type
        return found

    def _type(self, name: str, seen: Counter[str]) -> str | None:
        mix, shape = self.mix, self.shapes[name]
        if float_name(mix.type):
            return None
        is_embedding = name in (EMBEDDING, f"per_layer_{EMBEDDING}")
        if name == HEAD or (is_embedding and HEAD not in self.shapes):
            wide = mix.name in ("Q8_0", "MXFP4_MOE") or self.is_falcon
            return "Q8_0" if wide or not fills_blocks(mix.type, shape) else "Q6_K"
        if mix.name == "MXFP4_MOE":
            return "MXFP4" if len(shape) > 2 and shape[-3] > 1 else "Q8_0"
        if _VALUES.search(name):
            seen["values"] += 1
            type = self._for_values(seen["values"] - 1) or mix.type
            type = "Q5_K" if self.is_70b and type in ("Q3_K", "Q4_K") else type
            return "Q8_0" if self.experts == 8 else type
        if "attn_k.weight" in name:
            return "Q8_0" if self.experts == 8 else None
        if "attn_output.weight" in name:
            return self._for_attention_output()
        if "ffn_down" in name:
            seen["down"] += 1
            return self._for_down(_layer(name) if self.experts > 1 else seen["down"] - 1)
        return None

    def _for_values(self, position: int) -> str | None:
        favoured = "Q6_K" if _is_favoured(position, self.value_count) else None
        return {
            "Q2_K": "Q4_K" if self.shares_keys else "Q3_K",
            "Q2_K_S": "Q4_K" if self.shares_keys else None,
            "Q3_K_M": "Q5_K" if position < 2 else "Q4_K",
            "Q3_K_L": "Q5_K",
            "Q4_K_S": "Q5_K" if position < 4 else None,
            **dict.fromkeys(("Q4_K_M", "Q5_K_M"), favoured),
            **dict.fromkeys(("IQ4_NL", "IQ4_XS"), "Q5_K" if self.shares_keys else None),
        }.get(self.mix.name)

    def _for_attention_output(self) -> str | None:
        if self.is_falcon:
            return "Q4_K" if self.mix.name == "Q3_K_L" else None
        if self.experts == 8:
            raised = ("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M", "IQ4_NL", "IQ4_XS")
            return "Q5_K" if self.mix.name in raised else None
        return {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(self.mix.name)

    def _for_down(self, layer: int) -> str | None:
        types = {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}
        if self.is_falcon:
            types = {"Q2_K": "Q3_K", "Q3_K_L": "Q4_K"}
        if _is_favoured(layer, self.layers):
            types |= {"Q3_K_M": "Q4_K", "Q5_K_M": "Q6_K"}
            types["Q4_K_M"] = "Q5_K" if self.is_falcon else "Q6_K"
        if layer < self.layers // 8:
            types |= {"Q2_K_S": "Q4_K"} | ({} if self.is_falcon else {"Q4_K_S": "Q5_K"})
            if self.calibrated:
                types |= {"Q4_0": "Q4_1", "Q5_0": "Q5_1"}
            else:
                types |= {"IQ4_NL": "Q5_K", "IQ4_XS": "Q5_K"}
        if layer < self.layers // 16:
            types |= {"Q3_K_M": "Q5_K", "Q4_K_M": "Q6_K"}
        return types.get(self.mix.name)
