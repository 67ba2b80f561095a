"""Undoing what converters do to names and rows, so that a model pairs with its original."""

import importlib

from qtool.errors import Finding
from qtool.formats.base import Contents
from qtool.schemes.tensor import Tensor

#: For each container whose converters rename tensors, the module that has its `undo`.
_MODULES = {
    "gguf": "qtool.conversion.pairing",
    "onnx": "qtool.layouts.producers.onnx.names",
}


def undo_renaming(
    files: list[Contents],
    tensors: dict[str, Tensor],
    other_files: list[Contents],
    other_tensors: dict[str, Tensor],
) -> tuple[dict[str, Tensor], list[Finding]]:
    """One side's tensors under the names by which they pair, and notes on what was undone.

    Call it for each side, with the other side as it was before. A tensor keeps its own `name`.
    """
    containers = {contents.container for contents in (*files, *other_files)}
    notes: list[Finding] = []
    for container, module in _MODULES.items():
        if container in containers:
            own, other = (_file_of(side, container) for side in (files, other_files))
            undo = importlib.import_module(module).undo
            tensors, found = undo(own, tensors, other, other_tensors)
            notes += found
    return tensors, notes


def _file_of(files: list[Contents], container: str) -> Contents | None:
    return next((contents for contents in files if contents.container == container), None)
