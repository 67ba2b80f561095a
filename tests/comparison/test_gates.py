import ml_dtypes
import numpy as np
import pytest

import qtool
from qtool.arrays import InMemory
from qtool.commands.compare import compare
from qtool.errors import QtoolError
from qtool.kernels import code_values
from qtool.schemes.scaled import Scaled, constant
from qtool.schemes.tensor import Tensor
from tests.support.plain_quantization import (
    checkpoint,
    codes,
    compared,
    messages,
    quantized,
    weights,
)

A = np.float32([1, 10, 100, -1000])
B = np.float32([1.5, 10, 101, -1000])


@pytest.mark.parametrize(
    ("gates", "found"),
    [
        ({}, []),
        ({"min_sqnr": 59}, []),
        ({"min_sqnr": 60}, ["low_sqnr"]),
        ({"atol": 1}, []),
        ({"atol": 0.9}, ["tolerance"]),
        ({"atol": 0}, ["tolerance"]),
        ({"rtol": 0.5}, []),
        ({"rtol": 0.4}, ["tolerance"]),
        ({"atol": 0.5, "rtol": 0.006}, []),
        ({"atol": 0.4, "rtol": 0.05}, ["tolerance"]),
        ({"exact": True}, ["tolerance"]),
        ({"min_sqnr": 60, "atol": 1}, ["low_sqnr"]),
    ],
)
def test_gates(gates, found, backend):
    entry = compared(A, B, **gates)
    assert (entry.ok, codes(entry)) == (not found, found)


def test_gates_decide_and_causes_are_still_told():
    a = weights((32, 32))
    assert not compared(a, a * 1.05).ok
    for gates in ({"min_sqnr": 20}, {"atol": 1}):
        entry = compared(a, a * 1.05, **gates)
        assert entry.ok
        assert [(f.code, f.severity) for f in entry.findings] == [("wrong_scale", "warning")]
    assert compared(a, weights((32, 32), seed=1), atol=1).ok
    assert compared(a, -a, min_sqnr=-7).ok


@pytest.mark.parametrize(
    "options",
    [
        *({key: -1} for key in ("atol", "rtol", "max_steps")),
        *({key: float("nan")} for key in ("atol", "rtol", "max_steps", "min_sqnr")),
        {"rtol": float("inf")},
        {"min_sqnr": "30"},
        {"max_steps": 0.5},
        {"round_to": "int8"},
    ],
    ids=str,
)
def test_senseless_options_are_refused(options):
    with pytest.raises(QtoolError, match="--" + next(iter(options)).replace("_", "-")):
        compared(A, B, **options)


def test_round_to_proves_a_conversion():
    q = quantized(weights((16, 64)), 8, (1, 0))
    converted = q.values.astype(ml_dtypes.bfloat16)
    assert not compared(q.tensor, converted, exact=True).ok
    assert compared(q.tensor, converted, exact=True, round_to="bf16").ok
    converted.view(np.uint16)[3, 5] += 1
    assert compared(q.tensor, converted, exact=True, round_to="bf16").worst_index == [3, 5]
    assert not compared(np.int16([1001]), np.int16([1002]), exact=True, round_to="bf16").ok


@pytest.mark.parametrize(("bits", "signed"), [(8, True), (8, False), (16, True), (16, False)])
def test_max_steps_of_integer_codes(bits, signed, backend, small_pieces):
    a = weights((6, 96))
    q = quantized(a, bits, (1, 32), signed, shrink=0.8)
    assert compared(a, q.tensor, max_steps=0).max_steps == 0  # saturated codes are right too
    q.codes[4, 70] += 3 if a[4, 70] < 0 else -3
    assert compared(a, q.tensor, max_steps=3).ok
    entry = compared(a, q.tensor, max_steps=2)
    assert (entry.ok, entry.max_steps) == (False, 3)
    assert "3 steps from A at [4, 70]" in messages(entry)


def test_max_steps_rounds_as_the_type_does():
    a = np.float32([0.5, 2.5])
    for type, held in (("int8", [0, 2]), ("qsymm8", [1, 3])):
        assert qtool.compare(a, qtool.QTensor(np.int8(held), type, scale=1.0), max_steps=0)


def scaled(codes, element, **more):
    data = Scaled(InMemory(codes), element, constant(2), codes.shape, **more)
    return Tensor("w", data, element, codes.shape)


@pytest.mark.parametrize(
    ("element", "value", "held", "steps"),
    [
        ("float4_e2m1fn", 0.5, -0.5, 2),  # the two zeros are one step
        ("float4_e2m1fn", 5.2, 3, 2),
        ("float8_e4m3fn", 1.01, 1.25, 2),
        ("float8_e4m3fn", 1000, 448, 0),
        ("float8_e5m2", -2, -1, 4),
        ("nf4", 0.99, -1, 15),
    ],
)
def test_max_steps_of_small_floats_go_by_value(element, value, held, steps):
    code = np.uint8([code_values(element).tolist().index(held)])
    assert compared(np.float32([2 * value]), scaled(code, element), max_steps=0).max_steps == steps


def test_max_steps_of_other_codes():
    def steps(a, b):
        return compared(np.float32(a), b, max_steps=0).max_steps

    table = np.float32([0, 8, 1, 4, 2])
    assert steps([15, 2], scaled(np.uint8([4, 2]), "uint8", table=table)) == 2
    assert steps([104.2, 100], scaled(np.uint8([3, 0]), "uint8", bias=constant(100))) == 1
    assert steps([2e6, -7.9], scaled(np.int32([1_000_005, -4]), "int32")) == 5
    assert steps([1.0, 2.0], np.array([1.125, 2], ml_dtypes.float8_e4m3fn)) == 1
    assert steps(4.2, scaled(np.array(5, np.int8), "int8")) == 3
    assert steps([np.nan, 2], scaled(np.int8([50, 1]), "int8")) == 0


def test_max_steps_of_plain_integers_are_units():
    a, b = np.int64([2**60, 7]), np.int64([2**60 + 2, 7])
    assert compared(a, b, max_steps=2).ok
    assert not compared(a, b, max_steps=1).ok
    assert compared(np.uint8([0, 200]), np.uint8([1, 197]), max_steps=1).max_steps == 3


def test_max_steps_never_checks_nothing_in_silence():
    a = weights((8, 32))
    q = quantized(a, 8, (1, 0))
    with pytest.raises(QtoolError, match="swap A and B"):
        compared(q.tensor, a, max_steps=1)
    with pytest.raises(QtoolError, match="--params-b"):
        compared(a, q.codes.astype(np.int8), max_steps=1)
    sides = checkpoint({"w": a, "norm": a[0]}), checkpoint({"w": q.tensor, "norm": a[1] * 9})
    result = compare(*sides, max_steps=1)
    assert [entry.ok for entry in result.tensors] == [True, False]
    assert [(note.code, "'norm'" in note.message) for note in result.notes] == [("no_codes", True)]
