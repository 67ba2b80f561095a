"""Rounding real values to an output format."""

import numpy as np

from qtool.kernels.floats import largest
from qtool.kernels.ggml import BlockType
from qtool.kernels.operands import Data, Operand, Overflow, Piece, is_wide
from qtool.kernels.reference.values import real_values, wide_difference

_INFINITY = {"float32": 0x7F800000, "float16": 0x7C00, "bfloat16": 0x7F80}
_NAN = {"float32": 0x7FC00000, "float16": 0x7E00, "bfloat16": 0x7FC0}


@np.errstate(all="ignore")
def decode(source: Operand, dtype: str, overflow: Overflow, out: Data) -> int:
    if isinstance(source, Piece) and is_wide(source):
        data = np.atleast_1d(source.data)
        values = wide_difference(data, 0) if "int64" in source.dtype else data.astype(np.float64)
    else:
        values = real_values(source)
    out = np.atleast_1d(out)
    if dtype == "bool":
        np.not_equal(values, 0, out=out)
        return 0
    if overflow == "saturate":
        values = np.clip(values, -largest(dtype), largest(dtype))
    if dtype == "bfloat16":
        _to_bfloat16(values, out)
    else:
        out[...] = values
    bits = out.view(f"u{out.itemsize}")
    np.copyto(bits, _NAN[dtype], where=np.isnan(values), casting="unsafe")
    if overflow != "error":
        return 0
    infinite = bits << 1 == _INFINITY[dtype] << 1
    return int(np.count_nonzero(np.isfinite(values[infinite])))


def _to_bfloat16(values: Data, out: Data) -> None:
    single = values.astype(np.float32, copy=False)
    bits = single.view(np.uint32)
    if values.dtype == np.float64:
        # Rounding to odd keeps the second rounding from seeing a tie that is not there.
        bits = (bits - (np.abs(single) > np.abs(values))) | (single != values)
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    np.right_shift(rounded, 16, out=out, casting="unsafe")


def decode_ggml(
    data: Data, block: BlockType, grid: Data, dtype: str, overflow: Overflow, out: Data
) -> None:
    """Decline every type: the `gguf` package is the NumPy implementation of them all."""
