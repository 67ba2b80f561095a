"""The commands that write hold their output to the tests of `check`."""

import numpy as np
import pytest

from qtool import QtoolError, files
from tests.support.described_models import alarms, converted, rewritten, with_tensors, without
from tests.support.model_folders import byte_level_tokenizer, edit_json, edit_tensors

#: Options that break a healthy model, with the code of the refusal and words of its message.
BREAKING = [
    ({"unset": "llama.block_count"}, "settings", "block_count"),
    ({"unset": "llama.attention.layer_norm_rms_epsilon"}, "settings", "epsilon"),
    ({"set": "general.architecture=qwen2"}, "settings", "qwen2.context_length"),
    ({"set": "llama.block_count=3"}, "tensors", "blk.2"),
    ({"set": "llama.feed_forward_length=96"}, "tensors", "ffn_"),
    ({"unset": "tokenizer.ggml.merges"}, "tokenizer", "merges"),
    ({"unset": "tokenizer.ggml.model"}, "tokenizer", "tokenizer.ggml.model"),
    ({"set": "tokenizer.ggml.pre=llama-4"}, "tokenizer", "llama-4"),
    ({"set": "general.name=Phi-3 style"}, "tokenizer", "general.name"),
    ({"set": "tokenizer.ggml.eos_token_id=9999"}, "stop_tokens", "9999"),
    ({"set": "tokenizer.chat_template={% if %}"}, "chat_template", "Jinja"),
]


def warnings(result):
    return [(note.code, note.message) for note in result.notes if note.severity == "warning"]


@pytest.mark.parametrize(("options", "code", "words"), BREAKING)
def test_a_fault_that_the_options_bring_is_refused(folder, file, tmp_path, options, code, words):
    out = tmp_path / "out.gguf"
    for source, command in ((folder, files.convert), (file, files.quantize)):
        with pytest.raises(QtoolError, match=f"{words}.*--allow {code}") as refusal:
            command(source, out, **options)
        assert refusal.value.code == code and not out.exists()
    assert code in dict(warnings(files.dequantize(file, out, allow=code, **options)))
    assert not files.check(out).ok


def test_a_file_is_repaired_step_by_step(file, tmp_path):
    wrong = {"llama.context_length": None, "llama.attention.head_count_kv": 4}
    wrong |= {"llama.feed_forward_length": 96, "tokenizer.ggml.eos_token_id": 9999}
    repairs = ["llama.context_length=64", "llama.attention.head_count_kv=2"]
    repairs += ["llama.feed_forward_length=128", "tokenizer.ggml.eos_token_id=260"]
    source, left = rewritten(file, wrong), []
    for step, repair in enumerate(["general.name=Mended", *repairs]):
        result = files.convert(source, source := tmp_path / f"{step}.gguf", set=repair)
        left.append(sorted(code for code, _ in warnings(result)))
    both = ["stop_tokens", "tensors"]
    assert left == [["settings", "stop_tokens"], both, both, ["stop_tokens"], []]
    assert files.check(source).findings == []


def test_a_faulty_file_may_not_be_made_worse(file, tmp_path):
    faulty = rewritten(file, tensors=with_tensors({"blk.0.ffn_norm.weight": np.ones(8, "f4")}))
    [(code, message)] = warnings(files.quantize(faulty, tmp_path / "copy.gguf"))
    assert code == "tensors" and "blk.0.ffn_norm.weight" in message
    with pytest.raises(QtoolError, match="--allow tensors"):
        files.convert(faulty, tmp_path / "worse.gguf", set="llama.attention.head_count_kv=4")


def test_a_folders_fault_is_copied_into_a_folder_but_not_into_gguf(folder, tmp_path):
    edit_json(folder / "tokenizer_config.json", chat_template="{% for %}")
    with pytest.raises(QtoolError, match="--allow chat_template"):
        files.convert(folder, tmp_path / "out.gguf")
    assert files.convert(folder, tmp_path / "out.gguf", unset="tokenizer.chat_template").ok
    edit_tensors(folder, without("lm_head"))
    copied = dict(warnings(files.dequantize(folder, f"{tmp_path}/copy/")))
    assert copied.keys() == {"tensors", "chat_template"} and "lm_head" in copied["tensors"]
    assert warnings(files.convert(folder, tmp_path / "loose.safetensors")) == []


@pytest.mark.parametrize("loss", ["merges", "merges.txt", "vocabulary"])
def test_a_folders_broken_tokenizer_fails_check_and_is_not_converted(folder, tmp_path, loss):
    model = byte_level_tokenizer()["model"]
    if loss == "vocabulary":
        model["vocab"] = dict(list(model["vocab"].items())[:200])
    else:
        del model["merges"]
    edit_json(folder / "tokenizer.json", model=model)
    if loss == "merges.txt":
        (folder / "tokenizer.json").unlink()
        edit_json(folder / "vocab.json", **model["vocab"])
        edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert alarms(files.check(folder)) == [("error", "tokenizer")]
    with pytest.raises(QtoolError, match=r"merges.*--allow tokenizer"):
        files.convert(folder, tmp_path / "out.gguf")


@pytest.mark.parametrize("type", ["Q8_0", "F16"])
def test_a_type_on_which_llama_cpp_would_abort_is_refused(file, tmp_path, type):
    convolution = with_tensors({"blk.0.ssm_conv1d.weight": np.ones((64, 32), "f4")})
    source = rewritten(file, tensors=convolution, architecture="novel")
    with pytest.raises(QtoolError, match=r"ssm_conv1d.*only as F32"):
        files.quantize(source, tmp_path / "out.gguf", rules={"*conv1d*": {"type": type}})


@pytest.mark.parametrize("prefix", ["module._orig_mod.", "base_model.model."])
def test_a_wrappers_prefix_changes_nothing_in_the_file(folder, file, prefix):
    expected = file.read_bytes()
    edit_tensors(folder, lambda tensors: {prefix + name: t for name, t in tensors.items()})
    assert converted(folder).read_bytes() == expected
