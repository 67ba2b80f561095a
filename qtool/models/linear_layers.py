"""Which tensors are the weights of linear layers, as far as names, shapes and a config tell.

Files do not record the classes of modules, and loaders take codes only for linear layers. Leaving
a linear layer float costs a few bytes, whereas quantizing anything else breaks the model.
"""

import re
from collections.abc import Iterable, Mapping

from qtool.jsontext import Json
from qtool.models.config import values_of
from qtool.models.roles import EMBEDDINGS, TIED_HEADS, Role, is_expert, module_of, role_of
from qtool.schemes.tensor import Tensor

_NUMBERED = re.compile(r"(^|[._])\d+(\.|$)")
#: GPT-2 stores these as `[inputs, outputs]`. Later models kept the names for true linear layers.
_CONV1D_NAMES = ("c_attn", "c_fc", "c_proj", "q_attn")
#: Layers of one module that vLLM joins into one, in its order.
_FUSED = (
    *(("q_proj", "k_proj", "v_proj"), ("query", "key", "value"), ("wq", "wk", "wv")),
    *(("gate_proj", "up_proj"), ("w1", "w3"), ("q_a_proj", "kv_a_proj_with_mqa"), ("wq_a", "wkv")),
    *(("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a")),
)
_FUSED_WITH = {part: parts for parts in _FUSED for part in parts}

HEAD = "the output head is kept precise"


def fused_with(layer: str) -> list[str]:
    """The layers that become one with this one, itself among them, where a model has them."""
    parent, dot, part = layer.rpartition(".")
    return [parent + dot + other for other in _FUSED_WITH.get(part, (part,))]


class Layers:
    """The layers of one model."""

    def __init__(self, tensors: Mapping[str, Tensor], config: Json) -> None:
        self._tensors = tensors
        self._vocabularies = values_of(config, "vocab_size")
        self._has_conv1d = any(map(self._is_transposed, tensors.values()))
        self.has_experts = any(map(is_expert, tensors))

    def _is_transposed(self, tensor: Tensor) -> bool:
        if not tensor.name.endswith(".weight") or not _has_conv1d_name(module_of(tensor.name)):
            return False
        bias = self._tensors.get(f"{module_of(tensor.name)}.bias")
        return bool(bias and tensor.shape[:1] != bias.shape == tensor.shape[1:])

    def why_float(self, tensor: Tensor) -> str | None:
        """Why a loader would not take codes for this tensor; None for an ordinary linear layer."""
        layer, shape = module_of(tensor.name), tensor.shape
        if len(shape) != 2 or not tensor.size or not layer or tensor.name != f"{layer}.weight":
            return "loaders take codes only for a linear layer's weight, a matrix named *.weight"
        if self._has_conv1d and _has_conv1d_name(layer):
            return "GPT-2's Conv1D is not a linear layer, so loaders take no codes for it"
        if (role := role_of(tensor.name)) is Role.HEAD:
            return HEAD
        spans_vocabulary = shape[0] in self._vocabularies and not _NUMBERED.search(layer)
        if spans_vocabulary or role in EMBEDDINGS:
            return "loaders take no codes for embeddings"
        if role is Role.ROUTER:
            return "loaders take no codes for routers"
        return None

    def unseen(self, quantized: Iterable[str]) -> list[str]:
        """Float layers that a loader may have under names that no tensor shows.

        Those are a tied head and a renamed router. Names that could mean others are left out.
        """
        names = ["lm_head"] if "model.embed_tokens.weight" in self._tensors else [*TIED_HEADS]
        names += ["router"] * self.has_experts
        layers = [f".{layer}." for layer in quantized]
        return [
            name
            for name in names
            if not any(n.startswith(f".{name}.") or n.endswith(f".{name}.") for n in layers)
        ]


def _has_conv1d_name(layer: str) -> bool:
    return layer.rpartition(".")[2] in _CONV1D_NAMES


def float_layers(tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    """The modules whose weights are not quantized, each with one of those weights."""
    return {
        layer: tensor
        for tensor in tensors
        if (layer := module_of(tensor.name)) and not tensor.quantized
        if tensor.name.endswith(".weight") or (layer.endswith("experts") and len(tensor.shape) == 3)
    }


def name_patterns(layers: list[str], others: Iterable[str]) -> list[str]:
    """Regular expressions that match `layers` and none of `others`, whatever prefix they get.

    A loader adds, drops and renames the leading parts of names, depending on its release and on
    the class that is asked for. So each layer goes by the shortest ending that tells it apart.
    """
    free = {ending for layer in layers for ending in _endings(layer)}
    free.difference_update(ending for other in others for ending in _endings(other))
    endings = (next((e for e in _endings(layer) if e in free), None) for layer in layers)
    # In multimodal models, what the files call `model` is loaded as `language_model`.
    return [
        rf"(.*\.)?{'(language_)?' if ending.startswith('model.') else ''}{re.escape(ending)}$"
        for ending in dict.fromkeys(endings)
        if ending
    ]


def _endings(layer: str) -> list[str]:
    """From the shortest to the whole name. A bare number would match too much."""
    parts = layer.split(".")
    starts = reversed(range(len(parts) - parts[-1].isdigit()))
    return [".".join(parts[start:]) for start in starts]
