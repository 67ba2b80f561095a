"""The description that a folder or a GGUF file gives of itself."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.dense_layers import with_dense_layers
from qtool.checkpoints.mlx_names import in_transformers
from qtool.checkpoints.reading.projectors import projector_of
from qtool.conversion import tokenizers
from qtool.conversion.tokenizers import TokenizerDescription
from qtool.description.outline import Outline, outline_of_config, outline_of_keys
from qtool.errors import Finding, QtoolError
from qtool.formats.gguf.values import Keys, plain_values
from qtool.jsontext import Json
from qtool.models.diffusion.recognising import is_diffusion_model
from qtool.models.gguf_names import EMBEDDING
from qtool.models.identify import model_of_folder, model_of_gguf
from qtool.models.identify_tower import tower_of_folder, tower_of_gguf
from qtool.models.kinds import layer_of
from qtool.models.rules.architecture import Architecture, GgufReading
from qtool.models.rules.header import HeaderReader
from qtool.models.rules.tower import ProjectorReading, Tower
from qtool.models.side_files import SideFiles
from qtool.schemes.tensor import Tensor

#: No architecture has fewer tensors in a layer.
_TENSORS_OF_A_LAYER = 6


@dataclass
class FolderDescription:
    config: Json
    tensors: Mapping[str, Tensor]
    files: SideFiles | None

    @cached_property
    def model(self) -> Architecture | None:
        """None if qtool does not know the architecture. A config that makes no sense raises."""
        try:
            return model_of_folder(self.config, self.tensors, self.files)
        except QtoolError as error:
            if error.code != "unsupported":
                raise
            return None

    @cached_property
    def declared_tower(self) -> Tower | None:
        return tower_of_folder(self.config, self.model, self.files) if self.model else None

    @property
    def tower(self) -> Tower | None:
        """The vision tower, if any of its weights are stored."""
        if not self.model or not (tower := self.declared_tower):
            return None
        return tower if any(map(tower.owns, map(self.model.standard_name, self.tensors))) else None

    @cached_property
    def outline(self) -> Outline:
        return outline_of_config(self.config)

    @cached_property
    def tokenizer(self) -> TokenizerDescription | None:
        return tokenizers.describe_folder(self.files, self.config) if self.files else None

    @property
    def states_a_model(self) -> bool:
        has_sizes = self.outline.layers and self.outline.width
        return bool(has_sizes and not is_diffusion_model(None, self.tensors))

    @property
    def embedding_rows(self) -> int | None:
        return self.outline.vocabulary


@dataclass
class GgufDescription:
    keys: Keys
    tensors: Mapping[str, Tensor]
    label: str = ""
    #: The projector that lies beside the model, and what stood in the way of finding one.
    projector: "GgufDescription | None" = None
    projector_findings: list[Finding] = field(default_factory=list)

    @cached_property
    def projector_reading(self) -> ProjectorReading | None:
        """None unless this file is itself a projector, of a type that qtool knows."""
        return tower_of_gguf(self.keys, self.tensors)

    @property
    def tower(self) -> Tower | None:
        """The vision tower, in this file or in the projector beside it."""
        reading = (self.projector or self).projector_reading
        return reading.tower if reading else None

    @cached_property
    def outline(self) -> Outline:
        return outline_of_keys(plain_values(self.keys))

    @property
    def header(self) -> HeaderReader:
        """The architecture's own keys, by their short names, as no rule has read them yet."""
        return HeaderReader(self.outline.architecture or "", self.keys, self.tensors, fallbacks={})

    @cached_property
    def reading(self) -> GgufReading | None:
        """None if qtool does not know the architecture. Keys that make no sense raise."""
        return model_of_gguf(self.keys, self.tensors)

    @property
    def model(self) -> Architecture | None:
        return self.reading and self.reading.model

    @cached_property
    def tokenizer(self) -> TokenizerDescription | None:
        return tokenizers.describe_keys(self.keys)

    @property
    def states_a_model(self) -> bool:
        """A vocabulary alone is no model. A model that has lost a key is one, and a faulty one."""
        if is_diffusion_model(self.outline.architecture, self.tensors):
            return False  # its loaders read none of the keys, and llama.cpp's rules do not apply
        has_sizes = self.outline.layers and self.outline.width
        is_language_model = "tokenizer.ggml.model" in self.keys and EMBEDDING in self.tensors
        return bool(self.tensors and (has_sizes or is_language_model))

    @property
    def embedding_rows(self) -> int | None:
        embedding = self.tensors.get(EMBEDDING)
        return embedding.shape[0] if embedding and len(embedding.shape) == 2 else None


Description = FolderDescription | GgufDescription


def description_of(checkpoint: Checkpoint, with_projector: bool = False) -> Description:
    """For a checkpoint that `may_be_a_model`."""
    checkpoint = in_transformers(checkpoint, like={}).checkpoint
    tensors = dict(with_dense_layers(checkpoint))
    if checkpoint.container == "gguf" and len(checkpoint.files) == 1:
        file = GgufDescription(checkpoint.files[0].facts.keys(), tensors, checkpoint.label)
        if with_projector:
            beside, file.projector_findings = projector_of(checkpoint)
            if beside:
                keys = beside.files[0].facts.keys()
                file.projector = GgufDescription(keys, beside.tensors, beside.label)
        return file
    return FolderDescription(checkpoint.config, tensors, checkpoint.side_files)


def is_excerpt(description: Description) -> bool:
    """Whether it has only a few tensors of its model, and so is not meant to run.

    A model that is meant to run has one of these: a whole layer and an embedding or a head;
    several whole layers and something outside them; all its layers; or an embedding or a head,
    and nearly enough tensors in each of several layers.
    """
    layers = {name: layer_of(name) for name in description.tensors}
    sizes = Counter(layer for layer in layers.values() if layer is not None)
    whole_layers = sum(size >= _TENSORS_OF_A_LAYER for size in sizes.values())
    outside = [description.tensors[name] for name, layer in layers.items() if layer is None]
    has_table = any(len(tensor.shape) > 1 or not tensor.size for tensor in outside)
    if whole_layers < 2:
        nearly_whole_layers = sum(size >= _TENSORS_OF_A_LAYER - 1 for size in sizes.values())
        return not (has_table and (whole_layers or nearly_whole_layers > 1))
    return not outside and whole_layers < (description.outline.layers or 0)


def is_whole_model(description: Description) -> bool:
    return description.states_a_model and not is_excerpt(description)


@contextmanager
def settings_faults(findings: list[Finding], prefix: str = "") -> Iterator[None]:
    """Settings are checked as they are used. A senseless one ends the block, as a finding."""
    try:
        yield
    except QtoolError as error:
        if error.code not in ("damaged", "ambiguous", "limit", "shape"):
            raise
        findings.append(Finding("settings", "error", prefix + error.message))
