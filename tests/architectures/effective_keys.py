"""A GGUF file's keys as they take effect, so that stating a default is no difference."""

#: What llama.cpp assumes for an absent key of the architecture.
_DEFAULTS = {
    "rope.freq_base": 10000.0,
    "rope.freq_base_swa": 10000.0,
    "rope.scaling.type": "none",
    "rope.scaling.factor": 1.0,
    "rope.scaling.attn_factor": 1.0,
    "attention.sliding_window": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_weights_norm": False,
    "nextn_predict_layers": 0,
}
#: What it assumes for a tokenizer, by `tokenizer.ggml.model`.
_TOKENIZER_DEFAULTS = {
    "llama": {"add_bos_token": True, "add_space_prefix": True},
    "bert": {"add_bos_token": True, "add_sep_token": True},
    "t5": {"add_eos_token": True},
}
_FLAGS = ("add_bos_token", "add_eos_token", "add_sep_token", "add_space_prefix")


def effective(stated):
    """Keys of `general` only describe, so all but the architecture are left out."""
    name = stated["general.architecture"]
    keys = {key: value for key, value in stated.items() if not key.startswith("general.")}
    keys["general.architecture"] = name
    if name == "clip":
        return keys

    prefix = f"{name}."
    own = {
        key.removeprefix(prefix): _one_for_all_layers(value)
        for key, value in keys.items()
        if key.startswith(prefix)
    }
    heads = own.get("attention.head_count", 0)
    first_heads = heads[0] if isinstance(heads, list) else heads
    head_size = own["embedding_length"] // first_heads if first_heads else 0
    implied = {
        "vocab_size": len(keys["tokenizer.ggml.tokens"]),
        "attention.head_count_kv": heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "rope.dimension_count": own.get("attention.key_length", head_size),
        "rope.scaling.original_context_length": own["context_length"],
    }
    keys |= {prefix + key: value for key, value in (_DEFAULTS | implied | own).items()}
    tokenizer = dict.fromkeys(_FLAGS, False) | {"pre": "default"}
    tokenizer |= _TOKENIZER_DEFAULTS.get(keys["tokenizer.ggml.model"], {})
    return {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()} | keys


def _one_for_all_layers(value):
    """llama.cpp takes one count for a list that has it for each layer."""
    is_counts = isinstance(value, list) and {type(item) for item in value} == {int}
    return value[0] if is_counts and len(set(value)) == 1 else value
