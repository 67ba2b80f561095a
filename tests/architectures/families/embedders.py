"""The encoders, and EmbeddingGemma."""

from tests.architectures.case import ABSENT, TINY, Case, Converter, Embedder
from tests.architectures.settings import ACTIVATIONS

SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
BERT = {name: TINY[name] for name in SIZES} | {"max_position_embeddings": 256}
MODERN = BERT | {
    "num_hidden_layers": 4,
    "norm_eps": 1e-3,
    "layer_norm_eps": 1e-3,
    "local_attention": 16,
    "global_attn_every_n_layers": 3,
    "global_rope_theta": 8e4,
    "local_rope_theta": 500.0,
}
GEMMA = TINY | {
    "num_hidden_layers": 6,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 16,
    "rope_theta": 5e4,
    "rope_local_base_freq": 500.0,
    "use_bidirectional_attention": True,
}
LINEAR_ROPE = {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}

CASES = [
    Case(
        name="bert",
        architecture="bert",
        model_class="BertModel",
        config=BERT | {"layer_norm_eps": 1e-3},
        tokenizer="bert",
        dtype="float32",
        converter=Converter(differs={"tokenizer.ggml.tokens": "it spells spare rows as words"}),
        embedder=Embedder(),
        draws={
            "settings": [
                ACTIVATIONS[1],
                {"is_decoder": True},
                {"type_vocab_size": 1},
                {"layer_norm_eps": ABSENT},
            ]
        },
    ),
    Case(
        name="xlm-roberta",
        architecture="bert",
        model_class="XLMRobertaModel",
        config=BERT | {"type_vocab_size": 1, "max_position_embeddings": 258},
        tokenizer="xlm-roberta",
        context=256,
        embedder=Embedder(pooling="cls_token"),
    ),
    Case(
        name="modern-bert",
        architecture="modern-bert",
        model_class="ModernBertModel",
        config=MODERN,
        verbatim=True,
        tokenizer="modernbert",
        warnings={"white space beside '.MASK.'": "a habit of llama.cpp"},
        converter=Converter(
            differs={
                "*.layer_norm_rms_epsilon": "llama.cpp does not read it",
                "*.sliding_window_pattern": "it is the usual one",
                "*.classifier.*": "the model has no classifier",
            }
        ),
        embedder=Embedder(),
        draws={
            "window": [{"local_attention": 7}, {"global_attn_every_n_layers": 2}, LINEAR_ROPE],
            "others": [{"norm_bias": True}, {"hidden_activation": "relu"}, {"mlp_bias": True}],
        },
    ),
    Case(
        name="gemma-embedding",
        architecture="gemma-embedding",
        model_class="Gemma3TextModel",
        config=GEMMA,
        verbatim=True,
        tokenizer="gemma",
        embedder=Embedder(dense=(96, 64)),
        converter=Converter(differs={"dense_?.weight": "the folder has them in float32"}),
        draws={
            "window": [
                {"sliding_window": 7},
                {"sliding_window_pattern": 2},
                {"use_bidirectional_attention": False},
            ],
            "others": [{"query_pre_attn_scalar": 8}, LINEAR_ROPE],
        },
    ),
]
