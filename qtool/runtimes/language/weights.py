"""Which stored tensors make each of a network's parameters, by transformers' own rules."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from qtool.errors import QtoolError, listing
from qtool.kernels.operands import Data
from qtool.schemes.tensor import Tensor

#: A tensor's values as a float32 array that the caller may keep.
Read = Callable[[Tensor], Data]

_COMPUTED = re.compile(r"\.(inv_freq|masked_bias|attn\.bias|attention\.bias)$")


@dataclass
class _Origin:
    """Tensors that are loaded together, as experts are stacked; most often just one."""

    target: str
    converter: Any
    patterns: dict[str, str | None] = field(default_factory=dict)  # by the name of the tensor


class Part(NamedTuple):
    """The rows of a parameter that one stored matrix fills."""

    name: str
    expert: int
    rows: slice


class Weights:
    """A checkpoint's tensors as one network's parameters. Any that is missing is an error."""

    def __init__(self, network: Any, tensors: Mapping[str, Tensor], label: str) -> None:
        self.tensors = tensors
        self._network = network
        #: Tensors for which the network has no place.
        self.unused: list[str] = []
        self._origins: dict[str, _Origin] = {}
        wanted = network.state_dict(keep_vars=True)
        shapes = {}
        for origin in self._gather(wanted):
            for name, made in self._trial(origin, label).items():
                self._origins[name], shapes[name] = origin, made.shape
        # A tied parameter is its twin, unless the checkpoint has a tensor for each.
        stored = {id(wanted[name]): name for name in self._origins if name in wanted}
        self._stored_as = {n: n if n in shapes else stored.get(id(wanted[n]), "") for n in wanted}
        if missing := [name for name, twin in self._stored_as.items() if not twin]:
            strays = f"; nothing pairs with its {listing(self.unused)}" if self.unused else ""
            raise QtoolError("unpaired", f"no tensor pairs with {listing(missing)}{strays}", label)
        for name, twin in self._stored_as.items():
            if shapes[twin] != wanted[name].shape:
                message = (
                    f"the shape is {list(shapes[twin])} for '{name}', "
                    f"where the model needs {list(wanted[name].shape)}"
                )
                raise QtoolError("shape", message, label)
            for tensor in map(tensors.__getitem__, self._origins[twin].patterns):
                _require_values(tensor, wanted[name].is_floating_point())

    def _gather(self, wanted: dict[str, torch.Tensor]) -> Iterator[_Origin]:
        rules = get_model_conversion_mapping(self._network)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        prefix = self._network.base_model_prefix
        origins: dict[str, _Origin] = {}
        for name in sorted(self.tensors, key=loading.dot_natural_key):
            target, pattern = loading.rename_source_key(name, renamings, converters, prefix, wanted)
            if target not in wanted:
                target, pattern = loading.rename_source_key(name, [], [], prefix, wanted)
            if target not in wanted or (target in origins and not pattern):
                self.unused.append(name)
                continue
            origin = origins.setdefault(target, _Origin(target, pattern and by_pattern[pattern]))
            origin.patterns[name] = pattern
        return iter(origins.values())

    def _trial(self, origin: _Origin, label: str) -> dict[str, torch.Tensor]:
        try:
            return self._make(origin, lambda n: torch.empty(self.tensors[n].shape, device="meta"))
        except (RuntimeError, ValueError, IndexError) as error:
            message = f"{listing(origin.patterns)} cannot be joined into '{origin.target}': {error}"
            raise QtoolError("shape", message, label) from None

    def _make(
        self, origin: _Origin, value: Callable[[str], torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        if not origin.converter:
            return {origin.target: value(next(iter(origin.patterns)))}
        converter = copy.deepcopy(origin.converter)
        for name, pattern in origin.patterns.items():
            converter.add_tensor(origin.target, name, pattern, partial(value, name))
        made = converter.convert(origin.target, model=self._network, config=self._network.config)
        return {name: part[0] if isinstance(part, list) else part for name, part in made.items()}

    def load(self, parameter: str, read: Read) -> torch.Tensor:
        twin = self._stored_as[parameter]
        made = self._make(self._origins[twin], lambda n: torch.from_numpy(read(self.tensors[n])))
        return made[twin].contiguous()

    def is_disposable(self, name: str) -> bool:
        """Whether it is a mask or a table that some releases store, and the network computes."""
        patterns = self._network._keys_to_ignore_on_load_unexpected or ()
        return bool(_COMPUTED.search(name)) or any(re.search(p, name) for p in patterns)

    def stored_whole(self, parameter: str) -> str | None:
        """The name of the tensor that is this very parameter, if there is one."""
        origin = self._origins[self._stored_as[parameter]]
        return None if origin.converter else next(iter(origin.patterns))

    def parts(self, parameter: str) -> list[Part]:
        """The matrices that are stacked or joined by rows to make it; none if it is made otherwise.

        They are found by joining stand-ins, whose one column says which matrix they are.
        """
        twin = self._stored_as[parameter]
        origin = self._origins[twin]
        joins = loading.MergeModulelist | loading.Concatenate
        if not all(isinstance(step, joins) for step in origin.converter.operations):
            return []
        numbers = {name: number for number, name in enumerate(origin.patterns)}
        made = self._make(origin, lambda n: torch.full((self.tensors[n].shape[0], 1), numbers[n]))
        if made[twin].shape[-1] != 1 or any(len(self.tensors[n].shape) != 2 for n in numbers):
            return []
        names, parts = list(numbers), []
        for expert, column in enumerate(made[twin].reshape(-1, made[twin].shape[-2])):
            found, counts = torch.unique_consecutive(column, return_counts=True)
            stops = counts.cumsum(0).tolist()
            for number, start, stop in zip(found.tolist(), [0, *stops], stops, strict=False):
                parts.append(Part(names[number], expert, slice(start, stop)))
        return parts


def _require_values(tensor: Tensor, real: bool) -> None:
    if tensor.problem:
        raise tensor.problem
    if real and not tensor.real:
        message = f"it holds {tensor.type} codes with no scale, where the model needs a weight"
        raise QtoolError("no_parameters", message, tensor.place)
