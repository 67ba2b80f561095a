"""`evaluate --runtime llama.cpp`: its figures, its findings, and its errors."""

import os
import re
import sys

import pytest

import qtool
from tests.support import llama_cpp, torch_models
from tests.support.helpers import refused, run

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]

OPTIONS = {"tokens": 256, "runtime": "llama.cpp", "threads": 1}


@pytest.fixture(scope="module", params=[False, True], ids=["without BOS", "with BOS"])
def model(request, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("a model")
    torch_models.make(folder / "model", adds_bos=request.param)
    qtool.files.convert(folder / "model", folder / "float.gguf")
    qtool.files.quantize(folder / "model", folder / "q4.gguf", type="Q4_0")
    llama_cpp.tokenize(folder / "float.gguf", "a")  # skips where there is no llama.cpp
    return folder / "model"


def test_it_agrees_with_llama_perplexity(model, text, tmp_path):
    exact, coarse = model.with_name("float.gguf"), model.with_name("q4.gguf")
    options = (
        "-f",
        text,
        "-c",
        64,
        "--chunks",
        4,
        "-t",
        1,
        "--kl-divergence-base",
        tmp_path / "base",
    )
    llama_cpp.program("llama-perplexity", "-m", exact, *options)
    arguments = "llama-perplexity", "-m", coarse, *options, "--kl-divergence"
    done = llama_cpp.output_with("Same top p:", *arguments)
    said = done.stdout + done.stderr
    result = qtool.files.evaluate(model, exact, coarse, text=text, **OPTIONS)
    assert result.ok and [each.findings for each in result.candidates] == [[], []]
    assert result.candidates[0].kl < 1e-4
    for key, label in (("kl", "Mean +KLD:"), ("perplexity", r"Mean PPL\(Q\) +:")):
        theirs = float(re.search(rf"{label} +([\d.]+)", said)[1])
        assert result.candidates[1][key] == pytest.approx(theirs, rel=0.03)


def test_it_sees_what_the_weights_do_not_show(model, text, tmp_path):
    adds_bos = (
        "true" if len(llama_cpp.tokenize(model.with_name("float.gguf"), "a")) < 2 else "false"
    )
    edits = {"rope": "llama.rope.freq_base=3", "bos": f"tokenizer.ggml.add_bos_token={adds_bos}"}
    for name, edit in edits.items():
        qtool.files.convert(model.with_name("float.gguf"), tmp_path / f"{name}.gguf", set=edit)
    paths = [tmp_path / f"{name}.gguf" for name in edits]
    rope, bos = qtool.files.evaluate(model, paths, text=text, **OPTIONS).candidates
    assert rope.kl > 0.01
    assert not bos.ok and any("llama.cpp tokenizes the text" in f.message for f in bos.findings)


def test_real_models_raise_no_alarm(text, tmp_path):
    """transformers drops the splitting of digits from SmolLM2's tokenizer; llama.cpp keeps it."""
    from huggingface_hub import snapshot_download

    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"):
        folder = snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        qtool.files.quantize(folder, path := tmp_path / "model.gguf", type="Q8_0")
        llama_cpp.tokenize(path, "a")
        (entry,) = qtool.files.evaluate(
            folder, path, text=text, **OPTIONS | {"tokens": 64}
        ).candidates
        assert entry.ok and entry.findings == []
        assert entry.cosine > 0.999 if "MiniLM" in name else entry.kl < 0.01


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-ins are shell scripts")
@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        (None, "needs llama-tokenize on PATH"),
        ("echo 'error: invalid argument: --chunks' >&2; exit 1", "--chunks; .* may be too old"),
        ("echo 'GGML_ASSERT(n > 0) failed' >&2; kill -ABRT $$", r"crashed \(Abort.*GGML_ASSERT"),
        ("exit 0", "left no whole file"),
    ],
)
def test_a_missing_old_or_crashing_llama_cpp(script, complaint, text, tmp_path, monkeypatch):
    model, gguf = torch_models.make(tmp_path / "model"), tmp_path / "model.gguf"
    run("convert", model, gguf)
    for name in ("llama-tokenize", "llama-perplexity") if script else ():
        (tmp_path / name).write_text(f"#!/bin/sh\nulimit -c 0\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    said = refused("evaluate", model, gguf, "--text", text, "--tokens=64", "--runtime=llama.cpp")
    assert re.search(complaint, said, re.DOTALL)
