"""Seeded calls of every kernel on awkward input, and a check that C answers them as NumPy does."""

import math
from functools import partial
from unittest import mock

import numpy as np
import pytest

from qtool import kernels
from qtool.arrays import InMemory, whole
from qtool.kernels import Binary, Blocking, Piece, Scaling, linear
from qtool.kernels.block_structs import BLOCK_STRUCTS
from qtool.kernels.codebook_structs import CODEBOOK_STRUCTS
from qtool.kernels.dtypes import (
    CARRIERS,
    FLOAT4,
    FLOAT8,
    NF4,
    OUTPUT_FLOATS,
    integer_bits,
    integer_range,
)
from qtool.kernels.ggml import BLOCKS, BlockType
from qtool.kernels.grid import blocks_touched
from qtool.schemes.fitting.candidates import block_search, group_search, levels_of
from qtool.schemes.fitting.codebook_blocks import codebook_search
from qtool.schemes.ggml import Blocks

SOURCES = [name for name, carrier in CARRIERS.items() if carrier.kind != "c"]
INTEGERS = [name for name in CARRIERS if 0 < integer_bits(name) <= 16]
TARGETS = [*INTEGERS, "int32", *FLOAT8, FLOAT4, NF4]
ROUNDINGS = ["half_even", "half_away", "to_zero"]
OVERFLOWS = ["error", "saturate", "inf"]
SPECIAL = np.array([0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -1e-39, 3.4e38, 65520, 0.5], "f4")


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def misplaced(rng, array):
    """The same values, read-only, and perhaps unaligned or strided."""
    way = rng.integers(4)
    if way == 0:
        array = np.frombuffer(b"x" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)
    elif way == 1:
        array = np.stack([array, array], -1)[..., 0]
    array = array.view()
    array.flags.writeable = False
    return array


def floats(rng, shape):
    """Mostly ordinary values, with ties, and sometimes the special ones."""
    values = np.array(rng.standard_normal(shape) * pick(rng, [0.02, 3, 200]), np.float32)
    if rng.random() < 0.3:
        values[...] = np.round(values * 4) / 4
    if rng.random() < 0.3:
        odd = rng.random(shape) < pick(rng, [0.002, 0.3])
        values = np.where(odd, rng.choice(SPECIAL, shape), values)
    return values


def stored(rng, dtype, shape):
    carrier = CARRIERS[dtype]
    if dtype in OUTPUT_FLOATS and rng.random() < 0.8:
        with kernels.using("numpy"):
            return kernels.decode(Piece(floats(rng, shape), "float32"), dtype)[0]
    top = 16 if dtype in (FLOAT4, NF4) and rng.random() < 0.8 else 256
    raw = rng.integers(0, top, math.prod(shape) * carrier.itemsize, np.uint8)
    return raw.view(carrier).reshape(shape)


def any_shape(rng):
    rank = pick(rng, [0, 1, 1, 2, 2, 2, 3, 4])
    sizes = [1, 2, 3, 7, 16, 32, 64, 100, 512, 1100, 2048]
    while math.prod(shape := tuple(pick(rng, sizes) for _ in range(rank))) > 9000:
        pass
    return shape


def any_blocking(rng, shape):
    blocks = tuple(pick(rng, [1, 1, 2, 5, 16, 32, 600, size, size, 1 << 40]) for size in shape)
    shifted = rng.random() < 0.4
    return Blocking(blocks, tuple(int(rng.integers(block)) * shifted for block in blocks))


def any_scaling(rng, shape, bias=False):
    blocking = any_blocking(rng, shape)
    grid = blocks_touched(shape, blocking)
    reach = pick(rng, [8, 128, 128, 1 << 16, 1 << 31])
    zero_point = np.array(rng.integers(-reach, reach, grid), np.int32)
    return Scaling(
        blocking,
        misplaced(rng, floats(rng, grid)),
        misplaced(rng, zero_point) if rng.random() < 0.5 else None,
        misplaced(rng, floats(rng, grid)) if bias else None,
    )


def any_piece(rng, shape):
    dtype = pick(rng, pick(rng, [SOURCES, OUTPUT_FLOATS, ["int8", "uint8"]]))
    data, table = stored(rng, dtype, shape), None
    if dtype == "uint8" and rng.random() < 0.3:
        table = floats(rng, pick(rng, [4, 16, 200, 256]))
        data = np.asarray(data & pick(rng, [15, 255]), np.uint8)
    scaling = any_scaling(rng, shape, rng.random() < 0.2) if rng.random() < 0.6 else None
    return Piece(misplaced(rng, data), dtype, scaling, table)


def any_operand(rng, shape):
    if rng.random() < 0.7:
        return any_piece(rng, shape)
    shapes = pick(rng, [(shape, shape), (shape, shape), ((), shape), (shape, ())])
    operation = pick(rng, kernels.ARITHMETIC + kernels.COMPARISONS)
    return Binary(operation, *(any_piece(rng, each) for each in shapes))


def decode(rng):
    dtype = pick(rng, [*OUTPUT_FLOATS, "bool"])
    return partial(kernels.decode, any_operand(rng, any_shape(rng)), dtype, pick(rng, OVERFLOWS))


def encode(rng):
    shape = any_shape(rng)
    options = pick(rng, ROUNDINGS), rng.random() < 0.5, rng.random() < 0.5
    target = pick(rng, TARGETS), any_scaling(rng, shape)
    return partial(kernels.encode, any_operand(rng, shape), *target, *options)


def quantized_operator(rng):
    """Two 8-bit tensors with one scale each, for which C has a path of its own."""
    size, dtype = pick(rng, [511, 512, 1500, 4096]), pick(rng, ["int8", "uint8"])

    def scaling():
        scale = pick(rng, [0.25, 0.5, rng.random(), rng.random(), -0.1, floats(rng, ()), 1e-6])
        zero_point = np.array([rng.integers(-140, 270)], np.int32)
        return Scaling(Blocking((size,), (0,)), np.array([scale], np.float32), zero_point)

    a, b = (Piece(misplaced(rng, stored(rng, dtype, (size,))), dtype, scaling()) for _ in "ab")
    source = Binary(pick(rng, ["add", "sub", "mul"]), a, b)
    target = pick(rng, ["int8", "uint8", "int4"])
    return partial(kernels.encode, source, target, scaling(), pick(rng, ROUNDINGS))


def proved_operator(rng):
    """The same, once its parameters have served so many values that C gets a formula for them."""
    return mock.patch.object(linear, "WORTH_PROVING", 0)(quantized_operator(rng))


def one_scale(rng):
    """Between float32 and 8-bit codes with one scale, for which C has paths of its own."""
    size, dtype = pick(rng, [511, 512, 1500, 4096]), pick(rng, ["int8", "uint8", "int4"])
    scale = np.array([pick(rng, [0.25, rng.random(), -0.1, floats(rng, ())])], np.float32)
    scaling = Scaling(Blocking((size,), (0,)), scale, np.array([rng.integers(-140, 270)], np.int32))
    if rng.integers(2):
        codes = misplaced(rng, stored(rng, dtype, (size,)))
        return partial(kernels.decode, Piece(codes, dtype, scaling))
    values = (rng.integers(-400, 400, size) / pick(rng, [8, 7.3])).astype(np.float32)
    values[rng.integers(size)] = pick(rng, [0, 0, 0, np.nan, np.inf, -1e30])
    source = Piece(misplaced(rng, values), "float32")
    return partial(kernels.encode, source, dtype, scaling, pick(rng, ROUNDINGS))


def round_scale(rng):
    dtype = pick(rng, [*OUTPUT_FLOATS, "float8_e4m3fn", "float8_e8m0fnu"])
    return partial(
        kernels.round_scale, misplaced(rng, stored(rng, "float32", any_shape(rng))), dtype
    )


def ranges(rng):
    shape = any_shape(rng)
    return partial(kernels.ranges, any_operand(rng, shape), any_blocking(rng, shape))


def error_sums(rng):
    shape = any_shape(rng)
    a = any_operand(rng, shape)
    b = a if rng.random() < 0.2 else any_operand(rng, shape)
    return partial(kernels.error_sums, a, b, pick(rng, [0, 1, math.inf]), pick(rng, [0, 0.5]))


def minmax(blocks, dtype, asymmetric, scale_dtype):
    """Parameters for a search to start from."""
    low, high = integer_range(dtype)
    values = kernels.decode(blocks)[0].astype(np.float64)
    least, most = values.min(1, initial=0), values.max(1, initial=0)
    middle = (low + high + 1) // 2
    exact = (
        (most - least) / (high - low) if asymmetric else np.maximum(most, -least) / (high - middle)
    )
    scale = kernels.round_scale(np.where(exact, exact, 1).astype(np.float32), scale_dtype)
    zero_point = np.rint(low - least / scale) if asymmetric else np.full(len(scale), middle)
    return scale, zero_point.clip(low, high).astype(np.int32)


def search(rng):
    shape = pick(rng, [1, 2, 7, 8, 9, 21]), pick(rng, [1, 2, 5, 16, 32, 32, 128, 300, 1100])
    sizes = rng.choice([0, 1e-44, 1e-38, 1e-20, 1e-7, 0.02, 1, 1, 1e6, 1e20, 1e38], (shape[0], 1))
    values = (rng.standard_t(4, shape) + pick(rng, [0, 0, 3, -9])) * sizes
    source = pick(rng, OUTPUT_FLOATS)
    blocks = Piece(kernels.decode(Piece(values, "float64"), source, "saturate")[0], source)
    dtype, scale_dtype = pick(rng, INTEGERS), pick(rng, OUTPUT_FLOATS)
    asymmetric = rng.random() < 0.5
    return partial(
        kernels.search,
        blocks,
        dtype,
        *minmax(blocks, dtype, asymmetric, scale_dtype),
        fit_zero_point=asymmetric,
        negative=rng.random() < 0.5,
        scale_dtype=scale_dtype,
        rounding=pick(rng, ROUNDINGS),
    )


def awkward_rows(rng, columns):
    """Finite rows of very different sizes, some of them off centre, sparse or full of ties."""
    rows = pick(rng, [1, 2, 7, 9, 35])
    sizes = rng.choice([0, 1e-44, 1e-30, 1e-7, 0.02, 0.02, 1, 1, 1e4, 1e20, 1e36], (rows, 1))
    values = rng.standard_t(4, (rows, columns)) + pick(rng, [0, 0, 3, -9])
    values = np.round(values * 2) / 2 if rng.random() < 0.2 else values
    return misplaced(
        rng, (values * sizes * (rng.random(columns) > pick(rng, [0, 0, 0.9]))).astype("f4")
    )


def fit_groups(rng):
    if rng.random() < 0.6:
        search = block_search(
            pick(rng, [*BLOCK_STRUCTS]), pick(rng, ["cover", "plain", "calibrated"])
        )
    else:
        element = pick(rng, ["int2", "int4", "uint4", "int8", NF4, FLOAT4, *FLOAT8[:2]])
        offset = pick(rng, ["none", "zero_point"]) if integer_bits(element) else "none"
        options = pick(rng, [1, 5, 32, 300]), offset, rng.random() < 0.5
        dtype = pick(rng, [*OUTPUT_FLOATS, "float8_e4m3fn", "float8_e8m0fnu"])
        search = group_search(element, 8 * (element == "uint4"), *options, dtype)
    columns = pick(rng, [1, 3]) * search.length * search.groups
    weights = (rng.random(columns) ** pick(rng, [0, 1, 8]) + 1e-6).astype(np.float32)
    return partial(kernels.fit_groups, awkward_rows(rng, columns), misplaced(rng, weights), search)


def encode_q8_0(rng):
    columns = 32 * pick(rng, [1, 3, 17])
    weights = (rng.random(columns) ** pick(rng, [0, 1, 8]) + 1e-6).astype(np.float32)
    values = np.clip(awkward_rows(rng, columns), -127 * 65504, 127 * 65504)  # others are refused
    divisors = np.arange(127, 119, -1, dtype=np.float32)
    source = Piece(misplaced(rng, values), "float32")
    if rng.random() < 0.5:
        source = Piece(misplaced(rng, np.clip(values, -65504, 65504).astype("f2")), "float16")
    return partial(kernels.encode_q8_0, source, misplaced(rng, weights), divisors)


def fit_codebook(rng):
    search = codebook_search(pick(rng, [*CODEBOOK_STRUCTS])).search
    search = search._replace(tries=search.tries[[0, -1]])  # two show all that more would
    has_shares = rng.random() < 0.5
    columns = 256 * (1 if has_shares else pick(rng, [1, 2]))
    weights = (rng.random(columns) ** pick(rng, [0, 1, 8]) + 1e-6).astype(np.float32)
    values = np.clip(awkward_rows(rng, columns), -1e6, 1e6)  # larger ones are refused
    shares = (rng.standard_normal((256, 256)) / 30).astype(np.float32) if has_shares else None
    sizes = np.full(columns, 0.003, np.float32)
    return partial(kernels.fit_codebook, misplaced(rng, values), weights, sizes, search, shares)


def add_product(rng):
    rows, depth, columns = (pick(rng, [0, 1, 3, 16, 21, 21, 270]) for _ in range(3))
    shapes = (rows, depth), (depth, columns), (rows, columns)
    left, right, start = (rng.standard_normal(shape).astype(np.float32) for shape in shapes)

    def call(left, right):
        out = start.copy()
        kernels.add_product(left, right, out)
        return out

    return partial(call, misplaced(rng, left), misplaced(rng, right))


def second_moments(rng, size):
    """Those of correlated inputs of unequal sizes, or now and then of too few of them."""
    inputs = rng.standard_normal((pick(rng, [1, 3, 3, 3]) * size // 2 + 1, size)) + pick(
        rng, [0, 1]
    )
    inputs *= np.exp(rng.standard_normal(size))
    return (inputs.T @ inputs).astype(np.float32)


def plan_feedback(rng):
    moments = second_moments(rng, pick(rng, [1, 2, 7, 32, 33, 50] * 5 + [256]))
    return partial(kernels.plan_feedback, misplaced(rng, moments))


def round_groups(rng):
    columns, length = pick(rng, [1, 3, 32, 45] * 5 + [256]), pick(rng, [1, 16, 32, 256])
    values, group_of = awkward_rows(rng, columns), np.arange(columns) // length
    levels = levels_of(pick(rng, ["int2", "uint4", "int8", NF4, FLOAT4, FLOAT8[0]]))[0]
    sizes = np.abs(values).max(1, keepdims=True) / np.float32(max(levels.high, 2))
    scale = sizes * rng.choice(np.float32([1, 1, -1, 0.5, 0]), (len(values), group_of[-1] + 1))
    zero_point = rng.integers(-2, 2, scale.shape).astype("f4") if rng.random() < 0.3 else None
    offset = scale * np.float32(-1.5) if rng.random() < 0.3 else None
    with kernels.using("numpy"):
        feedback = kernels.plan_feedback(second_moments(rng, columns))
    parameters = misplaced(rng, scale), zero_point, offset
    return partial(kernels.round_groups, values, levels, group_of, *parameters, feedback)


def pack_rows(rng):
    fields = pick(rng, [2, 4, 8])
    codes = stored(rng, "uint8", (pick(rng, [1, 3]), fields, pick(rng, [1, 4, 16, 35])))
    return partial(kernels.pack_rows, misplaced(rng, codes), int(rng.integers(5)))


def rows_of_bits(rng):
    bits, count = pick(rng, [1, 2, 3, 4, 4, 4, 5, 6, 7, 8]), int(rng.integers(150))
    return pick(rng, [(), (3,), (2, 2)]), bits, count, -(-count * bits // 8) + pick(rng, [0, 0, 9])


def unpack(rng):
    rows, bits, count, row_bytes = rows_of_bits(rng)
    data = misplaced(rng, stored(rng, "uint8", (*rows, row_bytes)))
    options = {"signed": rng.random() < 0.5, "high_first": bits == 4 and rng.random() < 0.5}
    return partial(kernels.unpack, data, bits, count, **options)


def pack(rng):
    rows, bits, count, row_bytes = rows_of_bits(rng)
    codes = stored(rng, pick(rng, ["int8", "uint8"]), (*rows, count))
    return partial(kernels.pack, misplaced(rng, codes), bits, row_bytes)


def unpack_rows(rng):
    bits, run_bytes = pick(rng, [1, 2, 4]), pick(rng, [1, 4])
    data = stored(rng, "uint8", (pick(rng, [1, 3]), run_bytes, pick(rng, [1, 31, 32, 100])))
    order = tuple(rng.permutation(8 * run_bytes // bits).tolist())
    return partial(kernels.unpack_rows, misplaced(rng, data), bits, order)


def pick_entries(rng):
    rows, entries, columns = (pick(rng, [1, 3, 48, 131]) for _ in range(3))
    tables = stored(rng, pick(rng, ["int16", "int32"]), (rows, entries))
    choices = [0, 1, max(entries - 16, 0), max(entries - 15, 0), entries, 2**32 - 1]
    starts = rng.choice(choices[: pick(rng, [3, 3, 4, 6])], columns).astype(np.uint32)
    codes = stored(rng, "uint8", (rows, columns)) >> pick(rng, [0, 4])
    return partial(kernels.pick, *(misplaced(rng, array) for array in (tables, starts, codes)))


def transpose(rng):
    shape = (
        *pick(rng, [(), (), (2,)]),
        pick(rng, [1, 5, 16, 70, 300]),
        pick(rng, [4, 33, 64, 130]),
    )
    data = stored(rng, pick(rng, ["uint8", "int16", "int32", "int64"]), shape)
    return partial(
        kernels.transpose, misplaced(rng, data)[..., :: pick(rng, [1, -1]), rng.integers(3) :]
    )


def decode_ggml(rng):
    """NumPy's side is the `gguf` package, for the types that it has."""
    pytest.importorskip("gguf")
    block = pick(rng, [*BLOCKS.values(), BlockType("Q2_0", 128, 34)])
    data = misplaced(rng, stored(rng, "uint8", (2, pick(rng, [1, 2, 17]) * block.nbytes)))
    blocks = Blocks(InMemory(data), block)
    return partial(
        blocks.decode, whole(blocks.shape), pick(rng, OUTPUT_FLOATS), pick(rng, OVERFLOWS)
    )


def every_float16(rng):
    """Widened, and narrowed again after a scaling that makes ties, subnormals and overflows."""
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(1, -1).repeat(5, 0)
    scales = np.float32([[1], [0.5], [1.5], [1 + 2**-11], [rng.random()]])
    piece = Piece(halves, "float16", Scaling(Blocking((1, 1 << 16), (0, 0)), scales))
    return partial(kernels.decode, piece, "float16", "error")


KERNELS = [
    decode,
    decode_ggml,
    encode,
    quantized_operator,
    proved_operator,
    one_scale,
    ranges,
    error_sums,
    round_scale,
    search,
    fit_groups,
    fit_codebook,
    encode_q8_0,
    add_product,
    plan_feedback,
    round_groups,
    pack_rows,
    unpack,
    unpack_rows,
    pack,
    pick_entries,
    transpose,
]


def assert_same(actual, expected, label=""):
    """Arrays have the same bytes and counts are equal. Sums may differ in their last digits."""
    if isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
        bits = f"u{expected.itemsize}"
        np.testing.assert_array_equal(actual.view(bits), expected.view(bits), label)
    elif isinstance(expected, kernels.ErrorSums):
        # The one sum whose terms can cancel.
        assert abs(actual.ab - expected.ab) <= 1e-12 * math.sqrt(expected.aa * expected.bb), label
        assert_same(tuple(actual._replace(ab=0)), tuple(expected._replace(ab=0)), label)
    elif isinstance(expected, tuple):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs, label)
    elif isinstance(expected, float):
        np.testing.assert_allclose(actual, expected, rtol=1e-12, err_msg=label)
    else:
        assert actual == expected, label


def assert_backends_agree(kernel, seeds):
    if kernel is fit_codebook:  # which NumPy takes a hundred times longer over than the others
        seeds = seeds[: len(seeds) // 16 + 4]
    for seed in seeds:
        call = kernel(np.random.default_rng(seed))
        with kernels.using("numpy"):
            expected = call()
        with kernels.using("native"):
            assert_same(call(), expected, f"{kernel.__name__}, seed {seed}")
