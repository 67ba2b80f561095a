"""The GGUF files of an output: the model's, and that of its vision tower."""

from collections.abc import Mapping

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.dense_layers import with_dense_layers
from qtool.checkpoints.writing.destination import Destination
from qtool.conversion.converted import Converted, ModelFolder
from qtool.conversion.diffusion import diffusion_to_gguf, refuse_diffusers_model
from qtool.conversion.edits import KeyEdits
from qtool.errors import Finding, QtoolError, blame
from qtool.layouts.producers.gguf import mixes, rewriter
from qtool.layouts.producers.gguf.diffusion import ConvertedDiffusionWriter, DiffusionRewriter
from qtool.layouts.producers.gguf.writer import (
    ConvertedWriter,
    GgufHeader,
    GgufWriter,
    ProjectorWriter,
)
from qtool.layouts.writer import WriteTarget
from qtool.models.diffusion.recognising import diffusion_model_of, family_under_diffusers_names
from qtool.planning.model import PreparedModel
from qtool.planning.options import OutputOptions, as_texts
from qtool.schemes.tensor import Tensor


def as_gguf(
    source: Checkpoint, destination: Destination, options: OutputOptions
) -> list[PreparedModel]:
    """The model, and then any files that go beside it. Only the model gets `--set` and `--type`."""
    if options.layout and str(options.layout).lower() != GgufWriter.name:
        message = "a .gguf file has a layout of its own; leave out --layout"
        raise QtoolError("usage", message, destination.label)
    flags = options.flags
    edits = KeyEdits.parse(as_texts(flags.set), as_texts(flags.unset))
    mix = mixes.mix_named(options.mix) if options.mix else None
    if any(contents.container == "gguf" for contents in source.files):
        return [_rewritten(source, destination, edits, mix)]
    if diffusion := diffusion_model_of(source.tensors):
        if destination.max_shard_size:
            message = "the loaders of diffusion models read one file; leave out --max-shard-size"
            raise QtoolError("usage", message, destination.label)
        converted = diffusion_to_gguf(diffusion, source.tensors, source.config, source.metadata)
        header = GgufHeader(edits.applied(converted.keys), edits.edited, mix)
        return [_converted(ConvertedDiffusionWriter, source, destination, converted, header)]
    refuse_diffusers_model(source.tensors, source.config, source.label)

    from qtool.conversion.to_gguf import to_gguf  # which takes long to import

    with blame(source.label):
        folder = ModelFolder(source.config, with_dense_layers(source), source.side_files)
        converted, *towers = to_gguf(folder, edits.assigned, vision=not flags.no_vision)
    header = GgufHeader(edits.applied(converted.keys), edits.edited, mix)
    model = _converted(ConvertedWriter, source, destination, converted, header)
    if towers and destination.kind == "stream":
        message = "a pipe takes one file, so the vision tower is left out; name a .gguf file to "
        message += "get it too, or add --no-vision"
        model.findings.append(Finding("left_behind", "warning", message))
        return [model]
    return [model, *(_beside(source, destination, tower) for tower in towers)]


def refuse_pipeline(models: Mapping[str, Checkpoint], label: str) -> None:
    """Say what to start from instead, if a pipeline has a diffusion model that qtool knows."""
    for model in models.values():
        if diffusion_model_of(model.tensors):
            message = (
                "a GGUF file holds a pipeline's diffusion model alone; name its folder as the "
            )
            raise QtoolError("usage", f"{message}source: {model.label}", label)
        if family_under_diffusers_names(model.tensors):
            refuse_diffusers_model(model.tensors, model.config, label)


def _target(source: Checkpoint, tensors: Mapping[str, Tensor]) -> WriteTarget:
    return WriteTarget(
        tensors=tensors,
        config=source.config,
        has_config=source.has_config,
        dtype=source.float_dtype(),
        container="gguf",
        is_folder=False,
    )


def _rewritten(
    source: Checkpoint, destination: Destination, edits: KeyEdits, mix: mixes.Mix | None
) -> PreparedModel:
    contents, *others = source.files
    if others:
        message = "a GGUF file is written from one other; name that file"
        raise QtoolError("usage", message, source.label)
    tensors = rewriter.as_stored(contents, source.tensors)
    header = GgufHeader(edits.applied(rewriter.keys_of(contents)), edits.edited, mix)
    writer = DiffusionRewriter if diffusion_model_of(tensors) else rewriter.GgufRewriter
    return PreparedModel(
        source=source,
        destination=destination,
        writer=writer(_target(source, tensors), header, contents),
        tensors=tensors,
        keys=header.keys,
    )


def _converted(
    writer: type[ConvertedWriter],
    source: Checkpoint,
    destination: Destination,
    converted: Converted,
    header: GgufHeader,
) -> PreparedModel:
    return PreparedModel(
        source=source,
        destination=destination,
        writer=writer(_target(source, converted.tensors), header, converted.exact_blocks),
        tensors=converted.tensors,
        source_names=converted.source_names,
        origins=converted.origins,
        keys=header.keys,
        findings=list(converted.findings),
    )


def _beside(source: Checkpoint, destination: Destination, tower: Converted) -> PreparedModel:
    """A tower is one file, even where the model is split."""
    path = destination.path.with_name(tower.file_prefix + destination.path.name)
    own = Destination(str(path), "file", destination.container)
    return _converted(ProjectorWriter, source, own, tower, GgufHeader(tower.keys))
