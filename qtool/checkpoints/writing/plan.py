"""The first step: from output tensors to every file's header, with no data read or written."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.writing import sharding
from qtool.checkpoints.writing.destination import Destination
from qtool.checkpoints.writing.shard import Shard
from qtool.checkpoints.writing.side_files import side_files
from qtool.errors import Finding, QtoolError, blame, listing
from qtool.jsontext import Json
from qtool.layouts import LAYOUT_FILES, without_layout
from qtool.layouts.writer import LayoutDescription, ShardContents, Writer
from qtool.models.config import rewritten
from qtool.schemes.fitting.tally import Tally
from qtool.schemes.tensor import Tensor
from qtool.storage.location import Location


@dataclass
class Plan:
    """A command fills in the tensors; `settle` then turns them into the files."""

    source: Checkpoint
    destination: Destination
    writer: Writer
    #: Small files that a conversion has made for the folder, such as a tokenizer, by name.
    made: Mapping[str, bytes] = field(default_factory=dict)
    #: Header entries that every file gets, besides the source's.
    entries: Mapping[str, str] = field(default_factory=dict)
    tensors: list[Tensor] = field(default_factory=list)
    #: By the tensor's name: what the writer gave for it when storing it, and what encoding loses.
    forms: dict[str, Any] = field(default_factory=dict)
    tallies: dict[str, Tally] = field(default_factory=dict)
    #: Whether the source's config, side files and header entries still describe the tensors.
    keeps_layout: bool = False
    config_dtype: str | None = None
    #: The files by name: of tensors, small ones that are written anew, and those that are copied.
    shards: dict[str, Shard] = field(default_factory=dict)
    documents: dict[str, bytes] = field(default_factory=dict)
    copies: dict[str, Location | bytes] = field(default_factory=dict)
    left_behind: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    #: What the writer says of the whole. An error is a refusal, unless its code is allowed.
    layout_findings: Sequence[Finding] = ()

    def settle(self) -> None:
        destination = self.destination
        description = self.writer.describe(self.tensors, self.forms)
        self.layout_findings = description.findings
        if destination.kind == "folder":
            self._settle_folder(description)
        else:
            if destination.format.holds_one_array:
                self._require_one_array()
            name, size = destination.path.name, destination.max_shard_size
            self._add_shards(sharding.numbered(self.tensors, name, size, self.writer), {})
            if len(self.shards) > 1:
                message = f"the model is split; to load it, name {next(iter(self.shards))}"
                self.findings.append(Finding("split", "note", message))

    @property
    def tensor_bytes(self) -> int:
        return sum(shard.sink.size for shard in self.shards.values())

    @property
    def total_bytes(self) -> int:
        copied = sum(
            len(c) if isinstance(c, bytes) else c.stat().st_size for c in self.copies.values()
        )
        return self.tensor_bytes + copied + sum(map(len, self.documents.values()))

    def _add_shards(self, groups: dict[str, list[Tensor]], own: dict[str, dict[str, str]]) -> None:
        """`own` has the source's header entries for files that are written again one for one."""
        destination, merged = self.destination, self.source.metadata
        folder = destination.path if destination.kind == "folder" else destination.path.parent
        for number, (name, tensors) in enumerate(groups.items()):
            inherited = own.get(name, merged)
            inherited = inherited if self.keeps_layout else without_layout(inherited)
            with blame(destination.label):
                contents = ShardContents(
                    tensors=tensors,
                    inherited={**inherited, **self.entries},
                    number=number,
                    shard_count=len(groups),
                    all_tensors=self.tensors,
                    forms=self.forms,
                )
                sink = destination.format.sink(tensors, self.writer.metadata(contents))
            self.shards[name] = Shard(str(folder / name), sink, {}, {})
            self.findings += sink.findings
        # The shards alone now hold the arrays, so that writing can free each one's scratch space.
        self.tensors.clear()
        for shard, tensors in zip(self.shards.values(), groups.values(), strict=True):
            while tensors:
                tensor = tensors.pop()
                shard.owners.update(dict.fromkeys(tensor.stored, (tensor.file, tensor.name)))
                if tally := self.tallies.get(tensor.name):
                    shard.tallies[tensor.name] = tally

    def _require_one_array(self) -> None:
        tensors, destination = self.tensors, self.destination
        if len(tensors) != 1:
            names = listing(tensor.name for tensor in tensors)
            holds = f"one tensor, not {len(tensors)} ({names}); choose one with SRC::NAME"
        elif len(tensors[0].stored) != 1:
            holds = "no scales; dequantize the tensor, or write .safetensors or .npz"
        else:
            return
        raise QtoolError(
            "usage", f"a .{destination.container} file holds {holds}", destination.label
        )

    def _settle_folder(self, description: LayoutDescription) -> None:
        source, size = self.source, self.destination.max_shard_size
        groups = sharding.split(self.tensors, source, size, self.writer)
        jsons = sharding.index_of(groups, source) | self._config(description) | self._side_configs()
        self.documents = {**self.made, **{name: _as_text(each) for name, each in jsons.items()}}
        outdated = set(self.documents) | (set() if self.keeps_layout else LAYOUT_FILES)
        self.copies, self.left_behind = side_files(source, outdated, self.destination.path)
        own_metadata = {}
        if source.folder and len(groups) > 1 and not size:  # the shards are the source's own
            by_path = {contents.file.path: contents.metadata for contents in source.files}
            paths = {name: source.folder / name for name in groups}
            own_metadata = {name: by_path[path] for name, path in paths.items() if path in by_path}
        self._add_shards(groups, own_metadata)

    def _config(self, description: LayoutDescription) -> dict[str, Json]:
        """The new `config.json`; nothing if the old one is still true, or there is none."""
        quantization, base = description.quantization_config, description.base_config
        if not (quantization or base) and (self.keeps_layout or not self.source.has_config):
            return {}
        dtype = description.config_dtype or self.config_dtype
        config = rewritten(base or self.source.config, quantization, dtype)
        return {"config.json": config | (description.more_config or {})}

    def _side_configs(self) -> dict[str, Json]:
        """Other files that describe the model stay, less what they say of a layout that is gone."""
        if self.keeps_layout:
            return {} if self.source.is_folder else self.source.side_configs
        return {name: rewritten(config, None) for name, config in self.source.side_configs.items()}


def _as_text(document: Json) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"


def joined(plans: dict[str, Plan], source: Checkpoint, destination: Destination) -> Plan:
    """The settled plans of a pipeline's models, each under its prefix, with the other files."""
    whole = Plan(source, destination, next(iter(plans.values())).writer)
    copies, others = side_files(source, set(), destination.path)
    whole.copies = {name: path for name, path in copies.items() if not name.startswith((*plans,))}
    whole.left_behind = [name for name in others if not name.startswith((*plans,))]
    for prefix, plan in plans.items():
        whole.shards |= {prefix + name: shard for name, shard in plan.shards.items()}
        whole.documents |= {prefix + name: value for name, value in plan.documents.items()}
        whole.copies |= {prefix + name: path for name, path in plan.copies.items()}
        whole.left_behind += [prefix + name for name in plan.left_behind]
        whole.findings += plan.findings
    return whole
