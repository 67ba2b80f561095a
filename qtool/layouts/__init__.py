"""Conventions: which stored arrays belong together, and what they mean."""

import importlib
from dataclasses import replace
from typing import NamedTuple

from qtool.errors import QtoolError, blame, listing
from qtool.layouts import guards
from qtool.layouts.pool import Pool
from qtool.schemes.tensor import Tensor


class Layout(NamedTuple):
    """A convention: the module here that has its `claim(pool)`, and what else is its own."""

    module: str
    methods: tuple[str, ...] = ()  # values of `quant_method`
    side_files: tuple[str, ...] = ()  # files that describe it, so are left behind with it
    metadata: tuple[str, ...] = ()  # header entries that describe it
    containers: tuple[str, ...] = ("safetensors", "npz")


#: In the order in which they may claim arrays.
LAYOUTS = (
    Layout("qtool", ("qtool",), metadata=("qtool",)),
    Layout("handmade", containers=("safetensors", "npz", "npy", "raw")),
    Layout("gguf", containers=("gguf",)),
    Layout("onnx", containers=("onnx",)),
    Layout("tflite", containers=("tflite",)),
)


def resolve(pool: Pool) -> dict[str, Tensor]:
    """Let each layout claim its arrays, and list the logical tensors in the files' order."""
    containers = {contents.container for contents in pool.files}
    for layout in LAYOUTS:
        if not containers.isdisjoint(layout.containers):
            importlib.import_module(f"{__name__}.{layout.module}").claim(pool)
    guards.refuse_unknown_method(pool, [method for row in LAYOUTS for method in row.methods])
    guards.refuse_unexplained(pool)

    plain = [Tensor.plain(n, array, pool.origin[n].file.label) for n, array in pool.arrays.items()]
    position = {name: index for index, name in enumerate(pool.origin)}
    tensors: dict[str, Tensor] = {}
    for tensor in sorted(plain + pool.tensors, key=lambda t: position[next(iter(t.stored))]):
        if tensor.name in tensors:
            both = listing([*tensors[tensor.name].stored, *tensor.stored], 6)
            error = QtoolError("ambiguous", f"it is stored twice, in {both}", tensor.place)
            pool.problems.append(error)
        tensors[tensor.name] = _permuted(pool, tensor)
    guards.refuse_incomplete(pool, tensors)
    return tensors


def _permuted(pool: Pool, tensor: Tensor) -> Tensor:
    axes = pool.params.get(tensor.name).permute
    if axes is None or tensor.problem:
        return tensor
    with blame(tensor.place):
        # Its stored arrays now differ from its values, as those of any described tensor do.
        return replace(tensor.permuted(axes), layout="params" if tensor.quantized else None)
