"""Which matrices of a mixture of experts are so similar that encoding one can speak for the rest.

What a type costs in a matrix is the cost of erasing the matrix, times the share of it that the
type loses. The first factor differs a hundredfold between matrices, and is quick to find. The
second takes encoding, and differs little between matrices of one kind in neighbouring layers.
"""

from collections.abc import Hashable, Sequence

from qtool.models.kinds import kind_of, layer_of, stack_of
from qtool.models.roles import Role, role_of
from qtool.schemes.tensor import Tensor

#: The layers are cut into so many runs of neighbours, or where more is at stake into so many.
_FEW_RUNS, _MANY_RUNS = 8, 16
#: If experts hold this share of the values, a poorer choice for the other matrices costs little.
_MOSTLY_EXPERTS = 0.8


def similarity_keys(groups: Sequence[Sequence[Tensor]]) -> dict[Tensor, Hashable]:
    """A key that similar matrices share. In a dense model no tensor has one.

    Each group holds tensors that get their type together. Experts are most of the bytes, so if
    each layer's get their own type, more of them are measured.
    """
    roles = {tensor: role_of(tensor.name) for group in groups for tensor in group}
    experts = {t for t, role in roles.items() if role in (Role.EXPERT, Role.STACKED_EXPERTS)}
    if not experts:
        return {}
    is_mostly_experts = sum(t.size for t in experts) > _MOSTLY_EXPERTS * sum(t.size for t in roles)
    layers = {t: layer for t in roles if (layer := layer_of(t.name)) is not None}
    depth = max(layers.values(), default=0) + 1
    keys: dict[Tensor, Hashable] = {}
    for group in groups:
        joins_layers = len({layers.get(tensor) for tensor in group}) > 1
        for tensor in filter(layers.__contains__, group):
            if tensor in experts:
                runs = _FEW_RUNS if joins_layers else _MANY_RUNS
            else:
                runs = _FEW_RUNS if is_mostly_experts else depth
            run = layers[tensor] * runs // depth
            keys[tensor] = stack_of(tensor.name), kind_of(tensor.name), runs, run
    return keys
