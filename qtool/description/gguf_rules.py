"""What llama.cpp's loader demands of a file, whatever its architecture."""

import re
from collections.abc import Iterator
from typing import Any

from qtool.description.layers import absent_layers
from qtool.description.reading import GgufDescription
from qtool.errors import Finding, listing
from qtool.models.gguf_names import EMBEDDING
from qtool.models.kinds import layer_of
from qtool.models.rules.header import HeaderReader

_REQUIRED = ("context_length", "embedding_length", "block_count")
#: The keys that have one number for all layers, or a list with one for each.
_PER_LAYER = (
    *("feed_forward_length", "attention.head_count", "attention.head_count_kv"),
    "expert_used_count",
)
#: The loader converts nothing: a count that is stored as int32 stops it.
_TYPES = {
    "uint32": (
        *_REQUIRED,
        *_PER_LAYER,
        *("expert_count", "expert_group_count", "expert_group_used_count", "nextn_predict_layers"),
        *("attention.key_length", "attention.value_length", "pooling_type"),
        *("rope.dimension_count", "rope.scaling.original_context_length"),
    ),
    "float32": (
        *("rope.freq_base", "rope.scaling.factor", "rope.scaling.attn_factor"),
        *("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"),
    ),
    "bool": ("attention.causal", "rope.scaling.finetuned"),
    "string": ("rope.scaling.type",),
}
_ROPE_SCALINGS = ("none", "linear", "yarn", "longrope")
#: What llama.cpp can put after a language model, to classify a text or to embed it.
EXTRA_HEAD = re.compile(r"(cls(\.output|\.norm)?|dense_[23])\.(weight|bias)")
#: It takes each of these by itself for most architectures, though no config has just some.
OPTIONAL_BIAS = re.compile(r"(blk\.\d+\.(attn_([qkv]|output)|ffn_(gate|up|down))|output)\.bias")
_NORM = re.compile(r"(blk\.\d+\.(attn|ffn)|output)_norm\.weight")
_LONGEST_NAME, _MOST_AXES, _MOST_LAYERS = 63, 4, 512


def key_faults(file: GgufDescription) -> Iterator[Finding]:
    for fault in _key_faults(file):
        yield Finding("settings", "error", f"{fault}, so llama.cpp cannot load the file")
    for key, value in file.keys.items():
        is_setting = key.startswith(f"{file.outline.architecture}.")
        if is_setting and value.type == "float32" and value.plain is None:  # as JSON has a NaN
            yield Finding("settings", "error", f"{key} is NaN")
    if "tokenizer.ggml.model" not in file.keys:
        message = "the key tokenizer.ggml.model is missing, so llama.cpp cannot load the file"
        yield Finding("tokenizer", "error", message)


def _key_faults(file: GgufDescription) -> Iterator[str]:
    if file.outline.architecture is None:
        yield "the key general.architecture is missing, or is not text"
        return
    header = file.header
    unreadable = [f"the key {header.full_name(k)} is missing" for k in _REQUIRED if k not in header]
    unreadable += _wrong_types(header)
    yield from unreadable
    if unreadable:
        return

    def stated(key: str) -> str:
        return f"{header.full_name(key)} is {header.get(key, 'missing')!s:.60}"

    layers = header.get("block_count")
    if not 0 < layers <= _MOST_LAYERS:
        yield f"{stated('block_count')}, and not from 1 to {_MOST_LAYERS}"
    for key in _PER_LAYER:
        if isinstance(counts := header.get(key), list) and len(counts) != layers:
            yield f"{header.full_name(key)} has {len(counts):,} numbers, for {layers:,} layers"
    if header.get("nextn_predict_layers", 0) > layers:
        yield f"{stated('nextn_predict_layers')}, but {stated('block_count')}"
    experts = header.get("expert_count", 0)
    used = max(_listed(header.get("expert_used_count", 0)), default=0)
    # Some converters give a dense model one expert, which the loader then takes for none.
    if (used > experts and used > 1) or (experts > 1 and not used):
        yield f"{stated('expert_used_count')}, but {stated('expert_count')}"
    if header.get("rope.scaling.type", "none") not in _ROPE_SCALINGS:
        yield f"{stated('rope.scaling.type')}, which is none of {', '.join(_ROPE_SCALINGS)}"


def _wrong_types(header: HeaderReader) -> Iterator[str]:
    for wanted, keys in _TYPES.items():
        for key in filter(header.__contains__, keys):
            name = header.full_name(key)
            accepted = (wanted, "uint32[]", "int32[]") if key in _PER_LAYER else (wanted,)
            if (found := header.keys[name].type) not in accepted:
                yield f"{name} is stored as {found}, and not as {wanted}"


def tensor_limit_faults(file: GgufDescription) -> Iterator[Finding]:
    """What ggml has no room for."""
    if long := [name for name in file.tensors if len(name.encode()) > _LONGEST_NAME]:
        yield _unloadable(f"{listing(long)}: a name has more than {_LONGEST_NAME} bytes")
    if deep := [name for name, tensor in file.tensors.items() if len(tensor.shape) > _MOST_AXES]:
        yield _unloadable(f"{listing(deep)}: a tensor has more than {_MOST_AXES} axes")


def type_faults(file: GgufDescription) -> Iterator[Finding]:
    norms = (tensor for name, tensor in file.tensors.items() if _NORM.fullmatch(name))
    if narrow := [tensor.name for tensor in norms if tensor.type != "float32"]:
        message = f"{listing(narrow)} is not F32, and llama.cpp aborts on any other norm"
        yield Finding("tensors", "error", message)


def tensor_faults(file: GgufDescription) -> Iterator[Finding]:
    """For a file whose keys are sound, of an architecture that has no rules of its own here."""
    header, outline = file.header, file.outline
    in_layers = {name: layer_of(name) or 0 for name in file.tensors if name.startswith("blk.")}
    if not in_layers or not outline.layers:
        return  # an encoder and a decoder, or a codec, which count their layers in other ways
    stated = f"{header.full_name('block_count')} is {outline.layers:,}"
    if beyond := [name for name, layer in in_layers.items() if layer >= outline.layers]:
        yield _unloadable(f"{stated}, which leaves no layer for {listing(beyond)}")

    # A file may do without its draft layers, or hold nothing but them.
    trunk = range(outline.layers - header.get("nextn_predict_layers", 0))
    present = set(in_layers.values())
    absent = [n for n in trunk if n not in present and not _is_empty_layer(header, n)]
    if absent and len(absent) < len(trunk):
        yield _unloadable(f"{stated}, but {absent_layers('blk', absent)}")

    embedding = file.tensors.get(EMBEDDING)
    if (
        embedding
        and embedding.shape[1:] != (outline.width,)
        and "embedding_length_out" not in header
    ):
        width = f"{header.full_name('embedding_length')} is {outline.width}"
        yield _unloadable(f"'{EMBEDDING}' has the shape {list(embedding.shape)}, but {width}")
    # Drafters for speculative decoding borrow the embedding of the model that they serve.
    is_drafter = any("target_" in key for key in file.keys) or len(absent) == len(trunk)
    if not embedding and not is_drafter:
        message = f"'{EMBEDDING}' is absent, without which nearly no architecture loads"
        yield Finding("tensors", "error", message)


def _is_empty_layer(header: HeaderReader, layer: int) -> bool:
    """Pruned models keep layers that have neither attention nor a feed-forward part."""
    counts = (header.get(key) for key in ("attention.head_count", "feed_forward_length"))
    return all(isinstance(each, list) and not each[layer] for each in counts)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _unloadable(fault: str) -> Finding:
    return Finding("tensors", "error", f"{fault}, so llama.cpp cannot load the file")
