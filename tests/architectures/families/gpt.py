"""GPT-2 and GPT-NeoX."""

from tests.architectures.case import ABSENT, Case, Converter
from tests.architectures.settings import ROPES, TYING
from tests.support.model_folders import edit_json, edit_tensors

GPT2 = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512, "layer_norm_epsilon": 1e-3}
NEOX = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "layer_norm_eps": 1e-3,
    "rotary_pct": 0.5,
    "rotary_emb_base": 10000,
}


def drop_prefix(folder):
    edit_tensors(folder, lambda old: {n.removeprefix("transformer."): t for n, t in old.items()})


def hide_model_type(folder):
    """transformers 5 renames keys that the converter needs, unless it cannot tell the model."""
    edit_json(folder / "config.json", without=["model_type"])


CASES = [
    Case(
        name="gpt2",
        architecture="gpt2",
        model_class="GPT2LMHeadModel",
        config=GPT2 | {"n_ctx": 512},
        tokenizer="gpt2",
        dtype="float32",
        publish=drop_prefix,
        draws={
            "attention": [
                {"scale_attn_weights": False},
                {"scale_attn_by_inverse_layer_idx": True},
                {"reorder_and_upcast_attn": True},
            ],
            "activation": [{"activation_function": name} for name in ("gelu", "relu", ABSENT)],
            "sizes": [{"n_inner": 96}, {"n_ctx": ABSENT}, {"n_ctx": 128}, {"n_positions": ABSENT}],
            "tying": TYING,
            "epsilon": [{"layer_norm_epsilon": value} for value in (0.02, ABSENT)],
        },
    ),
    Case(
        name="gptneox",
        architecture="gptneox",
        model_class="GPTNeoXForCausalLM",
        config=NEOX,
        verbatim=True,
        tokenizer="neox",
        dtype="float16",
        converter=Converter(prepare=hide_model_type),
        draws={
            "rope": [*ROPES, {"rotary_pct": ABSENT, "rotary_emb_base": 300}],
            "residual": [{"use_parallel_residual": False}],
            "activation": [{"hidden_act": name} for name in ("gelu_fast", "relu")],
            "biases": [{"attention_bias": False}],
            "tying": TYING,
            "epsilon": [{"layer_norm_eps": value} for value in (0.02, ABSENT)],
        },
    ),
]
