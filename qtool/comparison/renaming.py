"""Undoing what converters do to names and rows, so that a model pairs with its original."""

from dataclasses import replace
from typing import NamedTuple

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.dense_layers import with_dense_layers
from qtool.checkpoints.reading.projectors import projector_of
from qtool.comparison.diffusion import pair_diffusion
from qtool.errors import Finding
from qtool.formats.base import Contents
from qtool.schemes.tensor import Tensor


class CommonNames(NamedTuple):
    """Each side's tensors under the names by which they pair. A tensor keeps its own `name`."""

    a: dict[str, Tensor]
    b: dict[str, Tensor]
    notes: list[Finding]


def undo_renaming(a: Checkpoint, b: Checkpoint) -> CommonNames:
    if diffusion := pair_diffusion(a, b):
        return CommonNames(*diffusion)
    are_unrelated = a.tensors.keys().isdisjoint(b.tensors)
    if all(each.is_folder or (each.container == "gguf" and not each.single) for each in (a, b)):
        a, b = (replace(each, tensors=with_dense_layers(each)) for each in (a, b))
    names = CommonNames(a.tensors, b.tensors, [])
    gguf_a, gguf_b = _file_of(a, "gguf"), _file_of(b, "gguf")
    gguf = gguf_a or gguf_b
    if gguf and not (gguf_a and gguf_b) and are_unrelated:
        from qtool.conversion.converted import GgufFile
        from qtool.conversion.pairing import pair_with_gguf

        converted, original = (a, b) if gguf_a else (b, a)
        beside, _ = (None, []) if converted.single else projector_of(converted)
        projector = (
            GgufFile(beside.label, beside.files[0].facts.keys(), beside.tensors) if beside else None
        )
        sides = pair_with_gguf(
            gguf, converted.tensors, original.config, original.tensors, projector
        )
        of_a, of_b = sides if gguf_a else sides[::-1]
        names = CommonNames(of_a.tensors, of_b.tensors, of_a.notes + of_b.notes)
    elif a.is_folder and b.is_folder and any("text_config" in each.config for each in (a, b)):
        from qtool.comparison.multimodal import pair_multimodal

        names = CommonNames(*pair_multimodal(a, b))
    onnx_a, onnx_b = _file_of(a, "onnx"), _file_of(b, "onnx")
    if onnx_a or onnx_b:
        from qtool.layouts.producers.onnx.names import undo

        in_a, notes_on_a = undo(onnx_a, names.a, onnx_b, b.tensors)
        in_b, notes_on_b = undo(onnx_b, names.b, onnx_a, a.tensors)
        names = CommonNames(in_a, in_b, names.notes + notes_on_a + notes_on_b)
    return names


def _file_of(checkpoint: Checkpoint, container: str) -> Contents | None:
    return next((each for each in checkpoint.files if each.container == container), None)
