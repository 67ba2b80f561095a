import numpy as np
import pytest

from qtool import kernels
from qtool.kernels.operands import LineSums, Piece

pytestmark = pytest.mark.usefixtures("backend")


def zeros(rows, columns):
    return LineSums(np.zeros((3, rows), np.float32), np.zeros((3, columns), np.float32))


@pytest.mark.parametrize("shape", [(1, 1), (700, 1), (200, 7), (33, 64), (5, 513), (1, 2000)])
def test_each_line_gets_the_sums_of_its_finite_pairs(shape):
    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, *shape)).astype(np.float32)
    a[random.random(shape) < 0.002], b[random.random(shape) < 0.002] = np.nan, np.inf
    pieces, lines = (Piece(a.ravel(), "float32"), Piece(b.ravel(), "float32")), zeros(*shape)
    assert kernels.error_sums(*pieces, lines=lines) == kernels.error_sums(*pieces)
    squares = np.where(np.isfinite(a + b), np.float64([a, b, b - a]) ** 2, 0)
    np.testing.assert_allclose(lines.rows, squares.sum(2), 1e-5)
    np.testing.assert_allclose(lines.columns, squares.sum(1), 1e-5)


@pytest.mark.parametrize("shape", [(3, 5), (2, 4), (12, 0)])
def test_lines_of_another_size_are_refused(shape):
    piece = Piece(np.ones(12, np.float32), "float32")
    with pytest.raises(ValueError):
        kernels.error_sums(piece, piece, lines=zeros(*shape))
