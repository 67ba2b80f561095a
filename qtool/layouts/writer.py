"""What a command asks of a layout in order to write it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from qtool.arrays import Array
from qtool.errors import Finding
from qtool.jsontext import Json
from qtool.schemes.recipe import Recipe
from qtool.schemes.settings import Settings
from qtool.schemes.tensor import Tensor


class Model(NamedTuple):
    """What a writer may know of the whole, as it decides about one tensor."""

    tensors: Mapping[str, Tensor]  # the source's
    config: Json
    has_config: bool
    dtype: str  # the float dtype in which it will be loaded
    container: str  # the destination's
    is_folder: bool  # whether the destination has room for a config


class Writer(ABC):
    """A layout being written. Whatever it cannot hold, it refuses before any data is written.

    For each tensor that `quantize` selects it calls `settings`, `declines`, `recipe` and `store`;
    `convert` calls `adopt` once, then `adapted` and `store`.
    """

    name: str
    #: The dtype that `config.json` must name, where the layout depends on it.
    config_dtype: str | None = None

    def __init__(self, model: Model) -> None:
        self.model = model
        self.findings: list[Finding] = []

    def settings(self, given: Settings) -> Settings:
        """The user's settings over this layout's defaults, refused if it can never hold them."""
        return given

    def declines(self, tensor: Tensor, recipe: Recipe) -> str | None:
        """Why this tensor must stay float, as in "its loaders take only linear layers"."""
        return None

    def recipe(self, recipe: Recipe) -> Recipe:
        """The recipe with whatever the layout dictates, such as the dtype of scales."""
        return recipe

    def adopt(self, tensors: list[Tensor]) -> None:  # noqa: B027
        """Settle what the whole model shares, given the quantized tensors to be kept exactly."""

    def adapted(self, tensor: Tensor) -> Tensor:
        """The same values, described in a way that the layout can hold."""
        return tensor

    def admits(self, tensor: Tensor) -> bool:
        """Whether a tensor that describes itself may be copied in its own layout."""
        return False

    @abstractmethod
    def store(self, tensor: Tensor) -> dict[str, Array]:
        """Lazy arrays that hold a quantized tensor exactly, codes first.

        Codes that are made on demand are made once under the views that keep their source's
        `pieces`: `Packed`, `Mapped`, and `reinterpret` to a dtype of the same size.
        """

    def header_bytes(self, tensor: Tensor) -> int:
        """At least what the tensor adds to a file's header."""
        return sum(128 + len(name) for name in tensor.stored)

    def metadata(self, tensors: list[Tensor], inherited: dict[str, str]) -> Mapping[str, Any]:
        """The header of a file of these tensors, given the source's entries that are still true."""
        return inherited | {"format": inherited.get("format", "pt")}

    def quantization_config(self, tensors: list[Tensor]) -> Json | None:
        """The entry for `config.json`, given every tensor that is written."""
        return None
