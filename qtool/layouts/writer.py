"""What a command asks of a layout in order to write it."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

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
    dtype: str  # the float dtype in which it will be loaded
    container: str  # the destination's
    is_folder: bool  # whether the destination has room for a config


class Writer:
    """A layout being written. Whatever it cannot hold, it refuses before any data is written.

    For each tensor that `quantize` selects it calls `settings`, `declines`, `recipe` and `store`;
    `convert` calls `adopt` once, then `store` alone.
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

    def adopt(self, tensors: list[Tensor]) -> None:
        """Settle what the whole model shares, given the quantized tensors to be kept exactly."""

    def store(self, tensor: Tensor) -> dict[str, Array]:
        """Lazy arrays that hold a quantized tensor exactly, codes first.

        The codes may be made on demand, so only views that keep their source's `pieces` may be
        laid over them: `Packed`, `Mapped`, and `reinterpret` to a dtype of the same size.
        """
        raise TypeError(f"{type(self).__name__} does not define store()")

    def metadata(self, names: Iterable[str]) -> dict[str, str]:
        """The header entries for a file that holds these logical tensors."""
        return {}

    def quantization_config(self, tensors: list[Tensor]) -> Json | None:
        """The entry for `config.json`, given every tensor that is written."""
        return None
