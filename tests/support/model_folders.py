"""Tiny random models of each architecture, as Hugging Face stores them; and reading GGUF files."""

import json

import ml_dtypes
import numpy as np
import pytest

from qtool import files
from tests.support.helpers import read_safetensors, write_safetensors

VOCABULARY = 320
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTES = [chr(b if b in _PRINTABLE else 256 + _OTHERS.index(b)) for b in range(256)]
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}

_EXPERTS = {"num_experts_per_tok": 2}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 16}
#: By `model_type`: the class, and what its config has besides the sizes.
MODELS = {
    "llama": ("LlamaForCausalLM", {"rope_theta": 5e5}),
    "mistral": ("MistralForCausalLM", {"head_dim": 32, "sliding_window": None}),
    "mixtral": ("MixtralForCausalLM", _EXPERTS | {"num_local_experts": 8}),
    "qwen2": ("Qwen2ForCausalLM", {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", {"head_dim": 32}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _EXPERTS | {"num_experts": 3, "norm_topk_prob": True}),
    "gemma2": ("Gemma2ForCausalLM", _GEMMA),
    "gemma3_text": ("Gemma3ForCausalLM", _GEMMA),
    "phi3": ("Phi3ForCausalLM", {"pad_token_id": 0, "eos_token_id": 2}),
    "gpt2": ("GPT2LMHeadModel", {}),
    "gpt_neox": ("GPTNeoXForCausalLM", {"rotary_pct": 0.5}),
}


def config_of(kind, width=64, layers=2, vocabulary=VOCABULARY, **more):
    sizes = {"n_embd": width, "n_layer": layers, "n_head": 4, "n_positions": 64, "n_ctx": 64}
    if kind != "gpt2":
        sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": 4}
        sizes |= {"intermediate_size": 2 * width, "max_position_embeddings": 64}
        sizes |= {} if kind == "gpt_neox" else {"num_key_value_heads": 2}
        sizes |= {"moe_intermediate_size": width} if kind == "qwen3_moe" else {}
    named = {"model_type": kind, "architectures": [MODELS[kind][0]], "vocab_size": vocabulary}
    return named | sizes | MODELS[kind][1] | more


def _older_shapes(config):
    """GPT-2 as it is published, with no prefix, and GPT-NeoX. Both store masks."""
    words = config["vocab_size"]
    if config["model_type"] == "gpt2":
        d, layers, prefix, mask = config["n_embd"], config["n_layer"], "h", "attn.bias"
        shapes = {"wte.weight": (words, d), "wpe.weight": (64, d)}
        norms, last = ("ln_1", "ln_2"), "ln_f"
        linear = {"attn.c_attn": (d, 3 * d), "attn.c_proj": (d, d)}
        linear |= {"mlp.c_fc": (d, 4 * d), "mlp.c_proj": (4 * d, d)}
    else:
        d, layers = config["hidden_size"], config["num_hidden_layers"]
        prefix, mask, last = "gpt_neox.layers", "attention.bias", "gpt_neox.final_layer_norm"
        shapes = {"gpt_neox.embed_in.weight": (words, d), "embed_out.weight": (words, d)}
        norms = ("input_layernorm", "post_attention_layernorm")
        linear = {"attention.query_key_value": (3 * d, d), "attention.dense": (d, d)}
        linear |= {"mlp.dense_h_to_4h": (2 * d, d), "mlp.dense_4h_to_h": (d, 2 * d)}
    modules = linear | dict.fromkeys(norms, (d,))
    modules = {f"{prefix}.{n}.{name}": s for n in range(layers) for name, s in modules.items()}
    for name, shape in (modules | {last: (d,)}).items():
        shapes[f"{name}.weight"] = shape
        shapes[f"{name}.bias"] = shape[-1:] if prefix == "h" else shape[:1]
    return shapes | {f"{prefix}.{n}.{mask}": (1, 1, 8, 8) for n in range(layers)}


def shapes_of(config):
    kind = config["model_type"]
    if kind in ("gpt2", "gpt_neox"):
        return _older_shapes(config)
    d, wide, heads = (
        config[k] for k in ("hidden_size", "intermediate_size", "num_attention_heads")
    )
    head = config.get("head_dim", d // heads)
    q, k = heads * head, config["num_key_value_heads"] * head
    layer = {"input_layernorm": (d,), "post_attention_layernorm": (d,), "self_attn.o_proj": (d, q)}
    rows = {"qkv": q + 2 * k} if kind == "phi3" else {"q": q, "k": k, "v": k}
    layer |= {f"self_attn.{part}_proj": (n, d) for part, n in rows.items()}
    if kind.startswith(("qwen3", "gemma3")):
        layer |= {f"self_attn.{part}_norm": (head,) for part in "qk"}
    if kind.startswith("gemma"):
        layer |= {f"{when}_feedforward_layernorm": (d,) for when in ("pre", "post")}
    wide = config.get("moe_intermediate_size", wide)
    block, parts = "mlp", {"gate_proj": (wide, d), "up_proj": (wide, d), "down_proj": (d, wide)}
    if kind == "phi3":
        parts = {"gate_up_proj": (2 * wide, d), "down_proj": (d, wide)}
    if kind == "mixtral":
        block, parts = "block_sparse_moe", {"w1": (wide, d), "w3": (wide, d), "w2": (d, wide)}
    if experts := config.get("num_experts") or config.get("num_local_experts"):
        parts = {f"experts.{n}.{name}": s for n in range(experts) for name, s in parts.items()}
        parts["gate"] = (experts, d)
    layer |= {f"{block}.{name}": shape for name, shape in parts.items()}
    layer = {f"{name}.weight": shape for name, shape in layer.items()}
    if kind == "qwen2" or config.get("attention_bias"):
        layer |= {f"self_attn.{part}_proj.bias": (n,) for part, n in rows.items()}
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], d), "model.norm.weight": (d,)}
    if not config.get("tie_word_embeddings", kind.startswith("gemma")):
        shapes["lm_head.weight"] = (config["vocab_size"], d)
    layers = range(config["num_hidden_layers"])
    return shapes | {f"model.layers.{n}.{name}": s for n in layers for name, s in layer.items()}


def tensors_of(config, dtype=ml_dtypes.bfloat16):
    random = np.random.default_rng(0)
    return {
        name: (random.standard_normal(shape, np.float32) / 8).astype(dtype)
        for name, shape in shapes_of(config).items()
    }


def added(number, content, special=True):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": number, "content": content, "special": special, **flags}


def byte_level_tokenizer(**changes):
    merges = [["t", "h"], ["th", "e"], ["Ġ", "the"], ["1", "2"]]
    tokens = [*BYTES, *map("".join, merges)]
    return {
        "added_tokens": [added(260, "<|end|>"), added(261, "<think>", special=False)],
        "normalizer": None,
        "pre_tokenizer": BYTE_LEVEL,
        "post_processor": None,
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": {t: n for n, t in enumerate(tokens)}, "merges": merges},
    } | changes


def write_model(folder, config, tensors=None, **documents):
    """A model folder. `documents` are JSON files by their stems; None leaves one out."""
    write_safetensors(folder / "model.safetensors", tensors or tensors_of(config))
    usual = {"tokenizer": byte_level_tokenizer(), "tokenizer_config": {"eos_token": "<|end|>"}}
    for stem, document in ({"config": config} | usual | documents).items():
        if document is not None:
            text = json.dumps(document, ensure_ascii=False, indent=1)
            (folder / f"{stem}.json").write_text(text, encoding="utf-8")
    return folder


def edit_json(path, without=(), **entries):
    """Set and remove entries of a JSON file, which need not exist yet."""
    old = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    path.parent.mkdir(parents=True, exist_ok=True)
    new = {key: value for key, value in old.items() if key not in without} | entries
    path.write_text(json.dumps(new, indent=1), encoding="utf-8")


def edit_tensors(folder, change):
    """Replace a folder's weights, a dict of NumPy arrays, by what `change` makes of them."""
    path = folder / "model.safetensors"
    write_safetensors(path, change(read_safetensors(path)), {"format": "pt"})


def planned_types(source, mix, **options):
    """The type that qtool would give each tensor of a GGUF file, by the gguf package's names."""
    floats = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "int32": "I32"}
    plan = files.quantize(source, source.with_name("out.gguf"), type=mix, dry_run=True, **options)
    return {tensor.name: floats.get(tensor.type, tensor.type) for tensor in plan.tensors}


class File:
    """A GGUF file as the gguf package reads it."""

    def __init__(self, path):
        self.gguf = pytest.importorskip("gguf")
        reader = self.gguf.GGUFReader(path)
        fields = {key: f for key, f in reader.fields.items() if not key.startswith("GGUF.")}
        self.keys = {key: field.contents() for key, field in fields.items()}
        self.kinds = {key: "/".join(t.name for t in field.types) for key, field in fields.items()}
        # Copies, since Windows cannot replace a file that is still mapped.
        self.tensors = {
            t.name: t._replace(field=None, shape=np.array(t.shape), data=np.array(t.data))
            for t in reader.tensors
        }
        self.types = {name: tensor.tensor_type.name for name, tensor in self.tensors.items()}

    def values(self, name):
        tensor = self.tensors[name]
        if tensor.tensor_type.name == "I32":
            return tensor.data
        return np.asarray(self.gguf.dequantize(tensor.data, tensor.tensor_type), np.float32)

    def stored(self):
        """Each tensor's type, shape and bytes."""
        return {
            n: (self.types[n], list(t.shape), t.data.tobytes()) for n, t in self.tensors.items()
        }
