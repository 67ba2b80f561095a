"""Which stored tensors make each of a network's parameters, by transformers' own rules."""

import copy
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping

from qtool.arrays import Cast
from qtool.arrays.filling import materialize
from qtool.arrays.prefetch import prefetch
from qtool.errors import QtoolError, blame, listing
from qtool.schemes.tensor import Tensor

#: Masks and tables that some releases store, though the network computes them.
_COMPUTED = re.compile(r"\.(inv_freq|masked_bias|attn\.bias|attention\.bias|position_ids)$")


@dataclass
class _LoadingGroup:
    """Tensors that are loaded together, as experts are stacked; most often just one."""

    parameter: str
    converter: Any  # transformers' rule for joining or splitting them, if there is one
    #: By the name of each tensor, the pattern of the converter that matched it.
    patterns: dict[str, str | None] = field(default_factory=dict)


class StoredRows(NamedTuple):
    """The rows of a parameter that one stored matrix fills."""

    name: str
    expert: int
    rows: slice


class ParameterSource:
    """A checkpoint's tensors as one network's parameters.

    It is an error if one of the `needed` parameters has no tensor, or one of another shape.
    """

    def __init__(
        self,
        network: Any,
        needed: Collection[str],
        tensors: Mapping[str, Tensor],
        label: str,
        threads: int,
    ) -> None:
        self.tensors = tensors
        #: Tensors for which the network has no place.
        self.unused: list[str] = []
        self._network, self._threads = network, threads
        self._is_fetched = False
        self._groups: dict[str, _LoadingGroup] = {}
        parameters = network.state_dict(keep_vars=True)
        self._shapes = {name: tuple(parameters[name].shape) for name in needed}
        shapes = {}
        for group in self._grouped(parameters):
            for name, made in self._made_empty(group, label).items():
                self._groups[name], shapes[name] = group, made.shape
        # A tied parameter is loaded as its twin, unless the checkpoint has a tensor for each.
        twins = {id(parameters[name]): name for name in self._groups if name in parameters}
        self._stored_as = {
            name: name if name in shapes else twins.get(id(parameters[name]), "") for name in needed
        }
        if missing := [name for name, stored in self._stored_as.items() if not stored]:
            left_over = f"; nothing pairs with its {listing(self.unused)}" if self.unused else ""
            message = f"no tensor pairs with {listing(missing)}{left_over}"
            raise QtoolError("unpaired", message, label)
        for name, stored in self._stored_as.items():
            if shapes[stored] != parameters[name].shape:
                message = (
                    f"the shape is {list(shapes[stored])} for '{name}', "
                    f"where the model needs {list(parameters[name].shape)}"
                )
                raise QtoolError("shape", message, label)
            for tensor_name in self._groups[stored].patterns:
                _require_values(tensors[tensor_name], parameters[name].is_floating_point())

    def _grouped(self, parameters: dict[str, torch.Tensor]) -> list[_LoadingGroup]:
        rules = get_model_conversion_mapping(self._network)
        renamings = [r for r in rules if isinstance(r, core_model_loading.WeightRenaming)]
        converters = [r for r in rules if isinstance(r, core_model_loading.WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        prefix, rename = self._network.base_model_prefix, core_model_loading.rename_source_key
        groups: dict[str, _LoadingGroup] = {}
        for name in sorted(self.tensors, key=core_model_loading.dot_natural_key):
            target, pattern = rename(name, renamings, converters, prefix, parameters)
            if target not in parameters:
                target, pattern = rename(name, [], [], prefix, parameters)
            if target not in parameters or (target in groups and not pattern):
                self.unused.append(name)
                continue
            group = groups.setdefault(target, _LoadingGroup(target, by_pattern.get(pattern)))
            group.patterns[name] = pattern
        return list(groups.values())

    def _made_empty(self, group: _LoadingGroup, label: str) -> dict[str, torch.Tensor]:
        """The group's parameters with their shapes, but no values."""
        try:
            return self._made(group, lambda n: torch.empty(self.tensors[n].shape, device="meta"))
        except (RuntimeError, ValueError, IndexError) as error:
            message = f"{listing(group.patterns)} cannot be joined into '{group.parameter}'"
            raise QtoolError("shape", f"{message}: {error}", label) from None

    def _made(
        self, group: _LoadingGroup, value_of: Callable[[str], torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        if not group.converter:
            return {group.parameter: value_of(next(iter(group.patterns)))}
        converter, network = copy.deepcopy(group.converter), self._network
        for name, pattern in group.patterns.items():
            converter.add_tensor(group.parameter, name, pattern, partial(value_of, name))
        made = converter.convert(group.parameter, model=network, config=network.config)
        return {name: part[0] if isinstance(part, list) else part for name, part in made.items()}

    def fetch(self) -> None:
        """Copy the weights that lie at a URL to scratch space, as they are read for every batch."""
        if not self._is_fetched:
            needed = {name for each in self._stored_as for name in self.stored_names(each)}
            prefetch((t.data for name, t in self.tensors.items() if name in needed), keep=True)
            self._is_fetched = True

    def load(self, parameter: str) -> torch.Tensor:
        stored = self._stored_as[parameter]
        return self._made(self._groups[stored], self._read)[stored].contiguous()

    def _read(self, name: str) -> torch.Tensor:
        tensor = self.tensors[name]
        # Tables of integers, such as the multipliers of a hash, may not fit a float.
        values = Cast(tensor.data, "float32", "inf", "") if tensor.real else tensor.data
        with blame(tensor.place):
            return torch.from_numpy(materialize(values, self._threads))

    def load_rows(self, parameter: str, rows: torch.Tensor) -> torch.Tensor:
        """Some rows of an embedding, which whole may be far larger than a layer."""
        if not (name := self.stored_whole(parameter)):
            return self.load(parameter)[rows]
        tensor = self.tensors[name]
        table, columns = Cast(tensor.data, "float32", "inf", ""), slice(0, tensor.shape[1])
        with blame(tensor.place):
            found = [table.values((slice(row, row + 1), columns)) for row in rows.tolist()]
        return torch.from_numpy(np.concatenate(found))

    def is_disposable(self, name: str) -> bool:
        """Whether transformers too would drop this tensor without a word."""
        patterns = self._network._keys_to_ignore_on_load_unexpected or ()
        return bool(_COMPUTED.search(name)) or any(re.search(p, name) for p in patterns)

    def is_tied(self, parameter: str) -> bool:
        """Whether it has no tensor of its own, and takes another parameter's."""
        return self._stored_as[parameter] != parameter

    def stored_names(self, parameter: str) -> list[str]:
        """The names of the tensors of which it is made."""
        return list(self._groups[self._stored_as[parameter]].patterns)

    def stored_whole(self, parameter: str) -> str | None:
        """The name of the tensor that is this very parameter, if there is one."""
        group = self._groups[self._stored_as[parameter]]
        name = next(iter(group.patterns))
        if not group.converter:
            return name
        # Some converters transpose only a tensor whose shape is not yet the parameter's.
        steps = group.converter.operations
        is_optional = all(getattr(step, "check_dims", False) for step in steps)
        has_shape = is_optional and self.tensors[name].shape == self._shapes[parameter]
        return name if has_shape else None

    def stored_transposed(self, parameter: str) -> str | None:
        """The name of the tensor that is this parameter with its last two axes swapped, if any."""
        if self.stored_whole(parameter):
            return None
        group = self._groups[self._stored_as[parameter]]
        first, *others = group.converter.operations
        if others or not isinstance(first, core_model_loading.Transpose):
            return None
        rank = len(self._shapes[parameter])
        swaps_last_axes = {first.dim0 % rank, first.dim1 % rank} == {rank - 2, rank - 1}
        return next(iter(group.patterns)) if swaps_last_axes else None

    def parts(self, parameter: str) -> list[StoredRows]:
        """The matrices that are stacked or joined by rows to make it; none if it is made otherwise.

        They are found by joining stand-ins of one column, which holds each matrix's number.
        """
        stored = self._stored_as[parameter]
        group = self._groups[stored]
        names = list(group.patterns)
        joins = core_model_loading.MergeModulelist | core_model_loading.Concatenate
        if not all(isinstance(step, joins) for step in group.converter.operations):
            return []
        if any(len(self.tensors[name].shape) != 2 for name in names):
            return []
        numbers = {name: number for number, name in enumerate(names)}
        made = self._made(group, lambda n: torch.full((self.tensors[n].shape[0], 1), numbers[n]))
        if made[stored].shape[-1] != 1:
            return []
        parts = []
        for expert, column in enumerate(made[stored].reshape(-1, made[stored].shape[-2])):
            found, counts = torch.unique_consecutive(column, return_counts=True)
            stops = counts.cumsum(0).tolist()
            for number, start, stop in zip(found.tolist(), [0, *stops], stops, strict=False):
                parts.append(StoredRows(names[number], expert, slice(start, stop)))
        return parts


def _require_values(tensor: Tensor, real: bool) -> None:
    if tensor.problem:
        raise tensor.problem
    if real and not tensor.real:
        message = f"it holds {tensor.type} codes with no scale, where the model needs a weight"
        raise QtoolError("no_parameters", message, tensor.place)
