"""Writing a GGUF file from another: whatever the command does not change is copied."""

from collections.abc import Mapping
from dataclasses import replace

from qtool.arrays import Mapped, reshape
from qtool.errors import QtoolError
from qtool.formats.base import Contents
from qtool.formats.gguf.values import Keys
from qtool.formats.gguf.writing import SPLIT_KEYS
from qtool.layouts.producers.gguf import TRUE_SHAPE
from qtool.layouts.producers.gguf.writer import Forms, GgufHeader, GgufWriter
from qtool.layouts.writer import StoredTensor, WriteTarget
from qtool.schemes.ggml import Blocks
from qtool.schemes.settings import Settings
from qtool.schemes.tensor import Tensor


def keys_of(source: Contents) -> Keys:
    """The source's keys, less those that say how it was split."""
    return {key: value for key, value in source.facts.keys().items() if key not in SPLIT_KEYS}


def as_stored(source: Contents, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """ComfyUI's reshaped tensors as rows of 256 again, since the key with the true shape stays."""
    stored = dict(tensors)
    for name, tensor in tensors.items():
        if TRUE_SHAPE + name in source.facts.values and not tensor.problem:
            rows, block = source.arrays[name], source.facts.types.get(name)
            shape = Blocks(rows, block).shape if block else rows.shape
            blocks = tensor.block_shape and (*[1] * (len(shape) - 1), tensor.block_shape[-1])
            stored[name] = replace(tensor, data=reshape(tensor.data, shape), block_shape=blocks)
    return stored


class GgufRewriter(GgufWriter):
    def __init__(self, target: WriteTarget, header: GgufHeader, source: Contents) -> None:
        super().__init__(target, header)
        self._source_blocks = source.facts.types
        # A file that has more axes than ggml takes is meant for another program.
        self.max_rank = max([self.max_rank, *(len(t.shape) for t in target.tensors.values())])

    def float_dtype(self, tensor: Tensor, wanted: str, is_chosen: bool = False) -> str:
        return wanted if wanted == tensor.type else super().float_dtype(tensor, wanted, is_chosen)

    def store(self, tensor: Tensor, settings: Settings | None) -> StoredTensor:
        if stored := self._new_blocks(tensor):
            return stored
        block = self._source_blocks.get(tensor.name)
        has_true_shape = TRUE_SHAPE + tensor.name in self.header.keys
        if block and not isinstance(tensor.data, Blocks | Mapped) and not has_true_shape:
            raise QtoolError("inexact", "its blocks cannot be kept with the axes reordered")
        return StoredTensor(dict(tensor.stored), block)

    def _keys_for(self, tensors: list[Tensor], forms: Forms) -> Keys:
        """If no tensor has changed, the source's account of its quantization is still true."""
        if all(tensor.data is self.target.tensors[tensor.name].data for tensor in tensors):
            return self.header.keys
        return super()._keys_for(tensors, forms)
