"""The conformance set of unusual and faulty models: each gives a right file or a refusal.

llama.cpp runs a right file as transformers runs the folder. A refusal has status 2, names the
cause and leaves no file.
"""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support import judging, llama_cpp
from tests.support.helpers import ROOT, read_safetensors, run
from tests.support.judging import MAX_DISTANCE, SENTENCES, findings_in, sentence_embeddings
from tests.support.model_folders import File, edit_tensors
from tests.support.tokenizers import AWKWARD

MODELS = Path(os.environ.get("QTOOL_CORPUS") or ROOT.parent / "shared" / "conformance") / "models"
pytestmark = [
    pytest.mark.skipif(not MODELS.is_dir(), reason="the set 'models' is absent; set QTOOL_CORPUS"),
    pytest.mark.filterwarnings("ignore"),
]

#: These give a right file with their whole context.
RIGHT = (
    *("healthy_llama", "healthy_yarn", "healthy_sentencepiece", "healthy_gemma3"),
    *("healthy_experts", "dynamic_rope", "yarn_attention_factor", "yarn_mscale"),
    *("yarn_beta_fast", "yarn_not_truncated", "yarn_original_context_outside"),
    *("gemma3_layer_pattern", "gemma2_query_scalar", "gemma3_query_scalar", "gemma3_own_head"),
    *("neox_without_biases", "neox_tied", "gemma_saved_again"),
    *("two_stops_in_config", "three_stops_in_generation_config", "second_stop_token"),
    *("vocabulary_grown_in_json", "old_tokenizer_model"),
    *("phi3_chat_tokens/my-tune", "phi3_in_the_name/phi3-distilled"),
)
#: These give a right file whose context is the sliding window.
WINDOWED = (
    *("phi3_window", "mistral_window", "qwen2_window"),
    *("mistral_layer_types", "mistral_window_unstated"),
)
#: These give a file with a note that matches.
NOTED = {"token_beyond_embedding": "<sound>", "phi4_tokens_strip_spaces": r"<\|sep\|>"}
#: These are refused, with a message that matches.
REFUSED = {
    "yarn_betas_in_qwen2": "beta_fast|beta_slow|truncate",
    "gemma3_local_rope_scaled": "rope",
    "experts_not_normalised": "norm_topk_prob",
    "qwen2_head_dim": "head_dim",
    "phi3_head_dim": "head_dim",
    "gemma2_own_head": r"head\b",
    "trained_head_in_tied_gemma2": r"head\b",
    "head_absent": r"head\b",
    "nfkc_normalizer": "normaliz",
    "no_byte_tokens": "byte",
    "whole_words_under_gpt4o": "ignore_merges",
    "config_disagrees_with_shapes": r"layers\.1\.mlp|intermediate_size",
    "non_finite_vector": r"model\.norm\.weight|output_norm\.weight",
    "adapter_without_base": "adapter.*--base '?[^ ]*absent-base",
    "lora_left_unmerged": "LoRA.*merge|merge.*LoRA",
}
#: These fail `check`, with a message that matches.
FAULTY = {
    "check_ungathered_weights": r"_proj",
    "check_weights_absent": r"head\b",
    "check_gguf_tensors_absent/model.gguf": r"blk\.1\b|layer 1\b",
    "check_gguf_tokenizer_broken/model.gguf": "merges",
}
#: Each of these has a test of its own below.
OTHERS = (
    *("tied_weight_stored_as_head", "names_with_wrapper_prefix", "tied_head_paid_for_twice"),
    *("qwen3_dense_layer", "no_stop_token", "tokenizer_appends_eos", "adapter_beside_base"),
)


def test_every_case_is_judged():
    judged = [*RIGHT, *WINDOWED, *NOTED, *REFUSED, *FAULTY, *OTHERS]
    folders = [path.name for path in MODELS.iterdir() if path.is_dir()]
    assert sorted(case.split("/")[0] for case in judged) == sorted(folders)


def in_float32(folder, path):
    run("quantize", folder, path, "--type", "F32")
    return path


def assert_refused(outcome, case, cause, folder):
    # The case's name is in the path, and must not pass for the cause.
    message = " ".join(outcome.err.split()).replace(case, "")
    assert outcome.status == 2
    assert re.search(cause, message, re.IGNORECASE), message
    assert not any(folder.iterdir())


def assert_right(reference, path):
    """At every position of the file's context, and for every word of the vocabulary."""
    rows = reference.model.config.vocab_size
    words = [text for text, number in reference.tokenizer.get_vocab().items() if number < rows]
    vocabulary = " ".join(sorted(word.lstrip("▁Ġ") for word in words if word[1:].isalpha()))
    texts = AWKWARD, judging.PROSE[:2000], vocabulary
    judging.assert_tokenizes_alike(reference, path, texts=texts)
    judging.assert_predicts_alike(reference, path, tokens=judging.context_length(path) + 16)
    judging.assert_prints_alike(reference, path)
    judging.assert_stops_alike(reference, path)


@pytest.mark.parametrize("case", [*RIGHT, *WINDOWED])
def test_these_convert_with_no_alarm(case, tmp_path):
    result = run("convert", MODELS / case, path := tmp_path / "out.gguf", "--json").json
    assert [finding for finding in findings_in(result) if finding["severity"] != "note"] == []
    run("check", path)
    run("compare", MODELS / case, path)


@pytest.mark.peers
@pytest.mark.parametrize("case", [*RIGHT, *WINDOWED])
def test_a_right_file(case, tmp_path):
    reference = judging.Reference(MODELS / case)
    path, config = in_float32(MODELS / case, tmp_path / "out.gguf"), reference.model.config
    context = config.sliding_window if case in WINDOWED else config.max_position_embeddings
    assert judging.context_length(path) == context
    assert_right(reference, path)


@pytest.mark.peers
def test_phi3s_chat_tokens_swallow_white_space(tmp_path):
    reference = judging.Reference(MODELS / "phi3_chat_tokens/my-tune")
    path = in_float32(reference.folder, tmp_path / "out.gguf")
    # After a special token llama.cpp adds a space of its own, which is one of its habits.
    for text in ("<|user|>\nthe end<|end|>\n<|assistant|>\n", "<|user|>  \n the"):
        squeezed = re.sub(r"(?<=\|>)\s+", "", text)
        assert reference.tokenizer.encode(text) == reference.tokenizer.encode(squeezed)
        assert llama_cpp.tokenize(path, text) == llama_cpp.tokenize(path, squeezed)


@pytest.mark.parametrize("case", NOTED)
def test_a_file_with_a_note(case, tmp_path):
    result = run("convert", MODELS / case, tmp_path / "out.gguf", "--json").json
    found = [f for f in findings_in(result) if re.search(NOTED[case], f["message"])]
    assert [finding["severity"] for finding in found] == ["note"]


@pytest.mark.peers
@pytest.mark.parametrize("case", NOTED)
def test_a_file_with_a_note_is_otherwise_right(case, tmp_path):
    assert_right(judging.Reference(MODELS / case), in_float32(MODELS / case, tmp_path / "out.gguf"))


@pytest.mark.parametrize("command", ["convert", "quantize"])
@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal(case, command, tmp_path):
    outcome = run(command, MODELS / case, tmp_path / "out.gguf", status=None)
    assert_refused(outcome, case, REFUSED[case], tmp_path)


@pytest.mark.parametrize("case", FAULTY)
def test_check_names_the_fault(case):
    result = run("check", MODELS / case, "--json", status=1).json
    named = [
        f"{entry.get('name', '')} {finding['message']}".replace(case, "")
        for entry in (result, *result["tensors"])
        for finding in entry.get("findings", ())
        if finding["severity"] == "error"
    ]
    assert any(re.search(FAULTY[case], message) for message in named), named


def altered_copy(case, tmp_path, change):
    folder = shutil.copytree(MODELS / case, tmp_path / case, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    edit_tensors(folder, change)
    return folder


def quantized(folder, path, *options):
    run("quantize", folder, path, *options)
    return path.read_bytes()


@pytest.mark.parametrize(
    ("case", "old", "new"),
    [
        ("tied_weight_stored_as_head", "lm_head.", "model.embed_tokens."),
        ("names_with_wrapper_prefix", "_orig_mod.", ""),
    ],
)
def test_other_names_give_the_file_that_the_usual_ones_give(case, old, new, tmp_path):
    usual = altered_copy(case, tmp_path, lambda ts: {n.replace(old, new): t for n, t in ts.items()})
    assert quantized(MODELS / case, tmp_path / "a.gguf") == quantized(usual, tmp_path / "b.gguf")


def test_a_tied_head_is_stored_once(tmp_path):
    case, budget = "tied_head_paid_for_twice", ("--max-size", 93120)
    once = altered_copy(case, tmp_path, lambda ts: {n: t for n, t in ts.items() if "head" not in n})
    ours = quantized(MODELS / case, tmp_path / "a.gguf", *budget)
    assert ours == quantized(once, tmp_path / "b.gguf", *budget)
    assert len(ours) <= 93120


def file_or_refusal(case, cause, tmp_path):
    """The file of a case for which a refusal that names the cause is right too."""
    outcome = run("quantize", MODELS / case, tmp_path / "out.gguf", "--type", "F32", status=None)
    if outcome.status:
        assert_refused(outcome, case, cause, tmp_path)
        return None
    return tmp_path / "out.gguf"


@pytest.mark.peers
def test_an_embedders_dense_layer_is_kept(tmp_path):
    if path := file_or_refusal("qwen3_dense_layer", "dense", tmp_path):
        assert "dense_2.weight" in File(path).tensors
        expected = sentence_embeddings(MODELS / "qwen3_dense_layer")
        actual = [llama_cpp.embedding(path, sentence, llama_cpp.NEWER) for sentence in SENTENCES]
        assert np.linalg.norm(actual - expected, axis=-1).max() < MAX_DISTANCE


@pytest.mark.peers
def test_no_ordinary_token_stops_a_model_that_has_no_stop_token(tmp_path):
    if path := file_or_refusal("no_stop_token", "stop token", tmp_path):
        assert_right(judging.Reference(MODELS / "no_stop_token"), path)


@pytest.mark.peers
def test_a_tokenizer_that_appends_eos_does_not_end_generation(tmp_path):
    if path := file_or_refusal("tokenizer_appends_eos", "EOS", tmp_path):
        assert not llama_cpp.stop_tokens(path) & set(llama_cpp.tokenize(path, "the"))
        llama_cpp.complete(path, "the", 2)


@pytest.mark.peers
def test_an_adapter_beside_its_base_is_merged(tmp_path):
    reference = judging.Reference(MODELS / "adapter_beside_base")
    assert any("lora_A" in name for name in reference.model.state_dict())
    assert_right(reference, in_float32(reference.folder, tmp_path / "out.gguf"))

    run("convert", reference.folder, f"{tmp_path / 'out'}/")
    assert not list((tmp_path / "out").glob("adapter*"))
    assert not any("lora" in name for name in read_safetensors(tmp_path / "out"))
    ids = reference.tokenizer.encode(reference.prose(96))
    merged = judging.Reference(tmp_path / "out").logits(ids)
    judging.assert_same_predictions(reference.logits(ids), merged)
