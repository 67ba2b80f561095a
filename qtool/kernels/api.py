"""The kernels' contracts. Each checks its arguments, allocates the result and calls a backend."""

import math
from collections.abc import Collection
from typing import get_args

import numpy as np

from qtool.kernels.backends import active
from qtool.kernels.candidates import plan_search
from qtool.kernels.dtypes import CARRIERS, E8M0, FLOAT4, FLOAT8, NF4, OUTPUT_FLOATS, integer_bits
from qtool.kernels.floats import scale_format
from qtool.kernels.ggml import BlockType
from qtool.kernels.grid import blocks_touched
from qtool.kernels.operands import (
    ARITHMETIC,
    COMPARISONS,
    Blocking,
    BlockRanges,
    Codes,
    Data,
    ErrorSums,
    LineSums,
    Operand,
    Overflow,
    Piece,
    Rounding,
    Scaling,
    Shape,
)

_SOURCES = {name: dtype for name, dtype in CARRIERS.items() if dtype.kind != "c"}
_DECODED = (*OUTPUT_FLOATS, "bool")
_SEARCHED = frozenset(name for name in CARRIERS if 0 < integer_bits(name) <= 16)
_ENCODED = _SEARCHED | {"int32", *FLOAT8, FLOAT4, NF4}
_SCALES = (*OUTPUT_FLOATS, *FLOAT8, E8M0)
_OPERATIONS = frozenset(ARITHMETIC + COMPARISONS)
_ROUNDINGS = get_args(Rounding)
_OVERFLOWS = get_args(Overflow)


def _choose(what: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{what} is {value!r}, not one of {', '.join(sorted(choices))}")


def _check_scaling(scaling: Scaling, shape: Shape) -> None:
    grid = blocks_touched(shape, scaling.blocking)
    for parameter in scaling[1:]:
        if parameter is not None and parameter.shape != grid and 0 not in shape:
            raise ValueError(f"expected parameters of shape {grid}, not {parameter.shape}")


def shape_of(source: Operand) -> Shape:
    """The shape of a valid operand."""
    if isinstance(source, Piece):
        data = source.data
        _choose("the source's format", source.dtype, _SOURCES)
        if data.dtype != _SOURCES[source.dtype]:
            raise ValueError(
                f"{source.dtype} is carried as {_SOURCES[source.dtype]}, not {data.dtype}"
            )
        if source.table is not None and (data.itemsize != 1 or source.table.size > 256):
            raise ValueError("a table takes one-byte codes and has at most 256 entries")
        if source.scaling is not None:
            _check_scaling(source.scaling, data.shape)
        return data.shape
    _choose("the operation", source.operation, _OPERATIONS)
    a, b = shape_of(source.a), shape_of(source.b)
    if a and b and a != b:
        raise ValueError(f"the operands have different shapes, {a} and {b}")
    return a or b


def _result(out: Data | None, shape: Shape, dtype: str) -> Data:
    carrier = CARRIERS[dtype]
    if out is None:
        return np.empty(shape, carrier)
    flags = out.flags
    if out.shape != shape or out.dtype != carrier or not (flags.c_contiguous and flags.writeable):
        raise ValueError(f"out must be a writable C-contiguous {carrier} array of shape {shape}")
    return out


def decode(
    source: Operand, dtype: str = "float32", overflow: Overflow = "inf", out: Data | None = None
) -> tuple[Data, int]:
    """Real values as float32, float16, bfloat16 or bool (nonzero), and a count of overflows.

    Every step rounds to float32, and the result once more to `dtype`, ties to even. Unscaled
    float64 and wide integers are rounded only once. Every NaN becomes the positive quiet one,
    and so does a code beyond its table. With `overflow="error"` the count is that of the finite
    values that became infinite, and otherwise 0; `"saturate"` caps them, and infinities too.
    """
    _choose("the output format", dtype, _DECODED)
    _choose("overflow", overflow, _OVERFLOWS)
    out = _result(out, shape_of(source), dtype)
    return out, active().decode(source, dtype, overflow, out) if out.size else 0


def encode(
    source: Operand,
    dtype: str,
    scaling: Scaling,
    rounding: Rounding = "half_even",
    saturate: bool = True,
    measure: bool = False,
    out: Data | None = None,
) -> Codes:
    """`clamp(round(x / scale) + zero_point)`, one code per element, with a true division.

    Small floats round to nearest even and nf4 to nearest (ties down); they have no zero point.
    Infinities saturate, except that float8 overflows to its NaN or infinity if not `saturate`.
    A NaN quotient is counted, and gives float8's NaN or else the code for zero.
    """
    _choose("the output format", dtype, _ENCODED)
    _choose("rounding", rounding, _ROUNDINGS)
    if scaling.bias is not None:
        raise ValueError("a bias applies only to decoding")
    out = _result(out, shape_of(source), dtype)
    _check_scaling(scaling, out.shape)
    if not out.size:
        return Codes(out, 0)
    return Codes(out, *active().encode(source, dtype, scaling, rounding, saturate, measure, out))


def ranges(source: Operand, blocking: Blocking) -> BlockRanges:
    """Each block's lowest and highest finite value, counting +0 as one of its values."""
    shape = shape_of(source)
    grid = blocks_touched(shape, blocking)
    low, high = np.zeros(grid, np.float32), np.zeros(grid, np.float32)
    if not low.size:
        return BlockRanges(low, high, 0, 0)
    return BlockRanges(low, high, *active().ranges(source, shape, blocking, low, high))


def error_sums(
    a: Operand, b: Operand, atol: float = math.inf, rtol: float = 0.0, lines: LineSums | None = None
) -> ErrorSums:
    """How far `b` is from `a`. Both are decoded to float32; the rest is float64.

    The same pass adds to `lines`, taking the values in C order as a matrix of their size.
    """
    shape, other = shape_of(a), shape_of(b)
    if shape != other:
        raise ValueError(f"the operands have different shapes, {shape} and {other}")
    if not (atol >= 0 and rtol >= 0):
        raise ValueError(f"tolerances must be 0 or more, not {atol} and {rtol}")
    if 0 in shape:
        return ErrorSums(0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, -1, 0, 0)
    return ErrorSums(*active().error_sums(a, b, atol, rtol, lines))


def round_scale(scale: Data, dtype: str) -> Data:
    """Float32 magnitudes rounded up to values of `dtype`, never 0 or infinite, with their signs."""
    _choose("the scales' format", dtype, _SCALES)
    scale = np.asarray(scale, np.float32)
    out = np.empty(scale.shape, np.float32)
    active().round_scale(scale, scale_format(dtype), out)
    return out


def search(
    blocks: Piece,
    dtype: str,
    scale: Data,
    zero_point: Data | None,
    *,
    fit_zero_point: bool,
    negative: bool,
    scale_dtype: str,
    rounding: Rounding,
) -> tuple[Data, Data | None]:
    """For each row of finite `blocks`, parameters with no more squared error than the given ones.

    New scales are values of `scale_dtype`, never 0 or infinite, and below 0 only if `negative`.
    """
    _choose("the format to search", dtype, _SEARCHED)
    _choose("the scales' format", scale_dtype, OUTPUT_FLOATS)
    _choose("rounding", rounding, _ROUNDINGS)
    shape = shape_of(blocks)
    scales = np.array(scale, np.float32)
    zeros = np.zeros(shape[:1], np.int32) if zero_point is None else np.array(zero_point, np.int32)
    if len(shape) != 2 or not scales.shape == zeros.shape == shape[:1]:
        raise ValueError(f"blocks of shape {shape} need one scale and zero point for each row")
    if 0 not in shape:
        settings = plan_search(dtype, shape[1], fit_zero_point, negative, scale_dtype, rounding)
        active().search(blocks, settings, scales, zeros)
    return scales, None if zero_point is None and not fit_zero_point else zeros


def _check_rows(data: Data, bits: int, count: int, row_bytes: int) -> None:
    if data.dtype.kind not in "iu" or data.itemsize != 1 or not data.ndim:
        raise ValueError(f"expected rows of bytes, not {data.dtype} of shape {data.shape}")
    if not 1 <= bits <= 8 or not 0 <= count * bits <= row_bytes * 8:
        raise ValueError(f"a row of {row_bytes} bytes cannot hold {count} codes of {bits} bits")


def unpack(
    data: Data, bits: int, count: int, *, signed: bool = False, high_first: bool = False
) -> Data:
    """The first `count` codes of each row of bytes, as uint8 or sign-extended int8.

    A row is a bit stream, lowest bits first; `high_first` swaps the two codes of a 4-bit pair.
    """
    _check_rows(data, bits, count, data.shape[-1] if data.ndim else 0)
    if high_first and bits != 4:
        raise ValueError(f"high_first applies to codes of 4 bits, not {bits}")
    out = np.empty((*data.shape[:-1], count), np.int8 if signed else np.uint8)
    if out.size:
        active().unpack(data, bits, signed, high_first, out)
    return out


def unpack_rows(data: Data, bits: int, order: tuple[int, ...]) -> Data:
    """Bytes `[n, m, k]` as codes `[n, len(order), k]`: row `j` is field `order[j]` of `m` bytes.

    Fields are counted from the low end of the first byte, and `bits` divides 8.
    """
    if data.dtype != np.uint8 or data.ndim != 3 or bits not in (1, 2, 4) or data.shape[1] > 32:
        raise ValueError(f"cannot take {bits}-bit fields from {data.dtype} of shape {data.shape}")
    if not all(0 <= field < data.shape[1] * 8 // bits for field in order):
        raise ValueError(f"the fields {order} are not all within {data.shape[1]} bytes")
    out = np.empty((data.shape[0], len(order), data.shape[2]), np.uint8)
    if out.size:
        active().unpack_rows(data, bits, order, out)
    return out


def pack(codes: Data, bits: int, row_bytes: int) -> Data:
    """The low bits of int8 or uint8 codes as one bit stream per row, padded with zeros."""
    _check_rows(codes, bits, codes.shape[-1] if codes.ndim else 0, row_bytes)
    if not codes.size:
        return np.zeros((*codes.shape[:-1], row_bytes), np.uint8)
    out = np.empty((*codes.shape[:-1], row_bytes), np.uint8)
    active().pack(codes, bits, out)
    return out


def pack_rows(codes: Data, shift: int = 0) -> Data:
    """Codes `[n, m, k]` as bytes `[n, k]`: field `j` has the bits of row `j` from `shift` up."""
    fits = codes.dtype == np.uint8 and codes.ndim == 3 and codes.shape[1] in (2, 4, 8)
    if not fits or not 0 <= shift <= 8 - 8 // codes.shape[1]:
        raise ValueError(f"cannot pack the rows of {codes.dtype} {codes.shape} from bit {shift}")
    out = np.empty(codes.shape[::2], np.uint8)
    active().pack_rows(codes, 8 // codes.shape[1], shift, out)
    return out


def pick(tables: Data, starts: Data, codes: Data) -> Data:
    """`tables[r, starts[c] + codes[r, c]]`, or the row's last entry if that is past its end.

    `tables` has items of 2 or 4 bytes, `starts` is uint32, and `codes` is uint8.
    """
    fits = tables.ndim == 2 and tables.shape[1] and codes.shape == (len(tables), *starts.shape)
    types = tables.itemsize in (2, 4) and starts.dtype == np.uint32 and codes.dtype == np.uint8
    if not (fits and types and starts.ndim == 1):
        raise ValueError(f"cannot pick {codes.dtype} {codes.shape} from tables of {tables.shape}")
    out = np.empty(codes.shape, tables.dtype)
    if out.size:
        active().pick(tables, starts, codes, out)
    return out


def transpose(data: Data) -> Data:
    """A C-contiguous copy with the last two axes swapped."""
    if data.ndim < 2 or data.itemsize not in (1, 2, 4, 8):
        raise ValueError(f"cannot transpose {data.dtype} of shape {data.shape}")
    out = np.empty((*data.shape[:-2], data.shape[-1], data.shape[-2]), data.dtype)
    if out.size:
        active().transpose(data, out)
    return out


def decode_ggml(
    data: Data,
    block: BlockType,
    grid: Data,
    dtype: str = "float32",
    overflow: Overflow = "inf",
    out: Data | None = None,
) -> tuple[Data, int] | None:
    """As `decode`, for rows of whole GGML blocks. None if the backend has no kernel for them.

    `grid` has the int8 points that IQ1, IQ2 and IQ3 index, and is empty for other types. IQ1's
    are in eighths, and come twice: raised by one, then lowered by one.
    """
    _choose("the output format", dtype, _DECODED)
    _choose("overflow", overflow, _OVERFLOWS)
    name, values, size = block
    if data.dtype != np.uint8 or not data.ndim or data.shape[-1] % size:
        raise ValueError(f"{data.dtype} of shape {data.shape} is not rows of whole {name} blocks")
    out = _result(out, (*data.shape[:-1], data.shape[-1] // size * values), dtype)
    overflows: int | None = active().decode_ggml(data, block, grid, dtype, overflow, out)
    return None if overflows is None else (out, overflows)
