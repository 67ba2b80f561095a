"""A GGUF model on its way into a folder, where it needs a config and transformers' names."""

from dataclasses import replace

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.writing.destination import Destination
from qtool.errors import blame
from qtool.models.config import rewritten
from qtool.planning.model import PreparedModel, as_it_is
from qtool.planning.options import OutputOptions


def is_gguf_model(source: Checkpoint) -> bool:
    """Whether it is all of one GGUF file that claims to be a model, and not just tensors."""
    if source.single or source.container != "gguf" or len(source.files) != 1:
        return False
    return "general.architecture" in source.files[0].keys


def as_folder(
    source: Checkpoint, destination: Destination, options: OutputOptions
) -> PreparedModel:
    # These load every architecture, which other jobs need not wait for.
    from qtool.checkpoints.reading.projectors import projector_of
    from qtool.conversion.converted import GgufFile
    from qtool.conversion.to_folder import to_folder
    from qtool.layouts.producers.gguf.rewriter import keys_of

    beside, findings = (None, []) if options.flags.no_vision else projector_of(source)
    projector = GgufFile(beside.label, keys_of(beside.files[0]), beside.tensors) if beside else None
    with blame(source.label):
        restored = to_folder(keys_of(source.files[0]), source.tensors, projector)
    restored.findings += findings
    folder = replace(source, tensors=restored.tensors, folder=None, is_folder=False)
    if restored.config:
        folder.config = rewritten(restored.config, None, source.float_dtype())
    return replace(
        as_it_is(folder, destination, options),
        source_names=restored.source_names,
        side_files=restored.files,
        findings=restored.findings,
    )
