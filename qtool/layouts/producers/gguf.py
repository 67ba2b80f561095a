"""GGUF: each quantized tensor is one array of blocks, scales included."""

from functools import partial

from qtool.arrays import Array
from qtool.errors import listing
from qtool.kernels.ggml import BlockType
from qtool.layouts.pool import Decoded, Pool
from qtool.schemes.ggml import Blocks


def claim(pool: Pool) -> None:
    for contents in pool.files:
        if contents.container == "gguf":
            for name, block in contents.facts.types.items():
                pool.claim(name, "gguf", [name], partial(_build, contents.arrays[name], block))
            _report_outer_scales(pool, contents.facts.types)


def _build(data: Array, block: BlockType) -> Decoded:
    return Decoded(
        Blocks(data, block.name), block.name, (*[1] * (len(data.shape) - 1), block.values)
    )


def _report_outer_scales(pool: Pool, types: dict[str, BlockType]) -> None:
    """llama.cpp multiplies a layer's result by these, so they are tensors in their own right."""
    beside = (f"{name.removesuffix('.weight')}.scale" for name in types)
    if scales := [name for name in beside if name in pool.arrays]:
        message = f"{listing(scales)} is a tensor of its own, and is not applied to its weight"
        pool.report("unapplied_scale", "warning", message)
