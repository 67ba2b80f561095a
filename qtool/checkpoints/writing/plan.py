"""The first step: from output tensors to every file's header, with no data read or written."""

from dataclasses import dataclass, field
from pathlib import Path

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.writing import sharding
from qtool.checkpoints.writing.destination import Destination
from qtool.checkpoints.writing.shard import Shard
from qtool.errors import Finding, QtoolError, blame, listing
from qtool.jsontext import Json
from qtool.layouts import LAYOUT_FILES, without_layout
from qtool.layouts.writer import Writer
from qtool.models.config import rewritten
from qtool.schemes.fitting.encoding import Tally
from qtool.schemes.tensor import Tensor


@dataclass
class Plan:
    """A command fills in the tensors; `settle` then turns them into the files."""

    source: Checkpoint
    destination: Destination
    writer: Writer
    tensors: list[Tensor] = field(default_factory=list)
    tallies: dict[str, Tally] = field(default_factory=dict)
    #: Whether the source's config, side files and header entries still describe the tensors.
    keeps_layout: bool = False
    config_dtype: str | None = None
    #: The files by name: of tensors, of JSON, and those that are copied.
    shards: dict[str, Shard] = field(default_factory=dict)
    documents: dict[str, Json] = field(default_factory=dict)
    copies: dict[str, Path] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    def settle(self) -> None:
        if self.destination.kind == "folder":
            self._settle_folder()
        else:
            if self.destination.format.holds_one_array:
                self._require_one_array()
            self._add_shard("", self.tensors, self.source.metadata)
        self.tensors.clear()  # so that writing can free each tensor's scratch space

    def _add_shard(self, name: str, tensors: list[Tensor], inherited: dict[str, str]) -> None:
        inherited = inherited if self.keeps_layout else without_layout(inherited)
        with blame(self.destination.label):
            sink = self.destination.format.sink(tensors, self.writer.metadata(tensors, inherited))
        places = {part: place for t in tensors for place in [t.place] for part in t.stored}
        tallies = {t.name: self.tallies[t.name] for t in tensors if t.name in self.tallies}
        self.shards[name] = Shard(str(self.destination.path / name), sink, places, tallies)
        self.findings += sink.findings

    def _require_one_array(self) -> None:
        tensors, (label, _, container, _) = self.tensors, self.destination
        if len(tensors) != 1:
            names = listing(tensor.name for tensor in tensors)
            holds = f"one tensor, not {len(tensors)} ({names}); choose one with SRC::NAME"
        elif len(tensors[0].stored) != 1:
            holds = "no scales; dequantize the tensor, or write .safetensors or .npz"
        else:
            return
        raise QtoolError("usage", f"a .{container} file holds {holds}", label)

    def _settle_folder(self) -> None:
        source, size = self.source, self.destination.max_shard_size
        groups = sharding.split(self.tensors, source, size, self.writer)
        self.documents = sharding.index_of(groups, source) | self._config()
        outdated = set(self.documents) | (set() if self.keeps_layout else LAYOUT_FILES)
        self.copies, left = sharding.side_files(source, outdated, self.destination.path)
        if left:
            message = f"not copied, as they are other weights or links to no file: {listing(left)}"
            self.findings.append(Finding("left_behind", "note", message))
        merged, alike = source.metadata, len(groups) > 1 and not size
        own = {contents.file.path: contents.metadata for contents in source.files if alike}
        for name, group in groups.items():
            self._add_shard(name, group, own.get(Path(source.folder or "", name), merged))

    def _config(self) -> dict[str, Json]:
        """The new `config.json`; nothing if the old one is still true, or there is none."""
        quantization = self.writer.quantization_config(self.tensors)
        if not quantization and (self.keeps_layout or not self.source.has_config):
            return {}
        dtype = (self.writer.config_dtype if quantization else None) or self.config_dtype
        return {"config.json": rewritten(self.source.config, quantization, dtype)}
