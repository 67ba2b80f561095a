"""Pure array functions: all of qtool's arithmetic.

NumPy (`reference`) defines every result, and the C extension (`native`) delivers the same bytes
sooner. Inputs may have any rank, alignment and strides. Bad arguments raise `ValueError`.
"""

from qtool.kernels.api import (
    decode,
    decode_ggml,
    encode,
    error_sums,
    pack,
    pack_rows,
    pick,
    ranges,
    round_scale,
    search,
    transpose,
    unpack,
    unpack_rows,
)
from qtool.kernels.backends import available, backend, describe, using
from qtool.kernels.codebooks import fit_codebook
from qtool.kernels.floats import code_values, largest
from qtool.kernels.groups import add_product, encode_q8_0, fit_groups, plan_feedback, round_groups
from qtool.kernels.operands import (
    ARITHMETIC,
    COMPARISONS,
    Binary,
    Blocking,
    BlockRanges,
    Codes,
    Data,
    ErrorSums,
    Operand,
    Overflow,
    Piece,
    Rounding,
    Scaling,
    Shape,
)
