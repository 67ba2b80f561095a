"""What every vision tower has. llama.cpp takes a tower in a file of its own, the projector."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from qtool.formats.gguf.values import Keys
from qtool.jsontext import Json
from qtool.kernels.operands import Shape
from qtool.models.rules.config import MAX_LAYERS, ModelConfig
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import KeyRule, Setting
from qtool.models.rules.steps import Step
from qtool.models.rules.tensors import TensorRule
from qtool.schemes.tensor import Tensor

#: `general.architecture` of every projector.
CLIP = "clip"
#: A projector names its type with the second key if it may hold an audio tower too.
TYPE_KEY, VISION_TYPE_KEY = "projector_type", "vision.projector_type"
#: The parts of a tower's config. `IMAGE_PROCESSOR` is from `preprocessor_config.json`.
TEXT, VISION, IMAGE_PROCESSOR = "text_config", "vision_config", "image_processor"

#: A GGUF file's keys, as plain values.
Values = Mapping[str, Any]

_AUDIO = re.compile(r"a\.|mm\.a\.|clip\.(audio\.|has_audio_encoder)")
_BUFFERS = re.compile(r"(position_ids|inv_freq)$")
_TEXT_MODEL = re.compile(r"^model\.(language_model\.)?")
#: llama.cpp adds positions as float32, and its convolutions take no bfloat16.
_POSITIONS, _CONVOLUTIONS = re.compile(r"\.position_embd\."), re.compile(r"\.patch_(embd|merger)\.")


class Tower(ABC):
    """A vision encoder, with the layers that lead from it to the language model.

    As with an architecture, converting in both directions, checking and comparing all read these
    rules. A tower's config is the whole of `config.json`, so its rules name settings by paths,
    such as `vision_config.hidden_size`. Its tensors go by the architecture's standard names.
    """

    #: llama.cpp's name for the type of projector, and the key that states it.
    name: ClassVar[str]
    type_key: ClassVar[str] = TYPE_KEY
    #: What transformers assumes where the config, or the image processor's, is silent.
    defaults: ClassVar[Json]
    key_rules: Sequence[KeyRule]
    #: The modules that belong to it, by their standard names.
    modules: ClassVar[tuple[str, ...]]
    #: Modules within those that have no bearing on what the language model is given.
    unused_modules: ClassVar[tuple[str, ...]] = ()
    #: GGUF tensors that repeat a row of the language model's embedding, with the row's token.
    embedding_rows: ClassVar[Mapping[str, str]] = {}

    # What a restored folder needs besides the settings that the key rules read.

    #: `model_type` in `vision_config`, and transformers' two classes that prepare the input.
    #: The type is empty for a tower of several families, whose configs then supply their own.
    model_type: ClassVar[str]
    processor_class: ClassVar[str]
    image_processor_class: ClassVar[str]
    #: The tokens whose ids `config.json` states, by the setting.
    token_settings: ClassVar[Mapping[str, str]] = {}
    #: The tokens that the processor asks the tokenizer for, by their names there.
    named_tokens: ClassVar[Mapping[str, str]] = {}

    def __init__(self, config: Json, in_gguf: Mapping[str, Tensor] | None = None) -> None:
        """`in_gguf` are the tensors of the projector at hand, whose forms the rules follow."""
        given, defaults = ModelConfig(config), ModelConfig(self.defaults)
        parts = {part: defaults.part(part) | given.part(part) for part in (VISION, IMAGE_PROCESSOR)}
        self.in_gguf = in_gguf or {}
        self.config = self.complete(defaults | config | parts)

    # What a tower defines, or may override.

    @abstractmethod
    def tensor_rules(self) -> Iterator[TensorRule]:
        """Every tensor that the config implies."""

    @classmethod
    def fits(cls, model: Values, projector: Values) -> bool:
        """Whether a projector of this type suits a model of the width that it is for."""
        return True

    def complete(self, config: ModelConfig) -> ModelConfig:
        """Add what transformers derives from the settings that are given."""
        return config

    def dtype_of(self, name: str, shape: Shape, half: str) -> str:
        """The dtype of a GGUF tensor, if most matrices are `half`: float16 or bfloat16."""
        if len(shape) < 2 or _POSITIONS.search(name):
            return "float32"
        is_convolution = _CONVOLUTIONS.search(name) and half != "float16"
        return "float32" if is_convolution or not name.endswith(".weight") else half

    def saved_name(self, name: str) -> str:
        """The name of any tensor in a restored folder, where the language model is only a part."""
        return name if self.owns(name) else _TEXT_MODEL.sub("model.language_model.", name)

    def processor_files(self) -> dict[str, Json]:
        """The files of a restored folder from which transformers prepares images."""
        processor = {"processor_class": self.processor_class}
        images = {"image_processor_type": self.image_processor_class} | processor
        return {"preprocessor_config.json": images | self.config.part(IMAGE_PROCESSOR)}

    # What follows from those.

    @property
    def width(self) -> int:
        return self.config.count(f"{VISION}.hidden_size")

    @property
    def text_width(self) -> int:
        return self.config.count(f"{TEXT}.hidden_size")

    def blocks(self, module: str, setting: str = "num_hidden_layers") -> Iterator["Block"]:
        """The encoder's layers, which are numbered within `module`."""
        for number in range(self.config.count(f"{VISION}.{setting}", most=MAX_LAYERS)):
            yield Block(f"{module}.{number}", f"v.blk.{number}")

    def owns(self, name: str) -> bool:
        """Whether the tensor of a standard name lies in this tower."""
        return _lies_in(name, self.modules)

    def does_without(self, name: str) -> bool:
        return _lies_in(name, self.unused_modules) or bool(_BUFFERS.search(name))

    @cached_property
    def rules(self) -> list[TensorRule]:
        return list(self.tensor_rules())

    def header(self) -> HeaderWriter:
        """The projector's own keys, and what llama.cpp cannot do of this tower."""
        header = HeaderWriter(CLIP)
        header.put("has_vision_encoder", True)
        header.put(self.type_key, self.name)
        for rule in self.key_rules:
            rule.write(self.config, header)
        return header

    def settings(self) -> list[Setting]:
        """All that an image's embeddings depend on, but for the tensors."""
        return [each for rule in self.key_rules for each in rule.settings(self.config, context=0)]

    @classmethod
    def from_gguf(cls, keys: Keys, tensors: Mapping[str, Tensor]) -> "ProjectorReading":
        header = HeaderReader(CLIP, keys, tensors, fallbacks={})
        header.ignore("has_vision_encoder", "has_text_encoder", "has_llava_projector")
        header.ignore(TYPE_KEY, VISION_TYPE_KEY)
        header.known.update(filter(is_of_audio, [*keys, *tensors]))
        config: Json = {VISION: {"model_type": cls.model_type} if cls.model_type else {}}
        for rule in cls.key_rules:
            rule.read(header, config)
        tower = cls(config, tensors)
        for rule in cls.key_rules:
            rule.verify(header, tower.config)
        stated = {key: value for key, value in config.items() if key != IMAGE_PROCESSOR}
        return ProjectorReading(tower, stated, header)


class ProjectorReading(NamedTuple):
    tower: Tower
    #: The tower's share of `config.json`.
    config: Json
    header: HeaderReader


@dataclass(frozen=True)
class Block:
    """Makes the rules of a part of a tower, from names within it: `mlp.fc1` and `ffn_up`."""

    module: str  # its standard name
    prefix: str  # of its GGUF tensors

    def tensor(self, source: str, target: str, shape: Shape, *steps: Step) -> TensorRule:
        return TensorRule({f"{self.module}.{source}": shape}, (f"{self.prefix}.{target}",), steps)

    def layer(
        self, module: str, target: str, shape: Shape, *steps: Step, bias: object = False
    ) -> Iterator[TensorRule]:
        """The weight of a linear layer, a convolution or a norm, and perhaps its bias.

        The steps apply to both.
        """
        yield self.tensor(f"{module}.weight", f"{target}.weight", shape, *steps)
        if bias:
            yield self.tensor(f"{module}.bias", f"{target}.bias", shape[:1], *steps)


def is_of_audio(name: str) -> bool:
    """Whether a projector's key or tensor belongs to an audio tower that shares the file."""
    return bool(_AUDIO.match(name))


def llava_name(name: str, is_of_tower: bool) -> str:
    """A standard name as it is in the models that transformers saves as it does LLaVA."""
    return name.removeprefix("model.") if is_of_tower else f"language_model.{name}"


def _lies_in(name: str, modules: Sequence[str]) -> bool:
    return any(name.startswith(f"{module}.") for module in modules)
