"""What every architecture has. An instance is one model: the architecture with a config."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

from qtool.errors import Finding
from qtool.formats.base import require_count
from qtool.formats.gguf.values import Keys
from qtool.jsontext import Json
from qtool.kernels.operands import Data, Shape
from qtool.models.gguf_names import EMBEDDING, HEAD
from qtool.models.quantizer_rules import QuantizerRules
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import KeyRule, Setting
from qtool.models.rules.rotary import with_rope_parameters
from qtool.models.rules.tensors import TensorRule, ZeroTensor, weight
from qtool.models.rules.tower import Tower
from qtool.schemes.tensor import Tensor

KeyRules = Sequence[KeyRule]
Variants = Sequence["Variant"]
Rules = Iterator[TensorRule | ZeroTensor]

#: Why a checkpoint may hold a tensor that the model's GGUF file does without.
Spare = Literal["buffer", "tower", "draft", "head"]

#: What `torch.compile`, `DistributedDataParallel`, PEFT and FSDP put into names.
_WRAPPERS = re.compile(
    r"^(module\.|_orig_mod\.|base_model\.model\.)+|(_orig_mod|_(fsdp|checkpoint)_wrapped_module)\."
)
_TEXT_MODEL = re.compile(r"^(model\.)?language_model\.")
#: Masks, positions and rotary frequencies, which follow from the config.
_BUFFERS = re.compile(
    r"(.*\.)?(rotary_emb\w*\.\w*inv_freq|(attn|attention)\.(masked_)?bias|position_ids)"
)
_TOWERS = re.compile(
    r"(model\.)?(visual|(vision|audio)_(tower|model|adapter|projection|embedder)"
    r"|multi_modal_projector|embed_(vision|audio))\..*"
)
#: What a multimodal config has outside `text_config` that may bear on the language model's file.
_OUTER_SETTINGS = ("tie_word_embeddings", "vision_config", "image_token_id")
_HEADLESS_CLASS = re.compile(r"(?<!Head)Model$")


@dataclass(frozen=True)
class Variant:
    """One `model_type` of transformers."""

    model_type: str
    #: The classes that may have saved it. The first is the one that a restored folder names.
    classes: tuple[str, ...]
    #: What transformers assumes where a config is silent, under the standard names.
    defaults: Json
    #: Its own names for standard settings, such as `n_embd` for `hidden_size`.
    spellings: Mapping[str, str] = field(default_factory=dict)
    #: For a multimodal model, the `model_type` of its `text_config`.
    text_model_type: str = ""
    #: Its vision tower, if llama.cpp can run that.
    tower: type[Tower] | None = None

    def text_config(self, config: Json) -> ModelConfig:
        """The language model's settings under their standard names, with the defaults."""
        entries = config
        if self.text_model_type:
            outer = {key: config[key] for key in _OUTER_SETTINGS if key in config}
            entries = ModelConfig(config).part("text_config") | outer
        spelled = {name: entries[own] for name, own in self.spellings.items() if own in entries}
        kind = {"model_type": self.text_model_type or self.model_type}
        classes = {"architectures": config.get("architectures")}
        return ModelConfig(self.defaults | spelled | entries | kind | classes)

    def config_json(self, settings: Json) -> Json:
        """The `config.json` of a language model with these settings."""
        named = {"architectures": [self.classes[0]], "model_type": self.model_type}
        stated = {
            self.spellings.get(name, name): value
            for name, value in settings.items()
            if value is not None or self.defaults.get(name) is not None
        }
        if not self.text_model_type:
            return named | stated
        tying = {"tie_word_embeddings": bool(settings.get("tie_word_embeddings"))}
        return named | tying | {"text_config": {"model_type": self.text_model_type} | stated}


class Architecture(ABC):
    """Converting in both directions, checking, comparing and matching statistics all read this.

    A checkpoint's tensors go by their *standard names*: those of the causal language model in
    transformers, whichever class saved them.
    """

    #: `general.architecture`
    name: ClassVar[str]
    variants: ClassVar[Variants]
    key_rules: KeyRules
    #: Whether llama.cpp learnt the architecture only after b9222.
    needs_newer_llama_cpp: ClassVar[bool] = False
    #: What llama-quantize does for this architecture alone.
    quantizer_rules: ClassVar[QuantizerRules] = QuantizerRules()

    #: The module that holds all but the output head.
    root: ClassVar[str] = "model"
    embedding_module: ClassVar[str] = "model.embed_tokens"
    head_module: ClassVar[str] = "lm_head"
    #: Whether llama.cpp insists on an output head, so that a tied one is stored as a copy.
    gguf_needs_head: ClassVar[bool] = False
    #: Other spellings of parts of names, each with the standard one.
    synonyms: ClassVar[Mapping[str, str]] = {}

    def __init__(
        self, config: ModelConfig, stored: Iterable[str] = (), in_gguf: Collection[str] = ()
    ) -> None:
        """`stored` and `in_gguf` name the tensors of the checkpoint and of the GGUF file at hand.

        Where either can hold a weight in several forms, the rules follow what is there.
        """
        self._stored = {self.standard_name(name): _tensor_in(stored, name) for name in stored}
        self.in_gguf = in_gguf
        #: What there is to say of the config, such as that it has been mended.
        self.findings: list[Finding] = []
        self.config = self.complete(config)

    # What an architecture defines, or may override.

    @abstractmethod
    def tensor_rules(self) -> Rules:
        """Every tensor that the config implies, in the order of the GGUF file."""

    @classmethod
    def accepts(cls, config: ModelConfig) -> bool:
        """Where architectures share a `model_type`, whether a config is one of this."""
        return True

    @classmethod
    def covers(cls, header: HeaderReader) -> bool:
        """Whether the rules describe a GGUF file of this name. Other models may share the name."""
        return True

    @classmethod
    def variant_for(cls, config: ModelConfig) -> Variant:
        """The variant as which a GGUF file with these settings is restored."""
        return cls.variants[0]

    def complete(self, config: ModelConfig) -> ModelConfig:
        """Add what the config's class in transformers derives from the settings that are given."""
        return with_rope_parameters(config)

    @classmethod
    def standard_name(cls, name: str) -> str:
        name = _TEXT_MODEL.sub("", _WRAPPERS.sub("", name)).removeprefix(f"{cls.root}.")
        for other, usual in cls.synonyms.items():
            name = f".{name}.".replace(f".{other}.", f".{usual}.")[1:-1]
        return name if name.startswith(f"{cls.head_module}.") else f"{cls.root}.{name}"

    def saved_name(self, name: str) -> str:
        """The name under which a restored folder stores a tensor, given its standard name."""
        return name

    def spare(self, name: str) -> Spare | None:
        """Why the model is whole without a tensor, given its standard name."""
        if _TOWERS.fullmatch(name):
            return "tower"
        return "buffer" if _BUFFERS.fullmatch(name) else None

    def embedding_rule(self) -> TensorRule:
        shape = (self.config.vocabulary, self.config.width)
        return weight(self.embedding_module, EMBEDDING.removesuffix(".weight"), shape)

    def head_rules(self) -> Rules:
        """Tying goes by what is stored. Without a head of its own, llama.cpp uses the embedding."""
        if self.has_own_head:
            shape = (self.config.vocabulary, self.config.width)
            yield weight(self.head_module, HEAD.removesuffix(".weight"), shape)
        elif self.gguf_needs_head:
            yield TensorRule(self.embedding_rule().sources, (HEAD,))

    def constant_tensors(self) -> dict[str, Data]:
        """The checkpoint's tensors that a GGUF file has as keys, by their standard names."""
        return {}

    def obstacles(self) -> list[Finding]:
        """Why no GGUF file can hold the checkpoint's tensors, though the config allows them."""
        return []

    def fillers(self) -> dict[str, Shape]:
        """Tensors that no GGUF file holds, but that the restored class in transformers expects."""
        return {}

    # What follows from those.

    def stores(self, name: str) -> bool:
        """Whether the checkpoint has a tensor of this standard name."""
        return name in self._stored

    def gguf_stores(self, name: str) -> bool:
        return name in self.in_gguf

    def stored_tensor(self, name: str) -> Tensor | None:
        """None if the checkpoint lacks the tensor, or if only its name is known."""
        return self._stored.get(name)

    def stored_shape(self, name: str) -> Shape | None:
        return tensor.shape if (tensor := self.stored_tensor(name)) else None

    def gguf_shape(self, name: str) -> Shape | None:
        return tensor.shape if (tensor := _tensor_in(self.in_gguf, name)) else None

    @property
    def is_tied(self) -> bool:
        return bool(self.config.get("tie_word_embeddings"))

    @property
    def needs_head(self) -> bool:
        """Whether the model predicts tokens. A class such as `LlamaModel` makes embeddings."""
        classes = self.config.items("architectures")
        is_headless = any(_HEADLESS_CLASS.search(str(name)) for name in classes)
        return not is_headless and "pooling" not in self.config

    @property
    def has_own_head(self) -> bool:
        """Whether the checkpoint stores an output head, or should."""
        if self.stores(f"{self.head_module}.weight"):
            return True
        return not self.is_tied and (self.needs_head or self.gguf_stores(HEAD))

    @cached_property
    def layout(self) -> list[TensorRule | ZeroTensor]:
        """The `tensor_rules`, within the limit on the number of tensors."""
        rules, count = [], 0
        for rule in self.tensor_rules():
            rules.append(rule)
            count += len(rule.sources) if isinstance(rule, TensorRule) else 1
            require_count(count)
        return rules

    @property
    def rules(self) -> list[TensorRule]:
        return [rule for rule in self.layout if isinstance(rule, TensorRule)]

    def header(self) -> HeaderWriter:
        """The architecture's own keys for this model, and what llama.cpp cannot do of it."""
        header = HeaderWriter(self.name)
        for rule in self.key_rules:
            rule.write(self.config, header)
        return header

    def settings(self, context: int) -> list[Setting]:
        """All that the output for a text of `context` tokens depends on, but for the tensors."""
        return [each for rule in self.key_rules for each in rule.settings(self.config, context)]

    @classmethod
    def from_gguf(
        cls, keys: Keys, tensors: Mapping[str, Tensor], stored: Iterable[str] = ()
    ) -> "GgufReading":
        header = HeaderReader(cls.name, keys, tensors, cls.variants[0].defaults)
        config: Json = {}
        for rule in cls.key_rules:
            rule.read(header, config)
        variant = cls.variant_for(ModelConfig(config))
        config = variant.config_json(config)
        model = cls(variant.text_config(config), stored, tensors)
        for rule in cls.key_rules:
            rule.verify(header, model.config)
        return GgufReading(model, config, header)


def _tensor_in(tensors: Iterable[str], name: str) -> Tensor | None:
    tensor = tensors.get(name) if isinstance(tensors, Mapping) else None
    return tensor if isinstance(tensor, Tensor) else None


class GgufReading(NamedTuple):
    model: Architecture
    #: The `config.json` with which transformers computes what llama.cpp does with the file.
    config: Json
    #: It has the findings, and knows which keys and tables the rules have accounted for.
    header: HeaderReader
