"""What a family's module says about a tiny model of one of its architectures."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.llama_cpp import BUILDS

#: Sizes to start a config from. Rows are whole blocks of 32, so that they can be quantized.
TINY = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-3,
}

#: The `warnings` of a model whose SentencePiece puts a space before the text.
SENTENCEPIECE_HABIT = {"adds a space after each special token": "a habit of llama.cpp"}

#: As the value of a key in a config, this leaves the key out.
ABSENT = type("Absent", (), {"__repr__": lambda self: "ABSENT"})()


class Token(str):
    """As a value in a config, this stands for the id of the special token with that text."""


@dataclass(frozen=True, kw_only=True)
class Converter:
    """What llama.cpp's converter needs for a case, and where its file is not qtool's."""

    options: Sequence[str] = ()
    #: Changes a copy of the folder so that the converter takes it.
    prepare: Callable[[Path], None] | None = None
    #: Patterns, as for fnmatch, of the keys and tensors that differ, each with the reason.
    differs: Mapping[str, str] = field(default_factory=dict)
    #: Why its file computes something else than the folder, if it does. That file is then not
    #: expected to pass `compare`, or to come back as the same model.
    wrong: str | None = None
    #: Why it cannot convert the case at all, if it cannot.
    fails: str | None = None


@dataclass(frozen=True, kw_only=True)
class Vision:
    """A vision tower, which goes into `mmproj-NAME.gguf`."""

    #: The contents of preprocessor_config.json.
    preprocessor: Mapping
    #: A pattern for the weights of the loaded model that no file holds, such as an audio tower's.
    left_out: str | None = None
    #: The height and width of an image that neither transformers nor llama.cpp resizes.
    image: tuple[int, int] = (96, 128)
    #: Given the model and the image processor's output, the embeddings `[tokens, width]` that
    #: llama.cpp must compute for that image.
    embed: Callable | None = None
    #: If the image processor does, `embed` is given the scaled pixels `[height, width, 3]` instead.
    needs_torchvision: bool = False


@dataclass(frozen=True, kw_only=True)
class Embedder:
    """The modules that sentence-transformers puts after the model."""

    #: `mean_tokens`, `cls_token` or `lasttoken`, as in the keys of 1_Pooling/config.json.
    pooling: str = "mean_tokens"
    #: The number of outputs of each dense layer. These have no bias and no activation.
    dense: Sequence[int] = ()


@dataclass(frozen=True, kw_only=True)
class Case:
    #: Unique among all cases. It is the tests' id, and the name of the model's folder.
    name: str
    #: The file's `general.architecture`.
    architecture: str
    #: The name of the class in transformers.
    model_class: str
    #: The config, spelt as in config.json. The vocabulary's size, 544, and the ids of BOS, EOS and
    #: padding are filled in from the tokenizer, in `text_config` if there is one.
    config: Mapping
    #: Whether config.json holds just those entries, as old releases do. Otherwise it is written
    #: by transformers, with every default and in today's spelling.
    verbatim: bool = False
    #: One of the `KINDS` in tests/support/tokenizers.py, and more special tokens to give it.
    tokenizer: str = "qwen2"
    special_tokens: Sequence[str] = ()
    dtype: str = "bfloat16"
    seed: int = 0
    #: Changes the model after all its weights and stored buffers have been randomised.
    adjust: Callable | None = None
    #: Keywords for `save_pretrained`, such as `save_original_format`.
    saving: Mapping = field(default_factory=dict)
    #: Changes the saved folder to be as published ones are; see `edit_json` and `edit_tensors` in
    #: tests/support/model_folders.py. The reference is what transformers then loads from it.
    publish: Callable[[Path], None] | None = None
    #: The builds of llama.cpp that must run the file. Leave one out only if no file can suit it.
    builds: Sequence[str] = BUILDS
    #: The file's `context_length`, if it is not the config's `max_position_embeddings`.
    context: int | None = None
    #: Patterns for the messages of warnings that commands rightly give, each with the reason.
    warnings: Mapping[str, str] = field(default_factory=dict)
    #: A pattern for the weights that transformers rightly finds missing or left over in a restored
    #: folder, such as those of a draft layer.
    unloaded: str | None = None
    converter: Converter = Converter()
    vision: Vision | None = None
    embedder: Embedder | None = None
    #: For the property test: by topic, the changes to the config that it tries. Changes of
    #: different topics are combined. They go into `text_config` if there is one. See settings.py.
    draws: Mapping[str, Sequence[Mapping]] = field(default_factory=dict)


@dataclass(frozen=True)
class Release:
    """A published model, by the settings of its config.json that are not the class's defaults."""

    name: str
    architecture: str
    model_type: str
    #: How many values its language model has in transformers, with a tied head counted once.
    values: int
    config: Mapping


def changed(config, changes):
    """A config with changes to its text model's settings."""
    if "text_config" in config:
        return {**config, "text_config": changed(config["text_config"], changes)}
    return {key: value for key, value in {**config, **changes}.items() if value is not ABSENT}
