import math
import operator

import ml_dtypes
import numpy as np
import pytest

from qtool import kernels
from qtool.kernels import Binary, Blocking, Piece, Scaling
from qtool.kernels.dtypes import CARRIERS, E8M0, FLOAT4, FLOAT8, OUTPUT_FLOATS
from qtool.kernels.ggml import BLOCKS
from qtool.kernels.grid import blocks_touched
from qtool.schemes.ggml import grid_of
from tests.support import kernel_cases, scalar_kernels

pytestmark = pytest.mark.usefixtures("backend")
NAN_BITS = {"float32": 0x7FC00000, "float16": 0x7E00, "bfloat16": 0x7FC0}


def decoded(source, dtype="float32", overflow="inf"):
    return scalar_kernels.as_floats(kernels.decode(source, dtype, overflow)[0], dtype)


@pytest.mark.parametrize("dtype", [*FLOAT8, FLOAT4, E8M0, "float16", "bfloat16"])
def test_every_code_has_the_value_that_ml_dtypes_gives(dtype):
    size = CARRIERS[dtype].itemsize
    codes = np.arange(16 if dtype == FLOAT4 else 256**size, dtype=f"u{size}")
    with np.errstate(invalid="ignore"):
        expected = codes.view(getattr(ml_dtypes, dtype, np.float16)).astype(np.float64)
    scalar_kernels.assert_equal_floats(decoded(Piece(codes.view(CARRIERS[dtype]), dtype)), expected)
    assert kernels.largest(dtype) == expected[np.isfinite(expected)].max()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrowing_at_and_beside_every_tie(dtype):
    dropped = 13 if dtype == "float16" else 16
    starts = np.arange(1 << (32 - dropped), dtype=np.uint32) << dropped
    half = 1 << (dropped - 1)
    values = np.add.outer(starts, np.uint32([0, 1, half - 1, half, half + 1])).view(np.float32)
    values = values[~np.isnan(values)]
    with np.errstate(over="ignore"):
        expected = values.astype(getattr(ml_dtypes, dtype, np.float16))
    actual, overflows = kernels.decode(Piece(values, "float32"), dtype, "error")
    np.testing.assert_array_equal(actual.view(np.uint16), expected.view(np.uint16))
    assert overflows == np.count_nonzero(np.isinf(expected) & np.isfinite(values)) > 0


@pytest.mark.parametrize("dtype", OUTPUT_FLOATS)
@pytest.mark.parametrize("overflow", kernel_cases.OVERFLOWS)
def test_nan_has_one_pattern_and_saturation_caps_infinity(dtype, overflow):
    values = np.uint32([0x7F800001, 0xFFFFFFFF, 0x7FFFFFFF, 0x7F800000, 0xFF800000])
    data, overflows = kernels.decode(Piece(values.view(np.float32), "float32"), dtype, overflow)
    assert data[:3].view(f"u{data.itemsize}").tolist() == [NAN_BITS[dtype]] * 3
    top = kernels.largest(dtype) if overflow == "saturate" else math.inf
    assert scalar_kernels.as_floats(data[3:], dtype).tolist() == [top, -top]
    assert overflows == 0


@pytest.mark.parametrize("dtype", OUTPUT_FLOATS)
@pytest.mark.parametrize("source", ["float64", "int32", "uint32", "int64", "uint64"])
def test_wide_sources_are_rounded_once(source, dtype):
    top = 52 if source == "float64" else np.iinfo(source).max.bit_length() - 1
    ties = [(1 << top) + (odd << (top - bits)) for bits in (8, 11, 24) for odd in (1, 3)]
    values = [tie + nudge for tie in ties for nudge in (-1, 0, 1)]
    if source == "float64":
        values = [value * 2.0**shift for value in values for shift in (-190, -70, -52, 76)]
    if not source.startswith("u"):
        values += [-value for value in values]
    expected = [scalar_kernels.round_to(value, dtype) for value in values]
    data, overflows = kernels.decode(Piece(np.array(values, source), source), dtype, "error")
    scalar_kernels.assert_equal_floats(scalar_kernels.as_floats(data, dtype), expected)
    assert overflows == sum(map(math.isinf, expected))


@pytest.mark.parametrize("source", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("zero_point", [-(2**31), -1, 129, 2**24 + 1, 2**31 - 1])
def test_the_zero_point_is_subtracted_exactly(source, zero_point):
    limits = np.iinfo(source)
    near = [zero_point + 1, zero_point + 2**24 + 1, zero_point + 2**62 + 2**38 + 1]
    codes = [code for code in (limits.min, limits.max, *near) if limits.min <= code <= limits.max]
    scaling = Scaling(Blocking((9,), (0,)), np.float32([1]), np.int32([zero_point]))
    expected = [scalar_kernels.round_to(code - zero_point) for code in codes]
    assert decoded(Piece(np.array(codes, source), source, scaling)).tolist() == expected


@pytest.mark.parametrize("seed", range(40))
def test_each_value_takes_the_parameters_of_its_block(seed):
    rng = np.random.default_rng(seed)
    shape = kernel_cases.any_shape(rng)
    blocking = kernel_cases.any_blocking(rng, shape)
    grid = blocks_touched(shape, blocking)
    scale, bias = (np.array(rng.standard_normal(grid), np.float32) for _ in range(2))
    zero_point = np.array(rng.integers(-128, 128, grid), np.int32)
    codes = kernel_cases.stored(rng, "int8", shape)
    expected = np.empty(shape)
    for index in np.ndindex(shape):
        block = scalar_kernels.block_of(index, blocking)
        expected[index] = np.float32(codes[index] - zero_point[block]) * scale[block] + bias[block]
    piece = Piece(codes, "int8", Scaling(blocking, scale, zero_point, bias))
    scalar_kernels.assert_equal_floats(decoded(piece), expected)


def test_a_table_replaces_the_codes_and_a_code_beyond_it_is_nan():
    scaling = Scaling(Blocking((4,), (0,)), np.float32([2]))
    piece = Piece(np.uint8([2, 0, 3, 200]), "uint8", scaling, np.float32([5, 6, -7]))
    scalar_kernels.assert_equal_floats(decoded(piece), [-14, 10, math.nan, math.nan])


def test_booleans_keep_their_byte_and_anything_nonzero_is_true():
    assert decoded(Piece(np.uint8([0, 1, 255]).view(bool), "bool")).tolist() == [0, 1, 255]
    for dtype, tiny in (("float32", 1e-45), ("float64", 1e-300)):
        data, _ = kernels.decode(Piece(np.array([0, -0.0, tiny, np.nan], dtype), dtype), "bool")
        assert data.view(np.uint8).tolist() == [0, 0, 1, 1]


def extreme(choose):
    def function(a, b):
        if math.isnan(a) or math.isnan(b):
            return math.nan
        return choose(a, b, key=lambda value: (value, math.copysign(1, value)))

    return function


OPERATIONS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
    "div": operator.truediv,
    "min": extreme(min),
    "max": extreme(max),
    "squared_diff": lambda a, b: (a - b) * (a - b),
    "power": lambda a, b: np.float32(np.longdouble(a) ** np.longdouble(b)),
    "prelu": lambda a, b: a if a > 0 else a * b,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "less": operator.lt,
    "less_equal": operator.le,
}


@pytest.mark.parametrize("operation", kernels.ARITHMETIC + kernels.COMPARISONS)
def test_operations_on_every_pair_of_awkward_values(operation):
    values = np.concatenate([kernel_cases.SPECIAL, np.float32([1, -1, 2, -3, 0.1, 4097])])
    with np.errstate(all="ignore"):
        expected = np.array([[OPERATIONS[operation](a, b) for b in values] for a in values], float)
    row = Piece(values, "float32")
    for i in range(len(values)):
        single = Piece(values[i, ...], "float32")
        scalar_kernels.assert_equal_floats(decoded(Binary(operation, single, row)), expected[i])
        scalar_kernels.assert_equal_floats(decoded(Binary(operation, row, single)), expected[:, i])


@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
def test_c_has_a_kernel_for_every_ggml_type_and_numpy_declines(block, backend):
    found = kernels.decode_ggml(np.zeros(block.nbytes, np.uint8), block, grid_of(block.name))
    assert found is None if backend == "numpy" else found[0].shape == (block.values,)
