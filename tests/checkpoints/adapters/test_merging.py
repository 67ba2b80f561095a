"""An adapter's folder stands for the merged model, in every command."""

import json
import pickle
import shutil

import numpy as np
import pytest

import qtool
from qtool.arrays import InMemory
from qtool.checkpoints.adapters.arrays import LowRankUpdated, Renormalized
from tests.support.adapters import (
    assert_within_one_rounding,
    lora_factors,
    merged_exactly,
    write_adapter,
)
from tests.support.helpers import assert_same, read_safetensors, refused, run, write_safetensors
from tests.support.model_folders import (
    File,
    added,
    byte_level_tokenizer,
    config_of,
    shapes_of,
    tensors_of,
    write_model,
)
from tests.support.small_checkpoints import snapshot, write_json

CONFIG = config_of("llama", eos_token_id=260)
WEIGHTS, FACTORS = tensors_of(CONFIG), lora_factors(shapes_of(CONFIG))
MERGED = merged_exactly(WEIGHTS, FACTORS)
Q_PROJ = "model.layers.0.self_attn.q_proj"
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def base(tmp_path):
    return write_model(tmp_path / "base", CONFIG)


@pytest.fixture
def lora(tmp_path):
    return write_adapter(tmp_path / "lora", FACTORS)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def read_json(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("command", ["convert", "dequantize"])
def test_the_output_is_the_merged_model_with_no_file_of_the_adapter(base, lora, out, command):
    (lora / "trainer_state.json").write_text("{}")
    run(command, lora, out, "--base", base)
    assert_within_one_rounding(read_safetensors(out), MERGED)
    assert {array.dtype.name for array in read_safetensors(out).values()} == {"bfloat16"}
    assert snapshot(out).keys() == snapshot(base).keys()


def test_every_command_sees_the_merged_model(tmp_path, base, lora, out):
    pytest.importorskip("gguf")
    run("convert", lora, out, "--base", base)
    run("compare", lora, out, "--base", base, "--exact")
    run("compare", base, lora, "--base", base, "--exact", status=1)
    for command in (["check"], ["inspect", "--stats"], ["show", "--include", f"{Q_PROJ}.weight"]):
        ours = run(*command, lora, "--base", base, "--json").json["tensors"]
        theirs = run(*command, out, "--json").json["tensors"]
        assert sorted(ours, key=str) == sorted(theirs, key=str)
    run("quantize", lora, tmp_path / "a.gguf", "--base", base)
    run("quantize", out, tmp_path / "b.gguf")
    assert File(tmp_path / "a.gguf").stored() == File(tmp_path / "b.gguf").stored()
    name, one = f"{Q_PROJ}.weight", tmp_path / "one.npy"
    run("elementwise", "mul", f"{lora}::{name}", 1, one, "--base", base)
    assert_same(np.load(one), read_safetensors(out)[name].astype(np.float32))
    with qtool.load(lora, base=base) as tensors:
        assert_same(tensors[name], read_safetensors(out)[name])


def test_the_base_is_the_weights_beside_the_adapter(tmp_path, base, lora, out):
    shutil.copytree(lora, base, dirs_exist_ok=True)
    assert "is merged into the weights beside it" in run("convert", base, out).err
    assert_within_one_rounding(read_safetensors(out), MERGED)
    assert not [name for name in snapshot(out) if "adapter" in name]
    run("convert", base / "model.safetensors", f"{tmp_path}/alone/")
    assert_same(
        read_safetensors(tmp_path / "alone")[f"{Q_PROJ}.weight"], WEIGHTS[f"{Q_PROJ}.weight"]
    )
    assert not (tmp_path / "alone" / "adapter_config.json").exists()


def test_an_adapter_whose_weights_are_missing_is_not_passed_over(base, lora, out):
    shutil.copy(lora / "adapter_config.json", base)
    assert "no adapter_model.safetensors" in refused("convert", base, out)
    run("check", base, status=1)
    run("convert", base, out, "--allow", "tensors")
    assert not (out / "adapter_config.json").exists()


def test_with_no_base_it_can_only_be_looked_at(lora, out):
    write_safetensors(lora / "earlier-output.safetensors", WEIGHTS)
    assert len(run("inspect", lora, "--json").json["tensors"]) == len(FACTORS)
    run("check", lora)
    run("show", f"{lora}::base_model.model.{Q_PROJ}.lora_A.weight")
    for command in ("quantize", "convert", "dequantize", "compare"):
        message = refused(command, lora, lora if command == "compare" else out)
        assert "PEFT adapter" in message and "--base hf://org/base" in message


def test_a_base_for_no_adapter_is_refused(base, out):
    assert "--base is for" in refused("convert", base, out, "--base", base)


def test_neither_the_base_nor_the_adapter_is_overwritten(base, lora):
    for path in (base / "model.safetensors", lora / "adapter_model.safetensors"):
        assert "same file" in refused("convert", lora, path, "--base", base)


@pytest.mark.parametrize(
    "layout", [["--layout", "qtool", "--type", "int4"], ["--layout", "compressed-tensors"]]
)
def test_a_quantized_base_is_decoded_and_rounded_once(tmp_path, base, lora, out, layout):
    run("quantize", base, small := tmp_path / "small", *layout)
    run("dequantize", small, tmp_path / "exact", "--dtype", "float32")
    run("convert", lora, out, "--base", small)
    expected = merged_exactly(read_safetensors(tmp_path / "exact"), FACTORS)
    assert_within_one_rounding(read_safetensors(out), expected)
    assert "quantization_config" not in read_json(out / "config.json")
    run("check", out)


@pytest.mark.parametrize("kind", ["BF16", "Q8_0"])
def test_the_base_may_be_a_gguf_file(tmp_path, base, lora, out, kind):
    """Llama's q_proj has another order of rows there, which the adapter does not know of."""
    pytest.importorskip("gguf")
    run("quantize", base, small := tmp_path / "base.gguf", "--type", kind)
    (decoded := tmp_path / "decoded").mkdir()
    run("dequantize", small, decoded, "--dtype", "float32")
    run("convert", lora, out, "--base", small)
    expected = merged_exactly(read_safetensors(decoded), FACTORS)
    assert_within_one_rounding(read_safetensors(out), expected)
    assert snapshot(out).keys() == snapshot(decoded).keys()
    run("quantize", lora, tuned := tmp_path / "tuned.gguf", "--base", small, "--type", "Q8_0")
    run("compare", lora, tuned, "--base", base, "--min-sqnr", 35)


def test_a_gguf_base_that_may_have_folded_factors_is_refused(tmp_path, out):
    pytest.importorskip("gguf")
    config = config_of("gemma2", eos_token_id=260)
    run("convert", write_model(tmp_path / "gemma", config), base := tmp_path / "base.gguf")
    lora = write_adapter(tmp_path / "lora", lora_factors(shapes_of(config)))
    assert "query_pre_attn_scalar" in refused("convert", lora, out, "--base", base)


def test_a_new_head_is_refused_by_name(base, lora, out):
    head = {"score.weight": np.ones((2, 64), np.float32)}
    write_adapter(lora, FACTORS | head, modules_to_save=["score"], task_type="SEQ_CLS")
    assert "modules_to_save has 'score'" in refused("convert", lora, out, "--base", base)


@pytest.mark.parametrize(
    ("config", "scale"),
    [
        ({"use_rslora": True}, 4),
        (
            {"r": 64, "rank_pattern": {"q_proj|down_proj": 4}, "alpha_pattern": {r"\w+_proj": 2}},
            0.5,
        ),
        ({"alpha_pattern": {"proj": 100, "^q_proj": 100}, "init_lora_weights": "gaussian"}, 2),
    ],
)
def test_the_scale_is_the_configs(base, lora, out, config, scale):
    run("convert", write_adapter(lora, FACTORS, **config), out, "--base", base)
    assert_within_one_rounding(read_safetensors(out), merged_exactly(WEIGHTS, FACTORS, scale))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"bias": "all"}, "bias"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"an_option_of_next_year": True}, "an_option_of_next_year"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"r": 8}, "has rank 4"),
        ({"lora_alpha": "8"}, "lora_alpha"),
        ({"rank_pattern": {"(": 4}}, "rank_pattern"),
    ],
)
def test_other_kinds_and_options_are_refused_by_name(base, lora, out, config, words):
    assert words in refused("convert", write_adapter(lora, FACTORS, **config), out, "--base", base)
    assert not out.exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({f"{Q_PROJ}.lora_B.weight": None}, "lacks the lora_B"),
        ({f"{Q_PROJ}.lora_B.weight": np.zeros(0, np.float32)}, "gathered"),
        ({f"{Q_PROJ}.lora_E": np.ones(4, np.float32)}, "lora_E"),
        ({"score.weight": np.ones((2, 64), np.float32)}, "'score.weight'"),
        ({EMBEDDING: np.ones((330, 64), np.float32)}, "numbers of rows differ"),
        ({"model.norm.weight": np.ones(65, np.float32)}, "[65]"),
        (dict.fromkeys(FACTORS), "no tensors"),
    ],
)
def test_tensors_that_cannot_be_merged_are_refused(base, lora, out, changes, words):
    tensors = {name: array for name, array in (FACTORS | changes).items() if array is not None}
    assert words in refused("convert", write_adapter(lora, tensors), out, "--base", base)


@pytest.mark.parametrize(
    ("size", "words"),
    [({"width": 32}, "its LoRA fits"), ({"layers": 1}, "layers.1"), ({"layers": 3}, "layers.2")],
)
def test_a_base_of_other_shapes_is_refused(tmp_path, lora, out, size, words):
    write_adapter(lora, FACTORS, target_modules=["q_proj", "down_proj"], peft_version="0.22.0")
    other = write_model(tmp_path / "other", config_of("llama", **size))
    message = refused("convert", lora, out, "--base", other)
    assert words in message and "trained on" in message
    run("check", lora, "--base", other, status=1)


def test_a_model_saved_with_its_lora_in_place_is_refused(base, out):
    tensors = dict(WEIGHTS)
    tensors[f"{Q_PROJ}.base_layer.weight"] = tensors.pop(f"{Q_PROJ}.weight")
    tensors |= {name.replace(".weight", ".default.weight"): a for name, a in FACTORS.items()}
    assert "unmerged LoRA" in refused("quantize", write_model(base, CONFIG, tensors), out)


def test_an_added_stop_token_and_a_template_reach_the_output(tmp_path, base, lora, out):
    pytest.importorskip("gguf")
    (base / "chat_template.jinja").write_text("the base's")
    write_json(base / "special_tokens_map.json", {"eos_token": "<|end|>"})
    write_json(base / "generation_config.json", {"eos_token_id": 260, "top_k": 5})
    grown = {name: np.ones((321, 64), np.float32) for name in (EMBEDDING, "lm_head.weight")}
    write_adapter(lora, FACTORS | grown)
    tokenizer = byte_level_tokenizer()
    tokenizer["added_tokens"] += [added(number, f"<{number}>") for number in range(262, 321)]
    write_json(lora / "tokenizer.json", tokenizer)
    template = "{{ messages[0].content }}<320>"
    write_json(lora / "tokenizer_config.json", {"eos_token": "<320>", "chat_template": template})

    run("convert", lora, out, "--base", base)
    assert read_json(out / "config.json") == CONFIG | {"vocab_size": 321}
    assert read_json(out / "generation_config.json") == {"eos_token_id": [320, 260], "top_k": 5}
    assert read_json(out / "tokenizer.json") == tokenizer
    assert snapshot(out).keys().isdisjoint({"chat_template.jinja", "special_tokens_map.json"})
    run("quantize", lora, tmp_path / "x.gguf", "--base", base)
    keys = File(tmp_path / "x.gguf").keys
    assert keys["tokenizer.chat_template"] == template
    assert keys["tokenizer.ggml.tokens"][keys["tokenizer.ggml.eos_token_id"]] == "<320>"


def test_the_bases_template_serves_a_tokenizer_that_has_none(base, lora, out):
    write_json(base / "tokenizer_config.json", {"eos_token": "<|end|>", "chat_template": "base"})
    write_json(lora / "tokenizer_config.json", {"eos_token": "<|end|>", "padding_side": "left"})
    run("convert", lora, out, "--base", base)
    settings = read_json(out / "tokenizer_config.json")
    assert (settings["chat_template"], settings["padding_side"]) == ("base", "left")


@pytest.mark.parametrize("rank", [1, 16, 300])
def test_the_product_is_summed_in_one_order(rank, backend, monkeypatch):
    """A BLAS would add in an order that varies with the processor and with the piece."""
    random = np.random.default_rng(rank)
    left = random.standard_normal((2, 40, rank), np.float32)
    right = random.standard_normal((2, rank, 70), np.float32)
    expected = np.zeros((2, 40, 70), np.float32)
    array = LowRankUpdated(InMemory(expected.copy()), InMemory(left), InMemory(right), 0.5)
    for term in range(rank):
        expected += 0.5 * left[:, :, term, None] * right[:, None, term]
    assert_same(array.load(), expected)
    monkeypatch.setattr("qtool.checkpoints.adapters.arrays._FACTOR_VALUES", 1000)
    assert_same(array.load(), expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_any_box_of_a_dora_weight_has_the_same_values(axis):
    random = np.random.default_rng(0)
    weight, left, right, norms = (
        random.standard_normal(shape, np.float32)
        for shape in ((300, 1000), (300, 8), (8, 1000), (300, 1000)[axis])
    )
    updated = LowRankUpdated(InMemory(weight), InMemory(left), InMemory(right), 0.5)
    array = pickle.loads(pickle.dumps(Renormalized(updated, InMemory(norms), axis)))
    exact = weight + 0.5 * left.astype(np.float64) @ right
    exact *= np.expand_dims(norms / np.linalg.norm(exact, axis=1 - axis), 1 - axis)
    assert_within_one_rounding({"w": array.load()}, {"w": exact})
    for box in ((slice(7, 8), slice(0, 1000)), (slice(3, 299), slice(31, 64))):
        assert_same(array.read(box), array.load()[box])


def test_bytes_ignore_threads_and_the_size_of_pieces(tmp_path, base, lora, monkeypatch):
    run("quantize", lora, tmp_path / "usual", "--base", base, "--layout", "qtool", "--threads", 1)
    monkeypatch.setattr("qtool.arrays.boxes.PIECE", 448)
    run("quantize", lora, tmp_path / "small", "--base", base, "--layout", "qtool", "--threads", 3)
    assert snapshot(tmp_path / "small") == snapshot(tmp_path / "usual")
