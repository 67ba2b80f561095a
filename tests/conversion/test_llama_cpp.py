"""Published models and tokenizers, against llama.cpp's converter, tokenizer and runtime."""

import json
import os
import shutil
import zlib

import pytest

from qtool.checkpoints.reading.source import open_source
from qtool.conversion.tokenizers.splitting import PRE_TOKENIZERS
from tests.support import llama_cpp
from tests.support.container_files import listed
from tests.support.helpers import ROOT, peak_megabytes, read_safetensors, run
from tests.support.hub import download
from tests.support.model_folders import config_of, edit_json, write_model

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]

AWKWARD = (
    "Hello  world's   end,\tthey'LL say\n\n\n  12345 + 6.7e-8 = ½?!\r\n naïve Ünïcode 你好，世界 "  # noqa: RUF001
    "🦙🧑‍🌾 \u00a0\u200b if (x) {\n        return `a`;\n    }  trailing  "
)
REAL = {
    "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "pythia": "EleutherAI/pythia-160m",
}


@pytest.fixture(scope="module")
def sentencepiece_folder(tmp_path_factory):
    """A tokenizer like Llama 2's, as `tokenizer.model` and as transformers saves it."""
    spm, transformers = pytest.importorskip("sentencepiece"), pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("sentencepiece")
    spm.SentencePieceTrainer.train(
        input=",".join(map(str, sorted((ROOT / "qtool" / "arrays").glob("*.py")))),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    tokenizer = transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    tokenizer.save_pretrained(folder)
    return folder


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


def with_tokenizer(source, folder, size):
    write_model(folder, config_of("llama", 32, 1, size), tokenizer=None, tokenizer_config=None)
    for path in source.glob("tokenizer*"):
        shutil.copy(path, folder)
    return folder


def assert_same_ids(folder):
    tokenizers = pytest.importorskip("tokenizers")
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    run("convert", folder, path := folder / "model.gguf")
    for text in (AWKWARD, (ROOT / "qtool" / "errors.py").read_text().rstrip()):
        assert llama_cpp.tokenize(path, text) == reference.encode(text).ids
    return run("inspect", path, "--json").json["metadata"]


@pytest.mark.parametrize(
    ("case", "pre"), [("smollm", "smollm"), ("gpt2", "gpt-2"), ("pythia", "olmo")]
)
def test_byte_level_tokenizers_give_the_same_ids(case, pre, tmp_path):
    folder = with_tokenizer(download(REAL[case]), tmp_path, 50304)
    assert assert_same_ids(folder)["tokenizer.ggml.pre"] == pre


@pytest.mark.parametrize("pre", ["llama-bpe", "dbrx", "qwen2", "qwen35", "tekken", "gpt-4o"])
def test_each_pattern_splits_as_llama_cpp_does(pre, tmp_path):
    (known,) = (row for row in PRE_TOKENIZERS if row.name == pre)
    folder = with_tokenizer(download(REAL["gpt2"]), tmp_path, 50304)
    document = json.loads((folder / "tokenizer.json").read_text())
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    steps = [split | {"pattern": {"Regex": pattern}} for pattern in known.patterns]
    steps.append(document["pre_tokenizer"] | {"use_regex": False})
    document["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    document["model"]["ignore_merges"] = bool(known.whole_words)
    (folder / "tokenizer.json").write_text(json.dumps(document))
    assert assert_same_ids(folder)["tokenizer.ggml.pre"] == pre


@pytest.mark.parametrize("has_proto", [True, False])
def test_sentencepiece_gives_the_same_ids(sentencepiece_folder, has_proto, tmp_path):
    folder = with_tokenizer(sentencepiece_folder, tmp_path, 900)
    if not has_proto:
        (folder / "tokenizer.model").unlink()
    assert assert_same_ids(folder)["tokenizer.ggml.model"] == "llama"


def test_kept_codes_run(tmp_path):
    """Symmetric 4-bit groups, as compressed-tensors stores them, are Q4_0 as they stand."""
    folder, packed = download(REAL["smollm"]), tmp_path / "packed"
    options = "--layout", "compressed-tensors", "--type", "int4", "--group-size", 64
    run("quantize", folder, packed, *options)
    run("convert", packed, path := tmp_path / "model.gguf")
    run("compare", packed, path, "--exact")
    assert listed(path)["blk.0.attn_q.weight"]["type"] == "Q4_0"
    assert "Paris" in llama_cpp.complete(path, "The capital of France is", 3)
