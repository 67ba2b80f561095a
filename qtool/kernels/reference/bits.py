"""Moving codes without changing them: bit streams, tables and transposition."""

import math
from collections.abc import Iterator

import numpy as np

from qtool.kernels.operands import Data


def _positions(bits: int) -> Iterator[tuple[slice, slice, slice, int]]:
    """The pattern of a bit stream repeats, so strided slices reach every code.

    For each code of the pattern: its slice, those of its two bytes, and its shift in the first.
    """
    codes = 8 // math.gcd(bits, 8)
    stride = codes * bits // 8
    for code in range(codes):
        byte, shift = divmod(code * bits, 8)
        yield (
            slice(code, None, codes),
            slice(byte, None, stride),
            slice(byte + 1, None, stride),
            shift,
        )


def unpack(data: Data, bits: int, signed: bool, high_first: bool, out: Data) -> None:
    data, unsigned = data.view(np.uint8), out.view(np.uint8)
    for codes, first, second, shift in _positions(bits):
        count = out[..., codes].shape[-1]
        field = data[..., first][..., :count] >> (4 - shift if high_first else shift)
        if shift + bits > 8:
            field |= data[..., second][..., :count] << (8 - shift)
        unsigned[..., codes] = field
    # Shifting up and back drops the neighbours' bits, and extends the sign of an int8.
    unsigned <<= 8 - bits
    out >>= 8 - bits


def unpack_rows(data: Data, bits: int, order: tuple[int, ...], out: Data) -> None:
    for row, field in enumerate(order):
        byte, shift = divmod(field * bits, 8)
        np.right_shift(data[:, byte], shift, out=out[:, row])
    out &= (1 << bits) - 1


def pack(codes: Data, bits: int, out: Data) -> None:
    out[...] = 0
    for part, first, second, shift in _positions(bits):
        field = codes.view(np.uint8)[..., part] & ((1 << bits) - 1)
        count = field.shape[-1]
        out[..., first][..., :count] |= field << shift
        if shift + bits > 8:
            out[..., second][..., :count] |= field >> (8 - shift)


def pack_rows(codes: Data, bits: int, shift: int, out: Data) -> None:
    out[...] = 0
    for row in range(codes.shape[1]):
        out |= (codes[:, row] >> shift & (1 << bits) - 1) << row * bits


def pick(tables: Data, starts: Data, codes: Data, out: Data) -> None:
    entries = np.minimum(starts.astype(np.int64) + codes, tables.shape[1] - 1)
    out[...] = np.take_along_axis(tables, entries, axis=1)


def transpose(data: Data, out: Data) -> None:
    band = 64  # rows whose cache lines stay loaded while their columns are read
    for start in range(0, data.shape[-2], band):
        out[..., start : start + band] = data[..., start : start + band, :].swapaxes(-1, -2)
