"""An MLX folder under transformers' names, for whatever treats it as a model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.errors import Finding, blame
from qtool.schemes.tensor import Tensor


class InTransformers(NamedTuple):
    checkpoint: Checkpoint
    #: The names that each tensor has in the folder, by which globs find it too.
    source_names: Mapping[str, tuple[str, ...]]
    findings: list[Finding]


def is_mlx_model(source: Checkpoint) -> bool:
    """Whether it is a folder with the names and shapes that mlx-lm's models have."""
    if source.is_restored or source.single or not source.is_folder:
        return False
    if "model_type" not in source.config:
        return False
    is_mlx = source.metadata.get("format") == "mlx"
    return is_mlx or any(tensor.layout == "mlx" for tensor in source.tensors.values())


def in_transformers(source: Checkpoint, like: Mapping[str, Tensor] | None = None) -> InTransformers:
    """Any other source is given back as it is. `from_mlx` explains `like`."""
    if not is_mlx_model(source):
        return InTransformers(source, {}, [])
    from qtool.conversion.mlx.from_mlx import from_mlx  # which loads every architecture

    with blame(source.label):
        restored = from_mlx(source.config, source.tensors, like)
    checkpoint = replace(source, tensors=restored.tensors, config=restored.config, is_restored=True)
    return InTransformers(checkpoint, restored.source_names, restored.findings)


def comparable(source: Checkpoint, other: Checkpoint) -> Checkpoint:
    """`source` with names that pair with those of `other`, if that is a model of another kind."""
    if other.container == "gguf":
        return in_transformers(source).checkpoint
    if not other.config or other.single or is_mlx_model(other):
        return source
    return in_transformers(source, like=other.tensors).checkpoint
