"""Statistics follow their matrices through the steps of a conversion."""

import numpy as np
import pytest

from qtool.arrays import InMemory
from qtool.calibration.rearranging import rearranged
from qtool.models.rules.steps import Permute
from qtool.schemes.fitting.hessians import Hessian
from qtool.schemes.moments import SPAN, MatrixMoments, Moments, spans


def whole_hessian(moments):
    """As error feedback sees it, without the damping."""
    hessian, parts = Hessian(MatrixMoments(moments, ())), spans(slice(0, moments.inputs))
    shared = np.vstack([hessian.shared_part(span) for span in parts])
    products = shared @ shared.T
    for span in parts:
        products[span, span] += hessian.own_part(span)
    return products * hessian.size


@pytest.mark.parametrize("groups", [4, 5])
def test_columns_that_move_keep_their_correlations(groups):
    """Qwen3.5's value heads change places in GGUF, and so do the columns that read them."""
    random, width = np.random.default_rng(0), groups * 128
    directions = random.uniform(-0.3, 0.3, (width, 8)).astype(np.float32)
    correlation = directions @ directions.T
    heads = np.arange(width) // 64
    correlation += 0.1 * (heads == heads[:, None])
    np.fill_diagonal(correlation, 1)
    squares = random.uniform(1, 4, width).astype(np.float32)
    padded = np.pad(correlation, (0, -width % SPAN))
    tables = np.stack([padded[span, span] for span in spans(slice(0, len(padded)))])
    moments = Moments(InMemory(squares), InMemory(tables), directions=InMemory(directions))

    (moved,) = rearranged([Permute(groups, (64, 64), axis=1)], [(32, width)], [moments])

    order = np.arange(width).reshape(groups, 2, 64).swapaxes(0, 1).ravel()
    expected = (correlation * np.sqrt(np.outer(squares, squares)))[np.ix_(order, order)]
    np.testing.assert_allclose(whole_hessian(moved), expected, atol=1e-5)
    assert moved.joins_spans
