"""The C kernels give NumPy's bytes, with every instruction set that this CPU has."""

from functools import partial

import numpy as np
import pytest

from qtool import kernels
from qtool.kernels import linear
from qtool.kernels.operands import Binary, Blocking, Piece, Scaling
from tests.support import kernel_cases

native = pytest.importorskip("qtool.kernels.native", exc_type=ImportError)


@pytest.fixture(autouse=True, params=native.instruction_sets())
def instruction_set(request, monkeypatch):
    index = native.instruction_sets().index(request.param)
    monkeypatch.setattr(native, "_run", partial(native.run, index))


@pytest.mark.parametrize("kernel", kernel_cases.KERNELS)
def test_random_calls(kernel):
    kernel_cases.assert_backends_agree(kernel, range(200))


@pytest.mark.parametrize(
    "kernel",
    [kernel_cases.decode, kernel_cases.encode, kernel_cases.ranges, kernel_cases.error_sums],
)
def test_every_length_around_a_vector_and_a_strip(kernel, monkeypatch):
    for length in [*range(1, 70), *range(505, 550)]:
        monkeypatch.setattr(kernel_cases, "any_shape", lambda rng, length=length: (length,))
        kernel_cases.assert_backends_agree(kernel, [length])


def test_every_float16_both_ways():
    kernel_cases.assert_backends_agree(kernel_cases.every_float16, [0])


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_formula_is_proved_once_it_pays_and_gives_every_pairs_code(dtype, monkeypatch):
    def scaling(scale, zero_point):
        return Scaling(Blocking((1 << 16,), (0,)), np.float32([scale]), np.int32([zero_point]))

    a, b = np.indices((256, 256), np.uint8).reshape(2, -1).view(dtype)
    source = Binary("sub", Piece(a, dtype, scaling(0.031, 7)), Piece(b, dtype, scaling(0.0173, 99)))
    call = partial(kernels.encode, source, dtype, scaling(0.04021, 60))
    with kernels.using("numpy"):
        expected = call()
    names, run = [], native._run
    monkeypatch.setattr(native, "_run", lambda *given: names.append(given[0]) or run(*given))
    monkeypatch.setattr(linear, "WORTH_PROVING", 2 << 16)
    linear._cases.cache_clear()
    with kernels.using("native"):
        for _ in range(3):
            kernel_cases.assert_same(call(), expected)
    assert names == ["encode", "encode", "linear", "linear"]  # the second is the proof's


@pytest.mark.parametrize("offset", [0, 1, 16, 63])
def test_a_long_sum_is_right_at_any_address(offset, monkeypatch):
    count = (1 << 22) + 131
    a, b = np.random.default_rng(offset).integers(0, 256, (2, count), np.uint8)
    x, y, z = (
        Scaling(Blocking((count,), (0,)), np.float32([scale]), np.int32([zero_point]))
        for scale, zero_point in [(0.05, 128), (0.0437, 121), (0.0619, 133)]
    )
    source = Binary("add", Piece(a, "uint8", x), Piece(b, "uint8", y))
    with kernels.using("numpy"):
        expected = kernels.encode(source, "uint8", z).data
    memory = np.full(count + 192, 77, np.uint8)
    start = 64 + (offset - memory.ctypes.data) % 64
    monkeypatch.setattr(linear, "WORTH_PROVING", 0)
    with kernels.using("native"):
        kernels.encode(source, "uint8", z, out=memory[start : start + count])
    assert np.array_equal(memory, np.pad(expected, (start, 192 - start), constant_values=77))
