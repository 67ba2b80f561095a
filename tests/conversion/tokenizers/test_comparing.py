"""Two tokenizers differ if they give other ids, stop elsewhere or lay out a chat differently."""

import pytest

from qtool.conversion.tokenizers import check, compare, describe_keys
from qtool.formats.gguf.values import value_of
from tests.support.tokenizers import KINDS, around
from tests.support.vocabularies import ROWS, messages


def swap_two_tokens(source):
    vocabulary = source.model["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]


def add_bos(source):
    source.json["post_processor"] = around(["<|endoftext|>"], [], {"<|endoftext|>": 509})


def stop_at_a_turns_start(source):
    source.files["generation_config.json"]["eos_token_id"].append(source.number("<|im_start|>"))


def add_a_system_prompt(source):
    source.files["chat_template.jinja"] = "Be brief." + source.files["chat_template.jinja"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_folder_and_its_keys_are_alike_and_healthy(tokenizer, kind):
    source = tokenizer(kind)
    folder, file = source.describe(), describe_keys(source.convert()[0])
    assert messages(compare(folder, file) + compare(file, folder)) == ""
    assert check(folder, ROWS) + check(file, ROWS) == []


@pytest.mark.parametrize(
    ("change", "start"),
    [
        (swap_two_tokens, "tokenizer: the vocabulary differs in 2 tokens"),
        (lambda source: source.model["merges"].reverse(), "tokenizer: the merges"),
        (lambda source: source.model["merges"].pop(), "tokenizer: the merges differ for 1 token"),
        (add_bos, "tokenizer: what is put before a text (BOS)"),
        (stop_at_a_turns_start, "stop_tokens: the stop token '<|im_start|>'"),
        (add_a_system_prompt, "chat_template: "),
    ],
)
def test_a_change_is_found_in_either_format(tokenizer, change, start):
    source = tokenizer("smollm")
    folder, file = source.describe(), describe_keys(source.convert()[0])
    change(source)
    for other in (folder, file):
        assert messages(compare(source.describe(), other)).startswith(start)


def test_a_template_counts_by_what_it_renders(tokenizer):
    source = tokenizer("smollm")
    before = source.describe()
    source.files["chat_template.jinja"] += "{# mended #}{% if tools %}Use them.{% endif %}"
    assert compare(before, source.describe()) == []


def test_a_stop_token_that_llama_cpp_knows_by_name_needs_no_key(tokenizer):
    source = tokenizer("qwen2")
    keys = {key: value for key, value in source.convert()[0].items() if "eom" not in key}
    keys["tokenizer.ggml.eos_token_id"] = value_of(source.number("<|endoftext|>"))
    assert messages(compare(source.describe(), describe_keys(keys))) == ""


@pytest.mark.parametrize(
    ("template", "severity", "words"),
    [
        ("{% for m in messages %}{{ m.content }}<|im_start|>{% endfor %}", "warning", "not a stop"),
        ("{{ 'x' * 10 ** 6 }}", "warning", "too much time or memory"),
        ("{% endif %}", "error", "not valid Jinja"),
    ],
)
def test_what_is_wrong_with_one_template(tokenizer, template, severity, words):
    source = tokenizer("smollm")
    source.files["chat_template.jinja"] = template
    assert words in messages(check(source.describe(), ROWS), severity)


def test_smollms_tokenizer_saved_again_is_only_a_warning_between_folders(tokenizer):
    """transformers' class for it drops the step for digits, both in loading and in saving."""
    source = tokenizer("smollm")
    source.files["tokenizer_config.json"]["tokenizer_class"] = "GPT2Tokenizer"
    published = source.describe()
    source.json["pre_tokenizer"] = source.json["pre_tokenizer"]["pretokenizers"][1]
    assert [each.severity for each in compare(published, source.describe())] == ["warning"]
