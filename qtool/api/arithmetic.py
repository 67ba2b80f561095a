"""Quantizing, dequantizing and elementwise operations on tensors in memory."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from numbers import Real
from typing import Any, get_args

import numpy as np

from qtool.api.interop import Out, as_numpy
from qtool.api.qtensor import QTensor, as_tensor, parameter_options
from qtool.arrays import Array, Cast, InMemory, View
from qtool.commands.elementwise import OPERATIONS, nan_warning, number_tensor, result_of
from qtool.commands.run import Run
from qtool.errors import QtoolError
from qtool.kernels.dtypes import OUTPUT_FLOATS
from qtool.kernels.operands import Data, Overflow
from qtool.schemes.fitting.encoding import encode_scaled
from qtool.schemes.fitting.tally import Tally
from qtool.schemes.recipe import Recipe, recipe_for
from qtool.schemes.scaled import Scaled
from qtool.schemes.settings import OUTPUT_KEYS, choice
from qtool.schemes.tensor import Tensor
from qtool.schemes.types import TYPES, type_name


def quantize(
    x: Any,
    type: Any = None,
    *,
    saturate: bool = True,
    out: Data | None = None,
    threads: int | None = None,
    **options: Any,
) -> QTensor:
    """Encode an array, or a QTensor's real values, as `type` (by default int8).

    The further keywords are `per_tensor`, `axis`, `group_size`, `block_shape`, `scale`,
    `zero_point`, `symmetric`, `asymmetric`, `rounding`, `method`, `scale_dtype` and `like`.
    With `saturate=False`, a value too large for a float8 type becomes infinity or NaN.
    `out` is an array to hold the codes.
    """
    with Run(threads) as run:
        settings = run.options.settings(parameter_options(options | {"type": type}), OUTPUT_KEYS)
        if settings.type and settings.type not in TYPES:
            message = f"{settings.type} is not a quantized type; qtool.dequantize casts to floats"
            raise QtoolError("usage", message)
        tensor = _numeric(x)
        recipe = replace(recipe_for(tensor.shape, settings), saturate=saturate)
        return _encoded(
            tensor.data, recipe, tensor.original_dtype, run.scheduler.threads, _out(out, tensor)
        )


def dequantize(
    q: Any,
    dtype: Any = "auto",
    *,
    overflow: str = "error",
    out: Data | None = None,
    threads: int | None = None,
) -> Data:
    """The real values of a QTensor, or a plain array cast, as float32, float16 or bfloat16.

    `auto` is the dtype of `out`, else the one that the tensor was quantized from, else float32.
    `overflow` says what a value too large for the dtype does: "error", "saturate" or "inf".
    """
    tensor, name = _numeric(q), type_name(dtype or "auto", ("auto", *OUTPUT_FLOATS), "dtype")
    if name == "auto":
        given = out.dtype.name if isinstance(out, np.ndarray) else None
        name = given if given in OUTPUT_FLOATS else tensor.dtype or "float32"
    policy = choice("overflow", overflow, get_args(Overflow))
    advice = 'choose a wider dtype, overflow="saturate" or overflow="inf"'
    return _plain(Cast(tensor.data, name, policy, advice), threads, _out(out, tensor))


def elementwise(
    op: str, a: Any, b: Any, *, out: Data | None = None, threads: int | None = None, **options: Any
) -> QTensor | Data:
    """`op(a, b)` on the real values of QTensors, arrays or numbers, with NumPy's broadcasting.

    The keywords are those of `quantize`, and `type`. The result has `a`'s type unless that says
    otherwise (`b`'s, if `a` is a number), and is an array if the type is not a quantized one.
    `out` is an array to hold its codes or values.
    """
    with Run(threads) as run:
        op = choice("op", op, OPERATIONS)
        settings = run.options.settings(parameter_options(options), OUTPUT_KEYS)
        x, y = (number_tensor(float(v)) if isinstance(v, Real) else _numeric(v) for v in (a, b))
        model = y if isinstance(a, Real) else x
        data, recipe = result_of(op, x, y, model, settings)
        if recipe is None:
            return _plain(data, run.scheduler.threads, _out(out, x, y))
        return _encoded(data, recipe, model.original_dtype, run.scheduler.threads, _out(out, x, y))


def _numeric(value: Any) -> Tensor:
    tensor = as_tensor(value)
    if tensor.type.startswith("complex"):
        raise QtoolError("usage", f"expected real numbers, not {tensor.type}")
    return tensor


def _out(array: Any, *operands: Tensor) -> Out | None:
    return None if array is None else Out(array, [x for t in operands for x in _memory(t.data)])


def _memory(array: Array | None) -> Iterator[Data]:
    if isinstance(array, Scaled):
        for part in (array.codes, array.scale, array.zero_point):
            yield from _memory(part)
    elif isinstance(array, View):
        yield from _memory(array.source)
    elif isinstance(array, InMemory):
        yield array.data


def _plain(data: Array, threads: int | None, out: Out | None) -> Data:
    if out is None:
        return as_numpy(data, threads)
    out.filled(data, threads)
    result: Data = out.array
    return result


def _encoded(
    data: Array, recipe: Recipe, dtype: str | None, threads: int, out: Out | None
) -> QTensor:
    tally = Tally()
    scaled = encode_scaled(data, recipe, tally, measure=False)
    if out:
        codes = InMemory(out.filled(scaled.codes, threads), scaled.codes.dtype)
        scaled = scaled.with_parts(codes, scaled.scale, scaled.zero_point)
    tensor = Tensor("", scaled, recipe.qtype.name, scaled.block_shape, dtype=dtype)
    result = QTensor._of(tensor, threads, has_codes=bool(out))
    if nans := tally.totals().nans:
        warnings.warn(nan_warning(nans), RuntimeWarning, stacklevel=3)
    return result
