"""A model on its way into an MLX folder, where it needs the names and the config of mlx-lm."""

from dataclasses import replace

from qtool.checkpoints.mlx_names import is_mlx_model
from qtool.conversion.converted import ModelFolder
from qtool.errors import blame
from qtool.planning.model import PreparedModel

#: mlx-lm's own size for a file.
_SHARD_BYTES = 5 << 30


def into_mlx(model: PreparedModel) -> PreparedModel:
    """Loose tensors, and a folder that is MLX's already, keep their names."""
    source = model.source
    if is_mlx_model(source) or not source.config.keys() & {"model_type", "architectures"}:
        return model
    from qtool.conversion.mlx.to_mlx import to_mlx  # which loads every architecture

    with blame(source.label):
        folder = ModelFolder(source.config, model.tensors, source.side_files)
        converted = to_mlx(folder, model.float_dtype)
    destination = model.destination
    if not all(contents.file.path.name.startswith("model") for contents in source.files):
        # mlx-lm looks for no other names, and files of a given size are named anew.
        size = destination.max_shard_size or _SHARD_BYTES
        destination = destination._replace(max_shard_size=size)
    target = replace(model.writer.target, tensors=converted.tensors, config=converted.config)
    origins = converted.origins
    return replace(
        model,
        destination=destination,
        writer=type(model.writer)(target),
        tensors=converted.tensors,
        source_names={name: tuple(t.name for t in each.sources) for name, each in origins.items()},
        origins=origins,
        findings=model.findings + converted.findings,
    )
