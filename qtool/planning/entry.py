"""What a command says of each tensor."""

from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, TypeVar

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.kernels.operands import Shape
from qtool.results.records import Record, bits_per_value
from qtool.schemes.tensor import Tensor

Outcome = TypeVar("Outcome")


class TensorFacts(NamedTuple):
    """What every command gives, and many tensors of a model have in common."""

    type: str
    shape: Shape
    block_shape: Shape | None
    layout: str | None
    bytes: int
    bits_per_value: float | None

    def record(self, name: str, **more: Any) -> Record:
        type, shape, blocks, layout, nbytes, bits = self
        return Record(
            name=name,
            type=type,
            shape=list(shape),
            block_shape=None if blocks is None else list(blocks),
            layout=layout,
            bytes=nbytes,
            bits_per_value=bits,
            **more,
        )


@lru_cache(256)
def _facts(
    type: str, shape: Shape, blocks: Shape | None, layout: str | None, nbytes: int
) -> TensorFacts:
    return TensorFacts(type, shape, blocks, layout, nbytes, bits_per_value(nbytes, prod(shape)))


def facts_of(tensor: Tensor) -> TensorFacts:
    blocks = None if tensor.problem else tensor.block_shape
    return _facts(tensor.type, tensor.data.shape, blocks, tensor.layout, tensor.nbytes)


def describe(tensor: Tensor, **more: Any) -> Record:
    node = {"node": tensor.node} if tensor.node else {}
    return facts_of(tensor).record(tensor.name, **node, **more)


def drained(
    checkpoint: Checkpoint, tensors: list[Tensor], outcomes: list[Outcome]
) -> Iterator[tuple[Tensor, Outcome]]:
    """Each with its outcome. This empties all three, so that rows take the tensors' memory."""
    checkpoint.tensors.clear()
    for contents in checkpoint.files:
        contents.arrays.clear()
    tensors.reverse()
    outcomes.reverse()
    while tensors:
        yield tensors.pop(), outcomes.pop()
