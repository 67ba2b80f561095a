"""Rules that tie a checkpoint's tensors to a GGUF file's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from qtool.arrays import Array, broadcast
from qtool.errors import QtoolError, blame
from qtool.kernels.ggml import BLOCKS
from qtool.kernels.operands import Shape
from qtool.models.rules.steps import Indices, Step, Transpose, run_backward, run_forward
from qtool.schemes.exact import exact_blocks, exact_type
from qtool.schemes.ggml import Blocks
from qtool.schemes.scaled import Scaled, constant
from qtool.schemes.tensor import Tensor


@dataclass(frozen=True)
class TensorRule:
    """Some tensors of a checkpoint, and the steps that make some GGUF tensors of them.

    Most rules have one of each. Experts are many sources with one target, and a fused matrix is
    one source with several.
    """

    #: The shape of each source, by its standard name.
    sources: dict[str, Shape]
    targets: tuple[str, ...]
    steps: tuple[Step, ...] = ()
    #: Whether either side may lack it, which then means zeros. So it is for most biases.
    optional: bool = False
    #: Whether it belongs to a draft layer, without which the model gives the same output.
    draft: bool = False
    #: What the absence of an `optional` tensor stands for, if not zeros.
    absent_value: float = 0.0

    @cached_property
    def target_shapes(self) -> dict[str, Shape]:
        placeholders = [Array(shape, "float32") for shape in self.sources.values()]
        shapes = [array.shape for array in run_forward(self.steps, placeholders)]
        return dict(zip(self.targets, shapes, strict=True))

    @property
    def changes_values(self) -> bool:
        return any(step.changes_values for step in self.steps)

    @property
    def holds_indices(self) -> bool:
        """Whether it is a table of whole numbers, and not weights."""
        return any(isinstance(step, Indices) for step in self.steps)

    def forward(self, sources: Sequence[Tensor]) -> dict[str, Tensor]:
        """The GGUF tensors, by name."""
        with blame(sources[0].place):
            arrays = run_forward(self.steps, [tensor.data for tensor in sources])
            return self._tensors(self.targets, arrays, sources)

    def backward(self, targets: Sequence[Tensor]) -> dict[str, Tensor]:
        """The checkpoint's tensors, by their standard names."""
        with blame(targets[0].place):
            arrays = run_backward(self.steps, [tensor.data for tensor in targets])
            return self._tensors(tuple(self.sources), arrays, targets)

    def exact_blocks(self, sources: Sequence[Tensor], target: str) -> Blocks:
        """A target with its sources' own codes, in the smallest GGML type that holds them all."""
        arrays, steps = [tensor.data for tensor in sources], list(self.steps)
        while steps and isinstance(steps[0], Transpose):  # blocks run along the rows that result
            arrays = steps.pop(0).forward(arrays)
        codes = [array for array in arrays if isinstance(array, Scaled)]
        types = {exact_type(each) for each in codes}
        if len(codes) == len(arrays) and None not in types:
            widest = max(map(str, types), key=lambda name: BLOCKS[name].nbytes)
            results = run_forward(steps, [exact_blocks(each, widest) for each in codes])
            if isinstance(blocks := results[self.targets.index(target)], Blocks):
                return blocks
        first = sources[0]
        raise QtoolError(
            "inexact",
            f"no GGML type holds {first.type} in blocks of {list(first.block_shape or ())} "
            "exactly; use `qtool dequantize`, or `qtool quantize` for new codes",
        )

    def _tensors(
        self, names: tuple[str, ...], arrays: list[Array], origins: Sequence[Tensor]
    ) -> dict[str, Tensor]:
        """The results of the steps, with what is known of how their origins are stored."""
        if len(names) != len(arrays):
            message = f"it has {len(arrays):,} parts, where the model should have {len(names):,}"
            raise QtoolError("shape", message)
        first = next((tensor for tensor in origins if tensor.quantized), origins[0])
        stored = {key: array for tensor in origins for key, array in tensor.stored.items()}
        nbytes, size = sum(t.nbytes for t in origins), sum(t.size for t in origins)
        tensors = {}
        for name, data in zip(names, arrays, strict=True):
            if len(names) > 1:  # This stands for its share of the bytes, and is never read.
                stored = {first.name: Array((data.size * nbytes // max(size, 1),), "uint8")}
            block_shape = self._block_shape(first, data)
            type = first.type if block_shape else data.dtype
            tensors[name] = replace(
                first, name=name, data=data, type=type, block_shape=block_shape, stored=stored
            )
        return tensors

    def _block_shape(self, origin: Tensor, data: Array) -> Shape | None:
        if origin.block_shape is None or self.changes_values:
            return None
        if isinstance(data, Scaled | Blocks):
            return data.block_shape
        rank = len(data.shape)
        block = ((1,) * rank + origin.block_shape)[-rank:]
        if sum(isinstance(step, Transpose) for step in self.steps) % 2:
            return (*block[:-2], block[-1], block[-2])
        return block


@dataclass(frozen=True)
class ZeroTensor:
    """A tensor that llama.cpp insists on, and that this model does without."""

    target: str
    shape: Shape


def zeros(name: str, shape: Shape) -> Tensor:
    return filled(name, shape, 0)


def filled(name: str, shape: Shape, value: float) -> Tensor:
    """A tensor that no file stores."""
    return replace(Tensor.plain(name, broadcast(constant(value), shape)), stored={})


def tensor(
    source: str, target: str, shape: Shape, *steps: Step, optional: bool = False
) -> TensorRule:
    """The rule for one tensor. `shape` is that of the source."""
    return TensorRule({source: shape}, (target,), steps, optional)


def weight(module: str, target: str, shape: Shape, *steps: Step) -> TensorRule:
    """The rule for the `.weight` of a module."""
    return tensor(f"{module}.weight", f"{target}.weight", shape, *steps)


def bias(module: str, target: str, length: int, *steps: Step, optional: bool = True) -> TensorRule:
    """The rule for the `.bias` of a module. It is not `optional` if llama.cpp insists on it."""
    return tensor(f"{module}.bias", f"{target}.bias", (length,), *steps, optional=optional)
