"""Holding the tensors of a checkpoint or a GGUF file against those that its model implies."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from qtool.errors import Finding, QtoolError, listing
from qtool.kernels.operands import Shape
from qtool.models.rules.architecture import Architecture, Spare
from qtool.models.rules.tensors import TensorRule
from qtool.models.rules.tower import Tower, is_of_audio
from qtool.schemes.tensor import Tensor


class Misshapen(NamedTuple):
    name: str
    shape: Shape
    expected: Shape


@dataclass
class Audit:
    """Tensors that are there go by their stored names, and absent ones by their standard names."""

    architecture: str
    described_by: str
    absent: list[str] = field(default_factory=list)
    misshapen: list[Misshapen] = field(default_factory=list)
    left_over: list[str] = field(default_factory=list)
    #: Those that are left over, but without which the model is whole, by the reason.
    spare: dict[Spare, list[str]] = field(default_factory=dict)

    def findings(self) -> list[Finding]:
        """Each kind of fault, as an error."""
        messages = []
        model = f"the model that {self.described_by} describes"
        if self.left_over:
            messages.append(
                f"{listing(self.left_over)} has no place in the architecture "
                f"'{self.architecture}' as {self.described_by} describes it"
            )
        if self.absent:
            messages.append(f"{model} needs {listing(self.absent)}, which is absent")
        if self.misshapen:
            (name, shape, expected), *others = self.misshapen
            more = f"; so it is with {listing(each.name for each in others)}" if others else ""
            messages.append(
                f"'{name}' has shape {list(shape)}, but {model} needs {list(expected)}{more}"
            )
        return [Finding("tensors", "error", message) for message in messages]


def by_standard_name(model: Architecture, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A checkpoint's tensors. Of two tied names, either may be the one that is stored."""
    found: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if (first := found.setdefault(model.standard_name(name), tensor)) is not tensor:
            raise QtoolError("ambiguous", f"'{first.name}' and '{name}' are the same weight")
    if model.is_tied and (head := found.get(f"{model.head_module}.weight")):
        found.setdefault(f"{model.embedding_module}.weight", head)
    return found


def audit_checkpoint(model: Architecture, tensors: Mapping[str, Tensor]) -> Audit:
    """`tensors` are as `by_standard_name` gives them."""
    audit, expected = Audit(model.name, "config.json"), set[str]()
    for rule in model.rules:
        expected.update(rule.sources)
        _hold(audit, rule.sources, tensors, may_be_absent=rule.optional)
    for name, tensor in tensors.items():
        if name not in expected:
            reason = model.spare(name) or ("buffer" if _is_zero_bias(name, tensor) else None)
            (audit.spare.setdefault(reason, []) if reason else audit.left_over).append(tensor.name)
    return audit


def _is_zero_bias(name: str, tensor: Tensor) -> bool:
    """AutoGPTQ gives every layer a bias, of zeros if the model has none."""
    is_bias = name.endswith(".bias") and len(tensor.shape) == 1 and tensor.real
    if not is_bias or tensor.problem:
        return False
    return not any(tensor.data.values(box).any() for box in tensor.data.pieces())


def audit_gguf(
    model: Architecture, tensors: Mapping[str, Tensor], tables: Collection[str]
) -> Audit:
    """`tables` are the tensors that stand for settings, which the key rules have read."""
    audit, expected = Audit(model.name, "the header"), set(tables)
    for rule in model.layout:
        if isinstance(rule, TensorRule):
            expected.update(rule.targets)
            _hold(audit, rule.target_shapes, tensors, may_be_absent=rule.optional)
        else:
            expected.add(rule.target)
            _hold(audit, {rule.target: rule.shape}, tensors, may_be_absent=False)
    # The scales of activations are a hint for some kernels, and change no result.
    audit.left_over = [n for n in tensors if n not in expected and not n.endswith(".input_scale")]
    return audit


def audit_tower(tower: Tower, tensors: Mapping[str, Tensor]) -> Audit:
    """`tensors` are the whole checkpoint's, as `by_standard_name` gives them."""
    audit = Audit(tower.name, "vision_config in config.json")
    shapes = {name: shape for rule in tower.rules for name, shape in rule.sources.items()}
    _hold(audit, shapes, tensors, may_be_absent=False)
    audit.left_over = [
        tensor.name
        for name, tensor in tensors.items()
        if name not in shapes and tower.owns(name) and not tower.does_without(name)
    ]
    return audit


def audit_projector(tower: Tower, tensors: Mapping[str, Tensor]) -> Audit:
    audit = Audit(tower.name, "the projector's header")
    shapes = {name: shape for rule in tower.rules for name, shape in rule.target_shapes.items()}
    shapes |= dict.fromkeys(tower.embedding_rows, (tower.text_width,))
    _hold(audit, shapes, tensors, may_be_absent=False)
    audit.left_over = [name for name in tensors if name not in shapes and not is_of_audio(name)]
    return audit


def _hold(
    audit: Audit, shapes: Mapping[str, Shape], tensors: Mapping[str, Tensor], may_be_absent: bool
) -> None:
    if may_be_absent and not any(name in tensors for name in shapes):
        return
    for name, expected in shapes.items():
        if (tensor := tensors.get(name)) is None:
            audit.absent.append(name)
        elif tensor.shape != expected and not tensor.problem:
            audit.misshapen.append(Misshapen(tensor.name, tensor.shape, expected))
