"""The rules that tie a checkpoint's tensors to those of mlx-lm's model, in both directions."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from qtool.arrays import Cast
from qtool.conversion.mlx.family import Family
from qtool.kernels.dtypes import OUTPUT_FLOATS
from qtool.kernels.operands import Shape
from qtool.models.rules.architecture import Architecture
from qtool.models.rules.keys import FoldedSetting
from qtool.models.rules.steps import Add, Step, Transpose
from qtool.models.rules.tensors import TensorRule
from qtool.schemes.tensor import Tensor

_IN_LAYER = re.compile(r"blk\.\d+\.(\w+)\.(weight|bias)")
_LAYER = re.compile(r".*?\.\d+\.")
CONVOLUTIONS = (".conv1d.weight", ".conv.weight")


class _UnfusedExperts(frozenset[str]):
    """Stands for the tensors of a GGUF file that, like mlx-lm, has gate and up experts apart."""

    def __contains__(self, name: object) -> bool:
        return str(name).endswith(".ffn_up_exps.weight")


def mlx_rules(
    model: Architecture, stored: Mapping[str, Tensor], family: Family, prefix: str
) -> list[TensorRule]:
    """Their sources have standard names, and the forms that they have in `stored`.

    Draft layers have no rules, since mlx-lm does not run them.
    """
    folded = [rule for rule in model.key_rules if isinstance(rule, FoldedSetting)]
    nothing_folded = model.config | {rule.setting: rule.assumed(model.config) for rule in folded}
    model = type(model)(nothing_folded, stored, _UnfusedExperts())
    modules, found = family.as_in_gguf(model.config), {}
    for gguf_rule in model.rules:
        for rule in () if gguf_rule.draft else _rules_for(gguf_rule, modules, family):
            targets = tuple(prefix + _renamed(name, family) for name in rule.targets)
            found[targets] = replace(rule, targets=targets)
    if family.head == "own" and not model.has_own_head:
        head = (prefix + _renamed(f"{model.head_module}.weight", family),)
        found[head] = TensorRule(model.embedding_rule().sources, head)
    return list(found.values())


def _rules_for(
    rule: TensorRule, modules: Mapping[str, str], family: Family
) -> Iterator[TensorRule]:
    """GGUF's rule under other names, or one rule for each of its sources."""
    parts = [found for name in rule.targets if (found := _IN_LAYER.fullmatch(name))]
    layer = _LAYER.match(next(iter(rule.sources)))
    if layer and parts and all(part[1] in modules for part in parts):
        yield replace(rule, targets=tuple(f"{layer[0]}{modules[p[1]]}.{p[2]}" for p in parts))
        return
    for name, shape in rule.sources.items():
        steps = _steps(name, shape, family)
        yield replace(rule, sources={name: shape}, targets=(name,), steps=steps)


def _steps(name: str, shape: Shape, family: Family) -> tuple[Step, ...]:
    if name.endswith(CONVOLUTIONS) and len(shape) == 3:
        return (Transpose(),)  # MLX has the channels last
    return (Add(1),) if name.endswith(family.shifted_norms) else ()


def _renamed(name: str, family: Family) -> str:
    for standard, own in family.renames.items():
        name = name.replace(standard, own, 1)
    return name


def in_dtype(tensor: Tensor, dtype: str) -> Tensor:
    """Steps compute in float32, and in MLX one such weight would widen all later activations."""
    if tensor.quantized or tensor.type == dtype or dtype not in OUTPUT_FLOATS:
        return tensor
    return Tensor.plain(tensor.name, Cast(tensor.data, dtype), tensor.file)
