"""Pairing two folders of one architecture, of which at least one is a multimodal model.

Each version of transformers puts its own prefixes before the parts of such a model.
"""

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.errors import Finding, QtoolError, listing
from qtool.models.identify import model_of_folder
from qtool.schemes.tensor import Tensor

Tensors = dict[str, Tensor]


def pair_multimodal(a: Checkpoint, b: Checkpoint) -> tuple[Tensors, Tensors, list[Finding]]:
    """Both sides' tensors under A's names, less a tower that only one side has, and notes."""
    try:
        model, other = (model_of_folder(side.config, side.tensors) for side in (a, b))
    except QtoolError:
        model = other = None  # `check` says what is wrong with the config
    if not model or not other or model.name != other.name:
        return a.tensors, b.tensors, []
    in_a, in_b = ({model.standard_name(name): name for name in side.tensors} for side in (a, b))
    if len(in_a) < len(a.tensors) or len(in_b) < len(b.tensors):
        return a.tensors, b.tensors, []

    notes = []
    if any(in_a.get(standard, name) != name for standard, name in in_b.items()):
        message = "paired tensors whose names differ only in how transformers nests the model"
        notes.append(Finding("renamed", "note", message))
    # A tower counts as absent only if the other side has no tensor of its outermost module.
    for ours, theirs in ((in_a, in_b), (in_b, in_a)):
        modules = set(map(_outer_module, theirs))
        spare = [
            standard
            for standard in ours
            if standard not in theirs and (reason := model.spare(standard))
            if reason != "tower" or _outer_module(standard) not in modules
        ]
        if left_out := [ours.pop(standard) for standard in spare]:
            message = f"left out {listing(left_out)}, as no weight of the text model"
            notes.append(Finding("renamed", "note", message))
    of_a = {name: a.tensors[name] for name in in_a.values()}
    of_b = {in_a.get(standard, name): b.tensors[name] for standard, name in in_b.items()}
    return of_a, of_b, notes


def _outer_module(standard_name: str) -> str:
    return standard_name.split(".")[1]
