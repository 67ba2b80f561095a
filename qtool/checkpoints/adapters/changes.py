"""An adapter's tensors, grouped by the module of the model that they change."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from qtool.arrays import Array
from qtool.checkpoints.adapters.config import AdapterConfig
from qtool.errors import QtoolError
from qtool.schemes.tensor import Tensor

#: peft wraps the model, and each changed module, in modules of its own that show in the names.
_NAME = re.compile(
    r"(base_model\.model\.)?(?P<module>.+?)"
    r"(?P<wrappers>(\.(base_layer|token_adapter|original_module|modules_to_save))*)(\.default)?"
    r"\.(?P<leaf>lora_\w+(\.default)?(\.\w+)?|[^.]+)"
)
_LORA_LEAF = re.compile(
    r"lora_(?P<embedding>embedding_)?(?P<part>A|B|magnitude_vector)(\.default)?(\.weight)?"
)


@dataclass
class LowRank:
    """One LoRA. For a linear layer `a` is `[rank, inputs]` and `b` is `[outputs, rank]`."""

    a: Array
    b: Array
    magnitudes: Array | None  # DoRA's
    is_embedding: bool


@dataclass
class ModuleChange:
    """What an adapter does to one module, which has the name that it has in transformers."""

    module: str
    #: Parameters of the base as the trainer had them, such as an embedding that was resized.
    base_values: dict[str, Array] = field(default_factory=dict)
    #: Parameters of a copy of the module that was trained whole (`modules_to_save`).
    trained_values: dict[str, Array] = field(default_factory=dict)
    #: Several only if it has several `target_parameters`, and then in the module's order of them.
    updates: list[LowRank] = field(default_factory=list)
    #: The new rows of trainable tokens.
    token_rows: Array | None = None


def changes_in(tensors: Mapping[str, Tensor], config: AdapterConfig) -> dict[str, ModuleChange]:
    changes: dict[str, ModuleChange] = {}
    lora_parts: dict[tuple[str, int], dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if tensor.problem:
            raise tensor.problem
        match = _NAME.fullmatch(name)
        lora = match and _LORA_LEAF.fullmatch(match["leaf"])
        if not match or (".lora_" in name and not lora):
            raise QtoolError("unsupported", "qtool does not know how to merge it", tensor.place)
        module, wrappers, leaf = match["module"], match["wrappers"], match["leaf"]
        change = changes.setdefault(module, ModuleChange(module))
        if lora:
            # Each further parameter's LoRA wraps the module once more, so the first is deepest.
            depth = wrappers.count("base_layer")
            lora_parts.setdefault((module, -depth), {})[lora["part"]] = tensor
        elif leaf == "trainable_tokens_delta":
            change.token_rows = tensor.data
        elif "modules_to_save" in wrappers or (not wrappers and config.saves_whole(module)):
            change.trained_values[leaf] = tensor.data
        else:
            change.base_values[leaf] = tensor.data
    for (module, _), parts in sorted(lora_parts.items()):
        changes[module].updates.append(_low_rank(module, parts, config))
    return changes


def _low_rank(module: str, parts: dict[str, Tensor], config: AdapterConfig) -> LowRank:
    first = next(iter(parts.values()))
    needed = {"A", "B", "magnitude_vector"} if config.use_dora else {"A", "B"}
    if absent := sorted(needed - parts.keys()):
        raise QtoolError("damaged", f"it lacks the lora_{absent[0]} of '{module}'", first.file)
    if parts.keys() - needed:
        message = f"'{module}' has DoRA's magnitudes, but use_dora is not set in {config.label}"
        raise QtoolError("damaged", message, first.file)
    for tensor in parts.values():
        if not tensor.real or not tensor.size:
            found = f"{tensor.type} of shape {list(tensor.shape)}"
            message = f"it is {found}, and holds no weights; was it saved without being gathered?"
            raise QtoolError("damaged", message, tensor.place)
    magnitudes = parts["magnitude_vector"].data if config.use_dora else None
    is_embedding = "lora_embedding_A" in parts["A"].name
    return LowRank(parts["A"].data, parts["B"].data, magnitudes, is_embedding)
