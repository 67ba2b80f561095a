import math
import operator
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import qtool
from tests.support import scalar_arithmetic
from tests.support.helpers import assert_same, read_safetensors, refused, run, write_safetensors
from tests.support.scalar_arithmetic import F

pytestmark = pytest.mark.usefixtures("in_a_scratch_folder")

ARITHMETIC = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "min": min,
    "max": max,
    "squared_diff": lambda a, b: (a - b) * (a - b),
    "power": lambda a, b: F(np.float64(a) ** np.float64(b)),
    "prelu": lambda a, b: a if a > 0 else a * b,
}
COMPARISONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "less": operator.lt,
    "less_equal": operator.le,
}
A, B, OUT = "a.safetensors", "b.safetensors", "out.safetensors"
RNG = np.random.default_rng(0)


def operands(name):
    low, high = scalar_arithmetic.limits(name)
    codes = np.arange(low, high + 1)
    return (codes, 0.0625, low + 120), (codes, 0.03125 * 1.5, low + 141), (0.11, low + 100)


@cache
def all_pairs(op, name):
    (codes, a_scale, a_zero), (_, b_scale, b_zero), out = operands(name)
    left = [scalar_arithmetic.decode(code, a_scale, a_zero) for code in codes]
    right = [scalar_arithmetic.decode(code, b_scale, b_zero) for code in codes]
    with np.errstate(all="ignore"):
        results = [(ARITHMETIC | COMPARISONS)[op](a, b) for a in left for b in right]
    if op in COMPARISONS:
        return np.reshape(results, (256, 256))
    code_of = cache(lambda value: scalar_arithmetic.encode(value, *out, name, "half_away"))
    return np.reshape([code_of(math.nan if r != r else r) for r in results], (256, 256))


@pytest.mark.parametrize("name", ["qasymm8", "qasymm8_signed"])
@pytest.mark.parametrize("op", ARITHMETIC | COMPARISONS)
def test_every_pair_of_codes(op, name, backend, recwarn):
    (codes, *a), (_, *b), (scale, zero_point) = operands(name)
    columns, rows = np.meshgrid(codes, codes)
    given = {} if op in COMPARISONS else {"scale": scale, "zero_point": zero_point}
    for left, right in ((rows, columns), (codes[:, None], codes)):
        sides = qtool.QTensor(left, name, *a), qtool.QTensor(right, name, *b)
        result = qtool.elementwise(op, *sides, **given)
        np.testing.assert_array_equal(getattr(result, "codes", result), all_pairs(op, name))


@pytest.mark.parametrize("op", ["sub", "div", "prelu", "less"])
@pytest.mark.parametrize(
    "shapes",
    [((3, 1, 5), (4, 1)), ((5,), (2, 3, 4, 5)), ((), (7, 40)), ((7, 40), (1, 1)), ((0, 3), (3,))],
)
def test_broadcasting_keeps_the_order_of_operands(op, shapes, small_pieces):
    a, b = (qtool.quantize(RNG.uniform(1, 2, s) * RNG.choice([-1, 1], s), "uint4") for s in shapes)
    qtool.save(A, {"t": a})
    qtool.save(B, {"t": b})
    run("elementwise", op, A, B, OUT, *(["--type", "float32"] if op != "less" else []))
    x, y = qtool.dequantize(a), qtool.dequantize(b)
    expected = np.where(x > 0, x, x * y) if op == "prelu" else (ARITHMETIC | COMPARISONS)[op](x, y)
    assert_same(read_safetensors(OUT)["t"], expected)


def test_the_output_takes_after_a():
    x = RNG.normal(size=(4, 24)).astype(F)
    a = qtool.quantize(x, "uint8", group_size=8)
    result = qtool.elementwise("mul", a, x)
    expected = qtool.quantize(qtool.dequantize(a) * x, "uint8", group_size=8)
    assert (result.type, result.block_shape) == ("uint8", (1, 8))
    assert_same(result.codes, expected.codes)
    assert qtool.elementwise("sub", 1, a).block_shape == (1, 8)
    assert qtool.elementwise("add", a, np.ones((2, 1, 1))).block_shape == (2, 4, 24)
    assert qtool.elementwise("add", x.astype(np.float16), a).dtype == np.float16


def test_numbers_and_single_tensors_apply_to_every_tensor():
    tensors = {"p": F([1, 2]), "ids": np.arange(3), "q": F([[4, 8]])}
    write_safetensors(A, tensors)
    np.save("row.npy", F([10, 20]))
    for sides, expected in [
        ([A, "-1.5e0"], lambda t: t + F(1.5)),
        ([-2, A], lambda t: -2 - t),
        (["row.npy", A], lambda t: F([10, 20]) - t),
        ([A, f"{A}::p"], lambda t: t - tensors["p"]),
    ]:
        run("elementwise", "sub", *sides, OUT)
        result = read_safetensors(OUT)
        assert result.keys() == tensors.keys()
        for name, tensor in tensors.items():
            assert_same(result[name], tensor if name == "ids" else expected(tensor))
    run("elementwise", "add", "row.npy", f"{A}::p", OUT)
    assert list(read_safetensors(OUT)) == ["row"]


def test_unpaired_names():
    write_safetensors(A, {"p": F([1]), "q": F([2])})
    write_safetensors(B, {"p": F([5]), "r": F([7])})
    assert "'q'" in refused("elementwise", "add", A, B, OUT)
    assert "'r'" in refused("elementwise", "add", A, B, OUT, "--exclude", "q")
    run("elementwise", "add", A, B, OUT, "--allow-missing")
    assert {name: t.item() for name, t in read_safetensors(OUT).items()} == {"p": 6, "q": 2}


@pytest.mark.parametrize(
    ("b", "arguments", "words"),
    [
        (np.ones(4, F), ["add", A, B], "[2, 3] and [4] do not broadcast"),
        (np.ones(3, np.uint8), ["add", A, B], "--params-b"),
        (np.ones(3, np.uint8), ["add", B, 1], "--params-a"),
        (np.ones(3, F), ["add", A, 1, "--params-b", {"*": {"scale": 2}}], "1 is a number"),
        (np.ones(3, F), ["add", A, B, "--params-b", {"*": {"skale": 2}}], "--params-b"),
        (np.ones(3, F), ["plus", A, B], "choose from add"),
        (np.ones(3, F), ["add", 1, 2], "both numbers"),
        (np.ones(3, F), ["less", A, B, "--type", "int8"], "gives bool"),
        (np.ones(3, F), ["add", A, B, "--scale", 2], "--type"),
        (np.ones(3, F), ["add", A, B, "--tpye", "int8"], "did you mean '--type'"),
        (np.ones(3, np.float16), ["mul", B, 1e6], "overflow"),
    ],
)
def test_refusals(b, arguments, words):
    write_safetensors(A, {"t": np.ones((2, 3), F)})
    write_safetensors(B, {"t": b})
    assert words in refused("elementwise", *arguments, OUT)
    assert not Path(OUT).exists()


def test_nan_becomes_zero_and_is_counted_and_fitting_ignores_it(backend):
    qtool.save(A, {"t": qtool.QTensor([0, 0, 4, 2, -1], "qasymm8_signed", 1.0)})
    write_safetensors(B, {"t": F([0, 0, 0, 1, 1])})
    assert "2 results came out as NaN" in run("elementwise", "div", A, B, OUT).err
    result = read_safetensors(OUT)
    assert (result["t_scale"].item(), result["t_zero_point"].item()) == (F(3) / F(255), -43)
    assert result["t"].tolist() == [-43, -43, 127, 127, -128]
