"""Undoing what conversion to GGUF does, so that a file pairs with its Hugging Face original."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from qtool.arrays import Array, Cast, Gathered, Mapped
from qtool.errors import Finding, blame, listing
from qtool.formats.base import Contents
from qtool.models.architectures import ARCHITECTURES
from qtool.models.gguf_names import DERIVED, EMBEDDING, HEAD, VISION, Naming, expert, with_rows
from qtool.schemes.tensor import Tensor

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
    naming = Naming.of(other.facts.values) if other else None
    return _as_converted(naming, tensors, others) if naming else (tensors, [])


def _as_original(file: Contents, tensors: dict[str, Tensor], others: dict[str, Tensor]) -> Paired:
    if (naming := Naming.of(file.facts.values)) is None:
        message = (
            f"{file.file.label}: the architecture "
            f"'{file.facts.values.get('general.architecture', '')}' is not known, so its tensors "
            f"keep llama.cpp's names and row order; qtool knows {', '.join(ARCHITECTURES)}; "
            "for others, pair the names with --rename"
        )
        alone = len(tensors) == len(others) == 1
        return tensors, [] if alone else [Finding("unknown_architecture", "warning", message)]
    model, spelling = naming.architecture, _spellings(naming, naming.one_by_one(others))
    kept, done = _weights(tensors)
    paired: dict[str, Tensor] = {}
    for name, tensor in kept.items():
        for standard, part in _originals(naming, name, tensor):
            original = spelling.get(standard, standard)
            paired[name if original in paired or original in kept else original] = part
    head = spelling.get(f"{model.head}.weight")
    if HEAD not in file.arrays and head and EMBEDDING in tensors:
        paired[head] = tensors[EMBEDDING]
        done.append(f"compared '{EMBEDDING}' with '{head}' too, as it is also the head")
    if paired.keys().isdisjoint(spelling.values()):
        return tensors, []
    changes = {
        " and its order of query and key rows": model.interleaves or model.fuses_by_head,
        " and its transposing of matrices": model.transposes,
        " and the 1 that it adds to norms": model.norm_offset,
    }
    also = "".join(words for words, applies in changes.items() if applies)
    done.insert(0, f"undid llama.cpp's renaming{also} ({model.name})")
    return paired, [Finding("renamed", "note", f"{file.file.label}: {'; '.join(done)}")]


def _as_converted(naming: Naming, tensors: dict[str, Tensor], gguf: dict[str, Tensor]) -> Paired:
    """The original, less what conversion drops, and with a tied head if the file has one."""
    paired, done = _weights(naming.one_by_one(tensors))
    spelling, offset = _spellings(naming, paired), naming.architecture.norm_offset
    embedding, norm, head = (
        spelling.get(naming.original(name) or "")
        for name in (EMBEDDING, "output_norm.weight", HEAD)
    )
    if embedding and norm and not head and HEAD in gguf:
        paired[f"{naming.architecture.head}.weight"] = paired[embedding]
        done.append(f"compared '{embedding}' with '{HEAD}' too, as it is also the head")
    for name, tensor in paired.items():
        if offset and name.endswith("norm.weight") and tensor.real and not tensor.problem:
            # The sum is rounded to float32 in the model too, so its last bits are no difference.
            paired[name] = replace(tensor, data=shifted(shifted(tensor.data, offset), -offset))
    return paired, [Finding("renamed", "note", message) for message in done]


def _spellings(naming: Naming, tensors: dict[str, Tensor]) -> dict[str, str]:
    return {naming.architecture.standard_name(name): name for name in tensors}


def _weights(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
    """The tensors that both sides should have, and a few words on the rest."""
    left = {
        name: tensor
        for name, tensor in tensors.items()
        if DERIVED.fullmatch(name) or VISION.fullmatch(name) or name.endswith(".input_scale")
    }
    kept = {name: tensor for name, tensor in tensors.items() if name not in left}
    return kept, [f"left out {listing(left)}, as no weight of the text model"] if left else []


def _originals(naming: Naming, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The tensor as the original has it; or each expert, where they are stacked."""
    origin = None if tensor.problem else naming.origin(name, tensor.shape)
    if origin is None:
        original = naming.original(name) or name
        yield name if "{}" in original else original, tensor
    elif origin.stacked:
        for number, original in enumerate(origin.names):
            yield original, expert(tensor, number)
    else:
        if origin.original_rows:
            tensor = with_rows(tensor, partial(Gathered, axis=0, index=origin.original_rows))
        if origin.offset:
            tensor = replace(tensor, data=shifted(tensor.data, -origin.offset))
        yield origin.names[0], tensor.permuted((1, 0)) if origin.transposed else tensor


def shifted(data: Array, offset: float) -> Array:
    """The values plus `offset`, in float32."""
    return Mapped(partial(np.add, np.float32(offset)), "float32", Cast(data, "float32"))
