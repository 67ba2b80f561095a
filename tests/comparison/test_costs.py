"""`--calibration`: each tensor's predicted KL, and the ranking by it."""

import numpy as np
import pytest

from tests.support.calibrated_models import cost, llama, weight, write_statistics
from tests.support.helpers import refused, run, write_safetensors
from tests.support.plain_quantization import quantized
from tests.support.reports import Page, text_of

TOUCHY, COARSE, EXACT = (weight(1, f"self_attn.{part}_proj") for part in "vko")


@pytest.fixture
def model(tmp_path):
    a = {name: w.astype(np.float32) for name, w in llama(tmp_path / "a").items()}
    b = {
        name: w
        if w.ndim < 2 or name == EXACT
        else quantized(w, 8 - 2 * (name == COARSE), (1, 0)).values
        for name, w in a.items()
    }
    statistics = write_statistics(tmp_path / "stats.safetensors", a, {TOUCHY: 1000})
    sides = tmp_path / "a", write_safetensors(tmp_path / "b.safetensors", b)
    return a, b, ["compare", *sides, "--calibration", statistics]


@pytest.mark.parametrize("options", [(), ("--rename", r"^model\.=")])
def test_each_matrix_gets_its_cost(model, options):
    a, b, command = model
    result = run(*command, *options, "--json").json
    expected = [
        cost(a[name], b[name]) * (0.1 if name == TOUCHY else 1e-4) if a[name].ndim == 2 else None
        for name in a
    ]
    by_name = {t["name"].removeprefix("model."): t["predicted_kl"] for t in result["tensors"]}
    found = [by_name[name.removeprefix("model.")] for name in a]
    assert found == [kl and pytest.approx(kl, rel=0.01) for kl in expected]
    total = pytest.approx(sum(filter(None, found)))
    assert result["summary"]["predicted_kl"] == total
    assert sum(kind["predicted_kl"] or 0 for kind in result["kinds"]) == total


def test_the_table_and_the_page_rank_by_it_and_not_by_sqnr(model, tmp_path):
    *_, command = model
    lines = run(*command, "--html", tmp_path / "r.html").out.splitlines()
    assert [line.split()[0] for line in lines[1:3]] == [TOUCHY, COARSE]
    assert "predicted KL" in lines[-1]
    assert [h["text"] for h in Page(tmp_path / "r.html").find("h3")][:2] == [TOUCHY, COARSE]
    assert "Worst kind: self_attn.v_proj.weight" in text_of(tmp_path / "r.html")
    assert "predicted_kl" not in run(*command[:3], "--json").out


def test_statistics_of_another_model_are_refused(model, tmp_path):
    *_, command = model
    write_statistics(command[-1], llama(tmp_path / "other", seed=1))
    assert "do not fit the model" in refused(*command)
