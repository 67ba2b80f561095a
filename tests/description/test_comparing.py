"""`compare` sets two descriptions side by side."""

import shutil

import numpy as np
import pytest

from qtool import files
from qtool.files import compare
from tests.support.described_models import alarms, chat_model, converted, rewritten, said
from tests.support.helpers import run
from tests.support.model_folders import MODELS, edit_json, edit_tensors

ROPE = {"llama.rope.freq_base": 10000.0}
UNKNOWN = {"model_type": "novel", "architectures": ["NovelForCausalLM"]}


def copied(folder, without=(), **settings):
    copy = shutil.copytree(folder, folder.with_name("copy"))
    edit_json(copy / "config.json", without, **settings)
    return copy


@pytest.mark.parametrize("kind", MODELS)
def test_a_right_conversion_is_quiet_both_ways(tmp_path, kind):
    file = converted(folder := chat_model(tmp_path / "model", kind))
    for sides in ((folder, file), (file, folder), (file, file), (folder, folder)):
        result = compare(*sides)
        # Where the family's tokenizer normalizes to NFC, llama.cpp has a habit of skipping that.
        others = [f for f in result.findings if f.severity != "note" and "NFC" not in f.message]
        assert (result.ok, others) == (True, [])


@pytest.mark.parametrize(
    ("keys", "code", "values"),
    [
        (ROPE, "settings", ["500000", "10000"]),
        ({"llama.rope.freq_base": None}, "settings", ["500000", "10000"]),
        ({"llama.attention.layer_norm_rms_epsilon": 1e-5}, "settings", ["1e-06", "1e-05"]),
        ({"llama.rope.scaling.factor": 4.0}, "settings", ["linear"]),
        ({"tokenizer.ggml.pre": "dbrx"}, "tokenizer", ["gpt-2", "dbrx"]),
        ({"tokenizer.ggml.eos_token_id": 70}, "stop_tokens", ["70", "<|end|>"]),
        ({"general.name": "Phi3 Distilled"}, "tokenizer", ["general.name"]),
        ({"tokenizer.chat_template": None}, "chat_template", []),
        ({"prism.hadamard.version": 1}, "settings", ["prism.hadamard.version"]),
    ],
)
def test_a_difference_that_changes_the_output_fails_any_gate(folder, file, keys, code, values):
    wrong = rewritten(file, keys)
    for reference in (folder, file):
        result = compare(reference, wrong, min_sqnr=0)
        assert (result.ok, result.summary.failed, alarms(result)) == (False, 0, [("error", code)])
        assert all(value in said(result) for value in [*values, f"--allow {code}"]), said(result)
        assert alarms(compare(reference, wrong, allow=code)) == [("warning", code)]


def test_names_sampling_defaults_and_a_shorter_context_do_not_count(folder, file):
    keys = {"general.name": "Other", "general.license": "mit", "general.sampling.temp": 0.1}
    keys |= {"llama.context_length": 32, "publisher.built_on": "a Tuesday"}
    assert compare(folder, rewritten(file, keys)).findings == []


def test_a_key_that_qtool_does_not_know_is_a_warning(folder, file):
    odd = rewritten(file, {"llama.attention.novelty": 3})
    assert alarms(result := compare(folder, odd)) == [("warning", "settings")]
    assert "llama.attention.novelty" in said(result)
    assert compare(odd, odd).findings == []


@pytest.mark.parametrize(("noise", "expected"), [(0, []), (0.002, [("error", "settings")])])
def test_a_head_may_be_dropped_only_if_it_is_a_copy(tmp_path, noise, expected):
    file = converted(tied := chat_model(tmp_path / "model", tie_word_embeddings=True))

    def add_head(tensors):
        table = tensors["model.embed_tokens.weight"]
        head = table + np.random.default_rng(0).normal(0, noise, table.shape)
        return tensors | {"lm_head.weight": head.astype(table.dtype)}

    edit_tensors(trained := copied(tied), add_head)
    for other in (file, tied):
        assert alarms(compare(trained, other)) == expected


def test_chosen_tensors_are_compared_alone(folder, file):
    wrong = rewritten(file, ROPE)
    assert compare(folder, wrong, include="*.mlp.*").ok
    assert compare(f"{folder}::model.norm.weight", f"{wrong}::output_norm.weight").ok
    assert compare(folder / "model.safetensors", wrong).ok


def test_settings_count_by_what_they_do(folder):
    rope = {"rope_type": "default", "rope_theta": 5e5}
    same = copied(folder, ["rope_theta"], rope_parameters=rope, rms_norm_eps=1e-6, use_cache=False)
    assert compare(folder, same).findings == []


def test_what_differs_only_beyond_a_window_is_a_warning(tmp_path):
    folder = chat_model(tmp_path / "model", "mistral", sliding_window=16)
    file = converted(folder)
    assert compare(folder, file).findings == []
    longer = rewritten(file, {"llama.context_length": 64})
    assert alarms(compare(folder, longer)) == [("warning", "settings")]


def test_architectures_that_qtool_does_not_know(folder, file):
    edit_json(folder / "config.json", **UNKNOWN)
    novel = rewritten(file, architecture="novel").rename(file.with_name("novel.gguf"))
    wrong = rewritten(novel, {"novel.rope.freq_base": 10000.0})
    for sides in ((novel, wrong), (folder, wrong), (folder, copied(folder, rope_theta=1e4))):
        result = compare(*sides)
        assert ("error", "settings") in alarms(result)
        assert "500000.0 in A, and 10000.0 in B" in said(result)
    assert "settings" not in dict(map(reversed, alarms(compare(folder, novel))))
    assert "llama" in said(compare(file, novel))


@pytest.mark.parametrize("trained", ["norm", "q_proj v_proj", "weight"])
def test_the_differences_of_a_fine_tune_are_warnings(folder, trained):
    random = np.random.default_rng(1)

    def tune(name, weight):
        is_trained = any(part in name for part in trained.split())
        return (weight + is_trained * random.normal(0, 0.004, weight.shape)).astype(weight.dtype)

    tuned = copied(folder, rope_theta=1e4)
    edit_tensors(tuned, lambda tensors: {name: tune(name, w) for name, w in tensors.items()})
    result = compare(folder, tuned)
    assert (result.ok, alarms(result)) == (True, [("warning", "settings")])
    assert result.findings[-1].code == "relative"


@pytest.mark.parametrize("type", ["int4", "int8", "fp8"])
def test_a_quantized_or_decoded_copy_is_no_fine_tune(folder, tmp_path, type):
    files.quantize(folder, f"{tmp_path}/quantized/", type=type, layout="qtool")
    files.dequantize(tmp_path / "quantized", f"{tmp_path}/decoded/")
    for name in ("quantized", "decoded"):
        edit_json(tmp_path / name / "config.json", rope_theta=1e4)
        assert alarms(compare(folder, tmp_path / name)) == [("error", "settings")]


def test_the_verdict_and_the_report_say_what_differs(folder, file, tmp_path):
    page = tmp_path / "report.html"
    out = run("compare", folder, rewritten(file, ROPE), "-q", "--html", page, status=1).out
    difference, verdict = out.splitlines()
    assert difference.startswith("error: settings: ")
    assert verdict.startswith("FAILED: the models differ in settings")
    assert "500000" in page.read_text("utf-8").partition("<main>")[2].partition("<section")[0]


@pytest.mark.peers
def test_evaluate_fails_a_candidate_whose_description_differs(folder, file, tmp_path):
    pytest.importorskip("transformers")
    (text := tmp_path / "text.txt").write_text("the tide came in, and then it went out. " * 4)
    candidates = file, rewritten(file, {"tokenizer.ggml.eos_token_id": 70})
    right, wrong = files.evaluate(folder, candidates, text=text, tokens=64).candidates
    assert (right.ok, alarms(right)) == (True, [])
    assert (wrong.ok, alarms(wrong)) == (False, [("error", "stop_tokens")])
    assert said(wrong).count("--allow stop_tokens") == 1
    assert files.evaluate(folder, candidates, text=text, tokens=64, allow="stop_tokens").ok
