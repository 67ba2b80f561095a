"""Between callers' arrays (NumPy, ml_dtypes, torch) and the carriers that qtool works in."""

import sys
from typing import Any, NamedTuple

import numpy as np

from qtool.arrays import Array, InMemory
from qtool.arrays.boxes import checked_shape
from qtool.arrays.filling import materialize
from qtool.errors import QtoolError
from qtool.kernels.dtypes import CARRIERS, integer_bits, name_of
from qtool.kernels.operands import Data


def as_array(value: Any) -> InMemory:
    """Any array-like of numbers, without a copy where that can be helped."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return _from_torch(torch, value)
    try:
        data = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise QtoolError("usage", f"expected an array of numbers: {error}") from None
    name = name_of(data.dtype)
    if name not in CARRIERS:
        found = (
            f"an array of {data.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
        )
        raise QtoolError("usage", f"expected an array of numbers, not {found}")
    checked_shape(data.shape)
    if integer_bits(name) or not data.dtype.isnative:  # ml_dtypes' int4 is not sign-extended
        return InMemory(data.astype(CARRIERS[name], copy=False))
    return InMemory(data.view(CARRIERS[name]), name)


def _from_torch(torch: Any, tensor: Any) -> InMemory:
    name = str(tensor.dtype).removeprefix("torch.")
    if tensor.device.type != "cpu":
        raise QtoolError("usage", f"the torch tensor is on {tensor.device}; call .cpu() first")
    if name not in CARRIERS or tensor.layout != torch.strided:
        advice = "call .dequantize() or .to_dense() first"
        raise QtoolError(
            "usage", f"cannot take a torch tensor of {name}, {tensor.layout}; {advice}"
        )
    tensor, carrier = tensor.detach().resolve_conj().resolve_neg(), CARRIERS[name]
    if carrier.name != name:
        tensor = tensor.view(getattr(torch, f"int{8 * carrier.itemsize}"))
    return InMemory(tensor.numpy().view(carrier), name)


def as_numpy(array: Array, threads: int | None = None) -> Data:
    """A lazy array's elements as callers see them: bfloat16 and FP8 in ml_dtypes' types."""
    data = materialize(array, threads)
    if name_of(data.dtype) == array.dtype:
        return data
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, array.dtype))
    return data.view(dtype)


class Out(NamedTuple):
    """The caller's array for a result, and the memory of the operands, which it may share."""

    array: Any
    operands: list[Data]

    def filled(self, result: Array, threads: int | None) -> Data:
        """The caller's memory, in the result's carrier dtype."""
        out, carrier = self.array, CARRIERS[result.dtype]
        if not isinstance(out, np.ndarray) or not out.flags.writeable:
            raise QtoolError("usage", "out must be a NumPy array that can be written")
        names = (result.dtype, name_of(carrier)) if carrier.itemsize == 1 else (result.dtype,)
        if out.shape != result.shape or name_of(out.dtype) not in names or not out.dtype.isnative:
            wanted, found = f"{names[-1]} {list(result.shape)}", f"{out.dtype} {list(out.shape)}"
            raise QtoolError("usage", f"out must be {wanted}, not {found}")
        data = np.asarray(out).view(carrier)
        if data.flags.carray and not any(np.may_share_memory(data, x) for x in self.operands):
            return materialize(result, threads, data)
        data[...] = materialize(result, threads)
        return data
