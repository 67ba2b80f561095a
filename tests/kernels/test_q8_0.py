"""The quick Q8_0 kernel, whose search is in fixed point, against the same search in float64."""

import numpy as np
import pytest

from qtool import kernels

DIVISORS = np.arange(127, 119, -1, dtype=np.float32)


@pytest.mark.parametrize("size", [1e-4, 0.02, 1e6])
@pytest.mark.parametrize("heaviest", [1, 50])
def test_it_finds_nearly_the_least_weighted_error(size, heaviest):
    random = np.random.default_rng(0)
    values = (size * random.standard_normal((2000, 32))).astype(np.float32)
    weights = np.where(np.arange(32) == 5, heaviest, 1).astype(np.float32)

    blocks, _, _ = kernels.encode_q8_0(kernels.Piece(values, "float32"), weights, DIVISORS)

    decoded = blocks[:, :2].copy().view("<f2").astype(float) * blocks[:, 2:].view(np.int8)
    exact = np.abs(values).max(1) / DIVISORS[:, None]
    nearest = exact.astype(np.float16)
    scales = np.where(nearest < exact, np.nextafter(nearest, np.float16("inf")), nearest)
    scales = scales.astype(float)[..., None]
    least = (np.square(np.rint(values / scales) * scales - values) @ weights).min(0)
    assert (np.square(decoded - values) @ weights).sum() == pytest.approx(least.sum(), rel=2e-3)
