import numpy as np
import pytest

from qtool import kernels
from qtool.kernels import Blocking, Piece, Scaling
from qtool.kernels.dtypes import integer_range
from tests.support import kernel_cases

pytestmark = pytest.mark.usefixtures("backend")


def block_errors(blocks, dtype, scale, zero_point, rounding="half_even"):
    blocking = Blocking((1, blocks.data.shape[1]), (0, 0))
    scaling = Scaling(blocking, scale[:, None], zero_point[:, None])
    codes = kernels.encode(blocks, dtype, scaling, rounding).data
    restored = kernels.decode(Piece(codes, dtype, scaling))[0]
    return np.square(restored.astype(float) - kernels.decode(blocks)[0]).sum(1)


def test_the_result_is_storable_and_never_worse():
    for seed in range(150):
        call = kernel_cases.search(np.random.default_rng(seed))
        (blocks, dtype, *given), options = call.args, call.keywords
        scale, zero_point = call()
        before = block_errors(blocks, dtype, *given, options["rounding"])
        assert (block_errors(blocks, dtype, scale, zero_point, options["rounding"]) <= before).all()
        np.testing.assert_array_equal(kernels.round_scale(scale, options["scale_dtype"]), scale)
        assert options["negative"] or (scale > 0).all()
        np.testing.assert_array_equal(zero_point.clip(*integer_range(dtype)), zero_point)
        assert options["fit_zero_point"] or (zero_point == given[1]).all()
        empty = ~kernels.decode(blocks, "bool")[0].any(1)
        kernel_cases.assert_same(
            (scale[empty], zero_point[empty]), (given[0][empty], given[1][empty])
        )


@pytest.mark.parametrize("length", [32, 128, 2048])
@pytest.mark.parametrize("dtype", ["int2", "int3", "int4", "uint2", "uint4", "int8"])
@pytest.mark.parametrize("negative", [False, True])
def test_the_result_is_close_to_that_of_a_dense_search(dtype, length, negative):
    values = np.random.default_rng(0).standard_t(8, (8192 // length, length))
    blocks, asymmetric = Piece(values.astype(np.float32), "float32"), dtype.startswith("u")
    scale, zero_point = kernel_cases.minmax(blocks, dtype, asymmetric, "float32")
    factors = np.geomspace(0.1, 1.2, 60, dtype=np.float32)
    factors = [*factors, *-factors] if negative and not asymmetric else factors
    dense = np.min([block_errors(blocks, dtype, scale * f, zero_point) for f in factors], 0)
    options = {"scale_dtype": "float32", "rounding": "half_even", "negative": negative}
    found = kernels.search(blocks, dtype, scale, zero_point, fit_zero_point=asymmetric, **options)
    assert 10 * np.log10(block_errors(blocks, dtype, *found).sum() / dense.sum()) < 0.2


def test_a_block_gets_the_same_answer_whatever_its_company():
    values = np.random.default_rng(0).standard_normal((17, 5000)).astype(np.float32)
    scale = np.abs(values).max(1) / 7
    options = {"fit_zero_point": False, "negative": True, "scale_dtype": "float32"}

    def search(rows):
        blocks = Piece(values[rows], "float32")
        return kernels.search(blocks, "int4", scale[rows], None, rounding="half_even", **options)

    together, zero_point = search(slice(None))
    assert zero_point is None
    assert [search([row])[0][0] for row in range(17)] == together.tolist()
