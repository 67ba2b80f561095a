"""One model as it will be written, before a type is chosen for any of its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.writing.destination import Destination
from qtool.errors import Finding
from qtool.layouts import writer_for
from qtool.layouts.writer import Writer, WriteTarget
from qtool.planning.options import OutputOptions
from qtool.schemes.tensor import Tensor

if TYPE_CHECKING:
    from qtool.conversion.tensors import Origin
    from qtool.formats.gguf.values import Keys


@dataclass(eq=False, kw_only=True)
class PreparedModel:
    """It is made once for a command, however many plans are then built from it."""

    source: Checkpoint
    destination: Destination
    writer: Writer
    #: Under the names, and in the order and form, that they have in the output.
    tensors: Mapping[str, Tensor]
    #: Where tensors were renamed, the names that each had in the source.
    source_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: Where tensors were converted, how each was made.
    origins: Mapping[str, "Origin"] = field(default_factory=dict)
    #: In a pipeline, the model's subfolder, which comes before the names of its tensors.
    prefix: str = ""
    #: For a GGUF file, the keys of its header.
    keys: "Keys" = field(default_factory=dict)
    #: What the command adds to the header of each file.
    header_entries: dict[str, str] = field(default_factory=dict)
    #: For a folder, the small files that conversion has made, by name.
    side_files: Mapping[str, bytes] = field(default_factory=dict)
    #: What to tell the user once the model is written.
    findings: list[Finding] = field(default_factory=list)
    #: The tensors that `--include` and `--exclude` leave.
    selected: list[Tensor] = field(default_factory=list)

    @cached_property
    def float_dtype(self) -> str:
        return self.writer.target.dtype

    def names(self, name: str) -> tuple[str, ...]:
        """All the names by which globs may match a tensor."""
        if self.prefix:
            return self.prefix + name, name
        return name, *self.source_names.get(name, ())


def as_it_is(
    source: Checkpoint, destination: Destination, options: OutputOptions, prefix: str = ""
) -> PreparedModel:
    """A model whose tensors keep the names that they have in `source`."""
    target = WriteTarget(
        tensors=source.tensors,
        config=source.config,
        has_config=source.has_config,
        dtype=source.float_dtype(),
        container=destination.container,
        is_folder=destination.kind == "folder",
        activations=options.flags.activations,
        keeps_codes=options.keeps_codes,
    )
    return PreparedModel(
        source=source,
        destination=destination,
        writer=writer_for(options.layout or destination.format.layout, target),
        tensors=source.tensors,
        prefix=prefix,
    )
