"""The ways in which a layout can store each tensor, and which tensors must go the same way."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

from qtool.errors import QtoolError, blame, listing
from qtool.kernels.dtypes import OUTPUT_FLOATS
from qtool.models.roles import is_expert
from qtool.planning.budget.costs import Trial
from qtool.planning.budget.limit import Limit
from qtool.planning.model_output import Output
from qtool.schemes.recipe import Recipe
from qtool.schemes.settings import Rules, Settings
from qtool.schemes.tensor import Tensor
from qtool.schemes.types import TYPES


class Way(NamedTuple):
    """One way to store one tensor."""

    settings: Settings
    recipe: Recipe | None  # None for a float
    nbytes: int


class Member(NamedTuple):
    """One of the tensors that get a type together. They all have as many ways, in one order."""

    model: int
    ways: list[Way]
    trial: Trial


def _fills_blocks(tensor: Tensor, type: str) -> bool:
    block = TYPES[type].block_type if type in TYPES else None
    return not block or bool(tensor.shape and tensor.shape[-1] % block.values == 0)


class Prober:
    """Finds the ways in which a layout can store each tensor, by adding it to a spare output."""

    def __init__(self, limit: Limit, pins: Rules, model: int, real: Output, spare: Output) -> None:
        self.pins, self.model, self.real, self.spare = pins, model, real, spare
        self.writer = spare.writer
        self.types = limit.types or self.writer.choices()
        self.is_narrowed = bool(limit.types)
        self._sizes: dict[object, int] = {}
        if not self.types:
            message = f"layout {self.writer.name} offers a budget no types; give --choose-from"
            raise QtoolError("usage", message)

    def groups(self, open_to_change: dict[str, Settings]) -> list[list[Member]]:
        fused: dict[str, dict[Tensor, Settings]] = defaultdict(dict)
        for name, settings in open_to_change.items():
            fused[self.writer.fused(name)][self.real.tensors[name]] = settings
        return [group for members in fused.values() for group in self._groups(members)]

    def _groups(self, members: dict[Tensor, Settings]) -> Iterator[list[Member]]:
        """The fused tensors together, and alone each that the layout takes in no type."""
        pinned = {t: s for t, s in members.items() if self.pins.get(*self.real.names(t.name)).type}
        if len({settings.type for settings in pinned.values()}) > 1:
            names = listing(tensor.name for tensor in pinned)
            raise QtoolError("usage", f"loaders fuse {names}, so --rules must give them one type")
        table: dict[Tensor, list[Way | None]] = {}
        for tensor, given in members.items():
            if pinned:
                ways = [self._way(tensor, pinned.get(tensor, next(iter(pinned.values()))))]
            else:
                ways = [
                    self._way(tensor, replace(given, type=type))
                    if _fills_blocks(tensor, type)
                    else None
                    for type in self.types
                ]
            if any(ways):
                table[tensor] = ways
            else:
                yield [self._member(tensor, [self._float_way(tensor)])]
        shared = [all(row) for row in zip(*table.values(), strict=True)]
        # Loaders that fuse experts cannot take them as floats beside codes.
        has_experts = len(table) > 1 and any(is_expert(tensor.name) for tensor in table)
        may_float = not any(shared) or not (pinned or has_experts or self.is_narrowed)
        group = []
        for tensor, ways in table.items():
            kept = [way for way in compress(ways, shared) if way]
            group.append(
                self._member(tensor, [*kept, self._float_way(tensor)] if may_float else kept)
            )
        if group:
            yield group

    def _member(self, tensor: Tensor, ways: list[Way]) -> Member:
        trial = Trial(tensor, self.real.moments.get(tensor.name), [way.recipe for way in ways])
        return Member(self.model, ways, trial)

    def _float_way(self, tensor: Tensor) -> Way:
        is_plain = not tensor.quantized and tensor.type in OUTPUT_FLOATS
        way = self._way(tensor, Settings(tensor.type if is_plain else self.spare.float_dtype))
        assert way
        return way

    def _way(self, tensor: Tensor, settings: Settings) -> Way | None:
        with blame(tensor.place):
            if settings.type in OUTPUT_FLOATS:
                entry = self.spare.add_cast(tensor, settings.type, "error", "")
                return Way(Settings(entry.type), None, entry.bytes)
            if settings.type == "bool":
                raise QtoolError("usage", "quantize does not make booleans")
            recipe = self.spare.recipe_for(tensor.shape, self.writer.settings(settings))
            if self.writer.declines(tensor, recipe):
                return None
            recipe = self.writer.recipe(recipe)
            key = tensor.shape, repr(settings)
            if key not in self._sizes:
                self._sizes[key] = self.spare.add_encoded(tensor, recipe).bytes
            return Way(settings, recipe, self._sizes[key])
