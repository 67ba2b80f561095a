"""Fitting under calibration statistics, judged by the error of the layer's outputs."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from qtool import kernels
from qtool.arrays import InMemory, boxes
from qtool.errors import QtoolError
from qtool.kernels.block_structs import BLOCK_STRUCTS
from qtool.schemes.fitting.cost import estimated_kls, predicted_kl
from qtool.schemes.fitting.encoding import encode
from qtool.schemes.fitting.tally import Tally
from qtool.schemes.ggml import Blocks
from qtool.schemes.moments import SPAN, Moments
from qtool.schemes.recipe import recipe_for
from qtool.schemes.settings import Settings
from tests.support.calibrated_models import damped

RNG = np.random.default_rng(0)
WEIGHTS = (RNG.standard_normal((40, 512)) * 0.03).astype(np.float32)
#: Inputs of unequal sizes that share a few directions. The second half is never calibrated on.
INPUTS = RNG.standard_normal((4000, 512)) + RNG.standard_normal((4000, 8)) @ RNG.standard_normal(
    (8, 512)
)
INPUTS *= np.exp(RNG.standard_normal(512) * 0.7)

SCALED = [
    {"type": "int4"},
    {"type": "int4", "group_size": 96},
    {"type": "int3", "axis": 0},
    {"type": "int4", "axis": 1},
    {"type": "int4", "block_shape": (16, 48)},
    {"type": "uint4", "group_size": 128},
    {"type": "uint4", "symmetric": True},
    {"type": "int8"},
    {"type": "qasymm8_signed"},
    *({"type": name} for name in ("nf4", "mxfp4", "nvfp4", "mxfp8", "float8_e4m3fn")),
]
EVERY = [*SCALED, *({"type": name} for name in BLOCK_STRUCTS)]


def label(options):
    return "-".join(map(str, options.values()))


def statistics(inputs):
    """The diagonal and the correlations, with the last span padded."""
    moments = inputs.T @ inputs / len(inputs)
    diagonal = moments.diagonal()
    whole = np.pad(moments / np.sqrt(np.outer(diagonal, diagonal)), (0, -len(diagonal) % SPAN))
    spans = [whole[at : at + SPAN, at : at + SPAN] for at in range(0, len(whole), SPAN)]
    return diagonal.astype(np.float32), np.float32(spans)


def moments_of(*arrays, **options):
    return Moments(*map(InMemory, arrays), **options)


DIAGONAL, CORRELATION = statistics(INPUTS[:2000])
FULL = moments_of(DIAGONAL, CORRELATION)


def recipe(options, moments, shape=WEIGHTS.shape):
    return replace(recipe_for(shape, Settings(**options)), moments=moments)


def encoded(options, moments, weights=WEIGHTS, tally=None):
    return encode(InMemory(weights), recipe(options, moments, weights.shape), tally)


def output_error(decoded, weights=WEIGHTS):
    return np.square(INPUTS[2000:, : weights.shape[1]] @ (decoded - weights).T).mean()


@pytest.mark.parametrize("options", EVERY, ids=label)
def test_feedback_lowers_the_error_on_other_inputs(options):
    tally = Tally()
    decoded = encoded(options, FULL, tally=tally).load()
    assert output_error(decoded) < 0.6 * output_error(encoded(options, None).load())
    assert tally.totals()[1] == pytest.approx(np.square(decoded - WEIGHTS, dtype=float).sum())


@pytest.mark.parametrize("options", [o for o in EVERY if "8" not in o["type"][3:]], ids=label)
def test_a_diagonal_lowers_the_weighted_error(options):
    plain, weighed = (encoded(options, m).load() - WEIGHTS for m in (None, moments_of(DIAGONAL)))
    gain = (weighed**2 @ DIAGONAL).sum() / (plain**2 @ DIAGONAL).sum()
    assert gain == 1 if options.get("axis") == 1 else gain < 1


@pytest.mark.parametrize("options", [*SCALED[1:6], SCALED[-3], *EVERY[-7::2]], ids=label)
def test_bytes_depend_on_neither_backend_nor_pieces_nor_process(options, monkeypatch):
    def stored(result):
        return result.data if isinstance(result, Blocks) else result.codes

    with kernels.using("numpy"):
        expected = stored(encoded(options, replace(FULL), WEIGHTS[:18])).load()
    monkeypatch.setattr(boxes, "PIECE", 2500)
    data = pickle.loads(pickle.dumps(stored(encoded(options, FULL, WEIGHTS[:18]))))
    pieces = [data.read(box).ravel() for box in data.pieces()]
    np.testing.assert_array_equal(np.concatenate(pieces), expected.ravel())
    np.testing.assert_array_equal(data.read(np.s_[3:5, 150:200]), expected[3:5, 150:200])


@pytest.mark.parametrize("options", [{"type": "int4", "group_size": 128}, {"type": "Q5_0"}])
def test_rows_need_not_fill_their_last_span(options):
    weights, moments = WEIGHTS[:, :288], moments_of(*statistics(INPUTS[:2000, :288]))
    calibrated, plain = (encoded(options, m, weights).load() for m in (moments, None))
    assert output_error(calibrated, weights) < 0.6 * output_error(plain, weights)


def test_a_matrix_stored_as_inputs_by_outputs_gets_the_same_values():
    flipped = replace(FULL, transposed=True)
    decoded = encoded({"type": "uint4", "group_size": 32, "axis": 0}, flipped, WEIGHTS.T).load()
    np.testing.assert_array_equal(decoded.T, encoded({"type": "uint4"}, FULL).load())
    across = (encoded({"type": "int4"}, m, WEIGHTS.T).load().T for m in (flipped, None))
    assert output_error(next(across)) < 0.6 * output_error(next(across))


@pytest.mark.parametrize("options", [{"type": "uint4"}, {"type": "Q4_K"}], ids=label)
def test_an_expert_without_statistics_is_quantized_plainly(options):
    moments = moments_of(np.stack([DIAGONAL * 0, DIAGONAL]), np.stack([CORRELATION] * 2))
    unreached, reached = encoded(options, moments, np.stack([WEIGHTS] * 2)).load()
    np.testing.assert_array_equal(unreached, encoded(options, None).load())
    np.testing.assert_array_equal(reached, encoded(options, FULL).load())


@pytest.mark.parametrize("options", [{"type": "int4"}, {"type": "Q4_K"}], ids=label)
def test_singular_statistics_do_no_harm(options):
    plain = output_error(encoded(options, None).load())
    one_token = moments_of(*statistics(INPUTS[:1]))
    dead = moments_of(DIAGONAL * (np.arange(512) % 256 > 40), CORRELATION)
    for moments in (one_token, dead):
        assert output_error(encoded(options, moments).load()) < 1.6 * plain
    impossible = moments_of(DIAGONAL, -np.ones_like(CORRELATION))
    searched = encoded(options, moments_of(DIAGONAL)).load()
    np.testing.assert_array_equal(encoded(options, impossible).load(), searched)


@pytest.mark.parametrize("options", [{"type": "int4"}, {"type": "Q4_K"}], ids=label)
def test_unusable_statistics_are_refused(options):
    for arrays in ([DIAGONAL * np.nan], [-DIAGONAL], [DIAGONAL, CORRELATION * np.nan]):
        with pytest.raises(QtoolError, match="calibrate again"):
            encoded(options, moments_of(*arrays)).load()
    with pytest.raises(QtoolError, match="do not fit"):
        encoded(options, moments_of(DIAGONAL[:256]))


def test_a_method_that_was_asked_for_is_kept():
    options = {"type": "int4", "method": "minmax"}
    calibrated, plain = encoded(options, FULL), encoded(options, None)
    np.testing.assert_array_equal(calibrated.scale.load(), plain.scale.load())
    assert output_error(calibrated.load()) < 0.6 * output_error(plain.load())


@pytest.mark.parametrize("transposed", [False, True])
def test_predicted_kl_is_half_the_weighted_square_of_each_spans_outputs(transposed):
    sensitivity = np.float32(np.exp(RNG.standard_normal(40)))
    errors = encoded({"type": "int4"}, None).load() - WEIGHTS
    span = np.arange(512) // SPAN
    hessian = damped(INPUTS[:2000].T @ INPUTS[:2000] / 2000 * (span == span[:, None]))
    expected = (errors @ hessian * errors).sum(1) @ sensitivity / 2
    moments = moments_of(DIAGONAL, CORRELATION, sensitivity, transposed=transposed)
    pair = [InMemory(moments.upright(each)) for each in (WEIGHTS, WEIGHTS + errors)]
    assert predicted_kl(*pair, moments) == pytest.approx(expected, rel=1e-4)
    assert predicted_kl(*pair, moments, rows=40) == pytest.approx(expected, rel=1e-4)
    assert predicted_kl(*pair, moments, rows=16) == pytest.approx(expected, rel=0.2)


def test_a_sample_foretells_the_cost_of_a_matrix():
    moments = moments_of(DIAGONAL, CORRELATION, np.float32(np.exp(RNG.standard_normal(40))))
    source, own = InMemory(WEIGHTS), recipe({"type": "Q4_0"}, moments)
    actual = predicted_kl(source, encode(source, own, None), moments)
    assert estimated_kls(source, [own], rows=16) == pytest.approx([actual], rel=0.2)


def test_a_sample_foretells_the_cost_of_a_stack_of_experts():
    weights = np.stack([np.roll(WEIGHTS, expert, 1) for expert in range(7)])
    shares = np.float32([[1], [0], [9], [2], [0.1], [3], [1]])
    sensitivity = np.float32(np.exp(RNG.standard_normal((7, 40))))
    moments = moments_of(DIAGONAL * shares, CORRELATION, sensitivity)
    recipes = [recipe({"type": name}, moments, weights.shape) for name in ("Q3_K", "uint4", "int8")]
    source = InMemory(weights)
    actual = [predicted_kl(source, encode(source, each, None), moments) for each in recipes]
    assert estimated_kls(source, recipes) == pytest.approx(actual, rel=0.15)
