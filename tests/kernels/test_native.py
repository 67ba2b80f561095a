"""The C kernels give NumPy's bytes, with every instruction set that this CPU has."""

from functools import partial

import pytest

from tests.kernels import cases

native = pytest.importorskip("qtool.kernels.native", exc_type=ImportError)


@pytest.fixture(autouse=True, params=native.instruction_sets())
def instruction_set(request, monkeypatch):
    index = native.instruction_sets().index(request.param)
    monkeypatch.setattr(native, "_run", partial(native.run, index))


@pytest.mark.parametrize("kernel", cases.KERNELS)
def test_random_calls(kernel):
    cases.assert_backends_agree(kernel, range(200))


@pytest.mark.parametrize("kernel", [cases.decode, cases.encode, cases.ranges, cases.error_sums])
def test_every_length_around_a_vector_and_a_strip(kernel, monkeypatch):
    for length in [*range(1, 70), *range(505, 550)]:
        monkeypatch.setattr(cases, "any_shape", lambda rng, length=length: (length,))
        cases.assert_backends_agree(kernel, [length])


def test_every_float16_both_ways():
    cases.assert_backends_agree(cases.every_float16, [0])
