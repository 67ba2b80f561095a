"""Quantizing, dequantizing and elementwise operations on tensors in memory."""

import warnings
from dataclasses import replace
from numbers import Real
from typing import Any, get_args

from qtool.api.interop import as_numpy
from qtool.api.qtensor import QTensor, as_tensor, parameter_options
from qtool.arrays import Array, Cast
from qtool.errors import QtoolError
from qtool.kernels.dtypes import OUTPUT_FLOATS
from qtool.kernels.operands import Data, Overflow
from qtool.ops.elementwise import OPERATIONS, nan_warning, number_tensor, result_of
from qtool.ops.run import Run
from qtool.schemes.fitting.encoding import Tally, encode_scaled
from qtool.schemes.recipe import Recipe, recipe_for
from qtool.schemes.settings import OUTPUT_KEYS, choice
from qtool.schemes.tensor import Tensor
from qtool.schemes.types import TYPES, type_name


def quantize(
    x: Any, type: Any = None, *, saturate: bool = True, threads: int | None = None, **options: Any
) -> QTensor:
    """Encode an array, or a QTensor's real values, as `type` (by default int8).

    The further keywords are `per_tensor`, `axis`, `group_size`, `block_shape`, `scale`,
    `zero_point`, `symmetric`, `asymmetric`, `rounding`, `method`, `scale_dtype` and `like`.
    With `saturate=False`, a value too large for a float8 type becomes infinity or NaN.
    """
    with Run(threads) as run:
        settings = run.settings(parameter_options(options | {"type": type}), OUTPUT_KEYS)
        if settings.type and settings.type not in TYPES:
            message = f"{settings.type} is not a quantized type; qtool.dequantize casts to floats"
            raise QtoolError("usage", message)
        tensor = _numeric(x)
        recipe = replace(recipe_for(tensor.shape, settings), saturate=saturate)
        return _encoded(tensor.data, recipe, tensor.original_dtype, run.threads)


def dequantize(
    q: Any, dtype: Any = "auto", *, overflow: str = "error", threads: int | None = None
) -> Data:
    """The real values of a QTensor, or a plain array cast, as float32, float16 or bfloat16.

    `auto` is the dtype that the tensor was quantized from if that is known, else float32.
    `overflow` says what a value too large for the dtype does: "error", "saturate" or "inf".
    """
    tensor, name = _numeric(q), type_name(dtype or "auto", ("auto", *OUTPUT_FLOATS), "dtype")
    name = (tensor.dtype or "float32") if name == "auto" else name
    policy = choice("overflow", overflow, get_args(Overflow))
    advice = 'choose a wider dtype, overflow="saturate" or overflow="inf"'
    return as_numpy(Cast(tensor.data, name, policy, advice), threads)


def elementwise(
    op: str, a: Any, b: Any, *, threads: int | None = None, **options: Any
) -> QTensor | Data:
    """`op(a, b)` on the real values of QTensors, arrays or numbers, with NumPy's broadcasting.

    The keywords are those of `quantize`, and `type`. The result has `a`'s type unless that says
    otherwise (`b`'s, if `a` is a number), and is an array if the type is not a quantized one.
    """
    with Run(threads) as run:
        op = choice("op", op, OPERATIONS)
        settings = run.settings(parameter_options(options), OUTPUT_KEYS)
        x, y = (number_tensor(float(v)) if isinstance(v, Real) else _numeric(v) for v in (a, b))
        model = y if isinstance(a, Real) else x
        data, recipe = result_of(op, x, y, model, settings)
        if recipe is None:
            return as_numpy(data, run.threads)
        return _encoded(data, recipe, model.original_dtype, run.threads)


def _numeric(value: Any) -> Tensor:
    tensor = as_tensor(value)
    if tensor.type.startswith("complex"):
        raise QtoolError("usage", f"expected real numbers, not {tensor.type}")
    return tensor


def _encoded(data: Array, recipe: Recipe, dtype: str | None, threads: int) -> QTensor:
    tally = Tally()
    scaled = encode_scaled(data, recipe, tally, measure=False)
    tensor = Tensor("", scaled, recipe.qtype.name, scaled.block_shape, dtype=dtype)
    result = QTensor._of(tensor, threads)
    if nans := tally.totals()[2]:
        warnings.warn(nan_warning(nans), RuntimeWarning, stacklevel=3)
    return result
