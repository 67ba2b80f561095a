"""A C header of test vectors, for C99 and C++17. It is written and never read."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from qtool.arrays import Array, Cast
from qtool.errors import QtoolError
from qtool.formats.base import Sink, stored_arrays
from qtool.formats.c_header import literals
from qtool.formats.c_header.names import identifiers, in_comment
from qtool.kernels.dtypes import CARRIERS
from qtool.kernels.operands import Data
from qtool.schemes.tensor import Tensor

_LINE = 100
_AT_ONCE = 1 << 16
_WIDENED = ("float16", "bfloat16")

_OPENING = """\
/* Written by qtool. Each array is flat, in C order; NAME_len counts its elements. */
#ifndef {guard}

#include <stddef.h>
#include <stdint.h>

#ifndef QTOOL_ARRAY
#if defined(__GNUC__) || defined(__clang__)
#define QTOOL_ARRAY __attribute__((aligned(16), unused))
#define QTOOL_FACT __attribute__((unused))
#define QTOOL_INF __builtin_inff()
#define QTOOL_NAN(bits) __builtin_nanf("0x" #bits)
#define QTOOL_SNAN(bits) __builtin_nansf("0x" #bits)
#define QTOOL_NAN64(bits) __builtin_nan("0x" #bits)
#define QTOOL_SNAN64(bits) __builtin_nans("0x" #bits)
#else
#include <math.h>
#if defined(__cplusplus)
#define QTOOL_ARRAY alignas(16)
#elif defined(_MSC_VER)
#define QTOOL_ARRAY __declspec(align(16))
#else
#define QTOOL_ARRAY _Alignas(16)
#endif
#define QTOOL_FACT
#define QTOOL_INF INFINITY
#define QTOOL_NAN(bits) NAN
#define QTOOL_SNAN(bits) NAN
#define QTOOL_NAN64(bits) NAN
#define QTOOL_SNAN64(bits) NAN
#endif
#endif
"""

_DECLARATION = """
/* {about} */
QTOOL_FACT static const size_t {name}_len = {count};
QTOOL_FACT static const size_t {name}_shape[{rank}] = {{{shape}}};
QTOOL_ARRAY static const {type} {name}[{length}] = {{
"""

#: The guard is made of the names, so it holds a checksum, lest other values be skipped unnoticed.
_CLOSING = """
#define {guard} 0x{checksum:08x}
#elif {guard} != 0x{checksum:08x}
#error "another header from qtool has these names with other values"
#endif
"""


def sink(tensors: list[Tensor], metadata: Mapping[str, Any]) -> Sink:
    return _HeaderSink(tensors)


class _HeaderSink(Sink):
    """All literals of a type have one width, so that the size is known before the values are."""

    has_members = True

    def __init__(self, tensors: list[Tensor]) -> None:
        stored = stored_arrays(tensors)
        arrays = {name: _writable(name, array) for name, array in stored.items()}
        names = identifiers(arrays)
        owners = {next(iter(t.stored)): t for t in tensors if t.quantized}
        self._declarations = {
            name: _declaration(names[name], array, _about(name, stored[name], owners.get(name)))
            for name, array in arrays.items()
        }
        self._guard = f"QTOOL_HEADER_{zlib.crc32(' '.join(names.values()).encode()):08X}"
        self._checksum = self._position = self._count = 0
        super().__init__(_OPENING.format(guard=self._guard).encode(), arrays)
        text = (self.header, *self._declarations.values(), self._closing())
        self.size = sum(map(len, text)) + sum(map(_body_size, arrays.values()))

    def begin(self, name: str, array: Array) -> None:
        self._emit(self._declarations[name])
        self._position, self._count = 0, array.size

    def write(self, data: Data) -> None:
        flat = data.reshape(-1)
        for start in range(0, flat.size, _AT_ONCE):
            self._emit(self._lines(flat[start : start + _AT_ONCE]))
        if self._position == self._count:
            self._emit(b"};\n")

    def finish(self) -> None:
        self._stream.write(self._closing())

    def _lines(self, values: Data) -> bytes:
        text = literals.of(values)
        cells = np.full((len(text), text.shape[1] + 2), ord(" "), np.uint8)
        cells[:, :-2], cells[:, -2] = text, ord(",")
        in_line = 1 << (_LINE // cells.shape[1]).bit_length() - 1
        cells[(in_line - 1 - self._position) % in_line :: in_line, -1] = ord("\n")
        self._position += len(cells)
        if self._position == self._count:
            cells[-1, -1] = ord("\n")
        return cells.tobytes()

    def _emit(self, text: bytes) -> None:
        self._checksum = zlib.crc32(text, self._checksum)
        self._stream.write(text)

    def _closing(self) -> bytes:
        return _CLOSING.format(guard=self._guard, checksum=self._checksum).encode()


def _writable(name: str, array: Array) -> Array:
    if array.dtype.startswith("complex"):
        raise QtoolError("unsupported", f"a C header cannot hold the {array.dtype} of '{name}'")
    return Cast(array, "float32", "inf") if array.dtype in _WIDENED else array


def _about(name: str, array: Array, owner: Tensor | None) -> str:
    about = f"{in_comment(name)}: {array.dtype} {list(array.shape)}"
    if owner and owner.block_shape is not None:
        about += f"; the codes of {owner.type} {list(owner.shape)}"
        about += f" in blocks of {list(owner.block_shape)}"
    return about


def _declaration(name: str, array: Array, about: str) -> bytes:
    """C has no empty arrays, so one of no values has a 0, and a scalar's shape is {1}."""
    shape = array.shape or (1,)
    text = _DECLARATION.format(
        about=about,
        name=name,
        count=array.size,
        rank=len(shape),
        shape=", ".join(map(str, shape)),
        type=literals.c_type(CARRIERS[array.dtype]),
        length=array.size or 1,
    )
    return (text if array.size else text + "0\n};\n").encode()


def _body_size(array: Array) -> int:
    cell = literals.width(CARRIERS[array.dtype]) + len(", ")
    return array.size and array.size * cell + len("};\n")
