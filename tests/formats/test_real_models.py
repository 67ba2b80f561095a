"""Published models, converted by the real tools, against their originals."""

import json

import numpy as np
import pytest

from tests.support.helpers import peak_megabytes, read_safetensors, run, write_safetensors
from tests.support.hub import download_files

pytestmark = pytest.mark.peers
pytest.importorskip("gguf")

from tests.support.llama_gguf import can_quantize, llama_quantize, write_llama_gguf  # noqa: E402


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    """The original's folder, and a Q4_K_M file of it."""
    if not can_quantize():
        pytest.skip("llama-quantize is not on PATH")
    names = ("config.json", "model.safetensors")
    config, weights = download_files("HuggingFaceTB/SmolLM2-135M-Instruct", *names)
    folder = tmp_path_factory.mktemp("smollm")
    tensors = read_safetensors(weights).items()
    half = write_llama_gguf(folder / "f16.gguf", tensors, json.loads(config.read_text()))
    quantized = llama_quantize(half, folder / "model.gguf", "Q4_K_M")
    half.unlink()
    yield config.parent, quantized
    quantized.unlink()


def test_smollm_pairs_with_its_gguf_and_no_cause_is_found(smollm):
    tensors = run("compare", *smollm, "--json").json["tensors"]
    assert len(tensors) == 272
    assert [finding for tensor in tensors for finding in tensor["findings"]] == []
    assert min(tensor["sqnr_db"] for tensor in tensors) > 20
    assert peak_megabytes("compare", *smollm) < 256


@pytest.mark.filterwarnings("ignore")
def test_names_and_rows_agree_with_the_loader_of_transformers(smollm, tmp_path):
    transformers, gguf = pytest.importorskip("transformers"), smollm[1]
    model = transformers.AutoModelForCausalLM.from_pretrained(
        gguf.parent, gguf_file=gguf.name, dtype="float32"
    )
    loaded = {name: np.asarray(p.detach()) for name, p in model.named_parameters()}
    rows = {name: values for name, values in loaded.items() if ".self_attn." in name}
    reference = write_safetensors(tmp_path / "loaded.safetensors", rows)
    result = run("compare", reference, gguf, "--exact", "--include", "*.self_attn.*", "--json")
    assert len(result.json["tensors"]) == 120


def test_minilm_pairs_with_its_quantized_onnx():
    pytest.importorskip("onnx")
    models = download_files(
        "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", "onnx/model_quantized.onnx"
    )
    tensors = run("compare", *models, "--json").json["tensors"]
    assert run("inspect", models[1], "--json").json["summary"]["quantized"] == 39
    assert sum(tensor["sqnr_db"] < 999 for tensor in tensors) == 39
    assert [finding for tensor in tensors for finding in tensor["findings"]] == []
    assert peak_megabytes("compare", *models) < 256
