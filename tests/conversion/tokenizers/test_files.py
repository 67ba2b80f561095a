"""A long `tokenizer.json` is parsed in windows, with the result that `json.loads` gives."""

import json
import random

import pytest

from qtool.conversion.tokenizers import check, files
from qtool.conversion.tokenizers.packing import unpack_texts
from tests.support.vocabularies import messages

#: Pieces of tokens that look like the JSON around them.
PIECES = ('"', ",", "]", "[", "}", ":", "7", "\\", "é", "🦙", '"vocab":', "a")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["pairs", "texts"])
def test_windows_cut_nowhere_that_matters(tokenizer, monkeypatch, encoding, form):
    monkeypatch.setattr(files, "_WINDOW", 256)
    draw = random.Random(f"{encoding} {form}")
    tokens = list(dict.fromkeys("".join(draw.choices(PIECES, k=4)) for _ in range(400)))
    pairs = [draw.sample(tokens, 2) for _ in range(300)]
    texts = [" ".join(pair) for pair in pairs]
    numbered = draw.sample([(text, number) for number, text in enumerate(tokens)], len(tokens))
    model = {"vocab": dict(numbered), "merges": pairs if form == "pairs" else texts, "type": "BPE"}
    source = tokenizer("gpt2")
    text = json.dumps({"model": model}, ensure_ascii=form == "texts", indent=draw.choice([None, 1]))
    source.files["tokenizer.json"] = text.encode(encoding)
    document, vocabulary = files.read_tokenizer_json(source.save())
    assert document == {"model": {"vocab": None, "merges": None, "type": "BPE"}}
    assert (vocabulary.tokens, list(unpack_texts(vocabulary.merges))) == (tokens, texts)


@pytest.mark.parametrize("share", [0.01, 0.3, 0.7, 0.999])
def test_a_file_that_is_cut_off_anywhere_is_damaged(tokenizer, share):
    source = tokenizer("gpt2")
    whole = json.dumps(source.json).encode()
    source.files["tokenizer.json"] = whole[: int(share * len(whole))]
    assert messages(check(source.describe(), rows=520)).startswith("damaged: tokenizer.json")


@pytest.mark.parametrize("kind", ["gpt2", "llama2", "bert"])
def test_older_files_describe_the_same_tokenizer(tokenizer, kind):
    source = tokenizer(kind)
    source.settings["tokenizer_class"] = {"gpt2": "GPT2Tokenizer"}.get(
        kind, source.settings["tokenizer_class"]
    )
    expected = source.describe()
    del source.files["tokenizer.json"]
    if kind == "gpt2":
        source.files["vocab.json"] = source.model["vocab"]
        source.files["merges.txt"] = "\r\n".join(
            ["#version: 0.2", *map(" ".join, source.model["merges"])]
        )
    elif kind == "bert":
        source.files["vocab.txt"] = "\n".join(source.model["vocab"]) + "\n"
    older = source.describe()
    assert (older.tokens, older.types.tolist()) == (expected.tokens, expected.types.tolist())
    assert kind != "gpt2" or older.merges.data == expected.merges.data
