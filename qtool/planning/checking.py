"""Which of `check`'s tests an output is held to, by what it is made from."""

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.description import may_be_a_model
from qtool.description.outline import outline_of_config
from qtool.errors import Finding
from qtool.planning.model import PreparedModel


def description_faults(model: PreparedModel) -> list[Finding]:
    """An error is a refusal. A fault that is only copied from the source is a warning."""
    source, writer = model.source, model.writer
    is_gguf = model.destination.is_gguf
    is_copy_of_folder = source.is_folder and model.destination.kind == "folder" and not model.prefix
    if not (writer.is_for_another_runtime or may_be_a_model(source)):
        return []
    if not is_gguf and not is_copy_of_folder:
        return []  # loose tensors, or a folder from a GGUF file, which conversion has checked
    if not writer.is_for_another_runtime and not is_gguf and _has_only_tensors(source):
        return []

    from qtool.description import output  # which loads every architecture
    from qtool.description.reading import GgufDescription, description_of

    original = description_of(source)
    written = GgufDescription(model.keys, model.tensors) if is_gguf else original
    if writer.is_for_another_runtime:
        return output.converted_faults(written, model.findings)
    if isinstance(original, GgufDescription) and isinstance(written, GgufDescription):
        return output.rewritten_faults(original, written)
    return output.copied_faults(original)


def _has_only_tensors(folder: Checkpoint) -> bool:
    """Whether its config states no layers, and it has no other file that could be a tokenizer."""
    if outline_of_config(folder.config).layers or not folder.side_files:
        return False
    names = folder.side_files.names_in()
    return all(name == "config.json" or ".safetensors" in name for name in names)
