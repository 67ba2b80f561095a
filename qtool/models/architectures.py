"""The architectures that qtool knows: how llama.cpp names, orders and describes each one."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from qtool.jsontext import Json
from qtool.models import hyperparameters
from qtool.models.hyperparameters.base import Config, Hyperparameters


class Variant(NamedTuple):
    """One `model_type` of transformers."""

    classes: tuple[str, ...]
    #: What transformers assumes where a config is silent.
    defaults: Json


@dataclass(frozen=True, eq=False)
class Architecture:
    name: str  # `general.architecture`
    variants: Mapping[str, Variant]
    hyperparameters: Callable[[Config], Hyperparameters]
    #: From llama.cpp's name for each module of a layer to the original.
    modules: Mapping[str, str]
    #: The feed-forward modules, and those that replace them in a mixture. `{}` numbers an expert.
    dense: Mapping[str, str] = field(default_factory=dict)
    mixture: Mapping[str, str] = field(default_factory=dict)
    #: The module that holds all but the head, the list of layers in it, and its other modules.
    root: str = "model"
    layers: str = "layers"
    outside: Mapping[str, str] = field(
        default_factory=lambda: {"token_embd": "embed_tokens", "output_norm": "norm"}
    )
    head: str = "lm_head"
    #: A regular expression for the modules to which llama.cpp can add a bias.
    biased: str = "attn_(q|k|v|qkv)"
    #: Other spellings of a module, with the one that is used here.
    synonyms: Mapping[str, str] = field(default_factory=dict)
    #: Whether llama.cpp wants the two halves of each query and key head interleaved.
    interleaves: bool = False
    #: Whether the original has query, key and value rows head by head, in one matrix.
    fuses_by_head: bool = False
    #: Whether a layer's matrices are stored as `[inputs, outputs]`.
    transposes: bool = False
    #: What the model adds to the weights of its norms, and llama.cpp wants added beforehand.
    norm_offset: float = 0
    #: Whether llama.cpp always takes the embedding as the output head.
    always_tied: bool = False
    #: Habits of llama.cpp's converter: to type added tokens by their flags alone, and to record
    #: some of the tokenizer's settings even where llama.cpp would assume them.
    tokens_as_marked: bool = False
    states_defaults: bool = False

    def standard_name(self, name: str) -> str:
        """A tensor's name in the causal language model, whichever class saved it."""
        name = re.sub(r"^(model\.)?language_model\.", "", name).removeprefix(f"{self.root}.")
        for other, usual in self.synonyms.items():
            name = f".{name}".replace(f".{other}.", f".{usual}.")[1:]
        return name if name.startswith(f"{self.head}.") else f"{self.root}.{name}"


_PROJECTIONS = ("gate", "up", "down")
_ATTENTION = {
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
}
_HEAD_NORMS = {f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"}
_GEMMA_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GATED = {f"ffn_{part}": f"mlp.{part}_proj" for part in _PROJECTIONS}

_LLAMA: Json = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4}
_MISTRAL = _LLAMA | {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_MIXTRAL = _MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6}
_MIXTRAL |= {"num_local_experts": 8, "num_experts_per_tok": 2}
_QWEN = _LLAMA | {"max_position_embeddings": 32768}
_QWEN_MIXTURE = _QWEN | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
_GEMMA = _LLAMA | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
_GEMMA |= {"query_pre_attn_scalar": 256, "sliding_window": 4096, "tie_word_embeddings": True}
_GEMMA2 = _GEMMA | {"max_position_embeddings": 8192, "vocab_size": 256000}
_GEMMA2 |= {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
_GEMMA3 = _GEMMA | {"max_position_embeddings": 131072, "vocab_size": 262208}
_GEMMA3 |= {"rope_theta": 1e6, "rope_local_base_freq": 1e4}
_PHI3 = _LLAMA | {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
_GPT2 = {"n_positions": 1024, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True}
_NEOX = {"max_position_embeddings": 2048, "layer_norm_eps": 1e-5}
_NEOX |= {"rotary_emb_base": 1e4, "rotary_pct": 0.25}

_TABLE = (
    Architecture(
        "llama",
        {
            "llama": Variant(("LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"), _LLAMA),
            "mistral": Variant(("MistralForCausalLM",), _MISTRAL),
            "mixtral": Variant(("MixtralForCausalLM",), _MIXTRAL),
        },
        hyperparameters.llama,
        _ATTENTION,
        _GATED,
        mixture={
            "ffn_gate_inp": "block_sparse_moe.gate",
            "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
            "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
            "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
        },
        synonyms={"mlp.gate": "block_sparse_moe.gate"},
        biased="attn_(q|k|v|output)|ffn_(gate|up|down)",
        interleaves=True,
        states_defaults=True,
    ),
    Architecture(
        "qwen2",
        {"qwen2": Variant(("Qwen2ForCausalLM", "Qwen2Model"), _QWEN)},
        hyperparameters.qwen,
        _ATTENTION,
        _GATED,
    ),
    Architecture(
        "qwen3",
        {"qwen3": Variant(("Qwen3ForCausalLM", "Qwen3Model"), _QWEN | {"head_dim": 128})},
        hyperparameters.qwen,
        _ATTENTION | _HEAD_NORMS,
        _GATED,
    ),
    Architecture(
        "qwen3moe",
        {"qwen3_moe": Variant(("Qwen3MoeForCausalLM",), _QWEN_MIXTURE)},
        hyperparameters.qwen_experts,
        _ATTENTION | _HEAD_NORMS,
        mixture={
            "ffn_gate_inp": "mlp.gate",
            **{f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in _PROJECTIONS},
        },
    ),
    Architecture(
        "gemma2",
        {"gemma2": Variant(("Gemma2ForCausalLM",), _GEMMA2)},
        hyperparameters.gemma2,
        _ATTENTION | _GEMMA_NORMS,
        _GATED,
        norm_offset=1,
        always_tied=True,
    ),
    Architecture(
        "gemma3",
        {
            "gemma3_text": Variant(("Gemma3ForCausalLM",), _GEMMA3),
            "gemma3": Variant(("Gemma3ForConditionalGeneration",), _GEMMA3),
        },
        hyperparameters.gemma3,
        _ATTENTION | _GEMMA_NORMS | _HEAD_NORMS,
        _GATED,
        norm_offset=1,
    ),
    Architecture(
        "phi3",
        {"phi3": Variant(("Phi3ForCausalLM",), _PHI3)},
        hyperparameters.phi3,
        {
            "attn_norm": "input_layernorm",
            "attn_qkv": "self_attn.qkv_proj",
            "attn_output": "self_attn.o_proj",
            "ffn_norm": "post_attention_layernorm",
        },
        {"ffn_up": "mlp.gate_up_proj", "ffn_down": "mlp.down_proj"},
        tokens_as_marked=True,
    ),
    Architecture(
        "gpt2",
        {"gpt2": Variant(("GPT2LMHeadModel",), _GPT2)},
        hyperparameters.gpt2,
        {
            "attn_norm": "ln_1",
            "attn_qkv": "attn.c_attn",
            "attn_output": "attn.c_proj",
            "ffn_norm": "ln_2",
        },
        {"ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"},
        root="transformer",
        layers="h",
        outside={"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f"},
        biased="(?!.*embd).*",
        transposes=True,
    ),
    Architecture(
        "gptneox",
        {"gpt_neox": Variant(("GPTNeoXForCausalLM",), _NEOX)},
        hyperparameters.gpt_neox,
        {
            "attn_norm": "input_layernorm",
            "attn_qkv": "attention.query_key_value",
            "attn_output": "attention.dense",
            "ffn_norm": "post_attention_layernorm",
        },
        {"ffn_up": "mlp.dense_h_to_4h", "ffn_down": "mlp.dense_4h_to_h"},
        root="gpt_neox",
        outside={"token_embd": "embed_in", "output_norm": "final_layer_norm"},
        head="embed_out",
        synonyms={"lm_head": "embed_out"},
        biased="(?!.*embd).*",
        fuses_by_head=True,
    ),
)
ARCHITECTURES = {architecture.name: architecture for architecture in _TABLE}


def architecture_of(config: Json) -> tuple[Architecture, Config] | None:
    """The architecture of a Hugging Face config, and its text model's settings in full."""
    classes = config.get("architectures")
    saved_by = classes[0] if isinstance(classes, list) and classes else None
    for architecture in _TABLE:
        for model_type, variant in architecture.variants.items():
            if saved_by in variant.classes if saved_by else config.get("model_type") == model_type:
                text = Config(config).part("text_config")
                entries = variant.defaults | config | text | {"model_type": model_type}
                return architecture, Config(entries)
    return None
