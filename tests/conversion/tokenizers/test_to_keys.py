"""A folder's tokenizer becomes exact keys, or an error says what llama.cpp would do differently."""

import pytest

from qtool import QtoolError
from qtool.conversion.tokenizers import describe_keys
from qtool.conversion.tokenizers.packing import unpack_numbers, unpack_texts
from tests.support.tokenizers import BYTE_LEVEL, added, metaspace, split_by
from tests.support.vocabularies import ROWS, messages

#: The names that llama.cpp's converter gives to the published tokenizers of these families.
PRE_TOKENIZERS = {
    "gpt2": "gpt-2",
    "neox": "olmo",
    "smollm": "smollm",
    "llama3": "llama-bpe",
    "olmo2": "dbrx",
    "lfm2": "lfm2",
    "qwen2": "qwen2",
    "qwen35": "qwen35",
    "tekken": "tekken",
    "gpt-oss": "gpt-4o",
    "minimax": "minimax-m2",
    "deepseek": "deepseek-v3",
    "glm": "glm4",
}


def stated(keys, *names):
    found = (keys.get(f"tokenizer.ggml.{name}") for name in names)
    return [value and value.plain for value in found]


@pytest.mark.parametrize("kind", PRE_TOKENIZERS)
def test_the_pre_tokenizer_is_named_from_its_rules(tokenizer, kind):
    keys, findings = tokenizer(kind).convert()
    assert (stated(keys, "pre"), messages(findings)) == ([PRE_TOKENIZERS[kind]], "")


def test_an_unknown_pre_tokenizer_is_an_error_unless_the_user_names_it(tokenizer):
    source = tokenizer("smollm")
    source.json["pre_tokenizer"] = split_by(r"\w+|\W")
    assert "--set tokenizer.ggml.pre=NAME" in messages(source.convert()[1])
    keys, findings = source.convert(pre="bloom")
    assert (stated(keys, "pre"), messages(findings)) == (["bloom"], "")


@pytest.mark.parametrize(
    ("kind", "change", "words"),
    [
        ("smollm", {"normalizer": {"type": "Lowercase"}}, "normalizer"),
        ("smollm", {"normalizer": {"type": "NFKD"}}, "NFKD"),
        ("gpt2", {"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}}, "space"),
        ("phi3", {"pre_tokenizer": metaspace("first") | {"replacement": "_"}}, "tokenizer"),
    ],
)
def test_a_step_that_llama_cpp_lacks_is_an_error(tokenizer, kind, change, words):
    source = tokenizer(kind)
    source.json |= change
    assert words in messages(source.convert()[1])


@pytest.mark.parametrize(
    ("option", "value"),
    [("dropout", 0.1), ("end_of_word_suffix", "</w>"), ("continuing_subword_prefix", "##")],
)
def test_an_option_of_bpe_that_llama_cpp_lacks_is_an_error(tokenizer, option, value):
    source = tokenizer("smollm")
    source.model[option] = value
    assert option in messages(source.convert()[1])


def test_a_token_that_matches_only_whole_words_is_an_error(tokenizer):
    source = tokenizer("smollm")
    source.add(added(512, "tide", special=False, single_word=True))
    assert "single_word" in messages(source.convert()[1])


def test_rows_without_tokens_are_padded_and_tokens_without_rows_left_out(tokenizer):
    source = tokenizer("smollm")
    source.add(added(512, "<think>", special=False))
    keys, _ = source.convert()
    tokens = list(unpack_texts(keys["tokenizer.ggml.tokens"]))
    types = unpack_numbers(keys["tokenizer.ggml.token_type"]).tolist()
    assert (len(tokens), tokens[511:514]) == (ROWS, ["<|im_start|>", "<think>", "[PAD513]"])
    assert types[511:514] == [3, 4, 5]  # control, user-defined, unused
    source.config["vocab_size"] = 512
    assert "<think>" in messages(source.convert()[1], "note")
    source.config["vocab_size"] = 400
    with pytest.raises(QtoolError, match="more tokens than the embedding"):
        source.convert()


def test_the_three_stop_keys_go_to_tokens_that_llama_cpp_does_not_know(tokenizer):
    source = tokenizer("smollm", special=("<a>", "<b>", "<c>", "<d>"))
    known, *others = map(source.number, ("<|im_end|>", "<a>", "<b>", "<c>", "<d>"))
    source.files["generation_config.json"] = {"eos_token_id": [known, *others[:3]]}
    keys, findings = source.convert()
    assert stated(keys, "eos_token_id", "eot_token_id", "eom_token_id") == others[:3]
    assert messages(findings) == ""
    source.files["generation_config.json"] = {"eos_token_id": [known, *others]}
    assert messages(source.convert()[1]).startswith("stop_tokens: the stop token '<d>'")


def test_a_template_defines_the_tokens_that_llama_cpp_does_not_give_it(tokenizer):
    source = tokenizer("smollm")
    source.files["chat_template.jinja"] = "{{ messages[0].content }}{{ pad_token }}"
    keys, findings = source.convert()
    template = describe_keys(keys).templates["default"]
    assert template.startswith('{% set pad_token = "<|endoftext|>" %}') and not messages(findings)


def test_scores_follow_the_merges_where_there_is_no_tokenizer_model(tokenizer):
    source = tokenizer("llama2")
    del source.files["tokenizer.model"]
    scores = unpack_numbers(source.convert()[0]["tokenizer.ggml.scores"])
    made = dict.fromkeys(source.model["vocab"]["".join(pair)] for pair in source.model["merges"])
    assert (scores[list(made)][:-1] > scores[list(made)][1:]).all()
