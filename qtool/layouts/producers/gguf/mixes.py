"""What llama-quantize means by a type: the table of mixes, and the tensors that they take.

A mix such as Q4_K_M has one type for most tensors. The rules in `mixer` give other types to some.
"""

import re
from math import prod
from typing import NamedTuple

from qtool.errors import QtoolError, suggest
from qtool.kernels.codebook_structs import CODEBOOK_STRUCTS
from qtool.kernels.ggml import BLOCKS
from qtool.kernels.operands import Shape
from qtool.models.gguf_names import EMBEDDING, HEAD
from qtool.schemes.types import float_name


class Mix(NamedTuple):
    name: str
    type: str  # of most tensors
    number: int  # `general.file_type`


#: The first with each type is the one that the type stands for, unless a mix has its very name.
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
    Mix("IQ1_S", "IQ1_S", 24),
    Mix("IQ1_M", "IQ1_M", 31),
    Mix("IQ2_XXS", "IQ2_XXS", 19),
    Mix("IQ2_XS", "IQ2_XS", 20),
    Mix("IQ2_S", "IQ2_XS", 28),
    Mix("IQ2_M", "IQ2_S", 29),
    Mix("IQ3_XXS", "IQ3_XXS", 23),
    Mix("IQ3_S", "IQ3_S", 26),
    Mix("IQ3_XS", "IQ3_S", 22),
    Mix("IQ3_M", "IQ3_S", 27),
    Mix("IQ4_NL", "IQ4_NL", 25),
    Mix("IQ4_XS", "IQ4_XS", 30),
    Mix("MXFP4", "MXFP4", 38),
    Mix("MXFP4_MOE", "MXFP4", 38),
)
BY_TYPE = {mix.type: mix for mix in reversed(_TABLE)}
MIXES = BY_TYPE | {mix.name: mix for mix in _TABLE}

#: Types that are too coarse to make without statistics, but for embeddings and heads.
_NEED_STATISTICS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS")


#: For rows that are not whole blocks of 256.
_FALLBACKS = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    **dict.fromkeys((*CODEBOOK_STRUCTS, "IQ4_XS"), "IQ4_NL"),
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
#: It is never quantized, but is only multiplied with, so 16 bits will do.
_PLAIN_PRODUCT = "per_layer_model_proj.weight"


def mix_named(name: str) -> Mix:
    text = float_name(name) or str(name).strip().upper()
    if text in MIXES:
        return MIXES[text]
    if re.match(r"TQ[12]_|Q[12]_0", text):
        raise QtoolError(
            "unsupported",
            f"qtool reads {text} but does not write it; write a float GGUF file with `qtool "
            f"convert`, then run: llama-quantize FLOAT.gguf OUT.gguf {text}",
        )
    names = [mix.name for mix in _TABLE]
    message = f"a GGUF file's type cannot be '{name}'{suggest(text, names)}"
    raise QtoolError("usage", f"{message}; choose from {', '.join(names)}")


def is_quantized_by_llama(name: str, shape: Shape) -> bool:
    """Whether llama-quantize takes a tensor, unless its architecture's own rules spare it."""
    return prod(shape[:-1]) > 1 and name.endswith("weight") and not _NEVER_QUANTIZED.search(name)


def needs_statistics(name: str, type: str | None) -> bool:
    """Whether llama-quantize would refuse to give a tensor this type without an imatrix."""
    return type in _NEED_STATISTICS and name not in (HEAD, EMBEDDING, f"per_layer_{EMBEDDING}")


def needs_float32(name: str, shape: Shape) -> bool:
    """Most of what llama-quantize leaves alone, llama.cpp's kernels take only as F32."""
    return not is_quantized_by_llama(name, shape) and name != _PLAIN_PRODUCT


def fills_blocks(type: str, shape: Shape) -> bool:
    return type not in BLOCKS or (shape[-1] if shape else 1) % BLOCKS[type].values == 0


def fitted(type: str, shape: Shape) -> str:
    """The type, or what stands in for it where the rows do not fill its blocks."""
    choices = (type, _FALLBACKS.get(type, type), "float16")
    return next(choice for choice in choices if fills_blocks(choice, shape))
