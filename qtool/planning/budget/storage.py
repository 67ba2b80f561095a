"""How a layout can store each tensor, at what size, and which tensors must share a type."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import compress
from typing import NamedTuple

from qtool.errors import QtoolError, blame, listing
from qtool.kernels.dtypes import OUTPUT_FLOATS
from qtool.layouts.producers.gguf.mixes import needs_statistics
from qtool.models.roles import is_expert
from qtool.planning.budget.costs import Trial
from qtool.planning.builder import Declined, PlanBuilder
from qtool.planning.mixing import refuse_uncalibrated
from qtool.planning.model import PreparedModel
from qtool.planning.requests import Wanted
from qtool.schemes.moments import Moments
from qtool.schemes.recipe import Recipe
from qtool.schemes.settings import KEEP, Rules, Settings
from qtool.schemes.tensor import Tensor
from qtool.schemes.types import TYPES


class StorageOption(NamedTuple):
    """One way to store one tensor."""

    settings: Settings  # `KEEP` for a quantized tensor's own codes
    recipe: Recipe | None  # None if nothing is rounded
    nbytes: int


class TensorOptions(NamedTuple):
    name: str  # with any pipeline's prefix
    options: list[StorageOption]
    trial: Trial  # which measures what each option costs


#: Tensors that get a type together. Their lists of options have one length and one order.
Group = list[TensorOptions]


class OptionFinder:
    """Learns a tensor's options and their sizes by adding it to a plan that is never written.

    `types` are those of `--choose-from`, if any. A tensor that `pins` give a type has no other.
    """

    def __init__(
        self,
        model: PreparedModel,
        types: tuple[str, ...],
        pins: Rules,
        moments: Mapping[str, Moments],
    ) -> None:
        self._model, self._pins, self._moments = model, pins, moments
        self._scratch = PlanBuilder(model)
        self._types = types or model.writer.choices()
        self._is_free_choice = not types
        self._sizes: dict[object, int] = {}
        # Tensors that are given the very same settings also share recipes and sizes.
        self._with_type = lru_cache(256)(lambda given, type: replace(given, type=type))
        if not self._types:
            message = f"layout {model.writer.name} offers a budget no types; give --choose-from"
            raise QtoolError("usage", message)

    def groups(self, open_to_change: Wanted) -> list[Group]:
        model = self._model
        fused: dict[str, dict[Tensor, Settings]] = defaultdict(dict)
        for name, tensor in model.tensors.items():
            if settings := open_to_change.get(model.prefix + name):
                fused[model.writer.fused(name)][tensor] = settings
        return [group for members in fused.values() for group in self._groups(members)]

    def _groups(self, members: dict[Tensor, Settings]) -> Iterator[Group]:
        """The fused tensors together, and alone each that the layout takes in no type."""
        pinned = self._pinned(members)
        table: dict[Tensor, list[StorageOption | None]] = {}
        for tensor, given in members.items():
            if pinned:  # one pin holds for all that are fused with its tensor
                row = [self._option(tensor, pinned.get(tensor) or next(iter(pinned.values())))]
            else:
                row = [self._option_of_type(tensor, given, type) for type in self._types]
            if any(row):
                table[tensor] = row
            else:
                unchanged = self._float_option(tensor), self._kept_option(tensor)
                yield [self._with_trial(tensor, [option for option in unchanged if option])]
        suits_all = [all(column) for column in zip(*table.values(), strict=True)]
        # Loaders that fuse experts cannot take them as floats beside codes.
        has_experts = len(table) > 1 and any(is_expert(tensor.name) for tensor in table)
        may_float = not any(suits_all) or (self._is_free_choice and not pinned and not has_experts)
        kept = {} if pinned else {tensor: self._kept_option(tensor) for tensor in table}
        # Loaders need the fused tensors in one type, so all are kept or none.
        may_keep = all(kept.values()) and len({tensor.type for tensor in kept}) == 1
        group = []
        for tensor, row in table.items():
            options = [option for option in compress(row, suits_all) if option]
            if may_keep and (own := kept[tensor]):
                options.insert(0, own)  # first, so that it wins a tie
            if may_float:
                options.append(self._float_option(tensor))
            group.append(self._with_trial(tensor, options))
        if group:
            yield group

    def _pinned(self, members: dict[Tensor, Settings]) -> dict[Tensor, Settings]:
        pinned = {
            tensor: settings
            for tensor, settings in members.items()
            if self._pins.get(*self._model.names(tensor.name)).type
            # A mix decodes what it never quantizes, if the output cannot hold the source's codes.
            or (tensor.quantized and tensor.layout != "gguf" and settings.type in OUTPUT_FLOATS)
        }
        if len({settings.type for settings in pinned.values()}) > 1:
            names = listing(tensor.name for tensor in pinned)
            raise QtoolError("usage", f"loaders fuse {names}, so --rules must give them one type")
        return pinned

    def _with_trial(self, tensor: Tensor, options: list[StorageOption]) -> TensorOptions:
        recipes = [option.recipe for option in options]
        trial = Trial(tensor, self._moments.get(tensor.name), recipes)
        return TensorOptions(self._model.prefix + tensor.name, options, trial)

    def _option_of_type(self, tensor: Tensor, given: Settings, type: str) -> StorageOption | None:
        block = TYPES[type].block_type if type in TYPES else None
        if block and (not tensor.shape or tensor.shape[-1] % block.values):
            return None
        if needs_statistics(tensor.name, type) and tensor.name not in self._moments:
            if self._is_free_choice:
                return None
            if not self._moments:
                refuse_uncalibrated({tensor.name: type})
        return self._option(tensor, self._with_type(given, type))

    def _kept_option(self, tensor: Tensor) -> StorageOption | None:
        """None unless the tensor is quantized, and the output can hold its codes as they are."""
        if not tensor.quantized:
            return None
        try:
            facts = self._scratch.add_unchanged(tensor)
        except QtoolError:
            return None
        is_offered = self._is_free_choice or facts.type in self._types
        return StorageOption(KEEP, None, facts.bytes) if is_offered else None

    def _float_option(self, tensor: Tensor) -> StorageOption:
        option = self._option(tensor, Settings(type=self._scratch.float_type(tensor)))
        assert option
        return option

    def _option(self, tensor: Tensor, settings: Settings) -> StorageOption | None:
        """None if the layout declines these settings for this tensor."""
        with blame(tensor.place):
            if settings.type in OUTPUT_FLOATS:
                facts = self._scratch.add_as_asked(tensor, settings)
                return StorageOption(Settings(type=facts.type), None, facts.bytes)
            recipe = self._scratch.recipe(tensor, settings)
            if isinstance(recipe, Declined):
                return None
            key = tensor.shape, repr(settings)
            if key not in self._sizes:
                self._sizes[key] = self._scratch.add_as_asked(tensor, settings).bytes
            return StorageOption(settings, recipe, self._sizes[key])
