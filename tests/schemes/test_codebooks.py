"""IQ1 to IQ3 as qtool writes them, judged by the `gguf` package's decoders and grids."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from qtool import kernels
from qtool.arrays import InMemory, boxes
from qtool.errors import QtoolError
from qtool.kernels.codebook_structs import CODEBOOK_STRUCTS
from qtool.schemes.fitting.codebook_blocks import codebook_search
from qtool.schemes.fitting.encoding import encode
from qtool.schemes.fitting.tally import Tally
from qtool.schemes.moments import Moments
from qtool.schemes.recipe import recipe_for
from qtool.schemes.settings import Settings

gguf = pytest.importorskip("gguf")

RNG = np.random.default_rng(0)
WEIGHTS = (RNG.standard_t(8, (16, 512)) * 0.03).astype(np.float32)
IMATRIX = np.exp(RNG.standard_normal(512)).astype(np.float32)
#: The weighted error over the weighted signal, from ggml's encoders (b9222) with that imatrix.
THEIR_ERROR = {
    "IQ1_S": 0.222,
    "IQ1_M": 0.172,
    "IQ2_XXS": 0.101,
    "IQ2_XS": 0.0773,
    "IQ2_S": 0.06,
    "IQ3_XXS": 0.0269,
    "IQ3_S": 0.0172,
}

every_type = pytest.mark.parametrize("type", CODEBOOK_STRUCTS)


def blocks_of(values, type, tally=None):
    recipe = recipe_for(values.shape, Settings(type=type))
    return encode(InMemory(values), replace(recipe, moments=Moments(InMemory(IMATRIX))), tally).data


def round_trip(values, type, tally=None):
    return gguf.dequantize(blocks_of(values, type, tally).load(), gguf.GGMLQuantizationType[type])


@every_type
def test_the_loss_is_what_the_tally_says_and_below_ggmls(type):
    tally = Tally()
    errors = round_trip(WEIGHTS, type, tally) - WEIGHTS
    assert tally.totals().noise == pytest.approx(np.square(errors, dtype=float).sum())
    assert (errors**2 @ IMATRIX).sum() / (WEIGHTS**2 @ IMATRIX).sum() < 0.97 * THEIR_ERROR[type]


@pytest.mark.parametrize("type", ["IQ2_S", "IQ3_S"])
def test_no_point_of_the_grid_is_nearer_at_the_same_scale(type):
    search, values = codebook_search(type).search, WEIGHTS[:2]
    struct, grid = CODEBOOK_STRUCTS[type], getattr(gguf.quants, type).grid[0, 0]
    fit = kernels.fit_codebook(values, IMATRIX, np.full(512, 1e-3, np.float32), search)
    scales = fit.unit.repeat(256, 1) * (2 * fit.steps + 1).repeat(struct.length, 1) * struct.factor
    wanted = (np.abs(values) / scales).reshape(2, -1, 1, struct.width)
    costs = (np.square(wanted - grid) * IMATRIX.reshape(-1, 1, struct.width)).sum(-1)
    chosen = codebook_search(type).index_of_key[fit.points & 0xFFFF].astype(int)
    assert (np.take_along_axis(costs, chosen[..., None], 2)[..., 0] <= 1.01 * costs.min(2)).all()


@every_type
def test_bytes_depend_on_neither_backend_nor_pieces_nor_process(type, monkeypatch):
    with kernels.using("numpy"):
        expected = blocks_of(WEIGHTS[:3], type).load()
    monkeypatch.setattr(boxes, "PIECE", 300)
    data = pickle.loads(pickle.dumps(blocks_of(WEIGHTS[:3], type)))
    pieces = [data.read(box).ravel() for box in data.pieces()]
    np.testing.assert_array_equal(np.concatenate(pieces), expected.ravel())


@every_type
def test_zeros_stay_zero_and_the_size_of_the_values_does_not_matter(type):
    sizes = np.float32([[0], [1e-30], [1], [1 / 16], [2**20]])
    zeros, tiny, *others = round_trip(WEIGHTS[:1] * sizes, type)
    assert not zeros.any() and not tiny.any()
    errors = np.square(others / sizes[2:] - WEIGHTS[0]).sum(1)
    assert errors == pytest.approx(errors[0], rel=0.15)


@every_type
@pytest.mark.parametrize("value", [np.nan, np.inf, -1e10])
def test_values_that_no_scale_fits_are_refused(type, value):
    values = WEIGHTS[:1].copy()
    values[0, 300] = value
    with pytest.raises(QtoolError, match=r"NaN|infinity|float16"):
        blocks_of(values, type).load()
