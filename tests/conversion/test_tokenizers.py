"""Hugging Face's tokenizer files as a GGUF file's keys."""

import json
import struct

import pytest

from tests.support.helpers import refused, run
from tests.support.model_folders import BYTE_LEVEL, File, added, config_of, write_model
from tests.support.model_folders import byte_level_tokenizer as tokenizer

pytest.importorskip("gguf")

QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3 = QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
NFC, DIGITS = {"type": "NFC"}, {"type": "Digits", "individual_digits": True}


def sequence(*steps):
    return {"type": "Sequence", "pretokenizers": list(steps)}


def split_by(pattern, whole_words=False):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    model = tokenizer()["model"] | {"ignore_merges": whole_words}
    return {"pre_tokenizer": sequence(split, BYTE_LEVEL | {"use_regex": False}), "model": model}


@pytest.fixture
def model(tmp_path):
    return lambda **files: write_model(tmp_path / "m", config_of("llama", 16, 1), **files)


def keys_of(folder, *options):
    run("convert", folder, path := folder.parent / "out.gguf", *options)
    keys = File(path).keys.items()
    return {k.removeprefix("tokenizer.").removeprefix("ggml."): v for k, v in keys if "token" in k}


def test_a_byte_level_vocabulary(model):
    keys = keys_of(model())
    assert keys["tokens"][258:263] == ["Ġthe", "12", "<|end|>", "<think>", "[PAD262]"]
    assert keys["token_type"][258:263] == [1, 1, 3, 4, 5]
    assert keys["merges"] == ["t h", "th e", "Ġ the", "1 2"]
    assert (keys["model"], keys["eos_token_id"], len(keys["tokens"])) == ("gpt2", 260, 320)


def test_any_way_of_saving_the_json_gives_the_same_keys(model):
    document = tokenizer()
    document["model"]["vocab"] |= {'"merges": [': 262, "vocab": 263}
    expected = keys_of(folder := model(tokenizer=document))
    assert expected["tokens"][262:264] == ['"merges": [', "vocab"]
    document["model"]["merges"] = list(map(" ".join, document["model"]["merges"]))
    for text in (
        json.dumps(document, separators=",:", sort_keys=True),
        "\ufeff" + json.dumps(document, indent=2).replace("\n", "\r\n"),
    ):
        (folder / "tokenizer.json").write_bytes(text.encode())
        assert keys_of(folder) == expected


@pytest.mark.parametrize(
    ("changes", "pre"),
    [
        ({}, "gpt-2"),
        ({"normalizer": NFC}, "olmo"),
        ({"pre_tokenizer": sequence(DIGITS, BYTE_LEVEL)}, "smollm"),
        (split_by(QWEN2) | {"normalizer": NFC}, "qwen2"),
        (split_by(LLAMA3, whole_words=True), "llama-bpe"),
        (split_by(LLAMA3), "dbrx"),
    ],
)
def test_the_pre_tokenizer_is_named_by_what_it_does(model, changes, pre):
    keys = keys_of(model(tokenizer=tokenizer(**changes)))
    assert keys["pre"] == pre
    assert keys.get("add_bos_token") is (False if pre == "llama-bpe" else None)


@pytest.mark.parametrize(
    "changes",
    [
        split_by(QWEN2.replace("'re|", "")),
        {"normalizer": {"type": "Lowercase"}},
        {"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}},
        {"pre_tokenizer": sequence(DIGITS | {"individual_digits": False}, BYTE_LEVEL)},
        {"pre_tokenizer": {"type": "Whitespace"}},
    ],
)
def test_an_unknown_pre_tokenizer_needs_a_name(model, changes):
    folder = model(tokenizer=tokenizer(**changes))
    assert "--set tokenizer.ggml.pre=" in refused("convert", folder, folder.parent / "out.gguf")
    assert keys_of(folder, "--set", "tokenizer.ggml.pre=falcon")["pre"] == "falcon"


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (None, "no tokenizer.json or tokenizer.model"),
        (tokenizer(model={"type": "WordPiece", "vocab": {"a": 0}}), "WordPiece"),
        (tokenizer(model={"type": "BPE", "vocab": {"a": 999}}), "more tokens than"),
        (tokenizer(model={"type": "BPE", "vocab": {}}), "no tokens"),
        (tokenizer(added_tokens=[7]), "damaged"),
        (tokenizer(model={"type": "BPE", "vocab": {"a": 0, "b": "x"}}), "malformed entry"),
    ],
)
def test_a_bad_tokenizer_is_refused(model, document, words):
    folder = model(tokenizer=document)
    assert words in refused("convert", folder, folder.parent / "out.gguf")


def test_special_tokens_and_templates(model):
    single = [{"SpecialToken": {"id": "<think>"}}, {"Sequence": {"id": "A"}}]
    processors = [BYTE_LEVEL, {"type": "TemplateProcessing", "single": single}]
    templates = [{"name": "default", "template": "a"}, {"name": "tool use", "template": "b"}]
    folder = model(
        tokenizer=tokenizer(post_processor={"type": "Sequence", "processors": processors}),
        tokenizer_config={"pad_token": {"content": "<|end|>"}, "chat_template": templates},
    )
    expected = {"bos_token_id": 261, "add_bos_token": True, "add_eos_token": False}
    expected |= {"padding_token_id": 260, "chat_template": "a", "chat_template.tool_use": "b"}
    assert expected.items() <= keys_of(folder).items()
    (folder / "chat_template.jinja").write_text("newer")
    assert keys_of(folder)["chat_template"] == "newer"


def field(number, data):
    return bytes([number << 3 | 2, len(data)]) + data


def proto(kind=2, prefix=1):
    pieces = [("<unk>", 0, 2), ("<s>", 0, 3), ("<0x41>", 0, 6), ("▁a", -1.5, 1)]
    encoded = (
        field(1, field(1, text.encode()) + struct.pack("<BfBB", 0x15, score, 0x18, type))
        for text, score, type in pieces
    )
    return b"".join(encoded) + field(2, bytes([0x18, kind])) + field(3, bytes([0x18, prefix]))


def test_a_sentencepiece_model(model):
    listed = {"4": added(4, "▁▁", special=False), "5": added(5, "<|x|>", special=False)}
    folder = model(tokenizer=None, tokenizer_config={"added_tokens_decoder": listed})
    (folder / "tokenizer.model").write_bytes(proto(prefix=0))
    keys = keys_of(folder)
    assert keys["tokens"][:7] == ["<unk>", "<s>", "<0x41>", "▁a", "  ", "<|x|>", "[PAD6]"]
    assert keys["token_type"][:7] == [2, 3, 6, 1, 4, 3, 5]
    assert keys["scores"][3:7] == [-1.5, -1000, -1000, -10000]
    assert (keys["model"], keys["pre"], keys["add_space_prefix"]) == ("llama", "default", False)
    for data, words in ((proto(kind=1), "not a BPE"), (proto()[:20], "damaged")):
        (folder / "tokenizer.model").write_bytes(data)
        assert words in refused("convert", folder, folder.parent / "out.gguf")


def test_sentencepiece_scores_follow_the_merges_where_only_json_is_saved(model):
    tokens = {text: number for number, text in enumerate(["<0x41>", "a", "b", "ab", "ba"])}
    bpe = {"type": "BPE", "byte_fallback": True, "vocab": tokens, "merges": ["b a", "a b"]}
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    keys = keys_of(model(tokenizer=tokenizer(model=bpe, pre_tokenizer=None, normalizer=replace)))
    assert keys["scores"][4] > keys["scores"][3] > keys["scores"][1]
    assert (keys["token_type"][0], keys["add_space_prefix"], keys["add_bos_token"]) == (
        6,
        False,
        False,
    )
