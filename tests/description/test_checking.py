"""`check` holds a model's tensors against its description."""

import subprocess
import sys

import numpy as np
import pytest

from qtool.files import check
from tests.support import llama_cpp
from tests.support.described_models import (
    alarms,
    chat_model,
    converted,
    rewritten,
    said,
    with_tensors,
    without,
)
from tests.support.helpers import run
from tests.support.model_folders import MODELS, edit_json, edit_tensors

MATRIX = np.ones((64, 64), np.float32)
UNKNOWN = {"model_type": "novel", "architectures": ["NovelForCausalLM"]}

#: For any architecture, under the name `arch`: the change, the code, and words of the message.
ANY_FILE = {
    "no context": ({"keys": {"arch.context_length": None}}, "settings", "context_length"),
    "no layer count": ({"keys": {"arch.block_count": None}}, "settings", "block_count"),
    "signed count": ({"keys": {"arch.block_count": np.int32(2)}}, "settings", "int32"),
    "whole base": ({"keys": {"arch.rope.freq_base": 10000}}, "settings", "uint32"),
    "short list": ({"keys": {"arch.attention.head_count": [4]}}, "settings", "for 2 layers"),
    "experts used": ({"keys": {"arch.expert_used_count": 2}}, "settings", "expert_count"),
    "rope type": ({"keys": {"arch.rope.scaling.type": "ntk"}}, "settings", "ntk"),
    "no tokenizer": ({"keys": {"tokenizer.ggml.model": None}}, "tokenizer", "missing"),
    "no merges": ({"keys": {"tokenizer.ggml.merges": None}}, "tokenizer", "merges"),
    "absent layer": ({"tensors": without("blk.1.")}, "tensors", "blk.1."),
    "layer too many": ({"keys": {"arch.block_count": 1}}, "tensors", "blk.1."),
    "no embedding": ({"tensors": without("token_embd")}, "tensors", "token_embd"),
    "long name": ({"tensors": with_tensors({"x" * 64: MATRIX})}, "tensors", "63 bytes"),
}
LLAMA_FILE = ANY_FILE | {
    "absent norm": ({"tensors": without("blk.0.ffn_norm")}, "tensors", "blk.0.ffn_norm.weight"),
    "left over": ({"tensors": with_tensors({"blk.0.extra.weight": MATRIX})}, "tensors", "extra"),
    "shape": ({"tensors": with_tensors({"blk.0.ffn_up.weight": MATRIX})}, "tensors", "[128, 64]"),
    "narrow norm": (
        {"tensors": with_tensors({"blk.0.ffn_norm.weight": np.ones(64, np.float16)})},
        "tensors",
        "not F32",
    ),
    "heads": ({"keys": {"arch.attention.head_count_kv": 4}}, "tensors", "attn_k"),
    "rotated values": ({"keys": {"arch.rope.dimension_count": 8}}, "settings", "dimension_count"),
    "no epsilon": (
        {"keys": {"arch.attention.layer_norm_rms_epsilon": None}},
        "settings",
        "epsilon",
    ),
}
CASES = [("llama", name) for name in LLAMA_FILE] + [("novel", name) for name in ANY_FILE]


def faulty(file, architecture, case):
    change = dict(LLAMA_FILE[case][0])
    keys = {k.replace("arch.", f"{architecture}."): v for k, v in change.pop("keys", {}).items()}
    return rewritten(file, keys, architecture=architecture, **change)


@pytest.mark.parametrize("kind", MODELS)
def test_healthy_models_are_quiet(tmp_path, kind):
    folder = chat_model(tmp_path / "model", kind)
    assert check(folder).findings == []
    assert check(converted(folder)).findings == []


@pytest.mark.parametrize(("architecture", "case"), CASES)
def test_a_file_that_llama_cpp_cannot_load(file, architecture, case):
    _, code, words = LLAMA_FILE[case]
    result = check(faulty(file, architecture, case))
    assert not result.ok and ("error", code) in alarms(result)
    assert words in said(result)


@pytest.mark.peers
@pytest.mark.parametrize("case", LLAMA_FILE)
def test_llama_cpp_does_refuse_those_files(file, case):
    llama_cpp.complete(rewritten(file), "the", 1)
    with pytest.raises(AssertionError, match=r"llama-completion .* failed"):
        llama_cpp.complete(faulty(file, "llama", case), "the", 1)


def test_an_unknown_architecture_is_no_fault(file, folder):
    assert check(rewritten(file, architecture="novel")).findings == []
    edit_json(folder / "config.json", **UNKNOWN)
    assert check(folder).findings == []


def test_draft_layers_and_empty_layers_may_be_absent(file):
    drafts = {"novel.block_count": 3, "novel.nextn_predict_layers": 1}
    pruned = {"novel.attention.head_count": [4, 0], "novel.feed_forward_length": [128, 0]}
    assert check(rewritten(file, drafts, architecture="novel")).findings == []
    assert check(rewritten(file, pruned, without("blk.1."), "novel")).findings == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (without("model.layers.1.mlp.up_proj"), "model.layers.1.mlp.up_proj.weight"),
        (without("lm_head"), "lm_head"),
        (without("model.layers.0.self_attn", "model.layers.1.self_attn"), "q_proj"),
        (without("model.embed_tokens"), "embed_tokens"),
        (with_tensors({"model.layers.0.mlp.up_proj.weight": MATRIX}), "[128, 64]"),
        (lambda tensors: dict.fromkeys(tensors, np.zeros(0, np.float32)), "ZeRO-3"),
    ],
)
def test_a_folder_that_transformers_cannot_load(folder, change, words):
    edit_tensors(folder, change)
    result = check(folder)
    assert alarms(result) == [("error", "tensors")] and words in said(result)


@pytest.mark.parametrize(("lost", "words"), [("model.layers.0.", "layer 0"), ("lm_head", "head")])
def test_a_folder_of_an_unknown_architecture(folder, lost, words):
    edit_json(folder / "config.json", **UNKNOWN, tie_word_embeddings=False)
    edit_tensors(folder, without(lost))
    result = check(folder)
    assert alarms(result) == [("error", "tensors")] and words in said(result)


def test_a_setting_that_makes_no_sense(folder):
    edit_json(folder / "config.json", num_attention_heads="four")
    result = check(folder)
    assert alarms(result) == [("error", "settings")] and "num_attention_heads" in said(result)


def test_a_tensor_left_over_in_a_folder_is_a_warning(folder):
    buffer = "model.layers.0.self_attn.rotary_emb.inv_freq"
    edit_tensors(folder, with_tensors({"v_head.weight": MATRIX, buffer: MATRIX[0]}))
    result = check(folder)
    assert result.ok and alarms(result) == [("warning", "tensors")]
    assert "v_head" in said(result) and "inv_freq" not in said(result)


@pytest.mark.parametrize("saved_by", ["LlamaModel", "LlamaForSequenceClassification"])
def test_embedders_and_classifiers_need_no_head(folder, saved_by):
    edit_json(folder / "config.json", architectures=[saved_by], tie_word_embeddings=False)
    edit_tensors(folder, without("lm_head"))
    assert check(folder).findings == []


def test_a_classifiers_layers_are_checked(folder):
    edit_json(folder / "config.json", architectures=["LlamaForSequenceClassification"])
    edit_tensors(folder, with_tensors({"score.weight": MATRIX[:2]}))
    edit_tensors(folder, without("lm_head", "model.layers.1.mlp.up_proj"))
    result = check(folder)
    assert alarms(result) == [("error", "tensors")] and "up_proj" in said(result)


def test_what_llama_cpp_takes_beyond_a_language_model_is_no_error(tmp_path):
    file = converted(chat_model(tmp_path / "model", "qwen3"))
    reranker = with_tensors({"cls.output.weight": MATRIX[:1]})
    assert check(rewritten(file, {"qwen3.pooling_type": 4}, reranker)).findings == []
    biased = rewritten(file, tensors=with_tensors({"blk.1.attn_q.bias": np.ones(128, np.float32)}))
    assert alarms(check(biased)) == [("warning", "tensors")]


@pytest.mark.parametrize(
    ("keys", "alarm"),
    [
        ({"llama.rope.freq_base": float("nan")}, ("error", "settings")),
        ({"tokenizer.ggml.eot_token_id": 999}, ("error", "stop_tokens")),
        ({"tokenizer.ggml.bos_token_id": 999}, ("warning", "tokenizer")),
        ({"tokenizer.ggml.pre": None}, ("warning", "tokenizer")),
    ],
)
def test_a_file_that_llama_cpp_loads_and_runs_badly(file, keys, alarm):
    assert alarms(check(rewritten(file, keys))) == [alarm]


def test_a_wrappers_prefix_is_a_warning(folder):
    edit_tensors(folder, lambda tensors: {f"_orig_mod.{name}": t for name, t in tensors.items()})
    result = check(folder)
    assert alarms(result) == [("warning", "tensors")] and "'_orig_mod.'" in said(result)


def test_what_is_no_whole_model_is_not_held_to_its_rules(folder, file):
    assert check(rewritten(file, tensors=lambda _: {})).ok
    excerpt = check(rewritten(file, tensors=without("token_embd", "output", "blk.1")))
    assert (excerpt.findings, [note.code for note in excerpt.notes]) == ([], ["excerpt"])
    edit_tensors(folder, without("lm_head"))
    assert not check(folder).ok
    assert check(folder / "model.safetensors").findings == []
    assert check(folder, include="*.norm.weight").findings == []
    assert check(f"{folder}::model.norm.weight").findings == []
    edit_json(folder / "config.json", without=["hidden_size"])
    assert check(folder).findings == []


def test_allow_makes_it_a_warning(folder):
    edit_tensors(folder, without("lm_head"))
    assert "--allow tensors" in run("check", folder, status=1).out
    assert run("check", folder, "--allow", "settings,tensors").out.startswith("warning  tensors")


def test_damage_cannot_be_allowed(folder):
    path = folder / "tokenizer.json"
    path.write_bytes(path.read_bytes()[:1000])
    assert not check(folder, allow="tokenizer").ok


def test_no_torch_is_needed(folder, file):
    script = (
        "import sys, qtool.files as f; f.check(sys.argv[1]); f.compare(*sys.argv[1:]); "
        "sys.exit('torch' in sys.modules or 'transformers' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, folder, file], check=True)
