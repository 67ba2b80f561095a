"""Metrics against float64 and Python's own integers."""

import math

import ml_dtypes
import numpy as np
import pytest

from qtool.commands.compare import compare
from tests.support.plain_quantization import checkpoint, codes, compared, quantized, weights
from tests.support.scalar_arithmetic import spread


def expected(a, b):
    a, b = a.astype(np.float64), b.astype(np.float64)
    d = np.abs(b - a)
    return {
        "max_abs_error": d.max(),
        "mean_abs_error": d.mean(),
        "rmse": math.sqrt((d * d).mean()),
        "sqnr_db": 10 * math.log10((a * a).sum() / (d * d).sum()),
        "cosine": (a * b).sum() / math.sqrt((a * a).sum() * (b * b).sum()),
        "worst_index": list(np.unravel_index(d.argmax(), d.shape)),
    }


@pytest.mark.parametrize(
    ("shape", "block"), [((300,), (0,)), ((7, 130), (1, 32)), ((3, 5, 40), (0, 1, 0))]
)
@pytest.mark.parametrize("form", ["codes", "float32", "bfloat16"])
def test_metrics(shape, block, form, backend, small_pieces):
    a = weights(shape).astype(ml_dtypes.bfloat16)
    q = quantized(a.astype(np.float32), 5, block, signed=False)
    entry = compared(a, q.stored_as(form))
    wanted = expected(a, q.values if form == "codes" else q.stored_as(form))
    worst = wanted.pop("worst_index")
    assert entry.worst_index == worst
    assert {key: entry[key] for key in wanted} == pytest.approx(wanted, rel=1e-12)
    step = spread(q.scale, shape, q.block)[tuple(worst)]
    in_steps = pytest.approx(wanted["max_abs_error"] / float(step)) if form == "codes" else None
    assert entry.worst_steps == in_steps


def test_summary_and_kinds():
    names = [f"layers.{i}.{kind}.weight" for i in range(3) for kind in ("attn.q", "mlp.up")]
    a = {name: weights((8, 32), seed) for seed, name in enumerate(names)}
    b = {name: quantized(w, 8 if "attn" in name else 4, (1, 0)).values for name, w in a.items()}

    def sqnr(names):
        sides = (np.array([side[name] for name in names]) for side in (a, b))
        return pytest.approx(expected(*sides)["sqnr_db"])

    step = {"step": np.array([10**12])}
    result = compare(checkpoint(a | step), checkpoint(b | step))
    assert result.summary.sqnr_db == sqnr(names)
    assert result.summary.max_abs_error == max(t.max_abs_error for t in result.tensors)
    assert [(k.kind, k.tensors, k.sqnr_db) for k in result.kinds] == [
        ("attn.q.weight", 3, sqnr(names[::2])),
        ("mlp.up.weight", 3, sqnr(names[1::2])),
        ("step", 1, 999),
    ]


@pytest.mark.parametrize(
    ("a", "b", "error"),
    [
        (np.int32([2**24, 5]), np.int32([2**24 + 1, 5]), 1),
        (np.int64([2**62, -3]), np.int64([2**62 + 3, -3]), 3),
        (np.uint64([2**64 - 1, 0]), np.uint64([2**64 - 2, 0]), 1),
        (np.int64([2**63 - 1, 0]), np.uint64([2**63, 0]), 1),
        (np.int64([-(2**63), 0]), np.uint64([2**64 - 1, 0]), 3 * 2**63 - 1),
        (np.int8([-128, 1]), np.uint8([255, 1]), 383),
        (np.array([True, True]), np.array([False, True]), 1),
        (np.array([True, True]), np.int64([3, 1]), 2),
        (np.float64([1, 2]), np.float64([1 + 2**-40, 2]), 2**-40),
        (np.float64([1e300, 2]), np.float64([2e300, 2]), 1e300),
        (np.complex64([1 + 1j, 2]), np.complex64([4 + 5j, 2]), 5),
        (np.float32([1, 2]), np.complex64([1 + 1j, 2]), 1),
    ],
)
def test_what_float32_cannot_hold_is_compared_as_it_is(a, b, error):
    entry = compared(a, b, exact=True)
    assert (entry.ok, entry.max_abs_error, entry.worst_index) == (False, float(error), [0])
    assert compared(a, a, exact=True).ok
    assert compared(a, b, atol=float(error)).ok
    assert not compared(a, b, atol=error / 2).ok


def test_float64_meets_float32_as_float32():
    assert compared(np.float64([0.1, 0.2]), np.float32([0.1, 0.2]), exact=True).ok


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_equal_nonfinite_values_are_left_out(dtype, backend):
    a = np.array([np.nan, np.inf, -np.inf, 3, 4], dtype)
    entry = compared(a, np.array([np.nan, np.inf, -np.inf, 3, 4.5], dtype))
    assert (entry.ok, entry.mean_abs_error, entry.worst_index) == (True, 0.25, [4])
    assert entry.sqnr_db == pytest.approx(20)
    assert compared(a[:3], a[:3], exact=True).ok


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("x", "y"), [(1, np.nan), (np.nan, 1), (np.inf, -np.inf), (np.inf, np.nan)]
)
def test_nonfinite_values_that_differ_fail_whatever_the_gates(x, y, dtype):
    entry = compared(np.array([x, 1], dtype), np.array([y, 1], dtype), min_sqnr=-999)
    assert (entry.ok, codes(entry)) == (False, ["nonfinite"])


def test_degenerate_tensors():
    zeros, ones = np.zeros(8, np.float32), np.ones(8, np.float32)
    empty = compared(np.zeros((0, 3), np.float32), np.zeros((0, 3), np.float16), exact=True)
    assert (empty.ok, empty.sqnr_db, empty.rmse, empty.cosine) == (True, 999, None, None)
    scalar = compared(np.float32(10), np.float32(11))
    assert (scalar.ok, scalar.sqnr_db, scalar.worst_index) == (True, pytest.approx(20), [])
    same = compared(zeros, -zeros, exact=True)
    assert (same.ok, same.sqnr_db, same.cosine) == (True, 999, None)
    from_nothing = compared(zeros, ones)
    assert (from_nothing.sqnr_db, codes(from_nothing)) == (-999, ["low_sqnr"])
    assert codes(compared(ones, zeros)) == ["all_zero", "low_sqnr"]


@pytest.mark.parametrize("size", [1e-38, 1e-20, 1e20, 1e38])
def test_extreme_magnitudes(size, backend):
    a = (weights((16, 32)) * size).astype(np.float32)
    entry = compared(a, -a)
    assert (entry.sqnr_db, entry.cosine) == pytest.approx((-20 * math.log10(2), -1))
    assert codes(entry) == ["wrong_scale", "low_sqnr"]
