"""Feedback over whole rows and between rows, judged by the exact cost on other tokens."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from qtool import kernels
from qtool.arrays import InMemory, boxes
from qtool.schemes.fitting.cost import estimated_kls, predicted_kl
from qtool.schemes.fitting.encoding import encode
from qtool.schemes.fitting.hessians import Hessian
from qtool.schemes.ggml import Blocks
from qtool.schemes.moments import SPAN, MatrixMoments, Moments
from qtool.schemes.recipe import recipe_for
from qtool.schemes.settings import Settings

pytest.importorskip("gguf")

RNG = np.random.default_rng(0)
ROWS, WIDTH, RANK = 96, 768, 96
WEIGHTS = (RNG.standard_normal((ROWS, WIDTH)) * 0.03).astype(np.float32)
TYPES = [
    *({"type": name} for name in ("IQ1_M", "IQ2_XS", "IQ3_XXS", "Q4_K", "IQ4_NL", "nvfp4")),
    {"type": "uint4", "group_size": 128},
    {"type": "int4", "group_size": 96},
    {"type": "int4", "axis": 0},
]


def label(options):
    return "-".join(map(str, options.values()))


def second_moments(size, rank):
    """Of values that differ in size, and that so many directions explain for the most part."""
    basis, sizes = RNG.standard_normal((size, rank)), np.exp(RNG.standard_normal(size) / 2)
    return (basis @ basis.T * 8 / rank + np.eye(size)) * np.outer(sizes, sizes)


def correlations(moments):
    return moments / np.sqrt(np.outer(moments.diagonal(), moments.diagonal()))


def in_spans(matrix):
    padded = np.pad(matrix, (0, -len(matrix) % SPAN))
    return [padded[at : at + SPAN, at : at + SPAN] for at in range(0, len(padded), SPAN)]


def array(values):
    return InMemory(np.ascontiguousarray(values, np.float32))


H, G = second_moments(WIDTH, RANK), second_moments(ROWS, rank=8)
STRENGTHS, VECTORS = np.linalg.eigh(correlations(H))
SPANS = Moments(array(H.diagonal()), array(in_spans(correlations(H))), array(G.diagonal()))
DIRECTED = replace(SPANS, directions=array((VECTORS * np.sqrt(STRENGTHS))[:, : -RANK - 1 : -1]))
WHOLE = replace(SPANS, correlation=array(correlations(H)[None]))
#: One token that matters as much as ten times all the others, as an attention sink does.
SINK = RNG.standard_normal((1, WIDTH)) * np.sqrt(10 * H.diagonal().mean())
EVERYTHING = replace(DIRECTED, heavy=array(SINK), row_correlation=array(in_spans(correlations(G))))


def recipe(options, moments, shape=WEIGHTS.shape):
    return replace(recipe_for(shape, Settings(**options)), moments=moments)


def encoded(options, moments, weights=WEIGHTS):
    return encode(InMemory(weights), recipe(options, moments, weights.shape), None)


def cost(options, moments, inputs=H, outputs=None):
    errors = encoded(options, moments).load() - WEIGHTS
    outputs = np.diag(G.diagonal()) if outputs is None else outputs
    return np.sum(outputs @ errors * (errors @ inputs)) / 2


@pytest.mark.parametrize("options", TYPES, ids=label)
def test_feedback_over_the_row_beats_feedback_within_spans(options):
    within, directed, whole = (cost(options, moments) for moments in (SPANS, DIRECTED, WHOLE))
    assert directed < 0.7 * within and directed == pytest.approx(whole, rel=0.1)


@pytest.mark.parametrize("options", TYPES[1::2], ids=label)
def test_a_heavy_token_costs_next_to_nothing(options):
    with_sink = H + SINK.T @ SINK
    for moments in (DIRECTED, WHOLE):
        known = cost(options, replace(moments, heavy=array(SINK)), with_sink)
        assert known < 0.25 * cost(options, moments, with_sink)


@pytest.mark.parametrize("options", TYPES[1::2], ids=label)
def test_rows_make_up_for_each_other(options):
    by_rows = replace(DIRECTED, row_correlation=EVERYTHING.row_correlation)
    assert cost(options, by_rows, outputs=G) < 0.7 * cost(options, DIRECTED, outputs=G)


def test_predictions_count_only_the_root_of_what_rows_save():
    """Trained models bear out about that much, as their gradients are no Kronecker product."""
    by_rows, options = replace(DIRECTED, row_correlation=EVERYTHING.row_correlation), TYPES[1]
    promised = cost(options, by_rows, outputs=G) / cost(options, DIRECTED, outputs=G)
    source = InMemory(WEIGHTS)
    with_rows, without = (
        estimated_kls(source, [recipe(options, moments)], ROWS)[0]
        for moments in (by_rows, DIRECTED)
    )
    assert promised**0.5 <= with_rows / without < 0.95
    assert predicted_kl(source, encoded(options, by_rows), by_rows) == pytest.approx(
        with_rows, rel=0.15
    )


@pytest.mark.parametrize("moments", [DIRECTED, WHOLE], ids=["directions", "whole"])
def test_the_factors_multiply_out_to_the_hessian(moments):
    """What a row's errors cost is the sum of what each span's cost, once they are shifted."""
    hessian = Hessian(MatrixMoments(replace(moments, heavy=array(SINK)), ()))
    errors, total, state = RNG.standard_normal(WIDTH), 0.0, 0
    for columns, own, gains, loadings in list(hessian.conditionals())[::-1]:
        state = np.zeros(len(gains)) + state
        shifted = errors[columns] + state @ gains
        total += shifted @ own @ shifted
        if loadings is None:
            state = np.append(state, errors[columns])
        else:
            state = state + errors[columns] @ loadings
    expected = (H + SINK.T @ SINK) / hessian.size + np.diag(hessian.damping)
    assert total == pytest.approx(errors @ expected @ errors, rel=0.02)


@pytest.mark.parametrize("options", [TYPES[2], TYPES[3], TYPES[6]], ids=label)
def test_bytes_depend_on_neither_backend_nor_pieces_nor_process(options, monkeypatch):
    def stored(moments):
        result = encoded(options, replace(moments, sensitivity=None), WEIGHTS[:5])
        return result.data if isinstance(result, Blocks) else result.codes

    with kernels.using("numpy"):
        expected = stored(EVERYTHING).load()
    monkeypatch.setattr(boxes, "PIECE", 500)
    data = pickle.loads(pickle.dumps(stored(EVERYTHING)))
    pieces = [data.read(box).ravel() for box in data.pieces()]
    np.testing.assert_array_equal(np.concatenate(pieces), expected.ravel())


def test_rows_that_take_turns_get_the_same_bytes_in_any_piece(monkeypatch):
    weights, spans = np.tile(WEIGHTS, (3, 1)), in_spans(np.kron(np.eye(3), correlations(G)))
    moments = replace(
        EVERYTHING, sensitivity=array(np.tile(G.diagonal(), 3)), row_correlation=array(spans)
    )
    expected = encoded({"type": "Q4_0"}, moments, weights).data.load()
    monkeypatch.setattr(boxes, "PIECE", 500)
    data = encoded({"type": "Q4_0"}, moments, weights).data
    np.testing.assert_array_equal(np.vstack([data.read(box) for box in data.pieces()]), expected)
    np.testing.assert_array_equal(data.read(np.s_[250:260, 20:40]), expected[250:260, 20:40])


def test_a_matrix_stored_as_inputs_by_outputs_gets_the_same_values():
    options, flipped = {"type": "uint4", "group_size": 32}, replace(EVERYTHING, transposed=True)
    decoded = encoded(options | {"axis": 0}, flipped, WEIGHTS.T).load()
    np.testing.assert_array_equal(decoded.T, encoded(options, EVERYTHING).load())


@pytest.mark.parametrize("options", TYPES, ids=label)
def test_an_expert_that_no_token_reached_is_quantized_plainly(options):
    if "axis" in options:
        options = {"type": "int4", "block_shape": (1, 1, WIDTH)}
    moments = replace(DIRECTED, diagonal=array([H.diagonal() * 0, H.diagonal()]))
    stack = np.stack([WEIGHTS] * 2)
    unreached, reached = encoded(options, moments, stack).load()
    np.testing.assert_array_equal(unreached, encoded(options, None, stack).load()[0])
    assert np.isfinite(reached).all() and (reached != unreached).any()


@pytest.mark.parametrize("options", TYPES[2:4], ids=label)
def test_impossible_statistics_are_used_without_feedback(options):
    searched = encoded(options, Moments(SPANS.diagonal)).load()
    for moments in (DIRECTED, WHOLE):
        impossible = replace(moments, correlation=array(-np.ones(moments.correlation.shape)))
        np.testing.assert_array_equal(encoded(options, impossible).load(), searched)


@pytest.mark.parametrize("options", TYPES[2:4], ids=label)
def test_predictions_are_exact_for_plain_rounding_and_doubt_the_gain_of_feedback(options):
    source, with_sink = InMemory(WEIGHTS), H + SINK.T @ SINK
    plain, fed_back = (InMemory(encoded(options, each).load()) for each in (None, EVERYTHING))
    exact = cost(options, None, with_sink, G)
    assert predicted_kl(source, plain, EVERYTHING) == pytest.approx(exact, rel=0.3)
    predicted = predicted_kl(source, fed_back, EVERYTHING)
    assert cost(options, EVERYTHING, with_sink, G) < predicted < exact / 4
    sampled = estimated_kls(source, [recipe(options, EVERYTHING)])
    assert sampled == pytest.approx([predicted], rel=0.15)
