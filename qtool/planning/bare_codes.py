"""Narrow integers with no scale, which are most likely codes that have lost their parameters."""

from collections.abc import Iterable

from qtool.errors import listing
from qtool.kernels.dtypes import integer_bits
from qtool.layouts.guards.companions import is_mask_or_positions
from qtool.notes import Notes
from qtool.schemes.tensor import Tensor


def is_bare(tensor: Tensor) -> bool:
    if tensor.quantized or tensor.problem or not 0 < integer_bits(tensor.type) <= 16:
        return False
    return not is_mask_or_positions(tensor.name, tensor.data)


def warn_of_bare_codes(tensors: Iterable[Tensor], notes: Notes) -> None:
    if names := [tensor.name for tensor in tensors if is_bare(tensor)]:
        message = f"8- or 16-bit integers with no scale are copied as they are: {listing(names)}"
        notes.add("no_parameters", "warning", message)
