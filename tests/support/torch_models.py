"""Tiny random language models with a tokenizer of bytes, and a plain script that judges them."""

from pydoc_data.topics import topics

import numpy as np

PASSAGE = " ".join(topics["types"].split())
SIZES = {
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "bos_token_id": 256,
    "eos_token_id": 256,
    "pad_token_id": None,
}
_GROUPED = {"num_key_value_heads": 1, "head_dim": 32}
_EXPERTS = {**_GROUPED, "num_local_experts": 4, "num_experts_per_tok": 2}
KINDS = {
    "llama": {**_GROUPED, "intermediate_size": 288, "tie_word_embeddings": False},
    "gpt2": {"n_inner": 96},
    "gpt_neox": {},
    "gemma2": {**_GROUPED, "final_logit_softcapping": 2.0, "sliding_window": 8},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32, "pad_token_id": 1},
    "mixtral": _EXPERTS,
    "qwen3_moe": {
        **_EXPERTS,
        "num_local_experts": 20,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
    "gpt_oss": _EXPERTS,
}


def save_tokenizer(folder, adds_bos=False, **special_tokens):
    import tokenizers
    import transformers

    bytewise = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {letter: number for number, letter in enumerate(sorted(bytewise.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = bytewise(add_prefix_space=False)
    tokenizer.add_special_tokens(["<s>"])
    if adds_bos:
        template = tokenizers.processors.TemplateProcessing
        tokenizer.post_processor = template("<s> $A", special_tokens=[("<s>", 256)])
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="<s>", **special_tokens
    )
    wrapped.save_pretrained(folder)


def make(folder, kind="llama", seed=0, adds_bos=False, change=None, **options):
    """Save a model, after `change` has had its way with it."""
    import torch
    import transformers

    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SIZES | KINDS.get(kind, {}) | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if change:
        with torch.no_grad():
            change(model)
    model.save_pretrained(folder)
    save_tokenizer(folder, adds_bos)
    return folder


def make_multimodal(folder, kind, text_options, vision_options):
    import torch
    import transformers

    torch.manual_seed(0)
    parts = {"text_config": SIZES | text_options, "vision_config": dict(vision_options)}
    config = transformers.AutoConfig.for_model(kind, **parts)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def load(folder):
    import torch
    import transformers

    has_tower = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    auto = (
        transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    )
    return auto.from_pretrained(folder, dtype=torch.float32).eval()


def windows_of(folder, text, count, length):
    import torch
    import transformers

    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    windows = torch.tensor(tokens[: count * length]).reshape(count, length)
    if tokens[0] == 256:
        windows[:, 0] = 256
    return windows


def judged_plainly(reference, candidate, windows):
    """What `evaluate` should say, from two whole models in memory."""
    import torch

    half = windows.shape[1] // 2
    with torch.no_grad():
        p, q = (
            load(folder)(windows).logits[:, half:-1].double().log_softmax(-1)
            for folder in (reference, candidate)
        )
    kl = (p.exp() * (p - q)).sum(-1).numpy()
    return {
        "kl": kl.mean(),
        "kl_error": kl.mean(1).std(ddof=1) / len(kl) ** 0.5,
        "kl_p99": np.percentile(kl, 99),
        "same_top": (p.argmax(-1) == q.argmax(-1)).double().mean().item(),
        "perplexity": (-q.gather(-1, windows[:, half + 1 :, None])).mean().exp().item(),
    }


def idle_expert(model):
    """Every hidden state has a large first element, which expert 3's router dislikes."""
    model.model.embed_tokens.weight[:, 0] = 10
    for layer in model.model.layers:
        layer.mlp.gate.weight[:, 0] = 0
        layer.mlp.gate.weight[3, 0] = -10
