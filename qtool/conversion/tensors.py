"""Applying tensor rules, of a language model or of a vision tower, in either direction."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from qtool.errors import QtoolError
from qtool.models.rules.tensors import TensorRule, ZeroTensor, filled, zeros
from qtool.schemes.tensor import Tensor


class Origin(NamedTuple):
    """How a GGUF tensor was made."""

    rule: TensorRule
    sources: list[Tensor]


def forward_rules(
    rules: Iterable[TensorRule | ZeroTensor], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Origin]]:
    """All the GGUF tensors whose sources are there in the right shape, and their origins."""
    made: dict[str, Tensor] = {}
    origins: dict[str, Origin] = {}
    for rule in rules:
        if not isinstance(rule, TensorRule):
            made[rule.target] = zeros(rule.target, rule.shape)
            continue
        sources = [tensors[name] for name in rule.sources if name in tensors]
        for tensor in sources:
            _require_values(tensor, rule)
        if [tensor.shape for tensor in sources] == list(rule.sources.values()):
            made |= rule.forward(sources)
            origins |= dict.fromkeys(rule.targets, Origin(rule, sources))
    return made, origins


def restore_rules(
    rules: Iterable[TensorRule], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, tuple[str, ...]]]:
    """All the checkpoint's tensors whose GGUF tensors are there in the right shape.

    They go by their standard names, as do the names that each had in the GGUF file.
    """
    restored: dict[str, Tensor] = {}
    source_names: dict[str, tuple[str, ...]] = {}
    for rule in rules:
        targets = [tensors[name] for name in rule.targets if name in tensors]
        if problem := next((tensor.problem for tensor in targets if tensor.problem), None):
            raise problem
        if rule.optional and not targets:
            made = {n: filled(n, shape, rule.absent_value) for n, shape in rule.sources.items()}
        elif [tensor.shape for tensor in targets] == list(rule.target_shapes.values()):
            made = rule.backward(targets)
        else:
            continue
        for name, tensor in made.items():
            restored.setdefault(name, tensor)
            source_names.setdefault(name, rule.targets)
    return restored, source_names


def _require_values(tensor: Tensor, rule: TensorRule) -> None:
    if tensor.problem:
        raise tensor.problem
    if rule.holds_indices and not tensor.type.startswith(("int", "uint")):
        message = f"it is {tensor.type}, but must hold whole numbers"
        raise QtoolError("damaged", message, tensor.place)
    if not rule.holds_indices and not tensor.real:
        message = f"it is {tensor.type} with no scale, so not a weight that llama.cpp can use"
        raise QtoolError("missing_scale", message, tensor.place)
