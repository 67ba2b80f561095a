"""Healthy models from the hub, and from llama.cpp's own programs, raise no alarm."""

import pytest

from qtool.files import check, compare
from tests.support import llama_cpp
from tests.support.described_models import alarms, said
from tests.support.hub import download

pytestmark = pytest.mark.peers
SMOL = "HuggingFaceTB/SmolLM2-135M"


@pytest.mark.parametrize(
    "repository",
    [
        f"{SMOL}-Instruct",
        "openai-community/gpt2",
        "EleutherAI/pythia-70m",
        "sentence-transformers/all-MiniLM-L6-v2",
        "google-t5/t5-small",
        "openai/whisper-tiny",
    ],
)
def test_published_folders(repository):
    result = check(download(repository))
    assert alarms(result) == [], said(result)


def test_llama_cpps_converter_and_quantizer(tmp_path):
    folder = download(f"{SMOL}-Instruct")
    floats, codes = tmp_path / "f16.gguf", tmp_path / "q8.gguf"
    llama_cpp.convert(folder, floats, "f16")
    llama_cpp.program("llama-quantize", floats, codes, "Q8_0", 1)
    for result in (check(codes), compare(folder, codes), compare(floats, codes)):
        assert (result.ok, alarms(result)) == (True, []), said(result)


def test_llama_cpps_vocabularies():
    if not (script := llama_cpp.converter()):
        pytest.skip("needs llama.cpp's source; set QTOOL_LLAMA_CPP")
    results = {path.name: check(path) for path in script.parent.glob("models/ggml-vocab-*.gguf")}
    assert len(results) > 10
    for name, result in results.items():
        assert alarms(result) == [("warning", "no_tensors")], (name, said(result))


def test_a_published_fine_tune_is_a_relative():
    result = compare(download(SMOL), download(f"{SMOL}-Instruct"))
    assert result.ok and ("warning", "chat_template") in alarms(result)
    assert result.findings[-1].code == "relative"
