"""An opened checkpoint: its logical tensors, and what else is known about it."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from qtool.arrays import Array
from qtool.arrays.stored import forget_panels
from qtool.errors import Finding, QtoolError
from qtool.formats import FORMATS
from qtool.formats.base import TUNED_ENTRY, Contents
from qtool.jsontext import Json
from qtool.kernels.dtypes import OUTPUT_FLOATS
from qtool.layouts import FOLDING, LAYOUT_FILES, LAYOUT_METADATA, STANDALONE
from qtool.models.config import dtype_of, quantization_of
from qtool.models.side_files import SideFiles
from qtool.schemes.tensor import Activation, Tensor
from qtool.storage.datafile import DataFile
from qtool.storage.location import Location


@dataclass
class Checkpoint:
    label: str  # the source as the user named it, less any credentials
    tensors: dict[str, Tensor]
    files: list[Contents] = field(default_factory=list)
    #: Whether it is one tensor by nature: an npy file, a dump, `SRC::NAME`, or a lone array.
    single: bool = False
    is_folder: bool = False
    folder: Location | None = None  # where its config and side files are, even for a lone file
    config: Json = field(default_factory=dict)
    #: Other files that describe both the model and its quantization, such as `params.json`.
    side_configs: dict[str, Json] = field(default_factory=dict)
    index: Location | None = None
    index_metadata: Json = field(default_factory=dict)
    activations: list[Activation] = field(default_factory=list)
    #: Stored arrays that belong to no logical tensor: markers, and the scales of activations.
    dropped: dict[str, Tensor] = field(default_factory=dict)
    #: The weights whose inputs have a stored scale, by the config: its name, and the array if any.
    input_scales: dict[str, tuple[str, Array | None]] = field(default_factory=dict)
    #: Tensors that are read as they are only because of `--params`.
    described: set[str] = field(default_factory=set)
    #: Files that could not be opened. Only `check` is given a checkpoint that has any.
    damage: list[QtoolError] = field(default_factory=list)
    #: Why no tensor can be trusted. Only `inspect` and `check` go on.
    problems: list[QtoolError] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    #: Every file that was opened for it, including shards that only lent a scale.
    opened: list[DataFile] = field(default_factory=list)
    #: If an adapter is merged into it: the adapter's side files, laid over those in `folder`.
    merged_files: SideFiles | None = None
    #: If it is an adapter's own tensors: why it is no model. Only commands that look go on.
    lacks_base: QtoolError | None = None
    #: Faults that stop every command but `inspect` and `check`, unless `--allow` has their code.
    faults: list[Finding] = field(default_factory=list)
    #: Files in its folder that could have been taken for the model just as well.
    rivals: list[Location] = field(default_factory=list)
    #: Whether it is an MLX folder whose tensors have been given transformers' names and shapes.
    is_restored: bool = False

    @property
    def side_files(self) -> SideFiles | None:
        """Its config, tokenizer, template and card. None for weights that lie in no folder."""
        return self.merged_files or (SideFiles(self.folder) if self.folder else None)

    @property
    def container(self) -> str:
        return "+".join(dict.fromkeys(contents.container for contents in self.files))

    @property
    def metadata(self) -> dict[str, str]:
        return {key: value for contents in self.files for key, value in contents.metadata.items()}

    @property
    def has_config(self) -> bool:
        return bool(self.config or (self.side_files and self.side_files.has("config.json")))

    @property
    def holds_named_arrays(self) -> bool:
        """Whether its files are of the kinds whose stored arrays can be copied."""
        return all(FORMATS[c.container].holds == "names" and not c.has_scales for c in self.files)

    @cached_property
    def has_description_beside(self) -> bool:
        """Whether a config or side file has a say in what the stored arrays mean."""
        method = quantization_of(self.config)
        in_files = self.side_files and any(map(self.side_files.has, LAYOUT_FILES))
        in_files = in_files or bool(self.side_configs)
        return bool(in_files or (method and str(method.get("quant_method")) not in STANDALONE))

    @cached_property
    def describes_itself(self) -> bool:
        """Whether each tensor's own stored arrays are enough to say what it is."""
        marked = self.dropped or self.metadata.keys() & LAYOUT_METADATA - STANDALONE
        return self.holds_named_arrays and not marked and not self.has_description_beside

    @property
    def folded_by(self) -> str:
        """The producer, if any, that has moved factors between the tensors."""
        return next((FOLDING[t.layout] for t in self.tensors.values() if t.layout in FOLDING), "")

    @property
    def is_tuned(self) -> bool:
        """Whether its matrices were refitted, and so are not just the original's, rounded."""
        return TUNED_ENTRY in self.metadata

    def is_evident(self, tensor: Tensor) -> bool:
        """Whether a tensor needs no config of the source's, so can go into another checkpoint."""
        by_names = tensor.layout == "handmade" and not self.has_description_beside
        return by_names or tensor.layout in STANDALONE or not self.holds_named_arrays

    def float_dtype(self) -> str:
        """The dtype of the model's floats: the config's, else the one that most of them have."""
        counts: Counter[str] = Counter()
        for tensor in self.tensors.values():
            if tensor.block_shape is None and tensor.type in OUTPUT_FLOATS:
                counts[tensor.type] += tensor.size
        return dtype_of(self.config) or max(counts, key=counts.__getitem__, default="float32")

    def close(self) -> None:
        forget_panels()
        for file in self.opened:
            file.close()
