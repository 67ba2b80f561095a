"""NumPy's npy: one array behind a short text header. Object arrays are never unpickled."""

import io
import warnings
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from qtool.arrays import Array, Mapped, Stored, Unreadable, as_bytes, transpose
from qtool.arrays.boxes import checked_shape
from qtool.errors import Finding, QtoolError
from qtool.formats import dump
from qtool.formats.base import Contents, Sink, stored_arrays
from qtool.kernels.dtypes import CARRIERS, FLOAT4, FLOAT8
from qtool.kernels.operands import Data, Shape
from qtool.schemes.tensor import Tensor
from qtool.storage.datafile import DataFile

#: NumPy refuses headers over 10,000 bytes, so this much always holds one.
HEAD_BYTES = 10_240


class NpyHeader(NamedTuple):
    shape: Shape
    fortran_order: bool
    dtype: np.dtype[Any]
    length: int

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


def read(file: DataFile) -> Contents:
    header = parse_header(file.read(0, HEAD_BYTES), file.size)
    array = typed(header, lambda shape, dtype: Stored(file, header.length, shape, dtype))
    return Contents("npy", file, {dump.stem(file.label): array})


def parse_header(head: bytes, size: int) -> NpyHeader:
    """The header of an npy file or member of `size` bytes, checked against that size."""
    stream = io.BytesIO(head)
    try:
        with warnings.catch_warnings(action="ignore"):
            version = npy_format.read_magic(stream)
            if version[0] not in (1, 2, 3):
                raise ValueError(f"version {version[0]} is newer than any that qtool knows")
            old = version[0] == 1
            parse = npy_format.read_array_header_1_0 if old else npy_format.read_array_header_2_0
            shape, fortran_order, dtype = parse(stream)
    except Exception as error:  # NumPy passes on whatever Python's parser raises
        fault = "truncated" if str(error).startswith("EOF") else "damaged"
        raise QtoolError(fault, f"the npy header is {fault}: {error!s:.200}") from None
    header = NpyHeader(checked_shape(shape), fortran_order, dtype, stream.tell())
    if dtype.hasobject:
        raise QtoolError(
            "pickle",
            "it is an object array, which is stored as a pickle, and qtool never loads one; "
            "save numeric arrays instead",
        )
    expected = header.length + header.nbytes
    if size < expected:
        raise QtoolError(
            "truncated", f"it is truncated: the header describes {expected} bytes, not {size}"
        )
    if size > expected:
        raise QtoolError(
            "damaged", f"{size - expected:,} trailing bytes follow the {expected:,} of the array"
        )
    return header


def typed(header: NpyHeader, stored: Callable[[Shape, str], Array]) -> Array:
    """The array that a header describes. `stored(shape, dtype)` reads its bytes in C order."""
    dtype = header.dtype
    if dtype.kind not in "biufc" or dtype.name not in CARRIERS:
        kind = "untyped" if dtype.kind == "V" and not dtype.names else "not numeric"
        kind = "too wide" if dtype.kind in "fc" else kind
        message = f"its dtype {dtype.str} is {kind}"
        if kind == "untyped":
            message += (
                ", which is how NumPy saves bfloat16 and FP8; name the type, as in "
                """--params '{"NAME": {"type": "bfloat16"}}'"""
            )
        else:
            message += "; save the file without it, or take one tensor at a time with SRC::NAME"
        raw = None if header.fortran_order else stored((header.nbytes,), "uint8")
        return Unreadable(header.shape, dtype.str, QtoolError("unsupported", message), raw)
    array = stored(header.shape[:: -1 if header.fortran_order else 1], dtype.name)
    if not dtype.isnative:
        array = Mapped(np.ndarray.byteswap, dtype.name, array)
    return transpose(array) if header.fortran_order else array


def portable(array: Array) -> Array:
    """The array in a dtype that NumPy has: bfloat16 as float32, small floats as their codes."""
    if array.dtype == "bfloat16":
        return Mapped(_widened, "float32", array)
    return array if CARRIERS[array.dtype].name == array.dtype else as_bytes(array)


def _widened(bits: Data) -> Data:
    return (bits.astype(np.uint32) << np.uint32(16)).view(np.float32)


def header_for(shape: Shape, dtype: np.dtype[Any]) -> bytes:
    stream = io.BytesIO()
    npy_format.write_array_header_1_0(
        stream, {"descr": dtype.str, "fortran_order": False, "shape": shape}
    )
    return stream.getvalue()


def sink(tensors: list[Tensor], metadata: object) -> Sink:
    (tensor,), ((name, array),) = tensors, stored_arrays(tensors).items()
    if array.dtype == FLOAT4 or (tensor.type in FLOAT8 and not tensor.quantized):
        advice = "dequantize the tensor, or write .safetensors or .npz"
        raise QtoolError("usage", f"a .npy file holds no {tensor.type}; {advice}")
    array = portable(array)
    made = Sink(header_for(array.shape, CARRIERS[array.dtype]), {name: array})
    if tensor.type == "bfloat16":
        message = "npy has no bfloat16, so the values are saved as float32"
        made.findings = (Finding("widened", "note", message),)
    return made
