"""Recognising the calls of torch that multiply activations by a weight.

Products are caught as functions, not as modules, since routers, stacked experts and GPT-2's
layers are no `Linear`. A weight is recognised by its memory, so a view of it counts too.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from qtool.runtimes.streaming.network import LoadedParameter


class _Signature(NamedTuple):
    """Where a function takes its operands, and along which axis of the weight it sums."""

    inputs_at: int
    weight_at: int
    input_axis: int


_WEIGHT_SECOND = _Signature(inputs_at=0, weight_at=1, input_axis=-2)
_WEIGHT_FIRST = _Signature(inputs_at=1, weight_at=0, input_axis=-1)
_MATMULS = (torch.mm, torch.bmm, torch.matmul, torch.Tensor.mm, torch.Tensor.bmm)
_SIGNATURES: dict[Any, tuple[_Signature, ...]] = {
    functional.linear: (_Signature(inputs_at=0, weight_at=1, input_axis=-1),),
    torch.addmm: (_Signature(inputs_at=1, weight_at=2, input_axis=-2),),
    **dict.fromkeys((*_MATMULS, torch.Tensor.matmul), (_WEIGHT_SECOND, _WEIGHT_FIRST)),
}


class WeightProduct(NamedTuple):
    """One call that multiplies by a matrix, or by a stack of matrices at once."""

    parameter: str
    expert: int  # the matrix's place in the parameter, if that is a stack; else 0
    weight: torch.Tensor  # as the call was given it
    signature: _Signature

    @property
    def inputs_at(self) -> int:
        """The position of the activations among the call's arguments."""
        return self.signature.inputs_at

    @property
    def is_transposed(self) -> bool:
        """Whether the parameter is stored `[inputs, outputs]`."""
        return bool(self.weight.stride(self.signature.input_axis) != 1)

    def features_last(self, activations: torch.Tensor) -> torch.Tensor:
        """The call's input or output as `[..., tokens, features]`, and the way back too."""
        return activations.mT if self.signature is _WEIGHT_FIRST else activations


def weight_product(
    function: Any, arguments: Sequence[Any], loaded: Mapping[int, LoadedParameter]
) -> WeightProduct | None:
    """What a call multiplies by, if that is all of a loaded parameter or one matrix of a stack."""
    for signature in _SIGNATURES.get(function, ()):
        if len(arguments) <= max(signature.inputs_at, signature.weight_at):
            continue
        weight = arguments[signature.weight_at]
        parameter = loaded.get(weight.untyped_storage().data_ptr())
        if parameter is None or parameter.value.ndim not in (2, 3):
            continue
        whole = parameter.value
        is_one_matrix = weight.ndim == 2 and weight.numel() == whole.shape[-2:].numel()
        is_whole_stack = weight.ndim == 3 and weight.numel() == whole.numel()
        if is_one_matrix or is_whole_stack:
            expert = (weight.storage_offset() - whole.storage_offset()) // weight.numel()
            return WeightProduct(parameter.name, int(expert), weight, signature)
    return None
