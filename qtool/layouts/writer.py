"""What a command asks of a layout in order to write it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from qtool.arrays import Array
from qtool.errors import Finding
from qtool.formats.base import Contents
from qtool.jsontext import Json
from qtool.schemes.recipe import Recipe
from qtool.schemes.settings import Settings
from qtool.schemes.tensor import Tensor
from qtool.storage.location import Location


class Options(NamedTuple):
    """The flags that only some layouts take."""

    activations: str | None = None
    pure: bool = False
    set: tuple[str, ...] = ()
    unset: tuple[str, ...] = ()


class Model(NamedTuple):
    """What a writer may know of the whole, as it decides about one tensor."""

    tensors: Mapping[str, Tensor]  # the source's, like the next five
    config: Json
    has_config: bool
    files: list[Contents]
    folder: Location | None
    label: str
    dtype: str  # the float dtype in which it will be loaded
    container: str  # the destination's
    is_folder: bool  # whether the destination has room for a config
    options: Options


class Part(NamedTuple):
    """One of the files of an output."""

    tensors: list[Tensor]
    inherited: dict[str, str]  # the source's header entries that are still true
    number: int  # from 0
    of: int
    whole: list[Tensor]  # those of all the files


class Writer(ABC):
    """A layout being written. Whatever it cannot hold, it refuses before any data is written.

    For each tensor that `quantize` selects it calls `settings`, `declines`, `recipe` and `store`;
    `convert` calls `adopt` once, then `adapted` and `store`.
    """

    name: str
    #: The dtype that `config.json` must name, where the layout depends on it.
    config_dtype: str | None = None

    takes: tuple[str, ...] = ()  # which of the `Options`

    def __init__(self, model: Model) -> None:
        self.model = model
        self.findings: list[Finding] = []
        #: The source's tensors under the names, and in the order and form, that the layout has.
        self.tensors = model.tensors
        #: Further names by which globs find them: the source's, where they were renamed.
        self.aliases: dict[str, tuple[str, ...]] = {}

    def mix(self, type: str | None, calibrated: bool) -> Mapping[str, str] | None:
        """Where `--type` names a mix, the type of each tensor that it changes."""
        return None

    def choices(self) -> tuple[str, ...]:
        """The types that all the layout's loaders run, among which a budget may choose."""
        return ()

    def fused(self, name: str) -> str:
        """A key shared by the tensors that a loader joins, and which so need one type."""
        return name

    def float_dtype(self, tensor: Tensor, wanted: str) -> str:
        """The dtype in which to store a tensor that is to be `wanted`, or is that already."""
        return wanted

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

    def header_overhead(self) -> int:
        """What the first file's header takes, if that is much, before any tensor is added."""
        return 0

    def header_bytes(self, tensor: Tensor) -> int:
        """At least what the tensor adds to a file's header."""
        return sum(128 + len(name) for name in tensor.stored)

    def metadata(self, part: Part) -> Any:
        """What the container's sink is to put in the file's header."""
        return part.inherited | {"format": part.inherited.get("format", "pt")}

    def quantization_config(self, tensors: list[Tensor]) -> Json | None:
        """The entry for `config.json`, given every tensor that is written."""
        return None
