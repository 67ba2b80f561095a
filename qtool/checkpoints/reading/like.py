"""`like`: taking a type and parameters from another tensor, or from a model's activation."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from qtool.arrays import InMemory, reshape
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading.source import only, split_source
from qtool.errors import QtoolError, listing
from qtool.layouts.shared.retyping import LentShape
from qtool.schemes.blocking import default_blocks, per_axis
from qtool.schemes.settings import Settings
from qtool.schemes.tensor import Activation, Tensor
from qtool.schemes.types import TYPES


def resolve_like(
    settings: Settings, open_path: Callable[[str], Checkpoint], of_source: bool = False
) -> Settings:
    """The settings with `like` replaced by what it stands for. Other options win over it."""
    like: Any = settings.like
    if like is None:
        return settings
    found = like if isinstance(like, Tensor) else _find(like, open_path)
    if isinstance(found, Activation):
        model = _of_activation(found)
    elif not of_source:
        model = _of_tensor(found)
    else:
        model = _of_tensor(found) if found.quantized or found.problem else Settings(found.type)
        model = replace(model, shape=LentShape(found.shape))
    return replace(settings, like=None).over(model)


def _find(like: Any, open_path: Callable[[str], Checkpoint]) -> Activation | Tensor:
    path, name = split_source(like)
    checkpoint = open_path(path)
    if checkpoint.problems:
        raise checkpoint.problems[0]
    names = [activation.name for activation in checkpoint.activations]
    if name in names:
        return checkpoint.activations[names.index(name)]
    for activation in checkpoint.activations:
        if name and name == activation.alias and name not in checkpoint.tensors:
            return activation
    if name is None and len(checkpoint.tensors) == 1:
        name = next(iter(checkpoint.tensors))
    if name is None or (names and name not in checkpoint.tensors):
        known = listing([*names, *(t.name for t in checkpoint.tensors.values() if t.quantized)], 5)
        asked = "needs a name, as in SRC::NAME" if name is None else f"finds no '{name}'"
        raise QtoolError(
            "no_match", f"--like {asked}; there are {known or 'none'}", checkpoint.label
        )
    return only(checkpoint, name).tensors[name]


def _of_activation(activation: Activation) -> Settings:
    shape = activation.shape
    return Settings(
        type=activation.type,
        scale=InMemory(np.array(activation.scale, np.float32)),
        zero_point=InMemory(np.array(activation.zero_point or (0,), np.int64)),
        per_tensor=len(activation.scale) == 1 or None,
        axis=activation.axis if len(activation.scale) > 1 else None,
        rounding=activation.rounding,
        shape=None if shape is None or None in shape else tuple(n or 0 for n in shape),
    )


def _of_tensor(tensor: Tensor) -> Settings:
    if tensor.problem:
        raise tensor.problem
    scaled = tensor.scaled
    if not scaled or tensor.type not in TYPES or scaled.bias or not scaled.has_own_table:
        kind = f"{tensor.type} in this layout" if tensor.quantized else f"plain {tensor.type}"
        message = f"--like needs a scale and zero point, which {kind} does not have"
        raise QtoolError("usage", message, tensor.place)
    settings = Settings(
        type=tensor.type, scale=scaled.scale, zero_point=scaled.zero_point, rounding=tensor.rounding
    )
    if (qtype := TYPES[tensor.type]).scale_format:
        if scaled.block_shape != default_blocks(tensor.shape, qtype):
            message = (
                f"--like cannot copy its blocks of {list(scaled.block_shape)}, because qtool "
                f"writes {qtype.name} in groups along the last axis; use --type {qtype.name}"
            )
            raise QtoolError("usage", message, tensor.place)
        return replace(settings, block_shape=scaled.block_shape)
    if scaled.scale.size == 1:
        return replace(settings, per_tensor=True)
    for axis, count in enumerate(tensor.shape):
        if scaled.block_shape == per_axis(tensor.shape, axis):
            zero_point = scaled.zero_point and reshape(scaled.zero_point, (count,))
            return replace(
                settings, axis=axis, scale=reshape(scaled.scale, (count,)), zero_point=zero_point
            )
    return replace(settings, block_shape=scaled.block_shape)
