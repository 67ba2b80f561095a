"""The C backend: puts arguments in the form that the kernels in `csrc` take.

A few rare cases are left to the NumPy backend, which is imported only then.
"""

from functools import cache, partial
from typing import Any

import numpy as np

from qtool.kernels._native import instruction_sets, run
from qtool.kernels.candidates import ScaleSearch
from qtool.kernels.codebooks import CodebookFit, CodebookSearch
from qtool.kernels.dtypes import CARRIERS, NF4, integer_bits, integer_range
from qtool.kernels.floats import FORMATS, TABULATED, ScaleFormat, code_values, nf4_thresholds
from qtool.kernels.ggml import BLOCKS, BlockType
from qtool.kernels.groups import Feedback, GroupFit, GroupSearch, Levels
from qtool.kernels.linear import formula_for
from qtool.kernels.operands import (
    Binary,
    Blocking,
    Data,
    LineSums,
    Operand,
    Overflow,
    Piece,
    Rounding,
    Scaling,
    Shape,
    is_wide,
)

_run = partial(run, len(instruction_sets()) - 1)
_contiguous = np.ascontiguousarray


def instruction_set() -> str:
    return instruction_sets()[-1]


@cache
def _coding(dtype: str) -> str | Data | None:
    """The name under which C reads a format, or its table. None for the rare ones it leaves."""
    if dtype in ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"):
        return dtype
    if dtype in TABULATED:
        return code_values(dtype)
    if dtype == "bool":
        return "uint8"
    return CARRIERS[dtype].name if integer_bits(dtype) in range(1, 17) or dtype == "int32" else None


def _scaling(scaling: Scaling, shape: Shape) -> tuple[Any, ...]:
    blocking, scale, zero_point, bias = scaling
    return (
        shape,
        blocking,
        _contiguous(scale, np.float32),
        None if zero_point is None else _contiguous(zero_point, np.int32),
        None if bias is None else _contiguous(bias, np.float32),
    )


def _source(source: Operand) -> tuple[Any, ...]:
    if not isinstance(source, Piece):
        return source.operation, _source(source.a), _source(source.b)
    data, dtype, scaling, table = source
    coding = _coding(dtype) if table is None else _contiguous(table, np.float32)
    if coding is None:
        from qtool.kernels.reference.values import real_values

        with np.errstate(all="ignore"):
            return data.size, "float32", _contiguous(real_values(source)), None
    return data.size, coding, _contiguous(data), scaling and _scaling(scaling, data.shape)


def decode(source: Operand, dtype: str, overflow: Overflow, out: Data) -> int:
    if is_wide(source):
        from qtool.kernels import reference

        return reference.decode(source, dtype, overflow, out)
    overflows: int = _run("decode", _source(source), dtype, overflow, out)[0]
    return overflows


@cache
def _encoder(dtype: str, rounding: Rounding, saturate: bool) -> tuple[Any, ...]:
    if integer_bits(dtype):
        return _coding(dtype), rounding, integer_range(dtype)
    if dtype == NF4:
        return _coding(dtype), "thresholds", nf4_thresholds()
    form = FORMATS[dtype]
    limits = form.mantissa_bits, form.min_exponent, form.ceiling(saturate)
    return _coding(dtype), "float", (*limits, form.sign_bit, form.nan_code)


def encode(
    source: Operand,
    dtype: str,
    scaling: Scaling,
    rounding: Rounding,
    saturate: bool,
    measure: bool,
    out: Data,
) -> tuple[Any, ...]:
    if isinstance(source, Binary) and not measure:
        _, a, b = source
        if formula := formula_for(source, Piece(out, dtype, scaling), rounding, _encode):
            operands = a.dtype.startswith("i"), _contiguous(a.data), _contiguous(b.data)
            _run("linear", out.size, *operands, formula, *integer_range(dtype), out)
            return 0, 0.0, 0.0
    return _encode(source, dtype, scaling, rounding, saturate, measure, out)


def _encode(
    source: Operand,
    dtype: str,
    scaling: Scaling,
    rounding: Rounding,
    saturate: bool,
    measure: bool,
    out: Data,
) -> tuple[Any, ...]:
    encoder = _encoder(dtype, rounding, saturate)
    return _run(
        "encode", _source(source), *encoder, _scaling(scaling, out.shape), bool(measure), out
    )


def ranges(
    source: Operand, shape: Shape, blocking: Blocking, low: Data, high: Data
) -> tuple[Any, ...]:
    return _run("ranges", _source(source), shape, blocking, low, high)


def error_sums(
    a: Operand, b: Operand, atol: float, rtol: float, lines: LineSums | None
) -> tuple[Any, ...]:
    outputs = lines and (lines.columns.shape[1], *lines)
    return _run("error_sums", _source(a), _source(b), float(atol), float(rtol), outputs)


def round_scale(scale: Data, form: ScaleFormat, out: Data) -> None:
    _run("round_scale", scale.size, _contiguous(scale), form, out)


def search(blocks: Piece, settings: ScaleSearch, scale: Data, zero_point: Data) -> None:
    _run("search", _source(blocks), blocks.data.shape[1], settings, scale, zero_point)


def fit_groups(values: Data, weights: Data, search: GroupSearch, fit: GroupFit) -> None:
    _run("fit_groups", search, *fit.unit.shape, _contiguous(values), _contiguous(weights), *fit)


def encode_q8_0(source: Operand, weights: Data, divisors: Data, out: Data) -> tuple[float, float]:
    arrays = map(_contiguous, (weights, divisors))
    signal, noise = _run("encode_q8_0", _source(source), len(weights) // 32, *arrays, out)
    return signal, noise


def fit_codebook(
    values: Data, weights: Data, search: CodebookSearch, shares: Data | None, fit: CodebookFit
) -> None:
    shares = None if shares is None else _contiguous(shares, np.float32)
    _run("fit_codebook", search, *fit.unit.shape, _contiguous(values), weights, shares, *fit)


def add_product(left: Data, right: Data, out: Data) -> None:
    _run("add_product", len(left), *right.shape, _contiguous(left), _contiguous(right), out)


def plan_feedback(moments: Data, feedback: Feedback) -> bool:
    return bool(_run("plan_feedback", len(moments), _contiguous(moments), *feedback)[0])


def round_groups(
    values: Data,
    levels: Levels,
    group_of: Data,
    parameters: tuple[Data, Data | None, Data | None],
    feedback: Feedback | None,
    out: Data,
) -> tuple[Any, ...]:
    sizes = *values.shape, parameters[0].shape[1]
    arrays = _contiguous(values, np.float32), _contiguous(group_of, np.uint8)
    given = (each if each is None else _contiguous(each, np.float32) for each in parameters)
    passing = feedback and (feedback.order, feedback.shares)
    return _run("round_groups", levels, *sizes, *arrays, *given, passing, out)


def unpack(data: Data, bits: int, signed: bool, high_first: bool, out: Data) -> None:
    rows = bits, out.size // out.shape[-1], out.shape[-1], data.shape[-1]
    _run("unpack", *rows, _contiguous(data), bool(signed), bool(high_first), out)


def unpack_rows(data: Data, bits: int, order: tuple[int, ...], out: Data) -> None:
    fields = np.array(order, np.uint8)
    _run("unpack_rows", bits, *data.shape, fields.size, _contiguous(data), fields, out)


def pack(codes: Data, bits: int, out: Data) -> None:
    rows = bits, codes.size // codes.shape[-1], codes.shape[-1], out.shape[-1]
    _run("pack", *rows, _contiguous(codes), out)


def pack_rows(codes: Data, bits: int, shift: int, out: Data) -> None:
    _run("pack_rows", bits, shift, *out.shape, _contiguous(codes), out)


def pick(tables: Data, starts: Data, codes: Data, out: Data) -> None:
    arrays = map(_contiguous, (tables, starts, codes))
    _run("pick", tables.itemsize, *tables.shape, starts.size, *arrays, out)


def transpose(data: Data, out: Data) -> None:
    *batch, rows, columns = data.shape
    if (
        data.strides[-1] != data.itemsize
        or min(rows, columns) < 4
        or (batch and rows * columns < 4096)
    ):
        from qtool.kernels import reference

        reference.transpose(data, out)
        return
    for index in np.ndindex(*batch) if batch else [()]:
        _run("transpose", data.itemsize, rows, columns, data[index], out[index])


def decode_ggml(
    data: Data, block: BlockType, grid: Data, dtype: str, overflow: Overflow, out: Data
) -> int:
    name = block.name if block == BLOCKS[block.name] else f"{block.name}_LONG"
    blocks = data.size // block.nbytes, _contiguous(data)
    overflows: int = _run("decode_ggml", name, *blocks, grid, dtype, overflow, out)[0]
    return overflows
