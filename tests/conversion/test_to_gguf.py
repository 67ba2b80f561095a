"""From a Hugging Face folder to a GGUF file."""

import json
import re

import numpy as np
import pytest

from tests.support.helpers import assert_same, refused, run
from tests.support.model_folders import MODELS, File, config_of, tensors_of, write_model

gguf = pytest.importorskip("gguf")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


def converted(tmp_path, config, tensors=None, **files):
    run("convert", write_model(tmp_path / "m", config, tensors, **files), tmp_path / "out.gguf")
    return File(tmp_path / "out.gguf")


def expected_tensors(config, tensors, architecture):
    """Named by the gguf package, and arranged with NumPy's reshapes."""
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, found = gguf.get_tensor_name_map(number, 2), {}
    for name, values in tensors.items():
        if values.ndim == 4:
            continue
        values = values.astype(np.float32)
        if architecture == "llama" and (part := re.search(r"([qk])_proj", name)):
            halves = values.reshape(4 if part[1] == "q" else 2, 2, -1, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if "query_key_value" in name:
            values = values.reshape(4, 3, -1).swapaxes(0, 1).reshape(values.shape)
        values = values.T if ".c_" in name else values
        values = values + 1 if architecture.startswith("gemma") and "norm" in name else values
        name = re.sub(r"experts\.\d+", "experts", name)
        name = re.sub(r"model\.(.*)block_sparse_moe\.experts", r"\1feed_forward.experts", name)
        found.setdefault(names.get_name(name, (".weight", ".bias")), []).append(values)
    return {name: np.stack(v) if "_exps" in name else v[0] for name, v in found.items()}


@pytest.mark.parametrize("kind", MODELS)
def test_every_architecture_is_arranged_and_undone(kind, tmp_path, out):
    config = config_of(kind, 32, **({"attention_bias": True} if kind == "llama" else {}))
    tensors = tensors_of(config)
    file = converted(tmp_path, config, tensors)
    expected = expected_tensors(config, tensors, file.keys["general.architecture"])
    assert file.tensors.keys() == expected.keys()
    for name, values in expected.items():
        assert_same(file.values(name), values)
        is_wide = values.ndim == 1 or "position" in name or "gate_inp" in name
        assert file.types[name] == ("F32" if is_wide else "BF16")
    for sides in ((tmp_path / "m", out), (out, tmp_path / "m")):
        paired = run("compare", *sides, "--exact", "--json").json["tensors"]
        assert {t["name"] for t in paired} == {n for n, t in tensors.items() if t.ndim < 4}


def test_rows_are_right_across_pieces(tmp_path, out, small_pieces):
    for kind in ("gpt_neox", "qwen3_moe"):
        config = config_of(kind, 32, 1, 264)
        tensors = tensors_of(config)
        file = converted(tmp_path, config, tensors)
        architecture = file.keys["general.architecture"]
        for name, values in expected_tensors(config, tensors, architecture).items():
            assert_same(file.values(name), values)


def test_keys_have_llama_cpps_names_and_types(tmp_path):
    card = "\ufeff---\r\nlicense: mit\r\nlanguage:\r\n- no\r\n---\r\n# Tiny"
    folder = tmp_path / "models--org--Tiny-Chat" / "snapshots" / "0123abcd"
    rope = {"rope_type": "yarn", "factor": 2, "rope_theta": 1e6}
    sampling = {"top_k": 20, "temperature": 1, "repetition_penalty": 1.5, "do_sample": True}
    write_model(folder, config_of("qwen3_moe", rope_parameters=rope), generation_config=sampling)
    (folder / "README.md").write_bytes(card.encode())
    run("convert", folder, tmp_path / "out.gguf")
    file = File(tmp_path / "out.gguf")
    expected = {
        "general.name": ("Tiny Chat", "STRING"),
        "general.license": ("mit", "STRING"),
        "general.languages": (["no"], "ARRAY/STRING"),
        "general.file_type": (32, "UINT32"),
        "general.sampling.top_k": (20, "INT32"),
        "general.sampling.temp": (1, "FLOAT32"),
        "general.sampling.penalty_repeat": (1.5, "FLOAT32"),
        "qwen3moe.expert_count": (3, "UINT32"),
        "qwen3moe.expert_feed_forward_length": (64, "UINT32"),
        "qwen3moe.attention.head_count_kv": (2, "UINT32"),
        "qwen3moe.rope.freq_base": (1e6, "FLOAT32"),
        "qwen3moe.rope.scaling.type": ("yarn", "STRING"),
        "qwen3moe.rope.scaling.factor": (2, "FLOAT32"),
    }
    assert {key: (file.keys[key], file.kinds[key]) for key in expected} == expected


def test_defaults_for_sampling_come_back(tmp_path, out):
    sampling = {"temperature": 0.7, "top_k": 20, "suppress_tokens": [3, 5]}
    write_model(folder := tmp_path / "model", config_of("llama"), generation_config=sampling)
    run("convert", folder, out)
    run("dequantize", out, f"{tmp_path}/back/")
    back = json.loads((tmp_path / "back" / "generation_config.json").read_text())
    assert back.items() >= (sampling | {"do_sample": True}).items()


def test_a_broken_card_only_warns(tmp_path, out):
    folder = write_model(tmp_path / "m", config_of("llama"))
    for matter in ("license: [mit", "license: {a: b}", "just words"):
        (folder / "README.md").write_text(f"---\n{matter}\n---\n")
        assert "no licence is written" in run("convert", folder, out).err


def test_rotary_tables_follow_from_the_config(tmp_path):
    rope = {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 64}
    file = converted(tmp_path, config_of("llama", rope_theta=256, rope_scaling=rope))
    turns = 64 / (2 * np.pi * 2.0 ** np.arange(8))  # of each wave within the original context
    share = np.clip((turns - 1) / 3, 0, 1)
    assert 0 < share[2] < 1
    np.testing.assert_allclose(file.values("rope_freqs.weight"), 8 / (1 + 7 * share), 1e-6)
    rope = {"type": "longrope", "long_factor": [2] * 8, "short_factor": [1] * 8}
    config = config_of("phi3", rope_scaling=rope, original_max_position_embeddings=16)
    file = converted(tmp_path, config)
    assert list(file.values("rope_factors_long.weight")) == [2] * 8
    assert file.keys["phi3.rope.scaling.attn_factor"] == pytest.approx(1.5**0.5)


def test_experts_may_be_stacked_already(tmp_path, out):
    config = config_of("qwen3_moe", layers=1)
    tensors, prefix = tensors_of(config), "model.layers.0.mlp.experts"
    expected = converted(tmp_path, config, tensors).stored()
    gate, up, down = (
        np.stack([tensors.pop(f"{prefix}.{n}.{part}_proj.weight") for n in range(3)])
        for part in ("gate", "up", "down")
    )
    tensors |= {
        f"{prefix}.gate_up_proj": np.concatenate([gate, up], 1),
        f"{prefix}.down_proj": down,
    }
    assert converted(tmp_path, config, tensors).stored() == expected
    run("compare", tmp_path / "m", out, "--exact")


def test_the_text_model_of_gemma3_is_taken_with_a_warning(tmp_path, out):
    text = config_of("gemma3_text")
    tensors = {f"language_model.{name}": values for name, values in tensors_of(text).items()}
    tensors["vision_tower.patch.weight"] = np.ones((2, 2), np.float32)
    tensors["language_model.model.norm.weight"][0] = 1e-9  # lost in 1 + w, as in the model
    del text["architectures"]
    config = {"architectures": ["Gemma3ForConditionalGeneration"], "text_config": text}
    folder = write_model(tmp_path / "m", config, tensors)
    assert "only the text model" in run("convert", folder, out).err
    run("compare", folder, out, "--exact")


def without(name):
    return lambda tensors: tensors.pop(name)


def with_more(name, dtype=np.float32):
    return lambda tensors: tensors.update({name: np.ones((64, 64), dtype)})


@pytest.mark.parametrize(
    ("kind", "changes", "edit", "words"),
    [
        ("llama", {"architectures": ["OlmoForCausalLM"]}, None, "convert_hf_to_gguf.py"),
        ("llama", {"hidden_act": "relu"}, None, "hidden_act in config.json is 'relu'"),
        ("qwen2", {"rope_scaling": {"rope_type": "llama3"}}, None, "has rope_type 'llama3'"),
        ("qwen3_moe", {"norm_topk_prob": False}, None, "norm_topk_prob in config.json is False"),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"]}, None, "uneven"),
        ("llama", {"num_attention_heads": "4"}, None, "num_attention_heads in config.json is '4'"),
        ("llama", {"num_key_value_heads": 5}, None, "has shape [32, 64], but the model"),
        ("llama", {"num_hidden_layers": 1}, None, "'model.layers.1.input_layernorm.weight'"),
        ("llama", {"num_hidden_layers": 3}, None, "needs 'model.layers.2.input_layernorm"),
        ("llama", {"vocab_size": 300}, None, "needs [300, 64]"),
        ("llama", {}, with_more("model.layers.0.self_attn.q_norm.weight"), "has no place"),
        ("llama", {}, with_more("model.layers.0.self_attn.q_proj.weight", np.int8), "no scale"),
        ("qwen3", {}, with_more("model.layers.0.self_attn.o_proj.bias"), "has no place"),
        ("llama", {}, with_more("model.norm.weight"), "describes needs [64]"),
        (
            "llama",
            {"tie_word_embeddings": False},
            without("lm_head.weight"),
            "needs 'lm_head.weight'",
        ),
        ("qwen3_moe", {}, without("model.layers.1.mlp.experts.1.up_proj.weight"), "experts.1.up"),
        ("qwen3_moe", {"num_experts": 2}, None, "experts.2."),
        ("gemma2", {"tie_word_embeddings": False}, with_more("lm_head.weight"), "own output head"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_would_be_wrong_is_refused(kind, changes, edit, words, tmp_path, out):
    tensors = tensors_of(config := config_of(kind))
    if edit:
        edit(tensors)
    assert words in refused("convert", write_model(tmp_path / "m", config | changes, tensors), out)
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


def test_a_refused_setting_can_be_allowed(tmp_path, out):
    folder = write_model(tmp_path / "m", config_of("qwen3_moe", norm_topk_prob=False))
    assert "--allow settings" in refused("convert", folder, out)
    assert "warning: norm_topk_prob" in run("convert", folder, out, "--allow", "settings").err


def test_a_window_that_llama_cpp_lacks_ends_the_context(tmp_path):
    assert converted(tmp_path, config_of("mistral")).keys["llama.context_length"] == 64
    file = converted(tmp_path, config_of("mistral", sliding_window=8))
    assert file.keys["llama.context_length"] == 8


def test_a_scalar_for_which_there_is_no_key_is_folded_into_the_queries(tmp_path, out):
    tensors = tensors_of(config := config_of("gemma2", query_pre_attn_scalar=8))
    queries = tensors["model.layers.1.self_attn.q_proj.weight"].astype(np.float32)
    assert_same(converted(tmp_path, config, tensors).values("blk.1.attn_q.weight"), 2 * queries)
    run("compare", tmp_path / "m", out, "--exact")


def test_only_a_model_that_predicts_tokens_needs_a_head(tmp_path, out):
    tensors = tensors_of(config_of("llama", tie_word_embeddings=True))
    folder = write_model(tmp_path / "m", config_of("llama"), tensors)
    assert "needs 'lm_head.weight'" in refused("convert", folder, out)
    write_model(folder, config_of("llama", architectures=["LlamaModel"]), tensors)
    assert run("convert", folder, out).err == ""


def test_a_sentence_model_keeps_its_pooling(tmp_path, out):
    (folder := write_model(tmp_path / "m", config_of("qwen3")) / "1_Pooling").mkdir()
    modules = [{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": "1_Pooling"}]
    (folder.parent / "modules.json").write_text(json.dumps(modules))
    modes = '{"pooling_mode_cls_token": false, "pooling_mode_%s": true}'
    (folder / "config.json").write_text(modes % "lasttoken")
    run("convert", folder.parent, out)
    assert File(out).keys["qwen3.pooling_type"] == gguf.PoolingType.LAST
    (folder / "config.json").write_text(modes % "max_tokens")
    assert "no pooling like" in refused("convert", folder.parent, out)


def test_loose_tensors_are_no_model(tmp_path, out):
    folder = write_model(tmp_path / "m", config_of("llama"))
    (folder / "config.json").unlink()
    assert "config.json" in refused("convert", folder, out)


@pytest.mark.parametrize(
    ("kind", "options", "type"),
    [
        ("llama", "--type int4 --group-size 64", "Q4_0"),
        ("qwen3_moe", "--type int8 --group-size 32", "Q8_0"),
        ("llama", "--type mxfp4", "MXFP4"),
    ],
)
def test_codes_are_kept_where_a_type_holds_them(kind, options, type, tmp_path, out):
    folder, packed = write_model(tmp_path / "m", config_of(kind)), tmp_path / "packed"
    run("quantize", folder, packed, "--layout", "compressed-tensors", *options.split())
    run("convert", packed, out)
    types = File(out).types
    assert {found for name, found in types.items() if re.search(r"_[qk]\.|_exps", name)} == {type}
    run("compare", packed, out, "--exact")


def test_other_codes_are_refused_or_quantized_anew(tmp_path, out):
    folder, packed = write_model(tmp_path / "m", config_of("llama")), tmp_path / "packed"
    run("quantize", folder, packed, "--layout", "compressed-tensors", "--type", "fp8")
    assert "qtool quantize" in refused("convert", packed, out)
    assert "already quantized" in run("quantize", packed, out).err
    run("compare", packed, out, "--min-sqnr", 35)
    run("dequantize", packed, out, "--dtype", "float32")
    run("compare", packed, out, "--exact")
