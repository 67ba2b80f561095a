"""A short form of the survey, and faults in files that their producers wrote."""

import json
import shutil

import numpy as np
import pytest

from qtool.commands.compare import compare
from tests.comparison import survey
from tests.support.helpers import corpus_cases, read_safetensors, write_safetensors
from tests.support.plain_quantization import causes, messages


@pytest.mark.peers
def test_honest_quantization_of_trained_weights_gets_no_cause():
    tensors = survey.layers(survey.weights_of(survey.MODEL), 11)
    assert survey.mistakes(survey.honest(tensors, survey.HONEST[::11]))[1] == []


@pytest.mark.peers
def test_faults_in_parts_of_trained_weights_are_named_and_placed():
    tensors = {n: w for n, w in survey.weights_of(survey.MODEL).items() if "mlp" not in n}
    assert survey.mistakes(survey.part_faults(tensors, [11])) == (224, [])


def cases(*names):
    return [c for c in corpus_cases("layouts") if c.id in (*names, "no-corpus")]


@pytest.mark.parametrize("case", cases("gptq-4bit-v2"))
def test_gptq_read_as_the_wrong_version(case, tmp_path):
    folder = shutil.copytree(case["root"] / case["input"], tmp_path / "model")
    for path in folder.glob("*config.json"):
        text = json.dumps(json.loads(path.read_text())).replace("gptq_v2", "gptq")
        path.chmod(0o644)
        path.write_text(text)
    result = compare(case["root"] / case["expected"], folder)
    quantized = [t for t in result.tensors if t.type_a != t.type_b]
    assert quantized
    assert all("the zero point is off by one" in messages(t) for t in quantized)


@pytest.mark.parametrize(
    "case",
    cases("awq-g128", "bnb-nf4", "ct-nvfp4", "fp8-block", "gptq-4bit-descact-asym", "mlx-4bit"),
)
@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("wrong_scale", lambda w: w * np.linspace(2, 5, len(w))[:, None]),
        ("nibble_order", lambda w: w.reshape(len(w), -1, 2)[..., ::-1].reshape(w.shape)),
        ("transposed", lambda w: w.T),
    ],
)
def test_faults_against_published_layouts(case, cause, change, tmp_path):
    tensors = read_safetensors(case["root"] / case["expected"])
    matrices = {n: change(w.astype(np.float32)) for n, w in tensors.items() if w.ndim == 2}
    path = write_safetensors(tmp_path / "changed.safetensors", tensors | matrices)
    for sides in ((path, case["root"] / case["input"]), (case["root"] / case["input"], path)):
        found = {t.name: causes(t) for t in compare(*sides).tensors if t.findings}
        assert found == {name: [cause] for name in matrices}
