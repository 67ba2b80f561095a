"""A budget is met, spent where it helps most, and can be repeated with `--rules`."""

import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import qtool
from qtool.planning.budget.knapsack import Option, solve
from tests.support import calibrated_models
from tests.support.calibrated_models import EMBEDDING, FIXTURE, weight
from tests.support.helpers import refused, run

STATS = {"calibration": "stats.safetensors"}
FIXED_STATS = {"calibration": FIXTURE / "stats.safetensors"}
CT = {"layout": "compressed-tensors"}
quantize = qtool.files.quantize


def types_of(result):
    return {entry.name: entry.type for entry in result.tensors}


def contents(path):
    paths = sorted(Path(path).glob("*.safetensors")) if Path(path).is_dir() else [Path(path)]
    return b"".join(path.read_bytes() for path in paths)


@pytest.mark.parametrize("seed", range(20))
def test_the_choice_is_nearly_the_best_of_all(seed):
    rng = np.random.default_rng(seed)
    lists = [
        [
            Option(int(size * bits), weight * 4.0**-bits * rng.uniform(0.8, 1.2))
            for bits in (5, 3, 4)
        ]
        for size, weight in zip([40, *rng.integers(1, 5, 6)], rng.lognormal(size=7), strict=True)
    ]
    totals = [np.sum(plan, axis=0) for plan in itertools.product(*lists)]
    room = int(rng.uniform(min(t[0] for t in totals), max(t[0] for t in totals)))
    chosen = [options[at] for options, at in zip(lists, solve(lists, room), strict=True)]
    nbytes, cost = np.sum(chosen, axis=0)
    assert nbytes <= room and cost <= 1.2 * min(t[1] for t in totals if t[0] <= room)


@pytest.mark.parametrize(
    ("source", "name", "size", "options"),
    [
        ("model", "out.safetensors", 110_000, STATS),
        ("model", "out.npz", 110_000, STATS),
        ("model", "out/", 150_000, STATS | CT),
        ("model", "out/", 150_000, STATS | CT | {"max_shard_size": "50kB", "group_size": 32}),
        (FIXTURE / "model", "out.gguf", 36_000, FIXED_STATS),
    ],
)
def test_it_fits_and_its_rules_repeat_it(source, name, size, options, weights):
    if name.endswith("gguf"):
        pytest.importorskip("gguf")
    plan = quantize(source, name, max_size=size, dry_run=True, **options)
    assert not Path(name).exists()
    result = quantize(source, name, max_size=size, threads=1, **options)
    assert 0.93 * size < len(contents(name)) == result.summary.bytes <= size
    assert len({rule.type for rule in result.rules.values()}) > 1
    assert (plan.rules, plan.predicted_kl) == (result.rules, result.predicted_kl)
    quantize(source, f"again-{name}", rules=json.dumps(result.rules), threads=3, **options)
    assert contents(f"again-{name}") == contents(name)


def test_bits_are_counted_as_inspect_counts_them(weights):
    run(
        "quantize", "model", "out.safetensors", "--max-bits=4.75", "--calibration=stats.safetensors"
    )
    assert 4.7 < qtool.files.inspect("out.safetensors").summary.bits_per_value <= 4.75


def test_the_bytes_go_where_errors_cost_most(weights):
    dear, cheap = weight(0, "mlp.up_proj"), weight(1, "mlp.up_proj")
    calibrated_models.write_statistics("stats.safetensors", weights, {dear: 300, cheap: 0.003})
    result = quantize("model", "out.safetensors", max_bits=5.5, **STATS)
    bits = {entry.name: entry.bits_per_value for entry in result.tensors}
    assert bits[dear] >= bits[weight(0, "mlp.gate_proj")] + 2 >= bits[cheap] + 4
    decoded = qtool.load("out.safetensors")
    actual = {
        name: 1e-4
        * {dear: 300, cheap: 0.003}.get(name, 1)
        * calibrated_models.cost(own, qtool.dequantize(decoded[name], "float32"))
        for name, own in weights.items()
        if own.ndim == 2
    }
    assert result.predicted_kl == pytest.approx(sum(actual.values()), rel=0.1)


def test_fused_layers_share_a_type_and_follow_a_pin(weights):
    calibrated_models.write_statistics(
        "stats.safetensors", weights, {weight(0, "self_attn.v_proj"): 1e4}
    )
    pin = {weight(1, "mlp.up_proj"): {"type": "int8"}}
    types = types_of(quantize("model", "out/", max_size="170kB", rules=pin, **STATS, **CT))
    assert len({types[weight(0, f"self_attn.{part}_proj")] for part in "qkv"} - {"int4"}) == 1
    assert types[weight(0, "self_attn.q_proj")] == types[weight(0, "self_attn.v_proj")]
    assert types[weight(1, "mlp.up_proj")] == types[weight(1, "mlp.gate_proj")] == "int8"
    assert types[EMBEDDING] == "float16" and "int4" in types.values()


def test_it_chooses_only_from_what_it_is_offered(weights):
    result = quantize("model", "out.safetensors", max_bits=6, choose_from="NF4, fp8", **STATS)
    assert {rule.type for rule in result.rules.values()} == {"nf4", "float8_e4m3fn"}
    assert quantize("model", "all.safetensors", max_size="1GB", **STATS).predicted_kl == 0


@pytest.mark.parametrize(("flag", "step"), [("--max-size", 1), ("--max-bits", 0.01)])
def test_an_unreachable_budget_names_the_least(flag, step, weights):
    Path("out.safetensors").write_text("earlier")
    arguments = "quantize", "model", "out.safetensors", flag
    least = json.loads(re.search(rf"can is {flag} ([\d.]+)", refused(*arguments, 1))[1])
    assert "cannot be met" in refused(*arguments, least - step)
    assert Path("out.safetensors").read_text() == "earlier"
    run(*arguments, least)


def test_without_statistics_it_is_a_guess(weights):
    result = run("quantize", "model", "out.safetensors", "--max-bits=5", "--json").json
    assert result["predicted_kl"] is None and "guess" in [n["code"] for n in result["notes"]]
    assert result["rules"][EMBEDDING]["type"] > result["rules"][weight(0, "mlp.up_proj")]["type"]


def test_a_cluster_chooses_and_writes_the_same(weights):
    options = STATS | CT | {"max_size": "150kB", "max_shard_size": "50kB"}
    with ThreadPoolExecutor(2) as cluster:
        assert quantize("model", "a/", cluster=cluster, **options) == quantize(
            "model", "b/", **options
        )
    assert contents("a") == contents("b")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--max-size=1MB", "--max-bits=4"], "cannot be combined"),
        (["--max-size=1MB", "--type=int4"], "omit --type"),
        (["--max-size=large"], "--max-size takes a size"),
        (["--max-bits=nan"], "--max-bits takes a number"),
        (["--choose-from=int4"], "needs --max-size"),
        (["--max-bits=4", "--choose-from=int4,itn8"], "did you mean 'int8'"),
    ],
)
def test_bad_options(options, complaint, weights):
    assert complaint in refused("quantize", "model", "out.safetensors", *options)


def test_a_limit_of_kl_gives_the_smallest_file_within_it(weights):
    sized = quantize("model", "sized.safetensors", max_bits=5, **STATS)
    result = quantize("model", "out.safetensors", max_kl=sized.predicted_kl, **STATS)
    assert 0.9 * sized.predicted_kl < result.predicted_kl <= sized.predicted_kl
    assert result.summary.bytes == pytest.approx(sized.summary.bytes, rel=0.01)


def test_an_unreachable_kl_names_the_least(weights):
    arguments = "quantize", "model", "out.safetensors", "--choose-from=int3,int4", "--max-kl"
    assert "qtool calibrate" in refused(*arguments, 1)
    given = "--calibration=stats.safetensors"
    least = float(re.search(r"can is --max-kl ([\d.e-]+)", refused(*arguments, 1e-9, given))[1])
    assert "cannot be met" in refused(*arguments, least * 0.98, given)
    assert run(*arguments, least, given, "--json").json["predicted_kl"] <= least


@pytest.mark.parametrize(
    ("source", "name", "options"),
    [
        ("model", "{}.safetensors", {"type": "int5", "group_size": 16}),
        ("model", "{}/", CT | {"type": "int4", "group_size": 32}),
        (FIXTURE / "model", "{}.gguf", {"type": "Q5_0"}),
    ],
)
def test_a_quantized_source_is_kept_and_does_not_grow(source, name, options, weights):
    if name.endswith("gguf"):
        pytest.importorskip("gguf")
    first, roomy, tight, again = map(name.format, ("first", "roomy", "tight", "again"))
    before = quantize(source, first, **options)
    layout = {"layout": options.get("layout")}
    result = quantize(first, roomy, max_size="1GB", **layout)
    assert types_of(result) == types_of(before) and not result.summary.quantized
    assert "requantized" not in [note.code for note in result.notes]
    assert qtool.files.compare(first, roomy, exact=True).ok
    if "layout" not in options:  # compressed-tensors has no smaller type
        result = quantize(first, tight, max_size=int(before.summary.bytes * 0.97))
        assert 0 < result.summary.quantized < before.summary.quantized
        assert "requantized" in [note.code for note in result.notes]
        quantize(first, again, rules=json.dumps(result.rules))
        assert contents(again) == contents(tight)
