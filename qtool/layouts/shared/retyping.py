"""Reading stored data as the `type` and `shape` that `--params` gives it."""

from math import prod

from qtool.arrays import Array, Unreadable, reinterpret, reshape, unpack
from qtool.errors import QtoolError
from qtool.kernels.dtypes import CARRIERS, INTEGERS
from qtool.kernels.operands import Shape
from qtool.schemes.scaled import checked_codes, code_dtype
from qtool.schemes.settings import Settings
from qtool.schemes.types import TYPES, element_bits


class LentShape(tuple[int, ...]):
    """Another tensor's shape, through `like`. It is only for data with none of its own."""


def can_hold(array: Array, facts: Settings) -> bool:
    """Whether the array's dtype is one in which people store the type given."""
    if facts.type is None or isinstance(array, Unreadable):
        return True
    element = _element(facts.type)
    packed = array.dtype == "uint8" and _is_narrow(element)
    carriers = (code_dtype(element), CARRIERS[element].name)
    bit_patterns = (array.dtype, element) in (("uint8", "bool"), ("int16", "bfloat16"))
    return packed or bit_patterns or array.dtype in carriers


def retyped(array: Array, facts: Settings) -> Array:
    """One element, or one code, for each position of the shape."""
    if isinstance(array, Unreadable):
        shape = array.shape if facts.shape is None and array.dtype != "bytes" else facts.shape
        if array.raw is None or facts.type is None or shape is None:
            raise array.error
        return _from_bytes(array.raw, facts.type, tuple(shape))
    shape = array.shape if facts.shape is None else facts.shape
    if isinstance(shape, LentShape):
        shape = tuple(shape) if array.shape == (prod(shape),) else array.shape
    if facts.type is None:
        return reshape(array, shape)
    if not can_hold(array, facts):
        raise QtoolError("usage", f"it is stored as {array.dtype}, which is not {facts.type}")
    element = _element(facts.type)
    if array.dtype == "uint8" and _is_narrow(element) and array.size != prod(shape):
        return _from_bytes(reshape(array, (array.size,)), facts.type, shape)
    if array.dtype in INTEGERS and element.startswith("int") and array.dtype != code_dtype(element):
        raise QtoolError("needs_params", f"packed {element} needs its true `shape` in --params")
    return _as_codes(reshape(array, shape), element)


def _from_bytes(raw: Array, type: str, shape: Shape) -> Array:
    element, count = _element(type), prod(shape)
    expected = count * CARRIERS[element].itemsize
    if raw.size == expected:
        return reshape(_as_codes(raw, element), shape)
    if _is_narrow(element) and shape:
        bits, signed = element_bits(element), element.startswith("int")
        expected = -(-count * bits // 8)
        row_bytes = -(-shape[-1] * bits // 8)
        if raw.size == prod(shape[:-1]) * row_bytes:
            return unpack(reshape(raw, (*shape[:-1], row_bytes)), bits, shape[-1], signed=signed)
        if raw.size == expected:
            return reshape(unpack(raw, bits, count, signed=signed), shape)
    raise QtoolError(
        "shape", f"{type} of shape {list(shape)} takes {expected} bytes, but it has {raw.size}"
    )


def _as_codes(array: Array, element: str) -> Array:
    codes = reinterpret(array, code_dtype(element))
    return checked_codes(codes, element) if _is_narrow(element) else codes


def _element(type: str) -> str:
    return TYPES[type].element if type in TYPES else type


def _is_narrow(element: str) -> bool:
    return element in TYPES and TYPES[element].bits < 8
