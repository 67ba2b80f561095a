"""The names and row order that a GGUF file's tensors had in their Hugging Face original."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from qtool.arrays import Array, Gathered, Generated, crop, reshape
from qtool.arrays.boxes import replace_axis, whole
from qtool.errors import Finding, QtoolError, blame, counted, listing
from qtool.formats.base import Contents, require_count
from qtool.formats.gguf import Header
from qtool.kernels.operands import Data
from qtool.schemes.ggml import Blocks
from qtool.schemes.tensor import Tensor


class Family(NamedTuple):
    """What llama.cpp's converter does to one architecture."""

    #: From its name for each module of a layer to the original. `{}` is an expert's number.
    modules: dict[str, str]
    #: Whether it interleaves the two halves of each query and key head, for its rotary kernels.
    interleaves: bool = False


_DENSE = {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
_MIXTRAL = {
    "ffn_gate_inp": "block_sparse_moe.gate",
    "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
    "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
    "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
}
_QWEN_EXPERTS = {
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down")},
}

#: By `general.architecture`. Mistral and Mixtral are converted as `llama`.
FAMILIES = {
    "llama": Family(_DENSE | _MIXTRAL, interleaves=True),
    "qwen2": Family(_DENSE),
    "qwen3": Family(_DENSE),
    "qwen3moe": Family(_DENSE | _QWEN_EXPERTS),
}

_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
_ORIGINAL_EMBEDDING, _ORIGINAL_HEAD = "model.embed_tokens.weight", "lm_head.weight"
_ORIGINAL_NORM = "model.norm.weight"
_OUTSIDE_LAYERS = {
    _EMBEDDING: _ORIGINAL_EMBEDDING,
    _HEAD: _ORIGINAL_HEAD,
    "output_norm.weight": _ORIGINAL_NORM,
}
_IN_LAYER = re.compile(r"blk\.(\d+)\.(\w+)\.(weight|bias)")
#: Tables of rotary frequencies, which follow from the config and are stored by one side only.
_ROTARY = re.compile(r"rope_(freqs|factors_long|factors_short)\.weight|.*\.rotary_emb\.inv_freq")

Paired = tuple[dict[str, Tensor], list[Finding]]


def undo(
    own: Contents | None,
    tensors: dict[str, Tensor],
    other: Contents | None,
    others: dict[str, Tensor],
) -> Paired:
    if (own and other) or not tensors.keys().isdisjoint(others):
        return tensors, []
    if own:
        with blame(own.file.label):
            return _as_original(own, tensors, others)
    return _as_converted(other, tensors) if other and _family(other) else (tensors, [])


def _family(file: Contents) -> Family | None:
    return FAMILIES.get(file.facts.values.get("general.architecture"))


def _as_original(file: Contents, tensors: dict[str, Tensor], others: dict[str, Tensor]) -> Paired:
    architecture, family = file.facts.values.get("general.architecture"), _family(file)
    if family is None:
        message = (
            f"{file.file.label}: the architecture '{architecture or ''}' is not known, so its "
            f"tensors keep llama.cpp's names and row order; qtool knows {', '.join(FAMILIES)}; "
            "for others, pair the names with --rename"
        )
        alone = len(tensors) == len(others) == 1
        return tensors, [] if alone else [Finding("unknown_architecture", "warning", message)]
    kept, done = _without_rotary(tensors)
    paired: dict[str, Tensor] = {}
    for name, tensor in kept.items():
        for original, part in _originals(name, tensor, family, file.facts):
            paired[name if original in paired or original in kept else original] = part
    if _HEAD not in file.arrays and _ORIGINAL_HEAD in others and _EMBEDDING in tensors:
        paired[_ORIGINAL_HEAD] = tensors[_EMBEDDING]
        done.append(f"compared '{_EMBEDDING}' with '{_ORIGINAL_HEAD}' too, as it is also the head")
    if paired.keys().isdisjoint(others):
        return tensors, []
    rows = " and its order of query and key rows" if family.interleaves else ""
    done.insert(0, f"undid llama.cpp's renaming{rows} ({architecture})")
    return paired, [Finding("renamed", "note", f"{file.file.label}: {'; '.join(done)}")]


def _as_converted(gguf: Contents, tensors: dict[str, Tensor]) -> Paired:
    """The original, less what the converter drops, and with a tied head if it wrote one."""
    paired, done = _without_rotary(tensors)
    is_tied = {
        _ORIGINAL_EMBEDDING,
        _ORIGINAL_NORM,
    } <= tensors.keys() and _ORIGINAL_HEAD not in tensors
    if is_tied and _HEAD in gguf.arrays:
        paired[_ORIGINAL_HEAD] = tensors[_ORIGINAL_EMBEDDING]
        done.append(f"compared '{_ORIGINAL_EMBEDDING}' with '{_HEAD}' too, as it is also the head")
    return paired, [Finding("renamed", "note", message) for message in done]


def _without_rotary(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
    kept = {name: tensor for name, tensor in tensors.items() if not _ROTARY.fullmatch(name)}
    tables = [name for name in tensors if name not in kept]
    return kept, [f"left out the rotary frequencies {listing(tables)}"] if tables else []


def _originals(
    name: str, tensor: Tensor, family: Family, header: Header
) -> Iterator[tuple[str, Tensor]]:
    """The tensor as the original has it; or each expert, where they are stacked."""
    match = _IN_LAYER.fullmatch(name)
    if not match or match[2] not in family.modules:
        yield _OUTSIDE_LAYERS.get(name, name), tensor
        return
    layer, module, kind = match.groups()
    original = f"model.layers.{layer}.{family.modules[module]}.{kind}"
    if "{}" in original:
        if tensor.problem or len(tensor.shape) != 3:
            yield name, tensor
            return
        require_count(tensor.shape[0])
        for expert in range(tensor.shape[0]):
            yield original.format(expert), _expert(tensor, expert)
    elif family.interleaves and module in ("attn_q", "attn_k") and not tensor.problem:
        yield original, _deinterleaved(tensor, _heads(header, module))
    else:
        yield original, tensor


def _heads(header: Header, module: str) -> int:
    key = f"{header.values['general.architecture']}.attention.head_count"
    queries = header.count(key)
    return queries if module == "attn_q" else header.count(f"{key}_kv", queries)


def _deinterleaved(tensor: Tensor, heads: int) -> Tensor:
    """Row `i` of a head's first half went to `2i`, and of its second half to `2i + 1`."""
    rows = tensor.shape[0] if tensor.shape else 0
    if not heads or not rows or rows % (2 * heads):
        raise QtoolError(
            "damaged",
            f"the header gives {counted(heads, 'head')} for the {rows} rows of '{tensor.name}', "
            "so llama.cpp's order of those rows cannot be undone",
        )
    index = Generated((rows,), "int64", partial(_interleaved_row, rows // heads // 2))
    return _with_rows(tensor, lambda data: Gathered(data, 0, index))


def _interleaved_row(half: int, row: Data) -> Data:
    return np.asarray(row - row % (2 * half) + row % half * 2 + row // half % 2)


def _expert(tensor: Tensor, number: int) -> Tensor:
    def pick(data: Array) -> Array:
        one = crop(data, replace_axis(whole(data.shape), 0, number, number + 1))
        return reshape(one, data.shape[1:])

    expert = _with_rows(tensor, pick)
    return replace(
        expert,
        name=f"{tensor.name}[{number}]",
        block_shape=tensor.block_shape and tensor.block_shape[1:],
        stored={name: pick(array) for name, array in tensor.stored.items()},
    )


def _with_rows(tensor: Tensor, choose: Callable[[Array], Array]) -> Tensor:
    """Whole rows are chosen while they are still blocks, which are smaller than their values."""
    data = tensor.data
    if isinstance(data, Blocks) and len(data.shape) > 1:
        return replace(tensor, data=Blocks(choose(data.data), data.type))
    return replace(tensor, data=choose(data))
