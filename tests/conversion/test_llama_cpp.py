"""Published models and tokenizers, against llama.cpp's converter, tokenizer and runtime."""

import os
import shutil
import zlib

import pytest

from tests.support import llama_cpp
from tests.support.container_files import listed
from tests.support.helpers import peak_megabytes, read_safetensors, run
from tests.support.hub import download
from tests.support.model_folders import edit_json
from tests.support.sources import open_source

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]

REAL = {
    "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "pythia": "EleutherAI/pythia-160m",
}


def contents(path):
    """Keys and tensors as stored. The gguf package would take seconds over each vocabulary."""
    checkpoint = open_source(path)
    (file,) = checkpoint.files
    found = {n: (a.dtype, a.shape, zlib.crc32(a.load())) for n, a in file.arrays.items()}
    keys = file.facts.keys()
    checkpoint.close()
    return keys, found


@pytest.mark.parametrize(("case", "type"), [("smollm", "bf16"), ("pythia", "f16")])
def test_a_published_models_file_is_the_converters_and_runs(case, type, tmp_path):
    folder = shutil.copytree(download(REAL[case]), tmp_path / case, copy_function=os.symlink)
    run("convert", folder, path := tmp_path / "ours.gguf")
    if case == "pythia":
        # transformers 5 renames a key that the converter needs, unless it cannot tell the model.
        (folder / "config.json").unlink()
        shutil.copyfile(download(REAL[case]) / "config.json", folder / "config.json")
        edit_json(folder / "config.json", without=["model_type"])
    their_path = llama_cpp.convert(folder, tmp_path / "theirs.gguf", type)
    (our_keys, ours), (keys, theirs) = contents(path), contents(their_path)
    their_path.unlink()
    if keys["general.architecture"].plain == "gptneox":
        del our_keys["general.file_type"]  # the converter omits it for this one
    differing = [key for key in keys | our_keys if keys.get(key) != our_keys.get(key)]
    assert {key: [k[key].plain for k in (keys, our_keys) if key in k] for key in differing} == {}
    assert ours == theirs
    llama_cpp.complete(path, "the", 1)
    path.unlink()


def test_gpt2_converts_as_published_and_runs_whole_and_split(tmp_path):
    folder = download(REAL["gpt2"])
    assert "h.0.attn.bias" in read_safetensors(folder)
    assert peak_megabytes("quantize", folder, tmp_path / "one.gguf", "--type", "q5_k_m") < 256
    run("convert", tmp_path / "one.gguf", tmp_path / "many.gguf", "--max-shard-size", "40MB")
    for path in (tmp_path / "one.gguf", tmp_path / "many-00001-of-00003.gguf"):
        assert "four" in llama_cpp.complete(path, "One, two, three,", 3)


def test_kept_codes_run(tmp_path):
    """Symmetric 4-bit groups, as compressed-tensors stores them, are Q4_0 as they stand."""
    folder, packed = download(REAL["smollm"]), tmp_path / "packed"
    options = "--layout", "compressed-tensors", "--type", "int4", "--group-size", 64
    run("quantize", folder, packed, *options)
    run("convert", packed, path := tmp_path / "model.gguf")
    run("compare", packed, path, "--exact")
    assert listed(path)["blk.0.attn_q.weight"]["type"] == "Q4_0"
    assert "Paris" in llama_cpp.complete(path, "The capital of France is", 3)
