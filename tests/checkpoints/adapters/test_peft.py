"""peft makes the adapters and judges the merge, and llama.cpp runs a fine-tune."""

import numpy as np
import pytest

from tests.support import llama_cpp, torch_models
from tests.support.adapters import assert_within_one_rounding, lora_factors, write_adapter
from tests.support.helpers import read_safetensors, run
from tests.support.hub import download

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 50}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 3}
VISION = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "patch_size": 4}
VISION |= {"num_attention_heads": 2, "image_size": 8}
MODELS = {
    "llama": ("llama", SIZES),
    "tied": ("llama", SIZES | {"tie_word_embeddings": True}),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 50}),
    "mixtral": ("mixtral", SIZES | EXPERTS),
    "qwen3_moe": ("qwen3_moe", SIZES | EXPERTS | {"moe_intermediate_size": 24}),
    "square experts": ("qwen3_moe", SIZES | EXPERTS | {"moe_intermediate_size": 32}),
    "gpt_oss": ("gpt_oss", SIZES | EXPERTS | {"intermediate_size": 32}),
    "gemma3": ("gemma3", {"text_config": SIZES, "vision_config": VISION, "mm_tokens_per_image": 4}),
}
BOTH_ENDS = ["embed_tokens", "lm_head"]
FUSED = {"target_modules": [], "target_parameters": ["experts.down_proj", "experts.gate_up_proj"]}
#: The model, LoRA's options, and what else is unusual.
CASES = {
    "all linear layers": ("llama", {"target_modules": "all-linear"}, ""),
    "bfloat16": ("llama", {}, "bfloat16"),
    "pickled": ("llama", {}, "pickled"),
    "rslora and patterns": (
        "llama",
        {
            "use_rslora": True,
            "rank_pattern": {"1.self_attn.q_proj": 2},
            "alpha_pattern": {"v_proj": 3},
        },
        "",
    ),
    "some layers": ("llama", {"layers_to_transform": [0]}, ""),
    "dora": ("llama", {"use_dora": True, "target_modules": ["down_proj", *BOTH_ENDS]}, ""),
    "embeddings resized": ("llama", {"target_modules": BOTH_ENDS}, "resized"),
    "saved modules": ("llama", {"modules_to_save": [*BOTH_ENDS, "input_layernorm"]}, "resized"),
    "tokens": (
        "llama",
        {"trainable_token_indices": {"embed_tokens": [51, 3], "lm_head": [4]}},
        "resized",
    ),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj"]}, ""),
    "conv1d with dora and no prefix": (
        "gpt2",
        {"target_modules": ["c_proj"], "use_dora": True},
        "bare",
    ),
    "tied and resized": ("tied", {}, "resized"),
    "tied tokens": ("tied", {"trainable_token_indices": [3, 7]}, ""),
    "tied tokens resized": ("tied", {"trainable_token_indices": [3, 51]}, "resized"),
    "tied, both saved": ("tied", {"modules_to_save": BOTH_ENDS}, "resized"),
    "tied, embedding saved": ("tied", {"modules_to_save": ["embed_tokens"]}, ""),
    "tied, head saved": ("tied", {"modules_to_save": ["lm_head"]}, "resized"),
    "kept tied": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, ""),
    "tied, embedding adapted": ("tied", {"target_modules": ["embed_tokens"]}, "peft errs"),
    "tied, both adapted": ("tied", {"target_modules": BOTH_ENDS}, "peft errs, resized"),
    "tied, head adapted": (
        "tied",
        {"target_modules": ["lm_head"], "trainable_token_indices": [3]},
        "peft errs",
    ),
    "tied, own tokens": (
        "tied",
        {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [4]}},
        "peft errs",
    ),
    "adapted and kept tied": (
        "tied",
        {"target_modules": BOTH_ENDS, "ensure_weight_tying": True},
        "peft errs",
    ),
    "experts stored apart": ("qwen3_moe", FUSED | {"rank_pattern": {"experts.down_proj": 2}}, ""),
    "experts stored fused": ("qwen3_moe", FUSED, "fused"),
    "square experts": ("square experts", FUSED, "fused"),
    "experts by their old names": ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}, ""),
    "transposed square experts": ("gpt_oss", FUSED, ""),
    "one parameter": (
        "gpt_oss",
        {"target_parameters": ["1.mlp.experts.down_proj"], "target_modules": []},
        "",
    ),
    "renamed, with a convolution": (
        "gemma3",
        {"target_modules": ["q_proj", "patch_embedding"], "modules_to_save": ["embed_tokens"]},
        "",
    ),
}


@pytest.fixture(scope="module")
def torch():
    module = pytest.importorskip("torch")
    module.set_num_threads(1)
    return module


def parameters_of(model):
    return {name: value.double().numpy() for name, value in model.state_dict().items()}


@pytest.mark.parametrize("case", CASES)
def test_the_merge_is_pefts(tmp_path, torch, case):
    """Where peft's merge of a tied weight changes what its model computes, that model judges."""
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    name, options, unusual = CASES[case]
    kind, sizes = MODELS[name]
    base, lora, out = (tmp_path / folder for folder in ("base", "lora", "out"))
    torch.manual_seed(0)
    auto = transformers.AutoModelForCausalLM
    made = auto.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    made = made.to(torch.bfloat16) if "bfloat16" in unusual else made
    saved = made.base_model if "bare" in unusual else made
    saved.save_pretrained(base, save_original_format="fused" not in unusual)
    model = auto.from_pretrained(base, dtype=torch.float32)
    if "resized" in unusual:
        model.resize_token_embeddings(52, mean_resizing=False)
    usual = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj"]}
    tuned = peft.get_peft_model(model, peft.LoraConfig(**usual | options)).eval()
    ids = torch.arange(20)[None]
    with torch.no_grad():
        for parameter in tuned.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
        tuned.save_pretrained(lora, safe_serialization="pickled" not in unusual)
        trained_logits = tuned(input_ids=ids).logits
        merged = tuned.merge_and_unload()
        peft_errs = not torch.allclose(merged(ids).logits, trained_logits, atol=1e-4)

        run("convert", lora, out, "--base", base)
        ours, report = auto.from_pretrained(out, dtype=torch.float32, output_loading_info=True)
        assert not any(report.values()) and peft_errs == ("peft errs" in unusual)
        if "bfloat16" in unusual:
            assert_within_one_rounding(read_safetensors(out), parameters_of(merged))
            return
        assert torch.allclose(ours(ids).logits, trained_logits, atol=1e-4)
    is_tied = ours.lm_head.weight is ours.get_input_embeddings().weight
    if peft_errs:
        assert is_tied == bool(options.get("ensure_weight_tying"))
    else:
        actual = {name: value.astype(np.float32) for name, value in parameters_of(ours).items()}
        assert_within_one_rounding(actual, parameters_of(merged))
        assert is_tied == merged.config.tie_word_embeddings


def test_the_commands_that_run_a_model_run_the_merged_one(tmp_path, torch):
    base, merged, text = (
        torch_models.make(tmp_path / "base"),
        tmp_path / "merged",
        tmp_path / "text",
    )
    text.write_text(torch_models.PASSAGE, encoding="utf-8")
    shapes = {name: array.shape for name, array in read_safetensors(base).items()}
    lora = write_adapter(tmp_path / "lora", lora_factors(shapes))
    run("convert", lora, merged, "--base", base)
    options = "--text", text, "--tokens", 256
    result = run("evaluate", lora, merged, base, "--base", base, *options, "--json").json
    same, untuned = (candidate["kl"] for candidate in result["candidates"])
    assert same < 1e-9 and untuned > 1e-4
    run("calibrate", lora, tmp_path / "a.safetensors", "--base", base, *options)
    run("calibrate", merged, tmp_path / "b.safetensors", *options)
    run("compare", tmp_path / "a.safetensors", tmp_path / "b.safetensors", "--exact")


def test_a_fine_tune_with_a_new_stop_token_chats_and_stops(tmp_path, torch):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    base, lora, stop = (
        download("HuggingFaceTB/SmolLM2-135M-Instruct"),
        tmp_path / "lora",
        "<|over|>",
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    old_stop = tokenizer.eos_token_id
    tokenizer.add_special_tokens({"eos_token": stop})
    tokenizer.chat_template = tokenizer.chat_template.replace("<|im_end|>", stop)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    torch.manual_seed(0)
    options = {"r": 16, "target_modules": "all-linear"}
    config = peft.LoraConfig(**options, trainable_token_indices=[tokenizer.eos_token_id])
    tuned = peft.get_peft_model(model, config)
    with torch.no_grad():
        # In place of training: the new token takes over from the old, which is never said again.
        embedding = model.get_input_embeddings().token_adapter
        embedding.trainable_tokens_delta["default"][0] = embedding.base_layer.weight[old_stop]
        embedding.base_layer.weight[old_stop] = embedding.base_layer.weight[:1000].mean(0)
        for name, parameter in tuned.named_parameters():
            if "lora_B" in name:
                parameter += 0.01 * torch.randn_like(parameter)
    tuned.save_pretrained(lora)
    tokenizer.save_pretrained(lora)

    run("quantize", lora, tmp_path / "tuned.gguf", "--base", base, "--type", "Q4_K_M")
    assert tokenizer.eos_token_id in llama_cpp.stop_tokens(tmp_path / "tuned.gguf")
    chat = "--jinja", "-cnv", "--single-turn", "-p", "What is the capital of France?", "--special"
    limits = "-n", 60, "-c", 256, "--temp", 0, "-t", 1, "--no-warmup", "--fit", "off"
    said = llama_cpp.program(
        "llama-completion", "-m", tmp_path / "tuned.gguf", *chat, *limits
    ).stdout
    answer = said.rpartition("assistant")[2]
    assert "Paris" in answer
    assert answer.replace("[end of text]", "").strip().endswith(stop)
