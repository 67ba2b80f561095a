import math

import ml_dtypes
import numpy as np
import pytest

from qtool import kernels
from qtool.kernels import Binary, Blocking, Piece, Scaling
from qtool.kernels.dtypes import E8M0, FLOAT4, FLOAT8, integer_range
from tests.support import kernel_cases, scalar_kernels

pytestmark = pytest.mark.usefixtures("backend")


def whole(scale, zero_point=None):
    """One scale for a vector of any length."""
    zero_points = None if zero_point is None else np.int32([zero_point])
    return Scaling(Blocking((1 << 30,), (0,)), np.float32([scale]), zero_points)


def encode(values, dtype, scaling=None, **options):
    piece = Piece(np.asarray(values, np.float32), "float32")
    return kernels.encode(piece, dtype, scaling or whole(1), **options)


def with_neighbours(values):
    values = np.asarray(values, np.float32)
    return np.concatenate([np.nextafter(values, np.float32(to)) for to in (-3e38, 3e38)] + [values])


@pytest.mark.parametrize("rounding", kernel_cases.ROUNDINGS)
@pytest.mark.parametrize("dtype", [*kernel_cases.INTEGERS, "int32"])
def test_integers_at_ties_and_limits(dtype, rounding):
    low, high = integer_range(dtype)
    for scale, zero_point in ((1, 0), (0.1, 1), (-0.37, high)):
        scale = float(np.float32(scale))
        centres = [0, low - zero_point, high - zero_point, 1 << 23]
        values = with_neighbours(np.add.outer(centres, np.arange(-3, 3, 0.5)).ravel() * scale)
        expected = [
            scalar_kernels.encode(x, scale, zero_point, dtype, rounding) for x in values.tolist()
        ]
        codes = encode(values, dtype, whole(scale, zero_point), rounding=rounding)
        assert codes.data.tolist() == expected


@pytest.mark.parametrize("dtype", ["int4", "uint8", "int16", "int32"])
def test_infinities_saturate_and_nan_is_counted_as_zero(dtype):
    low, high = integer_range(dtype)
    codes = encode([np.inf, 3e38, -np.inf, np.nan, -np.nan], dtype, whole(0.5, 3))
    assert (codes.data.tolist(), codes.nans) == ([high, high, low, 3, 3], 2)


@pytest.mark.parametrize("saturate", [True, False])
@pytest.mark.parametrize("dtype", [*FLOAT8, FLOAT4])
def test_small_floats_at_every_code_and_tie(dtype, saturate):
    table, top = kernels.code_values(dtype), kernels.largest(dtype)
    steps = np.unique(np.abs(table[np.isfinite(table)]))
    steps = np.append(steps, 2 * steps[-1] - steps[-2])
    values = np.append(with_neighbours([*steps, *(steps[1:] + steps[:-1]) / 2]), [1e30, np.inf])
    values = np.concatenate([values, -values]).astype(np.float32)
    capped = np.clip(values, -top, top) if saturate or dtype == FLOAT4 else values
    if dtype == FLOAT4:
        capped = capped + np.float32(0)  # as ONNX does
    with np.errstate(all="ignore"):
        expected = capped.astype(getattr(ml_dtypes, dtype)).view(np.uint8)
    np.testing.assert_array_equal(encode(values, dtype, saturate=saturate).data, expected)


@pytest.mark.parametrize("dtype", [*FLOAT8, FLOAT4, "nf4"])
def test_nan_gives_one_code_whatever_its_sign(dtype):
    codes = encode([np.nan, -np.nan], dtype)
    assert (codes.nans, codes.data[0]) == (2, codes.data[1])
    expected = math.nan if dtype in FLOAT8 else 0
    scalar_kernels.assert_equal_floats(kernels.code_values(dtype)[codes.data], [expected] * 2)


def test_nf4_takes_the_nearest_value_and_the_lower_at_a_midpoint():
    table = kernels.code_values("nf4")
    values = np.random.default_rng(0).uniform(-1.2, 1.2, 2000).astype(np.float32)
    nearest = np.abs(values[:, None].astype(float) - table).argmin(1)
    np.testing.assert_array_equal(encode(values, "nf4").data, nearest)
    assert encode((table[1:] + table[:-1]) / 2, "nf4").data.tolist() == list(range(15))


@pytest.mark.parametrize("dtype", ["uint3", "int8", "int16", "int32", FLOAT8[0], FLOAT4, "nf4"])
def test_measuring_covers_the_finite_inputs(dtype):
    values = np.random.default_rng(0).standard_normal(1300).astype(np.float32)
    values[[5, 700]] = np.inf, np.nan
    codes = encode(values, dtype, whole(0.3, 2), measure=True)
    restored = kernels.decode(Piece(codes.data, dtype, whole(0.3, 2)))[0]
    pairs = zip(values.tolist(), restored.tolist(), strict=True)
    finite = [(x, y) for x, y in pairs if math.isfinite(x)]
    assert codes.signal == pytest.approx(math.fsum(x * x for x, _ in finite), rel=1e-13)
    assert codes.noise == pytest.approx(math.fsum((y - x) ** 2 for x, y in finite), rel=1e-13)


@pytest.mark.parametrize("rounding", ["half_even", "half_away"])
@pytest.mark.parametrize("operation", ["add", "sub", "mul"])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_an_operator_on_every_pair_of_codes(dtype, operation, rounding):
    a, b = (codes.ravel().astype(dtype) for codes in np.indices((256, 256)))
    x = (a.astype(np.float32) - 3) * np.float32(0.05)
    y = (b.astype(np.float32) - 100) * np.float32(0.15)
    quotient = ({"add": x + y, "sub": x - y, "mul": x * y}[operation] / np.float32(0.1)).astype(
        float
    )
    away = np.sign(quotient) * np.floor(np.abs(quotient) + 0.5)
    expected = (np.rint(quotient) if rounding == "half_even" else away) + 7
    source = Binary(operation, Piece(a, dtype, whole(0.05, 3)), Piece(b, dtype, whole(0.15, 100)))
    codes = kernels.encode(source, dtype, whole(0.1, 7), rounding).data
    np.testing.assert_array_equal(codes, expected.clip(*integer_range(dtype)))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", E8M0])
def test_scales_round_up_to_a_positive_finite_value(dtype):
    stored = np.dtype(getattr(ml_dtypes, dtype, np.float16))
    values = np.arange(256**stored.itemsize, dtype=f"u{stored.itemsize}").view(stored)
    with np.errstate(invalid="ignore"):
        values = values.astype(np.float32)
    values = np.unique(values[np.isfinite(values) & (values > 0)])
    scales = np.append(with_neighbours(values), np.float32([0, 1e-45, 3.4e38, np.inf]))
    expected = values[np.searchsorted(values, scales).clip(max=len(values) - 1)]
    np.testing.assert_array_equal(kernels.round_scale(scales, dtype), expected)
    np.testing.assert_array_equal(kernels.round_scale(-scales, dtype), -expected)


def test_float32_scales_change_only_at_zero_and_infinity():
    rounded = kernels.round_scale(np.float32([0, 0.1, -np.inf]), "float32")
    assert rounded.tolist() == [2.0**-149, np.float32(0.1), -kernels.largest("float32")]
