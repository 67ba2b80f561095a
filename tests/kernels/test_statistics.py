import math

import numpy as np
import pytest

from qtool import kernels
from qtool.kernels import ErrorSums, Piece
from tests.support import kernel_cases, scalar_kernels

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("seed", range(40))
def test_ranges_hold_zero_and_each_blocks_finite_values(seed):
    rng = np.random.default_rng(seed)
    shape = kernel_cases.any_shape(rng)
    values, blocking = kernel_cases.floats(rng, shape), kernel_cases.any_blocking(rng, shape)
    grid = tuple(i + 1 for i in scalar_kernels.block_of([size - 1 for size in shape], blocking))
    low, high = np.zeros(grid, np.float32), np.zeros(grid, np.float32)
    for index, value in np.ndenumerate(values):
        if math.isfinite(value):
            block = scalar_kernels.block_of(index, blocking)
            low[block], high[block] = min(low[block], value), max(high[block], value)
    expected = low, high, np.isnan(values).sum(), np.isinf(values).sum()
    kernel_cases.assert_same(kernels.ranges(Piece(values, "float32"), blocking), expected)


@pytest.mark.parametrize("seed", range(30))
def test_error_sums_match_exact_sums(seed):
    rng = np.random.default_rng(seed)
    a, b = kernel_cases.floats(rng, 1500), kernel_cases.floats(rng, 1500)
    pairs = list(zip(a.tolist(), b.tolist(), strict=True))
    finite = {i: pair for i, pair in enumerate(pairs) if all(map(math.isfinite, pair))}
    errors = {i: abs(y - x) for i, (x, y) in finite.items()}
    terms = [(x * x, y * y, x * y, (y - x) ** 2, abs(y - x)) for x, y in finite.values()]
    expected = ErrorSums(
        len(finite),
        *map(math.fsum, zip(*terms, strict=True)),
        max(errors.values()),
        max(errors, key=errors.get),
        sum(errors[i] > 0.25 + 0.5 * abs(x) for i, (x, _) in finite.items()),
        sum(str(x) != str(y) for i, (x, y) in enumerate(pairs) if i not in finite),
    )
    actual = kernels.error_sums(Piece(a, "float32"), Piece(b, "float32"), 0.25, 0.5)
    kernel_cases.assert_same(actual, expected)


@pytest.mark.parametrize(("nans", "worst"), [(0, 0), (3, 3), (600, 600), (700, -1)])
def test_with_no_error_the_worst_position_is_the_first_finite_one(nans, worst):
    piece = Piece(np.float32([np.nan] * nans + [1] * (700 - nans)), "float32")
    sums = kernels.error_sums(piece, piece)
    assert (sums.finite, sums.worst, sums.max_d, sums.mismatched) == (700 - nans, worst, 0, 0)
