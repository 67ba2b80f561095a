"""A refit mends the drift that can be predicted, and does not learn the rest."""

from types import SimpleNamespace

import numpy as np
import pytest

from qtool.arrays import InMemory
from qtool.schemes.moments import Moments

pytestmark = pytest.mark.peers

INPUTS, OUTPUTS = 256, 96


def refitted(weight, inputs, residual_drift):
    """The matrix that is fitted where the inputs are exact, and the residual stream has drifted."""
    from qtool.runtimes.tuning.refit import Refit
    from qtool.runtimes.tuning.sums import InputSums, PairedProduct

    exact, quantized = (
        SimpleNamespace(inputs=inputs, residual=residual, rows=lambda rows: rows)
        for residual in (residual_drift, 0 * residual_drift)
    )
    sums = InputSums([PairedProduct(exact, quantized, None)], weight, mends_residual=True)
    return Refit(sums, Moments(InMemory(np.ones(INPUTS, np.float32))), None).refitted(weight)


@pytest.fixture
def randn():
    import torch

    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator)


@pytest.mark.parametrize("tokens", [INPUTS // 2, 2 * INPUTS])
def test_drift_that_is_noise_is_not_learned(tokens, randn):
    """Any change is then noise in new text. Over 100 layers, even 1% in each would double it."""
    weight = randn(OUTPUTS, INPUTS)
    change = refitted(weight, randn(tokens, INPUTS), randn(tokens, OUTPUTS)) - weight
    assert change.square().sum() / OUTPUTS < 0.002


def test_drift_that_is_linear_in_the_inputs_is_mended(randn):
    weight, wanted, inputs = randn(OUTPUTS, INPUTS), randn(OUTPUTS, INPUTS), randn(4096, INPUTS)
    change = refitted(weight, inputs, inputs @ wanted.T) - weight
    assert (change - wanted).square().sum() < 0.01 * wanted.square().sum()


def test_a_shrunken_output_is_restored_from_few_tokens(randn):
    weight, inputs = randn(OUTPUTS, INPUTS), randn(64, INPUTS)
    found = refitted(weight, inputs, 0.1 * inputs @ weight.T)
    assert (found - 1.1 * weight).square().sum() < 0.01 * (0.1 * weight).square().sum()


def test_one_wild_token_does_not_decide(randn):
    weight, wanted, inputs = randn(OUTPUTS, INPUTS), randn(OUTPUTS, INPUTS), randn(4096, INPUTS)
    drift = inputs @ wanted.T
    drift[7] = 1e3 * randn(OUTPUTS)
    change = refitted(weight, inputs, drift) - weight
    assert (change - wanted).square().sum() < 0.01 * wanted.square().sum()


def test_a_matrix_is_not_shrunk_to_damp_the_noise_of_its_input(randn):
    """That has the least squared error, by a factor of 0.8, but it makes a model worse."""
    from qtool.runtimes.tuning.refit import Refit
    from qtool.runtimes.tuning.sums import InputSums, PairedProduct

    weight, inputs = randn(OUTPUTS, INPUTS), randn(64, INPUTS)
    exact, quantized = (
        SimpleNamespace(inputs=own, rows=lambda rows: rows)
        for own in (inputs, inputs + 0.5 * randn(64, INPUTS))
    )
    sums = InputSums([PairedProduct(exact, quantized, None)], None, mends_residual=False)
    found = Refit(sums, Moments(InMemory(np.ones(INPUTS, np.float32))), None).refitted(weight)
    assert (found * weight).sum() / weight.square().sum() > 0.95
