"""The stored arrays of one layer of a model, found by name and checked as they are taken."""

import json
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from qtool.arrays import Array
from qtool.errors import QtoolError
from qtool.jsontext import Json, parse_object
from qtool.kernels.operands import Data, Shape
from qtool.layouts.inventory import Decoded, Inventory
from qtool.layouts.shared.scale_names import INPUT_SCALES
from qtool.schemes.settings import Settings

_MAX_MARKER_BYTES = 1 << 16


class Module(NamedTuple):
    """The arrays whose names are `prefix` and a part, such as `mlp.up_proj.` and `qweight`."""

    inventory: Inventory
    prefix: str
    weight: str = "weight"  # the part that names the logical tensor

    @property
    def name(self) -> str:
        """What configs call the layer."""
        return self.prefix.removesuffix(".")

    @property
    def will_be_read(self) -> bool:
        """If not, only its type and shape are needed, and its data can go unchecked."""
        return self.inventory.wanted is None or self.prefix + self.weight in self.inventory.wanted

    def get(self, part: str) -> Array | None:
        """A part that nobody has claimed."""
        return self.inventory.arrays.get(self.prefix + part)

    def has(self, *parts: str) -> bool:
        return any(self.prefix + part in self.inventory.arrays for part in parts)

    def dtype(self, part: str) -> str | None:
        array = self.get(part)
        return array.dtype if array else None

    def need(
        self, part: str, dtypes: Collection[str], shape: Shape | None = None, rank: int = -1
    ) -> Array:
        """A part that must be there, and of this kind. Any shape of one element equals `()`."""
        array = self.inventory.stored(self.prefix + part)
        if array.dtype not in dtypes:
            wanted = " or ".join(dtypes)
        elif shape is not None and array.shape != shape and (shape or array.size != 1):
            wanted = f"shape {list(shape)}" if shape else "a single value"
        elif rank >= 0 and len(array.shape) != rank:
            wanted = f"rank {rank}"
        elif not array.size:
            wanted = "some values"
        else:
            return array
        found = f"{array.dtype} {list(array.shape)}"
        raise QtoolError("undecodable", f"its '{part}' is {found}, where the layout has {wanted}")

    def load(self, part: str, dtypes: Collection[str], shape: Shape) -> Data:
        """The few values of a part."""
        return self.need(part, dtypes, shape).load()

    def marker(self, part: str) -> Json:
        """The JSON object whose text is a part's bytes."""
        text = self.need(part, ("uint8",))
        if text.size > _MAX_MARKER_BYTES:
            raise QtoolError("damaged", f"its '{part}' has {text.size:,} bytes, too many for JSON")
        return parse_object(text.load().tobytes(), f"its '{part}'")

    def facts(self) -> Settings:
        """What `--params` says about the tensor. Ask only for what the files do not tell."""
        return self.inventory.facts(self.prefix + self.weight)

    def lacks(self, reason: str, glob: str | None = None, **example: Any) -> QtoolError:
        """The error for a fact that only the user can supply. `reason` ends in "and" or "or"."""
        params = json.dumps({glob or self.prefix + self.weight: example})
        return QtoolError("needs_params", f"{reason} give it as in --params '{params}'")

    def disagrees(self, declared: str, found: str, source: str = "") -> QtoolError:
        """The error for a config that does not describe these tensors."""
        return QtoolError(
            "config_mismatch",
            f"{source or self.inventory.declarer} says {declared}, but {found}; "
            "are the config and the weights from the same model?",
        )

    def needs_input_scale(self, *parts: str) -> None:
        """Note that a server divides the layer's input by a stored scale, for `check` to see to."""
        tensor = self.prefix + self.weight
        stem = self.prefix if self.weight == "weight" else f"{tensor}_"
        names = [stem + part for part in parts or INPUT_SCALES]
        if name := next((name for name in names if name in self.inventory.origin), None):
            self.inventory.input_scales[tensor] = (name, self.inventory.stored(name))
        elif self.inventory.absent.keys().isdisjoint(names):
            self.inventory.input_scales[tensor] = (names[0], None)

    def claim(
        self, layout: str, parts: Collection[str], build: Callable[..., Decoded], *arguments: Any
    ) -> None:
        """Make the tensor with `build(self, *arguments)`, from those `parts` that exist."""
        stored = [self.prefix + part for part in parts if self.has(part)]
        self.inventory.claim(
            self.prefix + self.weight, layout, stored, lambda: build(self, *arguments)
        )


def modules_with(inventory: Inventory, *parts: str) -> list[Module]:
    """The layers that have any of these parts unclaimed."""
    candidates = [name for name in inventory.arrays if name.endswith(parts)]
    prefixes = (
        name.removesuffix(part)
        for name in candidates
        for part in parts
        if name == part or name.endswith("." + part)
    )
    return [Module(inventory, prefix) for prefix in dict.fromkeys(prefixes)]
