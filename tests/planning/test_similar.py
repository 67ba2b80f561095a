"""A mixture's budget encodes few of its matrices, and predicts about what encoding all would."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import qtool
from qtool.arrays import InMemory
from qtool.errors import QtoolError
from qtool.planning.budget import costs
from qtool.schemes.fitting import cost
from qtool.schemes.fitting.encoding import encode
from qtool.schemes.moments import SPAN, Moments
from qtool.schemes.recipe import recipe_for
from qtool.schemes.settings import Settings
from tests.support.calibrated_models import write_statistics
from tests.support.helpers import read_safetensors, write_safetensors

LAYERS, EXPERTS = 16, 10


def write_model(modules, layers=LAYERS):
    """The matrices' sizes and sensitivities differ tenfold and more."""
    rng = np.random.default_rng(0)
    names = [f"model.layers.{n}.{module}.weight" for n in range(layers) for module in modules]
    weights = {
        name: np.float32(rng.standard_normal((32, 64)) * rng.lognormal(-3, 0.7)) for name in names
    }
    write_safetensors("model.safetensors", weights)
    write_statistics("stats.safetensors", weights, {name: rng.lognormal() for name in names})


@pytest.fixture
def encoded(monkeypatch, tmp_path):
    """The shapes of the matrices that are tried."""
    monkeypatch.chdir(tmp_path)
    shapes = []

    def counted(source, recipes, rows):
        shapes.append(source.shape)
        return cost.estimated_kls(source, recipes, rows)

    monkeypatch.setattr(costs, "estimated_kls", counted)
    return shapes


def plan(**options):
    return qtool.files.quantize(
        "model.safetensors",
        "out.safetensors",
        calibration="stats.safetensors",
        choose_from="int4,int8",
        dry_run=True,
        **{"max_bits": 6.5} | options,
    )


def test_similar_matrices_are_predicted_from_one(encoded, monkeypatch):
    write_model(["self_attn.o_proj", *(f"mlp.experts.{n}.up_proj" for n in range(EXPERTS))])
    quick = plan()
    assert len(encoded) == LAYERS + 8  # an expert of each layer, and attention in 8 runs of layers
    monkeypatch.setattr(costs, "similarity_keys", lambda groups: {})
    full = plan()
    assert quick.predicted_kl == pytest.approx(full.predicted_kl, rel=0.15)
    pairs = list(zip(quick.tensors, full.tensors, strict=True))
    assert {ours.type for ours, _ in pairs} == {"int4", "int8"}
    assert np.mean([ours.type == theirs.type for ours, theirs in pairs]) > 0.9


def test_the_experts_of_a_deep_model_are_encoded_in_runs_of_layers(encoded):
    write_model([f"mlp.experts.{n}.up_proj" for n in range(2)], layers=3 * LAYERS)
    assert all(entry.predicted_kl > 0 for entry in plan().tensors)
    assert len(encoded) == LAYERS


def test_every_matrix_of_a_dense_model_is_encoded(encoded):
    write_model(["mlp.up_proj"])
    plan()
    assert len(encoded) == LAYERS


@pytest.mark.parametrize("limit", [{"max_bits": 6.5}, {"max_bits": None, "max_kl": 1}])
def test_a_full_disk_is_found_before_any_matrix_is_encoded(limit, encoded, monkeypatch):
    write_model(["mlp.up_proj"])
    usage = shutil.disk_usage(".")
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(QtoolError, match="not enough free space"):
        plan(**limit)
    assert not encoded


def test_an_expert_of_zeros_speaks_for_no_other(encoded):
    write_model([f"mlp.experts.{n}.up_proj" for n in range(3)], layers=1)
    weights = read_safetensors("model.safetensors")
    *dead, alive = weights
    write_safetensors("model.safetensors", weights | {name: weights[name] * 0 for name in dead})
    predicted = {entry.name: entry.predicted_kl for entry in plan().tensors}
    assert predicted.pop(alive) > 0 and not any(predicted.values())


def test_one_expert_of_a_large_stack_speaks_for_all():
    rng = np.random.default_rng(0)
    values = rng.standard_normal((20, 64, 64)) * rng.lognormal(0, 0.2, (20, 1, 1))
    source = InMemory(np.float32(values))
    moments = Moments(
        diagonal=InMemory(np.float32(rng.lognormal(size=64) * rng.lognormal(size=(20, 1)))),
        correlation=InMemory(np.full((1, SPAN, SPAN), 0.3, np.float32)),
        sensitivity=InMemory(np.float32(rng.lognormal(size=(20, 64)))),
    )
    recipe = replace(recipe_for(source.shape, Settings(type="int4")), moments=moments)
    exact = cost.predicted_kl(source, encode(source, recipe, None), moments)
    assert cost.estimated_kls(source, [recipe], rows=128) == pytest.approx([exact], rel=0.3)
