"""`evaluate` says what a plain transformers script says, and refuses what it cannot pair."""

import json
import shutil

import numpy as np
import pytest

import qtool
from tests.support import torch_models
from tests.support.helpers import read_safetensors, refused, run, write_safetensors
from tests.support.torch_models import PASSAGE

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]

FEW = {"tokens": 192, "threads": 1}


@pytest.fixture(scope="module")
def llama(text, tmp_path_factory):
    return torch_models.make(tmp_path_factory.mktemp("llama"))


def edited(llama, folder, **config):
    shutil.copytree(llama, folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


@pytest.mark.parametrize("kind", torch_models.KINDS)
def test_it_agrees_with_a_plain_script(kind, text, tmp_path, monkeypatch):
    monkeypatch.setattr("qtool.runtimes.tasks.base.BATCH_TOKENS", 128)
    model = torch_models.make(tmp_path / "model", kind, adds_bos=kind == "gemma2")
    qtool.files.quantize(model, tmp_path / "int4", layout="qtool", type="int4")
    qtool.files.dequantize(tmp_path / "int4", tmp_path / "decoded")
    result = qtool.files.evaluate(model, tmp_path / "int4", model, text=text, **FEW)
    windows = torch_models.windows_of(model, PASSAGE, 3, 64)
    expected = torch_models.judged_plainly(model, tmp_path / "decoded", windows)
    quantized, itself = result.candidates
    assert {key: quantized[key] for key in expected} == pytest.approx(expected, rel=2e-3)
    assert (itself.kl, itself.kl_p99, itself.same_top) == (0, 0, 1)
    assert itself.perplexity == result.summary.perplexity
    assert (result.summary.tokens, result.summary.scored) == (192, 3 * 31)
    assert quantized.bytes == (tmp_path / "int4" / "model.safetensors").stat().st_size


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox", "gemma2", "mixtral", "qwen3_moe"])
def test_a_gguf_file_of_the_same_values_is_the_same_model(kind, text, tmp_path):
    model = torch_models.make(tmp_path / "model", kind)
    run("convert", model, tmp_path / "model.gguf")
    result = qtool.files.evaluate(model, [tmp_path / "model.gguf"], text=text, **FEW)
    assert result.candidates[0].kl < 1e-6


def test_the_table_and_the_gate(llama, text, tmp_path):
    small, wasteful = tmp_path / "ct", tmp_path / "wasteful.safetensors"
    run("quantize", llama, small, "--layout=compressed-tensors", "--type=int8")
    run("quantize", llama, wasteful, "--type=int2", "--group-size=2", "--scale-dtype=float32")
    arguments = ["evaluate", llama, small, wasteful, "--text", text, "--tokens=128"]
    assert "beaten" in run(*arguments).out.splitlines()[2]
    *table, verdict = run(*arguments, "--max-kl=0.001", status=1).out.splitlines()
    assert table[2].endswith("over") and verdict == "FAILED: 1 of 2 within --max-kl 0.001"
    result = run(*arguments, "--max-kl=0.001", "--json", status=1).json
    assert [(c["source"], c["ok"]) for c in result["candidates"]] == [
        (str(small), True),
        (str(wasteful), False),
    ]


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({NORM: None}, f"no tensor pairs with '{NORM}'"),
        (
            {"model.layers.2.mlp.up_proj.weight": np.ones((2, 2), "f4")},
            "pairs with 'model.layers.2",
        ),
        ({NORM: np.ones(63, "f4")}, "needs [64]"),
        ({NORM: np.ones(64, "i1")}, "int8 codes with no scale"),
    ],
)
def test_a_weight_that_does_not_pair_is_an_error(change, complaint, llama, text, tmp_path):
    tensors = {n: t for n, t in (read_safetensors(llama) | change).items() if t is not None}
    other = write_safetensors(tmp_path / "other.safetensors", tensors)
    assert complaint in refused("evaluate", llama, other, "--text", text)


def test_nan_fails_even_without_a_gate(llama, text, tmp_path):
    tensors = read_safetensors(llama) | {NORM: np.full(64, np.nan, "f4")}
    other = write_safetensors(tmp_path / "other.safetensors", tensors)
    result = run("evaluate", llama, other, "--text", text, "--tokens=64", "--json", status=1).json
    assert result["candidates"][0]["kl"] is None and result["notes"][0]["code"] == "nan"


def test_a_text_as_windows_saves_it_is_the_same_text(llama, text, tmp_path):
    lines = PASSAGE[:400].replace(" ", "\n")

    def perplexity(data):
        (tmp_path / "text").write_bytes(data)
        return qtool.files.evaluate(llama, llama, text=tmp_path / "text", **FEW).summary.perplexity

    crlf = lines.replace("\n", "\r\n")
    assert (
        len({*map(perplexity, (lines.encode(), crlf.encode("utf-8-sig"), crlf.encode("utf-16")))})
        == 1
    )


def test_a_short_text(llama, text, tmp_path):
    (path := tmp_path / "short.txt").write_text("x" * 100)
    result = qtool.files.evaluate(llama, llama, text=path)
    assert result.summary.tokens == 64 and result.candidates[0].kl_error is None
    assert [note.code for note in result.notes] == ["short_text"]
    path.write_text("x" * 63)
    assert "63 tokens, too short" in refused("evaluate", llama, llama, "--text", path)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--context=65"], "the model's 64 positions"),
        (["--context=32", "--tokens=16"], "does not fill"),
        (["--device=abacus"], "--device 'abacus' cannot be used"),
    ],
)
def test_bad_options(options, complaint, llama, text):
    assert complaint in refused("evaluate", llama, llama, "--text", text, *options)


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a causal language model"),
        ({"model_type": "bert", "architectures": None}, "not a causal language model"),
        ({"model_type": "t5", "architectures": None}, "not a causal language model"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "own.Config"}}, "needs remote code"),
        ({"hidden_size": "wide"}, "cannot read config.json"),
    ],
)
def test_models_that_cannot_be_run(config, complaint, llama, text, tmp_path):
    model = edited(llama, tmp_path / "model", **config)
    assert complaint in refused("evaluate", model, model, "--text", text)
    assert complaint in refused("calibrate", model, tmp_path / "stats.safetensors")


def test_code_in_the_folder_is_never_run(llama, text, tmp_path):
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    model = edited(llama, tmp_path / "model", auto_map=classes, attn_implementation="some/kernel")
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    tokenizer = {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}
    (model / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    run("evaluate", model, model, "--text", text, "--tokens=64", status=None)
    assert not (tmp_path / "ran").exists()


def test_a_folder_without_a_tokenizer(llama, text, tmp_path):
    (edited(llama, tmp_path / "model") / "tokenizer.json").unlink()
    assert "no tokenizer" in refused("evaluate", tmp_path / "model", llama, "--text", text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_encoding_of_a_tokenizers_files_changes_nothing(llama, text, tmp_path, encoding):
    saved = shutil.copytree(llama, tmp_path / "saved")
    for path in saved.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding)
    results = [qtool.files.evaluate(each, llama, text=text, **FEW) for each in (llama, saved)]
    assert results[0].summary.perplexity == results[1].summary.perplexity
