"""Files that qtool writes, against llama.cpp's converter, quantizer, tokenizer and runtime."""

import json
import os
import shutil
import struct
import zlib

import numpy as np
import pytest

from qtool.checkpoints.reading.source import open_source
from qtool.conversion.tokenizers.splitting import PRE_TOKENIZERS
from qtool.layouts.producers.gguf.mixes import MIXES
from tests.support import llama_cpp
from tests.support.container_files import listed, write_gguf
from tests.support.helpers import ROOT, peak_megabytes, read_safetensors, run
from tests.support.hub import download
from tests.support.model_folders import MODELS, added, config_of, tensors_of, write_model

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
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32, "beta_fast": 16.0}
LONG = {"type": "longrope", "long_factor": [1.5 + n for n in range(8)], "short_factor": [1.1] * 8}
CASES = {kind: (kind, {}) for kind in MODELS} | {
    "llama3": ("llama", {"rope_scaling": LLAMA3, "head_dim": 128, "attention_bias": True}),
    "yarn": ("qwen3", {"rope_scaling": YARN}),
    "linear": ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "longrope": ("phi3", {"rope_scaling": LONG, "original_max_position_embeddings": 16}),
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


@pytest.fixture(scope="module")
def converted(tmp_path_factory, sentencepiece_folder):
    """Each case's folder, which holds the converter's file as `theirs.gguf`."""
    root, jobs = tmp_path_factory.mktemp("models"), []
    for case, (kind, changes) in CASES.items():
        is_bpe = kind in ("qwen3_moe", "gpt2", "gpt_neox")
        layers = 6 if kind == "gemma3_text" else 2  # llama.cpp needs one with full attention
        config = config_of(kind, 64, layers, 50304 if is_bpe else 912, **changes)
        sampling = {"top_k": 20, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}
        # The converter fails on GPT-2's masks.
        tensors = {n: t for n, t in tensors_of(config).items() if not n.endswith(".attn.bias")}
        folder = write_model(root / case, config, tensors, generation_config=sampling)
        if is_bpe:
            for name in ("tokenizer.json", "tokenizer_config.json"):
                shutil.copy(download(REAL["pythia"]) / name, folder)
        else:
            shutil.copytree(sentencepiece_folder, folder, dirs_exist_ok=True)
            given = json.loads((folder / "tokenizer_config.json").read_text())
            more = {"900": added(900, "<|endoftext|>", False), "901": added(901, "▁▁x", False)}
            given |= {"added_tokens_decoder": {"1": added(1, "<s>"), **more}, "chat_template": "x"}
            given |= {"add_prefix_space": not kind.startswith("gemma")}
            (folder / "tokenizer_config.json").write_text(json.dumps(given))
        jobs.append((folder, folder / "theirs.gguf", "bf16"))
    for case, type in (("smollm", "bf16"), ("pythia", "f16")):
        shutil.copytree(download(REAL[case]), root / case, copy_function=os.symlink)
        jobs.append((root / case, root / case / "theirs.gguf", type))
    for path in (root / case / "config.json" for case in ("gpt_neox", "pythia")):
        # transformers 5 renames a key that the converter needs, unless it cannot tell the model.
        config = {"layer_norm_eps": 1e-5} | json.loads(path.read_text())
        del config["model_type"]
        path.unlink()
        path.write_text(json.dumps(config))
    llama_cpp.convert_all(jobs)
    yield root
    shutil.rmtree(root)


def contents(path):
    """Keys and tensors as stored. The gguf package would take seconds over each vocabulary."""
    checkpoint = open_source(path)
    (file,) = checkpoint.files
    found = {n: (a.dtype, a.shape, zlib.crc32(a.load())) for n, a in file.arrays.items()}
    keys = file.facts.keys()
    checkpoint.close()
    return keys, found


@pytest.mark.parametrize("case", [*CASES, "smollm", "pythia"])
def test_the_file_is_the_converters_and_runs(converted, case, tmp_path):
    run("convert", converted / case, path := tmp_path / "ours.gguf")
    (our_keys, ours), (keys, theirs) = contents(path), contents(converted / case / "theirs.gguf")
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


def skeleton(path, architecture, layers, heads, key_heads, experts=0, width=256, tied=False):
    """A model that llama-quantize can plan for."""
    attention = ["qkv"] if architecture in ("falcon", "phi3") else ["q", "k", "v"]
    layer = {f"attn_{part}": (2, width) for part in [*attention, "output"]} | {
        "attn_norm": (width,)
    }
    for part in ("up", "down"):
        layer |= {f"ffn_{part}_exps": (experts, 2, 256)} if experts else {f"ffn_{part}": (2, 256)}
    layer |= {"ffn_gate_inp": (experts, width)} if experts else {}
    shapes = {f"blk.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    shapes |= dict.fromkeys(["token_embd", "output"][: 2 - tied], (2, width))

    def keys(writer):
        counts = {"block_count": layers, "context_length": 64, "embedding_length": width}
        counts |= {"attention.head_count": heads, "attention.head_count_kv": key_heads}
        counts |= {"expert_count": experts, "expert_used_count": 2} if experts else {}
        for key, count in (counts | {"feed_forward_length": 256}).items():
            writer.add_uint32(f"{architecture}.{key}", count)
        writer.add_layer_norm_eps(1e-5)
        writer.add_layer_norm_rms_eps(1e-5)

    tensors = {f"{name}.weight": np.ones(shape, np.float16) for name, shape in shapes.items()}
    return write_gguf(path, tensors, keys, architecture)[0]


SKELETONS = {
    "dense": ("llama", 17, 8, 8),
    "grouped": ("qwen3", 9, 8, 2, 0, 256, True),
    "narrow": ("llama", 9, 9, 3, 0, 576, True),
    "70b": ("llama", 80, 8, 1),
    "eight experts": ("llama", 16, 8, 2, 8),
    "many experts": ("qwen3moe", 9, 8, 1, 16),
    "fused": ("phi3", 9, 8, 8),
    "falcon": ("falcon", 17, 8, 1),
}


def planned(source, mix, *options):
    floats = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
    arguments = source, source.with_name("out.gguf"), "--type", mix, *options
    tensors = run("quantize", *arguments, "--dry-run", "--json").json["tensors"]
    return {tensor["name"]: floats.get(tensor["type"], tensor["type"]) for tensor in tensors}


@pytest.mark.parametrize("model", SKELETONS)
def test_every_mix_gives_llama_quantizes_types(model, tmp_path):
    source = skeleton(tmp_path / "float.gguf", *SKELETONS[model])
    mixes = [[mix] for mix in {mix.name for mix in MIXES.values()} - {"MXFP4"}]
    for mix, *options in sorted(mixes) + [["Q4_K_M", "--pure"]] * (model != "narrow"):
        assert planned(source, mix, *options) == llama_cpp.planned_types(source, mix, *options), mix


def test_calibration_counts_as_an_imatrix(tmp_path):
    source = skeleton(tmp_path / "float.gguf", *SKELETONS["dense"])
    name, imatrix = b"blk.0.ffn_down.weight", tmp_path / "imatrix.dat"
    entry = struct.pack("<ii", 1, len(name)) + name + struct.pack("<ii256f", 1, 256, *[1] * 256)
    imatrix.write_bytes(entry)
    for mix in ("Q4_0", "Q5_0", "IQ4_XS"):
        theirs = llama_cpp.planned_types(source, mix, "--imatrix", imatrix)
        assert planned(source, mix, "--calibration", imatrix) == theirs != planned(source, mix)


def test_kept_codes_run(tmp_path):
    """Symmetric 4-bit groups, as compressed-tensors stores them, are Q4_0 as they stand."""
    folder, packed = download(REAL["smollm"]), tmp_path / "packed"
    options = "--layout", "compressed-tensors", "--type", "int4", "--group-size", 64
    run("quantize", folder, packed, *options)
    run("convert", packed, path := tmp_path / "model.gguf")
    run("compare", packed, path, "--exact")
    assert listed(path)["blk.0.attn_q.weight"]["type"] == "Q4_0"
    assert "Paris" in llama_cpp.complete(path, "The capital of France is", 3)
