"""Phi-3 with its long rope, and Phi-4-mini, which rotates only a part of each head."""

from tests.architectures.case import ABSENT, SENTENCEPIECE_HABIT, TINY, Case, Converter
from tests.architectures.settings import USUAL, WINDOWS, long_rope, old_rope, rope
from tests.support.model_folders import edit_json

#: llama.cpp picks the long factors by its context, 256 here, and transformers by the text's
#: length. They agree if the original context is shorter than the text, or at least 256.
LONG = {"rope_scaling": long_rope(8), "original_max_position_embeddings": 32}
SHORT = {"rope_scaling": long_rope(8), "original_max_position_embeddings": 256}
PARTIAL = {"partial_rotary_factor": 0.75, "rope_scaling": long_rope(6)}

CASES = [
    Case(
        name="phi3",
        architecture="phi3",
        model_class="Phi3ForCausalLM",
        config=TINY | LONG,
        verbatim=True,
        tokenizer="phi3",
        warnings=SENTENCEPIECE_HABIT,
        publish=lambda folder: edit_json(folder / "tokenizer_config.json", add_bos_token=False),
        converter=Converter(
            differs={"tokenizer.ggml.rstrip_token_ids": "it relies on the model's name for this"}
        ),
        draws={
            "rope": [
                SHORT,
                old_rope(None),
                old_rope(long_rope(8) | {"type": "su"}),
                old_rope(long_rope(8) | {"attention_factor": 1.4}),
                old_rope(long_rope(8) | {"factor": 4.0}),
                rope(rope_type="default", partial_rotary_factor=0.5),
            ],
            "window": [{"sliding_window": 48}, *WINDOWS[1:]],
            "heads": [*USUAL["heads"][:3], {"num_key_value_heads": ABSENT}],
            **{topic: USUAL[topic] for topic in ("tying", "activation", "epsilon")},
        },
    ),
    Case(
        name="phi4-mini",
        architecture="phi3",
        model_class="Phi3ForCausalLM",
        config=TINY | SHORT | PARTIAL | {"tie_word_embeddings": True},
        verbatim=True,
        tokenizer="gpt-oss",
        publish=lambda folder: edit_json(
            folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer"
        ),
    ),
]
